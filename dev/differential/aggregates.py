"""Random calls of aggregate and window functions."""

from collections.abc import Sequence
from dataclasses import replace
from random import Random

from .dialects import cast_in_duckdb, either
from .expressions import Expr, Expressions, pick
from .values import TIMES, Kind


def directed(rng: Random, keys: Sequence[str]) -> str:
    """Gives the terms of an ORDER BY, each with a random direction and place for its nulls."""
    directions, nulls = ("", "", " ASC", " DESC", " DESC"), ("", "", "", " NULLS FIRST", " NULLS LAST")
    return ", ".join(key + rng.choice(directions) + rng.choice(nulls) for key in keys)


def aggregate(over: Expressions, *, only_shown: bool = False, window: str = "") -> Expr:
    """Makes an aggregate whose value does not depend on the order of its rows.

    With `only_shown` it may be inexact or a list. With `window`, an OVER clause, it is a window function.
    """
    rng = over.rng
    depth = rng.choice((0, 0, 1))
    distinct = "DISTINCT " if rng.random() < (0.03 if window else 0.2) else ""

    def of(*kinds: Kind) -> Expr:
        return over.of(rng.choice(kinds) if kinds else over.kind(), depth)

    def call(function: str, argument: Expr, kind: Kind | None = None) -> Expr:
        sql = f"{function}({distinct}{argument.sql})"
        return Expr(sql, kind) if kind else replace(argument, sql=sql)

    def summed(function: str) -> Expr:
        # The sum of doubles of both signs depends on their order in more than its last digits.
        # DuckDB sums these decimals as doubles too, so that it has an answer where 38 digits overflow.
        size = f"abs({(of(Kind.DOUBLE) if rng.random() < 0.6 else over.column(Kind.DECIMAL)).sql})"
        return call(function, Expr(cast_in_duckdb(size, "DOUBLE"), Kind.DOUBLE), Kind.APPROXIMATE)

    def median() -> Expr:
        # DuckDB would cut the median of decimals to their scale.
        argument = over.column(Kind.INTEGER, Kind.DECIMAL, Kind.DOUBLE)
        return call("median", replace(argument, sql=cast_in_duckdb(argument.sql, "DOUBLE")), Kind.APPROXIMATE)

    def spread() -> Expr:
        # The values are kept small, since the error of a variance grows with their squares.
        function = rng.choice(("stddev", "stddev_pop", "var_samp", "var_pop"))
        return call(function, Expr(f"({of(Kind.INTEGER).sql} % 100)", Kind.INTEGER), Kind.SPREAD)

    def ordered(argument: Expr) -> str:
        # Rows that tie have the same argument, so their order cannot be seen.
        first = [] if distinct or rng.random() < 0.5 else [over.column().sql]
        return f"ORDER BY {directed(rng, [*first, argument.sql])}"

    def string_agg() -> Expr:
        argument = over.column(Kind.TEXT)
        return Expr(f"string_agg({distinct}{argument.sql}, '|' {ordered(argument)})", Kind.TEXT)

    def array_agg() -> Expr:
        argument = over.column()
        return Expr(f"array_agg({distinct}{argument.sql} {ordered(argument)})", Kind.LIST, element=argument.kind)

    has_text = any(column.kind is Kind.TEXT for column in over.columns)
    result = pick(
        rng,
        (2, lambda: Expr("count(*)", Kind.INTEGER)),
        (2, lambda: call("count", of(), Kind.INTEGER)),
        (4, lambda: call("sum", of(Kind.INTEGER, Kind.DECIMAL))),
        (4, lambda: call(rng.choice(("min", "max")), of())),
        (1, lambda: call(rng.choice(("bool_and", "bool_or")), of(Kind.BOOLEAN))),
        (1 * (has_text and not window), string_agg),
        (2 * (only_shown and not window), array_agg),
        (5 * only_shown, lambda: call("avg", of(Kind.INTEGER, Kind.DECIMAL), Kind.APPROXIMATE)),
        (4 * only_shown, lambda: summed(rng.choice(("sum", "avg")))),
        (2 * only_shown, median),
        (2 * only_shown, spread),
    )
    only_some = f" FILTER (WHERE {over.condition(1)})" if rng.random() < 0.15 else ""
    return replace(result, sql=f"{result.sql}{only_some}{window}")


def window_function(over: Expressions, key: Sequence[str] | None, *, only_shown: bool = False) -> Expr:
    """Makes a window function. One that tells peers apart is made only if `key` can put the rows in a total order."""
    rng = over.rng
    partition = [over.varying(rng.choice((0, 0, 1))).sql for _ in range(rng.choice((0, 1, 1, 2)))]
    with_ties = [over.varying(rng.choice((0, 0, 1))).sql for _ in range(rng.choice((1, 1, 2)))]
    total = [*with_ties[: rng.randint(0, 2)], *(key or ())]

    def clause(order: Sequence[str], frame: str = "") -> str:
        parts = [f"PARTITION BY {', '.join(partition)}"] if partition else []
        parts += [f"ORDER BY {directed(rng, list(dict.fromkeys(order)))}"] if order else []
        return f" OVER ({' '.join([*parts, frame]).strip()})"

    def by_rows() -> str:
        return clause(total, _frame(rng, "ROWS", ("0", "1", "2", "5")))

    def by_distance() -> str:
        column = over.column(Kind.INTEGER, Kind.DECIMAL, Kind.DOUBLE, *TIMES)
        if column not in over.columns:
            return clause(with_ties)
        offsets: Sequence[str] = ("0", "1", "2", "10")
        if column.kind in TIMES:
            offsets = [f"INTERVAL '{days} day'" for days in (1, 2, 31)]
        elif column.kind is Kind.DOUBLE or column.scale:
            offsets = ("0", "0.5", "1", "2.5")
        return clause([column.sql], _frame(rng, "RANGE", offsets))

    def aggregated() -> Expr:
        window = pick(
            rng,
            (1, lambda: clause([])),
            (2, lambda: clause(with_ties)),
            (1, lambda: clause(with_ties, _frame(rng, "RANGE", ()))),
            (2, lambda: clause(with_ties, _frame(rng, "GROUPS", ("0", "1", "2")))),
            (2, by_distance),
            (4 * bool(key), by_rows),
        )
        return aggregate(over, only_shown=only_shown, window=window)

    def of_another_row(function: str, value: Expr, more: str, window: str) -> Expr:
        call = f"{function}({value.sql}{more}"
        # By design, IGNORE NULLS comes after the parentheses in weirgate, and inside them in DuckDB.
        end = either(") IGNORE NULLS", " IGNORE NULLS)") if rng.random() < 0.12 else ")"
        return replace(value, sql=f"{call}{end}{window}")

    def shifted() -> Expr:
        value, more = over.of(over.kind(), rng.choice((0, 1))), rng.choice(("", ", 1", ", 2", ", 3"))
        if more and value.kind in (Kind.INTEGER, Kind.TEXT, Kind.BOOLEAN) and rng.random() < 0.5:
            more += f", {over.literal(value.kind).sql}"
        return of_another_row(rng.choice(("lag", "lead")), value, more, clause(total))

    def positioned() -> Expr:
        function = rng.choice(("first_value", "last_value", "nth_value"))
        more = f", {rng.randint(1, 3)}" if function == "nth_value" else ""
        return of_another_row(function, over.column(), more, by_rows() if rng.random() < 0.7 else clause(total))

    def numbered(function: str, order: Sequence[str]) -> Expr:
        return Expr(f"{function}{clause(order)}", Kind.INTEGER)

    return pick(
        rng,
        (8, aggregated),
        (2, lambda: numbered(rng.choice(("rank()", "dense_rank()")), with_ties)),
        (2 * bool(key), lambda: numbered(rng.choice(("row_number()", "row_number()", "ntile(3)", "ntile(7)")), total)),
        (2 * bool(key), shifted),
        (3 * bool(key), positioned),
        (only_shown, lambda: Expr(rng.choice(("percent_rank()", "cume_dist()")) + clause(with_ties), Kind.APPROXIMATE)),
    )


def _frame(rng: Random, unit: str, offsets: Sequence[str]) -> str:
    """Makes a frame that does not end before it starts. The offsets are in ascending order."""
    bounds = [
        "UNBOUNDED PRECEDING",
        *(f"{offset} PRECEDING" for offset in reversed(offsets)),
        "CURRENT ROW",
        *(f"{offset} FOLLOWING" for offset in offsets),
        "UNBOUNDED FOLLOWING",
    ]
    if unit == "RANGE":
        # DuckDB loses peers from a frame that ends at 0 PRECEDING, which is the same as CURRENT ROW.
        bounds = [either(bound, "CURRENT ROW") if bound == "0 PRECEDING" else bound for bound in bounds]
    start = rng.choice((0, rng.randrange(len(bounds) - 1), rng.randrange(len(bounds) - 1)))
    end = rng.randrange(max(start, 1), len(bounds))
    return f"{unit} BETWEEN {bounds[start]} AND {bounds[end]}"
