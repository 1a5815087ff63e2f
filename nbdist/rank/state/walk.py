"""Finds the objects of given classes that a rank's variables lead to."""

import re
from collections.abc import Iterable, Mapping
from itertools import chain, islice
from types import ModuleType
from typing import Any, Generic, NamedTuple, TypeVar

from torch import Tensor

from nbdist import gc_pause
from nbdist.serialization import references
from nbdist.serialization.references import ATTRIBUTE, INDEX, KEY, SAME, Steps, Trail

T = TypeVar("T")

_SHORT = 32  # A container's first items are always searched,
_MAX_FURTHER_ITEMS = 20_000  # and this many beyond those, in all containers together.
_HISTORY = re.compile(r"_+|_i*\d*|_[iod]h|In|Out|__\w+__")
# Through these libraries' objects everything in the process can be reached.
_MACHINERY = {"nbdist", "IPython", "ipykernel", "ipyparallel", "ipywidgets", "logging"}


class Found(NamedTuple, Generic[T]):
    """An object, and the shortest way to it. Public attributes are preferred to private ones."""

    value: T
    trail: Trail

    @property
    def path(self) -> str:
        return references.path(self.trail)


def find(
    namespace: Mapping[str, Any],
    kinds: type[T] | tuple[type[T], ...],
    nearby: bool = False,
    into_code: bool = True,
) -> list[Found[T]]:
    """Gives each instance of `kinds` that can be reached from the variables, once, nearest first.

    It runs none of the objects' code. It follows attributes, items, closures, and what an
    iterator or a generator holds, but not IPython's history. A container too long to search is
    taken for data: only its first items are searched, unless one of those is of `kinds`.

    With `nearby` it goes at most one public step from a variable, so a path is fit to be typed.
    Unless `into_code`, it does not look inside classes and modules.
    """
    variables = {name: v for name, v in list(namespace.items()) if not is_history(name)}
    if nearby:
        variables = {name: value for name, value in variables.items() if name[:1] != "_"}
    finder = _Finder(kinds, into_code)
    inside = finder.one_step_inside if nearby else finder.inside
    with gc_pause.paused():
        reached = references.search(references.roots(variables), inside, {id(namespace): namespace})
        return [Found(value, trail) for value, trail in reached if issubclass(type(value), kinds)]


def is_history(name: str) -> bool:
    """Say whether IPython, or Python, keeps a variable of this name for itself."""
    return bool(_HISTORY.fullmatch(name))


class _Finder:
    """Chooses the steps that one search takes."""

    def __init__(self, kinds: type | tuple[type, ...], into_code: bool) -> None:
        self._kinds = () if kinds is object else kinds  # Those that make a long container no data.
        self._closed = (Tensor,) if into_code else (Tensor, type, ModuleType)
        self._spare = _MAX_FURTHER_ITEMS

    def inside(self, value: Any, trail: Trail) -> Steps:
        kind = type(value)
        if issubclass(kind, self._closed) or kind.__module__.partition(".")[0] in _MACHINERY:
            return
        if kind in (set, frozenset):
            yield references.UNNAMED, self._unless_data(enumerate(value))
            return
        for form, items in references.contents(value):
            yield form, self._unless_data(items) if form in (KEY, INDEX) else items

    def one_step_inside(self, value: Any, trail: Trail) -> Steps:
        if trail[0] is None:
            for form, items in self.inside(value, trail):
                if form in (ATTRIBUTE, INDEX, SAME):
                    yield form, items
                elif form == KEY:
                    yield form, (item for item in items if type(item[0]) in (str, int))

    def _unless_data(self, items: Iterable[tuple[Any, Any]]) -> Iterable[tuple[Any, Any]]:
        rest = iter(items)
        first = list(islice(rest, _SHORT))
        if len(first) < _SHORT or any(issubclass(type(item), self._kinds) for _, item in first):
            return chain(first, rest)
        # No one container may use up what is spare.
        share = self._spare // 10
        further = list(islice(rest, share + 1))
        if len(further) > share:
            return first
        self._spare -= len(further)
        return first + further
