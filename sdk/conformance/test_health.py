"""With several servers, a client leaves one that is not serving, such as a node that is cut off from Kafka."""

from collections.abc import Iterator

import pytest

from drivers import Driver
from servers import Server, wait_until
from stand_in import HEALTH, StandIn


@pytest.fixture
def first(server: Server) -> Iterator[StandIn]:
    with StandIn(server) as node:
        yield node


@pytest.fixture
def second(driver: Driver, server: Server, first: StandIn) -> Iterator[StandIn]:
    with StandIn(server) as node:
        driver.defaults["servers"] = f"{first.url},{node.url}"
        yield node


def test_the_first_server_that_is_serving_is_chosen(driver: Driver, first: StandIn, second: StandIn) -> None:
    driver.run("produce", records=[{}])
    first.cut_off()
    driver.run("produce", records=[{}])
    assert (first.calls["Streams/Produce"], second.calls["Streams/Produce"]) == (1, 1)


def test_if_none_is_serving_one_that_answers_is_used(driver: Driver, first: StandIn, dead_url: str) -> None:
    first.is_serving = False
    assert driver.run("produce", servers=f"{dead_url},{first.url}", records=[{}])["records"] == 1
    assert driver.run("produce", servers=f"{first.url},{dead_url}", records=[{}])["records"] == 1


def test_a_drain_leaves_a_node_that_is_cut_off(driver: Driver, server: Server, first: StandIn, second: StandIn) -> None:
    server.produce("aab")
    worker = driver.begin("work", concurrency=2)
    running = [worker.start(), worker.start()]
    first.cut_off()
    for start in running:
        worker.answer(start)
    worker.ack_the_rest()
    worker.assert_each_ran_once_in_key_order(3)
    assert second.calls["Groups/Read"] == 1


def test_a_subscription_leaves_a_node_that_is_cut_off(
    driver: Driver, server: Server, first: StandIn, second: StandIn
) -> None:
    server.produce("a")
    reader = driver.begin("subscribe", cursor="c", drain=False)
    reader.record()
    first.cut_off()
    reader.send(next=True)
    server.produce("b")
    assert reader.record()["offset"] == 1
    reader.send(stop=True)
    assert reader.done() == {}
    assert server.cursor() == 2


def test_a_write_that_hangs_on_a_node_that_is_left_is_in_doubt(driver: Driver, first: StandIn, second: StandIn) -> None:
    first.hangs = True
    producer = driver.begin("produce", records=[{}])
    wait_until(lambda: first.calls["Streams/Produce"], "the write hangs")
    first.cut_off()
    assert producer.expect("error")["reason"] == "INTERRUPTED"
    assert second.calls["Streams/Produce"] == 0


def test_a_read_that_is_cut_off_and_then_refused_names_the_refusal(
    driver: Driver, first: StandIn, second: StandIn
) -> None:
    first.hangs = True
    second.fail("Streams/Subscribe", "UNAVAILABLE")
    reader = driver.begin("subscribe")
    wait_until(lambda: first.calls["Streams/Subscribe"], "the read hangs")
    first.cut_off()
    error = reader.expect("error")
    assert error["reason"] == "INTERRUPTED"
    assert "the stand-in fails with UNAVAILABLE" in error["error"]


def test_a_refusal_brings_a_check_at_once(driver: Driver, first: StandIn, second: StandIn) -> None:
    # It is serving until it has refused the call, whose resends are used up before the next regular check.
    first.stops_serving_on_refusal = True
    first.fail("Streams/Produce", "UNAVAILABLE")
    assert driver.run("produce", records=[{}])["records"] == 1
    assert first.refused["Streams/Produce"] and second.calls["Streams/Produce"] == 1


def test_a_client_stays_while_no_other_is_serving(
    driver: Driver, server: Server, first: StandIn, second: StandIn
) -> None:
    server.produce("a")
    reader = driver.begin("subscribe", drain=False)
    reader.record()
    reader.send(next=True)
    second.is_serving = False
    first.is_serving = False
    checks = second.calls[HEALTH]
    wait_until(lambda: second.calls[HEALTH] >= checks + 4, "the other has been checked several times")
    server.produce("b")
    assert reader.record()["offset"] == 1
    assert (first.calls["Streams/Subscribe"], second.calls["Streams/Subscribe"]) == (1, 0)


def test_a_lone_server_is_not_watched(driver: Driver, server: Server, first: StandIn) -> None:
    server.produce("a")
    first.is_serving = False
    reader = driver.begin("subscribe", servers=first.url, drain=False)
    reader.record()
    # A client may use one check to connect.
    checks = first.calls[HEALTH]
    reader.expect_silence(1.5)
    assert first.calls[HEALTH] == checks <= 1
