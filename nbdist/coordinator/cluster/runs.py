"""Decides which run each logged point belongs to, and which points a restore has undone.

The ranks make no call to each other when they log. Each says where its own runs begin, and
those that began in the same way in the same cell are one run.
"""

import hashlib
import math
import secrets
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from nbdist.protocol.metrics import Logged, NewRun, Run, Stretch


class Start(NamedTuple):
    """How a run began on one rank."""

    cell: str  # A token, which a resumed cell gets back.
    calls: int = 0  # That cell's calls of `new_run` so far,
    since: int = 0  # the runs that have begun by themselves after the last of those,
    name: str = ""
    depth: int = 0  # and the runs of both kinds.

    @property
    def identity(self) -> str:
        return hashlib.sha256(ascii(self[:4]).encode()).hexdigest()[:16]


class Position(NamedTuple):
    """Where one rank stands in its run."""

    start: Start | None = None
    spans: Mapping[str, Sequence[int]] = {}  # Each key's first and last step.
    in_cell: Collection[str] = ()  # The keys that this cell has logged.
    time: float = -math.inf  # That of its last point, in any run.


class Bookmark(NamedTuple):
    """Where every rank stood at a snapshot."""

    cell: str = ""
    positions: Sequence[Position] = ()


class Rewind(NamedTuple):
    """A restore: the era that it began, and each rank's last point before its snapshot."""

    era: int
    times: Sequence[float]


@dataclass
class Entry:
    """A stretch, before it is matched with the other ranks'."""

    start: Start
    rank: int
    era: int
    rewind: Rewind | None  # The last before it.
    called: bool = False  # This rank has called `new_run` for it.
    began: float | None = None  # The time of its first point.
    cleared: bool = False  # It only keeps the later runs' numbers as they were.


class Runs:
    """Follows each rank from run to run. A point names its entry by its place in `entries`."""

    def __init__(self) -> None:
        self.entries: list[Entry] = []
        self.era = 0
        self.revision = 0  # It changes whenever `stretches` may.
        self._cell = secrets.token_hex(8)
        self._positions: dict[int, Position] = {}
        self._open: dict[int, int] = {}  # Each rank's entry, in this era.
        self._rewind: Rewind | None = None
        self._resolved: tuple[int, list[Stretch]] = (0, [])

    def begin_era(self) -> None:
        self.era, self._open = self.era + 1, {}

    def begin_cell(self, size: int) -> None:
        """Bring every rank to the newest run, unless it has named another."""
        starts = self._starts()
        own = [start for start in starts.values() if start.cell == self._cell]
        newest = max(own or starts.values(), key=lambda start: start.depth, default=None)
        spans: dict[str, dict[str, Sequence[int]]] = {}
        for rank, start in starts.items():
            spans.setdefault(start.identity, {}).update(self._positions[rank].spans)
        for rank in range(size) if newest else ():
            old, kept = self._position(rank), starts.get(rank)
            named = old.start and old.start.cell == self._cell and old.start.name
            new = kept if kept and (named or not own) else newest
            assert new is not None
            own_spans = old.spans if kept and kept.identity == new.identity else {}
            self._positions[rank] = Position(
                new, {**spans[new.identity], **own_spans}, (), old.time
            )
        self._cell = secrets.token_hex(8)
        self.begin_era()

    def begin(self, rank: int, new: NewRun) -> None:
        old = self._position(rank)
        if not new.by_trainer or any(last > 0 for _, last in old.spans.values()):
            start = self._next(old.start, None if new.by_trainer else new.name)
            self._positions[rank] = Position(start, time=old.time)
            self._enter(rank, start).called = not new.by_trainer

    def place(self, rank: int, logged: Logged, first: float, last: float) -> int:
        """Give the entry for a batch, whose points are of those times."""
        start, spans, in_cell, _ = self._position(rank)
        new = dict(zip(logged.keys, logged.spans, strict=True))
        back = {
            key
            for key, (step, _) in new.items()
            if (span := spans.get(key))
            and (step < span[1] or (step == span[0] and key not in in_cell))
        }
        if back or start is None:
            start = self._next(start, None)
            if rank in self._open and back.isdisjoint(in_cell):  # It began with the cell.
                self.entries[self._open[rank]].start = start
                spans, self.revision = {key: spans[key] for key in in_cell}, self.revision + 1
            else:
                spans, in_cell = {}, ()
                self._enter(rank, start)
        entry = self.entries[self._open[rank]] if rank in self._open else self._enter(rank, start)
        if entry.began is None:
            entry.began, self.revision = first, self.revision + 1
        new = {key: (spans.get(key, span)[0], span[1]) for key, span in new.items()}
        self._positions[rank] = Position(start, {**spans, **new}, {*in_cell, *new}, last)
        return self._open[rank]

    def furthest_step(self, rank: int) -> int | None:
        return max((last for _, last in self._position(rank).spans.values()), default=None)

    def first_era(self) -> int:
        """Give the era in which the runs began that the ranks are in."""
        current = {start.identity for start in self._starts().values()}
        eras = (each.era for each in self.stretches() if each.run and each.run.identity in current)
        return min(eras, default=self.era)

    def left_behind(self) -> list[int]:
        """Give the ranks that have logged on in an old run, after others' `new_run`."""
        calls = [each for each in self.entries if each.called and each.start.cell == self._cell]
        if not calls or (began := calls[-1].began) is None:
            return []
        callers, depth = {each.rank for each in calls}, calls[-1].start.depth
        return [
            rank
            for rank, (start, _, _, time) in sorted(self._positions.items())
            if rank not in callers and time > began and self._next(start, None).depth <= depth
        ]

    def bookmark(self, size: int) -> Bookmark:
        return Bookmark(self._cell, [self._position(rank) for rank in range(size)])

    def rewind(self, bookmark: Bookmark, size: int, resumes: bool) -> None:
        """Go back to a snapshot's run. One that was begun for what follows the restore stays."""
        self.begin_cell(size)
        if resumes or not self._positions or any(each.spans for each in self._positions.values()):
            self._cell, self._positions = bookmark.cell, dict(enumerate(bookmark.positions))
        if not resumes:
            self.begin_cell(size)
        self.begin_era()
        self._rewind = Rewind(self.era, [each.time for each in bookmark.positions])

    def adopt(self, entries: Sequence[Entry]) -> dict[int, int]:
        """Add those of another cluster's entries that are new here, and give their new places."""
        known = {(e.start, e.rank, e.began) for e in self.entries if not e.cleared}
        places, shift = {}, self.era + 1
        for place, entry in enumerate(entries):
            if (entry.start, entry.rank, entry.began) not in known:
                places[place] = len(self.entries)
                rewind = entry.rewind and entry.rewind._replace(era=entry.rewind.era + shift)
                self.entries.append(replace(entry, era=entry.era + shift, rewind=rewind))
                self.era = max(self.era, entry.era + shift)
        self.revision += 1
        return places

    def clear(self, places: Collection[int]) -> None:
        for place in places:
            self.entries[place].cleared = True
        self._open = {rank: place for rank, place in self._open.items() if place not in places}
        self.revision += 1

    def forget(self, count: int) -> None:
        """Drop so many of the oldest entries, which moves the rest to the front."""
        for rank, start in self._starts().items():
            self._positions[rank] = self._positions[rank]._replace(start=start)
        del self.entries[:count]
        self._open = {rank: place - count for rank, place in self._open.items() if place >= count}
        self.revision += 1

    def stretches(self) -> list[Stretch]:
        if self._resolved[0] != self.revision:
            self._resolved = self.revision, _stretches(self.entries)
        return self._resolved[1]

    def _position(self, rank: int) -> Position:
        return self._positions.get(rank, Position())

    def _starts(self) -> dict[int, Start]:
        leads = _Leads(self.entries)
        return {r: leads.follow(r, p.start) for r, p in self._positions.items() if p.start}

    def _next(self, old: Start | None, name: str | None) -> Start:
        """Give the start of the run after `old`. With a name, even "", a call has begun it."""
        _, calls, since, _, depth = old if old and old.cell == self._cell else Start("")
        if name is None:
            return Start(self._cell, calls, since + 1, "", depth + 1)
        return Start(self._cell, calls + 1, 0, name, depth + 1)

    def _enter(self, rank: int, start: Start) -> Entry:
        self._open[rank], self.revision = len(self.entries), self.revision + 1
        self.entries.append(entry := Entry(start, rank, self.era, self._rewind))
        return entry


class _Leads:
    """Has a rank that never calls `new_run` in a cell take the runs of one that does, in turn."""

    def __init__(self, entries: Sequence[Entry]) -> None:
        self._callers = {(each.start.cell, each.rank) for each in entries if each.called}
        starts = (each.start for each in reversed(entries) if each.start.calls)
        self._starts = {(start.cell, start.depth): start for start in starts}

    def follow(self, rank: int, start: Start) -> Start:
        if start.calls or (start.cell, rank) in self._callers:
            return start
        return self._starts.get((start.cell, start.depth), start)


def _stretches(entries: Sequence[Entry]) -> list[Stretch]:
    leads, names = _Leads(entries), dict[str, int]()
    runs: dict[Sequence[object], Run] = {}
    members: dict[Run, list[int]] = {}
    for place, entry in enumerate(entries):
        if entry.began is None:
            continue
        start = leads.follow(entry.rank, entry.start)
        if (run := runs.get(start[:4])) is None:
            name = wanted = start.name or f"run-{len(runs) + 1}"
            while name in names:
                names[wanted] += 1
                name = f"{wanted}#{names[wanted]}"
            run = runs[start[:4]] = Run(len(runs) + 1, name, start.identity)
            if not entry.cleared:
                names[name] = 1
        if not entry.cleared:
            names.setdefault(run.name, 1)
            members.setdefault(run, []).append(place)
    found = [Stretch(None, entry.era, entry.rank, math.inf) for entry in entries]
    for run, places in members.items():
        # From the newest back, each restore in the run's own past hides what followed its snapshot.
        applied = pending = None
        for place in reversed(places):
            entry, until = entries[place], math.inf
            if pending and entry.era < pending.era:
                applied, pending = pending, None
            if applied:
                until = applied.times[entry.rank] if entry.rank < len(applied.times) else -math.inf
            if entry.began is not None and entry.began <= until:
                pending = entry.rewind
            found[place] = Stretch(run, entry.era, entry.rank, until)
    return found
