"""What is Python's own about handlers: threads, cancellation and Ctrl-C."""

import asyncio
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import pytest
from servers import PATIENCE, Server, wait_until

from weirgate import AsyncClient, Client, Drained, Error, GroupSettings, Job


def test_a_thread_that_outlives_its_lease_keeps_its_key_and_its_ack_is_ignored(client: Client, server: Server) -> None:
    server.produce("aa")
    events: list[str] = []
    other_key_ran, stop = threading.Event(), threading.Event()

    def handle(job: Job) -> None:
        events.append(f"start {job.offset}")
        if len(events) == 1:
            server.freeze()
            assert job.lease_is_over(wait=PATIENCE)
            # Long enough for the server to end the seat, and grant the record anew.
            threading.Event().wait(0.3)
            server.thaw()
            server.produce("b")
            other_key_ran.wait(PATIENCE)
            events.append("late return")
        elif job.key == b"b":
            other_key_ran.set()
        elif job.offset == 1:
            stop.set()

    client.work("s", "g", handle, concurrency=2, settings=GroupSettings(lease=1), stop=stop)
    assert events == ["start 0", "start 2", "late return", "start 0", "start 1"]


@pytest.mark.parametrize("outcome", [False, SystemExit(3), StopIteration(), ValueError("\udc80")])
def test_any_odd_end_of_a_handler_is_a_failed_attempt(client: Client, server: Server, outcome: object) -> None:
    def handle(job: Job) -> Any:
        if isinstance(outcome, BaseException):
            raise outcome
        return outcome

    server.produce("a")
    assert client.drain("s", "g", handle, settings=GroupSettings(attempts=1)) == Drained(held=1)
    assert type(outcome).__name__ in server.group()["top_keys"][0]["error"]


def test_an_async_handler_is_refused_by_the_blocking_client(client: Client) -> None:
    async def handle(job: Job) -> None:
        raise AssertionError

    with pytest.raises(TypeError, match="AsyncClient"):
        client.work("s", "g", handle)  # type: ignore[arg-type]


def test_a_handler_may_use_its_client_and_threads_may_share_one(client: Client, server: Server) -> None:
    def copy(job: Job) -> None:
        client.produce("copies", [str(job.offset)])

    server.produce("abcd" * 5)
    with ThreadPoolExecutor() as threads:
        assert list(threads.map(lambda group: client.drain("s", group, copy, concurrency=4), "gh")) == [Drained()] * 2
    assert len(server.records("copies")) == 40


def test_work_on_a_thread_goes_on_after_the_main_thread_has_ended(server: Server) -> None:
    server.produce("abc")
    script = f"""
import threading, weirgate
def drain():
    threading.main_thread().join()
    settings = weirgate.GroupSettings(attempts=1)
    print(weirgate.Client({server.url!r}).drain("s", "g", lambda job: None, concurrency=2, settings=settings).held)
threading.Thread(target=drain).start()
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True, timeout=PATIENCE) == "0\n"
    assert server.group()["lag"] == 0


@pytest.mark.parametrize(
    ("broken", "raised"), [("threading.Thread.start", Error), ("weirgate._handlers.contents", RuntimeError)]
)
def test_a_failure_of_the_clients_own_ends_the_work_and_uses_no_attempt(
    client: Client, server: Server, broken: str, raised: type[Exception]
) -> None:
    def fail(*arguments: object) -> None:
        raise RuntimeError("out of order")

    server.produce("abc")
    # gRPC starts its own threads now.
    client.get_cursor("s", "c")
    attempts: list[int] = []
    with pytest.MonkeyPatch.context() as patch, pytest.raises(raised, match="out of order"):
        patch.setattr(broken, fail)
        client.drain("s", "g", lambda job: None, settings=GroupSettings(attempts=1, lease=600))
    assert client.drain("s", "g", lambda job: attempts.append(job.attempt)) == Drained()
    assert attempts == [1, 1, 1]


def test_what_cannot_be_called_is_refused_as_a_handler(client: Client, server: Server) -> None:
    server.produce("a")
    with pytest.raises(TypeError, match="give a function"):
        client.drain("s", "g", None, settings=GroupSettings(attempts=1))  # type: ignore[arg-type]


def test_ctrl_c_lets_the_running_handler_finish(server: Server) -> None:
    server.produce("aa")
    script = f"""
import signal, weirgate
signal.signal(signal.SIGINT, signal.default_int_handler)
weirgate.Client({server.url!r}).work("s", "g", lambda job: print(job.offset, flush=True) or input() and None)
"""
    pipe = subprocess.PIPE
    with subprocess.Popen([sys.executable, "-c", script], stdin=pipe, stdout=pipe, stderr=pipe, text=True) as worker:
        try:
            assert worker.stdout and worker.stdout.readline() == "0\n"
            worker.send_signal(signal.SIGINT)
            with pytest.raises(subprocess.TimeoutExpired):
                worker.wait(0.5)
            output, errors = worker.communicate("finish\n", PATIENCE)
        finally:
            worker.kill()
    assert output == "" and errors.endswith("KeyboardInterrupt\n")
    assert (server.group()["lag"], server.group()["running"]) == (1, 0)


def test_cancelling_work_cancels_its_handlers_and_gives_their_records_back(server: Server) -> None:
    attempts = []

    async def scenario() -> None:
        started = asyncio.Event()

        async def handle(job: Job) -> None:
            attempts.append(job.attempt)
            if not started.is_set():
                started.set()
                await asyncio.Event().wait()

        async with AsyncClient(server.url) as client:
            working = asyncio.create_task(client.work("s", "g", handle, settings=GroupSettings(lease=600)))
            await started.wait()
            working.cancel()
            await asyncio.wait([working])
            assert working.cancelled() and asyncio.all_tasks() == {asyncio.current_task()}
            await client.drain("s", "g", handle)

    server.produce("a")
    asyncio.run(scenario())
    assert attempts == [1, 1]


def test_a_cancellation_from_within_a_handler_is_a_failed_attempt(server: Server) -> None:
    async def handle(job: Job) -> None:
        raise asyncio.CancelledError

    async def scenario() -> Drained:
        async with AsyncClient(server.url) as client:
            return await client.drain("s", "g", handle, settings=GroupSettings(attempts=1))

    server.produce("a")
    assert asyncio.run(scenario()) == Drained(held=1)


def test_a_stop_with_nothing_unconfirmed_needs_no_server(client: Client, server: Server) -> None:
    server.produce("a")
    stop, handled = threading.Event(), threading.Event()
    with ThreadPoolExecutor() as threads:
        working = threads.submit(client.work, "s", "g", lambda job: handled.set(), stop=stop)
        try:
            assert handled.wait(PATIENCE)
            wait_until(lambda: server.group()["lag"] == 0, "the ack is confirmed")
            server.terminate()
        finally:
            stop.set()
        assert working.result(5) is None
