"""The two ways that a parcel's bytes travel: ZeroMQ frames, and memory shared on one host."""

import functools
import os
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from nbdist.codec.blocks import fault_in

Job = Callable[[], None]

_OWN_FRAME_BYTES = 64 * 1024


class FrameWriter:
    """Joins small pieces, and passes large ones on without copying them."""

    def __init__(self) -> None:
        self.frames: list[Any] = []

    def write(self, piece: memoryview) -> None:
        if len(piece) >= _OWN_FRAME_BYTES:
            self.frames.append(piece)
        elif self.frames and isinstance(self.frames[-1], bytearray):
            self.frames[-1] += piece
        else:
            self.frames.append(bytearray(piece))


class FrameReader:
    def __init__(self, frames: Iterable[Any]) -> None:
        self._frames = iter(frames)
        self._rest = memoryview(b"")

    def claim(self, target: memoryview) -> Job:
        """Take the next bytes. The job puts them in `target`, at any time and on any thread."""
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
    """Where other processes of this user find a segment. The inode tells it from a successor."""

    pid: int
    descriptor: int
    inode: int


class SegmentWriter:
    """Memory with no name, so nothing outlives its process, and no limit from /dev/shm's size.

    It is written and read, never mapped: running short is then an error, not a bus error.
    """

    def __init__(self) -> None:
        self._descriptor = os.memfd_create("nbdist-parcel")
        self.close = weakref.finalize(self, os.close, self._descriptor)
        self.address = Address(os.getpid(), self._descriptor, os.fstat(self._descriptor).st_ino)
        SegmentReader(self.address).close()

    def write(self, piece: memoryview) -> None:
        while piece:
            piece = piece[os.write(self._descriptor, piece) :]


class SegmentReader:
    def __init__(self, address: Address) -> None:
        path = f"/proc/{address.pid}/fd/{address.descriptor}"
        gone = f"Process {address.pid} no longer offers the data it sent. Send it again."
        try:
            if os.stat(path).st_ino != address.inode:
                raise FileNotFoundError(path)
            self._descriptor = os.open(path, os.O_RDONLY)
        except FileNotFoundError:
            raise FileNotFoundError(gone) from None
        self._position = 0

    def claim(self, target: memoryview) -> Job:
        job = functools.partial(self._read, target, self._position)
        self._position += len(target)
        return job

    def _read(self, target: memoryview, position: int) -> None:
        fault_in(target)
        while target:
            count = os.preadv(self._descriptor, [target], position)
            if not count:
                raise EOFError("The parcel's shared memory ended before its data did.")
            target, position = target[count:], position + count

    def close(self) -> None:
        os.close(self._descriptor)
