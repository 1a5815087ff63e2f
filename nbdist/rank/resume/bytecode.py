"""Reads a code object's control flow, and builds a copy of it that begins in the middle."""

import dis
import inspect
from collections.abc import Iterator, Sequence
from functools import lru_cache
from types import CodeType
from typing import Any, NamedTuple

_ENDS = {"RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE"}
_ENDS |= {"JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT"}
_MAX_UNITS = 8  # That one entry of a line table covers.
_LINE_ONLY = 0x80 | 13 << 3


class Step(NamedTuple):
    """One instruction, with its EXTENDED_ARG prefixes and its caches."""

    name: str
    argument: int
    start: int
    end: int
    line: int
    depth: int  # Of the value stack, before it runs.


@lru_cache(maxsize=256)
def steps_of(code: CodeType) -> list[Step]:
    """Give the instructions that can be reached, in order."""
    listed = list(dis.get_instructions(code))
    ends = [*(each.offset for each in listed[1:]), len(code.co_code)]
    by_offset = {each.offset: (each, end) for each, end in zip(listed, ends, strict=True)}
    depths: dict[int, int] = {}
    todo = [(0, 0), *((h.target, h.depth + 1 + h.lasti) for h in _handlers(code))]
    while todo:
        offset, depth = todo.pop()
        if offset in depths:
            continue
        depths[offset], (each, end) = depth, by_offset[offset]
        if each.opcode in dis.hasjrel:
            todo.append((each.argval, depth + dis.stack_effect(each.opcode, each.arg, jump=True)))
        if each.opname == "RETURN_GENERATOR":  # Its first `next` pushes None.
            todo.append((end, depth + 1))
        elif each.opname not in _ENDS:
            todo.append((end, depth + dis.stack_effect(each.opcode, each.arg, jump=False)))
    steps, start = [], 0
    for each, end in by_offset.values():
        if each.opname != "EXTENDED_ARG":
            line = (each.positions and each.positions.lineno) or code.co_firstlineno
            if start in depths:
                steps.append(Step(each.opname, each.arg or 0, start, end, line, depths[start]))
            start = end
    return steps


def is_guarded(code: CodeType, offset: int) -> bool:
    """Say whether a `try` or `with` surrounds this instruction."""
    return any(each.start <= offset < each.end for each in _handlers(code))


def may_read(code: CodeType, offset: int, name: str) -> bool:
    """Say whether a function that goes on from `offset` may yet read this local."""
    listed = list(dis.get_instructions(code))
    jumps = [(each.offset, each.argval) for each in listed if each.opcode in dis.hasjrel]
    while (first := min([offset, *(to for at, to in jumps if at >= offset)])) < offset:
        offset = first
    uses = (e.argval for e in listed if e.offset >= offset and e.opname != "STORE_FAST")
    names = {each for use in uses for each in (use if type(use) is tuple else [use])}
    return (
        name not in code.co_varnames or name in code.co_cellvars or bool({name, "locals"} & names)
    )


def count_locals(code: CodeType) -> int:
    return len({*code.co_varnames, *code.co_cellvars}) + len(code.co_freevars)


def beginning_at(
    code: CodeType, offset: int, filled: Sequence[bool], supply: object, call: Step | None
) -> CodeType:
    """Give `code` with a prologue that sets up a frame, and then jumps to `offset`.

    `filled` says which of the locals and the stack's slots hold a value. Each is got by negating
    `supply`, which is the one way to call Python that every version's bytecode spells alike. With
    `call`, one more is got, as that instruction's result and under its `try`.
    """
    take = _emit("LOAD_CONST", len(code.co_consts)) + _emit("UNARY_NEGATIVE")
    prologue = _emit("COPY_FREE_VARS", len(code.co_freevars)) if code.co_freevars else b""
    if code.co_flags & inspect.CO_GENERATOR:
        prologue += _emit("RETURN_GENERATOR") + _emit("POP_TOP")
    prologue += _emit("RESUME")
    for slot, has_value in enumerate(filled):
        prologue += take if has_value else _emit("PUSH_NULL")
        if slot < count_locals(code):
            prologue += _emit("STORE_FAST", slot)
    called_at = len(prologue)
    if call is not None:
        prologue += take
    prologue += _emit("JUMP_FORWARD", offset // 2)

    shift, handlers = len(prologue), _handlers(code)
    around = [h for h in handlers if call is not None and h.start <= call.start < h.end]
    table = [(called_at, len(take), h) for h in around]
    table += [(h.start + shift, h.end - h.start, h) for h in handlers]
    line = (call or next(each for each in steps_of(code) if each.start >= offset)).line
    return code.replace(
        co_code=prologue + code.co_code,
        co_consts=(*code.co_consts, supply),
        co_stacksize=code.co_stacksize + 2,
        co_argcount=min(code.co_argcount, 1),  # `super()` looks for one.
        co_posonlyargcount=0,
        co_kwonlyargcount=0,
        co_flags=code.co_flags & ~(inspect.CO_VARARGS | inspect.CO_VARKEYWORDS),
        co_linetable=bytes(_lines(shift // 2, line - code.co_firstlineno)) + code.co_linetable,
        co_exceptiontable=b"".join(_handler(at, size, shift, h) for at, size, h in table),
    )


def _handlers(code: CodeType) -> list[Any]:
    return dis.Bytecode(code).exception_entries  # type: ignore[attr-defined]


def _emit(name: str, argument: int = 0) -> bytes:
    prefix = _emit("EXTENDED_ARG", argument >> 8) if argument > 0xFF else b""
    caches: Any = dis._inline_cache_entries  # type: ignore[attr-defined]
    count = caches[dis.opmap[name]] if isinstance(caches, list) else caches.get(name, 0)
    return prefix + bytes([dis.opmap[name], argument & 0xFF]) + bytes(2 * count)


def _handler(start: int, size: int, shift: int, handler: Any) -> bytes:
    """Encode an entry of an exception table, as CPython's InternalDocs describe it."""
    entry = bytearray()
    target = handler.target + shift
    for number in (start // 2, size // 2, target // 2, handler.depth << 1 | handler.lasti):
        *higher, lowest = reversed(_digits(number))
        entry += bytes([*(digit | 0x40 for digit in higher), lowest])
    entry[0] |= 0x80
    return bytes(entry)


def _lines(units: int, delta: int) -> Iterator[int]:
    """Encode a line table that puts a prologue `delta` lines down, and ends where it began."""
    sizes = [min(_MAX_UNITS, units - 1 - at) for at in range(0, units - 1, _MAX_UNITS)]
    for size, move in zip([*sizes, 1], [delta, *[0] * (len(sizes) - 1), -delta], strict=True):
        *lower, highest = _digits(abs(move) << 1 | (move < 0))
        yield from (_LINE_ONLY | size - 1, *(digit | 0x40 for digit in lower), highest)


def _digits(number: int) -> list[int]:
    """Give a number's digits in base 64, the lowest first."""
    return [number >> at & 0x3F for at in range(0, number.bit_length() or 1, 6)]
