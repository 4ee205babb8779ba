"""Runs the SQL of each request in DuckDB, and answers with the seconds that it took and its rows."""

import json
import sys
import time

import duckdb

database = duckdb.connect()
database.execute(
    "SET enable_progress_bar = false; SET parquet_metadata_cache = true; SET TimeZone = 'UTC'"
)
# DuckDB's guide advises this for large imports and exports.
database.execute("SET preserve_insertion_order = false")
for line in sys.stdin:
    sql = json.loads(line)["sql"]
    started = time.perf_counter()
    rows = database.execute(sql).fetchall()
    print(
        json.dumps({"seconds": time.perf_counter() - started, "rows": rows}), flush=True
    )
