"""An exception as the person at the notebook should see it: their own lines, and little else.

An exception's own code may do anything when it is read, and none of that may escape from here.
"""

import bdb
import traceback
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice

import torch

from nbdist.frames import is_users, listing, site_of, whole_listing
from nbdist.protocol.reports import Site
from nbdist.protocol.tasks import Failure

_MAX_CHARACTERS = 20_000
_MAX_LINKS = 10
_MAX_NESTING = 3
_CAUSED, _FOLLOWED = (
    "That was the direct cause of this:",
    "While that was being handled, this happened:",
)

Lister = Callable[[list[Site]], list[str]]


def failure(error: BaseException) -> Failure:
    summary = _summary(error)
    if issubclass(type(error), SyntaxError):
        summary = summary.splitlines()[-1]
    name = _field(NameError, "name", error) if issubclass(type(error), NameError) else None
    return Failure(
        summary=_shortened(summary),
        traceback=_shortened("\n".join(_render(error, listing))),
        missing_name=name if type(name) is str else None,
        fatal=_poisons_cuda(summary),
        whole_traceback=_shortened("\n".join(_render(error, whole_listing))),
        quit=type(error) is bdb.BdbQuit,
    )


def is_out_of_memory(error: BaseException) -> bool:
    """Say whether an error, or one before it in its chain, is a lack of GPU or CPU memory."""
    return any(
        issubclass(type(link), MemoryError | torch.OutOfMemoryError)
        or (type(link) is RuntimeError and "can't allocate memory" in _summary(link))
        for link, _ in _chain(error, hidden_too=True)
    )


def innermost_users_line(error: BaseException) -> Site | None:
    return next((site for site in reversed(_sites(error)) if is_users(site.file)), None)


def escaped(text: str) -> str:
    """A lone surrogate is a valid str, but not valid UTF-8 or JSON."""
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()


def _field(kind: type, name: str, error: BaseException) -> object:
    """Past any property or `__getattribute__` of a subclass."""
    return vars(kind)[name].__get__(error)


def _chain(error: BaseException, hidden_too: bool = False) -> Iterator[tuple[BaseException, str]]:
    """Give the errors from the last back, each with the words that lead to it."""
    seen: set[int] = set()
    link: object = error
    while isinstance(link, BaseException) and id(link) not in seen:
        seen.add(id(link))
        cause = _field(BaseException, "__cause__", link)
        hidden = _field(BaseException, "__suppress_context__", link) and not hidden_too
        context = None if hidden else _field(BaseException, "__context__", link)
        yield link, _FOLLOWED if cause is None else _CAUSED
        link = context if cause is None else cause


def _sites(error: BaseException) -> list[Site]:
    walk = traceback.walk_tb(_field(BaseException, "__traceback__", error))  # type: ignore[arg-type]
    sites = (site_of(frame.f_code, line) for frame, line in walk)
    return [s for s in sites if s.file != bdb.__file__ and "_pydevd_" not in s.file]


def _summary(error: BaseException) -> str:
    if type(error) is bdb.BdbQuit:
        return "BdbQuit: you quit the debugger, so the cell ended here."
    with suppress(BaseException):
        return "".join(traceback.format_exception_only(error)).strip()
    with suppress(BaseException):
        return f"{type(error).__name__}: {error}"
    return type(error).__name__


def _render(error: BaseException, lister: Lister, nesting: int = 0) -> list[str]:
    links, lines = list(_chain(error))[::-1], []
    half, left_out = _MAX_LINKS // 2, len(links) - _MAX_LINKS
    for index, (link, words) in enumerate(links):
        if half <= index < len(links) - half:
            if index == half:
                lines.append(f"\n… {left_out:,} more errors in this chain …")
            continue
        if index:
            lines += ["", words]
        lines += lister(_sites(link)) + _summary(link).splitlines()
        if issubclass(type(link), BaseExceptionGroup) and nesting < _MAX_NESTING:
            members = _field(BaseExceptionGroup, "exceptions", link)
            for member in islice(members, _MAX_LINKS):  # type: ignore[call-overload]
                lines += ["  | " + line for line in _render(member, lister, nesting + 1)]
    return lines


def _poisons_cuda(summary: str) -> bool:
    sticky = ("device-side assert", "illegal memory access", "launch failure", "misaligned address")
    return "CUDA" in summary and any(words in summary for words in sticky)


def _shortened(text: str) -> str:
    if len(text := escaped(text)) <= _MAX_CHARACTERS:
        return text
    half = _MAX_CHARACTERS // 2
    return f"{text[:half]}\n… {len(text) - 2 * half:,} characters left out …\n{text[-half:]}"
