"""Tells the user's lines of code from a library's, and lists them."""

import linecache
import os
import sys
import sysconfig
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import lru_cache
from itertools import dropwhile, groupby
from pathlib import PurePath
from types import CodeType, FrameType

from nbdist import gc_pause
from nbdist.protocol.reports import Site, cell_number

OURS = os.path.dirname(__file__) + os.sep
_LIBRARIES = (OURS, sysconfig.get_path("stdlib") + os.sep, "<frozen ", "<eval_", "<string>")
_claimed: set[str] = set()


@lru_cache(maxsize=4096)
def is_users(file: str) -> bool:
    is_library = file.startswith(_LIBRARIES) or "site-packages" in file or "dist-packages" in file
    return not is_library or file in _claimed


def claim(file: str) -> None:
    """Count a script as the user's, even if it is an installed package's."""
    _claimed.add(file)
    is_users.cache_clear()


def users_frame(frame: FrameType | None) -> FrameType | None:
    """The innermost frame of the user's own, at or above `frame`."""
    while frame is not None and not is_users(frame.f_code.co_filename):
        frame = frame.f_back
    return frame


@contextmanager
def of_all_threads() -> Iterator[dict[int, FrameType]]:
    """Each thread's innermost frame, safe to walk inside this block.

    Python 3.11 can collect garbage while it makes a frame object. Freeing a tensor there releases
    the GIL, the frame's thread moves on, and the process crashes or deadlocks.
    """
    with gc_pause.paused() if sys.version_info < (3, 12) else nullcontext():
        frames = sys._current_frames()
        try:
            yield frames
        finally:
            frames.clear()  # Held for longer, a frame could free its tensors on this thread.


def site_of(code: CodeType, line: int | None) -> Site:
    try:
        source = linecache.getline(code.co_filename, line or 0).strip()
    except Exception:  # doctest and others patch linecache, and a report must not fail for it.
        source = ""
    return Site(code.co_filename, line or 0, code.co_name, source)


def listing(sites: Sequence[Site], innermost: int = 1) -> list[str]:
    """A stack from the user's first line on. A library gets a line for where it had got to.

    If the stack ends in a library, that one gets `innermost` lines.
    """
    relevant = dropwhile(lambda site: not is_users(site.file), sites)
    runs = [(users, list(run)) for users, run in groupby(relevant, lambda s: is_users(s.file))]
    lines: list[str] = []
    for users, run in runs:
        count = innermost if run is runs[-1][1] else 1
        lines += _users_lines(run) if users else library_lines(_not_ours(run)[-count:])
    return lines


def whole_listing(sites: Sequence[Site]) -> list[str]:
    """The same with every frame of the libraries', and its source."""
    return list(_users_lines(_not_ours(list(dropwhile(lambda s: not is_users(s.file), sites)))))


def library_lines(sites: Sequence[Site]) -> Iterator[str]:
    for site in sites:
        file = "/".join(PurePath(site.file.rpartition("-packages")[2]).parts[-4:]).lstrip("/")
        yield f"  … {file}, line {site.line}, in {site.function}"


def _not_ours(sites: Sequence[Site]) -> list[Site]:
    return [s for s in sites if not s.file.startswith(OURS) and "IPython" not in s.file]


def _users_lines(sites: Sequence[Site]) -> Iterator[str]:
    for site, alike in groupby(sites):
        number = cell_number(site.file)
        place = site.file if number is None else f"cell {number}"
        function = "" if site.function == "<module>" else f", in {site.function}"
        yield f"  {place}, line {site.line}{function}"
        if source := site.source or linecache.getline(site.file, site.line).strip():
            yield f"    {source}"
        if repeats := len(list(alike)) - 1:
            yield f"  … and {repeats} more time{'s' if repeats > 1 else ''}"
