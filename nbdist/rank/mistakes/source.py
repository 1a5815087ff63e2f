"""Finds the user's line, and the user's names for objects."""

import linecache
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from types import CellType, CodeType, FrameType, FunctionType
from typing import Any

from torch import Tensor

from nbdist.frames import is_users, site_of, users_frame
from nbdist.protocol.reports import Site
from nbdist.rank.resume import slots
from nbdist.rank.state import names, walk


def here() -> Site | None:
    """Give the user's innermost line on this thread."""
    frame = users_frame(sys._getframe(1))
    return site_of(frame.f_code, frame.f_lineno) if frame else None


def variables() -> dict[str, Any]:
    """Give the user's globals, and then the locals. `f_locals` would keep those alive."""
    frames = list(_users_frames())
    found = dict(frames[-1].f_globals) if frames else {}
    for frame in reversed(frames):
        code = frame.f_code
        own = dict.fromkeys(code.co_varnames + code.co_cellvars)
        with suppress(slots.Unresumable, ValueError):  # Another Python, or an empty cell.
            for name, value in zip(own, slots.read(frame, len(own)) if own else (), strict=True):
                if name.isidentifier():
                    found[name] = value.cell_contents if type(value) is CellType else value
    return found


def name_of(value: object, otherwise: str) -> str:
    found = (name for name, each in variables().items() if each is value)
    return next((name for name in found if not walk.is_history(name)), otherwise)


def path_to(value: object, otherwise: str) -> str:
    """Name a value that may be an attribute or an item of a variable."""
    found = walk.find(variables(), type(value), nearby=True)
    return next((each.path for each in found if each.value is value), otherwise)


def names_of(parameters: Sequence[Tensor]) -> list[str]:
    """Name parameters as the user would type them. One that no variable leads to gets no name."""
    paths = names.of_parameters(scope := variables())
    bare = {id(each): (name,) for name, each in scope.items() if not walk.is_history(name)}
    return ["".join(paths.get(id(each)) or bare.get(id(each), ())).strip() for each in parameters]


def nearest(pattern: str) -> Site | None:
    """Give the last line that matches before the user's own, in any of the user's frames."""
    for frame in _users_frames():
        lines = linecache.getlines(frame.f_code.co_filename)[: frame.f_lineno]
        first = 1 if frame.f_code.co_name == "<module>" else frame.f_code.co_firstlineno
        for number in range(len(lines), first - 1, -1):
            if re.search(pattern, lines[number - 1].partition("#")[0]):
                return site_of(frame.f_code, number)
    return None


def reachable_lines() -> set[str]:
    """Give the code that runs, with that of the functions and classes that it names."""
    lines = {line for frame in _users_frames() for line in _lines_of(frame.f_code)}
    unread = variables()
    while named := unread.keys() & re.findall(r"\w+", " ".join(lines)):
        for value in map(unread.pop, named):
            kind = value if issubclass(type(value), type) else type(value)
            lines.add(kind.__name__)
            for each in (value, *vars(kind).values()):
                if type(each) is FunctionType and is_users(each.__code__.co_filename):
                    lines.update(_lines_of(each.__code__))
    return lines


def _lines_of(code: CodeType) -> list[str]:
    lines = linecache.getlines(code.co_filename)
    if code.co_name != "<module>":  # Else all of a cell, whose statements are compiled apart.
        last = max(line or 0 for _, line, _, _ in code.co_positions())
        lines = lines[code.co_firstlineno - 1 : last]
    return [line.partition("#")[0] for line in lines] or list(code.co_names)


def _users_frames() -> Iterator[FrameType]:
    frame = users_frame(sys._getframe(1))
    while frame is not None:
        yield frame
        frame = users_frame(frame.f_back)
