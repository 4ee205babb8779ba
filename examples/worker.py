"""A whole worker: one record a line in, one reply a line out."""

import json
import sys

for line in sys.stdin:
    record = json.loads(line)
    order = json.loads(record["value"])
    try:
        total = float(order["total"])
    except ValueError as error:
        reply = {"hold": record["id"], "error": str(error)}
    else:
        print(f"billed {record['key']} {total:.2f}", file=sys.stderr)
        reply = {"ack": record["id"]}
    print(json.dumps(reply), flush=True)
