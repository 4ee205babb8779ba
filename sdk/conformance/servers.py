"""Real servers, which the tests set up and inspect over HTTP, so that no client is judged by itself."""

import base64
import json
import os
import random
import shutil
import signal
import socket
import ssl
import subprocess
import time
from collections.abc import Callable, Iterable
from http.client import HTTPConnection, HTTPSConnection
from pathlib import Path
from typing import Any

import pytest

Json = dict[str, Any]

PATIENCE = 20.0
"""How long anything may take that should happen at once."""


def program(variable: str) -> str:
    path = os.environ.get(variable, "")
    if not os.access(path, os.X_OK):
        give_up = pytest.fail if os.environ.get("CI") else pytest.skip
        give_up(f"{variable} does not name an executable; build it and set that variable")
    return str(Path(path).resolve())


def clean_environment() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if not name.startswith("WEIRGATE_")}


def wait_until(condition: Callable[[], object], what: str) -> None:
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, f"waited in vain until {what}"
        time.sleep(0.01)


def b64(data: bytes | str | None) -> str | None:
    return None if data is None else base64.b64encode(data.encode() if isinstance(data, str) else data).decode()


def free_port() -> int:
    """Below those that the kernel gives to connections, so that it stays free while its server is down."""
    while True:
        port = random.SystemRandom().randrange(20_000, 32_000)
        with socket.socket() as probe:
            try:
                probe.bind(("127.0.0.1", port))
            except OSError:
                continue
        return port


def make_certificate(folder: Path, name: str, subject_alt_name: str = "IP:127.0.0.1") -> Path:
    """Writes a self-signed NAME.pem, with NAME.key beside it."""
    certificate = folder / f"{name}.pem"
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 2"
    extensions = f"-addext basicConstraints=critical,CA:FALSE -addext subjectAltName={subject_alt_name}"
    files = ["-out", str(certificate), "-keyout", str(certificate.with_suffix(".key"))]
    subprocess.run([*command.split(), "-subj", f"/CN={name}", *extensions.split(), *files], check=True)
    return certificate


class Server:
    """It is started by `with`."""

    def __init__(self, folder: Path, *, tokens: str | None = None, certificate: Path | None = None) -> None:
        self.port = free_port()
        self._data, self._certificate = folder / "data", certificate
        self._command = [program("WEIRGATE"), "serve", "--data", str(self._data)]
        folder.mkdir(exist_ok=True)
        if tokens:
            (folder / "tokens.toml").touch(0o600)
            (folder / "tokens.toml").write_text(tokens)
            self._command += ["--tokens", str(folder / "tokens.toml")]
        if certificate:
            self._command += ["--tls-cert", str(certificate), "--tls-key", str(certificate.with_suffix(".key"))]

    def __enter__(self) -> "Server":
        self.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self.kill()
        shutil.rmtree(self._data)

    @property
    def url(self) -> str:
        return f"{'https' if self._certificate else 'http'}://127.0.0.1:{self.port}"

    def start(self) -> None:
        self._process = subprocess.Popen([*self._command, f"--listen=127.0.0.1:{self.port}"], env=clean_environment())
        try:
            wait_until(self._is_ready, "the server is ready")
        except BaseException:
            self.kill()
            raise

    def _is_ready(self) -> bool:
        assert self._process.poll() is None, "the server exited as it started"
        try:
            return self._request("GET", "/readyz")[0] == 200
        except ConnectionError:
            return False

    def kill(self) -> None:
        self._process.kill()
        self._process.wait()

    def terminate(self) -> None:
        self._process.terminate()
        self._process.wait(PATIENCE)

    def freeze(self) -> None:
        self._process.send_signal(signal.SIGSTOP)
        os.waitpid(self._process.pid, os.WUNTRACED)

    def thaw(self) -> None:
        self._process.send_signal(signal.SIGCONT)

    def cpu_seconds(self) -> float:
        user, system = Path(f"/proc/{self._process.pid}/stat").read_text().rpartition(")")[2].split()[11:13]
        return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")

    def _request(self, method: str, path: str, body: Json | None = None) -> tuple[int, str]:
        connection = HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE)
        if self._certificate:
            context = ssl.create_default_context(cafile=self._certificate)
            context.check_hostname = False
            connection = HTTPSConnection("127.0.0.1", self.port, timeout=PATIENCE, context=context)
        try:
            connection.request(method, path, None if body is None else json.dumps(body))
            response = connection.getresponse()
            return response.status, response.read().decode()
        finally:
            connection.close()

    def call(self, method: str, **request: Any) -> list[Json]:
        status, body = self._request("POST", f"/weirgate.v1.{method}", request)
        assert status == 200, body
        return [json.loads(line) for line in body.splitlines()]

    def produce(self, keys: Iterable[str | None], stream: str = "s") -> None:
        """Writes a record with each key."""
        self.call("Streams/Produce", stream=stream, create=True, records=[{"key": b64(key)} for key in keys])

    def produce_rows(self, rows: Iterable[tuple[str, str | None]], stream: str = "s") -> str:
        """Writes keys with their values, and gives the mark."""
        records = [{"key": b64(key), "value": b64(value)} for key, value in rows]
        return str(self.call("Streams/Produce", stream=stream, create=True, records=records)[0]["mark"])

    def records(self, stream: str = "s") -> list[Json]:
        responses = self.call("Streams/Subscribe", stream=stream, drain=True)
        return [record for response in responses for record in response.get("records", [])]

    def cursor(self, partition: int = 0) -> int:
        """The cursor `c` of the stream `s`, or -1."""
        return int(self.call("Cursors/GetCursor", stream="s", id="c", partition=partition)[0].get("offset", 0))

    def group(self) -> Json:
        """The status of the group `g` of the stream `s`."""
        status, body = self._request("GET", "/v1/streams/s/groups/g")
        assert status == 200, body
        return dict(json.loads(body))
