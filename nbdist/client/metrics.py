"""Keeps a client's copy of what the ranks have logged."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from nbdist.client.session import Session
from nbdist.protocol import requests
from nbdist.protocol.metrics import POINT, Mark, Points
from nbdist.ranksets import BadOption

if TYPE_CHECKING:
    import numpy as np


class Mirror:
    """Copies the coordinator's points, and holds no more. One thread at a time may use it."""

    def __init__(self, session: Session, run_id: int = 0) -> None:
        self.records = bytearray()
        self.keys: Sequence[str] = ()
        self.marks: Sequence[Mark] = ()
        self.thinned = False
        self._session, self._run_id, self._cursor = session, run_id, (0, 0)

    def refresh(self) -> Points:
        news: Points = self._session.ask(requests.GetMetrics(self._cursor, self._run_id))
        if news.whole:
            self.records = bytearray()
        self.records += news.records
        self._cursor, self.thinned = news.cursor, news.thinned
        self.keys, self.marks = news.keys, news.marks
        return news

    def check_logged(self) -> None:
        if not self.records:
            raise BadOption("Nothing has been logged. In a cell, call `nbdist.log(loss=loss)`.")

    def points(self) -> "np.ndarray":
        """Give a view of the points, which must be dropped before the next `refresh`."""
        import numpy as np

        return np.frombuffer(self.records, POINT)


def rows(session: Session) -> list[dict[str, float]]:
    mirror = Mirror(session)
    mirror.refresh()
    found: dict[tuple[float, int, int], dict[str, float]] = {}
    for step, time, value, _, key, rank in mirror.points().tolist():
        row = found.setdefault((time, rank, step), {"rank": rank, "step": step, "time": time})
        row[mirror.keys[key]] = value
    return [found[key] for key in sorted(found)]
