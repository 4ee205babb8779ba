"""Decides when a client with several servers checks the one that it uses."""

import asyncio
import weakref
from collections.abc import Callable, Coroutine
from typing import Any

_CHECK_EVERY = 1.0


class HealthWatch:
    """This runs a check every so often, and at once when it is prompted. Only one runs at a time."""

    def __init__(self, check: Callable[[], Coroutine[Any, Any, None]]) -> None:
        # The reference is weak, so that the timer does not keep alive a client that nobody has closed.
        self._check = weakref.WeakMethod(check)
        self._timer: asyncio.TimerHandle | None = None
        self._checking: asyncio.Task[None] | None = None
        self._is_prompted = False
        self._is_closed = False

    def start(self) -> None:
        """Begins the regular checks, unless they have begun."""
        if not (self._timer or self._checking or self._is_closed):
            self._timer = asyncio.get_running_loop().call_later(_CHECK_EVERY, self._begin)

    def prompt(self) -> None:
        """Checks now, since the server has refused a call or cannot be reached."""
        self._is_prompted = True
        self._begin()

    async def settle(self) -> None:
        """Waits for a check that was prompted, so that a call which is made again goes to the server that it finds."""
        if self._is_prompted and self._checking:
            await asyncio.wait([self._checking])

    async def close(self) -> None:
        self._is_closed = True
        self._cancel_timer()
        if self._checking:
            self._checking.cancel()
            await asyncio.wait([self._checking])

    def _begin(self) -> None:
        self._cancel_timer()
        check = self._check()
        if check and not (self._checking or self._is_closed):
            self._checking = asyncio.create_task(check())
            self._checking.add_done_callback(self._on_checked)

    def _on_checked(self, task: asyncio.Task[None]) -> None:
        self._checking = None
        self._is_prompted = False
        self.start()

    def _cancel_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None
