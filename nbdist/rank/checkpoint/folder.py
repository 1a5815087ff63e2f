"""A snapshot on disk: a torch distributed checkpoint, with a few files of ours beside its data.

    .metadata                 torch's. It names the files of one part, and is replaced last.
    snapshot-RUN-N/           A part.
        __R_0.distcp          torch's: what rank R wrote.
        rankR.index           Rank R's Index.
        nbdist.json           The manifest: a version, each file's SHA-256, and the set-up cells.

A tensor that differs from the lowest rank's of the same key is under `nbdist.rankR.KEY`.
"""

import hashlib
import io
import json
import os
import pickle
import re
import shlex
import shutil
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch

from nbdist.diagnostics import wording
from nbdist.rank.checkpoint.index import VERSION, Index, Refused

METADATA, MANIFEST = ".metadata", "nbdist.json"
_PART = re.compile(r"snapshot-[0-9a-f]{16}-\d+")


def own_key(rank: int, key: str) -> str:
    return f"nbdist.rank{rank}.{key}"


def index_file(rank: int) -> str:
    return f"rank{rank}.index"


def digest(file: Path) -> str:
    with open(file, "rb") as data:
        return hashlib.file_digest(data, "sha256").hexdigest()


class FolderSource:
    def __init__(self, folder: str) -> None:
        self._folder = Path(folder)
        self._metadata, self.part = _published(self._folder)
        try:
            self.manifest = json.loads((self.part / MANIFEST).read_bytes())
            version = self.manifest["version"]
            if version > VERSION:
                raise Refused(
                    f"{folder} was written by a newer nbdist, in format {version}. This one reads "
                    f"format {VERSION}. Upgrade nbdist."
                )
            self.size: int = self.manifest["ranks"]
            if self.manifest.pop("sha256") != seal(self.manifest):
                raise ValueError
        except (OSError, ValueError, LookupError, TypeError):
            raise self._damaged(self.part / MANIFEST, "is missing or cannot be read") from None
        self._verify(self._folder / METADATA)
        self._indexes: dict[int, Index] = {}

    def verify(self, rank: int, size: int) -> None:
        """Check this rank's share of the files against their checksums."""
        for name in sorted(self.manifest["files"].keys() - {METADATA})[rank::size]:
            self._verify(self.part / name)

    def index(self, rank: int) -> Index:
        if rank not in self._indexes:
            self._verify(file := self.part / index_file(rank))
            self._indexes[rank] = Index.loads(file.read_bytes())
        return self._indexes[rank]

    def piece(self, rank: int, key: str) -> torch.Tensor:
        from torch.distributed.checkpoint.metadata import MetadataIndex

        piece, places = self.index(rank).pieces[key], self._metadata.storage_data
        if not piece.nbytes:
            return torch.empty(piece.sizes, dtype=piece.torch_dtype, device="cpu")
        own = MetadataIndex(own_key(rank, key), (0,) * len(piece.sizes))
        place = places.get(own) or places[MetadataIndex(key, piece.offsets)]
        with open(self._folder / place.relative_path, "rb") as file:
            file.seek(place.offset)
            return torch.load(io.BytesIO(file.read(place.length)), weights_only=True)

    def _verify(self, file: Path) -> None:
        try:
            if digest(file) != self.manifest["files"][file.name]:
                raise self._damaged(file, "is not as it was written")
        except OSError as error:
            raise self._damaged(file, f"cannot be read ({error.strerror})") from None

    def _damaged(self, file: Path, how: str) -> Refused:
        return _damaged(self._folder, file, how)


def seal(manifest: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(manifest, sort_keys=True).encode()).hexdigest()


def check_for_writing(folder: str, runs: Collection[str], nbytes: int) -> None:
    path = Path(folder)
    try:
        path.mkdir(parents=True, exist_ok=True)
        free = shutil.disk_usage(path).free
    except OSError as error:
        raise Refused(
            f"{folder} cannot be made a folder ({error.strerror}). Give another."
        ) from None
    if not os.access(path, os.W_OK):
        raise Refused(f"{folder} cannot be written to. Give another.")
    if nbytes > free:
        raise Refused(
            f"There is too little disk: this rank has {wording.size(nbytes)} to write, and "
            f"{folder} has {wording.size(free)} free. Make room, or give another."
        )
    if not (path / METADATA).exists():
        return
    try:
        run = _published(path)[1].name.split("-")[1]
    except Refused:
        raise Refused(f"{folder} holds a checkpoint already. Remove it, or give another.") from None
    if run not in runs:
        raise Refused(
            f"{folder} holds another run's snapshot, which this would replace. Go on from it "
            f"with `%dist restore --dir {shlex.quote(folder)}`, or remove it, or give another."
        )


def remove_unpublished(folder: Path, but: str) -> None:
    try:
        published = _published(folder)[1].name
    except Refused:
        published = None
    for part in folder.iterdir():
        if _PART.fullmatch(part.name) and part.name not in (published, but):
            shutil.rmtree(part, ignore_errors=True)


def _published(folder: Path) -> tuple[Any, Path]:
    """torch's metadata, and the part that it names."""
    if not folder.is_dir():
        raise Refused(f"There is no folder {folder}. Every host must see it, under this path.")
    if not (folder / METADATA).exists():
        if any(_PART.fullmatch(part.name) for part in folder.iterdir()):
            raise Refused(f"{folder} is half written: it has no {METADATA}, which comes last.")
        raise Refused(f"{folder} holds no snapshot. Give a folder that `%dist snapshot` wrote.")
    try:
        metadata = pickle.loads((folder / METADATA).read_bytes())
        part = Path(next(iter(metadata.storage_data.values())).relative_path).parts[0]
    except Exception:
        raise _damaged(folder, folder / METADATA, "cannot be read") from None
    if not _PART.fullmatch(part):
        raise Refused(
            f"{folder} is a checkpoint that `%dist snapshot` did not write. Load it in a cell, "
            "with `torch.distributed.checkpoint.load`."
        )
    return metadata, folder / part


def _damaged(folder: Path, file: Path, how: str) -> Refused:
    return Refused(f"{folder} is damaged: {file.relative_to(folder)} {how}. Use another copy.")
