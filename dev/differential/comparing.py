"""Judges whether weirgate's answer is DuckDB's."""

import math
import re
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from datetime import date
from decimal import Decimal

from .expressions import Expr
from .queries import Query
from .values import TIMES, Kind

Row = Sequence[object]

RELATIVE_TOLERANCE = 1e-9
SPREAD_TOLERANCE = 1e-5
"""A deviation that should be zero is the square root of a rounding error, and so is far larger than one."""

_INEXACT = (Kind.DOUBLE, Kind.APPROXIMATE, Kind.SPREAD)
_TIME = re.compile(r"([+-]?\d+)-(\d\d)-(\d\d)( \(BC\))?(?:[T ](\d\d):(\d\d):(\d\d)(?:\.(\d+))?)?(?:Z|\+00:00)?")


@dataclass(frozen=True)
class Answer:
    """The rows that an engine gave. `decimals` has the positions of the columns that weirgate calls DECIMAL."""

    rows: Sequence[Row]
    decimals: frozenset[int] = frozenset()


@dataclass(frozen=True)
class Refusal:
    """An engine's error. It is `broken` if it shows a crash or a bug, and not a limit."""

    message: str
    broken: bool = False


@dataclass(frozen=True)
class Difference:
    """The rows that each answer has and the other lacks, or has in another place."""

    weirgate: Sequence[Row]
    duckdb: Sequence[Row]
    only_in_order: bool = False


def difference(query: Query, weirgate: Answer, duckdb: Answer) -> Difference | None:
    """Compares two answers, as multisets unless the query is ordered."""
    if any(len(row) != len(query.outputs) for row in weirgate.rows):
        return Difference(weirgate.rows, duckdb.rows)
    judge = _Judge(query.outputs, weirgate.decimals)
    if not query.ordered or len(weirgate.rows) != len(duckdb.rows):
        return judge.unmatched(weirgate.rows, duckdb.rows)
    for at, (ours, theirs) in enumerate(zip(weirgate.rows, duckdb.rows, strict=True)):
        if judge.exact(ours) != judge.exact(theirs) or not judge.close(ours, theirs):
            out_of_order = Difference(weirgate.rows[at:], duckdb.rows[at:], only_in_order=True)
            return judge.unmatched(weirgate.rows, duckdb.rows) or out_of_order
    return None


class _Judge:
    """Compares rows by the kinds that the generator gave their columns, whatever types the engines chose."""

    def __init__(self, outputs: Sequence[Expr], decimals: frozenset[int]) -> None:
        self._outputs = outputs
        self._decimals = decimals
        self._inexact = [at for at, output in enumerate(outputs) if output.kind in _INEXACT]

    def exact(self, row: Row) -> Hashable:
        """Gives what must be equal in two rows."""
        cells = zip(row, self._outputs, strict=True)
        return tuple(_canonical(cell, of.element or of.kind) for cell, of in cells if of.kind not in _INEXACT)

    def close(self, ours: Row, theirs: Row) -> bool:
        """Tells whether the inexact cells of two rows are near enough."""
        return all(self._close(at, ours[at], theirs[at]) for at in self._inexact)

    def unmatched(self, ours: Sequence[Row], theirs: Sequence[Row]) -> Difference | None:
        """Pairs off the rows of two answers, and gives those that are left."""
        waiting: defaultdict[Hashable, list[Row]] = defaultdict(list)
        for row in sorted(theirs, key=self._magnitudes):
            waiting[self.exact(row)].append(row)
        extra = []
        for row in sorted(ours, key=self._magnitudes):
            candidates = waiting[self.exact(row)]
            partner = next((at for at, other in enumerate(candidates) if self.close(row, other)), None)
            if partner is None:
                extra.append(row)
            else:
                del candidates[partner]
        missing = [row for rows in waiting.values() for row in rows]
        return Difference(extra, missing) if extra or missing else None

    def _magnitudes(self, row: Row) -> list[float]:
        numbers = (_as_float(row[at]) for at in self._inexact)
        return [math.inf if number is None or math.isnan(number) else number for number in numbers]

    def _close(self, at: int, ours: object, theirs: object) -> bool:
        a, b = _as_float(ours), _as_float(theirs)
        if a is None or b is None:
            return ours is None and theirs is None
        if not (math.isfinite(a) and math.isfinite(b)):
            return str(a) == str(b)
        kind = self._outputs[at].kind
        slack = SPREAD_TOLERANCE if kind is Kind.SPREAD else 0.0
        if kind is Kind.APPROXIMATE and at in self._decimals:
            slack = 10.0 ** int(Decimal(str(ours)).as_tuple().exponent)
        return abs(a - b) <= slack + RELATIVE_TOLERANCE * max(abs(a), abs(b))


def _as_float(cell: object) -> float | None:
    if cell in ("Infinity", "-Infinity", "NaN") or isinstance(cell, int | float | Decimal):
        return float(str(cell)) if not isinstance(cell, bool) else None
    return None


def _canonical(cell: object, kind: Kind) -> Hashable:
    """Gives a value that is equal for equal cells of both engines. A date is equal to its midnight."""
    if cell is None:
        return None
    if isinstance(cell, list):
        return tuple(_canonical(element, kind) for element in cell)
    if kind in TIMES and (match := _TIME.fullmatch(cell.isoformat() if isinstance(cell, date) else str(cell))):
        year, month, day, before_christ, *clock, fraction = match.groups("")
        numbers = (int(part or 0) for part in (month, day, *clock))
        return (1 - int(year) if before_christ else int(year), *numbers, fraction.rstrip("0"))
    if kind is Kind.DOUBLE and (number := _as_float(cell)) is not None:
        return "NaN" if math.isnan(number) else number
    if isinstance(cell, int | Decimal) and not isinstance(cell, bool):
        return cell
    # Python takes True for 1, which the answers must not.
    return (type(cell).__name__, str(cell))
