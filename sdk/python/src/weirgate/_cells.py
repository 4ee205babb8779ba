"""Turns the JSON of an answer's cells into Python values, with no digit lost."""

import json
import re
from collections.abc import Callable, Mapping
from datetime import date, datetime, time, timedelta, timezone
from decimal import Decimal
from typing import Any
from uuid import UUID

from ._column_types import ColumnType
from ._errors import invalid

Convert = Callable[[Any], Any]

_EPOCH = datetime(1970, 1, 1, tzinfo=timezone.utc)
_CLOCK = re.compile(r"(\d\d):(\d\d):(\d\d)(?:\.(\d{1,9}))?")
_MOMENT = re.compile(r"([+-]?\d+)-(\d\d)-(\d\d)(?:T([\d:.]+))?(?:Z|([+-])(\d\d):(\d\d))?")
_UUID = re.compile(r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}")
NANOS_IN_A_DAY = 86_400 * 10**9


class _Fraction(str):
    """A JSON number that is not an integer, as it was written. Its column's type says what it becomes."""

    __slots__ = ()


def parse_lines(lines: str) -> list[Any]:
    """Takes a JSON value on each line."""
    rows: list[Any] = json.loads("[" + lines.rstrip("\n").replace("\n", ",") + "]", parse_float=_Fraction)
    return rows


def converter(kind: ColumnType, scalar: Callable[[ColumnType], Convert | None]) -> Convert | None:
    """Applies what `scalar` gives for each type within `kind`. None if that changes nothing."""
    convert: Convert | None
    if kind.item:
        item = converter(kind.item, scalar)
        convert = (lambda cells: [item(cell) for cell in cells]) if item else None
    elif kind.value:
        value = converter(kind.value, scalar)
        convert = (lambda cells: {key: value(cell) for key, cell in cells.items()}) if value else None
    elif kind.name == "STRUCT":
        changes = {name: change for name, part in kind.fields.items() if (change := converter(part, scalar))}
        convert = (lambda cells: _changed(cells, changes)) if changes else None
    else:
        convert = scalar(kind)
    return (lambda cell: None if cell is None else convert(cell)) if convert else None


def _changed(cells: dict[str, Any], changes: Mapping[str, Convert]) -> dict[str, Any]:
    return cells | {name: change(cells.get(name)) for name, change in changes.items()}


def as_python(kind: ColumnType) -> Convert | None:
    return (
        None if kind.name in ("NULL", "BOOLEAN", "INTEGER", "BIGINT", "TEXT") else _PYTHON.get(kind.name, _json_value)
    )


def nanos_of_day(text: str) -> int:
    if not (match := _CLOCK.fullmatch(text)):
        raise invalid(f"{text!r} cannot be read as a time; cast its column to TEXT")
    hours, minutes, seconds, fraction = match.groups("")
    return ((int(hours) * 60 + int(minutes)) * 60 + int(seconds)) * 10**9 + int(fraction.ljust(9, "0"))


def nanos_since_1970(text: str) -> int:
    if not (match := _MOMENT.fullmatch(text)):
        raise invalid(f"{text!r} cannot be read as a date; cast its column to BIGINT")
    year, month, day, clock, sign, hours, minutes = match.groups()
    # The calendar repeats every 400 years, which reaches the years that `date` cannot hold.
    cycles, year_in_cycle = divmod(int(year) - 2000, 400)
    days = date(2000 + year_in_cycle, int(month), int(day)).toordinal() - _EPOCH.toordinal() + cycles * 146_097
    ahead = int(f"{sign}1") * (int(hours) * 60 + int(minutes)) * 60 * 10**9 if sign else 0
    return days * NANOS_IN_A_DAY + (nanos_of_day(clock) if clock else 0) - ahead


def _datetime(text: str) -> datetime | str:
    try:
        return _EPOCH + timedelta(microseconds=nanos_since_1970(text) // 1000)
    except OverflowError:
        return text


def _date(text: str) -> date | str:
    moment = _datetime(text)
    return moment.date() if isinstance(moment, datetime) else text


def _time(text: str) -> time | str:
    """Returns the time of day, or the text if it is 24:00:00, which `time` cannot hold."""
    nanos = nanos_of_day(text)
    return (_EPOCH + timedelta(microseconds=nanos // 1000)).time() if nanos < NANOS_IN_A_DAY else text


def _uuid(text: str) -> UUID | str:
    """Returns the UUID, or the text if it is none. A `UNION` with a text column can put any text in a UUID column."""
    return UUID(text) if _UUID.fullmatch(text) else text


def _json_value(cell: Any) -> Any:
    if isinstance(cell, dict):
        return {name: _json_value(part) for name, part in cell.items()}
    if isinstance(cell, list):
        return [_json_value(part) for part in cell]
    return float(cell) if isinstance(cell, _Fraction) else cell


def json_text(cell: Any) -> str:
    if isinstance(cell, dict):
        return "{" + ",".join(f"{json_text(name)}:{json_text(part)}" for name, part in cell.items()) + "}"
    if isinstance(cell, list):
        return "[" + ",".join(map(json_text, cell)) + "]"
    return str(cell) if isinstance(cell, _Fraction) else json.dumps(cell, ensure_ascii=False)


_PYTHON: dict[str, Convert] = {
    # This also reads "Infinity", "-Infinity" and "NaN", which the server writes as strings.
    "DOUBLE": float,
    "DECIMAL": Decimal,
    "DATE": _date,
    "TIME": _time,
    "TIMESTAMP": _datetime,
    "BYTES": bytes.fromhex,
    "UUID": _uuid,
}
