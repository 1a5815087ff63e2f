"""Counts interrupts instead of raising them, so that none can leave the cluster half changed."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self


class InterruptGuard:
    """Holds SIGINT back while it is entered on the main thread. On any other it does nothing."""

    def __init__(self) -> None:
        self.presses = 0
        self._seen = 0
        self._previous: Any = None

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            self._previous = signal.signal(signal.SIGINT, self._press)
        return self

    def __exit__(self, *exception: object) -> None:
        if self._previous is not None:
            signal.signal(signal.SIGINT, self._previous)

    def newly_pressed(self) -> bool:
        seen, self._seen = self._seen, self.presses
        return self._seen > seen

    @contextmanager
    def cutting_short(self) -> Iterator[None]:
        """For a block that waits on the user: a press ends it, and is counted."""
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

    def _press(self, *_: Any) -> None:
        self.presses += 1
