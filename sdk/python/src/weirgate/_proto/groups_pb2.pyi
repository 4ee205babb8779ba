# Written by generate.py. Do not edit.
# mypy: ignore-errors
from . import reading_pb2 as _reading_pb2
from . import streams_pb2 as _streams_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Order(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    ORDER_UNSPECIFIED: _ClassVar[Order]
    ORDER_KEY: _ClassVar[Order]
    ORDER_PARTITION: _ClassVar[Order]
    ORDER_NONE: _ClassVar[Order]

class OnFailure(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    ON_FAILURE_UNSPECIFIED: _ClassVar[OnFailure]
    ON_FAILURE_HOLD: _ClassVar[OnFailure]
    ON_FAILURE_DEAD_LETTER: _ClassVar[OnFailure]
    ON_FAILURE_SKIP: _ClassVar[OnFailure]

class OnLoss(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    ON_LOSS_UNSPECIFIED: _ClassVar[OnLoss]
    ON_LOSS_CONTINUE: _ClassVar[OnLoss]
    ON_LOSS_STOP: _ClassVar[OnLoss]

class Condition(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    CONDITION_OK: _ClassVar[Condition]
    CONDITION_WAITING: _ClassVar[Condition]
    CONDITION_OUTAGE: _ClassVar[Condition]
    CONDITION_KEY_BUDGET: _ClassVar[Condition]
    CONDITION_READ_ERROR: _ClassVar[Condition]
    CONDITION_STOPPED: _ClassVar[Condition]

class KeyState(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    KEY_STATE_UNSPECIFIED: _ClassVar[KeyState]
    KEY_STATE_HELD: _ClassVar[KeyState]
    KEY_STATE_DELAYED: _ClassVar[KeyState]
    KEY_STATE_RUNNING: _ClassVar[KeyState]
ORDER_UNSPECIFIED: Order
ORDER_KEY: Order
ORDER_PARTITION: Order
ORDER_NONE: Order
ON_FAILURE_UNSPECIFIED: OnFailure
ON_FAILURE_HOLD: OnFailure
ON_FAILURE_DEAD_LETTER: OnFailure
ON_FAILURE_SKIP: OnFailure
ON_LOSS_UNSPECIFIED: OnLoss
ON_LOSS_CONTINUE: OnLoss
ON_LOSS_STOP: OnLoss
CONDITION_OK: Condition
CONDITION_WAITING: Condition
CONDITION_OUTAGE: Condition
CONDITION_KEY_BUDGET: Condition
CONDITION_READ_ERROR: Condition
CONDITION_STOPPED: Condition
KEY_STATE_UNSPECIFIED: KeyState
KEY_STATE_HELD: KeyState
KEY_STATE_DELAYED: KeyState
KEY_STATE_RUNNING: KeyState

class GroupSettings(_message.Message):
    __slots__ = ("order", "attempts", "backoff_ms", "lease_ms", "on_failure", "dead_letter", "on_loss", "partition_in_flight", "kafka_group")
    ORDER_FIELD_NUMBER: _ClassVar[int]
    ATTEMPTS_FIELD_NUMBER: _ClassVar[int]
    BACKOFF_MS_FIELD_NUMBER: _ClassVar[int]
    LEASE_MS_FIELD_NUMBER: _ClassVar[int]
    ON_FAILURE_FIELD_NUMBER: _ClassVar[int]
    DEAD_LETTER_FIELD_NUMBER: _ClassVar[int]
    ON_LOSS_FIELD_NUMBER: _ClassVar[int]
    PARTITION_IN_FLIGHT_FIELD_NUMBER: _ClassVar[int]
    KAFKA_GROUP_FIELD_NUMBER: _ClassVar[int]
    order: Order
    attempts: int
    backoff_ms: int
    lease_ms: int
    on_failure: OnFailure
    dead_letter: str
    on_loss: OnLoss
    partition_in_flight: int
    kafka_group: str
    def __init__(self, order: _Optional[_Union[Order, str]] = ..., attempts: _Optional[int] = ..., backoff_ms: _Optional[int] = ..., lease_ms: _Optional[int] = ..., on_failure: _Optional[_Union[OnFailure, str]] = ..., dead_letter: _Optional[str] = ..., on_loss: _Optional[_Union[OnLoss, str]] = ..., partition_in_flight: _Optional[int] = ..., kafka_group: _Optional[str] = ...) -> None: ...

class Group(_message.Message):
    __slots__ = ("stream", "group", "settings", "paused", "readers", "progress", "partitions", "top_keys", "oldest_age_ms", "last_error", "created")
    STREAM_FIELD_NUMBER: _ClassVar[int]
    GROUP_FIELD_NUMBER: _ClassVar[int]
    SETTINGS_FIELD_NUMBER: _ClassVar[int]
    PAUSED_FIELD_NUMBER: _ClassVar[int]
    READERS_FIELD_NUMBER: _ClassVar[int]
    PROGRESS_FIELD_NUMBER: _ClassVar[int]
    PARTITIONS_FIELD_NUMBER: _ClassVar[int]
    TOP_KEYS_FIELD_NUMBER: _ClassVar[int]
    OLDEST_AGE_MS_FIELD_NUMBER: _ClassVar[int]
    LAST_ERROR_FIELD_NUMBER: _ClassVar[int]
    CREATED_FIELD_NUMBER: _ClassVar[int]
    stream: str
    group: str
    settings: GroupSettings
    paused: bool
    readers: int
    progress: Progress
    partitions: _containers.RepeatedCompositeFieldContainer[GroupPartition]
    top_keys: _containers.RepeatedCompositeFieldContainer[KeyStatus]
    oldest_age_ms: int
    last_error: str
    created: bool
    def __init__(self, stream: _Optional[str] = ..., group: _Optional[str] = ..., settings: _Optional[_Union[GroupSettings, _Mapping]] = ..., paused: bool = ..., readers: _Optional[int] = ..., progress: _Optional[_Union[Progress, _Mapping]] = ..., partitions: _Optional[_Iterable[_Union[GroupPartition, _Mapping]]] = ..., top_keys: _Optional[_Iterable[_Union[KeyStatus, _Mapping]]] = ..., oldest_age_ms: _Optional[int] = ..., last_error: _Optional[str] = ..., created: bool = ...) -> None: ...

class Progress(_message.Message):
    __slots__ = ("lag", "runnable", "running", "delayed", "held", "dead", "lost", "dead_total", "redriving", "succeeded", "dropped", "at_risk", "runnable_keys", "redriven")
    LAG_FIELD_NUMBER: _ClassVar[int]
    RUNNABLE_FIELD_NUMBER: _ClassVar[int]
    RUNNING_FIELD_NUMBER: _ClassVar[int]
    DELAYED_FIELD_NUMBER: _ClassVar[int]
    HELD_FIELD_NUMBER: _ClassVar[int]
    DEAD_FIELD_NUMBER: _ClassVar[int]
    LOST_FIELD_NUMBER: _ClassVar[int]
    DEAD_TOTAL_FIELD_NUMBER: _ClassVar[int]
    REDRIVING_FIELD_NUMBER: _ClassVar[int]
    SUCCEEDED_FIELD_NUMBER: _ClassVar[int]
    DROPPED_FIELD_NUMBER: _ClassVar[int]
    AT_RISK_FIELD_NUMBER: _ClassVar[int]
    RUNNABLE_KEYS_FIELD_NUMBER: _ClassVar[int]
    REDRIVEN_FIELD_NUMBER: _ClassVar[int]
    lag: int
    runnable: int
    running: int
    delayed: int
    held: int
    dead: int
    lost: int
    dead_total: int
    redriving: int
    succeeded: bool
    dropped: int
    at_risk: int
    runnable_keys: int
    redriven: int
    def __init__(self, lag: _Optional[int] = ..., runnable: _Optional[int] = ..., running: _Optional[int] = ..., delayed: _Optional[int] = ..., held: _Optional[int] = ..., dead: _Optional[int] = ..., lost: _Optional[int] = ..., dead_total: _Optional[int] = ..., redriving: _Optional[int] = ..., succeeded: bool = ..., dropped: _Optional[int] = ..., at_risk: _Optional[int] = ..., runnable_keys: _Optional[int] = ..., redriven: _Optional[int] = ...) -> None: ...

class GroupPartition(_message.Message):
    __slots__ = ("partition", "floor", "end", "drained_to", "progress", "condition", "reason", "grantable", "failed_probes", "pace", "uncommitted", "mirror_error", "may_pass")
    PARTITION_FIELD_NUMBER: _ClassVar[int]
    FLOOR_FIELD_NUMBER: _ClassVar[int]
    END_FIELD_NUMBER: _ClassVar[int]
    DRAINED_TO_FIELD_NUMBER: _ClassVar[int]
    PROGRESS_FIELD_NUMBER: _ClassVar[int]
    CONDITION_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    GRANTABLE_FIELD_NUMBER: _ClassVar[int]
    FAILED_PROBES_FIELD_NUMBER: _ClassVar[int]
    PACE_FIELD_NUMBER: _ClassVar[int]
    UNCOMMITTED_FIELD_NUMBER: _ClassVar[int]
    MIRROR_ERROR_FIELD_NUMBER: _ClassVar[int]
    MAY_PASS_FIELD_NUMBER: _ClassVar[int]
    partition: int
    floor: int
    end: int
    drained_to: int
    progress: Progress
    condition: Condition
    reason: str
    grantable: int
    failed_probes: int
    pace: _streams_pb2.Pace
    uncommitted: int
    mirror_error: str
    may_pass: bool
    def __init__(self, partition: _Optional[int] = ..., floor: _Optional[int] = ..., end: _Optional[int] = ..., drained_to: _Optional[int] = ..., progress: _Optional[_Union[Progress, _Mapping]] = ..., condition: _Optional[_Union[Condition, str]] = ..., reason: _Optional[str] = ..., grantable: _Optional[int] = ..., failed_probes: _Optional[int] = ..., pace: _Optional[_Union[_streams_pb2.Pace, _Mapping]] = ..., uncommitted: _Optional[int] = ..., mirror_error: _Optional[str] = ..., may_pass: bool = ...) -> None: ...

class KeyStatus(_message.Message):
    __slots__ = ("key", "partition", "offset", "state", "waiting", "attempt", "error", "retry_in_ms", "key_text")
    KEY_FIELD_NUMBER: _ClassVar[int]
    PARTITION_FIELD_NUMBER: _ClassVar[int]
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    WAITING_FIELD_NUMBER: _ClassVar[int]
    ATTEMPT_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    RETRY_IN_MS_FIELD_NUMBER: _ClassVar[int]
    KEY_TEXT_FIELD_NUMBER: _ClassVar[int]
    key: bytes
    partition: int
    offset: int
    state: KeyState
    waiting: int
    attempt: int
    error: str
    retry_in_ms: int
    key_text: str
    def __init__(self, key: _Optional[bytes] = ..., partition: _Optional[int] = ..., offset: _Optional[int] = ..., state: _Optional[_Union[KeyState, str]] = ..., waiting: _Optional[int] = ..., attempt: _Optional[int] = ..., error: _Optional[str] = ..., retry_in_ms: _Optional[int] = ..., key_text: _Optional[str] = ...) -> None: ...

class GroupName(_message.Message):
    __slots__ = ("stream", "group")
    STREAM_FIELD_NUMBER: _ClassVar[int]
    GROUP_FIELD_NUMBER: _ClassVar[int]
    stream: str
    group: str
    def __init__(self, stream: _Optional[str] = ..., group: _Optional[str] = ...) -> None: ...

class CreateGroupRequest(_message.Message):
    __slots__ = ("stream", "group", "settings", "or_update")
    STREAM_FIELD_NUMBER: _ClassVar[int]
    GROUP_FIELD_NUMBER: _ClassVar[int]
    SETTINGS_FIELD_NUMBER: _ClassVar[int]
    FROM_FIELD_NUMBER: _ClassVar[int]
    OR_UPDATE_FIELD_NUMBER: _ClassVar[int]
    stream: str
    group: str
    settings: GroupSettings
    or_update: bool
    def __init__(self, stream: _Optional[str] = ..., group: _Optional[str] = ..., settings: _Optional[_Union[GroupSettings, _Mapping]] = ..., or_update: bool = ..., **kwargs) -> None: ...

class UpdateGroupRequest(_message.Message):
    __slots__ = ("stream", "group", "settings")
    STREAM_FIELD_NUMBER: _ClassVar[int]
    GROUP_FIELD_NUMBER: _ClassVar[int]
    SETTINGS_FIELD_NUMBER: _ClassVar[int]
    stream: str
    group: str
    settings: GroupSettings
    def __init__(self, stream: _Optional[str] = ..., group: _Optional[str] = ..., settings: _Optional[_Union[GroupSettings, _Mapping]] = ...) -> None: ...

class ListGroupsRequest(_message.Message):
    __slots__ = ("stream",)
    STREAM_FIELD_NUMBER: _ClassVar[int]
    stream: str
    def __init__(self, stream: _Optional[str] = ...) -> None: ...

class ListGroupsResponse(_message.Message):
    __slots__ = ("groups",)
    GROUPS_FIELD_NUMBER: _ClassVar[int]
    groups: _containers.RepeatedCompositeFieldContainer[Group]
    def __init__(self, groups: _Optional[_Iterable[_Union[Group, _Mapping]]] = ...) -> None: ...

class GetGroupRequest(_message.Message):
    __slots__ = ("stream", "group", "top_keys", "for_drain")
    STREAM_FIELD_NUMBER: _ClassVar[int]
    GROUP_FIELD_NUMBER: _ClassVar[int]
    TOP_KEYS_FIELD_NUMBER: _ClassVar[int]
    FOR_DRAIN_FIELD_NUMBER: _ClassVar[int]
    stream: str
    group: str
    top_keys: int
    for_drain: bool
    def __init__(self, stream: _Optional[str] = ..., group: _Optional[str] = ..., top_keys: _Optional[int] = ..., for_drain: bool = ...) -> None: ...

class DeleteGroupResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class SelectRecords(_message.Message):
    __slots__ = ("stream", "group", "partition", "key", "offset", "all", "drop")
    STREAM_FIELD_NUMBER: _ClassVar[int]
    GROUP_FIELD_NUMBER: _ClassVar[int]
    PARTITION_FIELD_NUMBER: _ClassVar[int]
    KEY_FIELD_NUMBER: _ClassVar[int]
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    ALL_FIELD_NUMBER: _ClassVar[int]
    DROP_FIELD_NUMBER: _ClassVar[int]
    stream: str
    group: str
    partition: int
    key: bytes
    offset: int
    all: bool
    drop: bool
    def __init__(self, stream: _Optional[str] = ..., group: _Optional[str] = ..., partition: _Optional[int] = ..., key: _Optional[bytes] = ..., offset: _Optional[int] = ..., all: bool = ..., drop: bool = ...) -> None: ...

class RecordCount(_message.Message):
    __slots__ = ("records",)
    RECORDS_FIELD_NUMBER: _ClassVar[int]
    records: int
    def __init__(self, records: _Optional[int] = ...) -> None: ...

class RedriveRequest(_message.Message):
    __slots__ = ("stream", "group", "key", "count", "dry_run")
    STREAM_FIELD_NUMBER: _ClassVar[int]
    GROUP_FIELD_NUMBER: _ClassVar[int]
    KEY_FIELD_NUMBER: _ClassVar[int]
    COUNT_FIELD_NUMBER: _ClassVar[int]
    DRY_RUN_FIELD_NUMBER: _ClassVar[int]
    stream: str
    group: str
    key: bytes
    count: int
    dry_run: bool
    def __init__(self, stream: _Optional[str] = ..., group: _Optional[str] = ..., key: _Optional[bytes] = ..., count: _Optional[int] = ..., dry_run: bool = ...) -> None: ...

class SeekGroupRequest(_message.Message):
    __slots__ = ("stream", "group", "to", "partition", "dry_run")
    STREAM_FIELD_NUMBER: _ClassVar[int]
    GROUP_FIELD_NUMBER: _ClassVar[int]
    TO_FIELD_NUMBER: _ClassVar[int]
    PARTITION_FIELD_NUMBER: _ClassVar[int]
    DRY_RUN_FIELD_NUMBER: _ClassVar[int]
    stream: str
    group: str
    to: str
    partition: int
    dry_run: bool
    def __init__(self, stream: _Optional[str] = ..., group: _Optional[str] = ..., to: _Optional[str] = ..., partition: _Optional[int] = ..., dry_run: bool = ...) -> None: ...

class SeekGroupResponse(_message.Message):
    __slots__ = ("partitions",)
    PARTITIONS_FIELD_NUMBER: _ClassVar[int]
    partitions: _containers.RepeatedCompositeFieldContainer[Seek]
    def __init__(self, partitions: _Optional[_Iterable[_Union[Seek, _Mapping]]] = ...) -> None: ...

class Seek(_message.Message):
    __slots__ = ("partition", "to", "skipped", "repeated")
    PARTITION_FIELD_NUMBER: _ClassVar[int]
    FROM_FIELD_NUMBER: _ClassVar[int]
    TO_FIELD_NUMBER: _ClassVar[int]
    SKIPPED_FIELD_NUMBER: _ClassVar[int]
    REPEATED_FIELD_NUMBER: _ClassVar[int]
    partition: int
    to: int
    skipped: int
    repeated: int
    def __init__(self, partition: _Optional[int] = ..., to: _Optional[int] = ..., skipped: _Optional[int] = ..., repeated: _Optional[int] = ..., **kwargs) -> None: ...
