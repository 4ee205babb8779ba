"""Runs the SQL of each request in ClickHouse, and answers with the seconds that it took and the text of its result."""

import json
import sys
import time

from chdb.session import Session

session = Session()  # type: ignore[no-untyped-call]
for line in sys.stdin:
    sql = json.loads(line)["sql"]
    started = time.perf_counter()
    result = session.query(sql, "TabSeparated")  # type: ignore[no-untyped-call]
    seconds = time.perf_counter() - started
    print(json.dumps({"seconds": seconds, "text": str(result).strip()}), flush=True)
