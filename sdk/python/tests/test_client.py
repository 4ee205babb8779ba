"""Arguments, defaults and errors."""

import pickle
import subprocess
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest
from servers import Server, make_certificate

from weirgate import AsyncClient, Client, Error, GroupSettings, NewRecord

SECRET = "a-secret-of-enough-letters"


def test_addresses() -> None:
    assert repr(Client()) == "Client('http://127.0.0.1:7420')"
    assert repr(AsyncClient("db:1, http://[::1]/")) == "AsyncClient('http://db:1,http://[::1]:7420')"


def test_a_ca_in_the_environment_makes_tls_the_default(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setenv("WEIRGATE_TLS_CA", str(make_certificate(tmp_path, "server")))
    assert repr(Client()) == "Client('https://127.0.0.1:7420')"
    assert repr(Client("http://db:1", tls_ca="")) == "Client('http://db:1')"
    with pytest.raises(Error, match="unset WEIRGATE_TLS_CA"):
        Client("http://db:1")


@pytest.mark.parametrize("servers", ["", "db:1,", "http://db:1/v1", "db:99999", "a b", f"http://me:{SECRET}@db"])
def test_what_is_not_an_address_is_refused(servers: str) -> None:
    with pytest.raises(Error, match="address") as refused:
        Client(servers)
    assert refused.value.reason == "INVALID_ARGUMENT" and SECRET not in str(refused.value)


def test_the_environment_gives_defaults_and_the_token_never_shows(
    tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    certificate = make_certificate(tmp_path, "server")
    tokens = f'[[token]]\nname = "app"\nsecret = "{SECRET}"\nroles = ["write"]'
    with Server(tmp_path, tokens=tokens, certificate=certificate) as server:
        monkeypatch.setenv("WEIRGATE_SERVER", server.url)
        monkeypatch.setenv("WEIRGATE_TOKEN", f"{SECRET}\n")
        monkeypatch.setenv("WEIRGATE_TLS_CA", str(certificate))
        with Client() as client, pytest.raises(Error) as refused:
            client.sql("SELECT * FROM t")
    assert refused.value.reason == "PERMISSION_DENIED"
    shown = traceback.TracebackException.from_exception(refused.value, capture_locals=True).stack[1:]
    assert SECRET not in repr([client, vars(client), refused.value, [frame.locals for frame in shown]])


@pytest.mark.parametrize("wrong", [{"order": "keys"}, {"attempts": -1}, {"lease": -1}, {"backoff": float("nan")}])
def test_a_wrong_setting_is_named(client: Client, wrong: dict[str, Any]) -> None:
    with pytest.raises(Error, match=f"^{next(iter(wrong))} is"):
        client.drain("s", "g", print, settings=GroupSettings(**wrong))


def test_one_string_is_not_taken_for_a_list(client: Client) -> None:
    for mistake in (lambda: client.produce("s", "ab"), lambda: client.lookup("t", "ab"), lambda: client.sql("", "ab")):
        with pytest.raises(TypeError, match="give a list"):
            mistake()


def test_records_may_be_bare_values_and_headers_a_dict(client: Client) -> None:
    assert client.produce("s", []).records == 0
    client.produce("s", ["é", b"\xff", NewRecord(None, headers={"a": "1"})])
    read = [(record.value, record.headers) for record in client.subscribe("s", drain=True)]
    assert read == [("é".encode(), ()), (b"\xff", ()), (None, (("a", b"1"),))]


@pytest.mark.parametrize(("last", "cause"), [(bytes(5 << 20), "TOO_LARGE"), (None, "OSError")], ids=["large", "raises"])
def test_any_failure_of_a_generator_says_what_was_written(client: Client, last: bytes | None, cause: str) -> None:
    def records() -> Iterator[bytes]:
        yield from [b"", bytes(1 << 20), b"never sent"]
        if last is None:
            raise OSError("the file cannot be read")
        yield last

    with pytest.raises(Error, match=f"the first 2 records were written, and then came {cause}") as failed:
        client.produce("s", records())
    copy = pickle.loads(pickle.dumps(failed.value))
    assert (copy.reason, str(copy), copy.produced.records) == ("PARTLY_WRITTEN", str(failed.value), 2)


def test_ctrl_c_in_a_produce_stays_itself_and_logs_what_was_written(
    client: Client, caplog: pytest.LogCaptureFixture
) -> None:
    def records() -> Iterator[bytes]:
        yield bytes(1 << 20)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        client.produce("s", records())
    assert "first 1 records were written" in caplog.text


def test_a_client_outlasts_its_server_but_not_its_own_closing(client: Client, server: Server) -> None:
    client.create_stream("s")
    server.terminate()
    with pytest.raises(Error) as away:
        client.produce("s", ["lost"])
    assert away.value.reason == "UNAVAILABLE"
    server.start()
    assert client.produce("s", ["kept"]).mark.endswith(":0:0")
    client.close()
    with pytest.raises(Error, match="closed"):
        client.produce("s", ["late"])


@pytest.mark.parametrize(("before_the_fork", "outcome"), [("client.close()", "written"), ("", "forked while")])
def test_a_forked_child_works_or_says_why_not(server: Server, before_the_fork: str, outcome: str) -> None:
    script = f"""
import os, signal, weirgate
client = weirgate.Client({server.url!r})
client.create_stream("s")
{before_the_fork}
if os.fork():
    os.wait()
else:
    signal.alarm(20)
    try:
        print("written", weirgate.Client({server.url!r}).produce("s", ["a"]), flush=True)
    except weirgate.Error as error:
        print(error, flush=True)
    os._exit(0)
"""
    assert outcome in subprocess.check_output([sys.executable, "-c", script], text=True, timeout=60)
