"""Cuts records into requests, and adds up what was written."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

from ._arguments import as_bytes, refuse_lone
from ._connection import Connection
from ._errors import Error
from ._proto.streams_pb2 import ProduceRequest, ProduceResponse
from ._records import NewRecord

_REQUEST_BYTES = 1 << 20
_RECORD_BYTES = 4 << 20


@dataclass(frozen=True)
class Produced:
    """What `produce` wrote."""

    records: int
    mark: str
    """Names the last record written to each partition. Give it to a query as `after`."""


def requests(stream: str, records: Iterable[NewRecord | bytes | str]) -> Iterator[ProduceRequest]:
    refuse_lone(records, "records")
    request, request_size = ProduceRequest(stream=stream, create=True), 0
    for record in records:
        request_size += _add(request, record if isinstance(record, NewRecord) else NewRecord(record))
        if request_size >= _REQUEST_BYTES:
            yield request
            request, request_size = ProduceRequest(stream=stream, create=True), 0
    if request.records:
        yield request


def _add(request: ProduceRequest, record: NewRecord) -> int:
    """Gives about how many bytes the record takes in the request."""
    key, value = as_bytes(record.key), as_bytes(record.value)
    stored = request.records.add(key=key, value=value, timestamp=record.timestamp)
    size = len(key or b"") + len(value or b"")
    if record.headers:
        for name, data in record.headers.items() if isinstance(record.headers, Mapping) else record.headers:
            size += len(name.encode()) + len(stored.headers.add(name=name, value=as_bytes(data)).value)
    if size > _RECORD_BYTES:
        advice = "split it, or store it elsewhere and send a link"
        raise Error("TOO_LARGE", f"a record of {size} bytes is over the limit of 4MiB; {advice}")
    return size + 32 + 8 * len(record.headers)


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
        if isinstance(error, Error) and self._records:
            raise Error(
                "PARTLY_WRITTEN", f"the first {self._records} records were written, and then: {error}"
            ) from error
