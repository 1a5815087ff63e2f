"""Writes a heap of objects as a run of pickles with one memo, and reads it back.

Unlike ordinary pickles these keep an object's whole state, and leave bulk data outside, as blobs.
"""

import functools
import importlib
import io
import pickle
import re
import sys
from collections import deque
from collections.abc import Callable, Container, Iterable, Mapping
from contextlib import suppress
from inspect import getsource
from types import FunctionType, ModuleType
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import cloudpickle
import torch
from torch import Tensor

from nbdist.frames import OURS, is_users
from nbdist.rank.resume import recipes
from nbdist.rank.resume.frames import Frame
from nbdist.rank.resume.recipes import Recipe, rebuilder
from nbdist.serialization.references import SCALARS

_LONG_TEXT = 2**16
_LARGE: dict[type, int] = {list: 1024, tuple: 1024, dict: 1024, str: _LONG_TEXT, bytes: _LONG_TEXT}
_INLINE_BYTES = 2048
_UNSHARED: tuple[type, ...] = (*SCALARS, tuple, frozenset, type, FunctionType, ModuleType)
_ADDRESSES = range(2**40, 2**48, 8)
_SIMPLE = frozenset({int, float, bool, type(None)})
_importable: dict[int, Any] = {}  # Libraries' classes, which go by their names.
_identified: WeakValueDictionary[int, Any] = WeakValueDictionary()
_PACKAGE = __name__.rpartition(".")[0]


class Call(NamedTuple):
    """Stands for what a function gives when it is read."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...]

    def __reduce__(self) -> Recipe:
        return self.function, self.arguments


class Writer(cloudpickle.Pickler):
    """Writes one heap. Those objects whose ids are in `stand_ins` are written as those instead."""

    def __init__(
        self,
        choose: Callable[[type], recipes.Reducer | None],
        stand_ins: Mapping[int, Call],
        running: Mapping[Any, Frame] | None = None,
    ) -> None:
        self.file = io.BytesIO()
        super().__init__(self.file, protocol=5)
        self.running = running or {}  # The frames of the generators that are running.
        self.inline_bytes: float = _INLINE_BYTES  # A CPU tensor up to this size is no blob.
        self.in_worker = False  # It writes a loader's worker.
        # What stands for a large container, or for one of these objects, which are in such.
        self.as_bulk: Callable[[Writer, Any], Call | None] = lambda writer, value: None
        self.bulk_ids: Container[int] = ()
        self.blobs: list[Tensor] = []
        self.wanted: deque[str] = deque()  # The names that the cells' functions mention.
        self.noted: list[Any] = []  # Objects that its caller must know of.
        self.is_early = False  # A later safe point would give a truer image.
        self.latest: Any = None
        self.count = 0  # Of its pickles.
        self._choose = choose
        self._stand_ins: dict[int, Call | None] = dict(stand_ins)
        self._given, self._shared = stand_ins.keys(), _shared_objects()
        self._blobs: dict[tuple[int, int], Call] = {}
        self._kept: list[Any] = []
        self._numbers: set[int] = set()  # Those that may be ids.
        self._later: deque[Call] = deque()

    def write(self, function: Callable[..., Any], *arguments: Any) -> None:
        """Write a call of a rebuilder, with all that it leads to."""
        self.later(function, *arguments)
        while self._later:
            self.dump(self._later.popleft())
            self.count += 1

    def later(self, function: Callable[..., Any], *arguments: Any) -> None:
        """Put off a call until the one at hand is written, so that long chains do not recurse."""
        self._later.append(Call(function, arguments))

    def blob(self, address: int, nbytes: int, data: Callable[[], Tensor]) -> Call:
        """Give what stands for some memory, once however often it is met. It reads as bytes."""
        if (address, nbytes) not in self._blobs:
            self.blobs.append(tensor := data())
            self._blobs[address, nbytes] = Call(blob, (len(self.blobs) - 1, not tensor.is_cpu))
        return self._blobs[address, nbytes]

    def plainly(self, value: Any) -> Any:
        """Have a container written as any other, however large it is."""
        self._kept.append(value)
        self._stand_ins[id(value)] = None
        return value

    def stands_in_for_any(self, ids: Iterable[int]) -> bool:
        """Say whether one of these objects is to be found again rather than copied."""
        return not (self._given.isdisjoint(ids) and self._shared.keys().isdisjoint(ids))

    def persistent_id(self, value: Any) -> Call | None:
        if (kind := type(value)) in _SIMPLE:
            return self._as_identity(value) if kind is int and value in _ADDRESSES else None
        if kind is str and len(value) < _LONG_TEXT:
            return None
        key = id(value)
        if key in self._stand_ins:
            return self._stand_ins[key]
        if key in self._shared:
            found = _by_name(value, *self._shared[key])
        elif key in self.bulk_ids or (kind in _LARGE and is_large(value)):
            found = self.as_bulk(self, value)
        else:
            return None
        self._kept.append(value)
        self._stand_ins[key] = found
        return found

    def reducer_override(self, value: Any) -> Recipe:
        if (kind := type(value)) is Call:
            return NotImplemented
        if kind is not FunctionType and not issubclass(kind, type):
            self.latest = value
        elif id(value) in _importable:
            return NotImplemented
        reduce = self._choose(kind)
        recipe = super().reducer_override(value) if reduce is None else reduce(self, value)
        is_named = recipe is NotImplemented and issubclass(kind, type)
        if is_named and not is_users_module(str(value.__module__)):
            _importable[id(value)] = value
        return recipe

    def learn_identities(self) -> bool:
        """Note which of the numbers that it has written are the ids of objects that it has.

        Say whether there are any, so that it must all be written again.
        """
        memo = self.memo.copy() if self._numbers else {}  # type: ignore[attr-defined]
        found = [memo[n][1] for n in self._numbers & memo.keys()]
        found = [each for each in found if type(each).__weakrefoffset__]
        _identified.update({id(each): each for each in found})
        return bool(found)

    def _as_identity(self, number: int) -> Call | None:
        """Write an object's id, such as a key in a table of parameters, as the new object's."""
        if (known := _identified.get(number)) is not None:
            return Call(id, (known,))
        self._numbers.add(number)
        return None


def library_classes() -> list[type]:
    """Give the libraries' classes that images have named so far."""
    return list(_importable.values())


def is_large(value: Any) -> bool:
    """Say whether it is a large container or text, and no table of objects' ids."""
    if type(value) not in _LARGE or len(value) < _LARGE[type(value)]:
        return False
    return not (type(first := next(iter(value))) is int and first in _ADDRESSES)


class Reader(pickle.Unpickler):
    """Reads one heap. What would change anything that exists waits for `finish`."""

    def __init__(self, data: Any, namespace: dict[str, Any], device: torch.device) -> None:
        super().__init__(io.BytesIO(data))
        self.namespace, self.device = namespace, device
        self.blob: Callable[[int, bool], Tensor] = lambda number, on_gpu: torch.empty(0)
        self.outside: Callable[[Any], Any] = lambda way: None  # Finds what was left out.
        self.is_trial = False  # It must touch no file, process or GPU.
        self.rewinds = False  # A cell will repeat what it has done since.
        self.results: dict[str, Any] = {}
        self._finishers: list[tuple[int, Callable[[], object]]] = []

    def read(self, count: int) -> None:
        for _ in range(count):
            self.load()

    def at_finish(self, order: int, action: Callable[[], object]) -> None:
        self._finishers.append((order, action))

    def finish(self) -> None:
        finishers, self._finishers = sorted(self._finishers, key=lambda each: each[0]), []
        for _, action in finishers:
            action()

    def close(self) -> None:
        """Let go of all that it has read, to which its own rebuilders form a cycle."""
        self.memo.clear()
        self._finishers, self.results = [], {}

    def persistent_load(self, value: Any) -> Any:
        return value

    def find_class(self, module: str, name: str) -> Any:
        if module.startswith(_PACKAGE) and name in recipes.REBUILDERS:
            return functools.partial(recipes.REBUILDERS[name], self)
        return super().find_class(module, name)


# When a finisher runs.
DATA, NAMES, MODELS, WORKERS = range(4)


@rebuilder
def blob(reader: Reader, number: int, on_gpu: bool) -> Tensor:
    return reader.blob(number, on_gpu)


@rebuilder
def result(reader: Reader, name: str, value: Any) -> None:
    reader.results[name] = value


@rebuilder
def outside(reader: Reader, way: Any) -> Any:
    return reader.outside(way)


@rebuilder
def module_named(reader: Reader, name: str) -> ModuleType:
    return sys.modules.get(name) or importlib.import_module(name)


@rebuilder
def attribute_of(reader: Reader, module: str, path: str) -> Any:
    return functools.reduce(getattr, path.split("."), module_named(reader, module))


@rebuilder
def namespace(reader: Reader) -> dict[str, Any]:
    return reader.namespace


def is_users_module(name: str) -> bool:
    top = vars(sys.modules.get(name.partition(".")[0], sys))
    return is_users(top.get("__file__") or next(iter(top.get("__path__") or ()), OURS))


_indexed: dict[str, int] = {}  # Each module's id.
_shared: dict[int, tuple[str, str]] = {}


def module_ids() -> dict[str, int]:
    """Give what changes whenever a module is imported, removed or replaced."""
    return dict(zip(sys.modules, map(id, sys.modules.values()), strict=False))


def _shared_objects() -> dict[int, tuple[str, str]]:
    """Give, by id, each module's globals, and where a library keeps each of its own objects."""
    now = module_ids()
    for name, _ in now.items() - _indexed.items() if now != _indexed else ():
        module = sys.modules[name]
        if name in ("__main__", "__mp_main__") or not issubclass(type(module), ModuleType):
            continue
        names = object.__getattribute__(module, "__dict__")  # A lazy module would load.
        _shared[id(names)] = name, "__dict__"
        for key, value in () if is_users_module(name) else list(names.items()):
            if not issubclass(type(value), _UNSHARED) and key[:2] != "__" and key != "_":
                known = _shared.get(id(value), (name, key))
                is_live = getattr(sys.modules.get(known[0]), "__dict__", {}).get(known[1]) is value
                _shared[id(value)] = min(known, (name, key)) if is_live else (name, key)
    _indexed.clear()
    _indexed.update(now)
    return _shared


def _by_name(value: Any, module: str, name: str) -> Call | None:
    """Give what finds a library's own object in another process, if importing makes it."""
    if getattr(sys.modules.get(module), name, None) is not value or name in set_later(module):
        return None
    return Call(attribute_of, (module, name))


@functools.cache
def set_later(module: str) -> list[str]:
    """Give the globals that importing a module leaves as None."""
    with suppress(OSError, TypeError):
        return re.findall(r"^(\w+)(?::.*)? = None\b", getsource(sys.modules[module]), re.M)
    return []
