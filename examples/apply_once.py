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
    CREATE TABLE IF NOT EXISTS applied (record TEXT PRIMARY KEY);
""")
ADD = """
    INSERT INTO accounts VALUES (?, ?)
    ON CONFLICT DO UPDATE SET balance = balance + excluded.balance
"""


def apply_once(record: dict[str, Any]) -> None:
    # The timestamp tells the records of a stream that was made again from the old ones.
    name = "{stream}:{partition}:{offset}:{timestamp}".format_map(record)
    with database:
        noted = database.execute("INSERT OR IGNORE INTO applied VALUES (?)", [name])
        if noted.rowcount == 1:
            amount = json.loads(record["value"])["amount"]
            database.execute(ADD, [record["key"], amount])


for line in sys.stdin:
    record = json.loads(line)
    apply_once(record)
    print(json.dumps({"ack": record["id"]}), flush=True)
