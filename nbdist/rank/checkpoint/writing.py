"""Writes a snapshot to a folder, in the coordinator's stages. It runs beside training, on a thread
that touches neither the GPU nor any process group."""

import io
import json
import os
import pickle
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch.distributed.checkpoint import FileSystemWriter, metadata, planner

from nbdist.protocol.checkpoints import ListPieces, PieceKey, Publish, WritePieces
from nbdist.rank.checkpoint import folder
from nbdist.rank.checkpoint.index import VERSION, Refused
from nbdist.rank.checkpoint.memory import MemorySource
from nbdist.rank.checkpoint.store import Store
from nbdist.rank.state import digests

_ALWAYS = "nbdist.version"  # So that the metadata names its part, even if nothing else is plain.


def do(stage: ListPieces | WritePieces | Publish, store: Store, rank: int) -> Any:
    if isinstance(stage, Publish):
        return _publish(stage)
    source = store.source(stage.buffer)
    return _list(source, rank) if isinstance(stage, ListPieces) else _write(source, rank, stage)


def _list(source: MemorySource, rank: int) -> dict[PieceKey, tuple[bytes, int]]:
    index = source.index(rank)
    listed: dict[PieceKey, tuple[bytes, int]] = {
        (key, ()): (b"", 0) for key in (*index.plain, _ALWAYS)
    }
    hasher = digests.Hasher()
    for key, piece in index.pieces.items():
        if piece.nbytes or not piece.mesh_size:
            content = f"{piece.shape}{hasher.of_tensor(source.piece(rank, key))}"
            listed[key, piece.offsets] = digests.of_text(content).to_bytes(8), piece.nbytes
    for key, (_, value) in index.plain.items():
        listed[key, ()] = digests.of_text(repr(value)).to_bytes(8), 0
    return listed


class _Resolver:
    """All that torch's writer asks of a planner."""

    def __init__(self) -> None:
        self.values: dict[str, Any] = {}

    def resolve_data(self, item: planner.WriteItem) -> Any:
        value = self.values[item.index.fqn]
        if item.tensor_data is not None:
            return value
        torch.save(value, file := io.BytesIO())
        return file


def _write(source: MemorySource, rank: int, order: WritePieces) -> bytes:
    index, part = source.index(rank), Path(order.folder, order.part)
    plain = index.plain | {_ALWAYS: ((_ALWAYS,), VERSION)}
    resolver, items, paths = _Resolver(), [], {}
    own = {key for key, _ in order.own if key in index.pieces}
    for key in [*(key for key, _ in order.pieces), *own]:
        name = folder.own_key(rank, key) if key in own else key
        if (piece := index.pieces.get(key)) is None:
            paths[name], resolver.values[name] = plain[key]
            items.append(
                planner.WriteItem(metadata.MetadataIndex(name), planner.WriteItemType.BYTE_IO)
            )
            continue
        if key in own:
            piece = piece._replace(path=(name,), shape=piece.sizes, offsets=(0,) * len(piece.sizes))
        chunk = metadata.ChunkStorageMetadata(torch.Size(piece.offsets), torch.Size(piece.sizes))
        properties = metadata.TensorProperties(piece.torch_dtype)
        data = planner.TensorWriteData(chunk, properties, torch.Size(piece.shape))
        place = metadata.MetadataIndex(name, piece.offsets)
        items.append(planner.WriteItem(place, planner.WriteItemType.SHARD, tensor_data=data))
        paths[name], resolver.values[name] = piece.path, source.piece(rank, key)
    part.mkdir(parents=True, exist_ok=True)
    if rank == 0:
        folder.remove_unfinished(part.parent, but=part.name)
    writer = FileSystemWriter(part, per_thread_copy_ahead=0)  # Copying ahead would use CUDA.
    plan = writer.prepare_global_plan([planner.SavePlan(items)] * source.size)[rank]
    try:
        results = writer.write_data(plan, resolver).wait()  # type: ignore[arg-type]
        _write_durably(part / folder.index_file(rank), replace(index, plain={}).dumps())
    except Exception:
        for file in part.glob(f"__{rank}_*"):  # It may be what has filled the disk.
            file.unlink()
        raise
    files = {folder.index_file(rank), *(result.storage_data.relative_path for result in results)}
    return pickle.dumps(
        (items, results, paths, {name: folder.digest(part / name) for name in files})
    )


def _publish(order: Publish) -> bool:
    root, part = Path(order.folder), Path(order.folder, order.part)
    whole = metadata.Metadata({}, planner_data={})
    files: dict[str, str] = {}
    results = []
    for items, written, paths, checksums in map(pickle.loads, order.accounts):
        results.append(written)
        files |= checksums
        whole.planner_data |= paths
        for item in items:
            _enter(whole, item)
    if unseen := [name for name in files if not (part / name).exists()]:
        raise Refused(f"Another host's {unseen[0]} is not there. The folder must be shared by all.")
    FileSystemWriter(part).finish(whole, results)
    whole = pickle.loads((part / folder.METADATA).read_bytes())  # torch 2.11 fills in a copy.
    for place in whole.storage_data.values():
        place.relative_path = f"{part.name}/{place.relative_path}"
    _write_durably(draft := part / "published", pickle.dumps(whole))
    files[folder.METADATA] = folder.digest(part / folder.METADATA)
    if order.metrics:
        _write_durably(part / folder.METRICS, order.metrics)
        files[folder.METRICS] = folder.digest(part / folder.METRICS)
    earlier = [each for each in folder.parts(root) if each.path != part]
    for old in earlier:
        if not (old.path / folder.METADATA).exists():  # Format 1 has it only beside its part.
            with suppress(FileNotFoundError):
                _write_durably(old.path / folder.METADATA, (root / folder.METADATA).read_bytes())
    manifest = {"version": VERSION, **order.manifest, "files": files}
    manifest["number"] = max((each.number for each in earlier), default=0) + 1
    manifest["keep"] = keep = order.keep or (earlier[0].keep if earlier else folder.KEEP)
    manifest["published"] = folder.digest(draft)
    manifest["sha256"] = folder.seal(manifest)
    _write_durably(part / folder.MANIFEST, json.dumps(manifest, indent=1).encode())
    _sync(part)
    draft.replace(root / folder.METADATA)  # From here on it is the folder's last.
    _sync(root)
    folder.remove_oldest(root, keep)
    return True


def _enter(whole: metadata.Metadata, item: planner.WriteItem) -> None:
    entries, key = whole.state_dict_metadata, item.index.fqn
    if (data := item.tensor_data) is None:
        entries.setdefault(key, metadata.BytesStorageMetadata())
        return
    entry = entries.setdefault(key, metadata.TensorStorageMetadata(data.properties, data.size, []))
    if isinstance(entry, metadata.TensorStorageMetadata) and entry.size == data.size:
        entry.chunks.append(data.chunk)


def _write_durably(file: Path, data: bytes) -> None:
    with open(file, "wb") as written:
        written.write(data)
        written.flush()
        os.fsync(written.fileno())


def _sync(directory: Path) -> None:
    descriptor = os.open(directory, os.O_RDONLY)
    with suppress(OSError):  # Some network file systems cannot.
        os.fsync(descriptor)
    os.close(descriptor)
