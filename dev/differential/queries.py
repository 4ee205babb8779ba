"""Random queries, each of which has one right answer."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import count
from random import Random

from .aggregates import aggregate, directed, window_function
from .dialects import either
from .expressions import COMPARISONS, Expr, Expressions, compare_rows, listed, pick, unify
from .tables import COLUMNS, Table
from .values import SCALARS, Kind


@dataclass(frozen=True)
class Query:
    """A whole query, in both dialects. If it is `ordered`, the order of its rows is part of its answer."""

    sql: str
    outputs: Sequence[Expr]
    ordered: bool = False


@dataclass(frozen=True)
class Relation:
    """What can follow FROM. No two of its rows have the same `key`, if it has one."""

    sql: str
    columns: Sequence[Expr]
    key: Sequence[str] | None = None


@dataclass(frozen=True)
class Select:
    """A SELECT with no ORDER BY yet. It may be sorted by `key`, which is unique, and by any of `sortable`."""

    outputs: Sequence[Expr]
    rest: str
    key: Sequence[str] | None = None
    sortable: Sequence[Expr] = ()
    distinct: bool = False

    def query(self) -> Query:
        """Gives it as a query whose columns are named c0, c1 and so on."""
        outputs = ", ".join(f"{output.sql} AS c{at}" for at, output in enumerate(self.outputs))
        return Query(f"SELECT {'DISTINCT ' * self.distinct}{outputs} {self.rest}", self.outputs)


def make_query(seed: int, index: int, tables: Sequence[Table]) -> Query:
    """Makes the query that a seed and an index stand for."""
    return _Generator(Random(f"query {seed} {index}"), tables).query()


def _columns_of(alias: str, outputs: Sequence[Expr]) -> list[Expr]:
    return [replace(output, sql=f"{alias}.c{at}") for at, output in enumerate(outputs)]


class _Generator:
    """Makes one query. `nesting` always bounds how many queries may lie inside each other."""

    def __init__(self, rng: Random, tables: Sequence[Table]) -> None:
        self.rng = rng
        self._tables = tables
        self._aliases = (f"t{number}" for number in count())
        self._common_tables: list[tuple[str, Query]] = []

    def query(self) -> Query:
        if self._chance(0.02):
            return self._ordered_under_limit()
        if self._chance(0.08):
            self._common_tables.append(("common", self._inner_query(0)))
        nesting = self.rng.choice((0, 0, 0, 1, 1, 1, 1, 2))
        if self._chance(0.1):
            query = self._set_operation(nesting // 2)
            query = self._sorted(query) if self._chance(0.3) else query
        else:
            select = self._select(nesting, outermost=True)
            query = self._sorted(select.query(), select) if self._chance(0.35) else select.query()
        prefix = "".join(f"WITH {name} AS ({body.sql}) " for name, body in self._common_tables)
        return replace(query, sql=prefix + query.sql)

    def _chance(self, probability: float) -> bool:
        return self.rng.random() < probability

    def _depth(self) -> int:
        return self.rng.choice((0, 1, 1, 1, 2, 2, 3))

    def _scope(self, columns: Sequence[Expr], nesting: int = 0) -> Expressions:
        if nesting <= 0:
            return Expressions(self.rng, columns)
        return Expressions(self.rng, columns, lambda outer, kind: self._subquery(outer, kind, nesting - 1))

    # Whole queries.

    def _inner_query(self, nesting: int) -> Query:
        """Makes a query that has only exact columns, so that another can be built on it."""
        if self._chance(0.15):
            return self._set_operation(nesting)
        select = self._select(nesting)
        return self._sorted(select.query(), select) if self._chance(0.25) else select.query()

    def _sorted(self, query: Query, select: Select | None = None, limit: float = 0.6) -> Query:
        """Adds a total order, and perhaps a limit. A query that cannot be given a total order is left as it is."""
        rng = self.rng
        exact = [at for at, output in enumerate(query.outputs) if output.kind in SCALARS]
        names = [rng.choice((f"c{at}", f"c{at}", str(at + 1))) for at in rng.sample(exact, len(exact))]
        if select and select.key and (len(exact) < len(query.outputs) or self._chance(0.5)):
            hidden = [rng.choice(select.sortable).sql] if select.sortable and self._chance(0.5) else []
            keys = list(dict.fromkeys([*hidden, *names[: rng.randint(0, 2)], *select.key]))
        elif len(exact) == len(query.outputs):
            keys = names
        else:
            return query
        sql = f"{query.sql} ORDER BY {directed(rng, keys)}"
        return Query(sql + (self._limit() if self._chance(limit) else ""), query.outputs, ordered=True)

    def _limit(self) -> str:
        limit, offset = f" LIMIT {self.rng.choice((0, 1, 1, 2, 3, 5, 5, 10, 50))}", f" OFFSET {self.rng.randint(0, 6)}"
        return self.rng.choice((limit, limit, limit, limit + offset, limit + offset, offset))

    def _ordered_under_limit(self) -> Query:
        """Takes the first rows of an ordered subquery. The standard leaves those open, but people count on them."""
        select = self._plain(self._from(0), 0, outermost=False)
        inner = self._sorted(select.query(), select, limit=0.3)
        columns = _columns_of("ordered", inner.outputs)
        outputs = self.rng.sample(columns, self.rng.randint(1, len(columns)))
        if self._chance(0.6):
            sql = f"WITH ordered AS ({inner.sql}) {Select(outputs, 'FROM ordered').query().sql}"
        else:
            sql = Select(outputs, f"FROM ({inner.sql}) ordered").query().sql
        return Query(sql + self._limit(), outputs, ordered=True)

    def _set_operation(self, nesting: int) -> Query:
        rng = self.rng
        first = self._select(nesting)
        selects = [replace(first, outputs=first.outputs[:2])]
        for _ in range(rng.choice((1, 1, 1, 2))):
            source = self._from(nesting)
            scope = self._scope(source.columns)
            outputs = [scope.of(scope.mergeable(output.kind), rng.choice((0, 0, 1))) for output in selects[0].outputs]
            selects.append(Select(outputs, f"FROM {source.sql}{self._where(scope)}"))
        rng.shuffle(selects)
        columns = [unify(*column) for column in zip(*(select.outputs for select in selects), strict=True)]
        rows = list(zip(*columns, strict=True))
        sql, *others = (replace(select, outputs=row).query().sql for select, row in zip(selects, rows, strict=True))
        for other in others:
            operators = ("UNION", "UNION ALL", "INTERSECT", "EXCEPT", "INTERSECT ALL", "EXCEPT ALL")
            sql += f" {rng.choices(operators, (3, 4, 3, 3, 1, 1))[0]} {other}"
        return Query(sql, rows[0])

    # SELECT.

    def _select(self, nesting: int, outermost: bool = False) -> Select:
        source = self._from(nesting)
        return pick(
            self.rng,
            (5, lambda: self._plain(source, nesting, outermost)),
            (3, lambda: self._grouped(source, nesting, outermost)),
            (2, lambda: self._windowed(source, outermost)),
        )

    def _where(self, scope: Expressions, probability: float = 0.5) -> str:
        return f" WHERE {scope.condition(max(1, self._depth()))}" if self._chance(probability) else ""

    def _plain(self, source: Relation, nesting: int, outermost: bool) -> Select:
        scope = self._scope(source.columns, nesting if self._chance(0.4) else 0)
        distinct = self._chance(0.12)
        outputs = [scope.of(scope.kind(), self._depth()) for _ in range(self.rng.randint(1, 3))]
        if outermost and not distinct and self._chance(0.15):
            outputs[-1] = scope.only_shown(self.rng.choice((0, 0, 1)))
        rest = f"FROM {source.sql}{self._where(self._scope(source.columns, nesting), 0.65)}"
        if distinct:
            return Select(outputs, rest, distinct=True)
        return Select(outputs, rest, source.key, source.columns)

    def _grouped(self, source: Relation, nesting: int, outermost: bool) -> Select:
        rng = self.rng
        scope = self._scope(source.columns)
        keys = list(dict.fromkeys(scope.varying(rng.choice((0, 0, 0, 1))) for _ in range(rng.choice((0, 1, 1, 1, 2)))))
        aggregates = [aggregate(scope) for _ in range(rng.randint(1, 2))]
        rest = f"FROM {source.sql}{self._where(self._scope(source.columns, nesting), 0.4)}"
        key: list[str] | None = [key.sql for key in keys]
        if keys and self._chance(0.2):
            sets = f"GROUPING SETS (({listed(keys)}), ({keys[-1].sql}), ())"
            rest += f" GROUP BY {rng.choice((f'ROLLUP ({listed(keys)})', f'CUBE ({listed(keys)})', sets))}"
            aggregates += [Expr(f"grouping({rng.choice(keys).sql})", Kind.INTEGER)] if self._chance(0.4) else []
            key = None
        elif keys:
            rest += f" GROUP BY {listed(keys)}"
        groups = self._scope([*keys, *aggregates])
        if self._chance(0.25):
            rest += f" HAVING {groups.condition(rng.choice((1, 1, 2)))}"
        outputs = [*(key for key in keys if self._chance(0.9)), *aggregates]
        if self._chance(0.25):
            outputs.append(groups.of(groups.kind(), 1))
        if key and self._chance(0.08):
            outputs.append(window_function(groups, key))
        if outermost and self._chance(0.5):
            outputs.append(aggregate(scope, only_shown=True) if self._chance(0.9) else groups.only_shown(0))
        return Select(outputs, rest, key, aggregates)

    def _windowed(self, source: Relation, outermost: bool) -> Select:
        rng = self.rng
        scope = self._scope(source.columns)
        windows = [window_function(scope, source.key, only_shown=outermost) for _ in range(rng.choice((1, 1, 2)))]
        outputs = [source.columns[0] if self._chance(0.7) else scope.column(), *windows]
        if windows[0].kind in SCALARS and self._chance(0.2):
            outputs.append(self._scope([outputs[0], windows[0]]).of(windows[0].kind, 1))
        rest = f"FROM {source.sql}{self._where(scope, 0.3)}"
        if self._chance(0.2):
            tested = window_function(scope, source.key)
            left, right = unify(tested, scope.literal(tested.kind))
            rest += f" QUALIFY {left.sql} {rng.choice(COMPARISONS)} {right.sql}"
        return Select(outputs, rest, source.key, source.columns)

    # FROM.

    def _from(self, nesting: int) -> Relation:
        if self._chance(0.65):
            return self._relation(nesting)
        if self._chance(0.15):
            return self._join_by_names()
        joined = self._join(self._relation(nesting), nesting, may_cross=True)
        return self._join(joined, 0, may_cross=False) if self._chance(0.15) else joined

    def _relation(self, nesting: int) -> Relation:
        return pick(
            self.rng,
            (10, self._table),
            (0.6, self._values),
            (4 * (nesting > 0), lambda: self._derived(nesting - 1)),
            (15 * len(self._common_tables), self._common_table),
        )

    def _table(self) -> Relation:
        table = self.rng.choices(self._tables, [0.6 if table.has_extremes else 1 for table in self._tables])[0]
        alias = next(self._aliases)
        columns = [
            Expr(f"{alias}.{column.name}", column.kind, column.scale if column.kind is Kind.DECIMAL else 0)
            for column in COLUMNS
        ]
        return Relation(f"{table.name} {alias}", columns, [f"{alias}.id"])

    def _values(self) -> Relation:
        scope, alias, height = self._scope([]), next(self._aliases), self.rng.randint(1, 4)
        columns = []
        for kind in (Kind.INTEGER, self.rng.choice(SCALARS)):
            cells = [scope.literal(kind), *(scope.literal_or_null(kind) for _ in range(height - 1))]
            columns.append(unify(*self.rng.sample(cells, height)))
        rows = list(zip(*columns, strict=True))
        sql = f"(VALUES {', '.join(f'({listed(row)})' for row in rows)}) {alias}(c0, c1)"
        return Relation(sql, _columns_of(alias, rows[0]))

    def _derived(self, nesting: int) -> Relation:
        query, alias = self._inner_query(nesting), next(self._aliases)
        return Relation(f"({query.sql}) {alias}", _columns_of(alias, query.outputs))

    def _common_table(self) -> Relation:
        (name, query), alias = self.rng.choice(self._common_tables), next(self._aliases)
        return Relation(f"{name} {alias}", _columns_of(alias, query.outputs))

    def _link(self, left: Sequence[Expr], right: Sequence[Expr], operators: Sequence[str] = ("=",)) -> str:
        """Compares a column of one side with one of the other, if they have any that can be compared."""
        own = self._scope(right).column()
        other = self._scope(left)
        a, b = unify(own, other.column(other.comparable(own.kind)))
        return f"({a.sql} {self.rng.choice(operators)} {b.sql})"

    def _join(self, left: Relation, nesting: int, may_cross: bool) -> Relation:
        """Joins one more relation. Unless it `may_cross`, it joins by equality, which keeps the answer small."""
        right = self._relation(nesting)
        columns = [*left.columns, *right.columns]
        key = [*left.key, *right.key] if left.key and right.key else None
        if may_cross and self._chance(0.08):
            return Relation(f"{left.sql} CROSS JOIN {right.sql}", columns, key)
        operators = ["="] * 8 + (["IS NOT DISTINCT FROM", "<", ">=", "<>"] if may_cross else [])
        condition = self._link(left.columns, right.columns, operators)
        if self._chance(0.4):
            more = self._link(left.columns, right.columns, COMPARISONS)
            more = self._scope(columns).condition(self.rng.choice((1, 2))) if self._chance(0.6) else more
            condition += f" {'OR' if may_cross and self._chance(0.2) else 'AND'} {more}"
        side = self.rng.choice(("", "", "LEFT ", "LEFT ", "RIGHT ", "FULL "))
        return Relation(f"{left.sql} {side}JOIN {right.sql} ON {condition}", columns, key)

    def _join_by_names(self) -> Relation:
        """Makes a NATURAL join or one with USING, whose shared columns are then in scope with no table's name."""
        rng = self.rng
        left, right = self._table(), self._table()
        side = rng.choice(("", "", "LEFT ", "LEFT ", "RIGHT ", "FULL "))
        shared = rng.sample(range(1, len(COLUMNS)), rng.choice((1, 1, 2)))
        merged = [replace(left.columns[at], sql=COLUMNS[at].name) for at in shared]
        if self._chance(0.75):
            sql = f"{left.sql} {side}JOIN {right.sql} USING ({listed(merged)})"
            key = [left.columns[0].sql, right.columns[0].sql]
            return Relation(sql, [*merged * 8, *left.columns, *right.columns], key)
        sides, ids = [], []
        for table in (left, right):
            alias = next(self._aliases)
            outputs = f"{table.columns[0].sql} AS {alias}_id, {listed([table.columns[at] for at in shared])}"
            sides.append(f"(SELECT {outputs} FROM {table.sql}) {alias}")
            ids.append(Expr(f"{alias}.{alias}_id", Kind.INTEGER))
        return Relation(f" NATURAL {side}JOIN ".join(sides), [*merged, *ids], [column.sql for column in ids])

    # Subqueries in expressions.

    def _subquery(self, outer: Expressions, kind: Kind, nesting: int) -> Expr:
        rng = self.rng
        source = self._relation(nesting)
        inner = self._scope(source.columns)
        # A name with no table's before it would be taken for a column of the subquery.
        visible = [column for column in outer.columns if "." in column.sql]
        conditions = []
        if self._chance(0.55):
            conditions.append(self._link(visible, source.columns, ["="] * 10 + ["<", ">=", "<>"]))
        if self._chance(0.5):
            conditions.append(self._scope(source.columns, nesting).condition(1))
        rest = f"FROM {source.sql}" + (f" WHERE {' AND '.join(conditions)}" if conditions else "")
        if kind is not Kind.BOOLEAN or self._chance(0.25):
            scalar = self._scalar_subquery(inner, kind if kind is not Kind.BOOLEAN else outer.kind(), rest)
            if kind is not Kind.BOOLEAN:
                return scalar
            a, b = unify(outer.column(scalar.kind), scalar)
            return Expr(f"({a.sql} {rng.choice(COMPARISONS)} {b.sql})", kind)

        def quantified(operator: str) -> str:
            subject = outer.of(outer.kind(), rng.choice((0, 0, 1)))
            a, b = unify(subject, inner.of(inner.comparable(subject.kind), rng.choice((0, 0, 1))))
            return f"{a.sql} {operator} (SELECT {b.sql} {rest})"

        negation = rng.choice(("", "NOT "))
        sql = pick(
            rng,
            (4, lambda: f"{negation}EXISTS (SELECT 1 {rest})"),
            (5, lambda: quantified(f"{negation}IN")),
            (2, lambda: quantified(f"{rng.choice(COMPARISONS)} {rng.choice(('ANY', 'ALL'))}")),
            (0.7 * bool(visible), lambda: self._row_in_subquery(self._scope(visible), negation, inner, rest)),
        )
        return Expr(f"({sql})", kind)

    def _scalar_subquery(self, inner: Expressions, kind: Kind, rest: str) -> Expr:
        value = inner.of(kind, self.rng.choice((0, 0, 1)))
        if self._chance(0.2):
            order = directed(self.rng, [inner.column().sql, "1"])
            return replace(value, sql=f"(SELECT {value.sql} {rest} ORDER BY {order} LIMIT 1)")
        calls = [f"min({value.sql})", f"max({value.sql})"]
        calls += [f"sum({value.sql})"] if kind in (Kind.INTEGER, Kind.DECIMAL) else []
        calls += ["count(*)", f"count({value.sql})", "count(*) + 1"] if kind is Kind.INTEGER else []
        calls += [f"coalesce(max({value.sql}), 0)"] if kind is Kind.INTEGER else []
        having = f" HAVING count(*) {self.rng.choice(COMPARISONS)} 1" if self._chance(0.08) else ""
        return replace(value, sql=f"(SELECT {self.rng.choice(calls)} {rest}{having})")

    def _row_in_subquery(self, outer: Expressions, negation: str, inner: Expressions, rest: str) -> str:
        """Makes `(a, b) IN (SELECT ...)`. It is spelled out for DuckDB, which has null where it should be false."""
        row = [outer.column(), outer.column()]
        select = Select([inner.column(column.kind) for column in row], rest).query()
        alias = next(self._aliases)
        equal = compare_rows(row, "=", _columns_of(alias, select.outputs))
        some = f"EXISTS (SELECT 1 FROM ({select.sql}) {alias} WHERE {equal}"
        return either(
            f"({listed(row)}) {negation}IN ({select.sql})",
            f"{negation}CASE WHEN {some}) THEN TRUE WHEN {some} IS NULL) THEN NULL ELSE FALSE END",
        )
