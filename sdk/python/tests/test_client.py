"""Arguments, defaults and errors."""

import pickle
import subprocess
import sys
import traceback
from pathlib import Path
from typing import Any

import pytest
from servers import Server, make_certificate

from weirgate import AsyncClient, Client, Error, GroupSettings, NewRecord

SECRET = "a-secret-of-enough-letters"


def test_addresses() -> None:
    assert repr(Client()) == "Client('http://127.0.0.1:7420')"
    assert repr(AsyncClient("db:1, http://[::1]/")) == "AsyncClient('http://db:1,http://[::1]:7420')"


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


def test_an_error_after_the_first_request_says_what_was_written(client: Client) -> None:
    with pytest.raises(Error, match="the first 2 records were written") as failed:
        client.produce("s", [b"", bytes(1 << 20), bytes(5 << 20)])
    copy = pickle.loads(pickle.dumps(failed.value))
    assert (copy.reason, str(copy)) == ("PARTLY_WRITTEN", str(failed.value))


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
