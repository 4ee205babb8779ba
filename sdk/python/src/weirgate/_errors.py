"""The one error type, and how gRPC's failures become it."""

import logging
import re
from typing import TYPE_CHECKING

import grpc
from google.protobuf.empty_pb2 import Empty
from google.protobuf.unknown_fields import UnknownFieldSet

if TYPE_CHECKING:
    from ._drain import Drained
    from ._producing import Produced

log = logging.getLogger("weirgate")

PROXY_ADVICE = "check the address, and that any proxy there passes gRPC over HTTP/2 to a running weirgate server"


class Error(Exception):
    """A failed call. Its text names the cause and the next step.

    `reason` is stable, such as "NO_SUCH_STREAM", so programs can act on it. More reasons may be added.
    """

    produced: "Produced | None" = None
    """With the reason PARTLY_WRITTEN, this is what `produce` is known to have written. More may have been."""
    drained: "Drained | None" = None
    """With the reason UNFINISHED, these are the counts of a group's drain."""

    def __init__(self, reason: str, message: str) -> None:
        super().__init__(reason, message)
        self.reason = reason

    def __str__(self) -> str:
        return str(self.args[1])


def invalid(message: str) -> Error:
    return Error("INVALID_ARGUMENT", message)


def ended_early() -> Error:
    return Error("INTERRUPTED", "the server ended the call; check that it is running")


def is_transient(error: Error) -> bool:
    return error.reason in ("UNAVAILABLE", "INTERRUPTED")


def is_storage_fault(error: Error) -> bool:
    return error.reason in ("STORAGE_FAILED", "DISK_FULL")


def may_pass(error: Error) -> bool:
    """Says whether the cause may go away by itself. Whatever reads for a long time waits such an error out."""
    return is_transient(error) or is_storage_fault(error)


def explain(failure: grpc.aio.AioRpcError) -> Error:
    code, details = failure.code(), failure.details() or ""
    if reason := stated_reason(failure):
        return Error(reason, details)
    # What has no reason came from gRPC itself, or from a proxy.
    if answer := foreign_answer(failure):
        return Error(_reason_of_http_status(_http_status(details)), f"{answer}; {PROXY_ADVICE}")
    if code == grpc.StatusCode.UNIMPLEMENTED:
        return Error("NO_SUCH_CALL", "the server does not know this call; upgrade it")
    if code in (grpc.StatusCode.UNAUTHENTICATED, grpc.StatusCode.PERMISSION_DENIED):
        return Error(code.name, details)
    if code == grpc.StatusCode.OUT_OF_RANGE or "larger than max" in details:
        return Error("TOO_LARGE", details)
    if details.startswith("failed to connect to all addresses"):
        return Error("UNAVAILABLE", "the server closed the connection; check that it is running")
    return Error("INTERRUPTED", f"the connection to the server broke ({details}); the call may have been carried out")


def foreign_answer(failure: grpc.aio.AioRpcError) -> str | None:
    """Describes an answer that is plain HTTP, and not gRPC. Only the text of gRPC's error tells the two apart."""
    details = failure.details() or ""
    if stated_reason(failure):
        return None
    if "http1.x server" in details:
        return "something that is not weirgate answered in HTTP/1"
    if status := _http_status(details):
        return f"something that is not weirgate answered with HTTP {status}"
    # A gRPC answer ends with trailers, never with data.
    if "Data frame with END_STREAM" in details:
        return "something that is not weirgate answered in plain HTTP"
    return None


def _http_status(details: str) -> int | None:
    found = re.search(r"(?:http2 header with status:|HTTP status) (\d{3})", details)
    return int(found[1]) if found else None


def _reason_of_http_status(status: int | None) -> str:
    """A proxy that redirects or refuses a call has not passed it on. After any other answer, it may have."""
    if status is None or not 300 <= status < 500:
        return "INTERRUPTED"
    return {401: "UNAUTHENTICATED", 403: "PERMISSION_DENIED", 413: "TOO_LARGE"}.get(status, "UNAVAILABLE")


def stated_reason(failure: grpc.aio.AioRpcError) -> str | None:
    """Reads google.rpc.Status by its field numbers, which saves two dependencies."""
    status = (failure.trailing_metadata() or grpc.aio.Metadata()).get("grpc-status-details-bin")
    for detail in _fields(status, 3) if isinstance(status, bytes) else []:
        if _fields(detail, 1) == [b"type.googleapis.com/google.rpc.ErrorInfo"]:
            return next((reason.decode() for info in _fields(detail, 2) for reason in _fields(info, 1)), None)
    return None


def _fields(message: bytes, number: int) -> list[bytes]:
    unknown = UnknownFieldSet(Empty.FromString(message))
    fields = (unknown[index] for index in range(len(unknown)))
    return [field.data for field in fields if field.field_number == number and isinstance(field.data, bytes)]
