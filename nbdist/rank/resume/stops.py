"""Keeps a stopped cell's place, with its live objects, so that other cells may run meanwhile.

The stop's KeyboardInterrupt runs the cell's `except`, `finally` and `with` blocks, as in any
script. Going on undoes what those did to the objects, unless a later cell has set the same thing.
"""

import io
import multiprocessing
import os
from collections.abc import Iterator, Mapping
from contextlib import _GeneratorContextManager, contextmanager, suppress
from operator import is_
from typing import Any

import torch

from nbdist.rank.resume import bytecode, frames, loaders
from nbdist.rank.resume.places import Place, Standing
from nbdist.rank.resume.recipes import Unkeepable
from nbdist.rank.resume.slots import Slot, Unresumable
from nbdist.rank.state import randomness, walk
from nbdist.serialization import references

_WORKERS_SECONDS = 2.0
_FILES = (io.BufferedReader, io.BufferedWriter, io.BufferedRandom)


class StoppedCell:
    """Made at the safe point, and told when its cell has ended. It goes on at most once."""

    def __init__(self, standing: Standing, namespace: Mapping[str, Any], device: torch.device):
        self.place = place = standing.place()
        place.random = randomness.capture(device)
        own = {f"frame {n}": frame.slots for n, frame in enumerate(place.frames())}
        guarded = any(bytecode.is_guarded(f.code, f.call or f.offset) for f in place.frames())
        found: list[Any] = []
        if guarded or multiprocessing.active_children():
            found = [each.value for each in walk.find({**namespace, **own}, object)]
        try:
            self._workers = [
                (each, loaders.ask(each, _WORKERS_SECONDS))
                for each in found
                if loaders.has_workers(each) and not each._shutdown
            ]
        except Unkeepable as error:
            raise Unresumable(f"a data loader could not be kept: {error}") from None
        found = found if guarded else []
        containers = (each if type(each) is list else _table(each) for each in found)
        slots = set(map(id, own.values()))
        self._before = [(c, c.copy()) for c in containers if c is not None and id(c) not in slots]
        self._changes: list[tuple[Any, Any, Any]] = []
        self._files = [(f, _whereabouts(f)) for f in found if type(f) in _FILES and not f.closed]
        self._weights = [(p, p.device) for p in found if type(p) is torch.nn.Parameter]
        self._blocks: list[tuple[Any, Any, frames.Frame]] = [
            (each, each.gen, frames.of_generator(each.gen)[0])
            for each in found
            if type(each) is _GeneratorContextManager and each.gen.gi_suspended  # type: ignore[attr-defined]
        ]

    def settle(self, namespace: Mapping[str, Any]) -> None:
        """Note what the cell's end has changed, and end the workers that no variable needs."""
        self._changes = [(c, was, c.copy()) for c, was in self._before if not _is_same(c, was)]
        self._before = []
        self._end_workers(namespace)

    @contextmanager
    def as_it_stood(self, namespace: Mapping[str, Any]) -> Iterator[Place]:
        """Undo the cell's end for as long as it takes to write an image of it."""
        now = [(container, container.copy()) for container, _, _ in self._changes]
        try:
            yield self.go_on()
        finally:
            for container, contents in now:
                _undo(container, contents, container.copy())
            self._end_workers(namespace)

    def _end_workers(self, namespace: Mapping[str, Any]) -> None:
        if self._workers:
            needed = {id(each.value) for each in walk.find(namespace, object)}
            for iterator in (each for each, _ in self._workers if id(each) not in needed):
                iterator._shutdown_workers()

    def go_on(self) -> Place:
        for container, before, after in self._changes:
            _undo(container, before, after)
        for file, where in self._files:
            if file.closed and where is not None:
                _reopen(file, *where)
        for weight, device in self._weights:
            if weight.device != device:  # Lightning moves them to the CPU as it ends.
                weight.data = weight.data.to(device)
        for block, generator, frame in self._blocks:
            if generator.gi_frame is None:
                block.gen = frames.run(frame)
                next(block.gen)
        for iterator, workers in self._workers:
            loaders.revive(iterator, workers)
        again = {id(ended): frames.run(frame) for ended, frame in self.place.running.items()}
        for frame in self.place.frames():
            frame.slots = [_running_again(each, again) for each in frame.slots]
        self.place.running = {}
        return self.place


def _table(value: Any) -> dict[Any, Any] | None:
    if issubclass(type(value), dict):
        return value if type(value) is dict else None
    own = references.own_dict(value)
    return own if type(own) is dict and not issubclass(type(value), type(os)) else None


def _is_same(container: Any, other: Any) -> bool:
    if type(container) is dict:
        return _is_same([*container, *container.values()], [*other, *other.values()])
    return len(container) == len(other) and all(map(is_, container, other))


def _undo(container: Any, before: Any, after: Any) -> None:
    if type(container) is list:
        if _is_same(container, after):
            container[:] = before
        return
    for key in {**before, **after}:
        if container.get(key, Slot) is after.get(key, Slot):
            container.pop(key, None) if key not in before else container.update({key: before[key]})


def _whereabouts(file: Any) -> tuple[str, str, int] | None:
    with suppress(OSError):
        return os.readlink(f"/proc/self/fd/{file.fileno()}"), file.mode, file.tell()
    return None


def _reopen(file: Any, path: str, mode: str, position: int) -> None:
    """Open a file again as the same object, since anything may refer to it."""
    type(raw := file.raw).__init__(raw, path, "ab" if mode in ("wb", "xb") else mode)
    type(file).__init__(file, raw)
    if file.readable():
        file.seek(position)


def _running_again(value: Any, generators: Mapping[int, Any]) -> Any:
    """Give a stand-in for a generator that the stop has ended, or for an `enumerate` of one."""
    if type(value) is enumerate:
        reduced: Any = value.__reduce__()
        inner, count = reduced[1]
        return enumerate(generators[id(inner)], count) if id(inner) in generators else value
    return generators.get(id(value), value)
