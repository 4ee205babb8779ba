"""Runs a handler on a group's records."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from . import _verdict
from ._connection import Connection
from ._drain import Drained, wait_until_drained
from ._errors import Error, invalid, log
from ._inbox import Inbox
from ._proto.groups_pb2 import CreateGroupRequest, Group
from ._reader import Reader
from ._records import Job, Lease, contents
from ._seat import Run
from ._verdict import Verdict

AsyncHandler = Callable[[Job], Awaitable[Verdict | None]]

# So that the errors of all the handlers at once fit in one message.
_MAX_CONCURRENCY = 10_000
# How long leaving waits for the server to confirm the last verdicts.
_LEAVE_TIMEOUT = 10.0


def check_concurrency(concurrency: int) -> None:
    if not 1 <= concurrency <= _MAX_CONCURRENCY:
        raise invalid(f"the concurrency is {concurrency}; give a number from 1 to {_MAX_CONCURRENCY}")


async def work(
    connection: Connection,
    request: CreateGroupRequest,
    handler: AsyncHandler,
    concurrency: int,
    stop: asyncio.Event | None,
    *,
    drains: bool,
) -> Drained:
    check_concurrency(concurrency)
    at_start = await connection.call("Groups/CreateGroup", request, Group)
    inbox = Inbox(concurrency)
    reader = Reader(connection, request.stream, request.group, inbox)
    handlers = _Handlers(request.stream, handler, inbox, reader.wake)

    reading = asyncio.create_task(reader.run(handlers.start_runs))
    draining = asyncio.create_task(wait_until_drained(connection, at_start)) if drains else None
    stopping = asyncio.create_task((stop or asyncio.Event()).wait())
    tasks: list[asyncio.Task[Any]] = [task for task in (reading, draining, stopping) if task]
    try:
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            await handlers.finish()
        except asyncio.CancelledError:
            handlers.interrupt()
            await handlers.finish()
            # So that no other reader has to wait for the lease.
            await asyncio.wait([reading], timeout=_LEAVE_TIMEOUT)
            raise
        drained = draining if draining and draining.done() else None
        await asyncio.wait([reading], timeout=_LEAVE_TIMEOUT)
        if reading.done():
            reading.result()
        elif not inbox.is_settled():
            raise Error("INTERRUPTED", "the server did not confirm the last verdicts, so those records may run again")
        return drained.result() if drained else Drained(stopped=True)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


@dataclass(slots=True)
class _Running:
    task: asyncio.Task[None]
    lease: Lease
    watchdog: asyncio.TimerHandle


class _Handlers:
    """A task for each run that has been taken."""

    def __init__(self, stream: str, handler: AsyncHandler, inbox: Inbox, on_news: Callable[[], None]) -> None:
        self._stream, self._handler, self._inbox, self._on_news = stream, handler, inbox, on_news
        self._running: dict[Run, _Running] = {}
        self._loop = asyncio.get_running_loop()

    def start_runs(self) -> None:
        while run := self._inbox.take(time.monotonic()):
            lease = Lease(partial(getattr, run.seat, "deadline"))
            task = self._loop.create_task(self._run(run, lease))
            # A callback, since a task that is cancelled before it starts runs none of its own code.
            task.add_done_callback(partial(self._release, run))
            self._running[run] = _Running(task, lease, self._watch(run))

    async def finish(self) -> None:
        """Starts nothing new, and waits for the handlers that are running."""
        self._inbox.close()
        self._on_news()
        while self._running:
            await asyncio.wait([running.task for running in self._running.values()])

    def interrupt(self) -> None:
        for running in self._running.values():
            self._interrupt(running)

    async def _run(self, run: Run, lease: Lease) -> None:
        while not lease.has_ended and self._inbox.may_go_on(started_at := time.monotonic(), run):
            stored, attempt = run.records[0]
            job = Job(self._stream, run.seat.partition, *contents(stored), attempt, _lease=lease)
            try:
                verdict = _verdict.of_result(await self._handler(job))
            except (Exception, asyncio.CancelledError) as error:
                verdict = _verdict.of_exception(job, error)
            # A handler that was told to stop may have returned with its work half done.
            if lease.has_ended:
                return
            self._inbox.settle(run, verdict._failure, time.monotonic() - started_at)
            self._on_news()
            if run.records:
                # A handler that never waits must not keep renewals from being sent.
                await asyncio.sleep(0)

    def _release(self, run: Run, _: object) -> None:
        self._running.pop(run).watchdog.cancel()
        self._inbox.release(time.monotonic(), run)
        self.start_runs()
        self._on_news()

    def _watch(self, run: Run) -> asyncio.TimerHandle:
        return self._loop.call_later(run.seat.deadline - time.monotonic(), self._check_lease, run)

    def _check_lease(self, run: Run) -> None:
        running = self._running[run]
        if not running.lease.is_over():
            running.watchdog = self._watch(run)
        elif run.records:
            place = f"{self._stream}:{run.seat.partition}:{run.records[0][0].offset}"
            log.warning("the lease on %s could not be renewed, so its handler must stop; it will run again", place)
            self._interrupt(running)

    def _interrupt(self, running: _Running) -> None:
        running.watchdog.cancel()
        running.lease.end()
        running.task.cancel()
