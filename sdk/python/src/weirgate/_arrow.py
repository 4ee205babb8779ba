"""Turns an answer into an Arrow table. It is imported only when that is asked for."""

from collections.abc import Mapping
from typing import Any

import pyarrow

from ._cells import NANOS_IN_A_DAY, Convert, as_python, converter, json_text, nanos_of_day, nanos_since_1970
from ._column_types import ColumnType

_PLAIN_TYPES = {
    "NULL": pyarrow.null(),
    "BOOLEAN": pyarrow.bool_(),
    "INTEGER": pyarrow.int32(),
    "DOUBLE": pyarrow.float64(),
    "TEXT": pyarrow.string(),
    "UUID": pyarrow.string(),
    "INTERVAL": pyarrow.string(),
    "BYTES": pyarrow.binary(),
    "DATE": pyarrow.date32(),
    "TIME": pyarrow.time64("ns"),
}


def table(columns: Mapping[str, ColumnType], rows: list[dict[str, Any] | None]) -> pyarrow.Table:
    return pyarrow.table({name: _array(kind, [row and row[name] for row in rows]) for name, kind in columns.items()})


def _array(kind: ColumnType, cells: list[Any]) -> Any:
    if convert := converter(kind, _as_arrow):
        cells = list(map(convert, cells))
    try:
        return pyarrow.array(cells, _arrow_type(kind, pyarrow.int64()))
    except OverflowError:
        # The server calls an unsigned column BIGINT too.
        return pyarrow.array(cells, _arrow_type(kind, pyarrow.uint64()))


def _second_digits(kind: ColumnType) -> int:
    return kind.numbers[0] if kind.numbers else 3


def _arrow_type(kind: ColumnType, bigint: Any) -> Any:
    if kind.item:
        return pyarrow.list_(_arrow_type(kind.item, bigint))
    if kind.value:
        return pyarrow.map_(pyarrow.string(), _arrow_type(kind.value, bigint))
    match kind.name:
        case "BIGINT":
            return bigint
        case "STRUCT":
            return pyarrow.struct([(name, _arrow_type(part, bigint)) for name, part in kind.fields.items()])
        case "DECIMAL":
            return (pyarrow.decimal128 if kind.numbers[0] <= 38 else pyarrow.decimal256)(*kind.numbers)
        case "TIMESTAMP":
            return pyarrow.timestamp(["s", "ms", "us", "ns"][_second_digits(kind) // 3], "UTC")
    return _PLAIN_TYPES.get(kind.name, pyarrow.string())


def _as_arrow(kind: ColumnType) -> Convert | None:
    """Times go as integers, since Python's own hold neither nanoseconds nor far years."""
    match kind.name:
        case "TIMESTAMP":
            nanos_in_a_unit = 10 ** (9 - _second_digits(kind))
            return lambda text: nanos_since_1970(text) // nanos_in_a_unit
        case "DATE":
            return lambda text: nanos_since_1970(text) // NANOS_IN_A_DAY
        case "TIME":
            return nanos_of_day
        case "UUID":
            return None
    return as_python(kind) if kind.name in ("BIGINT", "DECIMAL", *_PLAIN_TYPES) else json_text
