"""Tells the user's lines of code from a library's."""

import linecache
import os
import sysconfig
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


def site_of(code: CodeType, line: int | None) -> Site:
    try:
        source = linecache.getline(code.co_filename, line or 0).strip()
    except Exception:  # doctest and others patch linecache, and a report must not fail for it.
        source = ""
    return Site(code.co_filename, line or 0, code.co_name, source)
