"""Runs handlers on an inbox's records, and stops those whose lease or timeout is over."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from functools import partial

from . import _verdict
from ._abandoned import Abandoned
from ._errors import Error, log
from ._inbox import Inbox
from ._records import Job, Lease, contents
from ._seat import Run
from ._verdict import Verdict

Attempt = Callable[[Job], Awaitable[Verdict]]
"""An attempt calls the program's handler, and makes a verdict of whatever that does.

So if it raises, the failure is the client's own, and the record is not to blame.
"""

# The abandoned handlers of a group may outnumber the concurrency by this many.
_SPARE_ABANDONED = 100
# Nothing tells this event loop when a handler that another one abandoned returns.
_BLOCKED_REVIEWED_EVERY = 0.05
# How long the end of the work waits for abandoned handlers to clean up.
_CLEAN_UP_TIME = 1.0


@dataclass(slots=True)
class _Running:
    """This is the state of a run that has been taken."""

    lease: Lease
    # When the handler was called on the run's present record.
    started_at: float
    task: asyncio.Task[None] = field(init=False)
    watchdog: asyncio.TimerHandle = field(init=False)
    is_interrupted: bool = False


class Handlers:
    """These are the tasks that run a group's records, one for each run that has been taken."""

    def __init__(
        self,
        stream: str,
        attempt: Attempt,
        inbox: Inbox,
        *,
        concurrency: int,
        timeout_ms: int,
        abandoned: Abandoned,
        on_news: Callable[[], None],
    ) -> None:
        self._stream = stream
        self._attempt = attempt
        self._inbox = inbox
        self._timeout_ms = timeout_ms
        self._abandoned = abandoned
        self._max_abandoned = concurrency + _SPARE_ABANDONED
        self._on_news = on_news
        self._loop = asyncio.get_running_loop()
        self._running: dict[Run, _Running] = {}
        self._abandoned_tasks: set[asyncio.Task[None]] = set()
        self._next_review: asyncio.TimerHandle | None = None
        self._was_released = asyncio.Event()
        self.failure: asyncio.Future[BaseException] = self._loop.create_future()
        """This gives the first failure of the client's own, after which nothing more starts."""

    def start_runs(self) -> None:
        while run := self._inbox.take(now := time.monotonic()):
            running = _Running(Lease(partial(getattr, run.seat, "deadline")), started_at=now)
            self._running[run] = running
            running.task = self._loop.create_task(self._run(run, running))
            # A callback, since a task that is cancelled before it starts runs none of its own code.
            running.task.add_done_callback(partial(self._on_task_done, run))
            self._watch(run, running)
        if self._next_review is None and self._inbox.has_blocked():
            self._next_review = self._loop.call_later(_BLOCKED_REVIEWED_EVERY, self._review_blocked)

    async def finish(self) -> None:
        """Starts nothing new, and waits until each running handler has returned or is abandoned."""
        self._inbox.close()
        self._on_news()
        while self._running:
            self._was_released.clear()
            await self._was_released.wait()
        if self._abandoned_tasks:
            await asyncio.wait(self._abandoned_tasks, timeout=_CLEAN_UP_TIME)

    def interrupt(self) -> None:
        for running in self._running.values():
            _interrupt(running)

    async def _run(self, run: Run, running: _Running) -> None:
        lease = running.lease
        while not lease.has_ended and self._inbox.may_go_on(now := time.monotonic(), run):
            running.started_at = now
            stored, attempt, redriven = run.records[0]
            job = Job(self._stream, run.seat.partition, *contents(stored), attempt, redriven, _lease=lease)
            verdict = await self._attempt(job)
            # A handler that was told to stop may have returned with its work half done.
            if lease.has_ended:
                return
            now = time.monotonic()
            self._inbox.settle(run, verdict._failure, now - running.started_at)
            self._on_news()
            if run.records:
                running.started_at = math.inf
                # A handler that never waits must not keep renewals from being sent.
                await asyncio.sleep(0)

    def _on_task_done(self, run: Run, task: asyncio.Task[None]) -> None:
        if not task.cancelled() and (error := task.exception()):
            self._fail(error)
        if run in self._running:
            self._release(run)

    def _release(self, run: Run) -> None:
        self._running.pop(run).watchdog.cancel()
        self._inbox.release(time.monotonic(), run)
        self._was_released.set()
        self.start_runs()
        self._on_news()

    def _fail(self, error: BaseException) -> None:
        self._inbox.close()
        if not self.failure.done():
            self.failure.set_result(error)

    def _review_blocked(self) -> None:
        self._next_review = None
        self._inbox.review_blocked(time.monotonic())
        self.start_runs()
        self._on_news()

    def _watch(self, run: Run, running: _Running) -> None:
        """Sets one timer for a whole run, since one for each record would slow quick handlers down."""
        now = time.monotonic()
        due_at = min(running.started_at, now) + self._timeout_ms / 1000
        if not running.is_interrupted:
            due_at = min(due_at, run.seat.deadline)
        running.watchdog = self._loop.call_later(due_at - now, self._check, run, running)

    def _check(self, run: Run, running: _Running) -> None:
        if running.task.done() or not run.records:
            return
        place = f"{self._stream}:{run.seat.partition}:{run.records[0].record.offset}"
        if time.monotonic() >= running.started_at + self._timeout_ms / 1000:
            log.warning("the handler gave no answer on %s within its timeout, so the attempt has failed", place)
            self._abandon(run, running)
            return
        if not running.is_interrupted and running.lease.is_over():
            log.warning("the lease on %s could not be renewed, so its handler must stop; it will run again", place)
            _interrupt(running)
        self._watch(run, running)

    def _abandon(self, run: Run, running: _Running) -> None:
        """Fails a handler's attempt, and frees its place. Its key stays busy until it returns."""
        offset = run.records[0].record.offset

        def forget(task: asyncio.Task[None]) -> None:
            self._abandoned.remove(run.lane, offset)
            self._abandoned_tasks.remove(task)

        self._abandoned.add(run.lane, offset)
        self._abandoned_tasks.add(running.task)
        running.task.add_done_callback(forget)
        _interrupt(running)
        self._inbox.settle(run, _verdict.timed_out(self._timeout_ms), self._timeout_ms / 1000)
        if (count := self._abandoned.count()) > self._max_abandoned:
            advice = "make the handler stop when it is told to, and restart this process"
            self._fail(Error("LIMIT_REACHED", f"{count} handlers still run after their timeout; {advice}"))
        self._release(run)


def _interrupt(running: _Running) -> None:
    running.is_interrupted = True
    running.lease.end()
    running.task.cancel()
