"""DuckDB, set to weirgate's dialect, with the rows that weirgate's tables should have."""

from collections.abc import Sequence

import duckdb

from .comparing import Answer, Refusal
from .tables import COLUMNS, Table
from .values import Kind, Value, spell

_SETTINGS = """
    SET integer_division = true;
    SET default_null_order = 'nulls_last_on_asc_first_on_desc';
    SET TimeZone = 'UTC';
"""


class Oracle:
    """A database in memory, which holds one generation of tables."""

    def __init__(self, tables: Sequence[Table]) -> None:
        self._tables = tables
        self._connection = self._connect()

    def _connect(self) -> duckdb.DuckDBPyConnection:
        connection = duckdb.connect(config={"threads": 1, "autoinstall_known_extensions": False})
        connection.execute(_SETTINGS)
        columns = ", ".join(f"{column.name} {column.declared}" for column in COLUMNS)
        for table in self._tables:
            connection.execute(f"CREATE TABLE {table.name} ({columns})")
            rows = (", ".join(_as_text(row[column.name]) for column in COLUMNS) for row in table.rows)
            connection.execute(f"INSERT INTO {table.name} VALUES {', '.join(f'({row})' for row in rows)}")
        return connection

    def ask(self, sql: str) -> Answer | Refusal:
        """Runs a query."""
        try:
            return Answer(self._connection.execute(sql).fetchall())
        except (duckdb.InternalException, duckdb.FatalException) as error:
            # After such an error the database takes no more queries.
            self._connection = self._connect()
            return Refusal(str(error))
        except duckdb.Error as error:
            return Refusal(str(error))

    def ask_unoptimised(self, sql: str) -> Answer | Refusal:
        """Runs a query as it is written, which shows up the faults of DuckDB's own optimiser."""
        self._connection.execute("PRAGMA disable_optimizer")
        try:
            return self.ask(sql)
        finally:
            self._connection.execute("PRAGMA enable_optimizer")


def _as_text(value: Value) -> str:
    """Gives a value as a string literal, which DuckDB reads by the type of its column and of no other row."""
    return spell(None if value is None else str(value), Kind.TEXT)
