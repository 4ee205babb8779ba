"""Joins blocking code to the asyncio core: one event loop in the background, and threads for handlers."""

import asyncio
import concurrent.futures
import contextvars
import inspect
import os
import threading
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any, TypeVar

from . import _verdict
from ._records import Job
from ._verdict import Verdict
from ._work import AsyncHandler, check_concurrency

T = TypeVar("T")
Handler = Callable[[Job], Verdict | None]

# A threading.Event cannot be waited for together with anything else.
_STOP_CHECKED_EVERY = 0.02

_lock = threading.Lock()
# By process, since a fork keeps no thread.
_loops: dict[int, asyncio.AbstractEventLoop] = {}


def _loop() -> asyncio.AbstractEventLoop:
    with _lock:
        if os.getpid() not in _loops:
            loop = _loops[os.getpid()] = asyncio.new_event_loop()
            threading.Thread(target=loop.run_forever, name="weirgate", daemon=True).start()
        return _loops[os.getpid()]


def run(coroutine: Coroutine[Any, Any, T]) -> T:
    future = asyncio.run_coroutine_threadsafe(coroutine, _loop())
    try:
        return future.result()
    finally:
        # For Ctrl-C.
        future.cancel()


def run_handlers(
    work: Callable[[AsyncHandler, asyncio.Event], Coroutine[Any, Any, T]],
    handler: Handler,
    concurrency: int,
    stop: threading.Event | None,
) -> T:
    """Runs `work`, giving it `handler` on threads, and an event that follows `stop` and Ctrl-C."""
    check_concurrency(concurrency)
    if inspect.iscoroutinefunction(handler):
        raise TypeError("the handler is async; give it to AsyncClient")
    loop, stopping = _loop(), asyncio.Event()
    threads = concurrent.futures.ThreadPoolExecutor(concurrency, "weirgate-handler")

    def handle(job: Job, verdicts: asyncio.Queue[Verdict]) -> None:
        try:
            verdict = _verdict.of_result(handler(job))
        except BaseException as error:
            verdict = _verdict.of_exception(job, error)
        loop.call_soon_threadsafe(verdicts.put_nowait, verdict)

    async def handle_on_a_thread(job: Job) -> Verdict:
        verdicts: asyncio.Queue[Verdict] = asyncio.Queue()
        threads.submit(contextvars.copy_context().run, handle, job, verdicts)
        # A thread cannot be cancelled, so its key stays busy until it returns. Its job tells it to.
        while True:
            with suppress(asyncio.CancelledError):
                return await verdicts.get()

    future = asyncio.run_coroutine_threadsafe(work(handle_on_a_thread, stopping), loop)
    try:
        try:
            while not (future.done() or (stop and stop.is_set())):
                concurrent.futures.wait([future], _STOP_CHECKED_EVERY if stop else None)
        finally:
            # Ctrl-C comes through here, and so is a clean stop too. A second one ends this wait.
            loop.call_soon_threadsafe(stopping.set)
            concurrent.futures.wait([future])
        return future.result()
    finally:
        future.cancel()
        threads.shutdown(wait=False)
