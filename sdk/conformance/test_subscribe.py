"""Reading in order, and cursors."""

from drivers import Driver
from servers import Json, Server, b64, wait_until


def offsets(records: list[Json]) -> list[int]:
    return [record["offset"] for record in records]


def test_a_position_a_partition_and_a_key_narrow_what_is_read(driver: Driver, server: Server) -> None:
    server.call("Streams/CreateStream", stream="s", partitions=2)
    for partition in range(2):
        server.call("Streams/Produce", stream="s", partition=partition, records=[{"key": b64(key)} for key in "abab"])
    read = driver.begin("subscribe", from_="end-1").read_the_rest()
    assert sorted((record["partition"], record["offset"]) for record in read) == [(0, 3), (1, 3)]
    read = driver.begin("subscribe", partition=1, key=b64("a")).read_the_rest()
    assert [(record["partition"], record["offset"]) for record in read] == [(1, 0), (1, 2)]


def test_a_subscription_goes_on_through_a_restart_and_its_cursor_resumes(driver: Driver, server: Server) -> None:
    server.produce("abc")
    reader = driver.begin("subscribe", cursor="c", drain=False)
    for offset in range(6):
        assert reader.record()["offset"] == offset
        if offset == 2:
            server.kill()
            server.start()
            server.produce("defgh")
        reader.send(next=True) if offset < 5 else reader.send(stop=True)
    assert reader.done() == {}
    assert server.cursor() == 6

    assert offsets(driver.begin("subscribe", cursor="c").read_the_rest()) == [6, 7]
    assert server.cursor() == 8


def test_the_cursor_follows_by_itself_but_never_passes_an_unfinished_record(driver: Driver, server: Server) -> None:
    server.produce("ab")
    reader = driver.begin("subscribe", cursor="c", drain=False)
    for _ in range(2):
        reader.record()
        reader.send(next=True)
    wait_until(lambda: server.cursor() == 2, "the cursor follows")
    server.produce("cd")
    reader.record()
    reader.expect_silence(0.3)
    reader.kill()
    assert server.cursor() == 2


def test_a_drain_keeps_its_end_through_a_restart(driver: Driver, server: Server) -> None:
    server.produce("ab")
    reader = driver.begin("subscribe", cursor="c", key=b64("a"))
    assert reader.record()["offset"] == 0
    server.kill()
    server.start()
    server.produce("a")
    reader.send(next=True)
    assert reader.read_the_rest() == []
    assert server.cursor() == 2


def test_a_cursor_only_moves_forward_within_its_partition(driver: Driver, server: Server) -> None:
    server.call("Streams/CreateStream", stream="s", partitions=2)
    server.call("Streams/Produce", stream="s", partition=1, records=[{}] * 3)
    driver.defaults |= {"id": "c", "partition": 1}
    assert driver.run("cursor", action="set", offset=0) == {"offset": 0}
    assert driver.run("cursor", action="get") == {"offset": 0}
    assert driver.run("cursor", action="set", offset=2) == {"offset": 2}
    assert driver.run("cursor", action="set", offset=1) == {"offset": 2}
    assert driver.error("cursor", action="set", offset=4)["reason"] == "INVALID_CURSOR_OFFSET"
    assert (server.cursor(0), server.cursor(1)) == (-1, 2)
    driver.run("cursor", action="delete")
    assert driver.run("cursor", action="get") == {"offset": None}
