"""A subscription keeps its cursor alive, and never undoes a seek or a delete."""

import pytest

from drivers import Driver, Process
from servers import Json, Server, wait_until
from stand_in import StandIn
from weirgate._proto.cursors_pb2 import Cursor

SET = "Cursors/SetCursor"


def subscribe_with_ttl(driver: Driver, server: Server, ttl_ms: int, **fields: object) -> Process:
    """The client is not told the time to live. The cursor is kept alive for it until it has its first record."""

    def renew() -> None:
        server.call(SET, stream="s", id="c", offset=0, ttl_ms=ttl_ms)

    renew()
    reader = driver.begin("subscribe", cursor="c", **fields)

    def has_begun() -> bool:
        renew()
        return reader.has_written()

    wait_until(has_begun, "the subscription has begun")
    return reader


def seek(server: Server, to: str) -> None:
    server.call("Cursors/SeekCursor", stream="s", id="c", to=to)


def delete(server: Server) -> None:
    server.call("Cursors/DeleteCursor", stream="s", id="c")


def finish_two_and_hold_the_third(reader: Process, server: Server) -> None:
    for _ in range(2):
        reader.record()
        reader.send(next=True)
    reader.record()
    wait_until(lambda: server.cursor() == 2, "the cursor follows")


def finish_one_more_until_a_set_gives(offset: int, reader: Process, node: StandIn) -> None:
    answers: list[int] = []

    def note(response: bytes) -> bytes:
        answers.append(Cursor.FromString(response).offset)
        return response

    node.edits[SET] = note
    reader.send(next=True)
    reader.record()
    wait_until(lambda: offset in answers, f"a set has given the offset {offset}")


def produce_many_batches(server: Server) -> int:
    """Gives the number of records."""
    requests, rows = 20, [("k", "x" * 32_000)] * 25
    for _ in range(requests):
        server.produce_rows(rows)
    return requests * len(rows)


def read_until_it_fails(reader: Process) -> Json:
    while "record" in (message := reader.expect("record", "error")):
        reader.send(next=True)
    return message


@pytest.mark.parametrize("reply", ["next", "stop"])
@pytest.mark.parametrize(("change", "left_at"), [("seek", 0), ("delete", -1)])
def test_a_seek_or_a_delete_ends_the_subscription_and_stays(
    driver: Driver, server: Server, change: str, left_at: int, reply: str
) -> None:
    server.produce("abc")
    reader = driver.begin("subscribe", cursor="c", drain=False)
    finish_two_and_hold_the_third(reader, server)
    seek(server, "start") if change == "seek" else delete(server)
    # After `next` the reader waits for a record that never comes, and the failure must end that wait.
    reader.send(**{reply: True})
    assert reader.expect("error")["reason"] == "CURSOR_MOVED"
    assert server.cursor() == left_at


def test_a_seek_forward_is_kept_and_a_seek_back_from_there_is_seen(driver: Driver, server: Server) -> None:
    server.produce("abcdefgh")
    with StandIn(server) as node:
        reader = driver.begin("subscribe", servers=node.url, cursor="c")
        finish_two_and_hold_the_third(reader, server)
        seek(server, "7")
        finish_one_more_until_a_set_gives(7, reader, node)
        reader.expect_silence(0.2)
        seek(server, "5")
        reader.send(next=True)
        assert read_until_it_fails(reader)["reason"] == "CURSOR_MOVED"
    assert server.cursor() == 5


def test_a_subscription_follows_a_seek_forward(driver: Driver, server: Server) -> None:
    end = produce_many_batches(server)
    with StandIn(server) as node:
        reader = driver.begin("subscribe", servers=node.url, cursor="c")
        finish_two_and_hold_the_third(reader, server)
        seek(server, "end-1")
        finish_one_more_until_a_set_gives(end - 1, reader, node)
        reader.send(next=True)
        offsets = [record["offset"] for record in reader.read_the_rest()]
    # What the client has in hand may still be given.
    assert len(offsets) < end / 2
    assert offsets == [*range(4, 3 + len(offsets)), end - 1]
    assert server.cursor() == end


def test_a_seek_past_the_end_of_a_drain_ends_it_and_stays(driver: Driver, server: Server) -> None:
    end = produce_many_batches(server)
    with StandIn(server) as node:
        reader = driver.begin("subscribe", servers=node.url, cursor="c")
        finish_two_and_hold_the_third(reader, server)
        server.produce("abc")
        seek(server, "end-1")
        finish_one_more_until_a_set_gives(end + 2, reader, node)
        reader.send(next=True)
        offsets = [record["offset"] for record in reader.read_the_rest()]
    assert len(offsets) < end / 2
    assert offsets == [*range(4, 4 + len(offsets))]
    assert server.cursor() == end + 2


def test_a_save_that_can_never_succeed_ends_the_subscription(driver: Driver, server: Server) -> None:
    server.produce("a")
    with StandIn(server) as node:
        node.fail(SET, "PERMISSION_DENIED")
        reader = driver.begin("subscribe", servers=node.url, cursor="c", drain=False)
        assert read_until_it_fails(reader)["reason"] == "PERMISSION_DENIED"


def test_a_slow_drain_keeps_its_cursor_alive(driver: Driver, server: Server) -> None:
    server.produce("ab")
    reader = subscribe_with_ttl(driver, server, ttl_ms=1500)
    reader.record()
    # The server has sent everything, so its call is over, and keeps nothing alive.
    reader.expect_silence(3)
    assert server.cursor() == 0
    reader.send(next=True)
    assert len(reader.read_the_rest()) == 1
    wait_until(lambda: server.cursor() == -1, "the cursor expires once it is unused")


def test_a_deleted_cursor_with_a_time_to_live_is_not_made_again(driver: Driver, server: Server) -> None:
    server.produce("a")
    reader = subscribe_with_ttl(driver, server, ttl_ms=3000, drain=False)
    reader.record()
    reader.send(next=True)
    wait_until(lambda: server.cursor() == 1, "the cursor follows")
    delete(server)
    assert reader.expect("error")["reason"] == "CURSOR_MOVED"
    assert server.cursor() == -1


def test_a_cursor_that_expired_while_it_could_not_be_set_is_made_again(driver: Driver, server: Server) -> None:
    server.produce("abcd")
    with StandIn(server) as node:
        reader = subscribe_with_ttl(driver, server, ttl_ms=1500, servers=node.url)
        finish_two_and_hold_the_third(reader, server)
        node.fail(SET, "UNAVAILABLE")
        wait_until(lambda: server.cursor() == -1, "the cursor expires")
        node.refusals.clear()
        wait_until(lambda: server.cursor() == 2, "the cursor is made again")
        assert int(server.call("Cursors/GetCursor", stream="s", id="c")[0]["ttl_ms"]) == 1500
        reader.send(next=True)
        assert len(reader.read_the_rest()) == 1


def test_a_seek_while_the_cursor_could_not_be_set_is_not_taken_for_expiry(driver: Driver, server: Server) -> None:
    server.produce("abc")
    with StandIn(server) as node:
        reader = subscribe_with_ttl(driver, server, ttl_ms=1500, servers=node.url)
        finish_two_and_hold_the_third(reader, server)
        # A later set shows that the reader has had the answer, without which it cannot see a seek back.
        sets = node.calls[SET]
        wait_until(lambda: node.calls[SET] > sets, "the cursor is renewed")
        node.fail(SET, "UNAVAILABLE")
        wait_until(lambda: server.cursor() == -1, "the cursor expires")
        seek(server, "start")
        node.refusals.clear()
        reader.send(next=True)
        assert reader.expect("error")["reason"] == "CURSOR_MOVED"
    assert server.cursor() == 0
