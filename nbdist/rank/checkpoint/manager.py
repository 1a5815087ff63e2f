"""Performs a rank's tasks for snapshots."""

import importlib
import time
import weakref
from collections.abc import Callable, Collection, Container
from contextlib import suppress
from typing import Any, Protocol

import torch

from nbdist.protocol import checkpoints
from nbdist.protocol.control import Spawn
from nbdist.protocol.work import Work
from nbdist.rank.checkpoint import folder, saving, state
from nbdist.rank.checkpoint.index import Index, NotYet, Refused, Source
from nbdist.rank.checkpoint.memory import Buffers, MemorySource
from nbdist.rank.checkpoint.restoring import Restoration
from nbdist.rank.state import randomness

_WRITING = (
    "nbdist.rank.checkpoint.writing"  # It imports torch's checkpointing, which takes a second.
)


class StepCount(Protocol):
    """The step that `nbdist.log` counts, when it is given none."""

    step: int
    seen: set[str]


class CheckpointManager:
    """Saves a rank's variables, and puts them back. Main thread only, but for `write`."""

    def __init__(
        self,
        namespace: dict[str, Any],
        order: Spawn,
        device: torch.device,
        count: StepCount,
        spent_gradients: Callable[[], Container[int]],
    ) -> None:
        """Begin with no snapshot.

        `spent_gradients` gives the ids of the parameters whose gradients a step has used.
        """
        self._namespace, self._device, self._count = namespace, device, count
        self._rank, self._size, self._spent = order.rank, order.size, spent_gradients
        self._slots = Buffers(order.memory, order.rank)
        self._source: Source | None = None
        self._restoration: Restoration | None = None
        # What each name and key stood for. One that has been rebound may alias anything.
        self._objects: dict[str, int] = {}
        self._tensors: dict[str, weakref.ref[torch.Tensor]] = {}

    def do(self, work: Work[object]) -> object:
        try:
            match work:
                case checkpoints.Save():
                    return self._save(work)
                case checkpoints.Discard():
                    self._slots.discard()
                case checkpoints.Locate(source):
                    return self._locate(source)
                case checkpoints.Check():
                    self._restoration = self._prepare()
                    self._restoration.check()
                case checkpoints.Apply():
                    return self._apply()
        except Refused as refusal:
            self._source = self._restoration = None
            return checkpoints.Refusal(str(refusal), later=isinstance(refusal, NotYet))
        return None

    def adopt(self, names: Collection[str]) -> None:
        """Take these variables, which a set-up cell has made anew, as the ones to write into."""
        for name in self._objects.keys() & names & self._namespace.keys():
            value = self._namespace[name]
            self._objects[name] = id(value)
            with suppress(Refused):
                found = state.take_apart(name, value)[1] if state.kind_of(value) == "value" else {}
                self._tensors |= {key: weakref.ref(tensor) for key, (_, tensor) in found.items()}

    def bind_missing_values(self) -> None:
        self._prepare().bind_missing_values()

    def write(self, stage: Work[object]) -> object:
        """Perform one stage of writing a folder. It runs on a thread of its own."""
        try:
            return importlib.import_module(_WRITING).do(stage, self._slots.folder, self._rank)
        except Exception as error:
            cause = error.__context__ if isinstance(error.__context__, OSError) else error
            return checkpoints.Refusal(f"{getattr(cause, 'strerror', None) or cause}.")

    def _save(self, order: checkpoints.Save) -> checkpoints.Saved:
        self._source = self._restoration = None
        variables = {n: self._namespace[n] for n in order.names if n in self._namespace}
        index = Index(order.buffer.serial, time.time(), list(order.names))
        tensors, nbytes = saving.describe(index, variables, self._spent(), order.folder is not None)
        index.random = randomness.capture(self._device)  # A loader's `state_dict` may draw some.
        index.log = self._count.step, sorted(self._count.seen)
        if order.folder is not None:
            importlib.import_module(_WRITING)
            if order.by_user:
                folder.check_for_writing(order.folder, order.runs, nbytes)
        nan = saving.copy(order, index, tensors, self._slots)
        self._note_identities(index, tensors)
        return checkpoints.Saved(
            nbytes + sum(len(each.skeleton) for each in index.variables.values()),
            [name for name, each in index.variables.items() if each.kind != "value"],
            [name for name in order.names if name not in variables],
            nan=nan,
        )

    def _locate(self, where: checkpoints.Buffer | str) -> checkpoints.Found:
        stored: dict[str, Any] = {}
        if isinstance(where, str):
            self._source = on_disk = folder.FolderSource(where)
            on_disk.verify(self._rank, self._size)
            setup = [checkpoints.StoredCell(**cell) for cell in on_disk.manifest["setup"]]
            stored = {"run": on_disk.manifest["run"], "setup": setup}
        else:
            self._source = MemorySource(self._slots.folder, where)
        source = self._source
        for rank in range(source.size) if source.size != self._size else ():
            source.index(rank)
        index = self._prepare().index
        built = [name for name, each in index.variables.items() if each.kind != "value"]
        lacking = [name for name in built if name not in self._namespace]
        return checkpoints.Found(index.names, lacking, source.size, index.time, **stored)

    def _prepare(self) -> Restoration:
        assert self._source is not None
        where = self._rank, self._size, self._device
        return Restoration(self._source, *where, self._namespace, self._is_own)

    def _apply(self) -> list[str]:
        restoration, self._restoration, self._source = self._restoration, None, None
        assert restoration is not None
        index = restoration.index
        restoration.apply()
        self._note_identities(index, restoration.tensors)
        self._count.step, self._count.seen = index.log[0], set(index.log[1])
        if restoration.reshards:
            return list(restoration.losses()) if self._rank == 0 else []
        randomness.restore(index.random, self._device)
        return []

    def _note_identities(self, index: Index, tensors: dict[str, torch.Tensor]) -> None:
        self._objects = {name: id(self._namespace[name]) for name in index.variables}
        self._tensors = {key: weakref.ref(tensor) for key, tensor in tensors.items()}

    def _is_own(self, key: str, value: Any) -> bool:
        if isinstance(value, torch.Tensor):
            return key not in self._tensors or self._tensors[key]() is value
        return self._objects.get(key, id(value)) == id(value)
