"""Undoes what loaders, samplers and data sets change by themselves as they are read."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
from torch import Tensor
from torch.nn import Module
from torch.utils.data import DataLoader, IterableDataset, Sampler, dataloader

from nbdist import probes
from nbdist.rank.isolation import patching
from nbdist.rank.isolation.journal import Journal
from nbdist.rank.state.walk import Found

_DEPTH = 4  # From a library's loader to torch's, its batch sampler, and that one's sampler.
_MAX_ITEMS = 1000  # Anything longer is watched only in a sampler, and only as it begins.


def kinds() -> tuple[type, ...]:
    """Give the classes whose objects `shield` wants."""
    adapter = getattr(sys.modules.get("accelerate.data_loader"), "DataLoaderAdapter", DataLoader)
    return DataLoader, adapter, Sampler, IterableDataset, _iterator_class()


def shield(found: Sequence[Found[Any]], journal: Journal, undo: ExitStack) -> None:
    """Watch these loaders while they are read, and report a job's iterator that is drawn from."""
    wanted, iterators = kinds()[:-1], _iterator_class()
    own = {id(value): value for value, _ in found if issubclass(type(value), wanted)}
    in_use = {id(vars(each).get("_iterator")) for each in own.values()}

    def begin(original: Callable[[Any], Iterator[Any]], source: Any) -> Iterator[Any]:
        if id(source) not in own:
            return original(source)
        if not journal.can_watch:  # A loader that is watched reads its sampler.
            return start(original, source)
        with journal.call(_holders(source, whole=True)):
            return _Watched(start(original, source), source, journal)

    def start(original: Callable[[Any], Iterator[Any]], source: Any) -> Iterator[Any]:
        attributes = vars(source)
        if attributes.get("persistent_workers") and id(attributes.get("_iterator")) in in_use:
            attributes["_iterator"] = None  # Those workers are in the middle of the job's epoch.
        return original(source)

    patching.wrap(set(map(type, own.values())), "__iter__", begin, undo)
    for each in (each for each in found if isinstance(each.value, iterators)):
        if probes.ISOLATION.holds() and "_num_yielded" in vars(each.value):
            undo.callback(_report_draws, each, each.value._num_yielded)


class _Watched:
    """An iterator whose every step the journal watches."""

    def __init__(self, iterator: Iterator[Any], source: object, journal: Journal) -> None:
        self._iterator, self._source, self._journal = iterator, source, journal
        self._begun = False

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        first, self._begun = not self._begun, True
        if not self._journal.can_watch:
            return next(self._iterator)
        with self._journal.call(_holders(self._source, whole=first)):
            return next(self._iterator)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_iterator"), name)


def _iterator_class() -> type:
    return getattr(dataloader, "_BaseDataLoaderIter", _Watched)


def _holders(source: object, whole: bool) -> Iterator[object]:
    """Give the attributes of a loader and of its parts. With `whole`, a sampler's long ones too."""
    level, seen = [source], {id(source), id(getattr(source, "_iterator", None))}
    for _ in range(_DEPTH):
        parts = []
        for owner in level:
            yield vars(owner)
            for value in vars(owner).values():
                if isinstance(value, list | dict | set | Tensor | np.ndarray):
                    if _size(value) <= _MAX_ITEMS or (whole and _is_sampler(owner)):
                        yield value
                elif id(value) not in seen and _is_part(value):
                    seen.add(id(value))
                    parts.append(value)
        level = parts


def _is_sampler(value: object) -> bool:
    return isinstance(value, Sampler) or "Sampler" in type(value).__name__


def _is_part(value: object) -> bool:
    plain = isinstance(getattr(value, "__dict__", None), dict)
    return plain and not isinstance(value, Module | ModuleType | FunctionType | _iterator_class())


def _size(value: Any) -> int:
    if isinstance(value, Tensor):
        return value.numel()
    return value.size if isinstance(value, np.ndarray) else len(value)


def _report_draws(found: Found[Any], before: int) -> None:
    if drawn := found.value._num_yielded - before:
        print(
            f"This drew {drawn} of the job's own batches from `{found.path}`, which the job will "
            "not see. Draw from a new `iter(loader)` instead.",
            file=sys.stderr,
        )
