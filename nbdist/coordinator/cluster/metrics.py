"""What the ranks have logged. It outlives them, and any client."""

import json
import mmap
from array import array
from bisect import bisect_left
from collections import deque
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from nbdist.coordinator.cluster.runs import Bookmark, Entry, Position, Rewind, Runs, Start
from nbdist.protocol.metrics import MAX_POINTS, POINT, RECORD, Cursor, Logged, Mark, Points

VERSION = 1  # That of a folder's file: a line of JSON, and then the points.
_CHUNK = 2**16
_MAX_MARKS = 2000
_MAX_NAMES = 2**16
_MAX_STRETCHES = 20_000
_THINNED = "Of older steps only the extremes are kept."
_FORGOTTEN = "The oldest runs have been dropped."


class Metrics:
    """Keeps every rank's points, packed.

    Past `most` points it keeps the newest quarter whole, and only the extremes of the rest.
    """

    def __init__(self, most: int = MAX_POINTS) -> None:
        self.runs = Runs()
        self.first_era = 0  # Where the chart of the job that runs begins.
        self.step: int | None = None  # The last that this cell has logged, since any restore.
        self._most = most
        # It takes memory only as it fills, and never moves, which would need room for two.
        self._records = mmap.mmap(-1, most * RECORD.size, mmap.MAP_PRIVATE)
        self._keys: dict[str, int] = {}
        self._marks: deque[Mark] = deque(maxlen=_MAX_MARKS)
        self._notes: set[str] = set()
        self._rewrites = 0
        self._width = 2  # Steps, among which only the extremes are kept.
        self._muted = False

    def begin_cell(self, size: int) -> None:
        self.runs.begin_cell(size)
        self.first_era, self.step = self.runs.era, None

    def resume_cell(self) -> None:
        """Go on with a cell, whose chart then shows its run from the start."""
        self.runs.begin_era()
        self.first_era = self.runs.first_era()

    def rewind(self, bookmark: Bookmark, size: int, resumes: bool) -> None:
        self.runs.rewind(bookmark, size, resumes)
        self.step = None

    @contextmanager
    def muted(self) -> Iterator[None]:
        """Ignore what is logged meanwhile, as by set-up cells that are replayed."""
        self._muted = True
        try:
            yield
        finally:
            self._muted = False

    def add(self, rank: int, logged: Logged) -> None:
        if self._muted or (numbers := self._numbers(logged.keys)) is None:
            return
        if len(self.runs.entries) >= _MAX_STRETCHES:
            count = len(self.runs.entries) // 2
            self._keep({old: old - count for old in range(count, len(self.runs.entries))})
            self.runs.forget(count)
            self._notes.add(_FORGOTTEN)
        if logged.new_run is not None:
            self.runs.begin(rank, logged.new_run)
            return
        records = bytearray(logged.records)
        self.step, last, *_ = RECORD.unpack_from(records, -RECORD.size)
        stretch = self.runs.place(rank, logged, RECORD.unpack_from(records)[1], last)
        count, view = len(records) // RECORD.size, memoryview(records)
        words, halves = view.cast("I"), view.cast("H")
        words[6::8] = array("I", [stretch]) * count  # These are the columns of POINT.
        halves[14::16] = array("H", map(numbers.__getitem__, halves[14::16]))
        halves[15::16] = array("H", [rank]) * count
        self._append(view)

    def mark(self, kind: str, text: str) -> None:
        if self.step is not None and (end := self._records.tell()):
            _, time, _, stretch, _, rank = RECORD.unpack_from(self._records, end - RECORD.size)
            if (step := self.runs.furthest_step(rank)) is not None:
                self._marks.append(Mark(kind, text, step, time, stretch))

    def since(self, cursor: Cursor, era: int) -> Points:
        whole = cursor.rewrites != self._rewrites or not cursor.end
        start = self._start_of(era) if whole else cursor.end
        return Points(
            Cursor(self._rewrites, self._records.tell(), self.runs.revision),
            whole,
            list(self._keys),
            self._records[start : self._records.tell()],
            None if cursor.revision == self.runs.revision else self.runs.stretches(),
            [mark for mark in self._marks if self.runs.entries[mark.stretch].era >= era],
            " ".join(sorted(self._notes)),
        )

    def clear(self, identities: Collection[str] | None) -> None:
        """Drop these runs' points, or with None all."""
        runs = dict(enumerate(each.run for each in self.runs.stretches()))
        gone = {p for p, run in runs.items() if run and run.identity in (identities or ())}
        if identities is None:
            self._keep({})
            self.runs.forget(len(runs))
            self._keys, self._notes, self._width = {}, set(), 2
        else:
            self._keep({place: place for place in runs if place not in gone})
            self.runs.clear(gone)

    def dumps(self, bookmark: Bookmark) -> bytes:
        """Give what a snapshot's folder keeps, which is nothing if no run has begun."""
        if not self.runs.entries:
            return b""
        head = {
            "version": VERSION,
            "keys": list(self._keys),
            "stretches": [vars(entry) for entry in self.runs.entries],
            "marks": list(self._marks),
            "notes": self._notes,
            "bookmark": bookmark,
        }
        line = json.dumps(head, default=sorted).encode()
        return b"".join([line, b"\n", memoryview(self._records)[: self._records.tell()]])

    def load(self, data: bytes) -> Bookmark | None:
        """Add what a folder has and this cluster lacks. Give None if its format is too new."""
        import numpy as np

        if not data:
            return Bookmark()
        head = json.loads(data[: (end := data.index(b"\n"))])
        if head["version"] > VERSION:
            return None
        if (numbers := self._numbers(head["keys"])) is not None:
            places = self.runs.adopt([_entry(**each) for each in head["stretches"]])
            points = _moved(np.frombuffer(data, POINT, offset=end + 1), places)
            points["key"] = np.array(numbers, np.uint16)[points["key"]]
            self._append(points.view(np.uint8).data)
            self._marks += _moved_marks([Mark(*each) for each in head["marks"]], places)
            self._notes |= set(head["notes"] if places else ())
        cell, positions = head["bookmark"]
        return Bookmark(cell, [Position(s and Start(*s), *rest) for s, *rest in positions])

    def _numbers(self, keys: Sequence[str]) -> list[int] | None:
        known = self._keys
        if len(known) + sum(key not in known for key in keys) > _MAX_NAMES:
            return None
        return [known.setdefault(key, len(known)) for key in keys]

    def _append(self, records: memoryview) -> None:
        quarter = self._most // 4 * RECORD.size
        for start in range(0, len(records), quarter):
            part = records[start : start + quarter]
            if self._records.tell() + len(part) > len(self._records):
                self._records.seek(self._thin() * RECORD.size)
            self._records.write(part)

    def _start_of(self, era: int) -> int:
        def era_at(place: int) -> int:
            return self.runs.entries[RECORD.unpack_from(self._records, place)[3]].era

        places = range(0, self._records.tell(), RECORD.size)
        return bisect_left(places, era, key=era_at) * RECORD.size

    def _keep(self, places: Mapping[int, int]) -> None:
        """Keep only these stretches' points and marks, under their new places."""
        import numpy as np

        points = np.frombuffer(self._records, POINT, self._records.tell() // RECORD.size)
        self._records.seek(0)
        for start in range(0, len(points), _CHUNK):
            self._records.write(_moved(points[start : start + _CHUNK], places).tobytes())
        self._marks = deque(_moved_marks(self._marks, places), _MAX_MARKS)
        self._rewrites += 1

    def _thin(self) -> int:
        """Move the newest points and the extremes of the rest to the front, and count them."""
        import numpy as np  # Most clusters never need it.

        from nbdist.protocol.thinning import extremes

        def thinned(chunk: np.ndarray) -> np.ndarray:
            windows = chunk["step"] // self._width
            return chunk[extremes(chunk["value"], chunk["stretch"], chunk["key"], windows)]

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
        self._rewrites, self._notes = self._rewrites + 1, self._notes | {_THINNED}
        return len(kept) + quarter


def _entry(start: list[Any], rewind: list[Any] | None, **rest: Any) -> Entry:
    return Entry(Start(*start), rewind=Rewind(*rewind) if rewind else None, **rest)


def _moved(points: Any, places: Mapping[int, int]) -> Any:
    """Give a copy of those points whose stretch has a new place, and give them that."""
    import numpy as np

    old, inverse = np.unique(points["stretch"], return_inverse=True)
    new = np.array([places.get(each, -1) for each in old.tolist()], np.int32)[inverse]
    kept = points[new >= 0]
    kept["stretch"] = new[new >= 0]
    return kept


def _moved_marks(marks: Collection[Mark], places: Mapping[int, int]) -> list[Mark]:
    return [mark._replace(stretch=places[mark.stretch]) for mark in marks if mark.stretch in places]
