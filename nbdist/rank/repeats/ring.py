"""Keeps a job's latest steps in a file of fixed size, which outlives the rank that writes it."""

import mmap
import os
import struct
from pathlib import Path
from typing import NamedTuple

SLOTS = 16_384
_SNAPSHOTS = 256
_FURTHEST, _FURTHEST_STEP, _VISIT, _VISIT_AFTER, _TABLE = range(5)
_PLACE = 4  # The numbers in a row of the table: a serial, and a Place.
_HEAD_BYTES = 8 * (_TABLE + _PLACE * _SNAPSHOTS)
_SLOT = struct.Struct("qqd?dq")  # Its count is written last, so half a record is none.
_BYTES = _HEAD_BYTES + SLOTS * _SLOT.size


class Place(NamedTuple):
    """How far a job has got."""

    count: int = 0  # type: ignore[assignment]  # Optimisers' steps, or else marks.
    step: int = 0  # As the user counts them: a step with two optimisers is one.
    marked: bool = False  # It calls `safe_point`, so only those calls count.


class Digest(NamedTuple):
    """What one step saw. A checksum is -1 where there was nothing to see."""

    batch: int
    rates: int
    rate: float  # The first of them.
    has_loss: bool
    loss: float


class Ring:
    """One rank's digests, the places of its snapshots, and the furthest that any run has got."""

    def __init__(self, file: Path) -> None:
        try:
            with open(os.open(file, os.O_RDWR | os.O_CREAT, 0o600), "r+b") as opened:
                if os.fstat(opened.fileno()).st_size != _BYTES:
                    opened.write(bytes(_BYTES))  # A hole would be a SIGBUS on a full disk.
                    opened.flush()
                self._map = mmap.mmap(opened.fileno(), _BYTES)
        except (OSError, ValueError):  # Then only the survivors check their steps.
            self._map = mmap.mmap(-1, _BYTES)
        self._head = memoryview(self._map)[:_HEAD_BYTES].cast("q")

    def clear(self) -> None:
        self._map[:] = bytes(_BYTES)

    def forget_digests(self) -> None:
        self._map[_HEAD_BYTES:] = bytes(_BYTES - _HEAD_BYTES)

    @property
    def furthest(self) -> Place:
        return Place(self._head[_FURTHEST], self._head[_FURTHEST_STEP])

    def reach(self, count: int, step: int) -> None:
        head = self._head
        if count > head[_FURTHEST]:
            head[_FURTHEST_STEP], head[_FURTHEST] = step, count

    def write(self, count: int, digest: Digest) -> None:
        _SLOT.pack_into(self._map, _offset(count), *digest, count)

    def read(self, count: int) -> Digest | None:
        *fields, written = _SLOT.unpack_from(self._map, _offset(count))
        return Digest(*fields) if written == count else None

    def note_snapshot(self, serial: int, place: Place) -> None:
        row = _TABLE + _PLACE * (serial % _SNAPSHOTS)
        for column, number in enumerate((*place, serial)):
            self._head[row + column] = number

    def place_of(self, serial: int) -> Place | None:
        row = _TABLE + _PLACE * (serial % _SNAPSHOTS)
        count, step, marked, written = self._head[row : row + _PLACE]
        return Place(count, step, bool(marked)) if written == serial else None

    def note_visit(self, serial: int, step: int) -> None:
        """Note that variables may have been changed after this step, since that snapshot."""
        if self._head[_VISIT_AFTER] != serial or step < self._head[_VISIT]:
            self._head[_VISIT], self._head[_VISIT_AFTER] = step, serial

    def visit_since(self, serial: int, place: Place) -> int | None:
        """Give the earliest step after which a visit may have come, since that snapshot."""
        after = self._head[_VISIT_AFTER]
        if after < serial:
            return None
        return self._head[_VISIT] if after == serial else place.step


def _offset(count: int) -> int:
    return _HEAD_BYTES + count % SLOTS * _SLOT.size
