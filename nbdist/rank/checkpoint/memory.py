"""A rank's two buffers in shared memory. They outlive it; its host's agent frees them."""

import fcntl
import mmap
import os
import re
from contextlib import suppress
from pathlib import Path

import psutil
import torch

from nbdist.diagnostics import wording
from nbdist.protocol.checkpoints import Buffer
from nbdist.rank.checkpoint.index import Index, NoRoom, Piece, Refused

ALIGNMENT = 64
_FILE = re.compile(r"rank(\d+)-buffer(\d)\.")


class Buffers:
    """Holds this rank's buffers mapped, to spare snapshots the page faults. Main thread only."""

    def __init__(self, folder: str, rank: int) -> None:
        self.folder = Path(folder)
        self._rank = rank
        self._maps: dict[int, mmap.mmap] = {}

    def open(self, buffer: Buffer, nbytes: int) -> mmap.mmap:
        """Empties a buffer, and makes room in it."""
        self.folder.mkdir(mode=0o700, exist_ok=True)
        _check_owner(self.folder)
        _file(self.folder, self._rank, buffer, "index").unlink(missing_ok=True)
        nbytes = max(nbytes, 1)
        if buffer.number not in self._maps or len(self._maps[buffer.number]) != nbytes:
            self._maps.pop(buffer.number, None)
            self._drop_former_ranks(buffer)
            self._maps[buffer.number] = self._allocate(buffer, nbytes)
        return self._maps[buffer.number]

    def commit(self, buffer: Buffer, index: Index) -> None:
        draft = _file(self.folder, self._rank, buffer, "draft")
        draft.write_bytes(index.dumps())
        draft.replace(_file(self.folder, self._rank, buffer, "index"))

    def discard(self) -> None:
        self._maps.clear()
        for file in self.folder.glob("rank*"):
            file.unlink(missing_ok=True)

    def _allocate(self, buffer: Buffer, nbytes: int) -> mmap.mmap:
        file = _file(self.folder, self._rank, buffer, "data")
        # One rank at a time, so that each sees what its neighbours have taken.
        with open(self.folder / "lock", "w") as lock, open(file, "a+b") as data:
            fcntl.flock(lock, fcntl.LOCK_EX)
            more = nbytes - os.fstat(data.fileno()).st_size
            free = min(psutil.virtual_memory().available, psutil.disk_usage(str(self.folder)).free)
            if more > free:
                raise NoRoom(_too_little(nbytes, f"{wording.size(free)} is free"))
            try:
                data.truncate(min(nbytes, nbytes - more))
                os.posix_fallocate(data.fileno(), 0, nbytes)  # Or a full /dev/shm means SIGBUS.
            except OSError as error:
                file.unlink()
                raise NoRoom(_too_little(nbytes, f"it got: {error.strerror}")) from None
            fcntl.flock(lock, fcntl.LOCK_UN)
            mapped = mmap.mmap(data.fileno(), nbytes, mmap.MAP_SHARED | mmap.MAP_POPULATE)
        mapped.madvise(mmap.MADV_DONTFORK)  # A DataLoader's worker would keep it alive.
        return mapped

    def _drop_former_ranks(self, buffer: Buffer) -> None:
        for file in self.folder.iterdir():
            found = _FILE.match(file.name)
            if found and int(found[1]) >= buffer.size and int(found[2]) == buffer.number:
                file.unlink(missing_ok=True)


class MemorySource:
    """Reads one buffer of every rank that this host has."""

    def __init__(self, folder: Path, buffer: Buffer) -> None:
        self.size = buffer.size
        self._folder, self._slot = folder, buffer
        self._indexes: dict[int, Index] = {}
        self._maps: dict[int, mmap.mmap] = {}

    def index(self, rank: int) -> Index:
        if rank not in self._indexes:
            with suppress(FileNotFoundError):
                _check_owner(self._folder)
                index = Index.loads(_file(self._folder, rank, self._slot, "index").read_bytes())
                with open(_file(self._folder, rank, self._slot, "data"), "r+b") as data:
                    self._maps[rank] = mmap.mmap(data.fileno(), 0)
                if index.serial == self._slot.serial:
                    self._indexes[rank] = index
        if rank not in self._indexes:
            raise Refused(
                f"Rank {rank}'s part of the snapshot is not in this host's memory. Only one that "
                "was taken with --dir outlives its host, or moves to another."
            )
        return self._indexes[rank]

    def piece(self, rank: int, key: str) -> torch.Tensor:
        piece = self.index(rank).pieces[key]
        return view(self._maps[rank], piece)


def view(data: mmap.mmap, piece: Piece) -> torch.Tensor:
    if not (nbytes := piece.nbytes):
        return torch.empty(piece.sizes, dtype=piece.torch_dtype, device="cpu")
    flat = torch.frombuffer(data, dtype=torch.uint8, count=nbytes, offset=piece.at)
    return flat.view(piece.torch_dtype).view(piece.sizes)


def _file(folder: Path, rank: int, buffer: Buffer, kind: str) -> Path:
    return folder / f"rank{rank}-buffer{buffer.number}.{kind}"


def _check_owner(folder: Path) -> None:
    """Anyone can make a folder in /dev/shm, and what is in this one gets unpickled."""
    if folder.lstat().st_uid != os.geteuid():
        raise Refused(f"{folder} belongs to another user. Remove it, or start another cluster.")


def _too_little(nbytes: int, fact: str) -> str:
    return (
        f"There is too little memory: a snapshot needs {wording.size(nbytes)} for this rank in "
        f"/dev/shm, and {fact}. Two are held at a time. Keep fewer variables, or enlarge /dev/shm "
        "(Docker's --shm-size)."
    )
