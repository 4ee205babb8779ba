"""Random expressions of a wanted kind, over the columns that are in scope.

DuckDB does all arithmetic on its widest types, HUGEINT and DECIMAL(38). So it gives the true value where 32 or 64 bits
would overflow, and a value that weirgate wraps is caught.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from random import Random
from typing import TypeVar

from .dialects import cast_in_duckdb, either
from .values import DATA_COLUMNS, NUMBERS, SCALARS, TIMES, Kind, extreme, ordinary, spell

T = TypeVar("T")

COMPARISONS = ("=", "=", "<>", "<", "<=", ">", ">=")
_NONZERO_LITERAL = re.compile(r"\(?-?[0.]*[1-9][0-9.]*(e0)?\)?")


@dataclass(frozen=True)
class Expr:
    """SQL that needs no parentheses around it. A decimal has at most `scale` digits after its point."""

    sql: str
    kind: Kind
    scale: int = 0
    element: Kind | None = None

    def wide(self) -> str:
        """Gives the SQL, which DuckDB casts to its widest type of this kind."""
        if self.kind is Kind.INTEGER:
            return cast_in_duckdb(self.sql, "HUGEINT")
        if self.kind is Kind.DECIMAL:
            return cast_in_duckdb(self.sql, f"DECIMAL(38,{self.scale})")
        return self.sql


Subqueries = Callable[["Expressions", Kind], Expr]
"""Makes an expression of a kind from a subquery, which may refer to the columns of the given scope."""


def pick(rng: Random, *choices: tuple[float, Callable[[], T]]) -> T:
    """Calls one of the functions, drawn by their weights."""
    return rng.choices([make for _, make in choices], [weight for weight, _ in choices])[0]()


def listed(expressions: Sequence[Expr]) -> str:
    """Joins expressions with commas."""
    return ", ".join(expression.sql for expression in expressions)


def unify(*expressions: Expr) -> list[Expr]:
    """Gives expressions that are to be compared or merged their common kind.

    DuckDB is told the common type of decimals, since it would drop digits after the point to make room before it.
    It turns a decimal into a double by way of text, which always gives the nearest one.
    """
    kinds = {expression.kind for expression in expressions}
    kind = max(kinds, key=SCALARS.index)
    if kind is not Kind.DECIMAL:
        return [
            Expr(
                cast_in_duckdb(cast_in_duckdb(own.sql, "TEXT"), "DOUBLE") if own.kind is Kind.DECIMAL else own.sql, kind
            )
            for own in expressions
        ]
    scale = max(expression.scale for expression in expressions)
    return [Expr(Expr(expression.sql, kind, scale).wide(), kind, scale) for expression in expressions]


def compare_rows(left: Sequence[Expr], operator: str, right: Sequence[Expr]) -> str:
    """Spells out a comparison of rows as the standard defines it. DuckDB's own takes nulls for ordinary values."""
    a, b = (side.sql for side in unify(left[0], right[0]))
    if len(left) == 1:
        return f"({a} {operator} {b})"
    rest = compare_rows(left[1:], operator, right[1:])
    if operator in ("=", "<>"):
        return f"({a} {operator} {b} {'AND' if operator == '=' else 'OR'} {rest})"
    return f"({a} {operator[0]} {b} OR ({a} = {b} AND {rest}))"


class Expressions:
    """Makes expressions over some columns. `depth` always bounds how many operations lie on top of each other."""

    def __init__(self, rng: Random, columns: Sequence[Expr], subqueries: Subqueries | None = None) -> None:
        self.rng = rng
        self.columns = columns
        self._subqueries = subqueries

    def kind(self) -> Kind:
        """Draws the kind of one of the columns."""
        return self.column().kind

    def column(self, *kinds: Kind) -> Expr:
        """Draws a column of one of these kinds, or of any. If there is none, it gives a literal."""
        fitting = [column for column in self.columns if not kinds or column.kind in kinds]
        return self.rng.choice(fitting) if fitting else self.literal(self.rng.choice(kinds or SCALARS))

    def literal(self, kind: Kind) -> Expr:
        """Draws a literal that is not null."""
        column = self.rng.choice([column for column in DATA_COLUMNS if column.kind is kind])
        sql = spell((extreme if self.rng.random() < 0.02 else ordinary)(self.rng, column), kind)
        return Expr(sql, kind, len(sql.partition(".")[2].rstrip(")")) if kind is Kind.DECIMAL else 0)

    def literal_or_null(self, kind: Kind) -> Expr:
        """Draws a literal or an untyped null, for a place where its neighbours give it a type."""
        return Expr(cast_in_duckdb("NULL", kind.value), kind) if self.rng.random() < 0.2 else self.literal(kind)

    def comparable(self, kind: Kind) -> Kind:
        """Draws a kind that can be compared with this one."""
        family = next((family for family in (NUMBERS, TIMES) if kind in family), (kind,))
        return self.rng.choice(family) if self.rng.random() < 0.3 else kind

    def mergeable(self, kind: Kind) -> Kind:
        """Draws a kind whose values both engines turn into the very same values of this one."""
        narrower = {Kind.DECIMAL: Kind.INTEGER, Kind.DOUBLE: Kind.INTEGER, Kind.TIMESTAMP: Kind.DATE}
        return narrower.get(kind, kind) if self.rng.random() < 0.25 else kind

    def varying(self, depth: int) -> Expr:
        """Makes a key for grouping or sorting, which is never a constant, since that could be read as a position."""
        expression = self.of(self.kind(), depth)
        return expression if any(column.sql in expression.sql for column in self.columns) else self.column()

    def of(self, kind: Kind, depth: int) -> Expr:
        """Makes an expression of a kind, to which both engines must give exactly the same value."""
        if depth <= 0 or self.rng.random() < 0.15:
            return self._leaf(kind)
        if self._subqueries and self.rng.random() < (0.25 if kind is Kind.BOOLEAN else 0.12):
            return self._subqueries(self, kind)
        if self.rng.random() < (0.06 if kind is Kind.BOOLEAN else 0.25):
            return self._conditional(kind, depth - 1)
        makers = {
            Kind.BOOLEAN: self._boolean,
            Kind.INTEGER: self._integer,
            Kind.DECIMAL: self._decimal,
            Kind.DOUBLE: self._double,
            Kind.TEXT: self._text,
            Kind.DATE: self._date,
            Kind.TIMESTAMP: self._timestamp,
        }
        return makers[kind](depth - 1)

    def condition(self, depth: int) -> str:
        """Makes a condition for WHERE, ON or the like."""
        return self.of(Kind.BOOLEAN, depth).sql

    def only_shown(self, depth: int) -> Expr:
        """Makes a number on which nothing more may be built, since its last digits or its type are not prescribed."""
        rng = self.rng
        decimal, double = self.of(Kind.DECIMAL, depth), self.of(Kind.DOUBLE, depth)

        def quotient() -> str:
            kinds = rng.sample((rng.choice((Kind.DECIMAL, Kind.DECIMAL, Kind.DOUBLE)), rng.choice(NUMBERS)), 2)
            return f"({self.of(kinds[0], depth).sql} / {self._divisor(kinds[1], depth).sql})"

        if rng.random() < 0.1:
            # By design, the dialects differ in the type of a rounded integer, and so in what dividing it means.
            integer, places = self.of(Kind.INTEGER, depth), rng.choice(("", ", -1", ", 1"))
            return Expr(f"round({integer.wide()}{places})", Kind.INTEGER)
        sql = pick(
            rng,
            (6, quotient),
            (1, lambda: f"CAST({decimal.sql} AS DOUBLE)"),
            (1, lambda: f"({decimal.sql} * {double.sql})"),
            # DuckDB multiplies these as doubles, so that it has an answer where 38 digits overflow.
            (1, lambda: f"({cast_in_duckdb(decimal.sql, 'DOUBLE')} * {self.column(Kind.DECIMAL).sql})"),
            (1, lambda: f"coalesce({decimal.sql}, {double.sql})"),
            (1, lambda: f"extract(epoch FROM {self.of(rng.choice(TIMES), depth).sql})"),
        )
        return Expr(sql, Kind.APPROXIMATE)

    def _leaf(self, kind: Kind) -> Expr:
        if self.rng.random() < 0.02:
            return Expr(f"CAST(NULL AS {'DECIMAL(9,0)' if kind is Kind.DECIMAL else kind.value})", kind)
        return self.literal(kind) if self.rng.random() < 0.2 else self.column(kind)

    def _stored(self, *names: str) -> Expr:
        """Draws one of these columns of a table, as it is stored. If none is in scope, it gives a literal date."""
        stored = [column for column in self.columns if column.sql.partition(".")[2] in names]
        return self.rng.choice(stored) if stored else self.literal(Kind.DATE)

    def _operand(self, kind: Kind, depth: int) -> Expr:
        """Makes a second operand. It is often a literal, since that is what optimisers rewrite and prune by."""
        return self.literal(kind) if self.rng.random() < 0.45 else self.of(kind, depth)

    def _divisor(self, kind: Kind, depth: int) -> Expr:
        # By design, a double divided by zero is infinite or NaN in weirgate, and an error in DuckDB.
        divisor = self._operand(kind, depth)
        if kind is not Kind.DOUBLE and self.rng.random() < 0.05:
            return divisor
        if _NONZERO_LITERAL.fullmatch(divisor.sql):
            return divisor
        return replace(divisor, sql=f"nullif({divisor.sql}, 0)")

    def _conditional(self, kind: Kind, depth: int) -> Expr:
        rng = self.rng
        parts = [self.of(kind, depth), self._operand(self.mergeable(kind), depth)]
        if rng.random() < 0.25:
            parts.append(self.literal_or_null(kind))
        nullif = f"nullif({listed(unify(*parts[:2]))})"
        rng.shuffle(parts)
        parts = unify(*parts)

        def case(subject: str, test: Callable[[], str]) -> str:
            arms = [f"WHEN {test()} THEN {part.sql}" for part in parts]
            if rng.random() < 0.7:
                arms[-1] = f"ELSE {parts[-1].sql}"
            return f"CASE {subject}{' '.join(arms)} END"

        subject = self.column(Kind.INTEGER, Kind.TEXT, Kind.BOOLEAN, Kind.DOUBLE, Kind.DATE)
        sql = pick(
            rng,
            (3, lambda: case("", lambda: self.condition(max(depth, 1)))),
            (1, lambda: case(f"{subject.sql} ", lambda: self.literal_or_null(subject.kind).sql)),
            (3, lambda: f"coalesce({listed(parts)})"),
            (2, lambda: f"{rng.choice(('greatest', 'least'))}({listed(parts)})"),
            (1, lambda: nullif),
        )
        return replace(parts[0], sql=sql)

    def _boolean(self, depth: int) -> Expr:
        rng = self.rng
        negation = rng.choice(("", "NOT "))

        def operands(count: int) -> list[str]:
            first = self.of(self.kind(), depth)
            others = [self._operand(self.comparable(first.kind), depth) for _ in range(count - 1)]
            return [operand.sql for operand in unify(first, *others)]

        def infix(operator: str) -> str:
            return f" {operator} ".join(rng.sample(operands(2), 2))

        def connective() -> str:
            return f"{self.condition(max(depth, 1))} {rng.choice(('AND', 'OR'))} {self.condition(max(depth, 1))}"

        sql = pick(
            rng,
            (10, lambda: infix(rng.choice(COMPARISONS))),
            (1.5, lambda: infix(f"IS {negation}DISTINCT FROM")),
            (2, lambda: "{1} {0}BETWEEN {2} AND {3}".format(negation, *operands(3))),
            (6 if depth else 1, connective),
            (1.5, lambda: f"NOT {self.condition(max(depth, 1))}"),
            (2, lambda: f"{self.of(self.kind(), depth).sql} IS {negation}NULL"),
            (1, lambda: f"{self.condition(max(depth, 1))} IS {negation}{rng.choice(('TRUE', 'FALSE', 'UNKNOWN'))}"),
            (3, lambda: self._in_list(negation, depth)),
            (0.7, lambda: self._row_comparison(negation)),
            (2, lambda: self._like(negation, depth)),
            (0.5, lambda: f"starts_with({self.of(Kind.TEXT, depth).sql}, {self._operand(Kind.TEXT, depth).sql})"),
            (0.5, self._relative_to_now),
            (0.3, self._span_comparison),
        )
        return Expr(f"({sql})", Kind.BOOLEAN)

    def _in_list(self, negation: str, depth: int) -> str:
        subject = self.of(self.kind(), depth)
        kind = self.comparable(subject.kind)
        items = [self.literal_or_null(kind) for _ in range(self.rng.choice((1, 2, 3, 4, 7)))]
        if self.rng.random() < 0.2:
            items.append(self.column(kind))
        subject, *items = unify(subject, *items)
        return f"{subject.sql} {negation}IN ({listed(items)})"

    def _row_comparison(self, negation: str) -> str:
        row = [self.column() for _ in range(self.rng.choice((2, 2, 3)))]
        if self.rng.random() < 0.5:
            others = [[self.literal_or_null(field.kind) for field in row] for _ in range(self.rng.randint(1, 4))]
            return either(
                f"({listed(row)}) {negation}IN ({', '.join(f'({listed(other)})' for other in others)})",
                f"{negation}({' OR '.join(compare_rows(row, '=', other) for other in others)})",
            )
        other, operator = [self._operand(field.kind, 0) for field in row], self.rng.choice(COMPARISONS)
        return either(f"({listed(row)}) {operator} ({listed(other)})", compare_rows(row, operator, other))

    def _like(self, negation: str, depth: int) -> str:
        pieces = ("%", "%", "%", "_", "a", "a", "b", "A", " ", "é", "本", ".", "\\%", "\\_", "\\\\", "more than")
        pattern = "".join(self.rng.choices(pieces, k=self.rng.randint(0, 3)))
        operator = self.rng.choice(("LIKE", "LIKE", "ILIKE"))
        # By design, a backslash escapes in weirgate's patterns, as in PostgreSQL's. DuckDB must be told so.
        escape = either("", " ESCAPE '\\'") if "\\" in pattern else ""
        return f"{self.of(Kind.TEXT, depth).sql} {negation}{operator} '{pattern}'{escape}"

    def _relative_to_now(self) -> str:
        """Compares a stored time with the present, from which all of them are years away."""
        subject = self._stored("dt", "ts", "us")
        present = self.rng.choice(("now()", "now()", "current_date", "date_trunc('day', now())"))
        return f"{subject.sql} {self.rng.choice('<>')} {present} {self.rng.choice('+-')} {self.interval()}"

    def _span_comparison(self) -> str:
        # By design, the dialects print intervals differently, and give months different lengths in comparisons.
        start, end = self.column(Kind.TIMESTAMP), self.column(Kind.TIMESTAMP)
        span = self.interval(("day", "hour", "second"))
        return f"({end.sql} - {start.sql}) {self.rng.choice(COMPARISONS)} {span}"

    def interval(self, units: Sequence[str] = ("year", "month", "day", "day", "hour", "minute", "second")) -> str:
        """Draws an interval that is positive, and no longer than a year."""
        unit = self.rng.choice(units)
        return f"INTERVAL '{1 if unit == 'year' else self.rng.choice((1, 1, 2, 7, 12))} {unit}'"

    def _arithmetic(self, kind: Kind, operators: str, depth: int) -> Expr:
        operator = self.rng.choice(operators)
        left_kind, right_kind = self.rng.sample((kind, self.mergeable(kind)), 2)
        left = self.of(left_kind, depth)
        right = self._divisor(right_kind, depth) if operator in "/%" else self._operand(right_kind, depth)
        if operator == "*" and left.scale + right.scale > 20:
            operator = "+"
        scale = left.scale + right.scale if operator == "*" else max(left.scale, right.scale)
        if kind is not Kind.DOUBLE:
            # The operands of a product keep their own scales, which add up.
            left, right = (
                Expr(Expr(side.sql, kind, side.scale if operator == "*" else scale).wide(), kind)
                for side in (left, right)
            )
        return Expr(f"({left.sql} {operator} {right.sql})", kind, scale)

    def _signed(self, kind: Kind, depth: int) -> Expr:
        operand = self.of(kind, depth)
        return replace(operand, sql=self.rng.choice(("(- {})", "abs({})")).format(operand.wide()))

    def _integer(self, depth: int) -> Expr:
        rng = self.rng

        def text() -> str:
            return self.of(Kind.TEXT, depth).sql

        def cast() -> str:
            source = self.of(rng.choice((*NUMBERS, Kind.DECIMAL, Kind.BOOLEAN)), depth)
            # By design weirgate drops the fraction, where DuckDB rounds.
            whole = either(source.sql, f"trunc({source.sql})") if source.kind is not Kind.BOOLEAN else source.sql
            return f"{rng.choice(('CAST', 'CAST', 'TRY_CAST'))}({whole} AS {rng.choice(('INTEGER', 'BIGINT'))})"

        def extract() -> str:
            kind = rng.choice(TIMES)
            fields = ["year", "quarter", "month", "week", "day", "dow", "doy"]
            fields += ["hour", "minute", "second", "millisecond", "microsecond"] if kind is Kind.TIMESTAMP else []
            # DuckDB takes a field of a constant null for a double.
            return cast_in_duckdb(f"extract({rng.choice(fields)} FROM {self.of(kind, depth).sql})", "BIGINT")

        sql = pick(
            rng,
            (10, lambda: self._arithmetic(Kind.INTEGER, "++--**/%", depth).sql),
            (2, lambda: self._signed(Kind.INTEGER, depth).sql),
            (2, cast),
            (2, extract),
            (0.5, lambda: f"({self.of(Kind.DATE, depth).sql} - {self._operand(Kind.DATE, depth).sql})"),
            (1, lambda: f"{rng.choice(('length', 'ascii'))}({text()})"),
            (0.5, lambda: f"strpos({text()}, {self._operand(Kind.TEXT, depth).sql})"),
            (0.3, lambda: f"TRY_CAST({self.column(Kind.TEXT).sql} AS INTEGER)"),
        )
        return Expr(sql, Kind.INTEGER)

    def _decimal(self, depth: int) -> Expr:
        rng = self.rng

        def rounded() -> Expr:
            operand = self.of(Kind.DECIMAL, depth)
            if rng.random() < 0.5:
                return Expr(f"{rng.choice(('round', 'floor', 'ceil', 'trunc'))}({operand.wide()})", Kind.DECIMAL)
            function, places = rng.choice(("round", "round", "trunc")), rng.choice((-1, 0, 1, 2, 3))
            return replace(operand, sql=f"{function}({operand.wide()}, {places})")

        def cast() -> Expr:
            digits, scale = rng.choice(((9, 1), (12, 2), (18, 0), (20, 4), (38, 6)))
            # A double is cast only to few digits, since it has no more than 15 that are prescribed.
            source = self.of(rng.choice(NUMBERS if digits <= 15 else (Kind.INTEGER, Kind.DECIMAL)), depth)
            if source.kind is Kind.DOUBLE:
                # Whether a double such as 0.15 is a tie is not prescribed either.
                source = Expr(f"(floor({source.sql}) / 4e0)", Kind.DOUBLE)
            function = rng.choice(("CAST", "CAST", "TRY_CAST"))
            return Expr(f"{function}({source.sql} AS DECIMAL({digits},{scale}))", Kind.DECIMAL, scale)

        return pick(
            rng,
            (6, lambda: self._arithmetic(Kind.DECIMAL, "++--**%", depth)),
            (1, lambda: self._signed(Kind.DECIMAL, depth)),
            (2, rounded),
            (1.5, cast),
        )

    def _double(self, depth: int) -> Expr:
        """Makes only what IEEE 754 prescribes to the last bit."""
        rng = self.rng
        sql = pick(
            rng,
            (5, lambda: self._arithmetic(Kind.DOUBLE, "++--**%", depth).sql),
            (1, lambda: self._signed(Kind.DOUBLE, depth).sql),
            (2, lambda: f"{rng.choice(('round', 'floor', 'ceil', 'trunc'))}({self.of(Kind.DOUBLE, depth).sql})"),
            (1, lambda: f"CAST({self.of(Kind.INTEGER, depth).sql} AS DOUBLE)"),
        )
        return Expr(sql, Kind.DOUBLE)

    def _text(self, depth: int) -> Expr:
        rng = self.rng
        text, other = self.of(Kind.TEXT, depth).sql, self._operand(Kind.TEXT, depth).sql
        # By design, the dialects spell doubles and timestamps differently, as they do the dates outside the years 1 to
        # 9999 and the scales of the decimals that a query can compute.
        spelled = self.rng.choice((self.column(Kind.INTEGER, Kind.BOOLEAN), self._stored("dt", "d5", "d38")))
        sql = pick(
            rng,
            (3, lambda: f"({text} || {other})"),
            (1, lambda: f"concat({text}, {other})"),
            (0.5, lambda: f"concat_ws('-', {text}, {other})"),
            (3, lambda: f"{rng.choice(('upper', 'lower', 'trim', 'ltrim', 'rtrim', 'reverse'))}({text})"),
            # By design, a negative start lies before the text in weirgate, and counts from its end in DuckDB.
            (2, lambda: f"substr({text}, {rng.randint(0, 4)}{rng.choice(('', ', 0', ', 1', ', 2', ', 14'))})"),
            (1, lambda: f"{rng.choice(('left', 'right'))}({text}, {rng.randint(-2, 3)})"),
            (1, lambda: f"replace({text}, {self.literal(Kind.TEXT).sql}, {other})"),
            (0.5, lambda: f"{rng.choice(('lpad', 'rpad'))}({text}, {rng.randint(0, 5)}, 'xé')"),
            (0.5, lambda: f"split_part({text}, '{rng.choice(' ab')}', {rng.choice((1, 2, -1))})"),
            (0.5, lambda: f"repeat({text}, {rng.randint(0, 2)})"),
            (1, lambda: f"CAST({spelled.sql} AS TEXT)"),
        )
        return Expr(sql, Kind.TEXT)

    def _date(self, depth: int) -> Expr:
        if self.rng.random() < 0.6:
            return Expr(f"CAST({self.of(Kind.TIMESTAMP, depth).sql} AS DATE)", Kind.DATE)
        day = self.of(Kind.DATE, depth).sql
        return Expr(f"({day} {self.rng.choice('+-')} {self.rng.choice((0, 1, 30, 365))})", Kind.DATE)

    def _timestamp(self, depth: int) -> Expr:
        rng = self.rng
        source = self.of(rng.choice((Kind.TIMESTAMP, Kind.TIMESTAMP, Kind.DATE)), depth)
        units = ["year", "quarter", "month", "week", "day"]
        units += ["hour", "minute", "second", "millisecond"] if source.kind is Kind.TIMESTAMP else []
        sql = pick(
            rng,
            # By design, a date plus whole days or months is a date in weirgate and its midnight in DuckDB. The two
            # count as equal.
            (4, lambda: f"({source.sql} {rng.choice('+-')} {self.interval()})"),
            (3, lambda: f"date_trunc('{rng.choice(units)}', {source.sql})"),
            (1, lambda: f"CAST({source.sql} AS TIMESTAMP)"),
        )
        return Expr(sql, Kind.TIMESTAMP)
