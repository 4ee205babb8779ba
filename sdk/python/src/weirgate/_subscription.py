"""Reads a stream in order, across any number of connections."""

import asyncio
import time
from collections import deque

from ._checkpoints import Checkpoints
from ._connection import Backoff, Call, Connection
from ._errors import Error, ended_early, log
from ._proto.streams_pb2 import Span, SubscribeRequest, SubscribeResponse
from ._records import Record, contents


class AsyncSubscription:
    """Gives each partition's records in order. If the server goes away it waits, and goes on where it was.

    Entering `async with` fixes its position, and leaving saves its cursor. A record is finished when the next is asked
    for, or when it is given to `finished`. A wait for the next record is safe to cancel.

    It follows a seek forward. If the cursor is moved back or deleted, the next read and `close` raise CURSOR_MOVED.
    """

    def __init__(self, connection: Connection, request: SubscribeRequest) -> None:
        self._connection = connection
        # Kept up to date, so that making it again resumes.
        self._request = request
        self._spans: dict[int, Span] = {}
        self._call: Call[SubscribeResponse] | None = None
        self._checkpoints: Checkpoints | None = None
        # Each with the position after it, which passes gaps and other keys' records. Some are only a position.
        self._received: deque[tuple[Record | None, int, int]] = deque()
        self._given: tuple[int, int] | None = None
        self._is_closed = False

    async def __aenter__(self) -> "AsyncSubscription":
        if not self._request.stream_id:
            await self._open()
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    def __aiter__(self) -> "AsyncSubscription":
        return self

    async def __anext__(self) -> Record:
        while (record := self._take()) is None:
            if not await self._receive():
                raise StopAsyncIteration
        return record

    def finished(self, record: Record) -> None:
        """Says that `record`, and all before it in its partition, are finished. Call it before a `break`."""
        if self._checkpoints:
            self._checkpoints.reach(record.partition, record.offset + 1)

    async def close(self) -> None:
        """Ends the iteration, and waits until the cursor is durably past all that is finished."""
        self._is_closed = True
        await self._hang_up()
        if self._checkpoints:
            await self._checkpoints.close()

    def _take(self) -> Record | None:
        """The next record, if it is here. This does no I/O, so the sync client calls it on its caller's thread."""
        while not self._is_closed:
            if self._checkpoints:
                self._checkpoints.raise_failure()
            if self._given and self._checkpoints:
                self._checkpoints.reach(*self._given)
            if not self._received:
                break
            record, partition, position = self._received.popleft()
            self._given = partition, position
            if record:
                return record
        return None

    async def _receive(self) -> bool:
        """Waits for a response. False at the end; but a drain that was closed early raises UNFINISHED."""
        await self.__aenter__()
        backoff = Backoff()
        while not self._is_closed:
            if self._checkpoints:
                self._checkpoints.raise_failure()
            try:
                await self._follow_jumps()
                response = await (self._call or await self._open()).read()
                if response is not None:
                    self._accept(response)
                    return True
                if not self._request.drain or self._has_more_to_receive():
                    raise ended_early()
            except Error as error:
                await self._hang_up()
                await backoff.outlast(error)
            except asyncio.CancelledError:
                await self._hang_up()
                # This is also how gRPC says that `close`, or a failure of the cursor, has ended the call.
                if not self._is_over():
                    raise
            else:
                await self.close()
        if self._request.drain and (self._has_more_to_receive() or any(record for record, _, _ in self._received)):
            advice = "subscribe again, with a cursor or a start, to read the rest"
            raise Error("UNFINISHED", f"the drain of stream {self._request.stream} was closed before its end; {advice}")
        return False

    async def _follow_jumps(self) -> None:
        """Goes on from where the cursor is, if a seek has moved it past what has been given."""
        jumps = self._checkpoints.take_jumps() if self._checkpoints else {}
        has_jumped = False
        for partition, position in jumps.items():
            if span := self._spans.get(partition):
                target = min(position, span.end) if span.HasField("end") else position
                if target > span.next:
                    span.next, has_jumped = target, True
        if has_jumped:
            await self._hang_up()

    def _is_over(self) -> bool:
        return self._is_closed or bool(self._checkpoints and self._checkpoints.failure)

    def _has_more_to_receive(self) -> bool:
        return any(span.next < span.end for span in self._spans.values())

    def _accept(self, response: SubscribeResponse) -> None:
        stream, partition = self._request.stream, response.partition
        records = [Record(stream, partition, *contents(stored)) for stored in response.records]
        self._received.extend([(record, partition, record.offset + 1) for record in records])
        self._received.append((None, partition, response.next))
        self._spans.setdefault(partition, Span(partition=partition)).next = response.next

    async def _open(self) -> Call[SubscribeResponse]:
        self._note_spans()
        asked_at = time.monotonic()
        call, first = await self._connection.open("Streams/Subscribe", self._request, SubscribeResponse)
        self._call, self._request.stream_id = call, first.stream_id
        self._spans = {span.partition: span for span in first.spans}
        if first.made_cursor:
            cursor, stream = self._request.cursor, self._request.stream
            log.info("made cursor %s of stream %s, which was new or had expired", cursor, stream)
        if self._is_over():
            await self._hang_up()
        elif self._request.cursor and self._checkpoints is None:
            self._checkpoints = Checkpoints(self._connection, self._request, first, asked_at, on_failure=self._hang_up)
        return call

    def _note_spans(self) -> None:
        del self._request.resume[:]
        self._request.resume.extend(span for _, span in sorted(self._spans.items()))

    async def _hang_up(self) -> None:
        call, self._call = self._call, None
        if call:
            await call.close()
