"""The two ways that a parcel's bytes travel: ZeroMQ frames, and memory shared on one host."""

import functools
import os
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from nbdist.codec.blocks import fault_in

Job = Callable[[], None]
"""Copies a piece whose place is already settled, at any time and on any thread."""

THREADS = min(os.cpu_count() or 1, 4)

_OWN_FRAME_BYTES = 64 * 1024


class FrameWriter:
    """Joins small pieces, and passes large ones on without copying them."""

    def __init__(self) -> None:
        self.frames: list[Any] = []

    def claim(self, piece: memoryview) -> Job:
        if len(piece) >= _OWN_FRAME_BYTES:
            self.frames.append(piece)
        elif self.frames and isinstance(self.frames[-1], bytearray):
            self.frames[-1] += piece
        else:
            self.frames.append(bytearray(piece))
        return lambda: None


class FrameReader:
    def __init__(self, frames: Iterable[Any]) -> None:
        self._frames = iter(frames)
        self._rest = memoryview(b"")

    def claim(self, target: memoryview) -> Job:
        copies = []
        while target:
            if not self._rest:
                frame = next(self._frames, None)
                if frame is None:
                    raise EOFError("The parcel's frames ended before its data did.")
                self._rest = memoryview(frame).cast("B")
            count = min(len(target), len(self._rest))
            copies.append((target[:count], self._rest[:count]))
            target, self._rest = target[count:], self._rest[count:]
        return functools.partial(self._copy, copies)

    @staticmethod
    def _copy(copies: list[tuple[memoryview, memoryview]]) -> None:
        for target, source in copies:
            fault_in(target)
            target[:] = source

    def close(self) -> None:
        self._rest = memoryview(b"")


@dataclass(frozen=True)
class Address:
    """Where this user's other processes find a segment: (descriptor, inode) for each file."""

    pid: int
    files: tuple[tuple[int, int], ...]


class _Segment:
    """Memory with no name, so nothing outlives its process, and no limit from /dev/shm's size.

    It is written and read, never mapped: running short is then an error, not a bus error. A file
    takes one writer at a time, so the pieces go to several in turn, and both sides must cut alike.
    """

    def __init__(self) -> None:
        self._descriptors: list[int] = []
        self._pieces = self._position = 0
        self.close = weakref.finalize(self, _close_all, self._descriptors)

    def _next_place(self, length: int) -> tuple[int, int]:
        place = self._descriptors[self._pieces % len(self._descriptors)], self._position
        self._pieces += 1
        self._position += length
        return place


def _close_all(descriptors: list[int]) -> None:
    for descriptor in descriptors:
        os.close(descriptor)


class SegmentWriter(_Segment):
    def __init__(self) -> None:
        super().__init__()
        for _ in range(THREADS):
            self._descriptors.append(os.memfd_create("nbdist-parcel"))
        files = tuple((number, os.fstat(number).st_ino) for number in self._descriptors)
        self.address = Address(os.getpid(), files)
        SegmentReader(self.address).close()  # Fails here if /proc does not offer it.

    def claim(self, piece: memoryview) -> Job:
        return functools.partial(self._write, piece, *self._next_place(len(piece)))

    @staticmethod
    def _write(piece: memoryview, descriptor: int, position: int) -> None:
        while piece:
            count = os.pwrite(descriptor, piece, position)
            piece, position = piece[count:], position + count


class SegmentReader(_Segment):
    def __init__(self, address: Address) -> None:
        super().__init__()
        for descriptor, inode in address.files:
            path = f"/proc/{address.pid}/fd/{descriptor}"
            # A closed descriptor's number soon belongs to another file.
            if not os.path.lexists(path) or os.stat(path).st_ino != inode:
                self.close()
                raise FileNotFoundError(
                    f"Process {address.pid} no longer offers the data it sent. Send it again."
                )
            self._descriptors.append(os.open(path, os.O_RDONLY))

    def claim(self, target: memoryview) -> Job:
        return functools.partial(self._read, target, *self._next_place(len(target)))

    @staticmethod
    def _read(target: memoryview, descriptor: int, position: int) -> None:
        fault_in(target)
        while target:
            count = os.preadv(descriptor, [target], position)
            if not count:
                raise EOFError("The parcel's shared memory ended before its data did.")
            target, position = target[count:], position + count
