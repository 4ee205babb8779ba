"""Keeps track of handlers that still run after their timeout, so that nothing of their keys starts beside them."""

import os
import threading

from ._seat import Lane


class Abandoned:
    """These are the abandoned handlers of one group. Any thread may use them."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        # The offsets of the records that they were given.
        self._offsets: dict[Lane, list[int]] = {}

    def add(self, lane: Lane, offset: int) -> None:
        with self._lock:
            self._offsets.setdefault(lane, []).append(offset)

    def remove(self, lane: Lane, offset: int) -> None:
        with self._lock:
            self._offsets[lane].remove(offset)
            if not self._offsets[lane]:
                del self._offsets[lane]

    def offset_in(self, lane: Lane) -> int | None:
        """Gives the offset that an abandoned handler of this lane is on, if there is one."""
        if lane not in self._offsets:
            return None
        with self._lock:
            return self._offsets[lane][0] if lane in self._offsets else None

    def count(self) -> int:
        with self._lock:
            return sum(map(len, self._offsets.values()))


# By process too, since a fork keeps no thread.
_by_group: dict[tuple[int, str, str, str], Abandoned] = {}


def of_group(servers: str, stream: str, group: str) -> Abandoned:
    """Gives what all of this process's work on a group shares, since a handler can outlast the call that began it."""
    return _by_group.setdefault((os.getpid(), servers, stream, group), Abandoned())
