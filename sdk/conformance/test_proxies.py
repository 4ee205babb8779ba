"""Load balancers: what they are told of each call, and what is made of their own answers."""

from pathlib import Path

import pytest

from drivers import Driver
from proxies import OldWebServer, WebServer
from servers import Server, make_certificate


@pytest.mark.parametrize("scheme", ["http", "https"])
def test_a_call_names_the_server_that_it_goes_to(driver: Driver, tmp_path: Path, dead_url: str, scheme: str) -> None:
    certificate = make_certificate(tmp_path, "server") if scheme == "https" else None
    if certificate:
        driver.defaults["tls_ca"] = str(certificate)
    with WebServer(404, certificate) as second:
        driver.error("produce", servers=f"{dead_url.replace('http', scheme)},{second.url}", records=[{}])
    assert "/weirgate.v1.Streams/Produce" in {request[":path"] for request in second.requests}
    assert {(request[":scheme"], request[":authority"]) for request in second.requests} == {(scheme, second.address)}


@pytest.mark.parametrize(
    ("status", "reasons"),
    [
        (200, {"INTERRUPTED"}),
        (401, {"UNAUTHENTICATED"}),
        (404, {"UNAVAILABLE"}),
        # A client that probes a server first knows that it sent nothing.
        (502, {"INTERRUPTED", "UNAVAILABLE"}),
    ],
)
def test_a_plain_http_answer_is_not_taken_for_weirgates(driver: Driver, status: int, reasons: set[str]) -> None:
    with WebServer(status) as proxy:
        single = driver.error("cursor", servers=proxy.url, action="get", id="c")
        streamed = driver.error("sql", servers=proxy.url, sql="SELECT 1")
    for error in (single, streamed):
        assert "not weirgate" in error["error"] and "proxy" in error["error"] and "upgrade" not in error["error"]
    # Python's gRPC sometimes loses the status of a call that streams.
    assert single["reason"] in reasons
    assert status == 200 or f"HTTP {status}" in single["error"]


def test_a_server_of_http_1_is_not_taken_for_weirgate(driver: Driver) -> None:
    with OldWebServer() as proxy:
        error = driver.error("produce", servers=proxy.url, records=[{}])
    assert error["reason"] == "UNAVAILABLE"
    assert "not weirgate" in error["error"] and "HTTP/2" in error["error"]


def test_a_produce_that_a_proxy_may_have_passed_on_is_not_made_again(driver: Driver) -> None:
    with WebServer(502) as proxy:
        error = driver.error("produce", servers=proxy.url, records=[{}])
    sent = [request for request in proxy.requests if request[":path"].endswith("/Produce")]
    assert (len(sent), error["reason"]) in [(0, "UNAVAILABLE"), (1, "INTERRUPTED")]


@pytest.mark.parametrize("status", [404, 502])
def test_a_proxy_with_no_server_behind_it_is_passed_over(driver: Driver, server: Server, status: int) -> None:
    with WebServer(status) as proxy:
        answer = driver.run("sql", servers=f"{proxy.url},{server.url}", sql="SELECT 1 AS one")
    assert proxy.requests and answer["rows"] == [{"one": 1}]
