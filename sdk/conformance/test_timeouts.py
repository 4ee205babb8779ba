"""Handlers that give no answer. Those that cannot be stopped at all are in each SDK's own tests."""

from drivers import Driver
from servers import Server, wait_until


def test_a_hung_handler_fails_its_attempt_and_other_keys_go_on(driver: Driver, server: Server) -> None:
    server.produce("aab")
    worker = driver.begin("work", timeout_ms=1500, attempts=1)
    hung = worker.start()
    # The next start may overtake the news that the handler was stopped.
    messages = worker.expect("cancelled", "start") | worker.expect("cancelled", "start")
    assert messages["cancelled"] == hung.id
    assert messages["start"].key == "b" and messages["start"].at - hung.at > 1
    worker.answer(messages["start"])
    assert worker.done() == {"held": 1, "dead": 0}

    [held] = server.group()["top_keys"]
    assert held["error"] == "the handler gave no answer within the timeout of 1s 500ms"
    # Only after a crash is a held key not tried again unaided.
    assert held.get("retry_in_ms") is None


def test_a_record_that_timed_out_runs_again(driver: Driver, server: Server) -> None:
    server.produce("aa")
    worker = driver.begin("work", timeout_ms=1000, backoff_ms=1)
    hung = worker.start()
    assert worker.expect("cancelled")["cancelled"] == hung.id
    worker.ack_the_rest()
    assert worker.history() == [(0, 1), (0, 2), (1, 1)]


def test_each_record_has_the_whole_timeout(driver: Driver, server: Server) -> None:
    server.produce("a" * 60)
    worker = driver.begin("work", timeout_ms=1500)
    for start in worker.starts_until_done():
        # So far in, they are in one run.
        if start.offset in (40, 41, 42):
            worker.expect_silence(0.6)
        worker.answer(start)
    worker.assert_each_ran_once_in_key_order(60)


def test_a_stop_waits_for_a_hung_handler_only_until_its_timeout(driver: Driver, server: Server) -> None:
    server.produce("a")
    worker = driver.begin("work", drain=False, timeout_ms=1000, attempts=1)
    worker.start()
    worker.send(stop=True)
    worker.expect("cancelled")
    assert worker.done() == {}
    wait_until(lambda: server.group()["held"] == 1, "the attempt has failed")
