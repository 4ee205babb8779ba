"""Joins blocking code to the asyncio core: one event loop in the background, and threads for handlers."""

import asyncio
import concurrent.futures
import contextvars
import inspect
import os
import queue
import threading
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any, TypeVar

from . import _verdict
from ._errors import Error
from ._handlers import Attempt
from ._records import Job
from ._verdict import Verdict
from ._work import check_handler

T = TypeVar("T")
Handler = Callable[[Job], Verdict | None]
# A thread answers with the handler's verdict, or with a failure of the client's own.
_Outcomes = asyncio.Queue[Verdict | BaseException]

# A threading.Event cannot be waited for together with anything else.
_STOP_CHECKED_EVERY = 0.02

_lock = threading.Lock()
# By process, since a fork keeps no thread.
_loops: dict[int, asyncio.AbstractEventLoop] = {}


def _loop() -> asyncio.AbstractEventLoop:
    with _lock:
        if os.getpid() not in _loops:
            loop = asyncio.new_event_loop()
            threading.Thread(target=loop.run_forever, name="weirgate", daemon=True).start()
            _loops[os.getpid()] = loop
        return _loops[os.getpid()]


def run(coroutine: Coroutine[Any, Any, T]) -> T:
    future = asyncio.run_coroutine_threadsafe(coroutine, _loop())
    try:
        return future.result()
    finally:
        # For Ctrl-C.
        future.cancel()


class _HandlerThreads:
    """These threads run one handler, and a new one is started whenever none is idle.

    A ThreadPoolExecutor would not do: it takes no work once the main thread has ended, and a handler that never returns
    would keep the process from exiting. All methods but `_serve` are for the event loop's thread.
    """

    def __init__(self, handler: Handler, loop: asyncio.AbstractEventLoop) -> None:
        self._handler = handler
        self._loop = loop
        # None tells a thread to end.
        self._calls = queue.SimpleQueue[tuple[Job, contextvars.Context, _Outcomes] | None]()
        self._started = 0
        self._busy = 0

    async def attempt(self, job: Job) -> Verdict:
        if self._busy == self._started:
            self._start_thread()
        self._busy += 1
        outcomes: _Outcomes = asyncio.Queue()
        self._calls.put((job, contextvars.copy_context(), outcomes))
        # A thread cannot be cancelled, so its key stays busy until it returns. Its job tells it to.
        outcome = None
        while outcome is None:
            with suppress(asyncio.CancelledError):
                outcome = await outcomes.get()
        self._busy -= 1
        if isinstance(outcome, BaseException):
            raise outcome
        return outcome

    def dismiss(self) -> None:
        """Ends each thread once it is idle."""
        for _ in range(self._started):
            self._calls.put(None)

    def _start_thread(self) -> None:
        try:
            threading.Thread(target=self._serve, name=f"weirgate-handler-{self._started}", daemon=True).start()
        except RuntimeError as error:
            advice = "lower the concurrency, or raise the limit on this process's threads"
            raise Error("LIMIT_REACHED", f"a thread for the handler cannot be started ({error}); {advice}") from error
        self._started += 1

    def _serve(self) -> None:
        while call := self._calls.get():
            job, context, outcomes = call
            outcome: Verdict | BaseException
            try:
                outcome = context.run(self._call_handler, job)
            except BaseException as own_failure:
                outcome = own_failure
            self._loop.call_soon_threadsafe(outcomes.put_nowait, outcome)

    def _call_handler(self, job: Job) -> Verdict:
        try:
            return _verdict.of_result(self._handler(job))
        except BaseException as error:
            return _verdict.of_exception(job, error)


def run_handlers(
    work: Callable[[Attempt, asyncio.Event], Coroutine[Any, Any, T]], handler: Handler, stop: threading.Event | None
) -> T:
    """Runs `work`, giving it `handler` on threads, and an event that follows `stop` and Ctrl-C."""
    check_handler(handler)
    if inspect.iscoroutinefunction(handler):
        raise TypeError("the handler is async; give it to AsyncClient")
    loop, stopping = _loop(), asyncio.Event()
    threads = _HandlerThreads(handler, loop)
    future = asyncio.run_coroutine_threadsafe(work(threads.attempt, stopping), loop)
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
        loop.call_soon_threadsafe(threads.dismiss)
