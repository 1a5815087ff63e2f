"""Delivers an interrupt to the task that it names, and only where nothing of ours can break."""

import asyncio
import signal
import sys
import threading
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Iterator, Sequence
from contextlib import contextmanager
from types import CodeType, FrameType, ModuleType
from typing import Any, TypeVar

from nbdist.group.torch_internals import not_compiled

# Not SIGINT, whose handler is the user's to set. This one is harmless when it is not handled.
_NUDGE = signal.SIGURG

T = TypeVar("T")


@not_compiled
class Interrupts:
    """Delivers each press of the stop button once, on the main thread. Any thread may `request`.

    While a `protected` module or package is on the stack it is held back, for that code to `take`.
    """

    def __init__(self, protected: Iterable[ModuleType], barriers: Sequence[CodeType]) -> None:
        """A task's code beneath one of the `barriers` is suspended, and does not count."""
        self._barriers = barriers
        self._protected = tuple(str(m.__file__).removesuffix("__init__.py") for m in protected)
        self.delivered = 0  # The task's last press that was.
        self.task: int | None = None  # While the user's code runs.
        self._due: tuple[int, int, Callable[[], bool]] | None = None
        self._awaiting: asyncio.Task[Any] | None = None
        self._main = threading.get_ident()
        self._half_made: set[int] = set()  # The ids of objects whose `__init__` was interrupted.

    def install(self) -> None:
        """Set our signal handlers. As in a plain cell, the user's own ends with its cell."""
        signal.signal(_NUDGE, self._on_nudge)
        signal.signal(signal.SIGINT, self._on_sigint)
        if sys.unraisablehook is sys.__unraisablehook__:
            sys.unraisablehook = self._on_unraisable

    def request(self, task: int, press: int, ready: Callable[[], bool] = lambda: True) -> None:
        """Ask for a task to be interrupted. It may not have begun yet, or may have ended."""
        self._due = task, press, ready
        self.nudge()

    def nudge(self) -> bool:
        """Signal again, if an interrupt has yet to find a safe moment."""
        if self._is_due():
            signal.pthread_kill(self._main, _NUDGE)
        return self._press() > 0

    def take(self) -> bool:
        """Whether the caller should now raise KeyboardInterrupt."""
        if not self._is_due() or threading.get_ident() != self._main or self.users_handler():
            return False
        self.delivered = self._press()
        return True

    def deliver(self, press: int, frame: FrameType | None) -> None:
        """Do what SIGINT does in a script, except to end the process. Main thread only."""
        if press > self.delivered:
            self.delivered = press
            (self.users_handler() or signal.default_int_handler)(int(signal.SIGINT), frame)

    def deliver_pending(self, frame: FrameType | None) -> None:
        """Deliver a press that was held back, without waiting to catch up with other ranks."""
        self.deliver(self._press(), frame)

    def is_being_handled(self) -> bool:
        found: Any = sys._current_exceptions().get(self._main) if self.delivered else None
        error = found[1] if isinstance(found, tuple) else found  # A tuple before Python 3.12.
        for _ in range(100):
            if error is None or isinstance(error, KeyboardInterrupt):
                break
            error = error.__context__
        return isinstance(error, KeyboardInterrupt)

    def _press(self) -> int:
        """Give the press that has yet to be delivered, or 0."""
        due = self._due
        return due[1] if due and due[0] == self.task and due[1] > self.delivered else 0

    def _is_due(self) -> bool:
        due = self._due
        return due is not None and self._press() > 0 and due[2]()

    def users_handler(self) -> Any:
        handler = signal.getsignal(signal.SIGINT)
        plain = handler in (self._on_sigint, signal.default_int_handler)
        return handler if callable(handler) and not plain else None

    def _may_raise_in(self, frame: FrameType | None) -> bool | None:
        """Say whether the user's code runs here, unprotected. None if it is not running at all."""
        while frame is not None and not any(frame.f_code is each for each in self._barriers):
            if is_task_boundary(frame.f_code):
                return True
            code = frame.f_code
            if code.co_filename.startswith(self._protected) or code is self._on_unraisable.__code__:
                return False
            frame = frame.f_back
        return None

    def _on_sigint(self, number: int, frame: FrameType | None) -> None:
        if self._may_raise_in(frame):
            raise KeyboardInterrupt

    def _on_nudge(self, number: int, frame: FrameType | None) -> None:
        if not self._is_due():
            return
        allowed = self._may_raise_in(frame)
        if allowed:
            self._half_made = set(_being_made(frame))
            self.deliver(self._press(), frame)
        elif allowed is None and (awaiting := self._awaiting) is not None:
            # The cell is suspended in an `await`, and raising here would end the event loop.
            awaiting.get_loop().call_soon_threadsafe(self._cancel, awaiting)

    def _on_unraisable(self, unraisable: Any) -> None:
        """Make a press due again if it was raised in a finaliser, which Python would ignore.

        Say nothing of a finaliser that misses an attribute because of a press.
        """
        error = unraisable.exc_value
        is_ours = type(error) is KeyboardInterrupt and threading.get_ident() == self._main
        if is_ours and self._due and self._due[:2] == (self.task, self.delivered):
            self.delivered -= 1
        elif type(error) is AttributeError and id(error.obj) in self._half_made:
            self._half_made.discard(id(error.obj))
        else:
            sys.__unraisablehook__(unraisable)

    def _cancel(self, awaiting: "asyncio.Task[Any]") -> None:
        if awaiting is self._awaiting and self._is_due():
            try:
                self.deliver(self._press(), None)
            except BaseException:
                awaiting.cancel()

    @contextmanager
    def halted(self) -> Iterator[None]:
        """Spare the halted task any interrupt, and keep its handler for when it goes on."""
        awaiting, handler = self._awaiting, signal.getsignal(signal.SIGINT)
        self.task = self._awaiting = None
        self.install()
        try:
            yield
        finally:
            self._awaiting = awaiting
            signal.signal(signal.SIGINT, handler)

    def allow(self, task: int, work: Callable[[], T]) -> T:
        """Do the user's work, which this task's interrupts may end."""
        self.delivered, self.task = 0, task
        try:
            if self.take():
                raise KeyboardInterrupt
            return as_task(work)
        finally:
            self.task = self._awaiting = None
            self.install()

    def allow_awaiting(
        self,
        work: Callable[[], Awaitable[object]],
        run: Callable[[Coroutine[Any, Any, None]], None],
    ) -> None:
        """Have `run` await work in an event loop, inside `allow`, and raise what it raised."""
        # Not as the task's result: on Python 3.12 an error's frames lead back to that task, and
        # the cycle would keep their tensors.
        errors: list[BaseException] = []

        async def guarded() -> None:
            self._awaiting = asyncio.current_task()
            try:
                await _interruptible_coroutine(work)
            except BaseException as error:
                errors.append(error)
            finally:
                self._awaiting = None

        run(guarded())
        if errors:
            raise errors.pop()


def _being_made(frame: FrameType | None) -> Iterator[int]:
    while frame is not None and not is_task_boundary(frame.f_code):
        if frame.f_code.co_name == "__init__" and "self" in frame.f_locals:
            yield id(frame.f_locals["self"])
        frame = frame.f_back


def as_task(work: Callable[[], T]) -> T:
    """Do work whose frames are the user's: an interrupt may end it, and a snapshot holds them."""
    return work()


async def _interruptible_coroutine(work: Callable[[], Awaitable[object]]) -> None:
    await work()


def is_task_boundary(code: CodeType) -> bool:
    """Say whether the frames that this code calls are the user's."""
    return code is as_task.__code__ or code is _interruptible_coroutine.__code__
