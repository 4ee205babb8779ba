"""Carries an inbox's messages, across any number of connections."""

import asyncio
import math
import secrets
import time
from collections.abc import Callable

from ._connection import Backoff, Call, Connection
from ._errors import Error, ended_early, is_transient, may_pass
from ._inbox import Inbox
from ._proto.reading_pb2 import Join, ReadRequest, ReadResponse

# A server with a storage fault may take a call and fail it at once. A call this long shows that it has recovered.
_RECOVERED_AFTER = 1.0


class Reader:
    def __init__(self, connection: Connection, stream: str, group: str, inbox: Inbox) -> None:
        self._connection, self._inbox = connection, inbox
        # Not from `random`, which programs seed.
        self._join = ReadRequest(join=Join(stream=stream, group=group, reader=secrets.randbits(63) + 1))
        self._news = asyncio.Event()

    def wake(self) -> None:
        """Says that the inbox may have something to send."""
        self._news.set()

    async def run(self, on_response: Callable[[], None]) -> None:
        """Ends when the inbox has left, or with an error that no reconnecting can fix."""
        backoff = Backoff()
        while True:
            joined_at: float | None = None
            try:
                call, _ = await self._connection.open("Groups/Read", self._join, ReadResponse, two_way=True)
                joined_at = time.monotonic()
                return await self._converse(call, on_response)
            except Error as error:
                if joined_at is not None and (is_transient(error) or time.monotonic() >= joined_at + _RECOVERED_AFTER):
                    backoff = Backoff()
                if may_pass(error) and backoff.tries and self._inbox.is_closing and self._inbox.is_settled():
                    return None
                await backoff.outlast(error)

    async def _converse(self, call: Call[ReadResponse], on_response: Callable[[], None]) -> None:
        self._inbox.handle_connected()
        sender = asyncio.create_task(self._send(call))
        try:
            while (response := await call.read()) is not None:
                now = time.monotonic()
                for message in response.seats:
                    self._inbox.handle_response(now, message)
                on_response()
                self.wake()
        finally:
            sender.cancel()
            await call.close()
        if not self._inbox.has_left():
            raise ended_early()

    async def _send(self, call: Call[ReadResponse]) -> None:
        while not self._inbox.has_left():
            self._news.clear()
            # Verdicts gather while a write is under way.
            if request := self._inbox.poll_request(time.monotonic()):
                await call.write(request)
            elif not self._inbox.has_left():
                await self._wait_for_news(self._inbox.poll_deadline() - time.monotonic())
        # The server ends the call once it has taken in all that was sent.
        await call.write(None)

    async def _wait_for_news(self, longest: float) -> None:
        timer = asyncio.get_running_loop().call_later(longest, self.wake) if longest < math.inf else None
        try:
            await self._news.wait()
        finally:
            if timer:
                timer.cancel()
