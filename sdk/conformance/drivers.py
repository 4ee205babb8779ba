"""Runs drivers, and speaks the tests' side of their protocol."""

import base64
import json
import queue
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import Any

from servers import PATIENCE, Json, clean_environment, program

CLIENTS = ["python", "asyncio", "rust", "go"]


@dataclass(frozen=True)
class Start:
    """One call of a handler."""

    id: int
    record: Json
    at: float

    @property
    def offset(self) -> int:
        return int(self.record["offset"])

    @property
    def attempt(self) -> int:
        return int(self.record["attempt"])

    @property
    def key(self) -> str | None:
        return None if self.record["key"] is None else base64.b64decode(self.record["key"]).decode(errors="replace")


class Process:
    """One run of a driver."""

    def __init__(self, command: list[str], request: Json) -> None:
        self.starts: list[Start] = []
        # What was running just after each start. It is noted as lines arrive, however late a test takes them.
        self.overlaps: list[list[Start]] = []
        self.result: Json | None = None
        self._running: dict[int, Start] = {}
        self._messages = queue.SimpleQueue[Json]()
        self._process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=clean_environment()
        )
        self._listener = threading.Thread(target=self._listen)
        self._listener.start()
        self.send(**request)

    def _listen(self) -> None:
        assert self._process.stdout
        with self._process.stdout as lines:
            for line in lines:
                message = json.loads(line, parse_float=Decimal) | {"at": time.monotonic()}
                if "start" in message:
                    start = message["start"] = Start(message["start"], message["record"], message["at"])
                    self._running[start.id] = start
                    self.starts.append(start)
                    self.overlaps.append(list(self._running.values()))
                self._running.pop(message.get("cancelled"), None)
                self._messages.put(message)
        self._messages.put({"exited": True})

    def send(self, **message: Any) -> None:
        assert self._process.stdin
        self._process.stdin.write(json.dumps(message) + "\n")
        self._process.stdin.flush()

    def expect(self, *kinds: str, patience: float = PATIENCE) -> Json:
        try:
            message = self._messages.get(timeout=patience)
        except queue.Empty:
            raise AssertionError(f"the driver wrote nothing, where {' or '.join(kinds)} was due") from None
        assert message.keys() & kinds, f"the driver wrote {message}, where {' or '.join(kinds)} was due"
        if message.keys() & {"done", "error"}:
            assert self._process.wait(PATIENCE) == 0
            self.result = message.get("done")
        return message

    def has_written(self) -> bool:
        """Says whether there is a line that no test has taken."""
        return not self._messages.empty()

    def expect_silence(self, seconds: float) -> None:
        """For what must not happen, which no condition can be waited for."""
        with suppress(queue.Empty):
            raise AssertionError(f"the driver wrote {self._messages.get(timeout=seconds)}, where nothing was due")

    def start(self) -> Start:
        start: Start = self.expect("start")["start"]
        return start

    def answer(self, start: Start, verdict: str = "ack", **fields: Any) -> None:
        del self._running[start.id]
        self.send(id=start.id, verdict=verdict, **fields)

    def starts_until_done(self) -> Iterator[Start]:
        while "start" in (message := self.expect("start", "done")):
            yield message["start"]

    def ack_the_rest(self) -> None:
        for start in self.starts_until_done():
            self.answer(start)

    def record(self) -> Json:
        return dict(self.expect("record")["record"])

    def read_the_rest(self) -> list[Json]:
        records = []
        while "record" in (message := self.expect("record", "done")):
            records.append(message["record"])
            self.send(next=True)
        return records

    def done(self) -> Json:
        return dict(self.expect("done")["done"])

    def kill(self) -> None:
        self._process.kill()
        self._process.wait()
        self._listener.join()
        assert self._process.stdin
        with suppress(BrokenPipeError):
            self._process.stdin.close()

    def history(self) -> list[tuple[int, int]]:
        """The offset and attempt of each start."""
        return [(start.offset, start.attempt) for start in self.starts]

    def assert_each_ran_once_in_key_order(self, records: int) -> None:
        places = [(start.record["partition"], start.offset) for start in self.starts]
        assert len(places) == len(set(places)) == records
        for key in {start.key for start in self.starts}:
            offsets = [start.offset for start in self.starts if start.key == key]
            assert offsets == sorted(offsets), f"key {key} ran out of order"
        for running in self.overlaps:
            assert len({start.key for start in running}) == len(running), f"a key ran beside itself: {running}"


class Driver:
    """Starts one client's driver. Unless a test says otherwise, the stream is `s` and the group `g`."""

    def __init__(self, client: str) -> None:
        if client in ("python", "asyncio"):
            self._command = [sys.executable, str(Path(__file__).with_name("driver.py")), client]
        else:
            self._command = [program(f"WEIRGATE_{client.upper()}_DRIVER")]
        self.defaults: Json = {}
        self._processes: list[Process] = []

    def begin(self, op: str, **fields: Any) -> Process:
        own: dict[str, Json] = {
            "work": {"stream": "s", "group": "g", "concurrency": 1, "drain": True},
            "subscribe": {"stream": "s", "drain": True},
            "sql": {},
            "get": {},
        }
        # Python cannot spell `from` as an argument.
        given = {name.removesuffix("_"): value for name, value in fields.items()}
        self._processes.append(
            Process(self._command, {"op": op, **self.defaults, **own.get(op, {"stream": "s"}), **given})
        )
        return self._processes[-1]

    def run(self, op: str, **fields: Any) -> Json:
        return self.begin(op, **fields).done()

    def error(self, op: str, **fields: Any) -> Json:
        return self.begin(op, **fields).expect("error")

    def close(self) -> None:
        for process in self._processes:
            process.kill()
