"""The reader's side of one seat: its lease, its records, and verdicts until they are confirmed."""

import math
from collections import deque
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from ._proto.reading_pb2 import Claim, Confirm, Failure, Leave, Report, SeatRequest, Verdicts
from ._proto.streams_pb2 import Record

# Work stops a tenth of the lease early, and no more than this, to leave time to end it.
_LONGEST_MARGIN = 1.0
# Beyond this many unconfirmed batches, verdicts are gathered until a confirmation comes.
_MAX_UNCONFIRMED = 64
# The owner ends an idle seat well before this, and may have no way to say so.
_FORGOTTEN_AFTER = 60.0

Lane = tuple[int, int, int]
"""A lane tells which runs must never be beside each other, even in different seats."""


class State(Enum):
    # The connection is new. The owner will send a recall, or an end once the seat has knocked.
    AWAY = auto()
    KNOCKED = auto()
    RECALLED = auto()
    PRESENT = auto()
    ENDED = auto()


class Granted(NamedTuple):
    """This is a record, with what its grant says of it."""

    record: Record
    attempt: int = 1
    redriven: bool = False


@dataclass(eq=False, slots=True)
class Run:
    """Records of one key, which run one after another."""

    seat: "Seat"
    key_id: int
    lane: Lane
    waits_since: float
    # Those that have no verdict.
    records: deque[Granted] = field(default_factory=deque)
    size: int = 0
    is_alone: bool = False
    # A seek or a pause has taken it back, so no more of it may start.
    is_withdrawn: bool = False


@dataclass(slots=True)
class _Batch:
    verdicts: Verdicts
    # The offset and key id of each record that it settles.
    settled: list[tuple[int, int]] = field(default_factory=list)
    first_sent_at: float = 0


class Seat:
    def __init__(self, partition: int, number: int, state: State, now: float) -> None:
        self.partition, self.number, self.state = partition, number, state
        self.epoch = 0
        # When work must have stopped. It moves on as the lease is renewed.
        self.deadline = -math.inf
        self.runs: set[Run] = set()
        self.confirmed = 0
        self._lease = 0.0
        self._last_sent_at = now
        self._gathering = _Batch(Verdicts(sequence=1))
        self._unconfirmed: deque[_Batch] = deque()

    def recall(self, epoch: int, applied: int) -> None:
        self.epoch, self.state = epoch, State.RECALLED
        if self.is_settled():
            self._gathering.verdicts.sequence = max(self._gathering.verdicts.sequence, applied + 1)

    def confirm(self, confirm: Confirm) -> None:
        while self._unconfirmed and self._unconfirmed[0].verdicts.sequence <= confirm.sequence:
            batch = self._unconfirmed.popleft()
            self.confirmed = batch.verdicts.sequence
            if self.confirmed == confirm.sequence:
                self._lease = confirm.lease_ms / 1000
                usable = self._lease - min(self._lease / 10, _LONGEST_MARGIN)
                self.deadline = max(self.deadline, batch.first_sent_at + usable)

    def settle(self, run: Run, failure: Failure | None) -> None:
        """Gives the verdict on the first record of a run. A failure takes the rest of the run back with it."""
        offset = run.records[0].record.offset
        if failure is None:
            self._gathering.verdicts.acks.append(offset)
            self._note_settled(run, 1)
        else:
            self._gathering.verdicts.failures.append(failure)
            self._gathering.verdicts.failures[-1].offset = offset
            self._note_settled(run, len(run.records))

    def give_back(self, run: Run) -> None:
        verdicts = self._gathering.verdicts
        verdicts.untried.extend(granted.record.offset for granted in run.records)
        if run.is_alone and verdicts.starting in verdicts.untried:
            verdicts.ClearField("starting")
        self._note_settled(run, len(run.records))

    def _note_settled(self, run: Run, count: int) -> None:
        for _ in range(count):
            self._gathering.settled.append((run.records.popleft().record.offset, run.key_id))
        if not run.records:
            self.runs.discard(run)

    def announce(self, run: Run) -> int:
        """Says that a run is about to start alone, and gives the batch that must be confirmed first."""
        self._gathering.verdicts.starting = run.records[0].record.offset
        return self._gathering.verdicts.sequence

    def is_settled(self) -> bool:
        """Nothing is held, and every verdict is confirmed or never will be."""
        has_verdicts = self._gathering.settled or any(batch.settled for batch in self._unconfirmed)
        return not self.runs and (self.state is State.ENDED or not has_verdicts)

    def is_forgotten(self, now: float) -> bool:
        is_old = now > self._last_sent_at + max(self._lease, _FORGOTTEN_AFTER)
        return is_old and self.state is not State.RECALLED and self.is_settled()

    def renewal_due_at(self) -> float:
        return self._last_sent_at + max(self._lease / 3, 0.01) if self.runs and self._may_send() else math.inf

    def _may_send(self) -> bool:
        return self.state is State.PRESENT and len(self._unconfirmed) < _MAX_UNCONFIRMED

    def poll(self, now: float, is_closing: bool) -> SeatRequest | None:
        """The next message to send. After a Leave the seat is no more."""
        if self.state is State.AWAY:
            self.state = State.KNOCKED
            return SeatRequest(partition=self.partition, seat=self.number, verdicts=Verdicts())
        if self.state is State.KNOCKED:
            return None
        if (is_closing or self.state is State.ENDED) and self.is_settled():
            return SeatRequest(partition=self.partition, seat=self.number, leave=Leave())
        if self.state is State.RECALLED:
            self.state = State.PRESENT
            return SeatRequest(partition=self.partition, seat=self.number, report=self._report(now))
        has_news = self._gathering.settled or self._gathering.verdicts.HasField("starting")
        if self._may_send() and (has_news or now >= self.renewal_due_at()):
            return SeatRequest(partition=self.partition, seat=self.number, verdicts=self._close_batch(now))
        return None

    def _close_batch(self, now: float) -> Verdicts:
        batch = self._gathering
        batch.first_sent_at = self._last_sent_at = now
        self._unconfirmed.append(batch)
        self._gathering = _Batch(Verdicts(sequence=batch.verdicts.sequence + 1))
        return batch.verdicts

    def _report(self, now: float) -> Report:
        self._close_batch(now)
        claims = [Claim(offset=held.record.offset, key_id=run.key_id) for run in self.runs for held in run.records]
        for batch in self._unconfirmed:
            sequence = batch.verdicts.sequence
            claims += [Claim(offset=offset, key_id=key_id, settled_in=sequence) for offset, key_id in batch.settled]
        return Report(epoch=self.epoch, batches=[batch.verdicts for batch in self._unconfirmed], claims=claims)
