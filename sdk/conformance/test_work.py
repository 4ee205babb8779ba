"""Handlers: their order, their number, their verdicts and their end."""

import random
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from drivers import Driver, Process, Start
from servers import Server, b64, wait_until


def test_each_key_runs_in_order_while_others_overtake_it(driver: Driver, server: Server) -> None:
    chance = random.Random(1)
    server.call("Streams/CreateStream", stream="s", partitions=3)
    server.produce(["slow"] * 20 + [f"k{int(chance.expovariate(0.2))}" for _ in range(600)])
    worker = driver.begin("work", concurrency=8)
    slow: list[Start] = []
    for _ in range(601):
        start = worker.start()
        slow.append(start) if start.key == "slow" else worker.answer(start)
    worker.answer(slow[0])
    worker.ack_the_rest()

    worker.assert_each_ran_once_in_key_order(620)
    assert worker.result == {"held": 0, "dead": 0}
    assert server.group()["lag"] == 0


def test_the_concurrency_is_reached_and_never_passed(driver: Driver, server: Server) -> None:
    server.produce(f"k{number}" for number in range(200))
    worker = driver.begin("work", concurrency=4)
    running = [worker.start() for _ in range(4)]
    for count in range(196):
        worker.answer(running.pop(0))
        running.append(worker.start())
        # By now it has records in hand.
        if count == 100:
            worker.expect_silence(0.2)
    for start in running:
        worker.answer(start)
    worker.done()
    assert max(map(len, worker.overlaps)) == 4


def test_partition_order_runs_one_record_at_a_time(driver: Driver, server: Server) -> None:
    server.produce(f"k{number}" for number in range(100))
    worker = driver.begin("work", concurrency=4, order="partition")
    worker.ack_the_rest()
    assert worker.history() == [(offset, 1) for offset in range(100)]
    assert max(map(len, worker.overlaps)) == 1


@pytest.mark.parametrize(("order", "key"), [("none", "k"), ("key", None)])
def test_unordered_records_run_together(driver: Driver, server: Server, order: str, key: str | None) -> None:
    server.produce([key] * 3)
    worker = driver.begin("work", concurrency=3, order=order)
    for start in [worker.start() for _ in range(3)]:
        worker.answer(start)
    worker.done()
    assert sorted(worker.history()) == [(0, 1), (1, 1), (2, 1)]


def test_work_follows_the_stream_from_where_it_is_told(driver: Driver, server: Server) -> None:
    server.produce("aaa")
    worker = driver.begin("work", drain=False, from_="end-1")
    worker.answer(worker.start())
    server.produce("a")
    worker.answer(worker.start())
    worker.send(stop=True)
    assert worker.done() == {}
    assert worker.history() == [(2, 1), (3, 1)]


@pytest.mark.parametrize("verdict", ["retry", "raise"])
def test_a_failed_record_runs_again_before_the_rest_of_its_key(driver: Driver, server: Server, verdict: str) -> None:
    server.produce("a" * 60)
    worker = driver.begin("work", concurrency=2, backoff_ms=10)
    # So far in, it is in the middle of a run.
    for start in worker.starts_until_done():
        worker.answer(start, verdict if start.offset == 40 and start.attempt < 3 else "ack", error="not yet")
    assert worker.history() == sorted([(offset, 1) for offset in range(60)] + [(40, 2), (40, 3)])


def test_a_retry_may_choose_its_delay(driver: Driver, server: Server) -> None:
    server.produce("a")
    worker = driver.begin("work", backoff_ms=3_600_000)
    worker.answer(worker.start(), "retry", error="busy", delay_ms=300)
    worker.ack_the_rest()
    first, second = worker.starts
    assert second.at - first.at >= 0.29


def test_a_delay_of_zero_is_the_backoff(driver: Driver, server: Server) -> None:
    server.produce("a")
    worker = driver.begin("work", backoff_ms=3_600_000)
    worker.answer(worker.start(), "retry", error="busy", delay_ms=0)
    wait_until(lambda: server.group()["delayed"] == 1, "the record waits")
    worker.expect_silence(0.3)


def test_a_redriven_record_says_so(driver: Driver, server: Server) -> None:
    server.produce("aa")
    first = driver.begin("work")
    first.answer(first.start(), "reject", error="no such customer")
    first.ack_the_rest()
    server.call("Groups/Redrive", stream="s", group="g")
    second = driver.begin("work")
    second.ack_the_rest()
    starts = first.starts + second.starts
    assert [(start.offset, start.record["redriven"]) for start in starts] == [(0, False), (1, False), (0, True)]


def test_a_rejected_record_is_a_dead_letter_and_its_key_goes_on(driver: Driver, server: Server) -> None:
    server.produce("aa")
    worker = driver.begin("work")
    worker.answer(worker.start(), "reject", error="no such customer")
    worker.ack_the_rest()
    assert (worker.history(), worker.result) == ([(0, 1), (1, 1)], {"held": 0, "dead": 1})
    [letter] = server.records("s.g.dead")
    assert {"name": "weirgate-error", "value": b64("no such customer")} in letter["headers"]


def test_a_held_record_stops_only_its_key_and_a_long_error_is_cut(driver: Driver, server: Server) -> None:
    server.produce("aab")
    worker = driver.begin("work")
    worker.answer(worker.start(), "hold", error="€" * 100_000)
    worker.ack_the_rest()
    assert (worker.history(), worker.result) == ([(0, 1), (2, 1)], {"held": 1, "dead": 0})
    assert server.group()["top_keys"][0]["error"].startswith("€" * 300)


@pytest.mark.parametrize(
    ("on_failure", "verdict", "held", "dead"),
    [("hold", "raise", 1, 0), ("dead-letter", "retry", 0, 1), ("skip", "retry", 0, 0)],
)
def test_attempts_run_out(driver: Driver, server: Server, on_failure: str, verdict: str, held: int, dead: int) -> None:
    server.produce("a")
    worker = driver.begin("work", attempts=2, backoff_ms=10, on_failure=on_failure)
    for start in worker.starts_until_done():
        worker.answer(start, verdict, error="the database is down")
    assert (worker.history(), worker.result) == ([(0, 1), (0, 2)], {"held": held, "dead": dead})
    assert all("the database is down" in key["error"] for key in server.group()["top_keys"])


def test_a_drain_in_which_nothing_succeeds_is_stuck(driver: Driver, server: Server) -> None:
    server.produce(f"k{number}" for number in range(100))
    worker = driver.begin("work", concurrency=4, backoff_ms=50, attempts=1000)
    while "start" in (message := worker.expect("start", "error")):
        worker.answer(message["start"], "retry", error="wrong password")
    assert message["reason"] == "STUCK" and "wrong password" in message["error"]


def test_a_drain_ends_an_outage_once_every_record_has_been_tried(driver: Driver, server: Server) -> None:
    server.produce("abcde")
    worker = driver.begin("work", attempts=2, backoff_ms=10)
    for start in worker.starts_until_done():
        worker.answer(start, "ack" if start.key == "a" else "retry", error="no such customer")
    assert worker.result == {"held": 4, "dead": 0}


def test_failures_in_an_outage_use_up_no_attempts_but_are_numbered(driver: Driver, server: Server) -> None:
    server.produce("abc")
    worker = driver.begin("work", drain=False, concurrency=3, attempts=2, backoff_ms=10)
    for start in [worker.start() for _ in range(3)]:
        worker.answer(start, "retry", error="the database is down")
    while (start := worker.start()).attempt < 3:
        worker.answer(start, "retry", error="the database is down")
    worker.answer(start)
    for _ in range(2):
        worker.answer(worker.start())
    wait_until(lambda: server.group()["lag"] == 0, "all three are acked")


def test_a_clean_stop_finishes_what_runs_and_gives_back_the_rest(driver: Driver, server: Server) -> None:
    server.produce("ab" * 100)
    first = driver.begin("work", concurrency=2, drain=False, lease_ms=600_000)
    for _ in range(50):
        first.answer(first.start())
    running = [first.start(), first.start()]
    first.send(stop=True)
    first.expect_silence(0.3)
    for start in running:
        first.answer(start)
    assert first.done() == {}
    assert (server.group()["lag"], server.group()["running"]) == (148, 0)

    second = driver.begin("work", concurrency=2)
    second.ack_the_rest()
    assert sorted(first.history() + second.history()) == [(offset, 1) for offset in range(200)]


def test_a_reader_that_slows_down_gives_back_what_it_has_not_started(driver: Driver, server: Server) -> None:
    server.produce(f"k{number}" for number in range(300))
    slow = driver.begin("work")
    for _ in range(100):
        slow.answer(slow.start())
    stuck = slow.start()
    other = driver.begin("work", concurrency=4)
    for _ in range(199):
        other.answer(other.start())
    slow.answer(stuck)
    assert slow.done() == other.done() == {"held": 0, "dead": 0}
    assert sorted(slow.history() + other.history()) == [(offset, 1) for offset in range(300)]


@contextmanager
def seeking(server: Server, to: str) -> Iterator[None]:
    """Runs its block once the group has moved. The call itself returns only when nothing from before it runs."""
    with ThreadPoolExecutor() as threads:
        seek = threads.submit(server.call, "Groups/SeekGroup", stream="s", group="g", to=to)
        floor = 0 if to == "start" else int(to)
        wait_until(lambda: server.group()["partitions"][0]["floor"] == floor, "the group has moved")
        yield
        seek.result()


def start_in_the_middle_of_a_run(worker: Process) -> Start:
    """Answers the first 40 records of a key, after which the client has more of them in hand."""
    for _ in range(40):
        worker.answer(worker.start())
    return worker.start()


def test_a_pause_stops_a_run_and_its_rest_goes_back_untried(driver: Driver, server: Server) -> None:
    server.produce("a" * 200)
    worker = driver.begin("work", lease_ms=600_000)
    running = start_in_the_middle_of_a_run(worker)
    # It returns after 2 seconds, since a record is running.
    server.call("Groups/PauseGroup", stream="s", group="g")
    worker.answer(running)
    wait_until(lambda: server.group()["running"] == 0, "the rest is given back")
    worker.expect_silence(0.2)
    assert server.group()["lag"] == 159

    server.call("Groups/ResumeGroup", stream="s", group="g")
    worker.ack_the_rest()
    assert worker.history() == [(offset, 1) for offset in range(200)]


def test_a_seek_stops_a_run(driver: Driver, server: Server) -> None:
    server.produce("a" * 200)
    worker = driver.begin("work", drain=False, lease_ms=600_000)
    running = start_in_the_middle_of_a_run(worker)
    with seeking(server, to="199"):
        worker.expect_silence(0.3)
        worker.answer(running)
    assert worker.start().offset == 199


def test_after_a_seek_a_record_runs_again_but_not_beside_itself(driver: Driver, server: Server) -> None:
    server.produce("aa")
    worker = driver.begin("work", concurrency=2, drain=False, lease_ms=600_000)
    worker.answer(worker.start())
    running = worker.start()
    wait_until(lambda: server.group()["lag"] == 1, "the first is acked")
    with seeking(server, to="start"):
        worker.expect_silence(0.2)
        worker.answer(running)
    for _ in range(2):
        worker.answer(worker.start())
    wait_until(lambda: server.group()["lag"] == 0, "both are acked again")
    assert worker.history() == [(0, 1), (1, 1)] * 2
