# Written by generate.py. Do not edit.
# mypy: ignore-errors
from . import groups_pb2 as _groups_pb2
from . import streams_pb2 as _streams_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class OnReject(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    ON_REJECT_UNSPECIFIED: _ClassVar[OnReject]
    ON_REJECT_CONTINUE: _ClassVar[OnReject]
    ON_REJECT_STOP: _ClassVar[OnReject]

class SegmentState(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    SEGMENT_STATE_UNSPECIFIED: _ClassVar[SegmentState]
    SEGMENT_STATE_CONSUMING: _ClassVar[SegmentState]
    SEGMENT_STATE_SEALED: _ClassVar[SegmentState]
    SEGMENT_STATE_ONLINE: _ClassVar[SegmentState]
    SEGMENT_STATE_SKIPPED: _ClassVar[SegmentState]
    SEGMENT_STATE_DAMAGED: _ClassVar[SegmentState]

class CopySource(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    COPY_SOURCE_UNSPECIFIED: _ClassVar[CopySource]
    COPY_SOURCE_UPLOADED: _ClassVar[CopySource]
    COPY_SOURCE_KEPT: _ClassVar[CopySource]
    COPY_SOURCE_CAUGHT_UP: _ClassVar[CopySource]
    COPY_SOURCE_DOWNLOADED: _ClassVar[CopySource]

class ReplicaState(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    REPLICA_STATE_UNSPECIFIED: _ClassVar[ReplicaState]
    REPLICA_STATE_SERVING: _ClassVar[ReplicaState]
    REPLICA_STATE_LOADING: _ClassVar[ReplicaState]
    REPLICA_STATE_LEAVING: _ClassVar[ReplicaState]
    REPLICA_STATE_UNKNOWN: _ClassVar[ReplicaState]
ON_REJECT_UNSPECIFIED: OnReject
ON_REJECT_CONTINUE: OnReject
ON_REJECT_STOP: OnReject
SEGMENT_STATE_UNSPECIFIED: SegmentState
SEGMENT_STATE_CONSUMING: SegmentState
SEGMENT_STATE_SEALED: SegmentState
SEGMENT_STATE_ONLINE: SegmentState
SEGMENT_STATE_SKIPPED: SegmentState
SEGMENT_STATE_DAMAGED: SegmentState
COPY_SOURCE_UNSPECIFIED: CopySource
COPY_SOURCE_UPLOADED: CopySource
COPY_SOURCE_KEPT: CopySource
COPY_SOURCE_CAUGHT_UP: CopySource
COPY_SOURCE_DOWNLOADED: CopySource
REPLICA_STATE_UNSPECIFIED: ReplicaState
REPLICA_STATE_SERVING: ReplicaState
REPLICA_STATE_LOADING: ReplicaState
REPLICA_STATE_LEAVING: ReplicaState
REPLICA_STATE_UNKNOWN: ReplicaState

class TableName(_message.Message):
    __slots__ = ("table",)
    TABLE_FIELD_NUMBER: _ClassVar[int]
    table: str
    def __init__(self, table: _Optional[str] = ...) -> None: ...

class TableSettings(_message.Message):
    __slots__ = ("segment_rows", "segment_bytes", "segment_age_ms", "max_age_ms", "staleness", "on_loss", "replicas", "on_reject", "evolve")
    SEGMENT_ROWS_FIELD_NUMBER: _ClassVar[int]
    SEGMENT_BYTES_FIELD_NUMBER: _ClassVar[int]
    SEGMENT_AGE_MS_FIELD_NUMBER: _ClassVar[int]
    MAX_AGE_MS_FIELD_NUMBER: _ClassVar[int]
    STALENESS_FIELD_NUMBER: _ClassVar[int]
    ON_LOSS_FIELD_NUMBER: _ClassVar[int]
    REPLICAS_FIELD_NUMBER: _ClassVar[int]
    ON_REJECT_FIELD_NUMBER: _ClassVar[int]
    EVOLVE_FIELD_NUMBER: _ClassVar[int]
    segment_rows: int
    segment_bytes: int
    segment_age_ms: int
    max_age_ms: int
    staleness: str
    on_loss: _groups_pb2.OnLoss
    replicas: int
    on_reject: OnReject
    evolve: bool
    def __init__(self, segment_rows: _Optional[int] = ..., segment_bytes: _Optional[int] = ..., segment_age_ms: _Optional[int] = ..., max_age_ms: _Optional[int] = ..., staleness: _Optional[str] = ..., on_loss: _Optional[_Union[_groups_pb2.OnLoss, str]] = ..., replicas: _Optional[int] = ..., on_reject: _Optional[_Union[OnReject, str]] = ..., evolve: bool = ...) -> None: ...

class CreateTableRequest(_message.Message):
    __slots__ = ("table", "stream", "columns", "upsert", "primary_key", "version_column", "settings", "null_markers", "decoding", "from_table")
    TABLE_FIELD_NUMBER: _ClassVar[int]
    STREAM_FIELD_NUMBER: _ClassVar[int]
    COLUMNS_FIELD_NUMBER: _ClassVar[int]
    FROM_FIELD_NUMBER: _ClassVar[int]
    UPSERT_FIELD_NUMBER: _ClassVar[int]
    PRIMARY_KEY_FIELD_NUMBER: _ClassVar[int]
    VERSION_COLUMN_FIELD_NUMBER: _ClassVar[int]
    SETTINGS_FIELD_NUMBER: _ClassVar[int]
    NULL_MARKERS_FIELD_NUMBER: _ClassVar[int]
    DECODING_FIELD_NUMBER: _ClassVar[int]
    FROM_TABLE_FIELD_NUMBER: _ClassVar[int]
    table: str
    stream: str
    columns: str
    upsert: bool
    primary_key: _containers.RepeatedScalarFieldContainer[str]
    version_column: str
    settings: TableSettings
    null_markers: _containers.RepeatedScalarFieldContainer[str]
    decoding: _streams_pb2.Decoding
    from_table: str
    def __init__(self, table: _Optional[str] = ..., stream: _Optional[str] = ..., columns: _Optional[str] = ..., upsert: bool = ..., primary_key: _Optional[_Iterable[str]] = ..., version_column: _Optional[str] = ..., settings: _Optional[_Union[TableSettings, _Mapping]] = ..., null_markers: _Optional[_Iterable[str]] = ..., decoding: _Optional[_Union[_streams_pb2.Decoding, _Mapping]] = ..., from_table: _Optional[str] = ..., **kwargs) -> None: ...

class UpdateTableRequest(_message.Message):
    __slots__ = ("table", "settings", "add_columns", "alter_columns", "retry_rejects")
    TABLE_FIELD_NUMBER: _ClassVar[int]
    SETTINGS_FIELD_NUMBER: _ClassVar[int]
    ADD_COLUMNS_FIELD_NUMBER: _ClassVar[int]
    ALTER_COLUMNS_FIELD_NUMBER: _ClassVar[int]
    RETRY_REJECTS_FIELD_NUMBER: _ClassVar[int]
    table: str
    settings: TableSettings
    add_columns: str
    alter_columns: str
    retry_rejects: bool
    def __init__(self, table: _Optional[str] = ..., settings: _Optional[_Union[TableSettings, _Mapping]] = ..., add_columns: _Optional[str] = ..., alter_columns: _Optional[str] = ..., retry_rejects: bool = ...) -> None: ...

class ListTablesRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ListTablesResponse(_message.Message):
    __slots__ = ("tables",)
    TABLES_FIELD_NUMBER: _ClassVar[int]
    tables: _containers.RepeatedCompositeFieldContainer[Table]
    def __init__(self, tables: _Optional[_Iterable[_Union[Table, _Mapping]]] = ...) -> None: ...

class DeleteTableResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Column(_message.Message):
    __slots__ = ("name", "type")
    NAME_FIELD_NUMBER: _ClassVar[int]
    TYPE_FIELD_NUMBER: _ClassVar[int]
    name: str
    type: str
    def __init__(self, name: _Optional[str] = ..., type: _Optional[str] = ...) -> None: ...

class Table(_message.Message):
    __slots__ = ("table", "stream", "columns", "upsert", "primary_key", "version_column", "settings", "paused", "rows", "rejects", "skipped", "segments", "bytes", "index_bytes", "unknown_fields", "partitions", "sampled", "notes", "null_markers", "envelope", "schema_file")
    TABLE_FIELD_NUMBER: _ClassVar[int]
    STREAM_FIELD_NUMBER: _ClassVar[int]
    COLUMNS_FIELD_NUMBER: _ClassVar[int]
    UPSERT_FIELD_NUMBER: _ClassVar[int]
    PRIMARY_KEY_FIELD_NUMBER: _ClassVar[int]
    VERSION_COLUMN_FIELD_NUMBER: _ClassVar[int]
    SETTINGS_FIELD_NUMBER: _ClassVar[int]
    PAUSED_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    REJECTS_FIELD_NUMBER: _ClassVar[int]
    SKIPPED_FIELD_NUMBER: _ClassVar[int]
    SEGMENTS_FIELD_NUMBER: _ClassVar[int]
    BYTES_FIELD_NUMBER: _ClassVar[int]
    INDEX_BYTES_FIELD_NUMBER: _ClassVar[int]
    UNKNOWN_FIELDS_FIELD_NUMBER: _ClassVar[int]
    PARTITIONS_FIELD_NUMBER: _ClassVar[int]
    SAMPLED_FIELD_NUMBER: _ClassVar[int]
    NOTES_FIELD_NUMBER: _ClassVar[int]
    NULL_MARKERS_FIELD_NUMBER: _ClassVar[int]
    ENVELOPE_FIELD_NUMBER: _ClassVar[int]
    SCHEMA_FILE_FIELD_NUMBER: _ClassVar[int]
    table: str
    stream: str
    columns: _containers.RepeatedCompositeFieldContainer[Column]
    upsert: bool
    primary_key: _containers.RepeatedScalarFieldContainer[str]
    version_column: str
    settings: TableSettings
    paused: bool
    rows: int
    rejects: int
    skipped: int
    segments: int
    bytes: int
    index_bytes: int
    unknown_fields: _containers.RepeatedCompositeFieldContainer[UnknownField]
    partitions: _containers.RepeatedCompositeFieldContainer[_streams_pb2.Lag]
    sampled: int
    notes: _containers.RepeatedScalarFieldContainer[str]
    null_markers: _containers.RepeatedScalarFieldContainer[str]
    envelope: _streams_pb2.Envelope
    schema_file: str
    def __init__(self, table: _Optional[str] = ..., stream: _Optional[str] = ..., columns: _Optional[_Iterable[_Union[Column, _Mapping]]] = ..., upsert: bool = ..., primary_key: _Optional[_Iterable[str]] = ..., version_column: _Optional[str] = ..., settings: _Optional[_Union[TableSettings, _Mapping]] = ..., paused: bool = ..., rows: _Optional[int] = ..., rejects: _Optional[int] = ..., skipped: _Optional[int] = ..., segments: _Optional[int] = ..., bytes: _Optional[int] = ..., index_bytes: _Optional[int] = ..., unknown_fields: _Optional[_Iterable[_Union[UnknownField, _Mapping]]] = ..., partitions: _Optional[_Iterable[_Union[_streams_pb2.Lag, _Mapping]]] = ..., sampled: _Optional[int] = ..., notes: _Optional[_Iterable[str]] = ..., null_markers: _Optional[_Iterable[str]] = ..., envelope: _Optional[_Union[_streams_pb2.Envelope, str]] = ..., schema_file: _Optional[str] = ...) -> None: ...

class DismissRejectsResponse(_message.Message):
    __slots__ = ("dismissed",)
    DISMISSED_FIELD_NUMBER: _ClassVar[int]
    dismissed: int
    def __init__(self, dismissed: _Optional[int] = ...) -> None: ...

class UnknownField(_message.Message):
    __slots__ = ("name", "records")
    NAME_FIELD_NUMBER: _ClassVar[int]
    RECORDS_FIELD_NUMBER: _ClassVar[int]
    name: str
    records: int
    def __init__(self, name: _Optional[str] = ..., records: _Optional[int] = ...) -> None: ...

class SeekTableRequest(_message.Message):
    __slots__ = ("table", "to", "partition", "dry_run")
    TABLE_FIELD_NUMBER: _ClassVar[int]
    TO_FIELD_NUMBER: _ClassVar[int]
    PARTITION_FIELD_NUMBER: _ClassVar[int]
    DRY_RUN_FIELD_NUMBER: _ClassVar[int]
    table: str
    to: str
    partition: int
    dry_run: bool
    def __init__(self, table: _Optional[str] = ..., to: _Optional[str] = ..., partition: _Optional[int] = ..., dry_run: bool = ...) -> None: ...

class SeekTableResponse(_message.Message):
    __slots__ = ("partitions", "drops_all_rows", "unskipped")
    PARTITIONS_FIELD_NUMBER: _ClassVar[int]
    DROPS_ALL_ROWS_FIELD_NUMBER: _ClassVar[int]
    UNSKIPPED_FIELD_NUMBER: _ClassVar[int]
    partitions: _containers.RepeatedCompositeFieldContainer[_groups_pb2.Seek]
    drops_all_rows: bool
    unskipped: _containers.RepeatedCompositeFieldContainer[OffsetRange]
    def __init__(self, partitions: _Optional[_Iterable[_Union[_groups_pb2.Seek, _Mapping]]] = ..., drops_all_rows: bool = ..., unskipped: _Optional[_Iterable[_Union[OffsetRange, _Mapping]]] = ...) -> None: ...

class OffsetRange(_message.Message):
    __slots__ = ("partition", "start", "end")
    PARTITION_FIELD_NUMBER: _ClassVar[int]
    START_FIELD_NUMBER: _ClassVar[int]
    END_FIELD_NUMBER: _ClassVar[int]
    partition: int
    start: int
    end: int
    def __init__(self, partition: _Optional[int] = ..., start: _Optional[int] = ..., end: _Optional[int] = ...) -> None: ...

class Segment(_message.Message):
    __slots__ = ("partition", "start", "end", "state", "rows", "rejects", "file", "bytes", "replicas", "lost")
    PARTITION_FIELD_NUMBER: _ClassVar[int]
    START_FIELD_NUMBER: _ClassVar[int]
    END_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    REJECTS_FIELD_NUMBER: _ClassVar[int]
    FILE_FIELD_NUMBER: _ClassVar[int]
    BYTES_FIELD_NUMBER: _ClassVar[int]
    REPLICAS_FIELD_NUMBER: _ClassVar[int]
    LOST_FIELD_NUMBER: _ClassVar[int]
    partition: int
    start: int
    end: int
    state: SegmentState
    rows: int
    rejects: int
    file: str
    bytes: int
    replicas: _containers.RepeatedCompositeFieldContainer[SegmentCopy]
    lost: int
    def __init__(self, partition: _Optional[int] = ..., start: _Optional[int] = ..., end: _Optional[int] = ..., state: _Optional[_Union[SegmentState, str]] = ..., rows: _Optional[int] = ..., rejects: _Optional[int] = ..., file: _Optional[str] = ..., bytes: _Optional[int] = ..., replicas: _Optional[_Iterable[_Union[SegmentCopy, _Mapping]]] = ..., lost: _Optional[int] = ...) -> None: ...

class SegmentCopy(_message.Message):
    __slots__ = ("node", "source")
    NODE_FIELD_NUMBER: _ClassVar[int]
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    node: str
    source: CopySource
    def __init__(self, node: _Optional[str] = ..., source: _Optional[_Union[CopySource, str]] = ...) -> None: ...

class Replica(_message.Message):
    __slots__ = ("partition", "node", "state", "position", "lag", "report_age_ms", "reason")
    PARTITION_FIELD_NUMBER: _ClassVar[int]
    NODE_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    POSITION_FIELD_NUMBER: _ClassVar[int]
    LAG_FIELD_NUMBER: _ClassVar[int]
    REPORT_AGE_MS_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    partition: int
    node: str
    state: ReplicaState
    position: int
    lag: int
    report_age_ms: int
    reason: str
    def __init__(self, partition: _Optional[int] = ..., node: _Optional[str] = ..., state: _Optional[_Union[ReplicaState, str]] = ..., position: _Optional[int] = ..., lag: _Optional[int] = ..., report_age_ms: _Optional[int] = ..., reason: _Optional[str] = ...) -> None: ...

class ListReplicasResponse(_message.Message):
    __slots__ = ("replicas",)
    REPLICAS_FIELD_NUMBER: _ClassVar[int]
    replicas: _containers.RepeatedCompositeFieldContainer[Replica]
    def __init__(self, replicas: _Optional[_Iterable[_Union[Replica, _Mapping]]] = ...) -> None: ...

class Alias(_message.Message):
    __slots__ = ("name", "targets", "warning", "force")
    NAME_FIELD_NUMBER: _ClassVar[int]
    TARGETS_FIELD_NUMBER: _ClassVar[int]
    WARNING_FIELD_NUMBER: _ClassVar[int]
    FORCE_FIELD_NUMBER: _ClassVar[int]
    name: str
    targets: _containers.RepeatedCompositeFieldContainer[AliasTarget]
    warning: str
    force: bool
    def __init__(self, name: _Optional[str] = ..., targets: _Optional[_Iterable[_Union[AliasTarget, _Mapping]]] = ..., warning: _Optional[str] = ..., force: bool = ...) -> None: ...

class AliasTarget(_message.Message):
    __slots__ = ("table", "percent")
    TABLE_FIELD_NUMBER: _ClassVar[int]
    PERCENT_FIELD_NUMBER: _ClassVar[int]
    table: str
    percent: int
    def __init__(self, table: _Optional[str] = ..., percent: _Optional[int] = ...) -> None: ...

class ListAliasesRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ListAliasesResponse(_message.Message):
    __slots__ = ("aliases",)
    ALIASES_FIELD_NUMBER: _ClassVar[int]
    aliases: _containers.RepeatedCompositeFieldContainer[Alias]
    def __init__(self, aliases: _Optional[_Iterable[_Union[Alias, _Mapping]]] = ...) -> None: ...

class DeleteAliasRequest(_message.Message):
    __slots__ = ("name",)
    NAME_FIELD_NUMBER: _ClassVar[int]
    name: str
    def __init__(self, name: _Optional[str] = ...) -> None: ...

class DeleteAliasResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ListSegmentsResponse(_message.Message):
    __slots__ = ("segments",)
    SEGMENTS_FIELD_NUMBER: _ClassVar[int]
    segments: _containers.RepeatedCompositeFieldContainer[Segment]
    def __init__(self, segments: _Optional[_Iterable[_Union[Segment, _Mapping]]] = ...) -> None: ...

class Reject(_message.Message):
    __slots__ = ("partition", "record", "reason")
    PARTITION_FIELD_NUMBER: _ClassVar[int]
    RECORD_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    partition: int
    record: _streams_pb2.Record
    reason: str
    def __init__(self, partition: _Optional[int] = ..., record: _Optional[_Union[_streams_pb2.Record, _Mapping]] = ..., reason: _Optional[str] = ...) -> None: ...

class ListRejectsResponse(_message.Message):
    __slots__ = ("stream", "rejects")
    STREAM_FIELD_NUMBER: _ClassVar[int]
    REJECTS_FIELD_NUMBER: _ClassVar[int]
    stream: str
    rejects: _containers.RepeatedCompositeFieldContainer[Reject]
    def __init__(self, stream: _Optional[str] = ..., rejects: _Optional[_Iterable[_Union[Reject, _Mapping]]] = ...) -> None: ...

class Bound(_message.Message):
    __slots__ = ("staleness", "max_lag", "after", "wait_ms")
    STALENESS_FIELD_NUMBER: _ClassVar[int]
    MAX_LAG_FIELD_NUMBER: _ClassVar[int]
    AFTER_FIELD_NUMBER: _ClassVar[int]
    WAIT_MS_FIELD_NUMBER: _ClassVar[int]
    staleness: str
    max_lag: int
    after: str
    wait_ms: int
    def __init__(self, staleness: _Optional[str] = ..., max_lag: _Optional[int] = ..., after: _Optional[str] = ..., wait_ms: _Optional[int] = ...) -> None: ...

class Freshness(_message.Message):
    __slots__ = ("mark", "staleness_ms", "complete_as_of", "lag", "newest_record", "tables", "nodes", "uncommitted", "missing", "rejected", "complete")
    MARK_FIELD_NUMBER: _ClassVar[int]
    STALENESS_MS_FIELD_NUMBER: _ClassVar[int]
    COMPLETE_AS_OF_FIELD_NUMBER: _ClassVar[int]
    LAG_FIELD_NUMBER: _ClassVar[int]
    NEWEST_RECORD_FIELD_NUMBER: _ClassVar[int]
    TABLES_FIELD_NUMBER: _ClassVar[int]
    NODES_FIELD_NUMBER: _ClassVar[int]
    UNCOMMITTED_FIELD_NUMBER: _ClassVar[int]
    MISSING_FIELD_NUMBER: _ClassVar[int]
    REJECTED_FIELD_NUMBER: _ClassVar[int]
    COMPLETE_FIELD_NUMBER: _ClassVar[int]
    mark: str
    staleness_ms: int
    complete_as_of: int
    lag: int
    newest_record: int
    tables: _containers.RepeatedScalarFieldContainer[str]
    nodes: _containers.RepeatedScalarFieldContainer[str]
    uncommitted: int
    missing: int
    rejected: int
    complete: bool
    def __init__(self, mark: _Optional[str] = ..., staleness_ms: _Optional[int] = ..., complete_as_of: _Optional[int] = ..., lag: _Optional[int] = ..., newest_record: _Optional[int] = ..., tables: _Optional[_Iterable[str]] = ..., nodes: _Optional[_Iterable[str]] = ..., uncommitted: _Optional[int] = ..., missing: _Optional[int] = ..., rejected: _Optional[int] = ..., complete: bool = ...) -> None: ...

class QueryRequest(_message.Message):
    __slots__ = ("sql", "params", "bound", "timeout_ms")
    SQL_FIELD_NUMBER: _ClassVar[int]
    PARAMS_FIELD_NUMBER: _ClassVar[int]
    BOUND_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_MS_FIELD_NUMBER: _ClassVar[int]
    sql: str
    params: _containers.RepeatedScalarFieldContainer[str]
    bound: Bound
    timeout_ms: int
    def __init__(self, sql: _Optional[str] = ..., params: _Optional[_Iterable[str]] = ..., bound: _Optional[_Union[Bound, _Mapping]] = ..., timeout_ms: _Optional[int] = ...) -> None: ...

class QueryResponse(_message.Message):
    __slots__ = ("columns", "freshness", "rows")
    COLUMNS_FIELD_NUMBER: _ClassVar[int]
    FRESHNESS_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    columns: _containers.RepeatedCompositeFieldContainer[Column]
    freshness: Freshness
    rows: str
    def __init__(self, columns: _Optional[_Iterable[_Union[Column, _Mapping]]] = ..., freshness: _Optional[_Union[Freshness, _Mapping]] = ..., rows: _Optional[str] = ...) -> None: ...

class LookupRequest(_message.Message):
    __slots__ = ("table", "keys", "bound")
    TABLE_FIELD_NUMBER: _ClassVar[int]
    KEYS_FIELD_NUMBER: _ClassVar[int]
    BOUND_FIELD_NUMBER: _ClassVar[int]
    table: str
    keys: _containers.RepeatedScalarFieldContainer[bytes]
    bound: Bound
    def __init__(self, table: _Optional[str] = ..., keys: _Optional[_Iterable[bytes]] = ..., bound: _Optional[_Union[Bound, _Mapping]] = ...) -> None: ...

class LookupResponse(_message.Message):
    __slots__ = ("rows", "columns", "freshness")
    ROWS_FIELD_NUMBER: _ClassVar[int]
    COLUMNS_FIELD_NUMBER: _ClassVar[int]
    FRESHNESS_FIELD_NUMBER: _ClassVar[int]
    rows: _containers.RepeatedScalarFieldContainer[str]
    columns: _containers.RepeatedCompositeFieldContainer[Column]
    freshness: Freshness
    def __init__(self, rows: _Optional[_Iterable[str]] = ..., columns: _Optional[_Iterable[_Union[Column, _Mapping]]] = ..., freshness: _Optional[_Union[Freshness, _Mapping]] = ...) -> None: ...
