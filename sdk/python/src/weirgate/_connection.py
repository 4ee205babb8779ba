"""Makes calls on whichever server answers, and makes one again only if it is known not to have been carried out."""

import asyncio
import os
import random
import weakref
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, Generic, TypeVar

import grpc
from google.protobuf.message import Message

from ._dial import Dialer
from ._errors import Error, ended_early, explain, invalid, is_transient, log

T = TypeVar("T")
Response = TypeVar("Response", bound=Message)

# Enough to cover a change of server.
_RETRIES = 4


class Backoff:
    """Waits between tries to reach a server: briefly at first, and never for long."""

    def __init__(self) -> None:
        self.tries = 0

    async def wait(self) -> None:
        longest = min(0.01 * 2 ** min(self.tries, 6), 0.5)
        self.tries += 1
        await asyncio.sleep(random.uniform(longest / 2, longest))

    async def outlast(self, error: Error) -> None:
        """Waits if trying again can mend `error`, and else raises it."""
        if not is_transient(error):
            raise error
        if self.tries == 3:
            log.warning("%s. Trying again until it is back", error)
        await self.wait()


class _SharedChannel:
    """Closing a channel cancels its calls, so the last of its users closes it."""

    def __init__(self, channel: grpc.aio.Channel) -> None:
        self.channel = channel
        self.users = 1
        _open_channels.add(self)

    async def release(self) -> None:
        self.users -= 1
        if self.users == 0:
            _open_channels.discard(self)
            await self.channel.close()


_open_channels = weakref.WeakSet[_SharedChannel]()
# gRPC hangs for ever in a process that was forked while a channel was open.
_inherited_channels: list[_SharedChannel] = []
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: _inherited_channels.extend(_open_channels))


class Call(Generic[Response]):
    """A call that streams. It must be closed."""

    def __init__(self, call: Any, shared: _SharedChannel) -> None:
        self._call = call
        self._shared: _SharedChannel | None = shared

    async def read(self) -> Response | None:
        """None at the end. Cancelling this ends the call."""
        try:
            response = await self._call.read()
        except grpc.aio.AioRpcError as failure:
            raise explain(failure) from None
        return response if isinstance(response, Message) else None  # type: ignore[return-value]

    async def write(self, request: Message | None) -> None:
        """None says that there are no more. If the call has broken, `read` says why."""
        with suppress(grpc.aio.AioRpcError, asyncio.InvalidStateError):
            await (self._call.done_writing() if request is None else self._call.write(request))

    async def close(self) -> None:
        shared, self._shared = self._shared, None
        if shared:
            self._call.cancel()
            await shared.release()


class Connection:
    def __init__(self, servers: str | None, token: str | None, tls_ca: str | os.PathLike[str] | None) -> None:
        self._dialer = Dialer(servers, tls_ca)
        token = (os.environ.get("WEIRGATE_TOKEN", "") if token is None else token).strip()
        if not (token.isascii() and token.isprintable()):
            raise invalid("the token has characters that are not printable ASCII; copy it again")
        self._metadata = (("authorization", f"Bearer {token}"),) if token else ()
        self._current: _SharedChannel | None = None
        self._dialing: asyncio.Task[Error | None] | None = None
        self._is_closed = False

    @property
    def servers(self) -> str:
        return ",".join(map(str, self._dialer.addresses))

    async def call(self, method: str, request: Message, response: type[Response]) -> Response:
        async def attempt() -> Response:
            shared = await self._acquire()
            try:
                stub = shared.channel.unary_unary(f"/weirgate.v1.{method}", _serialize, response.FromString)
                return await stub(request, metadata=self._metadata)
            except grpc.aio.AioRpcError as failure:
                raise explain(failure) from None
            finally:
                await shared.release()

        return await _while_unavailable(attempt)

    async def open(
        self, method: str, request: Message, response: type[Response], *, two_way: bool = False
    ) -> tuple[Call[Response], Response]:
        """Starts a call that streams, and gives it with its first response."""

        async def attempt() -> tuple[Call[Response], Response]:
            shared = await self._acquire()
            kind: Any = shared.channel.stream_stream if two_way else shared.channel.unary_stream
            stub = kind(f"/weirgate.v1.{method}", _serialize, response.FromString)
            call: Call[Response] = Call(stub(None if two_way else request, metadata=self._metadata), shared)
            try:
                if two_way:
                    await call.write(request)
                if (first := await call.read()) is None:
                    raise ended_early()
            except BaseException:
                await call.close()
                raise
            return call, first

        return await _while_unavailable(attempt)

    async def close(self) -> None:
        self._is_closed = True
        if self._dialing:
            self._dialing.cancel()
            await asyncio.wait([self._dialing])
        await self._let_go()

    async def _acquire(self) -> _SharedChannel:
        if _inherited_channels:
            advice = 'close every client before the fork, or use the start method "spawn"'
            raise invalid(f"this process was forked while a client was connected, which gRPC cannot survive; {advice}")
        has_dialed = False
        while not self._is_closed:
            current = self._current
            if current and (has_dialed or current.channel.get_state() == grpc.ChannelConnectivity.READY):
                current.users += 1
                return current
            # Callers share one dial and its failure, and none of them can cancel it.
            if self._dialing is None or self._dialing.done():
                self._dialing = asyncio.create_task(self._dial())
            dialing, has_dialed = self._dialing, True
            await asyncio.wait([dialing])
            if not dialing.cancelled() and (error := dialing.result()):
                raise Error(error.reason, str(error))
        raise invalid("this client is closed; make a new one")

    async def _dial(self) -> Error | None:
        await self._let_go()
        try:
            self._current = _SharedChannel(await self._dialer.dial())
        except Error as error:
            return error
        return None

    async def _let_go(self) -> None:
        current, self._current = self._current, None
        if current and not _inherited_channels:
            await current.release()


def _serialize(request: Message) -> bytes:
    return request.SerializeToString()


async def _while_unavailable(attempt: Callable[[], Awaitable[T]]) -> T:
    backoff = Backoff()
    while True:
        try:
            return await attempt()
        except Error as error:
            if error.reason != "UNAVAILABLE" or backoff.tries == _RETRIES:
                raise
        await backoff.wait()
