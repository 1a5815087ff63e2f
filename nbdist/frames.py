"""Tells the user's lines of code from a library's."""

import gc
import linecache
import os
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from types import CodeType, FrameType

from nbdist.messages.reports import Site

OURS = os.path.dirname(__file__) + os.sep
_LIBRARIES = (OURS, sysconfig.get_path("stdlib") + os.sep, "<frozen ", "<eval_", "<string>")


@lru_cache(maxsize=4096)
def is_users(file: str) -> bool:
    return not (file.startswith(_LIBRARIES) or "site-packages" in file or "dist-packages" in file)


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
    pause = sys.version_info < (3, 12) and gc.isenabled()
    if pause:
        gc.disable()
    try:
        yield sys._current_frames()
    finally:
        if pause:
            gc.enable()


def site_of(code: CodeType, line: int | None) -> Site:
    try:
        source = linecache.getline(code.co_filename, line or 0).strip()
    except Exception:  # doctest and others patch linecache, and a report must not fail for it.
        source = ""
    return Site(code.co_filename, line or 0, code.co_name, source)
