"""Sizes a reader's credit by how fast its handlers have been, so that it holds only what it can start soon."""

from ._proto.reading_pb2 import Credit

# Enough work is kept in hand to cover a round trip of this many seconds.
_AHEAD = 0.02
_MAX_AHEAD_RUNS = 1024
# A run should last about this long: far more than a round trip, and too short to unbalance readers.
_RUN = 0.1
# Handing a record over takes about this long, however quick its handler is.
_QUICKEST_RECORD = 50e-6
_WAITING_BYTES = 4 << 20


class Pace:
    def __init__(self, concurrency: int) -> None:
        self._concurrency = concurrency
        # Recent means. Until a record has been timed, records are taken to be slow.
        self._record_seconds: float | None = None
        self._run_length = 1.0
        # What the server may still send.
        self._runs = self._bytes = self._longest_run = 0

    def timed(self, seconds: float) -> None:
        sample, mean = max(seconds, _QUICKEST_RECORD), self._record_seconds
        self._record_seconds = sample if mean is None else mean + (sample - mean) / 16

    def fell_behind(self) -> None:
        self._record_seconds = None

    def granted(self, runs: int, records: int, size: int) -> None:
        self._runs -= runs
        self._bytes -= size
        if runs:
            self._run_length += (records / runs - self._run_length) / 4

    def reconnected(self) -> None:
        self._runs = self._bytes = self._longest_run = 0

    def top_up(self, held_runs: int, waiting_bytes: int, wants_more: bool) -> Credit | None:
        """The change of credit that is due, if any."""
        ahead, longest_run = 0, 1
        if mean := self._record_seconds:
            ahead = min(int(_AHEAD * self._concurrency / (mean * self._run_length)), _MAX_AHEAD_RUNS)
            longest_run = max(int(_RUN / mean), 1)
        runs = max(self._concurrency + ahead - held_runs, 0) if wants_more else 0
        size = max(_WAITING_BYTES - waiting_bytes, 0)
        if (runs, size, longest_run) == (self._runs, self._bytes, self._longest_run):
            return None
        change = Credit(runs=runs - self._runs, bytes=size - self._bytes, run_length=longest_run)
        self._runs, self._bytes, self._longest_run = runs, size, longest_run
        return change
