"""Where a rank's snapshots lie: in segments of memory that its host's keeper holds.

A snapshot is an index, whose pieces name extents of those segments. Snapshots may share an extent,
as may ranks, and a new one takes only those that no kept one names.
The keeper's files are:

    R.index.N       Rank R's Index of snapshot N.
    R.segment.ID    A memfd, or a file with no name in the snapshots' folder.
    R.TOPIC.N       What rank R tells its neighbours while it takes snapshot N.
"""

import ctypes
import fcntl
import mmap
import os
import secrets
import tempfile
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from typing import BinaryIO, NamedTuple

import torch

from nbdist import cgroups
from nbdist.diagnostics import wording
from nbdist.protocol import keeping
from nbdist.protocol.checkpoints import Buffer
from nbdist.rank.checkpoint.index import Index, NoRoom, Piece, Refused

ALIGNMENT = 64
_SLACK = 2**16
_SHARE_OF_FREE_MEMORY = 0.9
_MADV_POPULATE_WRITE = 23
_libc = ctypes.CDLL(None, use_errno=True)


class Extent(NamedTuple):
    segment: str
    at: int
    nbytes: int


class Segment:
    """One of the keeper's files, mapped. It stays so, to spare snapshots the page faults."""

    def __init__(self, file: BinaryIO) -> None:
        with file:
            self.data = mmap.mmap(file.fileno(), 0)
            self.in_memory = "memfd:" in os.readlink(f"/proc/self/fd/{file.fileno()}")
        self.data.madvise(mmap.MADV_DONTFORK)  # A DataLoader's worker would keep it alive.
        self.address = ctypes.addressof(ctypes.c_char.from_buffer(self.data))
        self.on_release: Callable[[], object] = lambda: None

    def populate(self) -> None:
        """Map every page now, without the GIL. An older kernel does so as they are written."""
        if self.in_memory:
            size = ctypes.c_size_t(len(self.data))
            _libc.madvise(ctypes.c_void_p(self.address), size, _MADV_POPULATE_WRITE)


class Arena:
    """Allocates a rank's extents. One thread uses it at a time."""

    def __init__(self, address: str, rank: int) -> None:
        self.segments: dict[str, Segment] = {}
        self._address, self._rank = address, rank

    def tidy(self, new: Buffer, kept: Collection[Buffer]) -> None:
        """Drop the snapshots that are not kept, and map what this rank's predecessor made."""
        serials, held = {each.serial for each in kept}, keeping.names(self._address)
        size = max(each.size for each in (new, *kept))
        for name in held:
            owner, kind, number = name.split(".")
            ours = owner == str(self._rank)
            if kind == "segment":
                unwanted = int(owner) >= size
            else:
                unwanted = kind != "lock" and int(number) not in serials
                unwanted = unwanted and (ours or int(owner) >= new.size)
            if unwanted:
                keeping.drop(self._address, name)
            elif ours and kind == "segment" and name not in self.segments:
                self.segments[name] = Segment(_opened(self._address, name))
        self._release(self.segments.keys() - set(held))

    def allocate(
        self, sizes: Mapping[str, int], used: Collection[Extent], folder: str | None
    ) -> dict[str, Extent]:
        """Find room beside the `used` extents. With too little memory that is in `folder`."""
        need = sum(map(_aligned, sizes.values()))
        placed, lacking = self._fit(sizes, used, need)
        if lacking > need / 2:  # They would be mostly empty.
            self._release(self.segments.keys() - _of(used))
            placed, lacking = self._fit(sizes, used, need)
        self._release(self.segments.keys() - _of(used) - _of(placed.values()))
        if lacking:
            self._add(max(lacking, need // 16) + _SLACK, folder)
            rest = {key: size for key, size in sizes.items() if key not in placed}
            placed |= self._fit(rest, [*used, *placed.values()], need)[0]
        return placed

    def post(self, topic: str, serial: int, data: bytes) -> None:
        """Have the keeper hold these bytes for as long as that snapshot."""
        name = f"{self._rank}.{topic}.{serial}"
        with open(memfd(name), "wb") as file:
            file.write(data)
            file.flush()
            keeping.drop(self._address, name)
            keeping.put(self._address, name, file.fileno()).close()

    def discard(self) -> None:
        self._release(self.segments)
        with suppress(ConnectionError):
            for name in keeping.names(self._address):
                keeping.drop(self._address, name)

    def _fit(
        self, sizes: Mapping[str, int], used: Collection[Extent], need: int
    ) -> tuple[dict[str, Extent], int]:
        """Put each in the first gap that holds it. Gives also the bytes of those left over."""
        wanted = dict.fromkeys(self.segments, need + 2**19)
        for extent in used:
            wanted[extent.segment] += extent.nbytes
        # One that would be mostly empty is left to drain, so that it can be freed.
        ends = {n: 0 for n, each in self.segments.items() if len(each.data) <= 2 * wanted[n]}
        gaps = []
        limits = [Extent(name, len(each.data), 0) for name, each in self.segments.items()]
        for name, at, nbytes in sorted({*used, *limits}):
            if name in ends:
                if at > ends[name]:
                    gaps.append(Extent(name, ends[name], at - ends[name]))
                ends[name] = max(ends[name], at + _aligned(nbytes))
        placed, lacking = {}, 0
        for key, nbytes in sizes.items():
            room = _aligned(nbytes)
            found = next((i for i, gap in enumerate(gaps) if gap.nbytes >= room), None)
            if found is None:
                lacking += room
                continue
            name, at, free = gaps.pop(found)
            placed[key] = Extent(name, at, nbytes)
            if free > room:
                gaps.insert(found, Extent(name, at + room, free - room))
        return placed, lacking

    def _add(self, nbytes: int, folder: str | None) -> None:
        name = f"{self._rank}.segment.{secrets.token_hex(4)}"
        with open(memfd("lock"), "wb") as own:
            lock = keeping.put(self._address, "0.lock.0", own.fileno())
        with lock:
            fcntl.lockf(lock, fcntl.LOCK_EX)  # So that each rank sees what its neighbours took.
            free = int(_SHARE_OF_FREE_MEMORY * cgroups.free_memory())
            if nbytes > free and folder is None:
                raise NoRoom(_too_little(nbytes, f"{wording.size(max(0, free))} can be spared"))
            try:
                with _new_file(name, None if nbytes <= free else folder) as file:
                    os.posix_fallocate(file.fileno(), 0, nbytes)  # Or no room would mean SIGBUS.
                    segment = Segment(keeping.put(self._address, name, file.fileno()))
            except OSError as error:
                keeping.drop(self._address, name)
                where = "it" if nbytes <= free else f"in {folder} it"
                raise NoRoom(_too_little(nbytes, f"{where} got: {error.strerror}")) from None
        segment.populate()
        self.segments[name] = segment

    def _release(self, names: Iterable[str]) -> None:
        for name in list(names):
            self.segments.pop(name).on_release()
            with suppress(ConnectionError):
                keeping.drop(self._address, name)


class MemorySource:
    """Reads one snapshot of every rank that this host has."""

    def __init__(self, address: str, buffer: Buffer) -> None:
        self.size = buffer.size
        self._address, self._serial = address, buffer.serial
        self._indexes: dict[int, Index] = {}
        self._segments: dict[str, Segment] = {}

    def index(self, rank: int) -> Index:
        if rank not in self._indexes:
            with suppress(ConnectionError):
                if data := read(self._address, rank, "index", self._serial):
                    self._indexes[rank] = Index.loads(data)
        if rank not in self._indexes:
            raise Refused(
                f"Rank {rank}'s part of the snapshot is not in this host's memory, which keeps one "
                f"for {wording.duration(keeping.KEPT_SECONDS)} after its cluster is killed. Only "
                "one that was taken with --dir outlives its host, or moves to another."
            )
        return self._indexes[rank]

    def piece(self, rank: int, key: str) -> torch.Tensor:
        piece = self.index(rank).pieces[key]
        if not piece.nbytes:
            return torch.empty(piece.sizes, dtype=piece.torch_dtype, device="cpu")
        if piece.segment not in self._segments:
            self._segments[piece.segment] = Segment(_opened(self._address, piece.segment))
        return view(self._segments[piece.segment], piece)


def read(address: str, rank: int, topic: str, serial: int) -> bytes | None:
    """Give what a rank of this host has posted, if it has."""
    if (file := keeping.get(address, f"{rank}.{topic}.{serial}")) is None:
        return None
    with file, mmap.mmap(file.fileno(), 0) as data:
        return data[:]


def view(segment: Segment, piece: Piece) -> torch.Tensor:
    flat = torch.frombuffer(segment.data, dtype=torch.uint8, count=piece.nbytes, offset=piece.at)
    return flat.view(piece.torch_dtype).view(piece.sizes)


def extent_of(piece: Piece) -> Extent:
    return Extent(piece.segment, piece.at, piece.nbytes)


def _opened(address: str, name: str) -> BinaryIO:
    if (file := keeping.get(address, name)) is None:
        raise Refused("A part of the snapshot has gone from this host's memory.")
    return file


def _new_file(name: str, folder: str | None) -> BinaryIO:
    """Make a file in memory, or else one on disk, whose pages the kernel can write out."""
    if folder is None:
        return open(memfd(f"nbdist-snapshots-{name}"), "wb")
    os.makedirs(folder, exist_ok=True)
    return tempfile.TemporaryFile(dir=folder)


def _of(extents: Iterable[Extent]) -> set[str]:
    return {extent.segment for extent in extents}


def _aligned(nbytes: int) -> int:
    return -(-nbytes // ALIGNMENT) * ALIGNMENT


def _too_little(nbytes: int, fact: str) -> str:
    return (
        f"There is too little memory: a snapshot needs {wording.size(nbytes)} more for this rank, "
        f"and {fact}. Two are held at a time. Keep fewer variables, raise the container's limit, "
        "or give `%dist snapshot --dir PATH` a disk with room."
    )


def memfd(name: str) -> int:
    """Open a new file in memory. conda's builds of Python lack `os.memfd_create`."""
    close_on_exec = 1
    descriptor = _libc.memfd_create(name.encode(), close_on_exec)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor
