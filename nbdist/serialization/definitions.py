"""Functions and classes that travel by value. Cloudpickle's private names are all here."""

import builtins
import collections
import contextlib
import dataclasses
import enum
import hashlib
import linecache
import multiprocessing.context
import multiprocessing.reduction
import pickle
import sys
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from cloudpickle import cloudpickle

# The classes that came from another process, and whether their methods see a live namespace.
_copies: weakref.WeakKeyDictionary[type, bool] = weakref.WeakKeyDictionary()


def travels_by_value(definition: Any) -> bool:
    return not cloudpickle._should_pickle_by_reference(definition)


def reduce_class(kind: type, recipe: Any) -> Any:
    """Extends cloudpickle's recipe for a class, so that the receiver can use one it has."""
    if recipe is NotImplemented or recipe[-1] is not cloudpickle._class_setstate:
        return recipe
    make, arguments, *rest = recipe
    tracker = cloudpickle._get_or_create_tracker_id(kind)
    twin = (kind.__qualname__, _fingerprint(kind)) if kind.__module__ == "__main__" else None
    return _make_class, (make, arguments, tracker, twin), *rest


def source_in_memory(code: types.CodeType) -> Any:
    """Give a cell's source, which tracebacks, inspect and TorchScript need, or else None."""
    entry = linecache.cache.get(code.co_filename, ())
    if len(entry) != 4 or entry[1] is not None or code.co_filename in ("<string>", "<stdin>"):
        return None
    return entry


def with_source(code: types.CodeType, entry: Any) -> types.CodeType:
    if entry is not None:
        linecache.cache[code.co_filename] = entry
    return code


def reduce_code(code: types.CodeType) -> Any:
    entry = source_in_memory(code)
    if entry is None:
        return NotImplemented
    return _make_code, (cloudpickle._code_reduce(code)[1], entry)


def _make_code(arguments: Any, entry: Any) -> types.CodeType:
    return with_source(types.CodeType(*arguments), entry)


def carry_into_spawned_children() -> None:
    """A child that is not forked finds a script's classes in its file, and a cell has none."""

    def by_value(_: Any, obj: Any) -> Any:
        definition = isinstance(obj, type | types.FunctionType) and obj.__module__ == "__main__"
        if definition and multiprocessing.context.get_spawning_popen() is not None:
            return pickle.loads, (cloudpickle.dumps(obj),)
        return NotImplemented

    multiprocessing.reduction.ForkingPickler.reducer_override = by_value  # type: ignore


def _make_class(*arguments: Any) -> type:
    raise RuntimeError("This pickle can be loaded only by nbdist's codec.")


class Arrivals:
    """Loads one pickle's definitions. Nothing that existed before changes unless it all loads."""

    def __init__(self, namespace: dict[str, Any] | None) -> None:
        self._namespace = namespace
        self.brought: dict[str, Any] = {}  # The sender's globals that its functions use.
        self._added: list[str] = []
        self._new: dict[type, str] = {}
        self._updates: list[tuple[type, Any]] = []
        self._twins: set[type] = set()
        self.stand_ins: dict[Any, Callable[..., Any]] = {
            _make_class: self._make_class,
            cloudpickle._class_setstate: self._fill_class,
            cloudpickle._make_function: self._make_function,
            cloudpickle._function_setstate: self._fill_function,
        }

    def commit(self) -> None:
        for kind, state in self._updates:
            cloudpickle._class_setstate(kind, state)
            _copies[kind] = self._namespace is not None
        self.stand_ins.clear()

    def roll_back(self) -> None:
        if self._namespace is not None:
            for name in self._added:
                self._namespace.pop(name, None)
        for tracker in self._new.values():
            cloudpickle._DYNAMIC_CLASS_TRACKER_BY_ID.pop(tracker, None)
        self.stand_ins.clear()

    def _make_function(self, code: Any, scope: dict[str, Any], *rest: Any) -> Any:
        if self._namespace is not None and scope.get("__name__") == "__main__":
            return types.FunctionType(code, self._namespace, *rest)
        return cloudpickle._make_function(code, scope, *rest)

    def _fill_function(self, function: Any, state: Any) -> None:
        scope = function.__globals__
        if self._namespace is None or scope is not self._namespace:
            cloudpickle._function_setstate(function, state)
            return
        self.brought |= state[1]["__globals__"]
        # These go in at once, since a __setstate__ later in the pickle may need them.
        missing = {name: v for name, v in state[1]["__globals__"].items() if name not in scope}
        self._added += missing
        own_builtins = scope.get("__builtins__")
        cloudpickle._function_setstate(function, (state[0], {**state[1], "__globals__": missing}))
        if own_builtins is None:
            del scope["__builtins__"]
        else:
            scope["__builtins__"] = own_builtins

    def _make_class(self, make: Any, arguments: Any, tracker: str, twin: Any) -> type:
        known = cloudpickle._DYNAMIC_CLASS_TRACKER_BY_ID.get(tracker)
        if known is not None:
            return known
        if twin is not None and twin[1] is not None:
            scope = vars(sys.modules["__main__"]) if self._namespace is None else self._namespace
            outermost, *inner = twin[0].split(".")
            local = scope.get(outermost)
            for name in inner:
                local = getattr(local, name, None)
            if isinstance(local, type) and _fingerprint(local) == twin[1]:
                self._twins.add(local)
                return local
        kind = make(*arguments)
        self._new[kind] = tracker
        return kind

    def _fill_class(self, kind: type, state: Any) -> None:
        live = self._namespace is not None
        if kind in self._new:
            cloudpickle._class_setstate(kind, state)
            _copies[kind] = live
        elif kind in _copies and kind not in self._twins and (live or not _copies[kind]):
            # A copy follows its original. An original never follows a copy.
            self._updates.append((kind, state))


class _UnknownValueError(Exception):
    pass


def _fingerprint(kind: type) -> str | None:
    """Gives what is equal for classes made from the same code, or None if that is unsure."""
    with contextlib.suppress(_UnknownValueError, ValueError):
        return hashlib.blake2b(repr(list(_outline(kind, []))).encode(), digest_size=16).hexdigest()
    return None


_LITERALS = (type(None), type(...), bool, int, float, complex, str, bytes)
_MAPPINGS = (dict, types.MappingProxyType, getattr(builtins, "frozendict", dict))
_NAMED_BY_REPR = ("typing", "types", "torch", "datetime", "pathlib", "logging")
_TUPLE_FIELD = type(vars(collections.namedtuple("Sample", "field"))["field"])
_BOOKKEEPING = {
    "__dict__", "__weakref__", "__slotnames__", "__firstlineno__", "_abc_impl",
    "__annotate_func__", "__annotations_cache__", "__classdictcell__",
}  # fmt: skip


def _outline(value: Any, within: list[int]) -> Iterator[object]:
    if type(value) in _LITERALS:
        yield value
    elif id(value) in within:
        yield "cycle"
    else:
        yield type(value).__name__
        for part in _parts(value):
            yield list(_outline(part, [*within, id(value)]))


def _lazy_annotations(kind: type) -> dict[str, str]:
    """As text. From Python 3.14 a class keeps a function in their place, which may fail."""
    if sys.version_info < (3, 14):
        return {}
    import annotationlib

    return annotationlib.get_annotations(kind, format=annotationlib.Format.STRING)


def _parts(value: Any) -> list[Any]:
    kind = type(value)
    if isinstance(value, type | types.FunctionType) and not travels_by_value(value):
        return [value.__module__, value.__qualname__]
    if isinstance(value, type):
        names = sorted(vars(value).keys() - _BOOKKEEPING)
        members = {name: vars(value)[name] for name in names}
        return [value.__qualname__, value.__bases__, members, _lazy_annotations(value)]
    if kind is types.FunctionType:
        closure = [cell.cell_contents for cell in value.__closure__ or ()]
        return [value.__code__, value.__defaults__, value.__kwdefaults__, closure]
    if kind is types.CodeType:
        return [value.co_code, value.co_names, value.co_varnames, value.co_consts]
    if isinstance(value, enum.Enum):
        return [value.name, value.value]
    if kind in (tuple, list):
        return list(value)
    if kind in _MAPPINGS:
        return list(value.items())
    if kind in (set, frozenset):
        return sorted(value, key=repr)
    if kind in (classmethod, staticmethod):
        return [value.__func__]
    if kind is property:
        return [value.fget, value.fset, value.fdel]
    if value is dataclasses.MISSING:
        return []
    if kind.__module__ == dataclasses.__name__:
        return [getattr(value, name) for name in getattr(kind, "__slots__", ())]
    if kind in (types.MemberDescriptorType, types.BuiltinFunctionType):
        return [value.__name__]
    if kind is _TUPLE_FIELD or (kind.__module__ in _NAMED_BY_REPR and not hasattr(value, "shape")):
        return [repr(value)]
    raise _UnknownValueError
