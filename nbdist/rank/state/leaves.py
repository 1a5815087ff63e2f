"""Takes a value apart into tensors and plain values: all that `copy.deepcopy` would copy.

What cannot be read becomes a leaf that says why. The value is left as it was: no iterator is
advanced, and no hook or `state_dict` is called, since those may gather shards.
"""

import weakref
from collections import OrderedDict, deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import is_dataclass
from itertools import chain, islice
from multiprocessing.process import BaseProcess
from threading import Thread
from types import FunctionType, GeneratorType, MappingProxyType, SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from nbdist.frames import is_users
from nbdist.protocol.summaries import Details, Path, Plain, Role
from nbdist.rank import tracebacks
from nbdist.rank.state import copying, digests, plain, tensors
from nbdist.rank.state.libraries import Child, Libraries, Unreadable, Whole
from nbdist.serialization import references
from nbdist.serialization.references import ATTRIBUTE, CLOSURE, SCALARS, step
from nbdist.serialization.sharded import is_dtensor

MAX_PARTS = 20_000  # Details are not counted, but up to ten times as many are read.
_MAX_DEPTH = 64
_LONG = 1000  # A longer collection of plain values is one leaf.
_VIEWS: dict[type, Any] = {
    type(view): as_collection
    for table in (dict[str, int](), OrderedDict[str, int]())
    for view, as_collection in ((table.keys(), set), (table.values(), list), (table.items(), dict))
} | {MappingProxyType: dict}
_DATA = (dict, list, tuple, deque, SimpleNamespace)


class Leaf(NamedTuple):
    path: Path
    role: Role
    value: Tensor | Plain  # A tensor is dense, or a DTensor.
    by_design: str = ""  # Why it may differ from rank to rank.
    details: Details = ()


class _Full(Exception):
    """The walk has met its limit."""


def of(value: Any, namespace: Mapping[str, Any]) -> tuple[list[Leaf], bool]:
    """Gives a value's leaves, and whether those are all. Models in `namespace` lend their names."""
    walk = _Walk(namespace, MAX_PARTS)
    complete, found = walk.run(value), dict[Path, Leaf]()
    for leaf in walk.leaves:
        while leaf.path in found:  # Two keys are written alike, or an object was read only in part.
            leaf = leaf._replace(path=(*leaf.path, "'"))
        found[leaf.path] = leaf
    return list(found.values()), complete


def checksum(value: Any) -> int:
    """Digests all of a value but its DTensors, whose shards differ. Raises if a part is unread."""
    walk = _Walk({}, 2**62, sharing_counts=False)
    walk.run(value)
    leaves = [leaf for leaf in walk.leaves if not (leaf.by_design or is_dtensor(leaf.value))]
    for leaf in leaves:
        if isinstance(leaf.value, Plain) and leaf.value.unread:
            raise TypeError(f"it holds a {leaf.value.text}")
    return _digest(leaves)


def digest_of_data(value: Any) -> int:
    """Digests the tensors, arrays, frames and plain values in a container, and no other object."""
    walk = _Walk({}, MAX_PARTS, sharing_counts=False, data_only=True)
    walk.run(value)
    return _digest(walk.leaves)


def _digest(leaves: Iterable[Leaf]) -> int:
    hasher, found = digests.Hasher(), []
    for path, _, value, _, details in leaves:
        found += [((*path, name), detail.digest) for name, detail, own in details if not own]
        if isinstance(value, Plain):
            found.append((path, value.digest))
        elif not (nn.parameter.is_lazy(value) or tensors.why_empty(local := tensors.local(value))):
            found.append((path, hasher.of_tensor(tensors.dense(local))))
    return digests.of_text(repr(sorted(found)))


class _Walk:
    """Collects one value's leaves, depth first.

    An object that is met again becomes a leaf that names its first path. Unless `sharing_counts`,
    that is so only within a cycle.
    """

    def __init__(
        self,
        namespace: Mapping[str, Any],
        limit: int,
        sharing_counts: bool = True,
        data_only: bool = False,
    ) -> None:
        self.leaves: list[Leaf] = []
        self._libraries = Libraries(namespace)
        self._sharing_counts, self._data_only = sharing_counts, data_only
        self._limit, self._listed, self._visits = limit, 0, 0
        self._seen: dict[int, tuple[Path, Any]] = {}  # It keeps them alive, and so their ids apart.
        self._details: dict[str, Details] = {}

    def run(self, value: Any) -> bool:
        """Returns whether it reached the end."""
        try:
            with torch.no_grad():
                self._visit((), "item", value, "")
        except _Full:
            return False
        return True

    def _add(self, leaf: Leaf) -> None:
        if leaf.role != "detail":
            if self._listed == self._limit:
                raise _Full
            self._listed += 1
        self.leaves.append(leaf)

    def _visit(self, path: Path, role: Role, value: Any, by_design: str) -> None:
        self._visits += 1
        if self._visits > 10 * self._limit:
            raise _Full
        try:
            if (found := self._as_plain(value)) is not None:
                by_design = by_design or self._libraries.why_own("".join(path[-1:]), value)
                self._add(Leaf(path, role, found, by_design))
            elif id(value) in self._seen:
                self._add_repeat(path, role, value, by_design)
            elif len(path) > _MAX_DEPTH:
                raise Unreadable("lies too deep to be read")
            else:
                self._seen[id(value)] = path, value
                self._take_apart(path, role, value, by_design)
                if not self._sharing_counts:
                    del self._seen[id(value)]
        except _Full:
            raise
        except Exception as error:
            if isinstance(error, RuntimeError) and tracebacks.failure(error).fatal:
                raise
            self._seen.pop(id(value), None)
            unread = plain.of_text(type(value).__name__)._replace(unread=_why_unread(error))
            self._add(Leaf(path, role, unread))

    def _as_plain(self, value: Any) -> Plain | None:
        if type(value) in SCALARS:
            return plain.describe(value)
        if issubclass(type(value), Tensor | nn.Module):
            return None
        try:
            # A short list of tuples is taken apart, so that a difference in it has a place.
            if type(value) in (dict, list, tuple, deque) and len(value) <= _LONG:
                return plain.describe(value, depth=0)
            return plain.describe(value)
        except plain.NotPlain:
            return None

    def _add_repeat(self, path: Path, role: Role, value: Any, by_design: str) -> None:
        first = self._seen[id(value)][0]
        found = plain.of_text(f"the same as {''.join(first).lstrip('. ') or 'the whole'}")
        # Tied weights train otherwise than equal ones. Anything else may as well be a copy.
        if not isinstance(value, nn.Module | nn.Parameter):
            found = found._replace(same_as=first)
        self._add(Leaf(path, "item" if role == "item" else "detail", found, by_design))

    def _take_apart(self, path: Path, role: Role, value: Any, by_design: str) -> None:
        whole, children = self._libraries.take_apart(path, role, value, self._data_only) or (
            self._inside(path, role, value)
        )
        rest = by_design or whole.by_design, self._describe(whole.scalars)
        if isinstance(whole.value, Tensor):
            self._add(Leaf(path, "item" if role == "detail" else role, whole.value, *rest))
        else:
            self._add(Leaf(path, "detail", plain.of_text(whole.value), *rest))
        at, listed_before = len(self.leaves) - 1, self._listed
        for child in children:
            own = by_design or child.by_design
            self._visit((*path, *child.steps), child.role, child.value, own)
        if self._listed == listed_before and role == "item":  # Nothing else would stand for it.
            self.leaves[at] = self.leaves[at]._replace(role=role)

    def _describe(self, scalars: tuple[tuple[str, Any], ...]) -> Details:
        """Layers that are alike share one description, which is then pickled once."""
        if (text := repr(scalars)) not in self._details:
            self._details[text] = tuple(
                (f".{name}", plain.describe(item), self._libraries.why_own(f".{name}", item))
                for name, item in sorted(scalars)
            )
        return self._details[text]

    def _inside(self, path: Path, role: Role, value: Any) -> tuple[Whole, Iterable[Child]]:
        """Takes apart what is of Python's own kinds, or of none that is known."""
        kind = type(value)
        whole = Whole(kind.__qualname__)
        if kind in _VIEWS:
            collection = _VIEWS[kind](value)
            if self._as_plain(collection) is not None:
                return whole, [Child((".<items>",), role, collection)]
            return whole, self._inside(path, role, collection)[1]
        if self._data_only and not (issubclass(kind, _DATA) or is_dataclass(kind)):
            return whole, ()
        if kind is FunctionType:
            return Whole(f"<function {value.__qualname__}>"), _of_function(value)
        if issubclass(kind, weakref.ref):
            return Whole(f"<weak reference to a {type(value()).__name__}>"), ()
        if issubclass(kind, Thread | BaseProcess):
            raise Unreadable("is a thread or a process, which cannot be read")
        if kind is GeneratorType:
            return whole, _of_items(enumerate(islice(copying.twin(value), 10 * MAX_PARTS)), role)
        if issubclass(kind, set | frozenset):
            return whole, _of_items(enumerate(self._in_order(path, value)), role)
        if kind in (dict, list, tuple):
            return whole, _of_items(references.items(value) or (), role)
        return whole, _of_object(value, role)

    def _in_order(self, path: Path, members: Iterable[Any]) -> list[Any]:
        """Sorts a set's members by their state, since their hashes differ between processes."""

        def state(member: Any) -> int:
            leaves, listed, seen = len(self.leaves), self._listed, len(self._seen)
            try:
                self._visit(path, "detail", member, "")
                return _digest(self.leaves[leaves:])
            finally:
                self._listed, self.leaves[leaves:] = listed, []
                while len(self._seen) > seen:
                    self._seen.popitem()

        return sorted(members, key=state)


def _why_unread(error: Exception) -> str:
    if isinstance(error, Unreadable):
        return str(error)
    if isinstance(error, copying.WouldBeUsedUp):
        return "is an iterator, and reading it would use it up"
    return f"could not be read: {plain.short(f'{type(error).__name__}: {error}')}"


def _of_function(function: FunctionType) -> Iterator[Child]:
    """A library's function is known by its name. The user's may have been defined otherwise."""
    if is_users(function.__code__.co_filename) or function.__module__ == "__main__":
        for name in ("__code__", "__defaults__", "__kwdefaults__", "__dict__"):
            yield Child((f".{name}",), "detail", getattr(function, name))
        for name, value in references.closure(function).items():
            yield Child((step(CLOSURE, name),), "detail", value)


def _of_items(items: Iterable[tuple[Any, Any]], role: Role) -> Iterator[Child]:
    """Keys that are objects go by their place, and are read too."""
    for place, (key, item) in enumerate(items):
        try:
            text = plain.spell(key)
        except plain.NotPlain:
            yield Child((f"[key {place}]", " itself"), "detail", key)
            text = f"key {place}"
        if (shown := plain.short(text)) != text:
            shown += f" #{digests.of_text(text):x}"
        yield Child((f"[{shown}]",), role, item)


def _of_object(value: Any, role: Role) -> Iterator[Child]:
    """Gives an object's items and attributes. It raises at once if the object cannot be copied."""
    children: list[Child] = []
    if (items := references.items(value)) is None:
        _, arguments, state, more_items, pairs = copying.recipe(value)
        items = [*enumerate(more_items or ()), *(pairs or ())]
        if arguments := tuple(each for each in arguments if each is not type(value)):
            children.append(Child((".<arguments>",), role, arguments))
    else:
        state = references.attributes(value)
        if isinstance(value, OrderedDict):
            children.append(Child((".<order>",), "detail", [key for key, _ in items]))
        elif isinstance(value, tuple) and (fields := getattr(type(value), "_fields", None)):
            state, items = dict(zip(fields, value, strict=True)), ()
    if type(state) is tuple and len(state) == 2 and all(map(_is_attributes, state)):
        state = (state[0] or {}) | (state[1] or {})  # The second has its slots.
    if not _is_attributes(state):
        children.append(Child((".<state>",), role, state))
    elif state:
        hidden = bool(items) or any(name[:1] != "_" for name in state)
        for name, item in state.items():
            own = "detail" if hidden and name[:1] == "_" else role
            children.append(Child((step(ATTRIBUTE, name),), own, item))
    return chain(_of_items(items, role), children)


def _is_attributes(state: Any) -> bool:
    return state is None or (type(state) is dict and all(type(name) is str for name in state))
