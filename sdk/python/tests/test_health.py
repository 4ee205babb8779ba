"""What is Python's own about watching servers: its tasks and timers."""

import asyncio
import gc
import weakref

from servers import Server, wait_until
from stand_in import HEALTH, StandIn

from weirgate import AsyncClient, Client


def test_no_task_outlives_a_client_that_has_just_left_a_server(server: Server) -> None:
    async def scenario(first: StandIn, second: StandIn) -> None:
        async with AsyncClient(f"{first.url},{second.url}") as client:
            await client.produce("s", ["a"])
            first.is_serving = False
            first.fail("Streams/Produce", "UNAVAILABLE")
            await client.produce("s", ["b"])
        assert asyncio.all_tasks() == {asyncio.current_task()}
        checks = first.calls[HEALTH] + second.calls[HEALTH]
        # No condition shows that a check does not come.
        await asyncio.sleep(1.3)
        assert first.calls[HEALTH] + second.calls[HEALTH] == checks

    with StandIn(server) as first, StandIn(server) as second:
        asyncio.run(scenario(first, second))


def test_checks_do_not_keep_alive_a_client_that_was_dropped(server: Server) -> None:
    client = Client(f"{server.url},{server.url}")
    client.produce("s", ["a"])
    connection = weakref.ref(client._core._connection)
    del client

    def is_freed() -> bool:
        gc.collect()
        return connection() is None

    wait_until(is_freed, "the connection is freed")
