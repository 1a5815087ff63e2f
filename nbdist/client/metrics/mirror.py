"""Keeps a client's copy of what the ranks have logged."""

import shlex
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, Self

from nbdist.protocol import requests
from nbdist.protocol.metrics import POINT, RECORD, Cursor, Mark, Points, Run, Stretch
from nbdist.ranksets import BadOption

if TYPE_CHECKING:
    import numpy as np

_CHUNK = 8192  # Points at a time. Copies of them all would take several times their memory.
_MAX_NAMED = 12


class Asker(Protocol):
    """What this needs of a Session."""

    def ask(self, question: object) -> Any: ...


class Extent(NamedTuple):
    """The first and the last of some points."""

    first_step: int
    last_step: int
    first_time: float
    last_time: float

    def joined(self, other: "Extent | None") -> "Extent":
        if other is None:
            return self
        picks = zip((min, max, min, max), self, other, strict=True)
        return Extent(*(pick(one, two) for pick, one, two in picks))  # type: ignore[arg-type]


class Mirror:
    """Copies the coordinator's points, and holds no more. One thread at a time may use it."""

    def __init__(self, session: Asker, era: int = 0, wanted: Sequence[str | int] = ()) -> None:
        self.records = bytearray()
        self.keys: Sequence[str] = ()
        self.stretches: Sequence[Stretch] = ()
        self.marks: Sequence[Mark] = ()
        self.note = ""
        self.wanted = [str(word) for word in wanted]
        self._session, self._era, self._cursor = session, era, Cursor()
        self._extents: dict[tuple[int, int], Extent] = {}
        self._measured = 0  # How many points those cover.

    @classmethod
    def of(cls, session: Asker, wanted: Sequence[str | int]) -> Self:
        """Copy all that there is. Raise if one of the runs that are wanted is not there."""
        mirror = cls(session, wanted=wanted)
        mirror.refresh()
        runs = mirror.every_run()
        for word in mirror.wanted:
            if not _matching(word, runs):
                mirror.check_logged()
                names = [shlex.quote(run.name) for run in runs[-_MAX_NAMED:]]
                others = "The last are" if len(runs) > _MAX_NAMED else "Choose among"
                raise BadOption(f"There is no run {word!r}. {others} {', '.join(names)}.")
        return mirror

    @classmethod
    def of_logged(cls, session: Asker, wanted: Sequence[str | int]) -> Self:
        mirror = cls.of(session, wanted)
        mirror.check_logged()
        return mirror

    def refresh(self) -> Points:
        news: Points = self._session.ask(requests.GetMetrics(self._cursor, self._era))
        if news.whole:
            self.records, self._extents, self._measured = bytearray(), {}, 0
        self.records += news.records
        self._cursor, self.note = news.cursor, news.note
        self.keys, self.marks = news.keys, news.marks
        if news.stretches is not None:
            self.stretches = news.stretches
        return news

    def check_logged(self) -> None:
        if not self.records:
            raise BadOption("Nothing has been logged. In a cell, call `nbdist.log(loss=loss)`.")

    def every_run(self) -> list[Run]:
        return sorted({each.run for each in self.stretches if each.run and each.era >= self._era})

    def runs(self) -> list[Run]:
        """Give those that are wanted, in order."""
        runs = self.every_run()
        chosen = {run for word in self.wanted for run in _matching(word, runs)}
        return sorted(chosen) if self.wanted else runs

    def __len__(self) -> int:
        return len(self.records) // RECORD.size

    def points(self) -> "np.ndarray":
        """Give a view of the points, which must be dropped before the next `refresh`."""
        import numpy as np

        return np.frombuffer(self.records, POINT)

    def pieces(self, start: int = 0) -> Iterator[tuple[int, int, "np.ndarray"]]:
        """Give a few points at a time, after their one stretch and their one key."""
        import numpy as np

        points = self.points()
        for at in range(start, len(points), _CHUNK):
            chunk = points[at : at + _CHUNK]
            names = chunk["stretch"].astype(np.int64) << 16 | chunk["key"]
            order = np.argsort(names, kind="stable")  # Which also keeps the eras in order.
            for places in np.split(order, np.flatnonzero(np.diff(names[order])) + 1):
                yield *divmod(int(names[places[0]]), 2**16), chunk[places]

    def extents(self) -> dict[tuple[int, int], Extent]:
        """Give the extent of each stretch's each key."""
        for stretch, key, own in self.pieces(self._measured):
            steps, times = (own[column][[0, -1]].tolist() for column in ("step", "time"))
            known = self._extents.get((stretch, key))
            self._extents[stretch, key] = Extent(*steps, *times).joined(known)
        self._measured = len(self)
        return self._extents


def _matching(word: str, runs: Sequence[Run]) -> list[Run]:
    """Take a word as a name, or else as a number, or else as a pattern."""
    return (
        [run for run in runs if run.name == word]
        or [run for run in runs if str(run.number) == word]
        or [run for run in runs if fnmatchcase(run.name, word)]
    )
