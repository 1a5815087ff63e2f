"""What the ranks have logged. It outlives them, and any client."""

import mmap
from array import array
from bisect import bisect_left
from collections import deque

from nbdist.protocol.metrics import MAX_POINTS, POINT, RECORD, Logged, Mark, Points

_CHUNK = 2**16
_MAX_MARKS = 2000
_MAX_NAMES = 2**16


class Metrics:
    """Keeps every rank's points, packed.

    Past `most` points it keeps the newest quarter whole, and only the extremes of the rest.
    """

    def __init__(self, most: int = MAX_POINTS) -> None:
        self.run_id = 0
        self.step: int | None = None  # The last that was logged in this run.
        self._most = most
        # It takes memory only as it fills, and never moves, which would need room for two.
        self._records = mmap.mmap(-1, most * RECORD.size, mmap.MAP_PRIVATE)
        self._keys: dict[str, int] = {}
        self._marks: deque[Mark] = deque(maxlen=_MAX_MARKS)
        self._thinnings = 0
        self._width = 2  # Steps, among which only the extremes are kept.

    def begin_run(self, step: int | None = None) -> None:
        self.run_id, self.step = self.run_id + 1, step

    def add(self, rank: int, logged: Logged) -> None:
        keys = self._keys
        if len(keys.keys() | logged.keys) > _MAX_NAMES:
            return
        numbers = [keys.setdefault(key, len(keys)) for key in logged.keys]
        records = bytearray(logged.records)
        count, view = len(records) // RECORD.size, memoryview(records)
        words, halves = view.cast("I"), view.cast("H")
        words[6::8] = array("I", [self.run_id]) * count  # These are the columns of POINT.
        halves[14::16] = array("H", map(numbers.__getitem__, halves[14::16]))
        halves[15::16] = array("H", [rank]) * count
        quarter = self._most // 4 * RECORD.size
        for start in range(0, len(records), quarter):
            if self._records.tell() + len(part := view[start : start + quarter]) > len(
                self._records
            ):
                self._records.seek(self._thin() * RECORD.size)
            self._records.write(part)
        self.step = RECORD.unpack_from(records, -RECORD.size)[0]

    def mark(self, kind: str, text: str) -> None:
        if self.step is not None:
            self._marks.append(Mark(kind, text, self.step, self.run_id))

    def since(self, cursor: tuple[int, int], run_id: int) -> Points:
        whole = cursor[0] != self._thinnings or not cursor[1]
        start = self._start_of(run_id) if whole else cursor[1]
        return Points(
            (self._thinnings, self._records.tell()),
            whole,
            list(self._keys),
            self._records[start : self._records.tell()],
            [mark for mark in self._marks if mark.run_id >= run_id],
            self._thinnings > 0,
        )

    def _start_of(self, run_id: int) -> int:
        places = range(0, self._records.tell(), RECORD.size)
        index = bisect_left(places, run_id, key=lambda at: RECORD.unpack_from(self._records, at)[3])
        return index * RECORD.size

    def _thin(self) -> int:
        """Move the newest points and the extremes of the rest to the front, and count them."""
        import numpy as np  # Most clusters never need it.

        from nbdist.protocol.thinning import extremes

        def thinned(chunk: np.ndarray) -> np.ndarray:
            series = chunk["run_id"].astype(np.int64) << 32 | chunk["key"].astype(np.int64) << 16
            stretches = chunk["step"] // self._width
            return chunk[extremes(chunk["value"], series | chunk["rank"], stretches)]

        points = np.frombuffer(self._records, POINT, self._records.tell() // RECORD.size)
        quarter = self._most // 4
        count, new = len(points) - quarter, points[-quarter:]
        while True:
            old, count = points[:count], 0
            for start in range(0, len(old), _CHUNK):
                kept = thinned(old[start : start + _CHUNK])
                points[count : count + len(kept)], count = kept, count + len(kept)
            if count <= quarter or self._width > np.ptp(points["step"][:count]):
                break
            self._width *= 2
        kept = points[max(0, count - quarter) : count]
        points[: len(kept)] = kept
        points[len(kept) :][:quarter] = new
        self._thinnings += 1
        return len(kept) + quarter
