"""Records keep every byte, on their way in and out."""

import time

from drivers import Driver
from servers import Json, Server, b64

EVERY_BYTE = b64(bytes(range(256)))
ODD_RECORDS: list[Json] = [
    {"key": None, "value": None, "headers": [], "timestamp": 1},
    {"key": "", "value": "", "headers": [["empty", ""]], "timestamp": 0},
    {"key": EVERY_BYTE, "value": EVERY_BYTE, "headers": [["é", EVERY_BYTE]], "timestamp": 1769850000123},
    {"key": b64("k"), "value": None, "headers": [["a", b64("1")], ["b", None], ["a", b64("2")]], "timestamp": 5},
]
AS_READ = [
    {"stream": "s", "partition": 0, "offset": at, "attempt": 1, "redriven": False, **record}
    for at, record in enumerate(ODD_RECORDS)
]


def test_null_empty_and_binary_bytes_and_repeated_headers_are_kept(driver: Driver, server: Server) -> None:
    assert driver.run("produce", records=ODD_RECORDS)["records"] == 4
    stored = [(record.get("key"), record.get("value")) for record in server.records()]
    assert stored == [(record["key"], record["value"]) for record in ODD_RECORDS]

    assert driver.begin("subscribe").read_the_rest() == AS_READ
    worker = driver.begin("work", order="partition")
    worker.ack_the_rest()
    assert [start.record for start in worker.starts] == AS_READ


def test_a_record_with_no_timestamp_gets_the_time(driver: Driver, server: Server) -> None:
    before = int(time.time() * 1000)
    driver.run("produce", records=[{}])
    assert before <= int(server.records()[0]["timestamp"]) <= time.time() * 1000


def test_more_than_a_message_is_written_in_order_under_one_mark(driver: Driver, server: Server) -> None:
    driver.run("create_stream", partitions=3)
    # The last request has only one key, so its own mark lacks a partition.
    records = [{"key": b64(key), "value": b64(bytes([at]) * 1_000_000)} for at, key in enumerate("cd" + "a" * 16)]
    produced = driver.run("produce", records=records)

    assert produced["records"] == 18
    partitions = server.call("Streams/GetStream", stream="s")[0]["partitions"]
    ends = {(part.get("partition", 0), int(part.get("end", 0))) for part in partitions}
    marked = {(int(place.split(":")[1]), int(place.split(":")[2]) + 1) for place in produced["mark"].split(",")}
    assert marked == {(partition, end) for partition, end in ends if end} and len(marked) > 1
    read = driver.begin("subscribe", key=b64("a")).read_the_rest()
    is_same = [record["value"] for record in read] == [record["value"] for record in records[2:]]
    assert is_same


def test_a_record_may_have_4_mib_and_no_more(driver: Driver) -> None:
    largest = b64(b"x" * (4 << 20))
    driver.run("produce", records=[{"value": largest}])
    assert driver.error("produce", records=[{"key": b64("k"), "value": largest}])["reason"] == "TOO_LARGE"

    worker = driver.begin("work")
    worker.ack_the_rest()
    assert [start.record["value"] == largest for start in worker.starts] == [True]
