"""An exception as the person at the notebook should see it: their own lines, and little else."""

import traceback

import torch

from nbdist.frames import is_users, listing, site_of
from nbdist.protocol.reports import Site
from nbdist.protocol.tasks import Failure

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


def is_out_of_memory(error: BaseException) -> bool:
    """On a GPU or the CPU, also if another error was raised while it was handled."""
    seen: list[BaseException] = []
    link: BaseException | None = error
    while link is not None and not any(link is earlier for earlier in seen):
        if isinstance(link, MemoryError | torch.OutOfMemoryError) or (
            type(link) is RuntimeError and "can't allocate memory" in str(link)
        ):
            return True
        seen.append(link)
        link = link.__cause__ or link.__context__
    return False


def innermost_users_line(error: BaseException) -> Site | None:
    sites = [site_of(frame.f_code, line) for frame, line in traceback.walk_tb(error.__traceback__)]
    return next((site for site in reversed(sites) if is_users(site.file)), None)


def _render(error: traceback.TracebackException) -> list[str]:
    lines = []
    earlier = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
    if earlier is not None:
        lines += [*_render(earlier), "", _LINKS[error.__cause__ is not None]]
    lines += listing([Site(f.filename, f.lineno or 0, f.name, f.line or "") for f in error.stack])
    lines += "".join(error.format_exception_only()).splitlines()
    for member in error.exceptions or ():
        lines += ["  | " + line for line in _render(member)]
    return lines


def _poisons_cuda(summary: str) -> bool:
    sticky = ("device-side assert", "illegal memory access", "launch failure", "misaligned address")
    return "CUDA" in summary and any(words in summary for words in sticky)


def _shortened(text: str) -> str:
    if len(text) <= _MOST_CHARACTERS:
        return text
    half = _MOST_CHARACTERS // 2
    return f"{text[:half]}\n… {len(text) - 2 * half:,} characters left out …\n{text[-half:]}"
