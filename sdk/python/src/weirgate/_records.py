"""Records, as they are written, read and handled."""

import math
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field

from ._proto import streams_pb2

Headers = tuple[tuple[str, bytes | None], ...]


@dataclass(frozen=True, slots=True)
class NewRecord:
    """A record to write. Text is encoded as UTF-8, and None is null, which differs from empty."""

    value: bytes | str | None
    _: KW_ONLY
    key: bytes | str | None = None
    """Records with one key go to one partition, and run in order."""
    headers: Mapping[str, bytes | str | None] | Sequence[tuple[str, bytes | str | None]] = ()
    timestamp: int | None = None
    """Milliseconds since 1970. The default is the time when the server takes it."""


@dataclass(frozen=True, slots=True)
class Record:
    """A record that was read. None is null, which differs from empty."""

    stream: str
    partition: int
    offset: int
    timestamp: int
    """Milliseconds since 1970."""
    key: bytes | None
    value: bytes | None
    headers: Headers = ()
    """Names and values, in the order written. A name may repeat."""


class Lease:
    """One run's view of its seat's lease. Once it is seen to be over it stays so, even if the seat is renewed."""

    def __init__(self, deadline: Callable[[], float] = lambda: math.inf) -> None:
        self._deadline = deadline
        self.has_ended = False
        # Held while the lease lasts. It does an Event's job, at a tenth of the cost of making one.
        self._lasts = threading.Lock()
        self._lasts.acquire()
        self._is_released = False

    def is_over(self, wait: float = 0) -> bool:
        """For any thread."""
        if wait > 0 and not self.has_ended and self._lasts.acquire(timeout=min(wait, threading.TIMEOUT_MAX)):
            self._lasts.release()
        if time.monotonic() >= self._deadline():
            self.has_ended = True
        return self.has_ended

    def end(self) -> None:
        """For the event loop's thread."""
        self.has_ended = True
        if not self._is_released:
            self._is_released = True
            self._lasts.release()


@dataclass(frozen=True, slots=True)
class Job(Record):
    """A record that a group has given to a handler."""

    attempt: int = 1
    """It counts from 1, and takes in every failure, even those in an outage, which use up no attempts."""
    redriven: bool = False
    """Whether it was a dead letter and has been redriven. Later records of its key may then have run before it."""
    _lease: Lease = field(default_factory=Lease, repr=False, compare=False, kw_only=True)

    def lease_is_over(self, wait: float = 0) -> bool:
        """Whether the handler must stop, since its timeout has passed or the record may go to another reader.

        What it returns is then ignored, and an asyncio handler is also cancelled. With `wait`, this blocks for up to
        that many seconds until it is so.
        """
        return self._lease.is_over(wait)


def contents(stored: streams_pb2.Record) -> tuple[int, int, bytes | None, bytes | None, Headers]:
    """The fields of a `Record` from its offset on."""
    return (
        stored.offset,
        stored.timestamp,
        stored.key if stored.HasField("key") else None,
        stored.value if stored.HasField("value") else None,
        tuple([(header.name, header.value if header.HasField("value") else None) for header in stored.headers]),
    )
