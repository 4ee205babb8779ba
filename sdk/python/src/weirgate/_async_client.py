"""The client for asyncio."""

import asyncio
import os
from collections.abc import Iterable, Sequence
from typing import Any

from . import _producing, _queries
from ._arguments import Duration, as_bytes, millis, natural
from ._connection import Connection
from ._drain import Drained
from ._producing import Produced, Production
from ._proto.cursors_pb2 import Cursor, CursorName, DeleteCursorResponse, SetCursorRequest
from ._proto.streams_pb2 import CreateStreamRequest, Stream, SubscribeRequest
from ._queries import Parameter, Staleness
from ._records import NewRecord
from ._results import Result
from ._settings import GroupSettings, create_request, start_field
from ._subscription import AsyncSubscription
from ._work import DEFAULT_TIMEOUT, AsyncHandler, Work, attempt_of


class AsyncClient:
    """As `Client`, whose methods are described in full, for one event loop. Use it in `async with`."""

    def __init__(
        self, servers: str | None = None, *, token: str | None = None, tls_ca: str | os.PathLike[str] | None = None
    ) -> None:
        self._connection = Connection(servers, token, tls_ca)

    def __repr__(self) -> str:
        return f"AsyncClient({self._connection.servers!r})"

    async def __aenter__(self) -> "AsyncClient":
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def close(self) -> None:
        """Refuses new calls, and closes the connection once those under way have ended."""
        await self._connection.close()

    async def create_stream(self, stream: str, *, partitions: int = 1) -> None:
        """Makes a stream. It fails with STREAM_EXISTS if there is one of that name."""
        request = CreateStreamRequest(stream=stream, partitions=natural(partitions, "partitions"))
        await self._connection.call("Streams/CreateStream", request, Stream)

    async def produce(self, stream: str, records: Iterable[NewRecord | bytes | str]) -> Produced:
        """Writes records in order, and returns once all are durable."""
        with Production(self._connection) as production:
            for request in _producing.requests(stream, records):
                await production.send(request)
        return production.result()

    async def work(
        self,
        stream: str,
        group: str,
        handler: AsyncHandler,
        *,
        concurrency: int = 1,
        settings: GroupSettings | None = None,
        timeout: Duration = DEFAULT_TIMEOUT,
        stop: asyncio.Event | None = None,
    ) -> None:
        """Runs `handler` on up to `concurrency` records at once, and follows the stream until `stop` is set.

        Leases are renewed on this event loop, so blocking work belongs in the sync client. A handler is cancelled if
        its lease is over, or if this call is cancelled; its record is then given back, with no attempt used. It is
        also cancelled after `timeout`, which fails the attempt.
        """
        await self._new_work(stream, group, concurrency, settings, timeout).follow(attempt_of(handler), stop)

    async def drain(
        self,
        stream: str,
        group: str,
        handler: AsyncHandler,
        *,
        concurrency: int = 1,
        settings: GroupSettings | None = None,
        timeout: Duration = DEFAULT_TIMEOUT,
        stop: asyncio.Event | None = None,
    ) -> Drained:
        """As `work`, until all that is in the stream now is finished, held, or behind a held key."""
        return await self._new_work(stream, group, concurrency, settings, timeout).drain(attempt_of(handler), stop)

    def _new_work(
        self, stream: str, group: str, concurrency: int, settings: GroupSettings | None, timeout: Duration
    ) -> Work:
        request = create_request(stream, group, settings or GroupSettings())
        return Work(self._connection, request, concurrency, timeout)

    def subscribe(
        self,
        stream: str,
        *,
        start: str | int | None = None,
        partition: int | None = None,
        key: bytes | str | None = None,
        cursor: str | None = None,
        cursor_ttl: Duration | None = None,
        drain: bool = False,
    ) -> AsyncSubscription:
        """Reads a stream in order, by itself. Use the result in `async with`."""
        request = SubscribeRequest(
            stream=stream,
            partition=natural(partition, "partition"),
            key=as_bytes(key),
            cursor=cursor,
            cursor_ttl_ms=millis(cursor_ttl, "cursor_ttl"),
            drain=drain,
            **start_field(start),
        )
        return AsyncSubscription(self._connection, request)

    async def set_cursor(
        self, stream: str, cursor: str, offset: int, *, partition: int | None = None, ttl: Duration | None = None
    ) -> int:
        """Makes a cursor or moves it forward, and gives its value once that is durable."""
        request = SetCursorRequest(
            stream=stream,
            id=cursor,
            partition=natural(partition, "partition"),
            # The server says what is wrong with an offset that is out of range.
            offset=max(-1, min(offset, 2**63 - 1)),
            ttl_ms=millis(ttl, "ttl"),
        )
        return (await self._connection.call("Cursors/SetCursor", request, Cursor)).offset

    async def get_cursor(self, stream: str, cursor: str, *, partition: int | None = None) -> int | None:
        """The next offset to read, or None if there is no such cursor."""
        request = CursorName(stream=stream, id=cursor, partition=natural(partition, "partition"))
        offset = (await self._connection.call("Cursors/GetCursor", request, Cursor)).offset
        return None if offset < 0 else offset

    async def delete_cursor(self, stream: str, cursor: str, *, partition: int | None = None) -> None:
        """In every partition, unless one is given."""
        request = CursorName(stream=stream, id=cursor, partition=natural(partition, "partition"))
        await self._connection.call("Cursors/DeleteCursor", request, DeleteCursorResponse)

    async def sql(
        self,
        query: str,
        params: Sequence[Parameter] = (),
        *,
        staleness: Staleness | None = None,
        max_lag: int | None = None,
        after: str | None = None,
        wait: Duration | None = None,
        timeout: Duration | None = None,
    ) -> Result[dict[str, Any]]:
        """Runs a query, with `params` for $1, $2 and so on."""
        bound = _queries.bound(staleness, max_lag, after, wait)
        return await _queries.query(self._connection, query, params, bound, timeout)

    async def lookup(
        self,
        table: str,
        keys: Iterable[bytes | str],
        *,
        staleness: Staleness | None = None,
        max_lag: int | None = None,
        after: str | None = None,
        wait: Duration | None = None,
    ) -> Result[dict[str, Any] | None]:
        """Finds the rows of an upsert table: one for each key, or None.

        If the newest record of any of the keys did not fit the table, the call fails with REJECTED.
        """
        return await _queries.lookup(self._connection, table, keys, _queries.bound(staleness, max_lag, after, wait))
