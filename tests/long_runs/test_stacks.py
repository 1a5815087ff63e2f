"""A stack that is recorded at any instruction goes on from there as the original does."""

import contextlib
import functools
import opcode
import sys
import traceback
import weakref

import pytest

from nbdist.rank.resume import frames
from nbdist.rank.resume.slots import Unresumable

log = []
on_mark = None


class Stop(BaseException):
    pass


def mark():
    on_mark(sys._getframe(1))


def note(value):
    log.append(value)
    mark()
    return value


def nested():
    total = 0
    for epoch in range(2):
        for index, (a, b) in enumerate(zip([1, 2], "xy", strict=True)):
            total += note(epoch * a + index) + len(b)
        while total % 5:
            total += 1
            mark()
        else:
            log.append("else")
    return total


def closures(first=3, *rest, by=2, **more):
    def add(value):
        nonlocal first
        first += note(value) * by

    unbound = None
    del unbound
    for value in (1, 2):
        add(value)
    return first, rest, more, "unbound" in locals()


def comprehensions():
    value = "kept"
    return sorted([[note(value * n) for n in (1, 2)] for value in (3, 4)], reverse=True), value


def handlers():
    def fail():
        note(1)
        raise KeyError

    with contextlib.suppress(ValueError):
        try:
            fail()
        except KeyError:
            note(2)
        note(3)
        raise ValueError
    return note(4)


class Base:
    def __init__(self):
        self.value = note(1)

    def __call__(self, by):
        return note(by)


class Derived(Base):
    def __init__(self):
        super().__init__()
        self.other = note(2)

    def __call__(self, *args):
        return [note(0), super().__call__(*args), lambda: self][:2]


def classes():
    made = Derived()
    return vars(made), functools.partial(made, 5)(*())


LONG = "def long():\n" + "".join(f"    v{n} = {n}.5\n" for n in range(300))
exec(f"{LONG}    for n in range(2):\n        note(n + v299)\n" + "        v1 += 1\n" * 90)
MODULE = compile("got = [note(n) for n in range(2)]\nfor n in got: note(n + 5)", "m", "exec")


def module():
    names = {"note": note}
    exec(MODULE, names)
    return names["got"], names["n"]


def stack_from(frame):
    found = []
    while frame.f_code is not outcome.__code__:
        found.append(frame)
        frame = frame.f_back
    return found


def outcome(start, stop_after, traced):
    """Run, and give what it returned, or else the frame at which it was stopped."""
    global on_mark
    count, recorded = iter(range(stop_after, -(10**6), -1)), []

    def stop(frame):
        if next(count) == 0:
            recorded.append(frames.capture(stack_from(frame), traced)[0])
            raise Stop

    def trace(frame, event, _):
        loops = frame.f_code.co_filename != frames.__file__ and frame.f_code.co_name != "mark"
        frame.f_trace_opcodes = True
        if event == "opcode" and loops and is_loop_top(frame):
            stop(frame)
        return trace

    on_mark = (lambda frame: None) if traced else stop
    sys._getframe().f_trace_opcodes = True  # Python 3.12 needs one before `settrace`.
    sys.settrace(trace if traced else None)
    try:
        return start()
    except Stop:
        return recorded[0]
    finally:
        sys.settrace(None)


def is_loop_top(frame):
    return frame.f_globals.get("note") and (
        frame.f_code.co_code[frame.f_lasti] == opcode.opmap["FOR_ITER"]
    )


@pytest.mark.parametrize("traced", [False, True])
@pytest.mark.parametrize(
    "program",
    [nested, closures, comprehensions, handlers, classes, long, module],  # noqa: F821
)
@pytest.mark.parametrize("every", [1, 2, 3])
def test_it_goes_on_however_often_it_is_stopped(program, every, traced):
    log.clear()
    expected, stops = (outcome(program, -1, False), [*log]), 0
    log.clear()
    result = outcome(program, every - 1, traced)
    while isinstance(result, frames.Frame):
        result, stops = outcome(functools.partial(frames.run, result), every, traced), stops + 1
    assert (result, log) == expected
    assert stops or every > 1 or traced


def numbers(limit):
    with contextlib.nullcontext(2) as by:
        for number in range(limit):
            yield number * by
    yield from (n for n in [7, 8])
    yield (yield 9)


@pytest.mark.parametrize("taken", range(8))
def test_a_generator_goes_on_from_its_yield(taken):
    generator = numbers(3)
    seen = [next(generator) for _ in range(taken)]
    for _ in range(2):
        frame, suspended = frames.of_generator(generator)
        originals = generator, locals().get("originals")  # Closing one closes what it shares.
        generator = frames.run(frame)
        if suspended:
            next(generator)
    assert [*seen, *generator] == [*numbers(3)] and originals


def test_an_error_names_the_lines_of_the_resumed_calls():
    def inner():
        mark()
        raise KeyError

    def outer():
        inner()

    with pytest.raises(KeyError) as caught:
        frames.run(outcome(outer, 0, False))
    lines = [each.line for each in traceback.extract_tb(caught.tb) if each.filename == __file__]
    assert lines[1:] == ["inner()", "raise KeyError"]


def test_a_resumed_frame_does_not_keep_its_old_values():
    def inner():
        old = Base.__new__(Base)
        gone = weakref.ref(old)
        mark()
        del old
        return gone() is None

    recorded = outcome(lambda: inner(), 0, False)
    assert frames.run(recorded)


@pytest.mark.parametrize(
    "program",
    [
        lambda: list(map(note, [1])),
        lambda: sum(note(n) for n in [1]),
        lambda: [].extend(map(note, [1])),
        lambda: [-n for n in map(note, [1])],
        lambda: [n[0] for n in zip([1], (note(n) for n in [1]), strict=True)],
    ],
)
def test_a_call_through_a_builtin_is_refused(program):
    with pytest.raises(Unresumable, match=r"line \d+ of <.*> trains in"):
        outcome(program, 0, False)
