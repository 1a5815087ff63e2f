"""Finds the user's line, and the user's names for objects."""

import linecache
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from types import FrameType, FunctionType
from typing import Any

from torch import Tensor

from nbdist.frames import is_users, site_of, users_frame
from nbdist.protocol.reports import Site
from nbdist.rank.state import names, walk


def here() -> Site | None:
    """Give the user's innermost line on this thread."""
    frame = users_frame(sys._getframe(1))
    return site_of(frame.f_code, frame.f_lineno) if frame else None


def variables() -> Mapping[str, Any]:
    """Give the user's globals. To read a frame's locals would keep their values alive."""
    frames = list(_users_frames())
    return frames[-1].f_globals if frames else {}


def name_of(value: object, otherwise: str) -> str:
    found = (name for name, each in list(variables().items()) if each is value)
    return next((name for name in found if not walk.is_history(name)), otherwise)


def names_of(parameters: Sequence[Tensor]) -> list[str]:
    """Name parameters as the user would type them. One that no variable leads to gets no name."""
    paths = names.of_parameters(variables())
    return [name_of(each, "".join(paths.get(id(each), ())).strip()) for each in parameters]


def nearest(pattern: str) -> Site | None:
    """Give the last line that matches before the user's own, in any of the user's frames."""
    for frame in _users_frames():
        lines = linecache.getlines(frame.f_code.co_filename)[: frame.f_lineno]
        for number in range(len(lines), frame.f_code.co_firstlineno - 1, -1):
            if re.search(pattern, lines[number - 1].partition("#")[0]):
                return site_of(frame.f_code, number)
    return None


def mentions(pattern: str) -> bool:
    """Say whether the code that runs matches, or that of a function or class which it names."""
    files = {frame.f_code.co_filename for frame in _users_frames()}
    words = set(re.findall(r"\w+", "".join(map(_text, files))))
    for value in [value for name, value in list(variables().items()) if name in words]:
        kind = value if issubclass(type(value), type) else type(value)
        for each in (value, *vars(kind).values()):
            if type(each) is FunctionType and is_users(each.__code__.co_filename):
                files.add(each.__code__.co_filename)
        words.add(kind.__name__)
    return any(re.search(pattern, text) for text in (" ".join(words), *map(_text, files)))


def _text(file: str) -> str:
    return re.sub(r"#.*", "", "".join(linecache.getlines(file)))


def _users_frames() -> Iterator[FrameType]:
    frame = users_frame(sys._getframe(1))
    while frame is not None:
        yield frame
        frame = users_frame(frame.f_back)
