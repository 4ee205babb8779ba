"""Moves a subscription's cursor in the background, so that reading never waits for a sync."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from ._connection import Backoff, Connection
from ._errors import Error, log, may_pass
from ._proto.cursors_pb2 import Cursor, CursorName, SetCursorRequest
from ._proto.streams_pb2 import SubscribeRequest, SubscribeResponse

_SAVE_EVERY = 0.1
_SHORTEST_PAUSE = 0.01
_SETS_AT_ONCE = 64
# How long the last save waits for a server that is away.
_LAST_SAVE_TIMEOUT = 10.0


@dataclass(frozen=True, slots=True)
class _Saved:
    """This is the last set of one partition that succeeded."""

    position: int
    # The value that the server gave. It is past the position if something else has moved the cursor forward.
    last_seen: int
    # When the set was sent. The cursor's time to live began no sooner.
    sent_at: float


class Checkpoints:
    """These keep a cursor alive and past what is finished, and never undo a seek or a delete."""

    def __init__(
        self,
        connection: Connection,
        request: SubscribeRequest,
        first: SubscribeResponse,
        asked_at: float,
        *,
        on_failure: Callable[[], Awaitable[None]],
    ) -> None:
        self._connection = connection
        self._request = request
        self._ttl_ms = first.cursor_ttl_ms
        self._on_failure = on_failure
        # By partition, the position after what is finished.
        self._reached = {span.partition: span.next for span in first.spans}
        self._saved = {span.partition: _Saved(span.next, span.next, asked_at) for span in first.spans}
        # By partition, where something else has moved the cursor on to.
        self._jumps: dict[int, int] = {}
        self._saving = asyncio.Lock()
        self.failure: Error | None = None
        """This is the error that cannot pass, after which the cursor is not set again."""
        self._saver = asyncio.create_task(self._keep_saving())

    def reach(self, partition: int, position: int) -> None:
        """For any one thread."""
        if position > self._reached.get(partition, 0):
            self._reached[partition] = position

    def take_jumps(self) -> dict[int, int]:
        """Gives the positions that a seek has moved the cursor forward to, since this was last called."""
        jumps, self._jumps = self._jumps, {}
        return jumps

    def raise_failure(self) -> None:
        """Raises the failure, if there is one. Any thread may call it."""
        if self.failure:
            raise Error(self.failure.reason, str(self.failure))

    async def close(self) -> None:
        """Waits until all that is finished is durable."""
        if not self.failure:
            self._saver.cancel()
        await asyncio.wait([self._saver])
        try:
            await asyncio.wait_for(self._save(renews=False), _LAST_SAVE_TIMEOUT)
        except asyncio.TimeoutError:
            message = "the server did not confirm the cursor's last position, so some records may come again"
            raise Error("INTERRUPTED", message) from None
        self.raise_failure()

    async def _keep_saving(self) -> None:
        pause = _SAVE_EVERY
        if self._ttl_ms:
            pause = min(pause, max(self._ttl_ms / 1000 / 12, _SHORTEST_PAUSE))
        while not self.failure:
            await asyncio.sleep(pause)
            await self._save(renews=self._ttl_ms > 0)
        await self._on_failure()

    async def _save(self, *, renews: bool) -> None:
        """Returns once each partition that is due has been set, or there is a failure."""
        backoff = Backoff()
        async with self._saving:
            while not self.failure:
                errors = await self._set_those_due(renews)
                if not errors:
                    return
                self.failure = next((error for error in errors if not may_pass(error)), None)
                if not self.failure:
                    await backoff.outlast(errors[0])

    async def _set_those_due(self, renews: bool) -> list[Error]:
        due = [place for place in self._reached.copy().items() if self._is_due(*place, renews)]
        errors: list[Error] = []
        for at in range(0, len(due), _SETS_AT_ONCE):
            outcomes = await asyncio.gather(*(self._try_to_set(*place) for place in due[at : at + _SETS_AT_ONCE]))
            errors += [error for error in outcomes if error]
        return errors

    def _is_due(self, partition: int, position: int, renews: bool) -> bool:
        saved = self._saved.get(partition)
        if saved is None or saved.position != position:
            return True
        return renews and time.monotonic() >= saved.sent_at + self._ttl_ms / 1000 / 3

    async def _try_to_set(self, partition: int, position: int) -> Error | None:
        saved = self._saved.get(partition)
        try:
            try:
                await self._set(partition, position, saved.last_seen if saved else None)
            except Error as error:
                if not (error.reason == "CURSOR_MOVED" and saved and await self._has_expired(partition, saved)):
                    raise
                await self._set(partition, position, None)
                message = "cursor %s of stream %s expired in partition %d while it could not be set, and was made again"
                log.warning(message, self._request.cursor, self._request.stream, partition)
        except Error as error:
            return error
        return None

    async def _has_expired(self, partition: int, saved: _Saved) -> bool:
        """A cursor that is missing before its time to live has passed was deleted, and must stay so."""
        if not self._ttl_ms or time.monotonic() < saved.sent_at + self._ttl_ms / 1000:
            return False
        name = CursorName(stream=self._request.stream, id=self._request.cursor, partition=partition)
        cursor = await self._connection.call("Cursors/GetCursor", name, Cursor)
        return cursor.offset < 0

    async def _set(self, partition: int, position: int, last_seen: int | None) -> None:
        read = self._request
        request = SetCursorRequest(
            stream=read.stream,
            stream_id=read.stream_id,
            id=read.cursor,
            partition=partition,
            offset=position,
            last_seen=last_seen,
        )
        if read.HasField("cursor_ttl_ms"):
            request.ttl_ms = read.cursor_ttl_ms
        elif last_seen is None and self._ttl_ms:
            # This set may make the cursor, which would otherwise live for ever.
            request.ttl_ms = self._ttl_ms
        sent_at = time.monotonic()
        cursor = await self._connection.call("Cursors/SetCursor", request, Cursor)
        self._saved[partition] = _Saved(position, cursor.offset, sent_at)
        if cursor.offset > position:
            self._jumps[partition] = cursor.offset
