"""The types of columns and expressions, and random values of them."""

import math
from dataclasses import dataclass
from decimal import Decimal
from enum import Enum
from random import Random

Value = bool | int | float | Decimal | str | None
"""A date or a timestamp is held as its text in ISO 8601."""


class Kind(Enum):
    """A family of types, whose value is the name of its widest member."""

    BOOLEAN = "BOOLEAN"
    INTEGER = "BIGINT"
    DECIMAL = "DECIMAL"
    DOUBLE = "DOUBLE"
    TEXT = "TEXT"
    DATE = "DATE"
    TIMESTAMP = "TIMESTAMP"

    # Nothing is computed from the kinds below, and nothing is sorted or grouped by them. They are only shown.
    APPROXIMATE = "a number whose last digits depend on how it was computed"
    SPREAD = "a deviation or variance, whose error does not shrink with it"
    LIST = "a list"


SCALARS = (Kind.BOOLEAN, Kind.INTEGER, Kind.DECIMAL, Kind.DOUBLE, Kind.TEXT, Kind.DATE, Kind.TIMESTAMP)
NUMBERS = (Kind.INTEGER, Kind.DECIMAL, Kind.DOUBLE)
TIMES = (Kind.DATE, Kind.TIMESTAMP)


@dataclass(frozen=True)
class Column:
    """A column as it is declared. `digits` counts all that a decimal has, and `scale` those after the point."""

    name: str
    declared: str
    kind: Kind
    digits: int = 0
    scale: int = 0


def _decimal(name: str, digits: int, scale: int) -> Column:
    return Column(name, f"DECIMAL({digits},{scale})", Kind.DECIMAL, digits, scale)


DATA_COLUMNS = (
    Column("b", "BOOLEAN", Kind.BOOLEAN),
    Column("i", "INTEGER", Kind.INTEGER),
    Column("j", "INTEGER", Kind.INTEGER),
    Column("n", "BIGINT", Kind.INTEGER),
    Column("f", "DOUBLE", Kind.DOUBLE),
    _decimal("d5", 5, 2),
    _decimal("d18", 18, 4),
    _decimal("d38", 38, 10),
    _decimal("w38", 38, 0),
    Column("s", "TEXT", Kind.TEXT),
    Column("u", "TEXT", Kind.TEXT),
    Column("dt", "DATE", Kind.DATE),
    Column("ts", "TIMESTAMP", Kind.TIMESTAMP, scale=3),
    Column("us", "TIMESTAMP(6)", Kind.TIMESTAMP, scale=6),
)

# By design, weirgate changes letter case by Unicode's full rules and DuckDB a letter at a time, and DuckDB reverses
# text by graphemes. So no text has a sharp s, a dotted I, a sigma or a combining mark.
_TEXTS = (
    *("", "", " ", "a", "a", "A", "b", "ab", "abc", "a b", " a ", "ba", "a%", "a_b", "a\\b", "it's", "12", "-7"),
    *("é", "École", "жук", "日本語", "a😀", "more than twelve bytes", "more than twelve bytes, too"),
)
_FRACTIONS = ("0", "1", "2", "3", "-1", "0.5", "1.5", "2.5", "-2.5", "0.1", "0.2", "0.3", "8.03", "-0.25", "99.99")
_DAYS = (
    *("1969-12-31", "1970-01-01", "2019-12-30", "2019-12-31", "2020-01-01", "2020-01-31", "2020-02-29"),
    *("2020-03-01", "2020-03-31", "2021-01-03"),
)
_CLOCKS = ("00:00:00.000000", "00:00:00.000000", "00:00:00.000001", "12:30:45.500000", "23:59:59.999999")


def ordinary(rng: Random, column: Column) -> Value:
    """Draws from so few values that duplicates, and matches between columns of different types, are common."""
    match column.kind:
        case Kind.BOOLEAN:
            return rng.random() < 0.5
        case Kind.INTEGER:
            return rng.randint(-2, 5) if rng.random() < 0.85 else rng.randint(-120, 120)
        case Kind.DECIMAL if column.scale == 0:
            return Decimal(rng.randint(-3, 12))
        case Kind.DECIMAL if rng.random() < 0.2:
            limit = 20 * 10**column.scale
            return Decimal(rng.randint(-limit, limit)).scaleb(-column.scale)
        case Kind.DECIMAL:
            return Decimal(rng.choice(_FRACTIONS))
        case Kind.DOUBLE:
            return float(rng.choice((*_FRACTIONS, "-0.0")))
        case Kind.TEXT:
            return rng.choice(_TEXTS)
        case Kind.DATE:
            return rng.choice(_DAYS)
        case _:
            return _timestamp(rng.choice(_DAYS), rng.choice(_CLOCKS), column)


def extreme(rng: Random, column: Column) -> Value:
    """Draws a value at a limit of the column's type, or of a type that an engine might convert it to."""
    far_days = ("0001-01-01", "9999-12-31", "1677-09-20", "2262-04-12")
    match column.kind:
        case Kind.INTEGER if column.declared == "INTEGER":
            return rng.choice((2**31 - 1, -(2**31), 2**24 + 1, 46341))
        case Kind.INTEGER:
            return rng.choice((2**63 - 1, -(2**63), 2**53 + 1, 2**31, 2**62))
        case Kind.DECIMAL:
            unscaled = rng.choice((10**column.digits - 1, 1 - 10**column.digits, 10 ** (column.digits - 1) + 1, 1))
            return Decimal(f"{unscaled}E-{column.scale}")
        case Kind.DOUBLE:
            return rng.choice((1e300, -1e300, 1e-300, -0.0, 2.0**53, 2.0**63, math.nan, math.inf))
        case Kind.DATE:
            return rng.choice(far_days)
        case Kind.TIMESTAMP:
            return _timestamp(rng.choice(far_days), rng.choice(_CLOCKS), column)
        case _:
            return ordinary(rng, column)


def _timestamp(day: str, clock: str, column: Column) -> str:
    return f"{day}T{clock[: len('00:00:00.') + column.scale]}"


def spell(value: Value, kind: Kind) -> str:
    """Gives a value as a literal that has its kind in both dialects."""
    if value is None:
        return "NULL"
    match kind:
        case Kind.BOOLEAN:
            return str(value).upper()
        case Kind.TEXT:
            return "'" + str(value).replace("'", "''") + "'"
        case Kind.DATE | Kind.TIMESTAMP:
            return f"{kind.value} '{str(value).replace('T', ' ')}'"
        case Kind.DOUBLE if isinstance(value, float) and not math.isfinite(value):
            number = f"CAST('{value}' AS DOUBLE)"
        case Kind.DOUBLE:
            number = repr(value) if "e" in repr(value) else f"{value!r}e0"
        case Kind.DECIMAL if "." not in f"{value:f}":
            # A whole number would be an integer, or past 64 bits whatever each engine makes of it.
            number = f"{value:f}.0" if len(f"{value:f}") < 37 else f"CAST('{value:f}' AS DECIMAL(38,0))"
        case Kind.DECIMAL:
            number = f"{value:f}"
        case _:
            number = str(value)
    return f"({number})" if number.startswith("-") else number
