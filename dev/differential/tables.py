"""Seeded tables: the records that weirgate is given, and the rows that those should come to."""

import json
from dataclasses import dataclass
from decimal import Decimal
from random import Random

from .values import DATA_COLUMNS, Column, Kind, Value, extreme, ordinary

COLUMNS = (Column("id", "BIGINT", Kind.INTEGER), Column("rev", "INTEGER", Kind.INTEGER), *DATA_COLUMNS)
"""Every table has these. `id` is unique among its rows, and `rev` is the version in the table that has one."""

Row = dict[str, Value]


@dataclass(frozen=True)
class Record:
    """A record of a stream. One with no row is a delete."""

    key: str
    row: Row | None

    def line(self) -> str:
        """Gives the record as `produce --input records` takes it."""
        if self.row is None:
            return json.dumps({"key": self.key, "value": None})
        fields = (f'"{name}":{_as_json(value)}' for name, value in self.row.items())
        return json.dumps({"key": self.key, "value": "{" + ",".join(fields) + "}"})


@dataclass(frozen=True)
class Table:
    """A table and its stream, which have one name. It is sealed after each batch but the last."""

    name: str
    partitions: int
    flags: tuple[str, ...]
    batches: list[list[Record]]
    rows: list[Row]
    has_extremes: bool


_LAYOUTS = (
    ("single", 1, ()),
    ("spread", 4, ()),
    ("few", 3, ()),
    ("keyed", 3, ("--upsert",)),
    ("primary", 2, ("--upsert", "--primary-key", "id")),
    ("versioned", 3, ("--upsert", "--version-column", "rev")),
)


def make_tables(seed: int, generation: int) -> list[Table]:
    """Makes one table of each layout. Only one has extreme values, so that most queries do not overflow."""
    rng = Random(f"tables {seed} {generation}")
    with_extremes = rng.choice([name for name, _, _ in _LAYOUTS if name != "few"])
    tables = []
    for name, partitions, flags in _LAYOUTS:
        draw = _RowMaker(rng, has_extremes=name == with_extremes)
        if flags:
            records, rows = _upserts(rng, draw, versioned="--version-column" in flags)
        else:
            rows = [draw.row(number) for number in range(rng.randint(2, 5) if name == "few" else rng.randint(20, 36))]
            records = [Record(str(row["id"]), row) for row in rows]
        cuts = [0, *sorted(rng.sample(range(1, len(records)), min(2, len(records) - 1))), len(records)]
        batches = [records[cuts[at] : cuts[at + 1]] for at in range(len(cuts) - 1)]
        tables.append(Table(f"{name}_{generation}", partitions, flags, batches, rows, draw.has_extremes))
    return tables


class _RowMaker:
    """Draws the rows of one table, each of whose columns has its own share of nulls."""

    def __init__(self, rng: Random, has_extremes: bool) -> None:
        self._rng = rng
        self.has_extremes = has_extremes
        self._nulls = {column: rng.choice((0, 0.15, 0.15, 0.3, 0.3, 0.7)) for column in DATA_COLUMNS}

    def row(self, number: int) -> Row:
        row: Row = {"id": number, "rev": self._rng.randint(0, 3)}
        for column, nulls in self._nulls.items():
            draw = extreme if self.has_extremes and self._rng.random() < 0.15 else ordinary
            row[column.name] = None if self._rng.random() < nulls else draw(self._rng, column)
        return row


def _upserts(rng: Random, draw: _RowMaker, versioned: bool) -> tuple[list[Record], list[Row]]:
    """Gives inserts, updates and deletes, with the rows that are left by the rules of docs/tables.md."""
    records = []
    shown: dict[int, Row] = {}
    versions: dict[int, int] = {}
    for _ in range(rng.randint(60, 90)):
        number = rng.randrange(32)
        if number in shown and rng.random() < 0.3:
            records.append(Record(str(number), None))
            del shown[number]
            continue
        row = draw.row(number)
        records.append(Record(str(number), row))
        version = int(str(row["rev"])) if versioned else 0
        if version >= versions.get(number, 0):
            shown[number], versions[number] = row, version
    return records, list(shown.values())


def _as_json(value: Value) -> str:
    return f"{value:f}" if isinstance(value, Decimal) else json.dumps(value)
