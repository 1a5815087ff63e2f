"""Performs a rank's tasks for snapshots."""

import importlib
import weakref
from collections.abc import Collection
from contextlib import suppress
from typing import Any, Protocol

import torch

from nbdist.protocol import checkpoints
from nbdist.protocol.control import Spawn
from nbdist.protocol.work import Work
from nbdist.rank.checkpoint import folder, runs, saving, state
from nbdist.rank.checkpoint.describing import Describer
from nbdist.rank.checkpoint.index import Index, NoRoom, NotYet, Refused, Source
from nbdist.rank.checkpoint.putting_back import Restore
from nbdist.rank.checkpoint.store import Store
from nbdist.rank.resume.cursor import Cursor
from nbdist.rank.scope import Scope
from nbdist.rank.state import randomness

_WRITING = (
    "nbdist.rank.checkpoint.writing"  # It imports torch's checkpointing, which takes a second.
)


class StepCount(Protocol):
    """The step that `nbdist.log` counts, when it is given none."""

    count: tuple[Any, ...]


class CheckpointManager:
    """Saves a rank's variables, and puts them back. Main thread only, but for `write`."""

    def __init__(
        self,
        scope: Scope,
        order: Spawn,
        device: torch.device,
        count: StepCount,
        describer: Describer,
        cursor: Cursor,
    ) -> None:
        self._namespace, self._device, self._count = scope, device, count
        self._rank, self._size = order.rank, order.size
        self._describer, self._cursor = describer, cursor
        self._store = Store(order, device)
        self._restore: Restore | None = None
        # What each name and key stood for. One that has been rebound may alias anything.
        self._objects: dict[str, int] = {}
        self._tensors: dict[str, weakref.ref[torch.Tensor]] = {}

    def do(self, work: Work[object]) -> object:
        try:
            match work:
                case checkpoints.Save():
                    return self._save(work)
                case checkpoints.Discard():
                    self._store.discard()
                case checkpoints.Locate(source, back):
                    return self._locate(source, back)
                case checkpoints.MakeWay(names) if self._restore:
                    self._restore.make_way(names)
                case checkpoints.Check() if self._restore:
                    self._restore.check(work, self._describer.originals)
                case checkpoints.Apply():
                    return self._apply()
                case checkpoints.Abandon():
                    self._abandon()
        except Refused as refusal:
            return checkpoints.Refusal(str(refusal), later=isinstance(refusal, NotYet))
        return None

    def adopt(self, names: Collection[str]) -> None:
        """Take these variables, which a set-up cell has made anew, as the ones to write into."""
        self._store.runs.forget(names)
        for name in self._objects.keys() & names & self._namespace.keys():
            value = self._namespace[name]
            self._objects[name] = id(value)
            with suppress(Refused):
                found = state.take_apart(name, value)[1] if state.kind_of(value) == "value" else {}
                self._tensors |= {key: weakref.ref(tensor) for key, (_, tensor) in found.items()}

    def write(self, stage: Work[object]) -> object:
        """Seal a snapshot, or do one stage of writing it. It runs on a thread of its own."""
        try:
            if isinstance(stage, checkpoints.Seal):
                return self._store.seal(stage)
            return importlib.import_module(_WRITING).do(stage, self._store, self._rank)
        except Exception as error:
            cause = error.__context__ if isinstance(error.__context__, OSError) else error
            return checkpoints.Refusal(f"{getattr(cause, 'strerror', None) or cause}.")

    def _save(self, order: checkpoints.Save) -> checkpoints.Saved:
        lack = None
        for description in self._describer.descriptions(order):
            try:
                return self._keep(order, *description)
            except NoRoom as error:
                lack = NoRoom(*error.args)
        assert lack is not None
        raise lack

    def _keep(
        self, order: checkpoints.Save, index: Index, tensors: dict[str, torch.Tensor], why: str
    ) -> checkpoints.Saved:
        nbytes = saving.size_of(index)
        index.random = randomness.capture(self._device)  # A loader's `state_dict` may draw some.
        index.log = self._count.count
        if order.folder is not None:
            importlib.import_module(_WRITING)
            if order.by_user:
                folder.check_for_writing(order.folder, nbytes)
        self._store.keep(order, index, tensors)
        self._note_identities(index, tensors)
        built = [name for name, each in index.variables.items() if each.kind != "value"]
        return checkpoints.Saved(
            nbytes + sum(len(each.skeleton) for each in index.variables.values()),
            [] if index.image else built,
            [name for name in order.names if name not in index.variables],
            index.names,
            why if order.cell else "",
            run=index.run,
        )

    def _locate(self, where: checkpoints.Buffer | str, back: int) -> checkpoints.Found:
        self._abandon()
        stored: dict[str, Any] = {}
        source: Source
        if isinstance(where, str):
            source = on_disk = folder.FolderSource(where, back)
            on_disk.verify(self._rank, self._size)
            stored = _from_manifest(on_disk.manifest)
            stored["metrics"] = on_disk.metrics() if self._rank == 0 else b""
        else:
            source = self._store.source(where)
        place = self._rank, self._size, self._device
        self._restore = Restore(source, *place, self._namespace, self._is_own)
        return self._restore.describe(**stored)

    def _abandon(self) -> None:
        restore, self._restore, self._cursor.pending = self._restore, None, None
        if restore is not None:
            restore.abandon()

    def _apply(self) -> list[str]:
        restore, self._restore = self._restore, None
        assert restore is not None
        index, named = restore.index, restore.named
        self._cursor.give_up("a snapshot has been restored since")
        self._cursor.pending = restore.apply()
        self._note_identities(index, named.tensors)
        restored = [*named.tensors.values(), *runs.tensors_of(restore.values)]
        self._store.runs.mark(index.run, index.variables, restored)
        self._count.count = index.log
        if named.reshards:
            return list(named.losses()) if self._rank == 0 else []
        randomness.restore(index.random, self._device)
        return []

    def _note_identities(self, index: Index, tensors: dict[str, torch.Tensor]) -> None:
        self._objects = {
            name: id(self._namespace[name])
            for name in index.variables.keys() & self._namespace.keys()
        }
        self._tensors = {key: weakref.ref(tensor) for key, tensor in tensors.items()}

    def _is_own(self, key: str, value: Any) -> bool:
        if isinstance(value, torch.Tensor):
            return key not in self._tensors or self._tensors[key]() is value
        return self._objects.get(key, id(value)) == id(value)


def _from_manifest(manifest: dict[str, Any]) -> dict[str, Any]:
    """Give what a folder says of its run, as fields of a Found."""
    setup = [checkpoints.StoredCell(**cell) for cell in manifest["setup"]]
    stored = {"run": manifest["run"], "setup": setup, "every": manifest.get("every")}
    if job := dict(manifest.get("job") or ()):
        stored |= {"steps": job.pop("steps"), "cell": checkpoints.JobCell(**job)}
    return stored
