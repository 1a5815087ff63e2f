"""A snapshot on disk: a torch distributed checkpoint, with a few files of ours beside its data.

    .metadata                 torch's. It names the files of the last part, and is replaced last.
    snapshot-CLUSTER-N/       A part: one snapshot, and a checkpoint by itself.
        .metadata             torch's, for this part alone. Format 1 has none.
        __R_0.distcp          torch's: what rank R wrote.
        rankR.index           Rank R's Index.
        metrics.bin           What was logged, if anything. See coordinator/cluster/metrics.py.
        nbdist.json           The manifest: a version, the run, the part's number in the folder,
                              each file's SHA-256, the set-up cells, and the job that can go on.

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
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch

from nbdist.diagnostics import wording
from nbdist.rank.checkpoint.index import VERSION, Index, Refused

METADATA, MANIFEST, METRICS = ".metadata", "nbdist.json", "metrics.bin"
KEEP = 2
_PART = re.compile(r"snapshot-[0-9a-f]{16}-\d+")


def own_key(rank: int, key: str) -> str:
    return f"nbdist.rank{rank}.{key}"


def index_file(rank: int) -> str:
    return f"rank{rank}.index"


def digest(file: Path) -> str:
    with open(file, "rb") as data:
        return hashlib.file_digest(data, "sha256").hexdigest()


class Part(NamedTuple):
    path: Path
    manifest: dict[str, Any]

    @property
    def number(self) -> int:
        return self.manifest.get("number", 0)

    @property
    def keep(self) -> int:
        return self.manifest.get("keep", KEEP)


class FolderSource:
    """Reads a folder's last snapshot, or the one `back` before it. A part is such a folder too."""

    def __init__(self, folder: str, back: int = 0) -> None:
        self._folder = root = Path(folder)
        is_part = (root / MANIFEST).exists()
        self.part = root if is_part else _choose(root, back)
        if is_part and back:
            raise Refused(f"--back {back}: {folder} is one snapshot. Give the folder above it.")
        try:
            self.manifest = _manifest(self.part)
        except (OSError, ValueError, LookupError, TypeError):
            raise self._damaged(self.part / MANIFEST, "is missing or cannot be read") from None
        if (version := self.manifest["version"]) > VERSION:
            raise Refused(
                f"{folder} was written by a newer nbdist, in format {version}. This one reads "
                f"format {VERSION}. Upgrade nbdist."
            )
        self.size: int = self.manifest["ranks"]
        file = self.part / METADATA
        if version == 1 and not file.exists():
            file = self.part.parent / METADATA
        self._verify(file)
        if not (is_part or back):
            self._verify(root / METADATA, self.manifest.get("published"))
        self._metadata = pickle.loads(file.read_bytes())
        self._indexes: dict[int, Index] = {}

    def verify(self, rank: int, size: int) -> None:
        """Check this rank's share of the files against their checksums."""
        for name in sorted(self.manifest["files"].keys() - {METADATA})[rank::size]:
            self._verify(self.part / name)

    def index(self, rank: int) -> Index:
        if rank not in self._indexes:
            self._verify(file := self.part / index_file(rank))
            self._indexes[rank] = Index.loads(file.read_bytes())
            self._indexes[rank].run = self.manifest["run"]
        return self._indexes[rank]

    def metrics(self) -> bytes:
        if METRICS not in self.manifest["files"]:
            return b""
        self._verify(file := self.part / METRICS)
        return file.read_bytes()

    def piece(self, rank: int, key: str) -> torch.Tensor:
        from torch.distributed.checkpoint.metadata import MetadataIndex

        piece, places = self.index(rank).pieces[key], self._metadata.storage_data
        if not piece.nbytes:
            return torch.empty(piece.sizes, dtype=piece.torch_dtype, device="cpu")
        own = MetadataIndex(own_key(rank, key), (0,) * len(piece.sizes))
        place = places.get(own) or places[MetadataIndex(key, piece.offsets)]
        with open(self.part / Path(place.relative_path).name, "rb") as file:
            file.seek(place.offset)
            return torch.load(io.BytesIO(file.read(place.length)), weights_only=True)

    def _verify(self, file: Path, checksum: str | None = None) -> None:
        try:
            if digest(file) != (checksum or self.manifest["files"][file.name]):
                raise self._damaged(file, "is not as it was written")
        except OSError as error:
            raise self._damaged(file, f"cannot be read ({error.strerror})") from None

    def _damaged(self, file: Path, how: str) -> Refused:
        return _damaged(self._folder, file, how, self.part)


def seal(manifest: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(manifest, sort_keys=True).encode()).hexdigest()


def check_for_writing(folder: str, nbytes: int) -> None:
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


def obstacle(folder: str, runs: Collection[str]) -> str:
    """Say why a folder may not be written to, if it holds anything but one of these runs."""
    path = Path(folder)
    found = parts(path)
    if (path / METADATA).exists() and not found:
        return f"{folder} holds a checkpoint already. Remove it, or give another."
    if found and found[0].manifest.get("run") not in runs:
        return (
            f"{folder} holds another run's snapshot: these variables were made anew, and do not "
            f"carry on from it. Go on from it with `%dist restore --dir {shlex.quote(folder)}`. "
            "To train from the start, give `%dist snapshot` another folder, or remove that one."
        )
    return ""


def parts(folder: Path) -> list[Part]:
    """Give the parts that were written to the end, newest first."""
    found = []
    for path in _paths(folder):
        with suppress(OSError, ValueError, LookupError, TypeError):
            found.append(Part(path, _manifest(path)))
    return sorted(found, key=lambda part: part.number, reverse=True)


def remove_unfinished(folder: Path, but: str) -> None:
    for path in _paths(folder):
        if path.name != but and not (path / MANIFEST).exists():
            shutil.rmtree(path, ignore_errors=True)


def remove_oldest(folder: Path, keep: int) -> None:
    """Keep that many parts, and with them the last one of their run that is not suspect."""
    found = parts(folder)
    run = found[0].manifest["run"]
    sound = [p for p in found if p.manifest.get("run") == run and not p.manifest.get("suspect")]
    kept = {part.path for part in (*found[:keep], *sound[:1])}
    for path in set(_paths(folder)) - kept:
        (path / MANIFEST).unlink(missing_ok=True)  # First, so that no half of one counts.
        shutil.rmtree(path, ignore_errors=True)


def _paths(folder: Path) -> list[Path]:
    return [path for path in folder.glob("snapshot-*") if _PART.fullmatch(path.name)]


def _manifest(part: Path) -> dict[str, Any]:
    manifest = json.loads((part / MANIFEST).read_bytes())
    if manifest["version"] <= VERSION and manifest.pop("sha256") != seal(manifest):
        raise ValueError
    return manifest


def _choose(folder: Path, back: int) -> Path:
    last = _published(folder)
    found = [last, *_before(folder, last)]
    if back >= len(found):
        raise Refused(
            f"--back {back}: {folder} holds {wording.counted(len(found), 'snapshot')}. "
            "`%dist snapshot --dir PATH --keep K` keeps more."
        )
    return found[back]


def _before(folder: Path, part: Path | None) -> list[Path]:
    """Give the parts that are older than this one, or all if its age cannot be read."""
    paths = [each.path for each in parts(folder)]
    return paths[paths.index(part) + 1 :] if part in paths else paths


def _published(folder: Path) -> Path:
    """Give the part that torch's metadata names."""
    if not folder.is_dir():
        raise Refused(f"There is no folder {folder}. Every host must see it, under this path.")
    if not (folder / METADATA).exists():
        if _paths(folder):
            how = f"it has no {METADATA}, which comes last"
            raise Refused(f"{folder} is half written: {how}. {_remedy(folder, None)}")
        raise Refused(f"{folder} holds no snapshot. Give a folder that `%dist snapshot` wrote.")
    try:
        metadata = pickle.loads((folder / METADATA).read_bytes())
        part = Path(next(iter(metadata.storage_data.values())).relative_path).parts[0]
    except Exception:
        raise _damaged(folder, folder / METADATA, "cannot be read", None) from None
    if not _PART.fullmatch(part):
        raise Refused(
            f"{folder} is a checkpoint that `%dist snapshot` did not write. Load it in a cell, "
            "with `torch.distributed.checkpoint.load`."
        )
    return folder / part


def _damaged(folder: Path, file: Path, how: str, part: Path | None) -> Refused:
    name, root = os.path.relpath(file, folder), part.parent if part else folder
    return Refused(f"{folder} is damaged: {name} {how}. {_remedy(root, part)}")


def _remedy(folder: Path, damaged: Path | None) -> str:
    for other in _before(folder, damaged):
        return f"It has another snapshot: `%dist restore --dir {shlex.quote(str(other))}`."
    return "Use another copy."
