# Written by generate.py. Do not edit.
# mypy: ignore-errors
from . import streams_pb2 as _streams_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class FailureKind(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    FAILURE_KIND_RETRY: _ClassVar[FailureKind]
    FAILURE_KIND_REJECT: _ClassVar[FailureKind]
    FAILURE_KIND_HOLD: _ClassVar[FailureKind]
    FAILURE_KIND_CRASH: _ClassVar[FailureKind]
FAILURE_KIND_RETRY: FailureKind
FAILURE_KIND_REJECT: FailureKind
FAILURE_KIND_HOLD: FailureKind
FAILURE_KIND_CRASH: FailureKind

class ReadRequest(_message.Message):
    __slots__ = ("join", "credit", "seats")
    JOIN_FIELD_NUMBER: _ClassVar[int]
    CREDIT_FIELD_NUMBER: _ClassVar[int]
    SEATS_FIELD_NUMBER: _ClassVar[int]
    join: Join
    credit: Credit
    seats: _containers.RepeatedCompositeFieldContainer[SeatRequest]
    def __init__(self, join: _Optional[_Union[Join, _Mapping]] = ..., credit: _Optional[_Union[Credit, _Mapping]] = ..., seats: _Optional[_Iterable[_Union[SeatRequest, _Mapping]]] = ...) -> None: ...

class Join(_message.Message):
    __slots__ = ("stream", "group", "reader", "decoding", "wants_key_texts")
    STREAM_FIELD_NUMBER: _ClassVar[int]
    GROUP_FIELD_NUMBER: _ClassVar[int]
    READER_FIELD_NUMBER: _ClassVar[int]
    DECODING_FIELD_NUMBER: _ClassVar[int]
    WANTS_KEY_TEXTS_FIELD_NUMBER: _ClassVar[int]
    stream: str
    group: str
    reader: int
    decoding: _streams_pb2.Decoding
    wants_key_texts: bool
    def __init__(self, stream: _Optional[str] = ..., group: _Optional[str] = ..., reader: _Optional[int] = ..., decoding: _Optional[_Union[_streams_pb2.Decoding, _Mapping]] = ..., wants_key_texts: bool = ...) -> None: ...

class Credit(_message.Message):
    __slots__ = ("runs", "bytes", "run_length")
    RUNS_FIELD_NUMBER: _ClassVar[int]
    BYTES_FIELD_NUMBER: _ClassVar[int]
    RUN_LENGTH_FIELD_NUMBER: _ClassVar[int]
    runs: int
    bytes: int
    run_length: int
    def __init__(self, runs: _Optional[int] = ..., bytes: _Optional[int] = ..., run_length: _Optional[int] = ...) -> None: ...

class SeatRequest(_message.Message):
    __slots__ = ("partition", "seat", "verdicts", "report", "leave")
    PARTITION_FIELD_NUMBER: _ClassVar[int]
    SEAT_FIELD_NUMBER: _ClassVar[int]
    VERDICTS_FIELD_NUMBER: _ClassVar[int]
    REPORT_FIELD_NUMBER: _ClassVar[int]
    LEAVE_FIELD_NUMBER: _ClassVar[int]
    partition: int
    seat: int
    verdicts: Verdicts
    report: Report
    leave: Leave
    def __init__(self, partition: _Optional[int] = ..., seat: _Optional[int] = ..., verdicts: _Optional[_Union[Verdicts, _Mapping]] = ..., report: _Optional[_Union[Report, _Mapping]] = ..., leave: _Optional[_Union[Leave, _Mapping]] = ...) -> None: ...

class Verdicts(_message.Message):
    __slots__ = ("sequence", "acks", "failures", "untried", "lost", "starting")
    SEQUENCE_FIELD_NUMBER: _ClassVar[int]
    ACKS_FIELD_NUMBER: _ClassVar[int]
    FAILURES_FIELD_NUMBER: _ClassVar[int]
    UNTRIED_FIELD_NUMBER: _ClassVar[int]
    LOST_FIELD_NUMBER: _ClassVar[int]
    STARTING_FIELD_NUMBER: _ClassVar[int]
    sequence: int
    acks: _containers.RepeatedScalarFieldContainer[int]
    failures: _containers.RepeatedCompositeFieldContainer[Failure]
    untried: _containers.RepeatedScalarFieldContainer[int]
    lost: _containers.RepeatedScalarFieldContainer[int]
    starting: int
    def __init__(self, sequence: _Optional[int] = ..., acks: _Optional[_Iterable[int]] = ..., failures: _Optional[_Iterable[_Union[Failure, _Mapping]]] = ..., untried: _Optional[_Iterable[int]] = ..., lost: _Optional[_Iterable[int]] = ..., starting: _Optional[int] = ...) -> None: ...

class Failure(_message.Message):
    __slots__ = ("offset", "kind", "error", "delay_ms", "at_least")
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    KIND_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    DELAY_MS_FIELD_NUMBER: _ClassVar[int]
    AT_LEAST_FIELD_NUMBER: _ClassVar[int]
    offset: int
    kind: FailureKind
    error: str
    delay_ms: int
    at_least: bool
    def __init__(self, offset: _Optional[int] = ..., kind: _Optional[_Union[FailureKind, str]] = ..., error: _Optional[str] = ..., delay_ms: _Optional[int] = ..., at_least: bool = ...) -> None: ...

class Report(_message.Message):
    __slots__ = ("epoch", "batches", "claims")
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    BATCHES_FIELD_NUMBER: _ClassVar[int]
    CLAIMS_FIELD_NUMBER: _ClassVar[int]
    epoch: int
    batches: _containers.RepeatedCompositeFieldContainer[Verdicts]
    claims: _containers.RepeatedCompositeFieldContainer[Claim]
    def __init__(self, epoch: _Optional[int] = ..., batches: _Optional[_Iterable[_Union[Verdicts, _Mapping]]] = ..., claims: _Optional[_Iterable[_Union[Claim, _Mapping]]] = ...) -> None: ...

class Claim(_message.Message):
    __slots__ = ("offset", "key_id", "settled_in")
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    KEY_ID_FIELD_NUMBER: _ClassVar[int]
    SETTLED_IN_FIELD_NUMBER: _ClassVar[int]
    offset: int
    key_id: int
    settled_in: int
    def __init__(self, offset: _Optional[int] = ..., key_id: _Optional[int] = ..., settled_in: _Optional[int] = ...) -> None: ...

class Leave(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ReadResponse(_message.Message):
    __slots__ = ("seats", "decodes", "waits_because")
    SEATS_FIELD_NUMBER: _ClassVar[int]
    DECODES_FIELD_NUMBER: _ClassVar[int]
    WAITS_BECAUSE_FIELD_NUMBER: _ClassVar[int]
    seats: _containers.RepeatedCompositeFieldContainer[SeatResponse]
    decodes: bool
    waits_because: str
    def __init__(self, seats: _Optional[_Iterable[_Union[SeatResponse, _Mapping]]] = ..., decodes: bool = ..., waits_because: _Optional[str] = ...) -> None: ...

class SeatResponse(_message.Message):
    __slots__ = ("partition", "seat", "epoch", "recall", "confirm", "grant", "ended", "give_back")
    PARTITION_FIELD_NUMBER: _ClassVar[int]
    SEAT_FIELD_NUMBER: _ClassVar[int]
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    RECALL_FIELD_NUMBER: _ClassVar[int]
    CONFIRM_FIELD_NUMBER: _ClassVar[int]
    GRANT_FIELD_NUMBER: _ClassVar[int]
    ENDED_FIELD_NUMBER: _ClassVar[int]
    GIVE_BACK_FIELD_NUMBER: _ClassVar[int]
    partition: int
    seat: int
    epoch: int
    recall: Recall
    confirm: Confirm
    grant: Grant
    ended: Ended
    give_back: GiveBack
    def __init__(self, partition: _Optional[int] = ..., seat: _Optional[int] = ..., epoch: _Optional[int] = ..., recall: _Optional[_Union[Recall, _Mapping]] = ..., confirm: _Optional[_Union[Confirm, _Mapping]] = ..., grant: _Optional[_Union[Grant, _Mapping]] = ..., ended: _Optional[_Union[Ended, _Mapping]] = ..., give_back: _Optional[_Union[GiveBack, _Mapping]] = ...) -> None: ...

class Recall(_message.Message):
    __slots__ = ("applied",)
    APPLIED_FIELD_NUMBER: _ClassVar[int]
    applied: int
    def __init__(self, applied: _Optional[int] = ...) -> None: ...

class Confirm(_message.Message):
    __slots__ = ("sequence", "lease_ms", "refused")
    SEQUENCE_FIELD_NUMBER: _ClassVar[int]
    LEASE_MS_FIELD_NUMBER: _ClassVar[int]
    REFUSED_FIELD_NUMBER: _ClassVar[int]
    sequence: int
    lease_ms: int
    refused: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, sequence: _Optional[int] = ..., lease_ms: _Optional[int] = ..., refused: _Optional[_Iterable[int]] = ...) -> None: ...

class Grant(_message.Message):
    __slots__ = ("records", "key_ids", "notes", "bytes", "more", "decode_errors", "key_texts")
    RECORDS_FIELD_NUMBER: _ClassVar[int]
    KEY_IDS_FIELD_NUMBER: _ClassVar[int]
    NOTES_FIELD_NUMBER: _ClassVar[int]
    BYTES_FIELD_NUMBER: _ClassVar[int]
    MORE_FIELD_NUMBER: _ClassVar[int]
    DECODE_ERRORS_FIELD_NUMBER: _ClassVar[int]
    KEY_TEXTS_FIELD_NUMBER: _ClassVar[int]
    records: _containers.RepeatedCompositeFieldContainer[_streams_pb2.Record]
    key_ids: _containers.RepeatedScalarFieldContainer[int]
    notes: _containers.RepeatedCompositeFieldContainer[Note]
    bytes: int
    more: bool
    decode_errors: _containers.RepeatedCompositeFieldContainer[_streams_pb2.DecodeError]
    key_texts: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, records: _Optional[_Iterable[_Union[_streams_pb2.Record, _Mapping]]] = ..., key_ids: _Optional[_Iterable[int]] = ..., notes: _Optional[_Iterable[_Union[Note, _Mapping]]] = ..., bytes: _Optional[int] = ..., more: bool = ..., decode_errors: _Optional[_Iterable[_Union[_streams_pb2.DecodeError, _Mapping]]] = ..., key_texts: _Optional[_Iterable[str]] = ...) -> None: ...

class Note(_message.Message):
    __slots__ = ("index", "attempt", "alone", "redriven", "redrive_id")
    INDEX_FIELD_NUMBER: _ClassVar[int]
    ATTEMPT_FIELD_NUMBER: _ClassVar[int]
    ALONE_FIELD_NUMBER: _ClassVar[int]
    REDRIVEN_FIELD_NUMBER: _ClassVar[int]
    REDRIVE_ID_FIELD_NUMBER: _ClassVar[int]
    index: int
    attempt: int
    alone: bool
    redriven: bool
    redrive_id: int
    def __init__(self, index: _Optional[int] = ..., attempt: _Optional[int] = ..., alone: bool = ..., redriven: bool = ..., redrive_id: _Optional[int] = ...) -> None: ...

class Ended(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class GiveBack(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...
