"""Delivers an interrupt to the task that it names, and only where nothing of ours can break."""

import asyncio
import signal
import threading
from collections.abc import Awaitable, Callable, Iterable
from types import FrameType, ModuleType
from typing import Any

from nbdist.group.torch_internals import not_compiled


class Interrupts:
    """Any thread may `request` one. It is raised once, on the main thread.

    While a `protected` module or package is on the stack it is held back, for that code to `take`.
    """

    def __init__(self, protected: Iterable[ModuleType]) -> None:
        self._protected = tuple(str(m.__file__).removesuffix("__init__.py") for m in protected)
        self.delivered = False
        self._task: int | None = None
        self._due: int | None = None
        self._awaiting: asyncio.Task[Any] | None = None
        self._main = threading.get_ident()

    def install(self) -> None:
        signal.signal(signal.SIGINT, self._handle)

    def request(self, task: int) -> None:
        """The task may not have begun yet, or may have ended."""
        self._due = task
        self.nudge()

    def nudge(self) -> bool:
        """Signal again, if an interrupt has yet to find a safe moment."""
        due = self._is_due()
        if due:
            signal.pthread_kill(self._main, signal.SIGINT)
        return due

    def take(self) -> bool:
        """Whether the caller should now raise KeyboardInterrupt."""
        if not self._is_due() or threading.get_ident() != self._main:
            return False
        self._due, self.delivered = None, True
        return True

    async def allow(self, task: int, work: Callable[[], Awaitable[Any]]) -> Any:
        self.install()  # Lightning, for one, leaves the signal ignored.
        self.delivered, self._task, self._awaiting = False, task, asyncio.current_task()
        try:
            if self.take():
                raise KeyboardInterrupt
            return await _interruptible(work)
        finally:
            self._task = self._awaiting = None

    def _is_due(self) -> bool:
        return self._due is not None and self._due == self._task

    @not_compiled
    def _handle(self, number: int, frame: FrameType | None) -> None:
        while frame is not None:
            if frame.f_code is _interruptible.__code__:
                if self.take():
                    raise KeyboardInterrupt
                return
            if frame.f_code.co_filename.startswith(self._protected):
                return
            frame = frame.f_back
        # The cell is suspended in an `await`, and raising here would end the event loop.
        if (awaiting := self._awaiting) is not None:
            awaiting.get_loop().call_soon_threadsafe(self._cancel, awaiting)

    def _cancel(self, awaiting: "asyncio.Task[Any]") -> None:
        if awaiting is self._awaiting and self.take():
            awaiting.cancel()


async def _interruptible(work: Callable[[], Awaitable[Any]]) -> Any:
    return await work()
