"""Stamps a rank's output with the time, and with how far its calls have got."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from nbdist.group.ledger import Ledger
from nbdist.protocol.reports import WORLD, group_name
from nbdist.protocol.timestamps import Timestamp

_SHARED_SECONDS = 0.01


class Timestamps:
    """Gives any thread a timestamp. Quick prints, with no call between, share one."""

    def __init__(self) -> None:
        self.ledger: Ledger | None = None
        self.begin()

    def begin(self) -> None:
        self._began, self._first = time.time(), self._counts()
        self._last, self._calls, self._transfers = Timestamp(), -1, 0

    @contextmanager
    def halted(self) -> Iterator[None]:
        """Let the halted cell's counts go on afterwards from where they were."""
        began, counts = self._began, self.settle()
        try:
            yield
        finally:
            self.begin()
            self._began = began
            self._first = [now - so_far for now, so_far in zip(self._first, counts, strict=True)]

    def now(self) -> Timestamp:
        now, calls = time.time(), self.ledger.calls if self.ledger else 0
        if calls != self._calls or not 0 <= now - self._last.time < _SHARED_SECONDS:
            collectives, transfers, since = self.settle()
            self._last = Timestamp(collectives, now, now - self._began, since)
            self._calls, self._transfers = calls, transfers
        return self._last

    @property
    def follows_transfer(self) -> bool:
        """Whether the last timestamp came after a transfer, and so may yet lie between two."""
        return self._transfers > 0

    def settle(self) -> list[int]:
        """Note whether a transfer has followed the last timestamp, before that is sent."""
        counts = [now - first for now, first in zip(self._counts(), self._first, strict=True)]
        self._last.relayed = 0 < self._transfers < counts[1]
        return counts

    def _counts(self) -> list[int]:
        """Collectives on the world group, transfers, and all calls."""
        if self.ledger is None:
            return [0, 0, 0]
        logs, calls = list(self.ledger.logs.values()), self.ledger.calls
        world = sum(log.issued for log in logs if group_name(log.name) == WORLD)
        return [world, calls - sum(log.issued for log in logs), calls]
