"""Tokens and TLS."""

from pathlib import Path

from drivers import Driver
from proxies import WebServer
from servers import Server, make_certificate

ALL_RIGHTS, READ_ONLY, UNKNOWN = "secret-with-all-rights", "secret-that-only-reads", "secret-that-nobody-has"
TOKENS = f"""
[[token]]
name = "app"
secret = "{ALL_RIGHTS}"
roles = ["read", "write", "work", "admin"]

[[token]]
name = "viewer"
secret = "{READ_ONLY}"
roles = ["read"]
"""


def test_every_kind_of_call_carries_the_token_over_tls(driver: Driver, tmp_path: Path, dead_url: str) -> None:
    certificate = make_certificate(tmp_path, "server")
    with Server(tmp_path / "guarded", tokens=TOKENS, certificate=certificate) as server:
        servers = f"{dead_url.replace('http', 'https')},{server.url}"
        driver.defaults = {"servers": servers, "token": ALL_RIGHTS, "tls_ca": str(certificate)}
        driver.run("produce", records=[{}])
        assert len(driver.begin("subscribe", cursor="c").read_the_rest()) == 1
        assert driver.run("sql", sql="SELECT 1 AS one")["rows"] == [{"one": 1}]
        worker = driver.begin("work")
        start = worker.start()
        server.kill()
        server.start()
        worker.answer(start)
        assert worker.done() == {"held": 0, "dead": 0}


def test_a_missing_token_a_wrong_one_and_a_missing_right_are_refused(driver: Driver, tmp_path: Path) -> None:
    with Server(tmp_path / "guarded", tokens=TOKENS) as server:
        driver.defaults["servers"] = server.url
        driver.run("produce", records=[{}], token=ALL_RIGHTS)
        errors = [
            driver.error("produce", records=[{}]),
            driver.error("subscribe", token=UNKNOWN),
            driver.error("produce", records=[{}], token=READ_ONLY),
            driver.error("work", token=READ_ONLY),
            driver.error("subscribe", token="secret-with\na-line-break"),
        ]
        reasons = ["UNAUTHENTICATED"] * 2 + ["PERMISSION_DENIED"] * 2 + ["INVALID_ARGUMENT"]
        assert [error["reason"] for error in errors] == reasons
        assert not any("secret-" in error["error"] for error in errors)
        assert len(driver.begin("subscribe", token=READ_ONLY).read_the_rest()) == 1


def test_a_certificate_must_be_trusted_and_name_its_server(driver: Driver, tmp_path: Path) -> None:
    certificate, other = make_certificate(tmp_path, "server"), make_certificate(tmp_path, "other", "DNS:other.invalid")
    with (
        Server(tmp_path / "a", certificate=certificate) as server,
        Server(tmp_path / "b", certificate=other) as misnamed,
    ):
        errors = [
            driver.error("produce", records=[{}], servers=server.url),
            driver.error("produce", records=[{}], servers=server.url, tls_ca=str(other)),
            driver.error("produce", records=[{}], servers=misnamed.url, tls_ca=str(other)),
        ]
        assert [error["reason"] for error in errors] == ["UNAVAILABLE"] * 3
        assert all("certificate" in error["error"] for error in errors)
        missing = driver.error("produce", records=[{}], servers=server.url, tls_ca=str(tmp_path / "missing.pem"))
        assert missing["reason"] == "INVALID_ARGUMENT" and "missing.pem" in missing["error"]


def test_with_a_ca_an_address_with_no_scheme_means_tls(driver: Driver, tmp_path: Path) -> None:
    certificate = make_certificate(tmp_path, "server")
    driver.defaults |= {"token": ALL_RIGHTS, "tls_ca": str(certificate)}
    with WebServer(404) as plain:
        assert driver.error("produce", records=[{}], servers=plain.address)["reason"] == "UNAVAILABLE"
    assert plain.requests == []
    with Server(tmp_path / "guarded", tokens=TOKENS, certificate=certificate) as server:
        assert driver.run("produce", records=[{}], servers=server.url.removeprefix("https://"))["records"] == 1


def test_a_ca_with_a_plain_address_is_refused_before_anything_is_sent(driver: Driver, tmp_path: Path) -> None:
    driver.defaults |= {"token": ALL_RIGHTS, "tls_ca": str(make_certificate(tmp_path, "server"))}
    with WebServer(404) as plain:
        for servers in (plain.url, f"{plain.address},{plain.url}"):
            error = driver.error("produce", records=[{}], servers=servers)
            assert error["reason"] == "INVALID_ARGUMENT" and "https://" in error["error"]
    assert plain.requests == []
