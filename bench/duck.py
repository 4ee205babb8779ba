"""Runs each line of its input in DuckDB, and prints the seconds that it took and its rows."""

import json
import sys
import time

import duckdb

database = duckdb.connect()
database.execute(
    "SET enable_progress_bar = false; SET parquet_metadata_cache = true; SET TimeZone = 'UTC'"
)
for line in sys.stdin:
    started = time.perf_counter()
    rows = database.execute(line).fetchall()
    print(json.dumps([time.perf_counter() - started, rows]), flush=True)
