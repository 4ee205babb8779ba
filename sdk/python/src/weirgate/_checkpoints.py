"""Moves a subscription's cursor in the background, so that reading never waits for a sync."""

import asyncio

from ._connection import Backoff, Connection
from ._errors import Error, log
from ._proto.cursors_pb2 import Cursor, SetCursorRequest
from ._proto.streams_pb2 import SubscribeRequest

_SAVE_EVERY = 0.1
_SETS_AT_ONCE = 64
# How long the last save waits for a server that is away.
_LAST_SAVE_TIMEOUT = 10.0


class Checkpoints:
    def __init__(self, connection: Connection, request: SubscribeRequest) -> None:
        self._connection, self._request = connection, request
        # By partition, the position after what is finished, and the one that is known to be durable.
        self._reached = {span.partition: span.next for span in request.resume}
        self._saved = dict(self._reached)
        self._saver = asyncio.create_task(self._keep_saving())

    def reach(self, partition: int, position: int) -> None:
        """For any one thread."""
        if position > self._reached.get(partition, 0):
            self._reached[partition] = position

    def restore(self) -> None:
        """Sets the cursor again, in case it expired while the server was away."""
        self._saved.clear()

    async def flush(self) -> None:
        try:
            await asyncio.wait_for(self._save(), _LAST_SAVE_TIMEOUT)
        except asyncio.TimeoutError:
            message = "the server did not confirm the cursor's last position, so some records may come again"
            raise Error("INTERRUPTED", message) from None

    async def close(self) -> None:
        self._saver.cancel()
        await self.flush()

    async def _keep_saving(self) -> None:
        has_warned = False
        while True:
            await asyncio.sleep(_SAVE_EVERY)
            try:
                await self._save()
                has_warned = False
            except Error as error:
                if not has_warned:
                    log.warning("the cursor cannot be moved: %s", error)
                has_warned = True

    async def _save(self) -> None:
        unsaved = [place for place in self._reached.copy().items() if self._saved.get(place[0]) != place[1]]
        for at in range(0, len(unsaved), _SETS_AT_ONCE):
            sets = [self._set(*place) for place in unsaved[at : at + _SETS_AT_ONCE]]
            for error in await asyncio.gather(*sets, return_exceptions=True):
                if error:
                    raise error

    async def _set(self, partition: int, position: int) -> None:
        """A cursor only moves forward, so a set can be repeated."""
        read, backoff = self._request, Backoff()
        request = SetCursorRequest(
            stream=read.stream,
            stream_id=read.stream_id,
            id=read.cursor,
            partition=partition,
            offset=position,
            ttl_ms=read.cursor_ttl_ms if read.HasField("cursor_ttl_ms") else None,
        )
        while True:
            try:
                await self._connection.call("Cursors/SetCursor", request, Cursor)
                break
            except Error as error:
                await backoff.outlast(error)
        self._saved[partition] = position
