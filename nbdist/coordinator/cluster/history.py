"""What has happened to a cluster, in order and within bounds."""

import heapq
import itertools
from collections import deque
from dataclasses import dataclass

from nbdist import ranksets
from nbdist.protocol.status import HistoryEvent

MAX_EVENTS = 1000  # Of each kind, so that routine ones cannot push a fault out.


@dataclass(slots=True)
class _Entry:
    serial: int
    time: float
    subject: str | list[int]
    change: str
    cause: str

    def event(self) -> HistoryEvent:
        subject = self.subject if isinstance(self.subject, str) else ranksets.named(self.subject)
        return HistoryEvent(self.time, subject, self.change, self.cause)


class History:
    """The newest events. The coordinator's thread owns it.

    Ranks that make the same change for the same cause, one after another, share an event.
    """

    def __init__(self) -> None:
        self._serials = itertools.count()
        self._notable: deque[_Entry] = deque(maxlen=MAX_EVENTS)
        self._routine: deque[_Entry] = deque(maxlen=MAX_EVENTS)
        self._last: _Entry | None = None

    def add(self, time: float, subject: str | int, change: str, cause: str, routine: bool) -> None:
        """A number is a rank's."""
        last = self._last
        alike = last is not None and (last.change, last.cause) == (change, cause)
        if alike and last and isinstance(last.subject, list) and isinstance(subject, int):
            last.subject.append(subject)
            return
        whom = [subject] if isinstance(subject, int) else subject
        self._last = _Entry(next(self._serials), time, whom, change, cause)
        (self._routine if routine else self._notable).append(self._last)

    def events(self, routine: bool) -> list[HistoryEvent]:
        both = heapq.merge(self._notable, self._routine if routine else (), key=lambda e: e.serial)
        return [entry.event() for entry in both]
