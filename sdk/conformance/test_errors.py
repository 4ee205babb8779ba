"""Each failure has its stable reason, and a text that names the cause."""

from drivers import Driver
from servers import Json, Server, wait_until

CASES: list[tuple[str, Json, str, str]] = [
    ("create_stream", {"partitions": 1}, "STREAM_EXISTS", "s"),
    ("produce", {"stream": "no spaces", "records": [{}]}, "INVALID_ARGUMENT", "no spaces"),
    ("produce", {"servers": "ftp://127.0.0.1:1", "records": [{}]}, "INVALID_ARGUMENT", "ftp://"),
    ("subscribe", {"stream": "absent"}, "NO_SUCH_STREAM", "absent"),
    ("subscribe", {"partition": 7}, "NO_SUCH_PARTITION", "7"),
    ("work", {"order": "none"}, "ORDER_DIFFERS", "order"),
    ("work", {"concurrency": 0}, "INVALID_ARGUMENT", "concurrency"),
    ("sql", {"sql": "SELECT * FROM absent"}, "NO_SUCH_TABLE", "absent"),
]


def test_reasons(driver: Driver, server: Server) -> None:
    server.produce("a")
    server.call("Groups/CreateGroup", stream="s", group="g")
    for op, fields, reason, named in CASES:
        error = driver.error(op, **fields)
        assert error["reason"] == reason and named in error["error"], (op, fields)


def test_with_no_server_a_call_is_unavailable(driver: Driver, dead_url: str) -> None:
    error = driver.error("produce", servers=dead_url, records=[{}])
    assert error["reason"] == "UNAVAILABLE" and dead_url.removeprefix("http://") in error["error"]


def test_a_query_whose_only_server_dies_is_interrupted(driver: Driver, server: Server) -> None:
    waiting = driver.begin("sql", sql="SELECT value FROM generate_series(1, 1000000000000) WHERE value % 1000 = 1001")
    used = server.cpu_seconds()
    wait_until(lambda: server.cpu_seconds() > used + 0.1, "the query runs")
    server.kill()
    assert waiting.expect("error")["reason"] == "INTERRUPTED"


def test_a_list_that_mixes_tls_and_plain_servers_is_refused(driver: Driver, server: Server, dead_url: str) -> None:
    servers = f"{dead_url.replace('http:', 'https:')},{server.url}"
    assert driver.error("produce", servers=servers, records=[{}])["reason"] == "INVALID_ARGUMENT"


def test_work_ends_when_its_group_is_deleted(driver: Driver, server: Server) -> None:
    server.produce("a")
    worker = driver.begin("work", drain=False)
    worker.answer(worker.start())
    wait_until(lambda: server.group()["lag"] == 0, "the record is acked")
    server.call("Groups/DeleteGroup", stream="s", group="g")
    assert worker.expect("error")["reason"] == "NO_SUCH_GROUP"


def test_a_subscription_ends_when_its_stream_is_deleted(driver: Driver, server: Server) -> None:
    server.produce("a")
    reader = driver.begin("subscribe", drain=False)
    reader.record()
    server.call("Streams/DeleteStream", stream="s")
    server.produce("abc")
    reader.send(next=True)
    assert reader.expect("error")["reason"] == "NO_SUCH_STREAM"
