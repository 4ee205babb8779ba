# Written by generate.py. Do not edit.
# mypy: ignore-errors
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class ConsumerKind(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    CONSUMER_KIND_UNSPECIFIED: _ClassVar[ConsumerKind]
    CONSUMER_KIND_CURSOR: _ClassVar[ConsumerKind]
    CONSUMER_KIND_GROUP: _ClassVar[ConsumerKind]
    CONSUMER_KIND_KAFKA_GROUP: _ClassVar[ConsumerKind]
    CONSUMER_KIND_TABLE: _ClassVar[ConsumerKind]
    CONSUMER_KIND_DEAD_LETTERS: _ClassVar[ConsumerKind]

class Retention(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    RETENTION_UNSPECIFIED: _ClassVar[Retention]
    RETENTION_LIMITS: _ClassVar[Retention]
    RETENTION_INTEREST: _ClassVar[Retention]

class LagStatus(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    LAG_STATUS_UNKNOWN: _ClassVar[LagStatus]
    LAG_STATUS_OK: _ClassVar[LagStatus]
    LAG_STATUS_NO_READERS: _ClassVar[LagStatus]
    LAG_STATUS_PAUSED: _ClassVar[LagStatus]
    LAG_STATUS_HELD: _ClassVar[LagStatus]
    LAG_STATUS_RETRYING: _ClassVar[LagStatus]
    LAG_STATUS_OUTAGE: _ClassVar[LagStatus]
    LAG_STATUS_STOPPED: _ClassVar[LagStatus]
    LAG_STATUS_UNMATCHED: _ClassVar[LagStatus]

class Envelope(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    ENVELOPE_UNSPECIFIED: _ClassVar[Envelope]
    ENVELOPE_NONE: _ClassVar[Envelope]
    ENVELOPE_CONNECT: _ClassVar[Envelope]
    ENVELOPE_DEBEZIUM: _ClassVar[Envelope]
CONSUMER_KIND_UNSPECIFIED: ConsumerKind
CONSUMER_KIND_CURSOR: ConsumerKind
CONSUMER_KIND_GROUP: ConsumerKind
CONSUMER_KIND_KAFKA_GROUP: ConsumerKind
CONSUMER_KIND_TABLE: ConsumerKind
CONSUMER_KIND_DEAD_LETTERS: ConsumerKind
RETENTION_UNSPECIFIED: Retention
RETENTION_LIMITS: Retention
RETENTION_INTEREST: Retention
LAG_STATUS_UNKNOWN: LagStatus
LAG_STATUS_OK: LagStatus
LAG_STATUS_NO_READERS: LagStatus
LAG_STATUS_PAUSED: LagStatus
LAG_STATUS_HELD: LagStatus
LAG_STATUS_RETRYING: LagStatus
LAG_STATUS_OUTAGE: LagStatus
LAG_STATUS_STOPPED: LagStatus
LAG_STATUS_UNMATCHED: LagStatus
ENVELOPE_UNSPECIFIED: Envelope
ENVELOPE_NONE: Envelope
ENVELOPE_CONNECT: Envelope
ENVELOPE_DEBEZIUM: Envelope

class Record(_message.Message):
    __slots__ = ("offset", "timestamp", "key", "value", "headers")
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    TIMESTAMP_FIELD_NUMBER: _ClassVar[int]
    KEY_FIELD_NUMBER: _ClassVar[int]
    VALUE_FIELD_NUMBER: _ClassVar[int]
    HEADERS_FIELD_NUMBER: _ClassVar[int]
    offset: int
    timestamp: int
    key: bytes
    value: bytes
    headers: _containers.RepeatedCompositeFieldContainer[Header]
    def __init__(self, offset: _Optional[int] = ..., timestamp: _Optional[int] = ..., key: _Optional[bytes] = ..., value: _Optional[bytes] = ..., headers: _Optional[_Iterable[_Union[Header, _Mapping]]] = ...) -> None: ...

class Header(_message.Message):
    __slots__ = ("name", "value")
    NAME_FIELD_NUMBER: _ClassVar[int]
    VALUE_FIELD_NUMBER: _ClassVar[int]
    name: str
    value: bytes
    def __init__(self, name: _Optional[str] = ..., value: _Optional[bytes] = ...) -> None: ...

class Stream(_message.Message):
    __slots__ = ("stream", "id", "partitions", "settings")
    STREAM_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    PARTITIONS_FIELD_NUMBER: _ClassVar[int]
    SETTINGS_FIELD_NUMBER: _ClassVar[int]
    stream: str
    id: str
    partitions: _containers.RepeatedCompositeFieldContainer[Partition]
    settings: StreamSettings
    def __init__(self, stream: _Optional[str] = ..., id: _Optional[str] = ..., partitions: _Optional[_Iterable[_Union[Partition, _Mapping]]] = ..., settings: _Optional[_Union[StreamSettings, _Mapping]] = ...) -> None: ...

class Partition(_message.Message):
    __slots__ = ("partition", "start", "end", "error", "bytes", "held_by")
    PARTITION_FIELD_NUMBER: _ClassVar[int]
    START_FIELD_NUMBER: _ClassVar[int]
    END_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    BYTES_FIELD_NUMBER: _ClassVar[int]
    HELD_BY_FIELD_NUMBER: _ClassVar[int]
    partition: int
    start: int
    end: int
    error: str
    bytes: int
    held_by: Consumer
    def __init__(self, partition: _Optional[int] = ..., start: _Optional[int] = ..., end: _Optional[int] = ..., error: _Optional[str] = ..., bytes: _Optional[int] = ..., held_by: _Optional[_Union[Consumer, _Mapping]] = ...) -> None: ...

class Consumer(_message.Message):
    __slots__ = ("kind", "name", "position")
    KIND_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    POSITION_FIELD_NUMBER: _ClassVar[int]
    kind: ConsumerKind
    name: str
    position: int
    def __init__(self, kind: _Optional[_Union[ConsumerKind, str]] = ..., name: _Optional[str] = ..., position: _Optional[int] = ...) -> None: ...

class StreamSettings(_message.Message):
    __slots__ = ("file_size", "retention", "max_age_ms", "max_size")
    FILE_SIZE_FIELD_NUMBER: _ClassVar[int]
    RETENTION_FIELD_NUMBER: _ClassVar[int]
    MAX_AGE_MS_FIELD_NUMBER: _ClassVar[int]
    MAX_SIZE_FIELD_NUMBER: _ClassVar[int]
    file_size: int
    retention: Retention
    max_age_ms: int
    max_size: int
    def __init__(self, file_size: _Optional[int] = ..., retention: _Optional[_Union[Retention, str]] = ..., max_age_ms: _Optional[int] = ..., max_size: _Optional[int] = ...) -> None: ...

class StreamName(_message.Message):
    __slots__ = ("stream",)
    STREAM_FIELD_NUMBER: _ClassVar[int]
    stream: str
    def __init__(self, stream: _Optional[str] = ...) -> None: ...

class CreateStreamRequest(_message.Message):
    __slots__ = ("stream", "partitions", "settings")
    STREAM_FIELD_NUMBER: _ClassVar[int]
    PARTITIONS_FIELD_NUMBER: _ClassVar[int]
    SETTINGS_FIELD_NUMBER: _ClassVar[int]
    stream: str
    partitions: int
    settings: StreamSettings
    def __init__(self, stream: _Optional[str] = ..., partitions: _Optional[int] = ..., settings: _Optional[_Union[StreamSettings, _Mapping]] = ...) -> None: ...

class ListStreamsRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ListStreamsResponse(_message.Message):
    __slots__ = ("streams",)
    STREAMS_FIELD_NUMBER: _ClassVar[int]
    streams: _containers.RepeatedCompositeFieldContainer[Stream]
    def __init__(self, streams: _Optional[_Iterable[_Union[Stream, _Mapping]]] = ...) -> None: ...

class UpdateStreamRequest(_message.Message):
    __slots__ = ("stream", "settings")
    STREAM_FIELD_NUMBER: _ClassVar[int]
    SETTINGS_FIELD_NUMBER: _ClassVar[int]
    stream: str
    settings: StreamSettings
    def __init__(self, stream: _Optional[str] = ..., settings: _Optional[_Union[StreamSettings, _Mapping]] = ...) -> None: ...

class GrowStreamRequest(_message.Message):
    __slots__ = ("stream", "partitions")
    STREAM_FIELD_NUMBER: _ClassVar[int]
    PARTITIONS_FIELD_NUMBER: _ClassVar[int]
    stream: str
    partitions: int
    def __init__(self, stream: _Optional[str] = ..., partitions: _Optional[int] = ...) -> None: ...

class DeleteStreamResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ProduceRequest(_message.Message):
    __slots__ = ("stream", "records", "partition", "create", "partial")
    STREAM_FIELD_NUMBER: _ClassVar[int]
    RECORDS_FIELD_NUMBER: _ClassVar[int]
    PARTITION_FIELD_NUMBER: _ClassVar[int]
    CREATE_FIELD_NUMBER: _ClassVar[int]
    PARTIAL_FIELD_NUMBER: _ClassVar[int]
    stream: str
    records: _containers.RepeatedCompositeFieldContainer[Record]
    partition: int
    create: bool
    partial: bool
    def __init__(self, stream: _Optional[str] = ..., records: _Optional[_Iterable[_Union[Record, _Mapping]]] = ..., partition: _Optional[int] = ..., create: bool = ..., partial: bool = ...) -> None: ...

class Unwritten(_message.Message):
    __slots__ = ("records", "error", "refused")
    RECORDS_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    REFUSED_FIELD_NUMBER: _ClassVar[int]
    records: _containers.RepeatedScalarFieldContainer[int]
    error: str
    refused: bool
    def __init__(self, records: _Optional[_Iterable[int]] = ..., error: _Optional[str] = ..., refused: bool = ...) -> None: ...

class ProduceResponse(_message.Message):
    __slots__ = ("records", "mark", "created", "unwritten")
    RECORDS_FIELD_NUMBER: _ClassVar[int]
    MARK_FIELD_NUMBER: _ClassVar[int]
    CREATED_FIELD_NUMBER: _ClassVar[int]
    UNWRITTEN_FIELD_NUMBER: _ClassVar[int]
    records: int
    mark: str
    created: bool
    unwritten: _containers.RepeatedCompositeFieldContainer[Unwritten]
    def __init__(self, records: _Optional[int] = ..., mark: _Optional[str] = ..., created: bool = ..., unwritten: _Optional[_Iterable[_Union[Unwritten, _Mapping]]] = ...) -> None: ...

class SubscribeRequest(_message.Message):
    __slots__ = ("stream", "partition", "key", "drain", "stream_id", "resume", "cursor", "cursor_ttl_ms", "decoding")
    STREAM_FIELD_NUMBER: _ClassVar[int]
    FROM_FIELD_NUMBER: _ClassVar[int]
    PARTITION_FIELD_NUMBER: _ClassVar[int]
    KEY_FIELD_NUMBER: _ClassVar[int]
    DRAIN_FIELD_NUMBER: _ClassVar[int]
    STREAM_ID_FIELD_NUMBER: _ClassVar[int]
    RESUME_FIELD_NUMBER: _ClassVar[int]
    CURSOR_FIELD_NUMBER: _ClassVar[int]
    CURSOR_TTL_MS_FIELD_NUMBER: _ClassVar[int]
    DECODING_FIELD_NUMBER: _ClassVar[int]
    stream: str
    partition: int
    key: bytes
    drain: bool
    stream_id: str
    resume: _containers.RepeatedCompositeFieldContainer[Span]
    cursor: str
    cursor_ttl_ms: int
    decoding: Decoding
    def __init__(self, stream: _Optional[str] = ..., partition: _Optional[int] = ..., key: _Optional[bytes] = ..., drain: bool = ..., stream_id: _Optional[str] = ..., resume: _Optional[_Iterable[_Union[Span, _Mapping]]] = ..., cursor: _Optional[str] = ..., cursor_ttl_ms: _Optional[int] = ..., decoding: _Optional[_Union[Decoding, _Mapping]] = ..., **kwargs) -> None: ...

class Span(_message.Message):
    __slots__ = ("partition", "next", "end")
    PARTITION_FIELD_NUMBER: _ClassVar[int]
    NEXT_FIELD_NUMBER: _ClassVar[int]
    END_FIELD_NUMBER: _ClassVar[int]
    partition: int
    next: int
    end: int
    def __init__(self, partition: _Optional[int] = ..., next: _Optional[int] = ..., end: _Optional[int] = ...) -> None: ...

class SubscribeResponse(_message.Message):
    __slots__ = ("stream_id", "spans", "partition", "records", "next", "made_cursor", "cursor_ttl_ms", "decodes", "decode_errors")
    STREAM_ID_FIELD_NUMBER: _ClassVar[int]
    SPANS_FIELD_NUMBER: _ClassVar[int]
    PARTITION_FIELD_NUMBER: _ClassVar[int]
    RECORDS_FIELD_NUMBER: _ClassVar[int]
    NEXT_FIELD_NUMBER: _ClassVar[int]
    MADE_CURSOR_FIELD_NUMBER: _ClassVar[int]
    CURSOR_TTL_MS_FIELD_NUMBER: _ClassVar[int]
    DECODES_FIELD_NUMBER: _ClassVar[int]
    DECODE_ERRORS_FIELD_NUMBER: _ClassVar[int]
    stream_id: str
    spans: _containers.RepeatedCompositeFieldContainer[Span]
    partition: int
    records: _containers.RepeatedCompositeFieldContainer[Record]
    next: int
    made_cursor: bool
    cursor_ttl_ms: int
    decodes: bool
    decode_errors: _containers.RepeatedCompositeFieldContainer[DecodeError]
    def __init__(self, stream_id: _Optional[str] = ..., spans: _Optional[_Iterable[_Union[Span, _Mapping]]] = ..., partition: _Optional[int] = ..., records: _Optional[_Iterable[_Union[Record, _Mapping]]] = ..., next: _Optional[int] = ..., made_cursor: bool = ..., cursor_ttl_ms: _Optional[int] = ..., decodes: bool = ..., decode_errors: _Optional[_Iterable[_Union[DecodeError, _Mapping]]] = ...) -> None: ...

class DecodeError(_message.Message):
    __slots__ = ("index", "reason")
    INDEX_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    index: int
    reason: str
    def __init__(self, index: _Optional[int] = ..., reason: _Optional[str] = ...) -> None: ...

class TruncateRequest(_message.Message):
    __slots__ = ("stream", "partition", "dry_run")
    STREAM_FIELD_NUMBER: _ClassVar[int]
    PARTITION_FIELD_NUMBER: _ClassVar[int]
    DRY_RUN_FIELD_NUMBER: _ClassVar[int]
    stream: str
    partition: int
    dry_run: bool
    def __init__(self, stream: _Optional[str] = ..., partition: _Optional[int] = ..., dry_run: bool = ...) -> None: ...

class TruncateResponse(_message.Message):
    __slots__ = ("partitions",)
    PARTITIONS_FIELD_NUMBER: _ClassVar[int]
    partitions: _containers.RepeatedCompositeFieldContainer[Truncation]
    def __init__(self, partitions: _Optional[_Iterable[_Union[Truncation, _Mapping]]] = ...) -> None: ...

class Truncation(_message.Message):
    __slots__ = ("partition", "start", "removed", "held_by")
    PARTITION_FIELD_NUMBER: _ClassVar[int]
    START_FIELD_NUMBER: _ClassVar[int]
    REMOVED_FIELD_NUMBER: _ClassVar[int]
    HELD_BY_FIELD_NUMBER: _ClassVar[int]
    partition: int
    start: int
    removed: int
    held_by: Consumer
    def __init__(self, partition: _Optional[int] = ..., start: _Optional[int] = ..., removed: _Optional[int] = ..., held_by: _Optional[_Union[Consumer, _Mapping]] = ...) -> None: ...

class GetLagRequest(_message.Message):
    __slots__ = ("stream",)
    STREAM_FIELD_NUMBER: _ClassVar[int]
    stream: str
    def __init__(self, stream: _Optional[str] = ...) -> None: ...

class GetLagResponse(_message.Message):
    __slots__ = ("lags",)
    LAGS_FIELD_NUMBER: _ClassVar[int]
    lags: _containers.RepeatedCompositeFieldContainer[Lag]
    def __init__(self, lags: _Optional[_Iterable[_Union[Lag, _Mapping]]] = ...) -> None: ...

class Lag(_message.Message):
    __slots__ = ("stream", "partition", "consumer", "end", "lag", "status", "reason", "oldest_age_ms", "pace", "lost", "at_risk", "rejected", "skipped", "damaged")
    STREAM_FIELD_NUMBER: _ClassVar[int]
    PARTITION_FIELD_NUMBER: _ClassVar[int]
    CONSUMER_FIELD_NUMBER: _ClassVar[int]
    END_FIELD_NUMBER: _ClassVar[int]
    LAG_FIELD_NUMBER: _ClassVar[int]
    STATUS_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    OLDEST_AGE_MS_FIELD_NUMBER: _ClassVar[int]
    PACE_FIELD_NUMBER: _ClassVar[int]
    LOST_FIELD_NUMBER: _ClassVar[int]
    AT_RISK_FIELD_NUMBER: _ClassVar[int]
    REJECTED_FIELD_NUMBER: _ClassVar[int]
    SKIPPED_FIELD_NUMBER: _ClassVar[int]
    DAMAGED_FIELD_NUMBER: _ClassVar[int]
    stream: str
    partition: int
    consumer: Consumer
    end: int
    lag: int
    status: LagStatus
    reason: str
    oldest_age_ms: int
    pace: Pace
    lost: int
    at_risk: int
    rejected: int
    skipped: int
    damaged: int
    def __init__(self, stream: _Optional[str] = ..., partition: _Optional[int] = ..., consumer: _Optional[_Union[Consumer, _Mapping]] = ..., end: _Optional[int] = ..., lag: _Optional[int] = ..., status: _Optional[_Union[LagStatus, str]] = ..., reason: _Optional[str] = ..., oldest_age_ms: _Optional[int] = ..., pace: _Optional[_Union[Pace, _Mapping]] = ..., lost: _Optional[int] = ..., at_risk: _Optional[int] = ..., rejected: _Optional[int] = ..., skipped: _Optional[int] = ..., damaged: _Optional[int] = ...) -> None: ...

class Pace(_message.Message):
    __slots__ = ("rate", "catch_up_ms")
    RATE_FIELD_NUMBER: _ClassVar[int]
    CATCH_UP_MS_FIELD_NUMBER: _ClassVar[int]
    rate: float
    catch_up_ms: int
    def __init__(self, rate: _Optional[float] = ..., catch_up_ms: _Optional[int] = ...) -> None: ...

class Decoding(_message.Message):
    __slots__ = ("schema_files", "message", "envelope")
    SCHEMA_FILES_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    ENVELOPE_FIELD_NUMBER: _ClassVar[int]
    schema_files: _containers.RepeatedCompositeFieldContainer[SchemaFile]
    message: str
    envelope: Envelope
    def __init__(self, schema_files: _Optional[_Iterable[_Union[SchemaFile, _Mapping]]] = ..., message: _Optional[str] = ..., envelope: _Optional[_Union[Envelope, str]] = ...) -> None: ...

class SchemaFile(_message.Message):
    __slots__ = ("name", "text")
    NAME_FIELD_NUMBER: _ClassVar[int]
    TEXT_FIELD_NUMBER: _ClassVar[int]
    name: str
    text: str
    def __init__(self, name: _Optional[str] = ..., text: _Optional[str] = ...) -> None: ...
