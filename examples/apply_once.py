"""A worker that adds each record's amount to its key's balance once, however often the record runs.

The balance and the note of what has been applied change in one transaction.
"""

import json
import sqlite3
import sys
from typing import Any

database = sqlite3.connect("accounts.db", timeout=30)
database.executescript("""
    CREATE TABLE IF NOT EXISTS accounts (key TEXT PRIMARY KEY, balance INTEGER NOT NULL);
    CREATE TABLE IF NOT EXISTS applied (part INTEGER, position INTEGER, PRIMARY KEY (part, position));
""")


def apply_once(record: dict[str, Any]) -> None:
    with database:
        place = (record["partition"], record["offset"])
        is_new = database.execute("INSERT OR IGNORE INTO applied VALUES (?, ?)", place).rowcount == 1
        if is_new:
            database.execute(
                "INSERT INTO accounts VALUES (?, ?) ON CONFLICT DO UPDATE SET balance = balance + excluded.balance",
                (record["key"], json.loads(record["value"])["amount"]),
            )


for line in sys.stdin:
    record = json.loads(line)
    apply_once(record)
    print(json.dumps({"ack": record["id"]}), flush=True)
