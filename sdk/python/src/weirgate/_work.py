"""Takes part in a group, from joining it to leaving it."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

from . import _abandoned, _verdict
from ._arguments import Duration, millis
from ._connection import Connection
from ._drain import Drain, Drained
from ._errors import Error, invalid
from ._handlers import Attempt, Handlers
from ._inbox import Inbox
from ._proto.groups_pb2 import CreateGroupRequest, Group
from ._reader import Reader
from ._records import Job
from ._verdict import Verdict

AsyncHandler = Callable[[Job], Awaitable[Verdict | None]]

DEFAULT_TIMEOUT = 300.0
# So that the errors of all the handlers at once fit in one message.
_MAX_CONCURRENCY = 10_000
# How long leaving waits for the server to confirm the last verdicts.
_LEAVE_TIMEOUT = 10.0


def check_handler(handler: object) -> None:
    """Refuses what cannot be called, which would otherwise fail an attempt of every record."""
    if not callable(handler):
        raise TypeError(f"the handler is a {type(handler).__name__}; give a function that takes a Job")


def attempt_of(handler: AsyncHandler) -> Attempt:
    check_handler(handler)

    async def attempt(job: Job) -> Verdict:
        try:
            return _verdict.of_result(await handler(job))
        except (Exception, asyncio.CancelledError) as error:
            return _verdict.of_exception(job, error)

    return attempt


class Work:
    """This is one call of `work` or `drain`."""

    def __init__(
        self, connection: Connection, request: CreateGroupRequest, concurrency: int, timeout: Duration
    ) -> None:
        if not 1 <= concurrency <= _MAX_CONCURRENCY:
            raise invalid(f"the concurrency is {concurrency}; give a number from 1 to {_MAX_CONCURRENCY}")
        timeout_ms = millis(timeout, "timeout")
        if not timeout_ms:
            raise invalid(f"timeout is {timeout}; give more than zero seconds, or math.inf for no limit")
        self._connection = connection
        self._request = request
        self._concurrency = concurrency
        self._timeout_ms = timeout_ms

    async def follow(self, attempt: Attempt, stop: asyncio.Event | None) -> None:
        await self._create_group()
        await self._run_until(attempt, stop, None)

    async def drain(self, attempt: Attempt, stop: asyncio.Event | None) -> Drained:
        drain = Drain(self._connection, await self._create_group())
        await self._run_until(attempt, stop, drain)
        return await drain.result()

    async def _create_group(self) -> Group:
        return await self._connection.call("Groups/CreateGroup", self._request, Group)

    async def _run_until(self, attempt: Attempt, stop: asyncio.Event | None, drain: Drain | None) -> None:
        stream, group = self._request.stream, self._request.group
        abandoned = _abandoned.of_group(self._connection.servers, stream, group)
        inbox = Inbox(self._concurrency, self._timeout_ms, abandoned)
        reader = Reader(self._connection, stream, group, inbox)
        handlers = Handlers(
            stream,
            attempt,
            inbox,
            concurrency=self._concurrency,
            timeout_ms=self._timeout_ms,
            abandoned=abandoned,
            on_news=reader.wake,
        )

        reading = asyncio.create_task(reader.run(handlers.start_runs))
        draining = asyncio.create_task(drain.wait()) if drain else None
        stopping = asyncio.create_task((stop or asyncio.Event()).wait())
        tasks: list[asyncio.Future[Any]] = [task for task in (reading, draining, stopping) if task]
        try:
            try:
                await asyncio.wait([*tasks, handlers.failure], return_when=asyncio.FIRST_COMPLETED)
                if draining:
                    draining.cancel()
                await handlers.finish()
            except asyncio.CancelledError:
                handlers.interrupt()
                await handlers.finish()
                # So that no other reader has to wait for the lease.
                await asyncio.wait([reading], timeout=_LEAVE_TIMEOUT)
                raise
            await asyncio.wait([reading], timeout=_LEAVE_TIMEOUT)
            if handlers.failure.done():
                raise handlers.failure.result()
            if reading.done():
                reading.result()
            elif not inbox.is_settled():
                message = "the server did not confirm the last verdicts, so those records may run again"
                raise Error("INTERRUPTED", message)
            if draining and draining.done() and not draining.cancelled():
                draining.result()
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
