"""Gives each query to both engines, and reports what came of them."""

import re
import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from enum import Enum
from itertools import groupby

from .cluster import Cluster
from .comparing import Answer, Difference, Refusal, Row, difference
from .dialects import for_duckdb, for_weirgate
from .oracle import Oracle
from .queries import Query, make_query
from .tables import make_tables

QUERIES_PER_GENERATION = 2000
"""After so many queries, the tables are made anew."""


class Outcome(Enum):
    """What came of a query."""

    AGREED = "agreed"
    REFUSED = "refused by weirgate"
    BOTH_REFUSED = "refused by both"
    DUCKDB_REFUSED = "refused by DuckDB"
    DUCKDB_WRONG = "agreed only without DuckDB's optimiser"
    DIFFERENT = "FAULT: different answers"
    BROKEN = "FAULT: weirgate broke"


_FAULTS = (Outcome.DIFFERENT, Outcome.BROKEN)


class Run:
    """The queries of one seed. It prints the first `shown` faults, and if it is `verbose`, every query."""

    def __init__(self, cluster: Cluster, seed: int, shown: int, verbose: bool) -> None:
        self._cluster, self._seed, self._shown, self._verbose = cluster, seed, shown, verbose
        self._indexes: defaultdict[Outcome, list[int]] = defaultdict(list)
        self._reasons: defaultdict[Outcome, defaultdict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
        self._seconds = 0.0

    def ask(self, indexes: Sequence[int]) -> None:
        """Runs the queries that have these ascending indexes, each on the tables of its generation."""
        for generation, group in groupby(indexes, lambda index: index // QUERIES_PER_GENERATION):
            tables = make_tables(self._seed, generation)
            self._cluster.load(tables)
            oracle = Oracle(tables)
            for index in group:
                started = time.monotonic()
                self._judge(index, make_query(self._seed, index, tables), oracle)
                self._seconds += time.monotonic() - started
                self._cluster.check()

    def _judge(self, index: int, query: Query, oracle: Oracle) -> None:
        ours = self._cluster.ask(for_weirgate(query.sql), turn=index)
        theirs = oracle.ask(for_duckdb(query.sql))
        if isinstance(theirs, Refusal) and isinstance(ours, Answer):
            # Its optimiser can compute a value that fails for a row which the query never shows.
            theirs = oracle.ask_unoptimised(for_duckdb(query.sql))
        reason, found = "", None
        if isinstance(ours, Refusal):
            outcome = Outcome.BOTH_REFUSED if isinstance(theirs, Refusal) else Outcome.REFUSED
            outcome, reason = Outcome.BROKEN if ours.broken else outcome, ours.message
        elif isinstance(theirs, Refusal):
            outcome, reason = Outcome.DUCKDB_REFUSED, theirs.message
        elif found := difference(query, ours, theirs):
            again = oracle.ask_unoptimised(for_duckdb(query.sql))
            excused = isinstance(again, Answer) and not difference(query, ours, again)
            outcome = Outcome.DUCKDB_WRONG if excused else Outcome.DIFFERENT
        else:
            outcome = Outcome.AGREED
        self._indexes[outcome].append(index)
        if reason:
            self._reasons[outcome][_gist(reason)].append(index)
        if self._verbose or (outcome in _FAULTS and self._count(*_FAULTS) <= self._shown):
            print(f"{outcome.value}: --seed {self._seed} --only {index}\n  {for_weirgate(query.sql)}")
            if self._verbose:
                print(f"  in DuckDB: {for_duckdb(query.sql)}")
            print(_describe(ours, theirs, found, rows=100 if self._verbose else 4), flush=True)

    def _count(self, *outcomes: Outcome) -> int:
        return sum(len(self._indexes[outcome]) for outcome in outcomes)

    def report(self, most_refused: float) -> bool:
        """Prints the counts, and tells whether the run has passed.

        Each engine may refuse at most `most_refused` percent of the queries, so that neither lets it pass by refusing.
        """
        total = max(1, self._count(*Outcome))
        print(f"seed {self._seed}: {self._count(*Outcome)} queries, {total / max(self._seconds, 1e-3):.0f} a second")
        for outcome in Outcome:
            if not (indexes := self._indexes[outcome]):
                continue
            examples = "" if outcome is Outcome.AGREED or self._reasons[outcome] else f" (such as {indexes[0]})"
            print(f"{len(indexes):7} {len(indexes) / total:6.1%}  {outcome.value}{examples}")
            reasons = self._reasons[outcome]
            for gist, count in Counter({gist: len(found) for gist, found in reasons.items()}).most_common(25):
                print(f"{count:20}  {gist} (such as {reasons[gist][0]})")
        passed = not self._count(*_FAULTS)
        for engine, outcome in (("weirgate", Outcome.REFUSED), ("DuckDB", Outcome.DUCKDB_REFUSED)):
            share = 100 * self._count(outcome, Outcome.BOTH_REFUSED) / total
            print(f"{engine} refused {share:.1f}%, and may refuse {most_refused:g}%")
            passed &= share <= most_refused
        print("passed" if passed else "FAILED")
        return passed


def _gist(message: str) -> str:
    """Gives the start of a message without its numbers and quoted text, so that like messages are counted together."""
    return re.sub(r"""(?<!\w)("[^"]*"|'[^']*'|-?\d[\d.e+-]*)""", "_", message.partition("\n")[0])[:72]


def _describe(ours: Answer | Refusal, theirs: Answer | Refusal, found: Difference | None, rows: int) -> str:
    """Gives both answers in short: where they differ, only the rows in which they do."""
    lines = []
    for engine, answer in (("weirgate", ours), ("DuckDB", theirs)):
        if isinstance(answer, Refusal):
            lines.append(f"  {engine}: {answer.message[: 100 * rows]}")
        elif found:
            own = found.weirgate if answer is ours else found.duckdb
            which = "from the first that is out of order" if found.only_in_order else f"{len(own)} only here"
            lines.append(f"  {engine}: {len(answer.rows)} rows, {which}: {_first_rows(own, rows)}")
        else:
            lines.append(f"  {engine}: {len(answer.rows)} rows: {_first_rows(answer.rows, rows)}")
    return "\n".join(lines)


def _first_rows(rows: Sequence[Row], count: int) -> str:
    return " ".join(_spell(row)[:200] for row in rows[:count]) + (" ..." if len(rows) > count else "")


def _spell(cell: object) -> str:
    if isinstance(cell, tuple | list):
        return f"({', '.join(map(_spell, cell))})"
    return "NULL" if cell is None else repr(cell) if isinstance(cell, str) else str(cell)
