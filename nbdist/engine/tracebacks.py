"""An exception as the person at the notebook should see it: their own lines, and little else."""

import traceback
from itertools import groupby
from pathlib import PurePath

from nbdist.frames import OURS, is_users, site_of
from nbdist.messages.reports import Site, cell_number
from nbdist.messages.tasks import Failure

_MOST_CHARACTERS = 20_000
_LINKS = {
    True: "That was the direct cause of this:",
    False: "While that was being handled, this happened:",
}


def failure(error: BaseException) -> Failure:
    described = traceback.TracebackException.from_exception(error)
    summary = "".join(described.format_exception_only()).strip()
    if isinstance(error, SyntaxError):
        summary = f"{type(error).__name__}: {error.msg}"
    return Failure(
        summary=_shortened(summary),
        traceback=_shortened("\n".join(_render(described))),
        missing_name=error.name if isinstance(error, NameError) else None,
        fatal=_poisons_cuda(summary),
    )


def innermost_users_line(error: BaseException) -> Site | None:
    sites = [site_of(frame.f_code, line) for frame, line in traceback.walk_tb(error.__traceback__)]
    return next((site for site in reversed(sites) if is_users(site.file)), None)


def _render(error: traceback.TracebackException) -> list[str]:
    lines = []
    earlier = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
    if earlier is not None:
        lines += [*_render(earlier), "", _LINKS[error.__cause__ is not None]]
    frames = list(error.stack)
    first = next((i for i, frame in enumerate(frames) if is_users(frame.filename)), len(frames))
    for users, run in groupby(frames[first:], lambda frame: is_users(frame.filename)):
        lines += (_users_frames if users else _library_frames)(list(run))
    lines += "".join(error.format_exception_only()).splitlines()
    for member in error.exceptions or ():
        lines += ["  | " + line for line in _render(member)]
    return lines


def _users_frames(frames: list[traceback.FrameSummary]) -> list[str]:
    lines = []
    for (file, line, name), run in groupby(frames, lambda f: (f.filename, f.lineno, f.name)):
        frame, *repeats = run
        number = cell_number(file)
        place = file if number is None else f"cell {number}"
        lines.append(f"  {place}, line {line}" + ("" if name == "<module>" else f", in {name}"))
        if frame.line:
            lines.append(f"    {frame.line}")
        if repeats:
            lines.append(f"  … and {len(repeats)} more times")
    return lines


def _library_frames(frames: list[traceback.FrameSummary]) -> list[str]:
    """One line, for where the library had got to."""
    theirs = [f for f in frames if not f.filename.startswith(OURS) and "IPython" not in f.filename]
    if not theirs:
        return []
    last = theirs[-1]
    file = "/".join(PurePath(last.filename.rpartition("-packages")[2]).parts[-4:]).lstrip("/")
    return [f"  … {file}, line {last.lineno}, in {last.name}"]


def _poisons_cuda(summary: str) -> bool:
    sticky = ("device-side assert", "illegal memory access", "launch failure", "misaligned address")
    return "CUDA" in summary and any(words in summary for words in sticky)


def _shortened(text: str) -> str:
    if len(text) <= _MOST_CHARACTERS:
        return text
    half = _MOST_CHARACTERS // 2
    return f"{text[:half]}\n… {len(text) - 2 * half:,} characters left out …\n{text[-half:]}"
