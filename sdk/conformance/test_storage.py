"""Faults of the server's storage, which readers wait out and single calls report."""

from collections.abc import Iterator

import pytest

from drivers import Driver
from servers import Server, wait_until
from stand_in import StandIn
from weirgate._proto.groups_pb2 import CONDITION_READ_ERROR, Group

each_fault = pytest.mark.parametrize("reason", ["STORAGE_FAILED", "DISK_FULL"])


@pytest.fixture
def node(driver: Driver, server: Server) -> Iterator[StandIn]:
    with StandIn(server) as node:
        driver.defaults["servers"] = node.url
        yield node


def fail_for_a_while(node: StandIn, method: str, reason: str) -> None:
    node.fail(method, reason)
    wait_until(lambda: node.refused[method] >= 3, f"{method} has been tried again")
    node.refusals.clear()


@each_fault
@pytest.mark.parametrize("method", ["Groups/Read", "Groups/GetGroup"])
def test_a_drain_waits_out_a_fault(driver: Driver, server: Server, node: StandIn, method: str, reason: str) -> None:
    server.produce("aab")
    worker = driver.begin("work")
    start = worker.start()
    fail_for_a_while(node, method, reason)
    worker.answer(start)
    worker.ack_the_rest()
    worker.assert_each_ran_once_in_key_order(3)


@each_fault
@pytest.mark.parametrize("method", ["Streams/Subscribe", "Cursors/SetCursor"])
def test_a_subscription_waits_out_a_fault(
    driver: Driver, server: Server, node: StandIn, method: str, reason: str
) -> None:
    server.produce("a")
    reader = driver.begin("subscribe", cursor="c", drain=False)
    reader.record()
    node.fail(method, reason)
    reader.send(next=True)
    fail_for_a_while(node, method, reason)
    wait_until(lambda: server.cursor() == 1, "the cursor follows")
    server.produce("b")
    assert reader.record()["offset"] == 1
    reader.send(stop=True)
    assert reader.done() == {}


@each_fault
def test_the_last_save_waits_out_a_fault(driver: Driver, server: Server, node: StandIn, reason: str) -> None:
    server.produce("a")
    reader = driver.begin("subscribe", cursor="c", drain=False)
    reader.record()
    node.fail("Cursors/SetCursor", reason)
    reader.send(stop=True)
    fail_for_a_while(node, "Cursors/SetCursor", reason)
    assert reader.done() == {}
    assert server.cursor() == 1


@pytest.mark.parametrize("reason", ["STORAGE_FAILED", "DISK_FULL", "UPGRADE_NEEDED"])
def test_a_single_call_fails_at_once_with_its_reason(driver: Driver, node: StandIn, reason: str) -> None:
    node.fail("Streams/Produce", reason)
    node.fail("Cursors/SetCursor", reason)
    assert driver.error("produce", records=[{}])["reason"] == reason
    assert driver.error("cursor", action="set", id="c", offset=0)["reason"] == reason
    assert node.refused == {"Streams/Produce": 1, "Cursors/SetCursor": 1}


def test_a_read_error_makes_a_drain_stuck_only_if_it_cannot_pass(driver: Driver, server: Server, node: StandIn) -> None:
    may_pass = True

    def with_a_read_error(response: bytes) -> bytes:
        group = Group.FromString(response)
        [partition] = group.partitions
        partition.condition = CONDITION_READ_ERROR
        partition.reason = "the broker is away"
        partition.may_pass = may_pass
        partition.drained_to = 0
        return group.SerializeToString()

    server.produce("a")
    node.edits["Groups/GetGroup"] = with_a_read_error
    worker = driver.begin("work")
    worker.answer(worker.start())
    wait_until(lambda: server.group()["lag"] == 0, "the partition is idle")
    polls = node.calls["Groups/GetGroup"]
    wait_until(lambda: node.calls["Groups/GetGroup"] >= polls + 3, "the drain has gone on asking")
    may_pass = False
    error = worker.expect("error")
    assert error["reason"] == "STUCK" and "the broker is away" in error["error"]
