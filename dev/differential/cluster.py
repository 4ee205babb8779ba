"""Runs weirgate on loopback, alone or as three nodes on Kafka, fills its tables and asks it queries."""

import json
import os
import random
import re
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from decimal import Decimal
from http.client import HTTPConnection, HTTPException
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TypeVar

from .comparing import Answer, Refusal
from .tables import COLUMNS, Table

T = TypeVar("T")

PATIENCE = 60
"""How many seconds anything may take that should happen at once."""

_BROKEN = re.compile("panic|internal error", re.IGNORECASE)


class ClusterError(Exception):
    """A server has died, or has failed at something other than a query, so that the run cannot go on."""


class _Process:
    """A server, whose output goes to a file."""

    def __init__(self, command: Sequence[str], log: Path) -> None:
        self.log = log
        with log.open("w") as output:
            self._child = subprocess.Popen(command, stdout=output, stderr=output, env=_clean_environment())

    def check(self) -> None:
        if (status := self._child.poll()) is not None:
            raise ClusterError(f"{self.log.stem} has ended, with status {status}:\n{self.log.read_text()[-2000:]}")

    def wait_for(self, what: str, find: Callable[[], T | None], patience: float = PATIENCE) -> T:
        deadline = time.monotonic() + patience
        while not (found := find()):
            self.check()
            if time.monotonic() > deadline:
                raise ClusterError(f"waited in vain for {what} of {self.log.stem}:\n{self.log.read_text()[-2000:]}")
            time.sleep(0.05)
        return found

    def stop(self, gently: bool) -> None:
        (self._child.terminate if gently else self._child.kill)()
        self._child.wait()


class _Node:
    """A weirgate server that is ready, with a connection that is kept alive."""

    def __init__(self, process: _Process) -> None:
        self.process = process
        said = process.wait_for("the address", lambda: re.search(r"http://(127\.0\.0\.1:\d+)", process.log.read_text()))
        self.address = said[1]
        self._connection = HTTPConnection(self.address, timeout=PATIENCE)
        process.wait_for("the readiness", lambda: self.request("GET", "/readyz")[0] == 200)

    def request(self, method: str, path: str, body: str | None = None) -> tuple[int, bytes]:
        """Gives the status and the body of the response, or status 0 and the reason why there is none."""
        try:
            self._connection.request(method, path, body and body.encode())
            response = self._connection.getresponse()
            return response.status, response.read()
        except (OSError, HTTPException) as error:
            self._connection.close()
            return 0, repr(error).encode()

    def reconnect(self) -> None:
        self._connection.close()


class Cluster:
    """The servers under test, which `start` gives."""

    def __init__(self, binary: str, nodes: Sequence[_Node]) -> None:
        self._binary = binary
        self._nodes = nodes
        self._tables: Sequence[Table] = ()

    def load(self, tables: Sequence[Table]) -> None:
        """Puts these tables in the place of those that it had."""
        for table in self._tables:
            self._command("table", "delete", table.name, "--yes")
        self._tables = tables
        columns = ", ".join(f"{column.name} {column.declared}" for column in COLUMNS)
        for table in tables:
            flags = ("--columns", columns, "--replicas", str(min(2, len(self._nodes))), *table.flags)
            self._command("stream", "create", table.name, "--partitions", str(table.partitions))
            self._command("table", "create", table.name, "--stream", table.name, *flags)
            for at, batch in enumerate(table.batches):
                if at:
                    self._command("table", "seal", table.name)
                lines = "".join(f"{record.line()}\n" for record in batch)
                self._command("produce", table.name, "--input", "records", lines=lines)
        # A server closes a connection that has been idle for long.
        for node in self._nodes:
            node.reconnect()

    def ask(self, sql: str, turn: int) -> Answer | Refusal:
        """Runs a query on the node whose turn it is."""
        node = self._nodes[turn % len(self._nodes)]
        status, body = node.request("POST", "/v1/sql", json.dumps({"sql": sql, "timeout": f"{PATIENCE // 2}s"}))
        if status == 200:
            answer = json.loads(body, parse_float=Decimal)
            decimals = (at for at, column in enumerate(answer["columns"]) if column["type"].startswith("DECIMAL"))
            return Answer([tuple(row.values()) for row in answer["rows"]], frozenset(decimals))
        if status == 0:
            return Refusal(f"no whole response: {body.decode()}", broken=True)
        message = json.loads(body)["error"]
        return Refusal(message, broken=status >= 500 or bool(_BROKEN.search(message)))

    def check(self) -> None:
        """Raises an error if a server has died."""
        for node in self._nodes:
            node.process.check()

    def _command(self, *arguments: str, lines: str = "") -> None:
        command = [self._binary, *arguments, "--server", f"http://{self._nodes[0].address}"]
        done = subprocess.run(
            command, input=lines, capture_output=True, text=True, env=_clean_environment(), timeout=PATIENCE
        )
        if done.returncode:
            raise ClusterError(f"weirgate {' '.join(arguments)} failed: {done.stderr}")


@contextmanager
def start(binary: str, kafka: bool) -> Iterator[Cluster]:
    """Starts the servers in a temporary folder, and at the end stops them and deletes it."""
    with ExitStack() as cleanup:
        folder = Path(cleanup.enter_context(TemporaryDirectory(prefix="weirgate-sql-")))
        flags = []
        if kafka:
            # An address of its own keeps the broker's fixed ports apart from those of any other.
            host = f"127.{random.randint(1, 254)}.{random.randint(0, 255)}.1"
            script = str(Path(__file__).parent.parent / "kafka")
            broker = _Process([script, "--host", host, "--dir", str(folder / "kafka")], folder / "kafka.log")
            cleanup.callback(broker.stop, gently=True)
            # At its first start it fetches Kafka.
            broker.wait_for("the start", lambda: "Kafka is ready" in broker.log.read_text(), 10 * PATIENCE)
            flags = ["--kafka", f"{host}:9092", "--store", str(folder / "store")]
        nodes = []
        for name in ("node-1", "node-2", "node-3") if kafka else ("node",):
            command = [binary, "serve", "--listen", "127.0.0.1:0", "--data", str(folder / name), *flags]
            process = _Process([*command, "--node", name] if kafka else command, folder / f"{name}.log")
            cleanup.callback(process.stop, gently=False)
            nodes.append(_Node(process))
        yield Cluster(binary, nodes)


def _clean_environment() -> dict[str, str]:
    """Gives the environment without the variables that weirgate would take settings from."""
    return {name: value for name, value in os.environ.items() if not name.startswith("WEIRGATE_")}
