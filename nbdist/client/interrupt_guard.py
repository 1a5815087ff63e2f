"""Counts interrupts instead of raising them, so that none can leave the cluster half changed."""

import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self

# Jupyter interrupts a kernel just before it asks it to shut down or restart. This is how long
# that request may take to follow.
_SHUTDOWN_SECONDS = 0.25


class InterruptGuard:
    """Holds SIGINT back while it is entered on the main thread. On any other it does nothing.

    If the ranks outlive this kernel, a press counts only once no shutdown has followed it.
    """

    def __init__(self, ranks_outlive_us: bool = False) -> None:
        ipython = sys.modules.get("IPython") if ranks_outlive_us else None
        shell = ipython.get_ipython() if ipython else None
        self._shell = shell if getattr(shell, "kernel", None) else None
        self._times: list[float] = []
        self._seen = 0
        self._previous: Any = None

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            self._previous = signal.signal(signal.SIGINT, self._press)
        return self

    def __exit__(self, *exception: object) -> None:
        if self._previous is not None:
            signal.signal(signal.SIGINT, self._previous)

    @property
    def pressed(self) -> bool:
        return bool(self._times)

    @property
    def undecided(self) -> bool:
        """Whether a press is waiting to see if a shutdown follows."""
        return self._shell is not None and len(self._times) > self._seen

    @property
    def leaving(self) -> bool:
        """Whether this kernel has been asked to shut down, and must leave the ranks at work."""
        return self._shell is not None and self._shell.exit_now  # Set by the control thread.

    def newly_pressed(self) -> bool:
        before = time.monotonic() - (0 if self._shell is None else _SHUTDOWN_SECONDS)
        seen, self._seen = self._seen, sum(pressed <= before for pressed in self._times)
        return self._seen > seen

    @contextmanager
    def cutting_short(self) -> Iterator[None]:
        """Let a press end a block that waits on the user, and count that press."""
        try:
            if self._previous is not None:
                signal.signal(signal.SIGINT, signal.default_int_handler)
            try:
                yield
            finally:
                if self._previous is not None:
                    signal.signal(signal.SIGINT, self._press)
        except KeyboardInterrupt:
            self._press()

    def _press(self, *_: object) -> None:
        self._times.append(time.monotonic())
