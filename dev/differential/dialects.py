"""SQL text that reads differently for each engine.

A piece of SQL is an ordinary string, in which control characters set apart the places that have two spellings. So
pieces are put together with f-strings, and are split into the two dialects only at the end.
"""

import re

_CHOICE = re.compile("\x01([^\x02]*)\x02([^\x03]*)\x03")


def either(weirgate: str, duckdb: str) -> str:
    """Gives SQL that has one spelling for each engine."""
    return f"\x01{for_weirgate(weirgate)}\x02{for_duckdb(duckdb)}\x03"


def cast_in_duckdb(sql: str, type_name: str) -> str:
    """Gives SQL that only DuckDB casts, so that weirgate is left to choose the type itself."""
    return either(sql, f"CAST({sql} AS {type_name})")


def for_weirgate(sql: str) -> str:
    """Gives the text that weirgate is asked."""
    return _CHOICE.sub(r"\1", sql)


def for_duckdb(sql: str) -> str:
    """Gives the text that DuckDB is asked."""
    return _CHOICE.sub(r"\2", sql)
