"""What is Python's own about subscriptions: exceptions, timeouts and other threads."""

import asyncio
import logging
from concurrent.futures import ThreadPoolExecutor

import pytest
from servers import PATIENCE, Server, wait_until
from stand_in import StandIn

from weirgate import AsyncClient, Client, Error


def test_a_record_whose_loop_raised_comes_again(client: Client, server: Server) -> None:
    server.produce("abc")
    with pytest.raises(ZeroDivisionError), client.subscribe("s", cursor="c") as records:
        for record in records:
            print(1 / (1 - record.offset))
    assert client.get_cursor("s", "c") == 1


def test_entering_fixes_the_position(client: Client, server: Server) -> None:
    server.produce("a")
    with client.subscribe("s", start="end") as records:
        server.produce("b")
        assert next(records).key == b"b"


def test_another_thread_can_end_a_subscription(client: Client, server: Server) -> None:
    server.produce("ab")
    with ThreadPoolExecutor() as threads, client.subscribe("s", cursor="c") as records:
        reading = threads.submit(lambda: [record.key for record in records])
        wait_until(lambda: server.cursor() == 2, "it waits for more")
    assert reading.result(PATIENCE) == [b"a", b"b"]


def test_a_drain_that_is_closed_early_is_unfinished(client: Client, server: Server) -> None:
    server.produce("ab")
    with client.subscribe("s", drain=True) as records, pytest.raises(Error, match="closed before its end") as failed:
        for _ in records:
            records.close()
    assert failed.value.reason == "UNFINISHED"


def test_a_wait_that_timed_out_loses_nothing(server: Server) -> None:
    async def scenario() -> list[int]:
        async with AsyncClient(server.url) as client, client.subscribe("s") as records:
            first = await anext(records)
            with pytest.raises(asyncio.TimeoutError):
                await asyncio.wait_for(anext(records), 0.05)
            server.produce("b")
            return [first.offset, (await anext(records)).offset]

    server.produce("a")
    assert asyncio.run(scenario()) == [0, 1]


def test_a_cursor_with_a_time_to_live_expires_once_it_is_unused(client: Client, server: Server) -> None:
    server.produce("a")
    with client.subscribe("s", cursor="c", cursor_ttl=1, drain=True) as records:
        assert len(list(records)) == 1
    assert client.set_cursor("s", "other", 1, ttl=1) == client.get_cursor("s", "c") == 1
    wait_until(lambda: client.get_cursor("s", "c") is client.get_cursor("s", "other") is None, "both expire")


def test_making_a_cursor_is_logged(client: Client, server: Server, caplog: pytest.LogCaptureFixture) -> None:
    caplog.set_level(logging.INFO, "weirgate")
    server.produce("a")
    for _ in range(2):
        with client.subscribe("s", cursor="c", drain=True) as records:
            list(records)
    assert caplog.record_tuples == [
        ("weirgate", logging.INFO, "made cursor c of stream s, which was new or had expired")
    ]


def test_a_fault_of_many_saves_is_logged_once(server: Server, caplog: pytest.LogCaptureFixture) -> None:
    server.call("Streams/CreateStream", stream="s", partitions=4)
    server.produce("abcdefgh")
    with StandIn(server) as node, Client(node.url) as client, client.subscribe("s", cursor="c") as records:
        node.fail("Cursors/SetCursor", "DISK_FULL")
        for _ in range(8):
            next(records)
        wait_until(lambda: node.refused["Cursors/SetCursor"] > 20, "the saves have been tried again")
        node.refusals.clear()
        assert ["DISK_FULL" in message for message in caplog.messages] == [True]
