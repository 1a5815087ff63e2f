"""Puts off the end of a rank that is sent SIGTERM, so that a last snapshot can be taken.

A handler of the user's takes the place of ours, and then runs as it would in a script.
"""

import ctypes
import os
import signal
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from nbdist import probes
from nbdist.protocol.control import GRACE_SECONDS, PASSED_ON

_TERM = {signal.SIGTERM}
_OURS, _WORKERS = 0, 255  # In the pipe, beside the numbers of the signals that Python has caught.
_SAME_SECONDS = 2.0  # A signal that the coordinator passes on this soon is the one we had.


class Termination:
    """Hears SIGTERM through a pipe, which the link's thread reads even while the cell is stuck."""

    def __init__(self) -> None:
        self.fd, self._writable = os.pipe()
        os.set_blocking(self._writable, False)
        self._main = threading.get_ident()
        self._forking = threading.local()
        self.was_handled = False  # A handler of the user's has been told that the end is near.
        self._heard_at: dict[int, float] = {}
        self._ends_at: float | None = None

    def install(self) -> None:
        signal.signal(signal.SIGTERM, self.handler)
        signal.set_wakeup_fd(self._writable, warn_on_full_buffer=False)
        os.register_at_fork(
            before=self._block, after_in_parent=self._unblock, after_in_child=self._forget
        )
        if hasattr(signal, "sigtimedwait"):
            probes.WORKERS_GRACE.run(self._spare_workers)

    def handler(self, *_: object) -> None:
        self._write(_OURS)  # A library may have taken the wake-up descriptor.

    @property
    def handled(self) -> tuple[int, ...]:
        """The signals for which the user has a handler, of those that end a cluster."""
        handlers = ((int(number), signal.getsignal(number)) for number in PASSED_ON)
        return tuple(number for number, own in handlers if callable(own) and own != self.handler)

    # On the link's thread.

    def hear(self) -> bool:
        """Read the pipe, and say whether this rank or a loader's worker has been told to end."""
        numbers = set(os.read(self.fd, 4096))
        self._heard_at |= dict.fromkeys(numbers, time.monotonic())
        self.was_handled |= signal.SIGTERM in numbers and signal.SIGTERM in self.handled
        ours = signal.getsignal(signal.SIGTERM) == self.handler and numbers & {_OURS, *_TERM}
        if ours and self._ends_at is None:
            self._ends_at = time.monotonic() + GRACE_SECONDS
        return bool(numbers & {_OURS, _WORKERS, *_TERM})

    def pass_on(self, number: int) -> None:
        """Have the user's handler run, unless it just has."""
        self.was_handled |= number in self.handled
        since = time.monotonic() - self._heard_at.get(number, float("-inf"))
        if number in self.handled and since > _SAME_SECONDS:
            signal.pthread_kill(self._main, number)

    def end_if_due(self, now: bool = False) -> None:
        """Let a signal that was put off end the process, `now` or when its grace is over."""
        if self._ends_at is not None and (now or time.monotonic() > self._ends_at):
            _die()

    # In the rank's children, which `terminate` must still end.

    def _block(self) -> None:
        self._forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, _TERM)

    def _unblock(self) -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, self._forking.mask)

    def _forget(self) -> None:
        signal.set_wakeup_fd(-1)
        if signal.getsignal(signal.SIGTERM) == self.handler:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
        self._unblock()

    def _spare_workers(self) -> None:
        """Give a loader's workers the same grace, or the cell would fail before its safe point."""
        from torch.utils.data._utils import signal_handling

        module: Any = signal_handling
        original: Callable[[], None] = module._set_worker_signal_handlers

        def set_handlers() -> None:
            original()
            signal.pthread_sigmask(signal.SIG_BLOCK, _TERM)
            threading.Thread(target=self._await_in_worker, daemon=True).start()

        module._set_worker_signal_handlers = set_handlers

    def _await_in_worker(self) -> None:
        received: Any = signal.sigwaitinfo(_TERM)
        ends_at = time.monotonic() + GRACE_SECONDS
        while received is not None and received.si_pid != os.getpid():
            if received.si_pid == os.getppid():  # Its loader is done with it.
                os._exit(0)
            self._write(_WORKERS)
            received = signal.sigtimedwait(_TERM, max(0, ends_at - time.monotonic()))
        _die()

    def _write(self, number: int) -> None:
        with suppress(OSError):
            os.write(self._writable, bytes([number]))


def _die() -> None:
    """End the process by SIGTERM, from any thread. Python's `signal` is only for the main one."""
    ctypes.CDLL(None).signal(signal.SIGTERM, None)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _TERM)
    signal.raise_signal(signal.SIGTERM)
