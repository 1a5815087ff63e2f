"""Runs the kernel's event loop when there is use for it: in a cell, and between tasks."""

import asyncio
import contextvars
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

T = TypeVar("T")


class EventLoop:
    """Lends the main thread to an asyncio loop, and takes it back. Any thread may `wake` it."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._spare: asyncio.AbstractEventLoop | None = None
        self._idling = False

    def idle(self, until: Callable[[], bool]) -> None:
        """Serve widgets and the user's own asyncio tasks. `until` is asked after each `wake`."""
        self._idling = True
        try:
            self._run_until(until)
        finally:
            self._idling = False

    def wake(self) -> None:
        if self._idling:
            loop = self._loop
            loop.call_soon_threadsafe(loop.stop)

    def run(self, coroutine: Coroutine[Any, Any, T]) -> T:
        """Give a coroutine's result. Its context variables last, as from one plain cell on."""
        loop, context = self._loop, contextvars.copy_context()
        task = loop.create_task(coroutine, context=context)
        task.add_done_callback(lambda _: loop.stop())
        self._run_until(task.done)
        for variable, value in context.items():
            variable.set(value)
        return task.result()

    @contextmanager
    def set_aside(self) -> Iterator[None]:
        """Leave the loop in which a halted cell stands, so that visits can run in another."""
        own, running = self._loop, asyncio._get_running_loop()
        task = asyncio.current_task() if running else None
        self._loop = self._spare = self._spare or asyncio.new_event_loop()
        if running and task:
            asyncio._leave_task(running, task)
        asyncio._set_running_loop(None)
        try:
            yield
        finally:
            self._loop = own
            asyncio._set_running_loop(running)
            if running and task:
                asyncio._enter_task(running, task)

    def _run_until(self, done: Callable[[], bool]) -> None:
        while not done():
            with suppress(KeyboardInterrupt, SystemExit):  # From a task of the user's.
                self._loop.run_forever()


LOOP_BOUNDARY = EventLoop._run_until.__code__  # An exception must not be raised into its callees.
