"""Handlers that go on after their timeout, since they cannot be stopped."""

import asyncio
import subprocess
import sys
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
from servers import PATIENCE, Server, wait_until

from weirgate import AsyncClient, Client, Drained, Error, GroupSettings, Job


class Stubborn:
    """This handler hangs on the first attempt of offset 0, until it is let go."""

    def __init__(self) -> None:
        self.starts: list[int] = []
        self.let_go = threading.Event()

    def __call__(self, job: Job) -> None:
        self.starts.append(job.offset)
        if (job.offset, job.attempt) == (0, 1):
            self.let_go.wait()


@pytest.fixture
def stubborn() -> Iterator[Stubborn]:
    handler = Stubborn()
    yield handler
    handler.let_go.set()


def test_a_hung_thread_keeps_only_its_own_key_busy_and_its_late_ack_is_dropped(
    client: Client, server: Server, stubborn: Stubborn
) -> None:
    server.produce("aabc")
    stop, settings = threading.Event(), GroupSettings(backoff=0.001, attempts=0)
    with ThreadPoolExecutor() as threads:
        draining = threads.submit(client.drain, "s", "g", stubborn, settings=settings, timeout=0.5, stop=stop)
        try:
            wait_until(lambda: len(stubborn.starts) == 3, "the other keys have run")
            wait_until(lambda: any(key["attempt"] >= 2 for key in server.group()["top_keys"]), "it has failed again")
            assert server.group()["last_error"] == "the handler gave no answer within the timeout of 500ms"
            assert sorted(stubborn.starts) == [0, 2, 3]
            stubborn.let_go.set()
            assert draining.result(PATIENCE) == Drained()
        finally:
            stop.set()
    assert stubborn.starts[3:] == [0, 1]


def test_a_record_behind_a_hung_thread_is_held_and_never_skipped(
    client: Client, server: Server, stubborn: Stubborn
) -> None:
    server.produce("aa")
    settings = GroupSettings(attempts=1, on_failure="skip")
    assert client.drain("s", "g", stubborn, settings=settings, timeout=0.3) == Drained(held=1, dropped=1)
    assert stubborn.starts == [0]
    assert "offset 0 of this key still runs" in server.group()["top_keys"][0]["error"]


def test_a_later_call_starts_nothing_beside_a_hung_thread(client: Client, server: Server, stubborn: Stubborn) -> None:
    server.produce("a")
    for _ in range(2):
        assert client.drain("s", "g", stubborn, settings=GroupSettings(attempts=1), timeout=0.3) == Drained(held=1)
        server.call("Groups/RetryRecords", stream="s", group="g", all=True)
    assert stubborn.starts == [0]


def test_too_many_hung_threads_end_the_work(client: Client, server: Server, stubborn: Stubborn) -> None:
    def hang(job: Job) -> None:
        if job.offset % 2:
            stubborn.let_go.wait()

    # The successes between them keep the group from taking it for an outage.
    server.produce(f"k{number}" for number in range(600))
    with pytest.raises(Error, match="111 handlers still run") as failed:
        client.drain("s", "g", hang, concurrency=10, settings=GroupSettings(attempts=1), timeout=0.1)
    assert failed.value.reason == "LIMIT_REACHED"


def test_a_hung_thread_does_not_keep_its_process_from_exiting(server: Server) -> None:
    server.produce("a")
    script = f"""
import time, weirgate
settings = weirgate.GroupSettings(attempts=1)
weirgate.Client({server.url!r}).drain("s", "g", lambda job: time.sleep(600), settings=settings, timeout=0.2)
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=PATIENCE)


def test_a_task_that_ignores_its_cancellation_keeps_only_its_own_key_busy(server: Server) -> None:
    starts = []

    async def scenario() -> Drained:
        let_go = asyncio.Event()

        async def handle(job: Job) -> None:
            starts.append(job.offset)
            while job.offset == 0 and not let_go.is_set():
                with suppress(asyncio.CancelledError):
                    await let_go.wait()

        async with AsyncClient(server.url) as client:
            try:
                settings = GroupSettings(attempts=2, backoff=0.001)
                return await client.drain("s", "g", handle, settings=settings, timeout=0.3)
            finally:
                let_go.set()

    server.produce("aab")
    assert asyncio.run(scenario()) == Drained(held=1)
    assert starts == [0, 2]
