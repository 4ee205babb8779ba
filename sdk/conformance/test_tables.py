"""SQL, lookups and freshness."""

import json
from decimal import Decimal

import pytest

from drivers import Driver
from servers import Server, b64
from stand_in import StandIn
from weirgate._proto.tables_pb2 import LookupResponse

BIGGEST = 2**63 - 1


@pytest.fixture(autouse=True)
def table(server: Server) -> None:
    server.produce_rows(
        [
            ("a", '{"name": "old", "n": 1}'),
            ("a", f'{{"name": "O\'Brien €", "n": {BIGGEST}, "total": 12345678901234567890.12, "ok": true}}'),
            ("b", f'{{"name": "b", "n": {BIGGEST - 1}, "total": 0.1, "ok": false}}'),
        ]
    )
    columns = "name TEXT, n BIGINT, total DECIMAL(22,2), ok BOOLEAN"
    server.call("Tables/CreateTable", table="t", stream="s", upsert=True, columns=columns)


def test_parameters_big_integers_and_decimals_are_exact(driver: Driver) -> None:
    sql = "SELECT n, total, nullif(name, name) AS nothing FROM t WHERE name = $1 AND n = $2 AND ok = $3 AND total > $4"
    answer = driver.run("sql", sql=f"{sql} AND $5 IS NULL", params=["O'Brien €", BIGGEST, True, 0.5, None])
    types = [("n", "BIGINT"), ("total", "DECIMAL(22,2)"), ("nothing", "TEXT")]
    assert [(column["name"], column["type"]) for column in answer["columns"]] == types
    [row] = answer["rows"]
    assert (row["n"], Decimal(row["total"]), row["nothing"]) == (BIGGEST, Decimal("12345678901234567890.12"), None)
    # A double cannot tell these two apart.
    assert driver.run("sql", sql="SELECT name FROM t WHERE n = $1", params=[BIGGEST - 1])["rows"] == [{"name": "b"}]


def test_an_answer_may_have_no_rows_or_many_messages(driver: Driver) -> None:
    nothing = driver.run("sql", sql="SELECT name FROM t WHERE n < 0")
    assert (nothing["rows"], nothing["columns"]) == ([], [{"name": "name", "type": "TEXT"}])
    many = driver.run("sql", sql="SELECT value FROM generate_series(1, 50000) ORDER BY 1")
    assert [row["value"] for row in many["rows"]] == list(range(1, 50_001))


def test_a_query_that_fails_after_its_first_rows_is_an_error(driver: Driver) -> None:
    error = driver.error("sql", sql="SELECT 1 / (50000 - value) AS q FROM generate_series(1, 50000)")
    assert error["reason"] == "INVALID_ARGUMENT"


def test_a_lookup_gives_a_row_or_null_for_each_key(driver: Driver) -> None:
    answer = driver.run("get", table="t", keys=[b64("b"), b64("missing"), b64("a")])
    assert [row and row["n"] for row in answer["rows"]] == [BIGGEST - 1, None, BIGGEST]
    assert answer["freshness"]["tables"] == ["t"]


def test_an_answer_takes_in_a_mark_and_says_how_fresh_it_is(driver: Driver) -> None:
    mark = driver.run("produce", records=[{"key": b64("a"), "value": None}])["mark"]
    answer = driver.run("sql", sql="SELECT name FROM t", staleness_ms=60_000, after=mark)
    assert answer["rows"] == [{"name": "b"}]
    freshness = answer["freshness"]
    assert (freshness["mark"], freshness["lag"], freshness["tables"]) == (mark, 0, ["t"])
    assert 0 <= freshness["staleness_ms"] <= 60_000


def test_a_bound_that_is_not_met_is_too_stale(driver: Driver, server: Server) -> None:
    server.call("Tables/Query", sql="SELECT * FROM t")
    server.call("Tables/PauseTable", table="t")
    mark = server.produce_rows([("c", "{}"), ("d", "{}")])
    driver.defaults["wait_ms"] = 100
    count = "SELECT count(*) AS n FROM t"
    assert driver.error("sql", sql=count, staleness_ms=0)["reason"] == "TOO_STALE"
    assert driver.error("sql", sql=count, max_lag=0)["reason"] == "TOO_STALE"
    assert driver.error("get", table="t", keys=[b64("a")], staleness_ms=-1, after=mark)["reason"] == "TOO_STALE"
    driver.defaults["wait_ms"] = 5000
    assert driver.run("sql", sql=count, max_lag=2)["rows"] == [{"n": 2}]
    assert driver.run("sql", sql=count, staleness_ms=-1)["rows"] == [{"n": 2}]


def test_doubles_that_are_not_finite_keep_their_values(driver: Driver, server: Server) -> None:
    row = {"x": "Infinity", "word": "NaN", "list": [1.5, "-Infinity", None], "nest": {"a": "NaN", "b c": ["Infinity"]}}
    server.produce_rows([("k", json.dumps(row))], stream="odd")
    columns = 'x DOUBLE, word TEXT, list DOUBLE[], nest STRUCT(a DOUBLE, "b c" DOUBLE[])'
    server.call("Tables/CreateTable", table="odd", stream="odd", upsert=True, columns=columns)
    assert driver.run("get", table="odd", keys=[b64("k")])["rows"] == [row]
    answer = driver.run("sql", sql="SELECT *, -x AS negated, x - x AS undefined FROM odd")
    assert answer["rows"] == [row | {"negated": "-Infinity", "undefined": "NaN"}]


def test_an_answer_with_a_reject_is_not_complete_until_that_is_dismissed(driver: Driver, server: Server) -> None:
    def check(*, rejected: int, complete: bool) -> None:
        query = driver.run("sql", sql="SELECT name FROM t WHERE name = 'b'")
        for answer in (query, driver.run("get", table="t", keys=[b64("b")])):
            assert [row["name"] for row in answer["rows"]] == ["b"]
            assert (answer["freshness"]["rejected"], answer["freshness"]["complete"]) == (rejected, complete)

    check(rejected=0, complete=True)
    server.produce_rows([("c", '{"n": "many"}')])
    check(rejected=1, complete=False)
    server.call("Tables/DismissRejects", table="t")
    check(rejected=0, complete=True)


@pytest.mark.parametrize("missing", [0, 3])
def test_an_older_servers_answer_is_complete_if_nothing_is_missing(
    driver: Driver, server: Server, missing: int
) -> None:
    def as_older(encoded: bytes) -> bytes:
        response = LookupResponse.FromString(encoded)
        response.freshness.ClearField("complete")
        response.freshness.missing = missing
        return response.SerializeToString()

    with StandIn(server) as older:
        older.edits["Tables/Lookup"] = as_older
        answer = driver.run("get", servers=older.url, table="t", keys=[b64("b")])
    assert answer["freshness"]["complete"] is (missing == 0)


def test_a_lookup_of_a_rejected_key_fails_and_is_not_made_again(driver: Driver, server: Server) -> None:
    server.produce_rows([("a", '{"n": "many"}')])
    with StandIn(server) as node:
        error = driver.error("get", servers=node.url, table="t", keys=[b64("b"), b64("a")])
        assert (error["reason"], node.calls["Tables/Lookup"]) == ("REJECTED", 1)
    assert driver.run("get", table="t", keys=[b64("missing")])["rows"] == [None]
    server.produce_rows([("a", '{"n": 7}')])
    assert driver.run("get", table="t", keys=[b64("a")])["rows"][0]["n"] == 7
