"""The driver of the Python clients: `driver.py python` or `driver.py asyncio`. README.md gives its protocol."""

import asyncio
import base64
import dataclasses
import itertools
import json
import math
import queue
import sys
import threading
from collections.abc import Callable
from typing import Any

from weirgate import AsyncClient, Client, Error, GroupSettings, Job, NewRecord, Record, Verdict

Json = dict[str, Any]

output_lock = threading.Lock()
numbers = itertools.count(1)


def write(message: Json) -> None:
    with output_lock:
        print(json.dumps(message, default=str), flush=True)


def listen(on_message: Callable[[Json], object]) -> None:
    def read() -> None:
        for line in sys.stdin:
            on_message(json.loads(line))

    threading.Thread(target=read, daemon=True).start()


def decode(text: str | None) -> bytes | None:
    return None if text is None else base64.b64decode(text)


def encode(data: bytes | None) -> str | None:
    return None if data is None else base64.b64encode(data).decode()


def seconds(millis: int | None) -> float | None:
    return None if millis is None else millis / 1000


def record_json(record: Record) -> Json:
    return {
        "stream": record.stream,
        "partition": record.partition,
        "offset": record.offset,
        "timestamp": record.timestamp,
        "key": encode(record.key),
        "value": encode(record.value),
        "headers": [[name, encode(value)] for name, value in record.headers],
        "attempt": record.attempt if isinstance(record, Job) else 1,
        "redriven": isinstance(record, Job) and record.redriven,
    }


def new_record(record: Json) -> NewRecord:
    headers = [(name, decode(value)) for name, value in record.get("headers", [])]
    key, value = decode(record.get("key")), decode(record.get("value"))
    return NewRecord(value, key=key, headers=headers, timestamp=record.get("timestamp"))


def verdict(reply: Json) -> Verdict:
    error = reply.get("error", "")
    if reply["verdict"] == "raise":
        raise RuntimeError(error)
    retry = Verdict.retry(error, after=seconds(reply.get("delay_ms")))
    verdicts = {"ack": Verdict.ack(), "retry": retry, "reject": Verdict.reject(error), "hold": Verdict.hold(error)}
    return verdicts[reply["verdict"]]


def call(client: Client | AsyncClient, request: Json) -> Any:
    """Makes a call of one step. The asyncio client's result is yet to be awaited."""
    staleness = request.get("staleness_ms")
    bounds: Json = {
        "staleness": "any" if staleness == -1 else seconds(staleness),
        "max_lag": request.get("max_lag"),
        "after": request.get("after"),
        "wait": seconds(request.get("wait_ms")),
    }
    stream, partition = request.get("stream", ""), request.get("partition")
    match request["op"], request.get("action"):
        case "create_stream", _:
            return client.create_stream(stream, partitions=request["partitions"])
        case "produce", _:
            return client.produce(stream, [new_record(record) for record in request["records"]])
        case "cursor", "set":
            return client.set_cursor(stream, request["id"], request["offset"], partition=partition)
        case "cursor", "get":
            return client.get_cursor(stream, request["id"], partition=partition)
        case "cursor", "delete":
            return client.delete_cursor(stream, request["id"], partition=partition)
        case "sql", _:
            return client.sql(request["sql"], request.get("params", []), **bounds)
        case "get", _:
            return client.lookup(request["table"], map(base64.b64decode, request["keys"]), **bounds)
    raise ValueError(f"no such operation: {request['op']}")


def result_json(op: str, result: Any) -> Json:
    if op == "cursor":
        return {"offset": result}
    if result is None:
        return {}
    if op == "work":
        return {"held": result.held, "dead": result.dead_letters}
    if op == "produce":
        return dataclasses.asdict(result)
    columns = list(map(dataclasses.asdict, result.columns))
    return {
        "columns": columns,
        "rows": spell_non_finite(result.rows),
        "freshness": dataclasses.asdict(result.freshness),
    }


def spell_non_finite(cell: Any) -> Any:
    """Puts strings in place of the floats that JSON has no number for."""
    if isinstance(cell, dict):
        return {name: spell_non_finite(part) for name, part in cell.items()}
    if isinstance(cell, list):
        return [spell_non_finite(part) for part in cell]
    return json.dumps(cell) if isinstance(cell, float) and not math.isfinite(cell) else cell


def error_json(error: Error) -> Json:
    described: Json = {"error": str(error), "reason": error.reason}
    if error.produced:
        described["written"] = error.produced.records
    if error.drained:
        described["drained"] = result_json("work", error.drained) | {"lost": error.drained.lost}
    return described


def work_arguments(request: Json) -> Json:
    settings = GroupSettings(
        start=request.get("from"),
        order=request.get("order"),
        attempts=request.get("attempts"),
        backoff=seconds(request.get("backoff_ms")),
        lease=seconds(request.get("lease_ms")),
        on_failure=request.get("on_failure"),
    )
    arguments = {name: request[name] for name in ("stream", "group", "concurrency")} | {"settings": settings}
    if "timeout_ms" in request:
        arguments["timeout"] = seconds(request["timeout_ms"])
    return arguments


def subscribe_arguments(request: Json) -> Json:
    same = {name: request.get(name) for name in ("stream", "drain", "partition", "cursor")}
    return same | {"start": request.get("from"), "key": decode(request.get("key"))}


def work(client: Client, request: Json) -> Any:
    stop, replies = threading.Event(), dict[int, queue.SimpleQueue[Json]]()
    listen(lambda message: stop.set() if "stop" in message else replies[message["id"]].put(message))

    def handle(job: Job) -> Verdict | None:
        reply = replies[number := next(numbers)] = queue.SimpleQueue()
        write({"start": number, "record": record_json(job)})
        while not job.lease_is_over():
            try:
                return verdict(reply.get(timeout=0.01))
            except queue.Empty:
                continue
        write({"cancelled": number})
        return None

    return (client.drain if request["drain"] else client.work)(handler=handle, stop=stop, **work_arguments(request))


async def work_async(client: AsyncClient, request: Json) -> Any:
    stop, replies, loop = asyncio.Event(), dict[int, asyncio.Queue[Json]](), asyncio.get_running_loop()

    def deliver(message: Json) -> None:
        stop.set() if "stop" in message else replies[message["id"]].put_nowait(message)

    listen(lambda message: loop.call_soon_threadsafe(deliver, message))

    async def handle(job: Job) -> Verdict:
        reply = replies[number := next(numbers)] = asyncio.Queue()
        write({"start": number, "record": record_json(job)})
        try:
            return verdict(await reply.get())
        except asyncio.CancelledError:
            write({"cancelled": number})
            raise

    run = client.drain if request["drain"] else client.work
    return await run(handler=handle, stop=stop, **work_arguments(request))


def show_and_ask_whether_to_stop(record: Record) -> bool:
    write({"record": record_json(record)})
    return "stop" in json.loads(sys.stdin.readline())


def run_sync(request: Json) -> Any:
    with Client(request["servers"], token=request.get("token"), tls_ca=request.get("tls_ca")) as client:
        if request["op"] != "subscribe":
            return (work if request["op"] == "work" else call)(client, request)
        with client.subscribe(**subscribe_arguments(request)) as records:
            for record in records:
                if show_and_ask_whether_to_stop(record):
                    records.finished(record)
                    break
        return None


async def run_async(request: Json) -> Any:
    async with AsyncClient(request["servers"], token=request.get("token"), tls_ca=request.get("tls_ca")) as client:
        if request["op"] != "subscribe":
            return await (work_async if request["op"] == "work" else call)(client, request)
        async with client.subscribe(**subscribe_arguments(request)) as records:
            async for record in records:
                if await asyncio.to_thread(show_and_ask_whether_to_stop, record):
                    records.finished(record)
                    break
        return None


def main() -> None:
    request = json.loads(sys.stdin.readline())
    try:
        result = asyncio.run(run_async(request)) if sys.argv[1] == "asyncio" else run_sync(request)
        write({"done": result_json(request["op"], result)})
    except Error as error:
        write(error_json(error))


if __name__ == "__main__":
    main()
