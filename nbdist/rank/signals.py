"""Keeps the user's signal handlers from ending the rank between cells.

torch's own raises when a DataLoader's worker dies, and there only the event loop would catch it.
"""

import signal
from collections.abc import Callable
from functools import partial
from types import FrameType
from typing import Any

from nbdist.rank import tracebacks

_SIGNALS = sorted(signal.valid_signals() - {signal.SIGINT, signal.SIGURG})
_MAX_NEWS = 10


class SignalGuard:
    """Keeps for the next cell what a signal's handler raises while this is up."""

    def __init__(self, ours: Callable[..., None]) -> None:
        self._ours = ours  # A handler that needs no guard.
        self._handlers: dict[int, tuple[Any, Any]] = {}
        self._news: dict[str, None] = {}

    def put_up(self) -> None:
        for number in _SIGNALS:
            handler = signal.getsignal(number)
            if number not in self._handlers and callable(handler) and handler != self._ours:
                self._handlers[number] = handler, (guarded := partial(self._call, handler, number))
                signal.signal(number, guarded)

    def take_down(self) -> list[str]:
        """Gives what has happened meanwhile."""
        handlers, self._handlers, news, self._news = self._handlers, {}, list(self._news), {}
        for number, (handler, guarded) in handlers.items():
            if signal.getsignal(number) is guarded:
                signal.signal(number, handler)
        return news

    def _call(
        self, handler: Callable[..., Any], number: int, _: int, frame: FrameType | None
    ) -> None:
        try:
            handler(number, frame)
        except BaseException as error:
            name = getattr(number, "name", number)
            if len(self._news) < _MAX_NEWS:
                summary = tracebacks.failure(error).summary
                self._news[f"Between cells, the handler of signal {name} raised {summary}"] = None
