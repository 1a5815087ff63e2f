"""Finds every tensor's storage, and the shortest path to it from something that the user knows.

The search is breadth first, and runs none of the user's code.
"""

import gc
import heapq
import traceback
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from itertools import compress
from typing import Any

import psutil
import torch
from torch import Tensor

from nbdist import gc_pause
from nbdist.frames import OURS, is_users
from nbdist.protocol.summaries import Held, Holdings
from nbdist.rank.state import tensors
from nbdist.rank.tracebacks import escaped
from nbdist.serialization import references
from nbdist.serialization.references import SAME, Steps, Trail

_LISTED = 10
_TRACEBACK = "the last traceback"
_GRAPH = ".grad_fn, saved for backward"
_UNNAMED = "(a library or a thread)"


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
        self._storages: dict[int, tuple[int, Tensor, Trail]] = {}
        with gc_pause.paused(), torch._C.DisableTorchFunctionSubclass():
            self._search(references.roots(variables))
            named = len(self._storages)
            self._search(references.roots(outputs))
            self._search(root for error in errors for root in _frames_variables(error))
            self._history = set(list(self._storages)[named:])
            rest = (each for each in _all_tensors() if id(each) not in self._seen)
            self._search((tensor, (None, "{}", _UNNAMED, _UNNAMED)) for tensor in rest)

    def holdings(self) -> Holdings:
        groups: dict[tuple[str, bool, torch.device], list[int]] = defaultdict(list)
        for address, (nbytes, tensor, trail) in self._storages.items():
            groups[trail[3], address in self._history, tensor.device].append(nbytes)
        devices: Counter[torch.device] = Counter()
        sizes: Counter[tuple[str, bool]] = Counter()
        counts: Counter[tuple[str, bool]] = Counter()
        for (name, history, device), each in groups.items():
            devices[device] += sum(each)
            sizes[name, history] += sum(each)
            counts[name, history] += len(each)
        largest = heapq.nlargest(_LISTED, self._storages.items(), key=lambda item: item[1][0])
        return Holdings(
            [
                Held(self._path(trail), nbytes, _detail(tensor, nbytes), address in self._history)
                for address, (nbytes, tensor, trail) in largest
            ],
            [
                Held(name, nbytes, f"{counts[name, history]:,}", history)
                for (name, history), nbytes in sizes.most_common(_LISTED)
            ],
            len(self._storages),
            {str(device): nbytes for device, nbytes in devices.items()},
            sum(nbytes for (_, history), nbytes in sizes.items() if history),
        )

    def _search(self, roots: Iterable[tuple[Any, Trail]]) -> None:
        # Graphs come last, since what they hold may have a better name.
        for _ in references.search(roots, self._inside, self._seen, last=[_GRAPH]):
            pass

    def _inside(self, value: Any, trail: Trail) -> Steps:
        if issubclass(type(value), Tensor):
            return self._tensor(value, trail)
        if trail[1] is _GRAPH:
            nodes = [("", node) for node, _ in value.next_functions]
            return [(SAME, nodes), ("{}", [("", saved) for saved in _saved(value)])]
        if issubclass(type(value), BaseException):
            variables = [(own[2], item) for item, own in _frames_variables(value)]
            return [("'s traceback, {}", variables), *references.contents(value)]
        return references.contents(value)

    def _tensor(self, tensor: Tensor, trail: Trail) -> Steps:
        self._trails[id(tensor)] = trail
        steps: list[tuple[str, Iterable[tuple[str, Any]]]] = []
        if (node := tensor.grad_fn) is not None:
            steps.append((_GRAPH, [("", node)]))
        if (node is None or tensor.retains_grad) and (gradient := tensor.grad) is not None:
            steps.append((references.ATTRIBUTE, [("grad", gradient)]))
        if inner := tensors.wrapped(tensor):
            return [*steps, (SAME, [item for item in inner.items() if isinstance(item[1], Tensor)])]
        try:
            storage = tensor.untyped_storage()
            address, nbytes = storage.data_ptr(), storage.nbytes()
        except RuntimeError:  # Some kinds have no storage to ask.
            return steps
        if address and nbytes > self._storages.get(address, (0,))[0]:  # Meta has no address.
            self._storages[address] = nbytes, tensor, trail
        return steps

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


def _all_tensors() -> list[Tensor]:
    objects = gc.get_objects()
    types = list(map(type, objects))
    kinds = {kind for kind in set(types) if issubclass(kind, Tensor)}
    return list(compress(objects, map(kinds.__contains__, types)))


def _detail(tensor: Tensor, nbytes: int) -> str:
    text = f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"
    if tensor.is_cuda:
        text += " on the GPU"
    if tensor.numel() * tensor.element_size() < nbytes:
        text += ", a view of more"
    return text


def with_totals(census: Census, device: torch.device) -> Holdings:
    found = replace(census.holdings(), process=psutil.Process().memory_info().rss)
    if device.type != "cuda":
        return found
    allocated, reserved = torch.cuda.memory_allocated(device), torch.cuda.memory_reserved(device)
    return replace(found, allocated=allocated, reserved=reserved)
