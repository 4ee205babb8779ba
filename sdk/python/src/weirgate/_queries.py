"""Asks for the rows of tables."""

import json
import numbers
from collections.abc import Iterable, Sequence
from datetime import date, time
from decimal import Decimal
from typing import Any, Literal
from uuid import UUID

from ._arguments import Duration, as_bytes, millis, natural, refuse_lone
from ._connection import Connection
from ._errors import invalid
from ._proto.tables_pb2 import Bound, LookupRequest, LookupResponse, QueryRequest, QueryResponse
from ._results import Result

Parameter = str | bytes | int | float | Decimal | date | time | UUID | None
Staleness = Duration | Literal["any", "low", "medium", "high"]


def bound(staleness: Staleness | None, max_lag: int | None, after: str | None, wait: Duration | None) -> Bound:
    return Bound(
        staleness=staleness if isinstance(staleness, str | None) else f"{millis(staleness, 'staleness')}ms",
        max_lag=natural(max_lag, "max_lag", bits=64),
        after=after,
        wait_ms=millis(wait, "wait"),
    )


async def query(
    connection: Connection, sql: str, params: Sequence[Parameter], bound: Bound, timeout: Duration | None
) -> Result[dict[str, Any]]:
    refuse_lone(params, "params")
    request = QueryRequest(sql=sql, params=map(_as_json, params), bound=bound, timeout_ms=millis(timeout, "timeout"))
    responses = await connection.collect("Tables/Query", request, QueryResponse)
    columns, freshness = responses[0].columns, responses[0].freshness
    # Each response is let go as its rows are copied out, so that the answer is never in memory twice.
    chunks = [responses.pop().rows for _ in range(len(responses))]
    chunks.reverse()
    return Result(columns, freshness, chunks)


async def lookup(
    connection: Connection, table: str, keys: Iterable[bytes | str], bound: Bound
) -> Result[dict[str, Any] | None]:
    refuse_lone(keys, "keys")
    request = LookupRequest(table=table, keys=[as_bytes(key) or b"" for key in keys], bound=bound)
    response = await connection.call("Tables/Lookup", request, LookupResponse)
    lines = "".join((row.rstrip("\n") or "null") + "\n" for row in response.rows)
    return Result(response.columns, response.freshness, [lines])


def _as_json(param: object) -> str:
    if isinstance(param, date | time):
        param = param.isoformat()
    if isinstance(param, UUID):
        param = str(param)
    if isinstance(param, bytes | bytearray | memoryview):
        # The server reads this form as bytes where the parameter is compared with BYTES.
        param = "\\x" + param.hex()
    if isinstance(param, str | bool | None):
        return json.dumps(param)
    if isinstance(param, numbers.Integral):
        return str(int(param))
    if isinstance(param, Decimal | numbers.Real):
        text = str(param if isinstance(param, Decimal) else float(param))
        if not Decimal(text).is_finite():
            raise invalid(f"a parameter is {text}; give a finite number")
        return text
    raise TypeError(
        f"a parameter must be text, bytes, a number, a date, a time, a UUID or None, not {type(param).__name__}"
    )
