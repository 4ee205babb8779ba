"""The answer to a query or a lookup."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from ._cells import as_python, converter, parse_lines
from ._column_types import ColumnType, parse_type
from ._proto import tables_pb2

if TYPE_CHECKING:
    import pandas
    import pyarrow

Row = TypeVar("Row")


@dataclass(frozen=True)
class Column:
    name: str
    type: str
    """As in SQL, such as "BIGINT" or "DECIMAL(12,2)"."""


@dataclass(frozen=True, kw_only=True)
class Freshness:
    """How fresh an answer is. With several tables, it is the worst of them. None means not known."""

    mark: str
    """Names the last offsets that the answer takes in. Pass it on as `after`, and no later answer is older."""
    staleness_ms: int | None
    """All that was written this long before the call is in the answer."""
    complete_as_of: int | None
    """The same moment, in milliseconds since 1970."""
    lag: int | None
    """Offsets that have not been read."""
    newest_record: int | None
    """The greatest timestamp that has been read."""
    missing: int
    """Offsets that were passed without reading, since retention took them or a seek skipped them."""
    rejected: int
    """This counts the records up to the mark that did not fit, and have not been dismissed."""
    complete: bool
    """This is true only if every record up to the mark is in the answer."""
    uncommitted: int
    """Offsets that an open transaction holds back."""
    tables: tuple[str, ...]
    nodes: tuple[str, ...]


class Result(Generic[Row]):
    """A whole answer. Iterating over it gives its `rows`."""

    def __init__(
        self, columns: Iterable[tables_pb2.Column], freshness: tables_pb2.Freshness, chunks: list[str]
    ) -> None:
        def if_known(name: Any) -> int | None:
            return getattr(freshness, name) if freshness.HasField(name) else None

        self.columns = tuple(Column(column.name, column.type) for column in columns)
        self.freshness = Freshness(
            mark=freshness.mark,
            staleness_ms=if_known("staleness_ms"),
            complete_as_of=if_known("complete_as_of"),
            lag=if_known("lag"),
            newest_record=if_known("newest_record"),
            missing=freshness.missing,
            rejected=freshness.rejected,
            # An older server does not say.
            complete=freshness.complete if freshness.HasField("complete") else freshness.missing == 0,
            uncommitted=freshness.uncommitted,
            tables=tuple(freshness.tables),
            nodes=tuple(freshness.nodes),
        )
        self._chunks = chunks

    @cached_property
    def rows(self) -> list[Row]:
        """A dict for each row. In a lookup there is one for each key, or None if it has no row."""
        rows = self._parse()
        convert = converter(ColumnType("STRUCT", fields=self._types()), as_python)
        return list(map(convert, rows)) if convert else rows

    def __iter__(self) -> Iterator[Row]:
        return iter(self.rows)

    def __len__(self) -> int:
        return sum(chunk.count("\n") for chunk in self._chunks)

    def __repr__(self) -> str:
        return f"<Result rows={len(self)} columns={[column.name for column in self.columns]}>"

    def to_arrow(self) -> "pyarrow.Table":
        """Needs the extra `arrow`. In a lookup, a key with no row gives a row of nulls."""
        _require("pyarrow", extra="arrow")
        from ._arrow import table

        return table(self._types(), self._parse())

    def to_pandas(self) -> "pandas.DataFrame":
        """Needs the extra `pandas`. Its columns have Arrow's types, so nulls never turn integers into floats."""
        _require("pandas", "pyarrow", extra="pandas")
        import pandas

        frame: pandas.DataFrame = self.to_arrow().to_pandas(types_mapper=pandas.ArrowDtype)
        return frame

    def _parse(self) -> list[Any]:
        return [row for chunk in self._chunks for row in parse_lines(chunk)]

    def _types(self) -> dict[str, ColumnType]:
        return {column.name: parse_type(column.type) for column in self.columns}


def _require(*modules: str, extra: str) -> None:
    for module in modules:
        if find_spec(module) is None:
            raise ImportError(f"{module} is not installed; install it, or weirgate's extra [{extra}]", name=module)
