"""A stand-in for a node of a cluster. It passes calls on to a real server, and has the faults that a test gives it."""

import threading
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, NoReturn

import grpc

from servers import Server

HEALTH = "Health/Check"

_SERVING, _NOT_SERVING = b"\x08\x01", b"\x08\x02"
_CODES = {
    "UNAVAILABLE": grpc.StatusCode.UNAVAILABLE,
    "DISK_FULL": grpc.StatusCode.RESOURCE_EXHAUSTED,
    "STORAGE_FAILED": grpc.StatusCode.INTERNAL,
    "PERMISSION_DENIED": grpc.StatusCode.PERMISSION_DENIED,
    "UPGRADE_NEEDED": grpc.StatusCode.FAILED_PRECONDITION,
}


class StandIn(grpc.GenericRpcHandler):
    """It is started by `with`. Methods are named as in "Groups/Read"."""

    def __init__(self, server: Server) -> None:
        self.is_serving = True
        """This is what its health check says."""
        self.stops_serving_on_refusal = False
        self.hangs = False
        """While this is set, a call that has anything to pass on hangs for good. Health checks are still answered."""
        self.refusals: dict[str, str] = {}
        """These give the reason with which a method's new calls fail."""
        self.edits: dict[str, Callable[[bytes], bytes]] = {}
        """These change a method's responses."""
        self.calls = Counter[str]()
        self.refused = Counter[str]()
        self._passing: list[tuple[str, Any]] = []
        self._upstream = grpc.insecure_channel(f"127.0.0.1:{server.port}", [("grpc.enable_http_proxy", 0)])
        self._threads = ThreadPoolExecutor(64)
        self._listener = grpc.server(self._threads, [self], options=[("grpc.so_reuseport", 0)])
        self.url = f"http://127.0.0.1:{self._listener.add_insecure_port('127.0.0.1:0')}"

    def __enter__(self) -> "StandIn":
        self._listener.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._listener.stop(None).wait()
        self._upstream.close()
        self._threads.shutdown()

    def cut_off(self) -> None:
        """Acts as a node that has lost Kafka: it is not serving, and its calls hang."""
        self.hangs = True
        self.is_serving = False

    def fail(self, method: str, reason: str) -> None:
        """Fails a method's calls, both new ones and those under way, until it is taken out of `refusals`."""
        self.refusals[method] = reason
        for name, call in self._passing.copy():
            if name == method:
                call.cancel()

    def service(self, details: grpc.HandlerCallDetails) -> "grpc.RpcMethodHandler[bytes, bytes]":
        def answer(requests: Iterator[bytes], context: grpc.ServicerContext) -> Iterator[bytes]:
            return self._answer(details.method, requests, context)

        return grpc.stream_stream_rpc_method_handler(answer)

    def _answer(self, path: str, requests: Iterator[bytes], context: grpc.ServicerContext) -> Iterator[bytes]:
        method = path.rpartition(".")[2]
        self.calls[method] += 1
        if method == HEALTH:
            yield _SERVING if self.is_serving else _NOT_SERVING
            return
        if reason := self.refusals.get(method):
            self._refuse(method, reason, context)
        has_ended = threading.Event()
        context.add_callback(has_ended.set)
        stub: Any = self._upstream.stream_stream(path)
        call = stub(self._unless_hung(requests, has_ended))
        context.add_callback(call.cancel)
        self._passing.append((method, call))
        for response in self._unless_hung(call, has_ended):
            yield self.edits[method](response) if method in self.edits else response
        if self.hangs:
            has_ended.wait()
        elif call.code() == grpc.StatusCode.CANCELLED and (reason := self.refusals.get(method)):
            self._refuse(method, reason, context)
        elif call.code() != grpc.StatusCode.OK:
            context.set_trailing_metadata(call.trailing_metadata())
            context.abort(call.code(), call.details())

    def _unless_hung(self, messages: Iterator[bytes], has_ended: threading.Event) -> Iterator[bytes]:
        with suppress(grpc.RpcError):
            for message in messages:
                if self.hangs:
                    has_ended.wait()
                    return
                yield message

    def _refuse(self, method: str, reason: str, context: grpc.ServicerContext) -> NoReturn:
        """Ends a call with a google.rpc.Status that has an ErrorInfo, as the server does."""
        self.refused[method] += 1
        if self.stops_serving_on_refusal:
            self.is_serving = False
        code, text = _CODES[reason], f"the stand-in fails with {reason}"
        info = _field(1, reason.encode()) + _field(2, b"weirgate")
        detail = _field(1, b"type.googleapis.com/google.rpc.ErrorInfo") + _field(2, info)
        status = bytes([1 << 3, code.value[0]]) + _field(2, text.encode()) + _field(3, detail)
        context.set_trailing_metadata((("grpc-status-details-bin", status),))
        context.abort(code, text)


def _field(number: int, content: bytes) -> bytes:
    assert len(content) < 128
    return bytes([number << 3 | 2, len(content)]) + content
