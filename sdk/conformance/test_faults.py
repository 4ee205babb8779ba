"""Leases, resends and failover, as servers and readers freeze and die."""

import time
from pathlib import Path

from drivers import Driver
from servers import Server, free_port, wait_until


def test_a_slow_handler_outlives_a_short_lease(driver: Driver, server: Server) -> None:
    server.produce("a")
    worker = driver.begin("work", concurrency=2, lease_ms=1200)
    start = worker.start()
    worker.expect_silence(2.5)
    worker.answer(start)
    assert worker.done() == {"held": 0, "dead": 0}
    assert worker.history() == [(0, 1)]


def test_work_stops_before_the_lease_ends_when_the_server_is_frozen(driver: Driver, server: Server) -> None:
    server.produce("aa")
    worker = driver.begin("work", concurrency=2, lease_ms=3000)
    start = worker.start()
    server.freeze()
    frozen_at = time.monotonic()
    cancelled = worker.expect("cancelled")
    assert cancelled["cancelled"] == start.id
    assert 1.5 < cancelled["at"] - frozen_at < 2.95

    server.thaw()
    worker.ack_the_rest()
    assert worker.history() == [(0, 1), (0, 1), (1, 1)]


def test_verdicts_that_a_killed_server_never_read_are_sent_again(driver: Driver, server: Server) -> None:
    server.produce("abcabc")
    worker = driver.begin("work", concurrency=3, lease_ms=600_000)
    running = sorted([worker.start() for _ in range(3)], key=lambda start: start.offset)
    server.freeze()
    worker.answer(running[0])
    worker.answer(running[1], "reject", error="never")
    # Time for them to reach the frozen server's socket.
    worker.expect_silence(0.2)
    server.kill()
    server.start()

    # The third has run all the while, and its key must still be its own.
    for _ in range(2):
        worker.answer(worker.start())
    worker.answer(running[2])
    worker.ack_the_rest()
    worker.assert_each_ran_once_in_key_order(6)
    assert worker.result == {"held": 0, "dead": 1}


def test_restarts_under_load_repeat_nothing_and_keep_order(driver: Driver, server: Server) -> None:
    server.call("Streams/CreateStream", stream="s", partitions=2)
    server.produce(f"k{number % 23}" for number in range(1200))
    worker = driver.begin("work", concurrency=8)
    for count, start in enumerate(worker.starts_until_done()):
        worker.answer(start)
        if count in (300, 600, 900):
            server.terminate() if count == 600 else server.kill()
            server.start()
    worker.assert_each_ran_once_in_key_order(1200)


def test_a_record_that_kills_readers_runs_alone_and_is_then_charged(driver: Driver, server: Server) -> None:
    server.produce(["killer"])
    first = driver.begin("work", lease_ms=1000)
    first.start()
    first.kill()
    second = driver.begin("work")
    assert second.start().attempt == 1

    server.produce("ab")
    third = driver.begin("work", concurrency=4, backoff_ms=10)
    others = [third.start(), third.start()]
    second.kill()
    third.expect_silence(1.4)
    for start in others:
        third.answer(start)
    assert third.start().key == "killer"
    server.produce("cd")
    third.expect_silence(0.2)
    third.kill()

    last = driver.begin("work")
    last.ack_the_rest()
    assert sorted(last.history()) == [(0, 2), (3, 1), (4, 1)]


def test_a_dead_first_server_is_passed_over(driver: Driver, server: Server, dead_url: str) -> None:
    driver.run("produce", servers=f"{dead_url},{server.url}", records=[{}])
    assert len(server.records()) == 1


def test_a_frozen_first_server_is_passed_over(driver: Driver, server: Server, tmp_path: Path) -> None:
    with Server(tmp_path / "frozen") as frozen:
        frozen.freeze()
        began = time.monotonic()
        driver.run("produce", servers=f"{frozen.url}, {server.url}", records=[{}])
        assert time.monotonic() - began < 8
    assert len(server.records()) == 1


def test_work_moves_to_the_next_server_with_what_it_holds(driver: Driver, server: Server) -> None:
    server.produce("aab")
    next_port = free_port()
    worker = driver.begin("work", servers=f"{server.url},http://127.0.0.1:{next_port}", concurrency=2)
    one, other = worker.start(), worker.start()
    server.kill()
    worker.answer(one)
    server.port = next_port
    server.start()
    wait_until(lambda: server.group()["lag"] == 2, "the ack reaches the next server")
    worker.answer(other)
    worker.ack_the_rest()
    worker.assert_each_ran_once_in_key_order(3)
