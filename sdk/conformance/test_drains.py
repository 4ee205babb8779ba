"""A drain that did not finish never looks like one that did."""

from drivers import Driver
from proxies import Relay
from servers import Server, wait_until


def fill(server: Server, last_value: str = "") -> None:
    """Writes 20 records of one key, which `remove_old_records` removes."""
    for _ in range(19):
        server.produce_rows([("a", "x" * 100_000)])
    server.produce_rows([("a", last_value)])


def remove_old_records(server: Server) -> None:
    server.call("Streams/UpdateStream", stream="s", settings={"max_age_ms": 1000})

    def start() -> int:
        return int(server.call("Streams/GetStream", stream="s")[0]["partitions"][0].get("start", 0))

    wait_until(lambda: start() == 20, "retention has removed the records")
    # Or the server could still give them out of its memory.
    server.kill()
    server.start()


def test_a_stopped_drain_is_unfinished_and_keeps_its_counts(driver: Driver, server: Server) -> None:
    server.produce("abc")
    worker = driver.begin("work")
    worker.answer(worker.start(), "reject", error="never")
    last = worker.start()
    wait_until(lambda: server.group()["dead"] == 1, "the dead letter is written")
    worker.send(stop=True)
    worker.expect_silence(0.3)
    worker.answer(last, "hold", error="ask a person")
    error = worker.expect("error")
    assert error["reason"] == "UNFINISHED" and "stopped" in error["error"]
    assert error["drained"] == {"held": 1, "dead": 1, "lost": 0}


def test_a_drain_that_retention_overtook_is_unfinished(driver: Driver, server: Server) -> None:
    fill(server)
    worker = driver.begin("work")
    first = worker.start()
    remove_old_records(server)
    worker.answer(first)
    while "start" in (message := worker.expect("start", "error")):
        worker.answer(message["start"])
    assert message["reason"] == "UNFINISHED" and "retention" in message["error"]
    assert message["drained"]["lost"] == server.group()["lost"] > 0
    # The next drain answers only for what is lost while it runs.
    assert driver.run("work") == {"held": 0, "dead": 0}


def test_a_subscriptions_drain_that_retention_overtook_fails(driver: Driver, server: Server) -> None:
    fill(server, last_value="freezes-here")
    with Relay(server, "freeze", at=b"freezes-here") as relay:
        reader = driver.begin("subscribe", servers=relay.url)
        for _ in range(20):
            reader.send(next=True)
        wait_until(lambda: relay.faults, "the last record is held back")
        remove_old_records(server)
        relay.thaw()
        while "record" in (message := reader.expect("record", "error")):
            assert message["record"]["offset"] < 19
    assert message["reason"] == "OFFSET_OUT_OF_RANGE" and "retention" in message["error"]
