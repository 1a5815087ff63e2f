"""Recipes for frames, generators and iterators, each at its place."""

import ast
import ctypes
import dataclasses
import gc
import itertools
from collections.abc import Iterable, Iterator
from types import GeneratorType
from typing import Any

from nbdist.rank.resume import frames
from nbdist.rank.resume.frames import Frame
from nbdist.rank.resume.objects import names_in
from nbdist.rank.resume.recipes import Recipe, Unkeepable, filled, rebuilder, reducer
from nbdist.rank.resume.slots import Slot
from nbdist.rank.resume.streams import Call, Reader, Writer

_INDICES = ctypes.POINTER(ctypes.c_ssize_t)


@reducer(Frame)
def _frame(writer: Writer, frame: Frame) -> Recipe:
    if frame.globals.get("__name__") == "__main__":
        writer.wanted += sorted(frame.globals.keys() & names_in(frame.code))
    writer.noted.append(frame)
    place = frame.offset, frame.call, frame.callee
    return new_frame, (frame.code, frame.globals, frame.names, frame.slots, *place)


@rebuilder
def new_frame(reader: Reader, *fields: Any) -> Frame:
    return Frame(*fields)


@reducer(Slot)
def _slot(writer: Writer, slot: Slot) -> Recipe:
    return empty_slot, ()


@rebuilder
def empty_slot(reader: Reader) -> Slot:
    return Slot.EMPTY


@reducer(GeneratorType)
def _generator(writer: Writer, generator: Any) -> Recipe:
    if generator.gi_frame is None:
        return spent_generator, ()
    if generator.gi_running and generator not in writer.running:
        raise Unkeepable("it is a generator that another thread is running")
    frame, suspended = writer.running.get(generator), False
    if frame is None:
        frame, suspended = frames.of_generator(generator)
    blanks = [each if each is Slot.EMPTY else None for each in frame.slots]
    outline = dataclasses.replace(frame, slots=blanks, callee=None)
    state = outline, frame.slots, frame.callee, suspended
    return filled(new_generator, (outline,), fill_generator, *state)


@rebuilder
def spent_generator(reader: Reader) -> Iterator[Any]:
    return (each for each in range(0))


@rebuilder
def new_generator(reader: Reader, outline: Frame) -> Any:
    return frames.run(outline)


@rebuilder
def fill_generator(reader: Reader, generator: Any, state: tuple[Any, ...]) -> None:
    frame, frame.slots, frame.callee, suspended = state
    if suspended:
        next(generator)  # It only takes its values, and yields where it stood.


@reducer(itertools.count, itertools.repeat, itertools.cycle, itertools.chain)
@reducer(itertools.islice, itertools.product)
def _itertools(writer: Writer, iterator: Any) -> Recipe:
    """From Python 3.14 these do not pickle, and they have never shown their place otherwise."""
    held = [each for each in gc.get_referents(iterator) if each is not type(iterator)]
    words = (ctypes.c_ssize_t * 5).from_address(id(iterator) + object.__basicsize__)
    match iterator:
        case itertools.count():
            return itertools.count, ast.literal_eval(f"({repr(iterator)[6:-1]},)")
        case itertools.repeat():
            return itertools.repeat, (held[0], *[words[1]][: words[1] >= 0])
        case itertools.cycle() if len(held) == 2:
            return cycle_on, tuple(held)
        case itertools.cycle():
            return itertools.cycle, ([next(iterator) for _ in held[0]],)
        case itertools.chain() if held:
            return chain_on, tuple(held)
        case itertools.islice() if held:
            following, stop, step, count = words[1:5]
            left = None if stop < 0 else stop - count
            return itertools.islice, (held[0], following - count, left, step)
        case itertools.product() if not words[3] & 1:
            pools, taken = held[0], 0
            for pool, index in zip(
                pools, ctypes.cast(words[1], _INDICES)[: len(pools)], strict=True
            ):
                taken = taken * len(pool) + index
            return itertools.islice, (Call(itertools.product, pools), taken + len(held) - 1, None)
    return iter, ((),)


@rebuilder
def chain_on(reader: Reader, rest: Iterable[Any], *active: Any) -> Iterator[Any]:
    return itertools.chain.from_iterable(itertools.chain(active, rest))


@rebuilder
def cycle_on(reader: Reader, rest: Iterator[Any], seen: list[Any]) -> Iterator[Any]:
    return _cycle_on(rest, seen)


def _cycle_on(rest: Iterator[Any], seen: list[Any]) -> Iterator[Any]:
    for item in rest:
        seen.append(item)
        yield item
    yield from itertools.cycle(seen)
