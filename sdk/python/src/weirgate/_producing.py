"""Cuts records into requests, and adds up what was written."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass

from ._arguments import as_bytes, refuse_lone
from ._connection import Connection
from ._errors import Error, log
from ._proto.streams_pb2 import ProduceRequest, ProduceResponse
from ._records import Headers, NewRecord

_REQUEST_BYTES = 1 << 20
_RECORD_BYTES = 4 << 20
# Each header counts for this much, beside its name and value.
_HEADER_BYTES = 8
# A record takes about this much of a request, beside its size.
_FRAMING_BYTES = 32


@dataclass(frozen=True)
class Produced:
    """What `produce` wrote."""

    records: int
    mark: str
    """Names the last record written to each partition. Give it to a query as `after`."""


def requests(stream: str, records: Iterable[NewRecord | bytes | str]) -> Iterator[ProduceRequest]:
    """Cuts records into requests. If they are all at hand, all are checked before the first request is given."""
    refuse_lone(records, "records")
    needs_check_ahead = isinstance(records, Collection)
    request, request_size = ProduceRequest(stream=stream, create=True), 0
    for record in records:
        request_size += _add(request, record) + _FRAMING_BYTES
        if request_size >= _REQUEST_BYTES:
            if needs_check_ahead:
                _check_all(records)
                needs_check_ahead = False
            yield request
            request, request_size = ProduceRequest(stream=stream, create=True), 0
    if request.records:
        yield request


def _check_all(records: Iterable[NewRecord | bytes | str]) -> None:
    for record in records:
        _checked_size(*_parts(record))


def _add(request: ProduceRequest, record: NewRecord | bytes | str) -> int:
    """Adds a record to a request, and gives its size."""
    key, value, headers = _parts(record)
    size = _checked_size(key, value, headers)
    timestamp = record.timestamp if isinstance(record, NewRecord) else None
    stored = request.records.add(key=key, value=value, timestamp=timestamp)
    for name, data in headers:
        stored.headers.add(name=name, value=data)
    return size


def _parts(record: NewRecord | bytes | str) -> tuple[bytes | None, bytes | None, Headers]:
    """Gives a record's key, value and headers, as they are stored."""
    if not isinstance(record, NewRecord):
        return None, as_bytes(record), ()
    headers: Headers = ()
    if record.headers:
        pairs = record.headers.items() if isinstance(record.headers, Mapping) else record.headers
        headers = tuple([(name, as_bytes(data)) for name, data in pairs])
    return as_bytes(record.key), as_bytes(record.value), headers


def _checked_size(key: bytes | None, value: bytes | None, headers: Headers) -> int:
    """Gives a record's size as the server counts it, or raises TOO_LARGE."""
    size = len(key or b"") + len(value or b"")
    for name, data in headers:
        size += _HEADER_BYTES + len(name.encode()) + len(data or b"")
    if size > _RECORD_BYTES:
        advice = "split it, or store it elsewhere and send a link"
        raise Error("TOO_LARGE", f"a record of {size} bytes is over the limit of 4MiB; {advice}")
    return size


class Production:
    """One call of `produce`. As a context, it makes an error say so if records were written before it."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._records = 0
        self._last_offsets: dict[str, str] = {}

    async def send(self, request: ProduceRequest) -> None:
        response = await self._connection.call("Streams/Produce", request, ProduceResponse)
        self._records += response.records
        for part in filter(None, response.mark.split(",")):
            partition, _, offset = part.rpartition(":")
            self._last_offsets[partition] = offset

    def result(self) -> Produced:
        return Produced(self._records, ",".join(map(":".join, self._last_offsets.items())))

    def __enter__(self) -> "Production":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is None:
            return
        if not self._records:
            # The server says this of a request that it wrote to only some partitions.
            if isinstance(error, Error) and error.reason == "PARTLY_WRITTEN" and error.produced is None:
                error.produced = self.result()
            return
        if not isinstance(error, Exception):
            # Ctrl-C and a task's cancellation must stay what they are.
            log.warning("produce was stopped after its first %d records were written; more may be", self._records)
            return
        cause = error.reason if isinstance(error, Error) else type(error).__name__
        advice = "Send only the rest"
        if cause in ("INTERRUPTED", "PARTLY_WRITTEN"):
            advice += ", of which some may have been written too"
        message = f"the first {self._records} records were written, and then came {cause}: {error}. {advice}"
        partly_written = Error("PARTLY_WRITTEN", message)
        partly_written.produced = self.result()
        raise partly_written from error
