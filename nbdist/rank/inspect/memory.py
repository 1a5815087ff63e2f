"""Finds every tensor's and array's storage, and the shortest path to it that the user knows.

The search is breadth first, and runs none of the user's code.
"""

import gc
import heapq
import math
import mmap
import traceback
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from itertools import compress, islice
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from nbdist import gc_pause
from nbdist.diagnostics.wording import counted
from nbdist.frames import OURS, is_users
from nbdist.protocol.summaries import Held, Holdings, Split
from nbdist.rank.inspect import purposes
from nbdist.rank.state import tensors
from nbdist.rank.tracebacks import escaped
from nbdist.serialization import references
from nbdist.serialization.references import SAME, Steps, Trail

_LISTED, _COMPARED = 10, 1000
_TRACEBACK = "the last traceback"
_GRAPH = ".grad_fn, saved for backward"
_UNNAMED = "(a library or a thread)"
_CPU = torch.device("cpu")
_BASE: Any = vars(np.ndarray)["base"].__get__  # A subclass's own would be the user's code.


class Census:
    """Lists one moment's tensors. Variables come first, so the history gets what is left."""

    def __init__(
        self,
        variables: Mapping[str, Any],
        outputs: Mapping[str, Any],
        errors: Sequence[BaseException],
        ours: Iterable[Any],
    ) -> None:
        """The search does not enter `ours`, through which everything could be reached."""
        self._seen = {id(each): each for each in ours}
        self._trails: dict[int, Trail] = {}  # Of tensors.
        self._storages: dict[int, tuple[int, Any, Trail]] = {}  # Each with a tensor or an array.
        self._arrays: dict[int, int] = {}  # The bytes at each address that NumPy holds.
        self._purposes = purposes.Purposes()
        self._in_graphs = False
        with gc_pause.paused(), torch._C.DisableTorchFunctionSubclass():
            self._search(references.roots(variables))
            named = len(self._storages)
            self._search(references.roots(outputs))
            self._search(root for error in errors for root in _frames_variables(error))
            self._history = set(list(self._storages)[named:])
            everything, optimizers, models = _instances(Tensor, Optimizer, DistributedDataParallel)
            rest = (each for each in everything if id(each) not in self._seen)
            self._search((tensor, (None, "{}", _UNNAMED, _UNNAMED)) for tensor in rest)
            for optimizer in optimizers:
                self._purposes.see_optimizer(optimizer)
            self._buckets = purposes.bucket_bytes(models)
            self._drop_parts_of_arrays()

    def split(self, device: torch.device, allocated: int | None) -> tuple[Split, int]:
        """Divide a device's bytes by purpose, and give how much of the rest is DDP's buckets.

        With the allocator's count, the rest includes what only C++ holds.
        """
        sizes, unnamed = [0] * len(Split._fields), 0
        for address, (nbytes, value, trail) in self._storages.items():
            if _device(value) == device:
                sizes[purpose := self._purposes[address]] += nbytes
                if purpose == purposes.REST and trail[3] is _UNNAMED:
                    unnamed += nbytes
        unseen = max(0, (allocated or 0) - sum(sizes))
        sizes[purposes.REST] += unseen
        return Split(*sizes), self._buckets if self._buckets <= unnamed + unseen else 0

    def holdings(self) -> Holdings:
        groups: dict[tuple[str, bool, torch.device], list[int]] = defaultdict(list)
        for address, (nbytes, value, trail) in self._storages.items():
            groups[trail[3], address in self._history, _device(value)].append(nbytes)
        devices: Counter[torch.device] = Counter()
        sizes: Counter[tuple[str, bool]] = Counter()
        counts: Counter[tuple[str, bool]] = Counter()
        for (name, history, device), each in groups.items():
            devices[device] += sum(each)
            sizes[name, history] += sum(each)
            counts[name, history] += len(each)
        return Holdings(
            self._largest(),
            [
                Held(name, nbytes, counted(counts[name, history], "tensor"), history)
                for (name, history), nbytes in sizes.most_common(_LISTED)
            ],
            len(self._storages),
            {str(device): nbytes for device, nbytes in devices.items()},
            sum(nbytes for (_, history), nbytes in sizes.items() if history),
        )

    def _largest(self) -> list[Held]:
        """List the largest storages. Those that read the same, as a graph's may, share a row."""
        top = heapq.nlargest(_COMPARED, self._storages.items(), key=lambda item: item[1][0])
        alike: Counter[Held] = Counter()
        for address, (nbytes, value, trail) in top:
            detail = _detail(value, nbytes)
            alike[Held(self._path(trail), nbytes, detail, address in self._history)] += 1
        cut = top[-1][1][0] if len(top) < len(self._storages) else 0  # More may have this size.
        rows = []
        for held, count in islice(alike.items(), _LISTED):
            number = f"at least {count:,}" if held.nbytes == cut else f"{count:,}"
            detail = f"{held.detail}, {number} of them" if count > 1 else held.detail
            rows.append(held._replace(detail=detail))
        return rows

    def _search(self, roots: Iterable[tuple[Any, Trail]]) -> None:
        # Graphs come last, since what they hold may have a better name.
        self._in_graphs = False
        for _ in references.search(roots, self._inside, self._seen, last=[_GRAPH]):
            pass

    def _inside(self, value: Any, trail: Trail) -> Steps:
        if issubclass(type(value), Tensor):
            return self._tensor(value, trail)
        if issubclass(type(value), np.ndarray):
            return self._array(value, trail)
        if trail[1] is _GRAPH:
            self._in_graphs = True
            nodes = [("", node) for node, _ in value.next_functions]
            return [(SAME, nodes), ("{}", [("", saved) for saved in _saved(value)])]
        if issubclass(type(value), BaseException):
            variables = [(own[2], item) for item, own in _frames_variables(value)]
            return [("'s traceback, {}", variables), *references.contents(value)]
        return references.contents(value)

    def _tensor(self, tensor: Tensor, trail: Trail) -> Steps:
        self._trails[id(tensor)] = trail
        self._purposes.see(tensor, trail[2] if type(trail[2]) is str else "")
        steps: list[tuple[str, Iterable[tuple[str, Any]]]] = []
        if (node := tensor.grad_fn) is not None:
            steps.append((_GRAPH, [("", node)]))
        if (node is None or tensor.retains_grad) and (gradient := tensor.grad) is not None:
            steps.append((references.ATTRIBUTE, [("grad", gradient)]))
            self._purposes.note(gradient, purposes.ACTIVATION if node else purposes.GRADIENT)
        if inner := tensors.wrapped(tensor):
            return [*steps, (SAME, [item for item in inner.items() if isinstance(item[1], Tensor)])]
        try:
            storage = tensor.untyped_storage()
            address, nbytes = storage.data_ptr(), storage.nbytes()
        except RuntimeError:  # Some kinds have no storage to ask.
            return steps
        if self._in_graphs and address not in self._storages:  # Only a graph holds it.
            self._purposes.note(tensor, purposes.ACTIVATION)
        if address and nbytes > self._storages.get(address, (0,))[0]:  # Meta has no address.
            self._storages[address] = nbytes, tensor, trail
        return steps

    def _array(self, array: Any, trail: Trail) -> Steps:
        owner = array
        while issubclass(type(base := _BASE(owner)), np.ndarray):
            owner = base
        if issubclass(type(base), Tensor):
            return [(SAME, [("", base)])]
        plain = np.asarray(owner)
        address = plain.__array_interface__["data"][0]
        # A file's mapping is no memory of its own, and nor is what a trick of strides repeats.
        if plain.nbytes and plain.flags.forc and type(base) is not mmap.mmap:
            self._arrays[address] = plain.nbytes
            if plain.nbytes > self._storages.get(address, (0,))[0]:
                self._storages[address] = plain.nbytes, np.asarray(array), trail
        elif base is not None:
            return [(SAME, [("", base)])]
        return references.contents(array) if type(array) is not np.ndarray else ()

    def _drop_parts_of_arrays(self) -> None:
        """Count once what `from_numpy` has made of a slice."""
        starts = sorted(self._arrays)
        for address in list(self._storages) if starts else ():
            start = starts[bisect_right(starts, address) - 1]
            if start < address < start + self._arrays[start]:
                del self._storages[address]

    def _path(self, trail: Trail) -> str:
        return escaped(references.path(trail, self._name_key))

    def _name_key(self, key: Any, root: str) -> str:
        """An optimiser's state is keyed by parameters, which have paths of their own."""
        known = self._trails.get(id(key))
        return references.path(known) if known is not None and known[3] != root else ""


def _frames_variables(error: BaseException | None) -> Iterator[tuple[Any, Trail]]:
    """Yields a traceback's variables. The user's own frames come first, to give the names."""
    frames, errors = [], set()
    while error is not None and id(error) not in errors:
        errors.add(id(error))
        frames += [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
        error = error.__cause__ or error.__context__
    for frame in sorted(frames, key=lambda frame: not is_users(frame.f_code.co_filename)):
        file, function = frame.f_code.co_filename, frame.f_code.co_name
        if function != "<module>" and not file.startswith(OURS) and "IPython" not in file:
            start = None, "{}: ", f"{_TRACEBACK}, in {function}", _TRACEBACK
            for name, value in list(frame.f_locals.items()):
                yield value, (start, "{}", name, _TRACEBACK)


def _saved(node: Any) -> Iterator[Any]:
    """Yields a node's saved tensors as stored. Unpacking would run hooks and recomputations."""
    for name in _saved_names(node.__class__):
        with suppress(RuntimeError):  # A backward pass has freed them.
            saved = getattr(node, name)
            yield from (each.data for each in (saved if isinstance(saved, tuple) else [saved]))


@cache
def _saved_names(kind: type) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_raw_saved_")]


def _instances(*classes: type) -> Iterator[list[Any]]:
    """Lists the objects of each class, in the whole process."""
    objects = gc.get_objects()
    types = list(map(type, objects))
    present = set(types)
    for each in classes:
        kinds = {kind for kind in present if issubclass(kind, each)}
        yield list(compress(objects, map(kinds.__contains__, types))) if kinds else []


def _device(value: Any) -> torch.device:
    return _CPU if type(value) is np.ndarray else value.device


def _detail(value: Any, nbytes: int) -> str:
    text = f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}"
    if type(value) is np.ndarray:
        text += " in NumPy"
    elif value.is_cuda:
        text += " on the GPU"
    return f"{text}, a view of more" if math.prod(value.shape) * value.itemsize < nbytes else text


def with_totals(census: Census, device: torch.device) -> Holdings:
    found = census.holdings()
    if device.type == "cuda":
        allocated = torch.cuda.memory_allocated(device)
        found = replace(found, allocated=allocated, reserved=torch.cuda.memory_reserved(device))
    split, buckets = census.split(device, found.allocated)
    return replace(found, split=split, buckets=buckets)
