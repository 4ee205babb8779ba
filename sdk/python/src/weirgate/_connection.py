"""Makes calls on whichever server answers, and makes one again only if that can do no harm."""

import asyncio
import os
import random
import weakref
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, Generic, TypeVar

import grpc
from google.protobuf.message import Message

from ._dial import Dialed, Dialer, is_serving
from ._errors import Error, ended_early, explain, foreign_answer, invalid, is_storage_fault, log, may_pass
from ._health import HealthWatch

T = TypeVar("T")
Response = TypeVar("Response", bound=Message)

# Enough to cover a change of server.
_RETRIES = 4
# Calls on a server that has been left get this long to end by themselves.
_LEAVING_TIME = 2.0
# These only read, or have the same effect however often they are carried out.
_REPEATABLE_METHODS = {
    "Cursors/GetCursor",
    "Cursors/SetCursor",
    # This client always sets or_update.
    "Groups/CreateGroup",
    "Groups/GetGroup",
    "Streams/Subscribe",
    "Tables/Lookup",
    "Tables/Query",
}


class Backoff:
    """Waits between tries to reach a server: briefly at first, and never for long."""

    def __init__(self) -> None:
        self.tries = 0
        self._has_warned = False

    async def wait(self) -> None:
        longest = min(0.01 * 2 ** min(self.tries, 6), 0.5)
        self.tries += 1
        await asyncio.sleep(random.uniform(longest / 2, longest))

    async def outlast(self, error: Error) -> None:
        """Waits if trying again can fix `error`, and else raises it."""
        if not may_pass(error):
            raise error
        if not self._has_warned and (self.tries >= 3 or is_storage_fault(error)):
            self._has_warned = True
            log.warning("%s. Trying again until the server is back", error)
        await self.wait()


class _SharedChannel:
    """Closing a channel cancels its calls, so the last of its users closes it."""

    def __init__(self, dialed: Dialed, watch: HealthWatch | None) -> None:
        self.channel = dialed.channel
        self.index = dialed.index
        self.users = 1
        self._watch = watch
        self._has_foreign_peer = False
        self._is_cut = False
        self._calls = weakref.WeakSet[Any]()
        _open_channels.add(self)

    def is_usable(self) -> bool:
        return not self._has_foreign_peer and self.channel.get_state() == grpc.ChannelConnectivity.READY

    def track(self, call: T) -> T:
        """Notes a new call, so that `cut` can end it."""
        self._calls.add(call)
        return call

    async def outcome(self, step: Awaitable[T]) -> T:
        """Waits for a step of a call, and explains its failure."""
        try:
            return await (self._unless_cut(step) if self._watch else step)
        except grpc.aio.AioRpcError as failure:
            raise self._note_failure(failure) from None

    async def _unless_cut(self, step: Awaitable[T]) -> T:
        """gRPC reports a call that was cut as a cancellation. A task apart tells that from the caller's own."""
        task = asyncio.ensure_future(step)
        try:
            await asyncio.wait([task])
        except asyncio.CancelledError:
            if not task.cancel() and not task.cancelled():
                # Or asyncio would log that nobody took it.
                task.exception()
            raise
        if task.cancelled() and self._is_cut:
            message = "the server stopped serving, and was left for another; the call may have been carried out"
            raise Error("INTERRUPTED", message)
        return task.result()

    def _note_failure(self, failure: grpc.aio.AioRpcError) -> Error:
        """Explains a call's failure. If it was not weirgate that answered, later calls try the next server."""
        error = explain(failure)
        if foreign_answer(failure):
            self._has_foreign_peer = True
        elif error.reason == "UNAVAILABLE" and self._watch:
            self._watch.prompt()
        return error

    async def release(self) -> None:
        self.users -= 1
        if self.users == 0:
            await self._close()

    async def cut(self) -> None:
        """Ends its calls, which fail with INTERRUPTED."""
        self._is_cut = True
        for call in list(self._calls):
            call.cancel()
        await self._close()

    async def _close(self) -> None:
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
        self._call = shared.track(call)
        self._shared = shared
        self._is_closed = False

    async def read(self) -> Response | None:
        """None at the end. Cancelling this ends the call."""
        response = await self._shared.outcome(self._call.read())
        return response if isinstance(response, Message) else None  # type: ignore[return-value]

    async def write(self, request: Message | None) -> None:
        """None says that there are no more. If the call has broken, `read` says why."""
        with suppress(Error, asyncio.InvalidStateError):
            await self._shared.outcome(self._call.done_writing() if request is None else self._call.write(request))

    async def close(self) -> None:
        if not self._is_closed:
            self._is_closed = True
            self._call.cancel()
            await self._shared.release()


class Connection:
    def __init__(self, servers: str | None, token: str | None, tls_ca: str | os.PathLike[str] | None) -> None:
        self._dialer = Dialer(servers, tls_ca)
        token = (os.environ.get("WEIRGATE_TOKEN", "") if token is None else token).strip()
        if not (token.isascii() and token.isprintable()):
            raise invalid("the token has characters that are not printable ASCII; copy it again")
        self._metadata = (("authorization", f"Bearer {token}"),) if token else ()
        self._current: _SharedChannel | None = None
        self._dialing: asyncio.Task[Error | None] | None = None
        self._watch = HealthWatch(self._leave_unless_serving) if len(self._dialer.addresses) > 1 else None
        # The channels of servers that have been left, each with the task that cuts it.
        self._leaving: dict[_SharedChannel, asyncio.Task[None]] = {}
        self._is_closed = False

    @property
    def servers(self) -> str:
        return ",".join(map(str, self._dialer.addresses))

    async def call(self, method: str, request: Message, response: type[Response]) -> Response:
        async def attempt() -> Response:
            shared = await self._acquire()
            try:
                stub = shared.channel.unary_unary(f"/weirgate.v1.{method}", _serialize, response.FromString)
                call = shared.track(stub(request, metadata=self._metadata))
                try:
                    return await shared.outcome(call)
                finally:
                    call.cancel()
            finally:
                await shared.release()

        return await _with_retries(method, attempt)

    async def open(
        self, method: str, request: Message, response: type[Response], *, two_way: bool = False
    ) -> tuple[Call[Response], Response]:
        """Starts a call that streams, and gives it with its first response."""
        return await _with_retries(method, lambda: self._open_once(method, request, response, two_way=two_way))

    async def collect(self, method: str, request: Message, response: type[Response]) -> list[Response]:
        """Gives all the responses of a call that streams. They come from one attempt, and there is at least one."""

        async def attempt() -> list[Response]:
            call, first = await self._open_once(method, request, response, two_way=False)
            try:
                responses = [first]
                while (later := await call.read()) is not None:
                    responses.append(later)
                return responses
            finally:
                await call.close()

        return await _with_retries(method, attempt)

    async def _open_once(
        self, method: str, request: Message, response: type[Response], *, two_way: bool
    ) -> tuple[Call[Response], Response]:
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

    async def close(self) -> None:
        self._is_closed = True
        if self._dialing:
            self._dialing.cancel()
            await asyncio.wait([self._dialing])
        if self._watch and not _inherited_channels:
            await self._watch.close()
            for left, task in list(self._leaving.items()):
                task.cancel()
                await asyncio.wait([task])
                await left.cut()
        await self._let_go()

    async def _acquire(self) -> _SharedChannel:
        if _inherited_channels:
            advice = 'close every client before the fork, or use the start method "spawn"'
            raise invalid(f"this process was forked while a client was connected, which gRPC cannot survive; {advice}")
        if self._watch:
            await self._watch.settle()
        has_dialed = False
        while not self._is_closed:
            current = self._current
            if current and (has_dialed or current.is_usable()):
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
            self._current = _SharedChannel(await self._dialer.dial(), self._watch)
        except Error as error:
            return error
        if self._watch:
            self._watch.start()
        return None

    async def _leave_unless_serving(self) -> None:
        """Moves to another server if the present one is not serving, and that one is."""
        present = self._current
        if present is None:
            return
        present.users += 1
        try:
            other = None if await is_serving(present.channel) else await self._dialer.dial_another(present.index)
        finally:
            await present.release()
        if other is None:
            return
        if self._current is not present:
            await other.channel.close()
            return
        addresses = self._dialer.addresses
        log.warning("%s is not serving, so calls now go to %s", addresses[present.index], addresses[other.index])
        self._current = _SharedChannel(other, self._watch)
        self._leaving[present] = asyncio.create_task(self._cut_soon(present))

    async def _cut_soon(self, left: _SharedChannel) -> None:
        await asyncio.sleep(_LEAVING_TIME)
        await left.cut()
        del self._leaving[left]

    async def _let_go(self) -> None:
        current, self._current = self._current, None
        if current and not _inherited_channels:
            await current.release()


def _serialize(request: Message) -> bytes:
    return request.SerializeToString()


async def _with_retries(method: str, attempt: Callable[[], Awaitable[T]]) -> T:
    """Makes a call again if it was not carried out, or if it may have been and is repeatable."""
    backoff = Backoff()
    interruption: Error | None = None
    while True:
        try:
            return await attempt()
        except Error as error:
            if error.reason == "INTERRUPTED" and method in _REPEATABLE_METHODS:
                interruption = error
            elif error.reason != "UNAVAILABLE":
                raise
            if backoff.tries == _RETRIES:
                if interruption is None or interruption is error:
                    raise
                # UNAVAILABLE would promise that the call was not carried out.
                raise Error("INTERRUPTED", f"{interruption}. On trying again: {error}") from error
        await backoff.wait()
