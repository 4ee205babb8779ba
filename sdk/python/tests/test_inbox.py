"""The reader's side of the protocol, with a scripted owner and no clock."""

import math
from typing import Any

from weirgate._abandoned import Abandoned
from weirgate._inbox import Inbox
from weirgate._proto.reading_pb2 import (
    Confirm,
    Ended,
    Failure,
    GiveBack,
    Grant,
    Note,
    ReadRequest,
    Recall,
    SeatRequest,
    SeatResponse,
    Verdicts,
)
from weirgate._proto.streams_pb2 import Record
from weirgate._seat import Run


class Scene:
    """An inbox that has a seat, with a lease of 10 seconds from time 0."""

    def __init__(self, concurrency: int = 2) -> None:
        self.abandoned = Abandoned()
        self.inbox, self.now, self.seat, self.epoch, self.credit = (
            Inbox(concurrency, 60_000, self.abandoned),
            0.0,
            1,
            1,
            0,
        )
        self.inbox.handle_connected()
        self.invite(1)

    def hear(self, **message: Any) -> None:
        self.inbox.handle_response(self.now, SeatResponse(**{"seat": self.seat, "epoch": self.epoch, **message}))

    def invite(self, seat: int) -> None:
        self.seat = seat
        self.hear(recall=Recall())
        assert self.sent().HasField("report")
        self.confirm(1)

    def confirm(self, sequence: int) -> None:
        self.hear(confirm=Confirm(sequence=sequence, lease_ms=10_000))

    def grant(self, keys: dict[int, int], alone: bool = False, **fields: Any) -> None:
        """Takes the key id of each offset."""
        notes = [Note(index=0, attempt=1, alone=True)] if alone else []
        self.credit -= len(set(keys.values()))
        self.hear(grant=Grant(records=[Record(offset=at) for at in keys], key_ids=keys.values(), notes=notes), **fields)

    def all_sent(self) -> list[SeatRequest]:
        request = self.inbox.poll_request(self.now) or ReadRequest()
        self.credit += request.credit.runs
        return list(request.seats)

    def sent(self) -> SeatRequest:
        [message] = self.all_sent()
        return message

    def take(self) -> Run:
        run = self.inbox.take(self.now)
        assert run
        return run

    def finish(self, run: Run, seconds: float = 1) -> None:
        while run.records:
            self.inbox.settle(run, None, seconds)
        self.inbox.release(self.now, run)


def offsets(run: Run) -> list[int]:
    return [granted.record.offset for granted in run.records]


def test_neighbours_of_one_key_are_a_run_and_keyless_records_are_not() -> None:
    scene = Scene(concurrency=9)
    scene.grant({0: 7, 3: 7, 1: 8, 2: 0, 4: 0})
    assert [offsets(scene.take()) for _ in range(4)] == [[0, 3], [1], [2], [4]]


def test_a_failure_takes_the_rest_of_its_run_with_it() -> None:
    scene = Scene()
    scene.grant({0: 7, 1: 7, 2: 7})
    run = scene.take()
    scene.inbox.settle(run, None, 1)
    scene.inbox.settle(run, Failure(error="no"), 1)
    assert not scene.inbox.may_go_on(0, run)
    scene.inbox.release(0, run)
    assert scene.sent().verdicts == Verdicts(sequence=2, acks=[0], failures=[Failure(offset=1, error="no")])


def test_a_lease_is_counted_from_the_first_sending_and_ends_early() -> None:
    scene = Scene()
    scene.grant({0: 7})
    run = scene.take()
    assert (run.seat.deadline, scene.inbox.poll_deadline()) == (9, 10 / 3)
    scene.now = 4
    assert scene.sent().verdicts == Verdicts(sequence=2)

    scene.now = 8
    scene.inbox.handle_connected()
    scene.hear(recall=Recall(applied=1))
    assert [batch.sequence for batch in scene.sent().report.batches] == [2, 3]
    scene.confirm(2)
    assert run.seat.deadline == 4 + 9


def test_a_report_has_what_is_unconfirmed_and_what_is_held() -> None:
    scene = Scene()
    scene.grant({0: 7, 1: 7, 2: 7, 3: 7})
    run = scene.take()
    for _ in range(2):
        scene.inbox.settle(run, None, 1)
        scene.sent()
    scene.confirm(2)
    scene.inbox.handle_connected()
    scene.inbox.settle(run, None, 1)
    assert scene.sent().verdicts == Verdicts(sequence=0)
    assert scene.all_sent() == []

    scene.hear(recall=Recall(applied=2), epoch=5)
    report = scene.sent().report
    assert (report.epoch, list(report.batches)) == (5, [Verdicts(sequence=3, acks=[1]), Verdicts(sequence=4, acks=[2])])
    assert {claim.offset: claim.settled_in for claim in report.claims} == {1: 3, 2: 4, 3: 0}


def test_an_unknown_seat_goes_on_from_what_the_owner_has_applied() -> None:
    scene = Scene()
    scene.hear(recall=Recall(applied=41), seat=2)
    assert [batch.sequence for batch in scene.sent().report.batches] == [42]


def test_what_an_older_owner_sends_is_dropped_but_uses_credit() -> None:
    scene = Scene()
    scene.grant({0: 7}, epoch=0)
    scene.hear(ended=Ended(), epoch=0)
    assert scene.inbox.take(0) is None
    assert (scene.all_sent(), scene.credit) == ([], 2)


def test_nothing_starts_without_a_lease() -> None:
    scene = Scene()
    scene.now = 9
    scene.grant({0: 7})
    assert scene.inbox.take(9) is None
    assert scene.sent().verdicts.untried == [0]


def test_an_ended_seat_starts_nothing_and_is_left_once_nothing_runs() -> None:
    scene = Scene(concurrency=1)
    scene.grant({0: 7, 1: 7, 2: 8})
    run = scene.take()
    scene.hear(ended=Ended())
    scene.inbox.settle(run, None, 1)
    assert not scene.inbox.may_go_on(0, run)
    assert scene.all_sent() == []
    scene.inbox.release(0, run)
    assert scene.inbox.take(0) is None
    assert scene.sent().HasField("leave")


def test_a_key_waits_for_a_handler_that_outlived_its_seat_and_others_do_not() -> None:
    scene = Scene()
    scene.grant({0: 7})
    late = scene.take()
    scene.hear(ended=Ended())
    scene.invite(2)
    scene.grant({0: 7})
    assert scene.inbox.take(0) is None
    scene.now = 1
    assert (scene.all_sent(), scene.credit) == ([], 1)
    scene.grant({1: 8})
    scene.finish(scene.take())
    scene.inbox.release(1, late)
    assert offsets(scene.take()) == [0]


def test_a_suspect_waits_for_quiet_and_a_confirmation_and_then_runs_alone() -> None:
    scene = Scene(concurrency=3)
    scene.grant({0: 7})
    other = scene.take()
    scene.grant({1: 8}, alone=True)
    assert (scene.all_sent(), scene.credit, scene.inbox.take(0)) == ([], 0, None)
    scene.finish(other)
    assert scene.sent().verdicts == Verdicts(sequence=2, acks=[0], starting=1)
    assert scene.inbox.take(0) is None
    scene.confirm(2)
    suspect = scene.take()
    scene.grant({2: 9})
    assert scene.inbox.take(0) is None
    scene.finish(suspect)
    assert offsets(scene.take()) == [2]


def test_credit_follows_speed_and_what_waits_too_long_goes_back() -> None:
    scene = Scene(concurrency=1)
    assert scene.credit == 1
    scene.grant({0: 7})
    scene.finish(scene.take(), seconds=0.001)
    scene.sent()
    assert scene.credit == 21
    scene.grant({1: 7, 2: 8, 3: 9})
    scene.take()
    scene.now = scene.inbox.poll_deadline()
    assert (scene.now, list(scene.sent().verdicts.untried), scene.credit) == (0.5, [2, 3], 0)


def test_verdicts_gather_while_too_many_batches_are_unconfirmed() -> None:
    scene = Scene()
    scene.grant(dict.fromkeys(range(100), 7))
    run, batches = scene.take(), 0
    for _ in range(70):
        scene.inbox.settle(run, None, 1)
        batches += len(scene.all_sent())
    assert (batches, scene.inbox.poll_deadline()) == (64, math.inf)
    scene.confirm(2)
    assert scene.sent().verdicts.acks == list(range(64, 70))


def test_closing_leaves_only_after_the_last_confirmation() -> None:
    scene = Scene(concurrency=1)
    scene.grant({0: 7, 1: 8})
    run = scene.take()
    scene.inbox.close()
    scene.finish(run)
    scene.grant({2: 9})
    assert scene.sent().verdicts == Verdicts(sequence=2, acks=[0], untried=[1, 2])
    assert scene.all_sent() == [] and not scene.inbox.is_settled()
    scene.confirm(2)
    assert scene.sent().HasField("leave") and scene.inbox.has_left()


def test_a_loner_whose_key_is_with_an_abandoned_handler_holds_up_no_other_and_still_runs_alone() -> None:
    scene = Scene()
    scene.abandoned.add((0, 7, 0), 0)
    scene.grant({0: 7}, alone=True)
    scene.grant({1: 8})
    other = scene.take()
    assert offsets(other) == [1]

    scene.abandoned.remove((0, 7, 0), 0)
    scene.finish(other)
    assert scene.inbox.take(scene.now) is None
    assert scene.sent().verdicts.HasField("starting")
    scene.confirm(2)
    assert offsets(scene.take()) == [0]


def test_a_pause_takes_back_the_grants_so_far_and_not_later_ones() -> None:
    scene = Scene(concurrency=1)
    scene.grant({0: 7, 1: 7, 2: 8})
    run = scene.take()
    scene.hear(give_back=GiveBack())
    scene.inbox.settle(run, None, 1)
    assert not scene.inbox.may_go_on(0, run)
    scene.inbox.release(0, run)
    assert scene.sent().verdicts == Verdicts(sequence=2, acks=[0], untried=[2, 1])
    scene.grant({1: 7})
    assert offsets(scene.take()) == [1]


def test_a_retry_does_not_overtake_untried_records() -> None:
    scene = Scene(concurrency=9)
    scene.grant({5: 7, 6: 8})
    scene.hear(grant=Grant(records=[Record(offset=0)], key_ids=[9], notes=[Note(index=0, attempt=2)]))
    assert [offsets(scene.take()) for _ in range(3)] == [[5], [6], [0]]
