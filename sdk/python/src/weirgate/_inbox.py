"""The reader's side of Groups.Read, with no I/O and no clock. reading.proto gives the rules.

Every granted run is in one of the queues here, or was taken and is yet to be released.
"""

import math
from collections import deque
from collections.abc import Callable

from . import _verdict
from ._abandoned import Abandoned
from ._errors import log
from ._pace import Pace
from ._proto.reading_pb2 import Failure, Grant, ReadRequest, SeatResponse
from ._seat import Granted, Lane, Run, Seat, State

# A run that has not started after this long is given back, for a reader that is free.
_STALE_AFTER = 0.5
_REQUEST_BYTES = 1 << 20


class Inbox:
    def __init__(self, concurrency: int, timeout_ms: int, abandoned: Abandoned) -> None:
        self._concurrency = concurrency
        self._timeout_ms = timeout_ms
        self._abandoned = abandoned
        self._pace = Pace(concurrency)
        self._seats: dict[tuple[int, int], Seat] = {}
        # These start in the order of their grants, not of their offsets, so a retry never overtakes an untried record.
        self._waiting: deque[Run] = deque()
        # Runs whose key is still with a handler that outlived its lease or its timeout. Keeping them keeps other
        # readers off it too.
        self._blocked: deque[Run] = deque()
        # Runs that may kill readers. While there are any, nothing else starts.
        self._loners: deque[Run] = deque()
        # The batch that announced the first of them.
        self._announced_in: int | None = None
        self._loner_is_running = False
        self._taken_lanes: set[Lane] = set()
        self.is_closing = False

    def handle_connected(self) -> None:
        self._pace.reconnected()
        for seat in self._seats.values():
            if seat.state is not State.ENDED:
                seat.state = State.AWAY

    def handle_response(self, now: float, response: SeatResponse) -> None:
        kind, place = response.WhichOneof("message"), (response.partition, response.seat)
        if kind is None:
            return
        if place not in self._seats:
            # Of a seat that it does not know, the reader holds nothing, and leaves it unless it is offered.
            self._seats[place] = Seat(*place, State.ENDED if kind in ("grant", "ended") else State.AWAY, now)
        seat = self._seats[place]
        if kind == "grant":
            self._accept(now, seat, response.epoch, response.grant)
        elif response.epoch < seat.epoch or seat.state is State.ENDED:
            return
        elif kind == "recall":
            seat.recall(response.epoch, response.recall.applied)
        elif kind == "confirm":
            if refused := list(response.confirm.refused):
                log.warning("the server refused verdicts on offsets %s of partition %d", refused, seat.partition)
            seat.confirm(response.confirm)
        elif kind == "give_back":
            self._withdraw(seat)
        elif kind == "ended":
            seat.state = State.ENDED
            self._withdraw(seat)

    def _withdraw(self, seat: Seat) -> None:
        """Starts nothing more of a seat's grants so far. The rest of a taken run goes back when it is released."""
        for run in seat.runs:
            run.is_withdrawn = True
        self._give_back(lambda run: run.is_withdrawn)

    def _accept(self, now: float, seat: Seat, epoch: int, grant: Grant) -> None:
        runs = _split_into_runs(now, seat, grant)
        self._pace.granted(len(runs), len(grant.records), grant.bytes)
        if epoch != seat.epoch or seat.state not in (State.RECALLED, State.PRESENT):
            return
        seat.runs.update(runs)
        for run in runs:
            if self.is_closing:
                seat.give_back(run)
            else:
                self._line_up(run)

    def _line_up(self, run: Run) -> None:
        (self._loners if run.is_alone else self._waiting).append(run)

    def _is_busy(self, lane: Lane) -> bool:
        return lane in self._taken_lanes or self._abandoned.offset_in(lane) is not None

    def take(self, now: float) -> Run | None:
        """A run that may start now, if there is one and a handler is free."""
        while len(self._taken_lanes) < self._concurrency and (run := self._next_in_line()):
            if self._is_busy(run.lane):
                self._blocked.append(run)
            elif not self.may_go_on(now, run):
                run.seat.give_back(run)
            else:
                self._taken_lanes.add(run.lane)
                self._loner_is_running = run.is_alone
                return run
        return None

    def _next_in_line(self) -> Run | None:
        if self._loner_is_running:
            return None
        # One that cannot start must not be announced, nor keep the others waiting.
        while self._loners and self._abandoned.offset_in(self._loners[0].lane) is not None:
            self._blocked.append(self._loners.popleft())
            self._announced_in = None
        if not self._loners:
            return self._waiting.popleft() if self._waiting else None
        if self._announced_in is None or self._loners[0].seat.confirmed < self._announced_in:
            return None
        self._announced_in = None
        return self._loners.popleft()

    def may_go_on(self, now: float, run: Run) -> bool:
        """Whether the next record of a run may start."""
        return bool(run.records) and now < run.seat.deadline and not run.is_withdrawn and not self.is_closing

    def settle(self, run: Run, failure: Failure | None, seconds: float) -> None:
        """Gives the verdict on the first record of a taken run, and the time that it took."""
        self._pace.timed(seconds)
        run.seat.settle(run, failure)

    def release(self, now: float, run: Run) -> None:
        """Says that a taken run's handler has returned or is abandoned. What is left of it goes back untried."""
        run.seat.give_back(run)
        self._taken_lanes.remove(run.lane)
        self._loner_is_running = False
        if self._blocked:
            self.review_blocked(now)

    def has_blocked(self) -> bool:
        return bool(self._blocked)

    def review_blocked(self, now: float) -> None:
        """Lines up the blocked runs whose keys are free, and fails those that have waited a whole timeout."""
        for _ in range(len(self._blocked)):
            run = self._blocked.popleft()
            abandoned_offset = self._abandoned.offset_in(run.lane)
            if abandoned_offset is None and run.lane not in self._taken_lanes:
                run.waits_since = now
                self._line_up(run)
            elif abandoned_offset is not None and now >= run.waits_since + self._timeout_ms / 1000:
                offset = run.records[0].record.offset
                run.seat.settle(run, _verdict.kept_waiting(self._timeout_ms, offset, abandoned_offset))
            else:
                self._blocked.append(run)

    def _give_back(self, is_unwanted: Callable[[Run], bool]) -> None:
        if self._loners and is_unwanted(self._loners[0]):
            self._announced_in = None
        for queue in (self._waiting, self._blocked, self._loners):
            for _ in range(len(queue)):
                if is_unwanted(run := queue.popleft()):
                    run.seat.give_back(run)
                else:
                    queue.append(run)

    def close(self) -> None:
        """Takes no more. Once what was taken is released and its verdicts are confirmed, it leaves its seats."""
        self.is_closing = True
        self._give_back(lambda run: True)

    def has_left(self) -> bool:
        return self.is_closing and not self._seats

    def is_settled(self) -> bool:
        return all(seat.is_settled() for seat in self._seats.values())

    def poll_request(self, now: float) -> ReadRequest | None:
        """What to send now. Call it until it gives None."""
        if now >= self._stale_at():
            self._pace.fell_behind()
            # The younger ones go too, or they would run first. The first loner would have to wait on any reader.
            stale = {*self._waiting, *list(self._loners)[1:]}
            self._give_back(stale.__contains__)
        if self._loners and not self._taken_lanes and self._announced_in is None:
            self._announced_in = self._loners[0].seat.announce(self._loners[0])

        messages, size = [], 0
        for place, seat in list(self._seats.items()):
            if seat.is_forgotten(now):
                del self._seats[place]
            elif size < _REQUEST_BYTES and (message := seat.poll(now, self.is_closing)):
                messages.append(message)
                size += message.ByteSize()
                if message.HasField("leave"):
                    del self._seats[place]
        credit = self._pace.top_up(
            held_runs=len(self._waiting) + len(self._taken_lanes),
            waiting_bytes=sum(run.size for run in self._waiting),
            wants_more=not (self.is_closing or self._loners or self._loner_is_running),
        )
        return ReadRequest(credit=credit, seats=messages) if credit or messages else None

    def poll_deadline(self) -> float:
        """When to call `poll_request` if nothing else happens. It may be infinite."""
        return min([self._stale_at(), *(seat.renewal_due_at() for seat in self._seats.values())])

    def _stale_at(self) -> float:
        first_waiting = self._waiting[0].waits_since if self._waiting else math.inf
        second_loner = self._loners[1].waits_since if len(self._loners) > 1 else math.inf
        return min(first_waiting, second_loner) + _STALE_AFTER


def _split_into_runs(now: float, seat: Seat, grant: Grant) -> list[Run]:
    notes = {note.index: note for note in grant.notes}
    record_size = grant.bytes // max(len(grant.records), 1)
    runs: list[Run] = []
    for index, (record, key_id) in enumerate(zip(grant.records, grant.key_ids, strict=True)):
        if not (key_id and runs and runs[-1].key_id == key_id):
            runs.append(Run(seat, key_id, (seat.partition, key_id, 0 if key_id else record.offset), now))
        run, note = runs[-1], notes.get(index)
        run.records.append(Granted(record, note.attempt, note.redriven) if note else Granted(record))
        run.size += record_size
        run.is_alone |= bool(note and note.alone)
    return runs
