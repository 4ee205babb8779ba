"""Decides when all that was in a stream at some moment has been dealt with."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass

from ._connection import Backoff, Connection
from ._errors import Error, is_transient
from ._proto import groups_pb2 as api

# How long a drain that was stopped waits for its last counts.
_LAST_STATUS_TIMEOUT = 2.0


@dataclass(frozen=True, kw_only=True)
class Drained:
    """How a drain ended."""

    held: int = 0
    """Keys that wait for an operator."""
    dead_letters: int = 0
    """Those that were written meanwhile."""
    dropped: int = 0
    """Records that on_failure="skip" dropped meanwhile."""
    lost: int = 0
    """Offsets that retention removed meanwhile, before they were finished."""


class Drain:
    """A drain follows a group's status, from the one that it had at the start."""

    def __init__(self, connection: Connection, at_start: api.Group) -> None:
        self._connection = connection
        self._at_start = self._latest = at_start
        self._has_ended = False

    async def wait(self) -> None:
        """Returns once all that the group had at the start is dealt with."""
        pause = 0.005
        backoff = Backoff()
        while not self._has_ended:
            await asyncio.sleep(pause)
            pause = min(pause * 1.5, 0.1)
            try:
                await self._refresh(for_drain=True)
            except Error as error:
                # The reader already warns of a server that is away.
                if not is_transient(error):
                    await backoff.outlast(error)
            else:
                backoff = Backoff()
                self._has_ended = check(self._at_start, self._latest) is not None

    async def result(self) -> Drained:
        """Gives the counts once the work is over. It raises UNFINISHED if records were left or lost."""
        causes = []
        if not self._has_ended:
            causes.append("it was stopped before its end; run it again to finish the rest")
            # If no server answers, the counts are the last that were seen.
            with suppress(Error, asyncio.TimeoutError):
                await asyncio.wait_for(self._refresh(for_drain=False), _LAST_STATUS_TIMEOUT)
        drained = _counts(self._at_start, self._latest)
        if drained.lost:
            advice = "produce them again if they are needed, and raise the stream's --max-age or --max-size"
            causes.append(f"retention removed {drained.lost} of its records before they were finished; {advice}")
        if not causes:
            return drained
        name = f"group {self._at_start.group} of stream {self._at_start.stream}"
        error = Error("UNFINISHED", f"the drain of {name} did not finish: {'. Also, '.join(causes)}")
        error.drained = drained
        raise error

    async def _refresh(self, *, for_drain: bool) -> None:
        """With `for_drain`, the server ends an outage once every record has been tried, so that the drain can end."""
        request = api.GetGroupRequest(stream=self._at_start.stream, group=self._at_start.group, for_drain=for_drain)
        self._latest = await self._connection.call("Groups/GetGroup", request, api.Group)


def check(at_start: api.Group, group: api.Group) -> Drained | None:
    """None while there is more to do. It raises if that cannot be done."""
    pairs = list(zip(at_start.partitions, group.partitions, strict=False))
    name = f"group {group.group} of stream {group.stream}"
    # An outage may be left from earlier workers, so it takes a failure of these to show that it goes on.
    if not group.progress.succeeded and any(now.failed_probes > then.failed_probes for then, now in pairs):
        count = group.progress.dead + group.progress.dropped
        set_aside = f" ({count} ran out of attempts, and will not run again unaided)" if count else ""
        advice = f"fix the cause and run this again. The last error was {group.last_error!r}"
        raise Error("STUCK", f"in {name}, no record has succeeded, and many have failed{set_aside}; {advice}")
    unfinished = [
        now
        for then, now in pairs
        if now.drained_to < then.end
        or (_has_no_end(then) and (_has_no_end(now) or now.drained_to < now.end))
        or now.progress.redriving
        or now.condition == api.CONDITION_STOPPED
    ]
    if not unfinished:
        return _counts(at_start, group)
    if all(map(_is_stuck, unfinished)):
        raise Error("STUCK", f"{name} cannot go on in partition {unfinished[0].partition}: {unfinished[0].reason}")
    return None


def _counts(at_start: api.Group, group: api.Group) -> Drained:
    return Drained(
        held=group.progress.held,
        dead_letters=max(group.progress.dead_total - at_start.progress.dead_total, 0),
        dropped=max(group.progress.dropped - at_start.progress.dropped, 0),
        lost=max(group.progress.lost - at_start.progress.lost, 0),
    )


def _is_stuck(partition: api.GroupPartition) -> bool:
    if partition.condition == api.CONDITION_READ_ERROR and partition.may_pass:
        return False
    if partition.condition in (api.CONDITION_READ_ERROR, api.CONDITION_KEY_BUDGET):
        return not (partition.progress.running or partition.progress.delayed or partition.grantable)
    return partition.condition == api.CONDITION_STOPPED and not partition.progress.running


def _has_no_end(partition: api.GroupPartition) -> bool:
    """It only seems to have nothing left, since the server could not learn where it ends."""
    return partition.condition == api.CONDITION_READ_ERROR and partition.end <= partition.floor
