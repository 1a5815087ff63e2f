"""What the ranks have logged. It outlives them, and any client."""

import struct
from bisect import bisect_left
from collections import deque

from nbdist.protocol.metrics import MAX_POINTS, POINT, Logged, Mark, Points

_RECORD = struct.Struct("<qddIHH")  # As POINT.
_MAX_MARKS = 2000
_MAX_NAMES = 2**16


class Metrics:
    """The coordinator's thread owns it.

    Past `most` points it keeps the newest quarter whole, and only the extremes of the rest.
    """

    def __init__(self, most: int = MAX_POINTS) -> None:
        self.run_id = 0
        self.step: int | None = None  # The last that was logged in this run.
        self._most = most
        self._records = bytearray()
        self._keys: dict[str, int] = {}
        self._marks: deque[Mark] = deque(maxlen=_MAX_MARKS)
        self._thinnings = 0
        self._width = 2  # Steps, among which only the extremes are kept.

    def begin_run(self, step: int | None = None) -> None:
        self.run_id, self.step = self.run_id + 1, step

    def add(self, rank: int, logged: Logged) -> None:
        keys, pack = self._keys, _RECORD.pack
        for key, step, time, value in logged.points:
            if key in keys or len(keys) < _MAX_NAMES:
                number = keys.setdefault(key, len(keys))
                self._records += pack(step, time, value, self.run_id, number, rank)
                self.step = step
        if len(self._records) > self._most * _RECORD.size:
            self._thin()

    def mark(self, kind: str, text: str) -> None:
        if self.step is not None:
            self._marks.append(Mark(kind, text, self.step, self.run_id))

    def since(self, cursor: tuple[int, int], run_id: int) -> Points:
        whole = cursor[0] != self._thinnings or not cursor[1]
        start = self._start_of(run_id) if whole else cursor[1]
        return Points(
            (self._thinnings, len(self._records)),
            whole,
            list(self._keys),
            bytes(memoryview(self._records)[start:]),
            [mark for mark in self._marks if mark.run_id >= run_id],
            self._thinnings > 0,
        )

    def _start_of(self, run_id: int) -> int:
        places = range(0, len(self._records), _RECORD.size)
        index = bisect_left(
            places, run_id, key=lambda at: _RECORD.unpack_from(self._records, at)[3]
        )
        return index * _RECORD.size

    def _thin(self) -> None:
        import numpy as np  # Most clusters never need it.

        from nbdist.protocol.thinning import extremes

        points, quarter = np.frombuffer(self._records, POINT), self._most // 4
        old, new = points[:-quarter], points[-quarter:]
        while True:
            series = old["run_id"].astype(np.int64) << 32 | old["key"].astype(np.int64) << 16
            old = old[extremes(old["value"], series | old["rank"], old["step"] // self._width)]
            if len(old) <= quarter or self._width > np.ptp(old["step"]):
                break
            self._width *= 2
        self._records = bytearray(np.concatenate([old[-quarter:], new]).tobytes())
        self._thinnings += 1
