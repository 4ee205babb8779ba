"""Which calls are made again when their connection breaks, and what a write that broke off says."""

import pytest

from drivers import Driver
from proxies import Relay
from servers import Json, Server, b64

# The relay breaks the call that has this name in it.
MARKER = "breaks-here"

SAFE_CALLS: dict[str, tuple[str, Json, Json]] = {
    "query": ("sql", {"sql": f"SELECT '{MARKER}' AS name"}, {"rows": [{"name": MARKER}]}),
    "lookup": ("get", {"table": "t", "keys": [b64(MARKER)]}, {"rows": [None]}),
    "get-cursor": ("cursor", {"action": "get", "id": MARKER}, {"offset": None}),
    "set-cursor": ("cursor", {"action": "set", "id": MARKER, "offset": 1}, {"offset": 1}),
    "join-group": ("work", {"group": MARKER, "from": "end"}, {"held": 0, "dead": 0}),
    "subscribe": ("subscribe", {"cursor": MARKER, "from": "end"}, {}),
}
UNSAFE_CALLS: dict[str, tuple[str, Json]] = {
    "produce": ("produce", {"records": [{"value": b64(MARKER)}]}),
    "create-stream": ("create_stream", {"stream": MARKER, "partitions": 1}),
    "delete-cursor": ("cursor", {"action": "delete", "id": MARKER}),
}


@pytest.mark.parametrize("call", SAFE_CALLS)
def test_a_safe_call_is_made_again_on_the_next_server(driver: Driver, server: Server, call: str) -> None:
    op, fields, expected = SAFE_CALLS[call]
    server.produce_rows([("a", '{"n": 1}')])
    server.call("Tables/CreateTable", table="t", stream="s", upsert=True, columns="n BIGINT")
    with Relay(server, "die", at=MARKER.encode()) as first:
        result = driver.run(op, servers=f"{first.url},{server.url}", **fields)
    assert first.faults == 1
    assert {name: result[name] for name in expected} == expected


def test_a_query_is_made_again_when_its_server_freezes(driver: Driver, server: Server) -> None:
    op, fields, expected = SAFE_CALLS["query"]
    with Relay(server, "freeze", at=MARKER.encode()) as first:
        query = driver.begin(op, servers=f"{first.url},{server.url}", **fields)
        # A client may take 15 seconds to give a silent server up.
        assert query.expect("done", patience=40)["done"]["rows"] == expected["rows"]
    assert first.faults == 1


def test_a_query_that_is_cut_off_half_way_gives_each_row_once(driver: Driver, server: Server) -> None:
    sql = "SELECT value, repeat('x', 100) AS padding FROM generate_series(1, 60000)"
    with Relay(server, "die", at=b'"value":50000,') as first:
        rows = driver.run("sql", servers=f"{first.url},{server.url}", sql=sql)["rows"]
    assert first.faults == 1
    is_whole = sorted(row["value"] for row in rows) == list(range(1, 60_001))
    assert is_whole


def test_a_call_that_always_breaks_is_given_up(driver: Driver, server: Server) -> None:
    op, fields, _ = SAFE_CALLS["query"]
    with Relay(server, "cut", at=MARKER.encode()) as relay:
        assert driver.error(op, servers=relay.url, **fields)["reason"] == "INTERRUPTED"
    assert 2 <= relay.faults <= 10


def test_a_call_in_doubt_stays_so_when_no_server_is_left(driver: Driver, server: Server) -> None:
    op, fields, _ = SAFE_CALLS["set-cursor"]
    with Relay(server, "die", at=MARKER.encode()) as relay:
        assert driver.error(op, servers=relay.url, **fields)["reason"] == "INTERRUPTED"


@pytest.mark.parametrize("call", UNSAFE_CALLS)
def test_an_unsafe_call_in_doubt_is_not_made_again(driver: Driver, server: Server, call: str) -> None:
    op, fields = UNSAFE_CALLS[call]
    server.produce("a")
    with Relay(server, "cut", at=MARKER.encode()) as first:
        assert driver.error(op, servers=f"{first.url},{server.url}", **fields)["reason"] == "INTERRUPTED"
    assert first.faults == 1


def test_a_produce_that_breaks_off_says_how_much_was_written(driver: Driver, server: Server) -> None:
    records = [{"value": b64(bytes(1 << 20))}] * 3 + [{"value": b64(MARKER)}]
    with Relay(server, "die", at=MARKER.encode()) as relay:
        error = driver.error("produce", servers=relay.url, records=records)
    assert error["reason"] == "PARTLY_WRITTEN"
    assert "first 3 records" in error["error"] and "INTERRUPTED" in error["error"]
    assert error["written"] == len(server.records()) == 3


@pytest.mark.parametrize("headers", [0, 1])
def test_a_late_record_that_is_too_large_stops_the_whole_produce(driver: Driver, server: Server, headers: int) -> None:
    # A header counts for 8 bytes more than its name and value.
    too_large = {"value": b64(bytes((4 << 20) + 1 - 9 * headers)), "headers": [["h", None]] * headers}
    server.call("Streams/CreateStream", stream="s")
    error = driver.error("produce", records=[{"value": b64(bytes(1 << 20))}] * 2 + [too_large])
    assert error["reason"] == "TOO_LARGE"
    assert len(server.records()) == 0
