"""Reads a frame's locals and its value stack, which holds the iterators of its loops.

Python shows neither the stack nor the locals' cells, so this reads CPython's own frame. It writes
nothing there, and works only on the versions whose layout has been checked.
"""

import ctypes
import sys
from enum import Enum
from functools import cache
from types import FrameType
from typing import Any

NEWEST_PYTHON = (3, 15)
_WORD = ctypes.sizeof(ctypes.c_size_t)
_TAGS = 0b11  # From Python 3.14. Both are set in an integer that is no object.
_MAX_HEADER = 12


class Unresumable(Exception):
    """A cell cannot go on from where it stands. The message says why, and what to do."""


class Slot(Enum):
    EMPTY = 0


def read(frame: FrameType, count: int) -> list[Any]:
    """Give what a frame's first slots hold: its locals, and then the bottom of its stack."""
    values: list[Any] = []
    for word in _words(frame, _header(), count):
        if word & _TAGS != _TAGS:
            address = word & ~_TAGS
            values.append(ctypes.cast(address, ctypes.py_object).value if address else Slot.EMPTY)
        elif sys.version_info >= (3, 15) and isinstance(values[-1], list | tuple | str | bytes):
            values[-1] = iter(values[-1])  # A loop over a sequence keeps only an index.
            values[-1].__setstate__(word >> 2)
            values.append(Slot.EMPTY)
        else:
            raise Unresumable("it is leaving a `with` block after an error")
    return values


def addresses(frame: FrameType, first: int, count: int) -> set[int]:
    """Give the ids in some slots, whose objects may have gone."""
    return {word & ~_TAGS for word in _words(frame, _header() + first, count)}


def items_address(items: list[Any]) -> int:
    """Give the address of a list's array of pointers, which comes last but for its capacity."""
    return ctypes.c_size_t.from_address(id(items) + list.__basicsize__ - 2 * _WORD).value


def _words(frame: FrameType, first: int, count: int) -> list[int]:
    data = ctypes.c_size_t.from_address(id(frame) + object.__basicsize__ + _WORD).value
    return list((ctypes.c_size_t * count).from_address(data + first * _WORD))


@cache
def _header() -> int:
    """Find how many words come before a frame's first local."""
    if sys.implementation.name != "cpython" or sys.version_info[:2] > NEWEST_PYTHON:
        newest = ".".join(map(str, NEWEST_PYTHON))
        raise Unresumable(f"this nbdist can resume only on CPython up to {newest}. Upgrade nbdist")
    marker = object()
    words = _words(sys._getframe(), 0, _MAX_HEADER + _header.__wrapped__.__code__.co_nlocals)
    place = [word & ~_TAGS for word in words].index(id(marker))
    return place - _header.__wrapped__.__code__.co_varnames.index("marker")
