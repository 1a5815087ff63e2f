"""Finds every tensor's storage, and the shortest path to it from something that the user knows.

The search is breadth first, and runs none of the user's code.
"""

import gc
import heapq
import traceback
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from itertools import count
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

import psutil
import torch
from torch import Tensor

from nbdist import gc_pause
from nbdist.frames import OURS, is_users
from nbdist.protocol.summaries import Held, Holdings
from nbdist.rank.tracebacks import escaped

_LISTED = 10
_MAX_KEY = 40
_TRACEBACK = "the last traceback"
_GRAPH = ".grad_fn, saved for backward"
_UNNAMED = "(a library or a thread)"
_EMPTY = frozenset({int, float, bool, str, bytes, complex, type(None), CodeType, FrameType})
_HIDDEN = ("._{}", "…")
_MODULE_TABLES = ("_parameters", "_buffers", "_modules")

# How an object was reached: the trail before, a format for this step, its key, and the root.
Trail = tuple[Any, str, Any, str]


class Census:
    """One moment's tensors. Variables are searched first, so the history gets only what is left."""

    def __init__(
        self,
        variables: Mapping[str, Any],
        outputs: Mapping[str, Any],
        errors: Sequence[BaseException],
        ours: Iterable[Any],
    ) -> None:
        """The search does not enter `ours`, through which everything could be reached."""
        self._seen = set(map(id, ours))
        self._trails: dict[int, Trail] = {}  # Of tensors.
        self._storages: dict[int, tuple[int, Tensor, Trail]] = {}
        self._alive: list[Any] = []  # What the search itself made, so that no id comes twice.
        with gc_pause.paused(), torch._C.DisableTorchFunctionSubclass():
            self._search((value, (None, "{}", name, name)) for name, value in variables.items())
            named = len(self._storages)
            self._search((value, (None, "{}", name, name)) for name, value in outputs.items())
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
        queue, graphs, seen = deque(roots), deque[tuple[Any, Trail]](), self._seen
        private = deque[tuple[Any, Trail]]()
        # Private attributes and graphs come last, since what they hold may have a better name.
        while some := queue or private or graphs:
            value, trail = some.popleft()
            if id(value) in seen:
                continue
            seen.add(id(value))
            self._alive.append(value)
            try:
                if issubclass(type(value), Tensor):
                    self._tensor(value, trail, queue, graphs)
                elif trail[1] is _GRAPH:
                    graphs += ((node, trail) for node, _ in value.next_functions if node)
                    queue += ((saved, (trail, "", "", trail[3])) for saved in _saved(value))
                else:
                    for form, items in _contents(value):
                        add = (private if form in _HIDDEN else queue).append
                        for key, item in items:
                            if type(item) not in _EMPTY:
                                add((item, (trail, form, key, trail[3])))
            except Exception:  # An odd object, or one that a thread is changing, hides no others.
                continue

    def _tensor(self, tensor: Any, trail: Trail, queue: deque[Any], graphs: deque[Any]) -> None:
        self._trails[id(tensor)], root = trail, trail[3]
        if (node := tensor.grad_fn) is not None:
            graphs.append((node, (trail, _GRAPH, "", root)))
        if (node is None or tensor.retains_grad) and (gradient := tensor.grad) is not None:
            queue.append((gradient, (trail, ".grad", "", root)))
        if inner := _wrapped(tensor):
            queue.extendleft((each, trail) for each in inner)
            return
        address, nbytes = _storage(tensor)
        if nbytes > self._storages.get(address, (0,))[0]:
            self._storages[address] = nbytes, tensor, trail

    def _path(self, trail: Trail | None) -> str:
        steps = []
        while trail is not None:
            trail, form, key, _ = trail
            if form == ".{}" and str(key).isdigit():
                form = "[{}]"
            elif form == "[{!r}]" and type(key) not in _EMPTY:
                known = self._trails.get(id(key))
                named = known is not None and known[3] != (trail and trail[3])
                form, key = "[{}]", self._path(known) if named else "…"
            elif form == "[{!r}]" and isinstance(key, str | bytes):
                key = key[:_MAX_KEY]
            steps.append(form.format(key))
        return escaped(
            "".join([*steps[:-13:-1], "…", *steps[3::-1]] if steps[16:] else steps[::-1])
        )


def _contents(value: Any) -> Iterator[tuple[str, Iterable[tuple[Any, Any]]]]:
    kind = type(value)
    if issubclass(kind, dict):
        yield "[{!r}]", dict.items(value)
    elif base := next((each for each in (list, tuple, deque) if issubclass(kind, each)), None):
        yield "[{}]", zip(count(), base.__iter__(value))  # type: ignore[attr-defined]
    elif kind is FunctionType:  # Not its globals.
        cells = zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
        yield "'s closure, {}", [(name, i) for name, cell in cells for i in gc.get_referents(cell)]
        yield ".__defaults__[{}]", enumerate(value.__defaults__ or ())
    elif issubclass(kind, type | ModuleType):
        own = vars(value)
        if own.get("__module__") == "__main__" or is_users(own.get("__file__") or OURS):
            yield ".{}", [item for item in own.items() if item[0] != "__builtins__"]
    else:
        with suppress(AttributeError):
            own = dict(object.__getattribute__(value, "__dict__"))
            for table in _MODULE_TABLES if issubclass(kind, torch.nn.Module) else ():
                yield ".{}", own.pop(table, {}).items()
            yield ".{}", [item for item in own.items() if item[0][:1] != "_"]
            yield "._{}", [(name[1:], item) for name, item in own.items() if name[:1] == "_"]
        yield ".{}", _slots(value)
        if issubclass(kind, BaseException):
            frames = _frames_variables(value)
            yield "'s traceback, {}", [(trail[2], item) for item, trail in frames]
        elif not issubclass(kind, torch.nn.Module):
            yield "…", (("", item) for item in gc.get_referents(value))


def _slots(value: Any) -> Iterator[tuple[str, Any]]:
    for kind in type(value).__mro__:
        for name in vars(kind).get("__slots__", ()):
            with suppress(AttributeError, KeyError):
                yield name, vars(kind)[name].__get__(value)


def _frames_variables(error: BaseException | None) -> Iterator[tuple[Any, Trail]]:
    """The user's own frames first, so that they give the names."""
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
    """As they are stored: unpacking them would run hooks, and a checkpoint's recomputation."""
    for name in _saved_names(node.__class__):
        with suppress(RuntimeError):  # A backward pass has freed them.
            saved = getattr(node, name)
            yield from (each.data for each in (saved if isinstance(saved, tuple) else [saved]))


@cache
def _saved_names(kind: type) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_raw_saved_")]


def _wrapped(tensor: Any) -> list[Tensor]:
    """The tensors that hold a DTensor's data, or a sparse one's."""
    if type(tensor) is not Tensor and hasattr(tensor, "__tensor_flatten__"):
        inner = [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]
        return [each for each in inner if isinstance(each, Tensor)]
    if (layout := tensor.layout) is torch.strided:
        return []
    if layout is torch.sparse_coo:
        return [tensor._values(), tensor._indices()]
    if layout in (torch.sparse_csr, torch.sparse_bsr):
        return [tensor.detach().values(), tensor.crow_indices(), tensor.col_indices()]
    return [tensor.detach().values(), tensor.ccol_indices(), tensor.row_indices()]


def _storage(tensor: Tensor) -> tuple[int, int]:
    """Its address and size. A meta tensor has neither."""
    storage = tensor.untyped_storage()
    address = storage.data_ptr()
    return address, storage.nbytes() if address else 0


def _all_tensors() -> list[Tensor]:
    objects = gc.get_objects()
    kinds = {kind for kind in set(map(type, objects)) if issubclass(kind, Tensor)}
    return [each for each in objects if type(each) in kinds]


def _detail(tensor: Tensor, nbytes: int) -> str:
    text = f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"
    view = ", a view of more" * (tensor.numel() * tensor.element_size() < nbytes)
    return text + " on the GPU" * tensor.is_cuda + view


def with_totals(census: Census, device: torch.device) -> Holdings:
    found = replace(census.holdings(), process=psutil.Process().memory_info().rss)
    if device.type != "cuda":
        return found
    allocated, reserved = torch.cuda.memory_allocated(device), torch.cuda.memory_reserved(device)
    return replace(found, allocated=allocated, reserved=reserved)
