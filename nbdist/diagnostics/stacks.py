"""Every rank's Python stack, merged where alike."""

from collections.abc import Iterator, Mapping, Sequence

from nbdist import ranksets
from nbdist.diagnostics import wording
from nbdist.frames import library_lines, listing
from nbdist.protocol.control import Exited, Stack
from nbdist.protocol.reports import Site

_INNERMOST_LIBRARY_FRAMES = 2


def describe(found: Mapping[int, Stack | None], deaths: Mapping[int, Exited]) -> str:
    alike: dict[str, list[int]] = {}
    for rank, stack in found.items():
        if death := deaths.get(rank):
            text = f"dead: {wording.fate(death)}"
        elif stack is None:
            text = "no answer: is it stopped?"
        else:
            text = "\n".join(_threads(stack))
        alike.setdefault(text, []).append(rank)
    return "\n".join(f"[{ranksets.label(some)}] {text}" for text, some in alike.items())


def frames(sites: Sequence[Site]) -> list[str]:
    return listing(sites, _INNERMOST_LIBRARY_FRAMES)


def of_crash(stack: Stack) -> Iterator[str]:
    """The main thread is often only a bystander."""
    main = frames(stack.threads["main"])
    if stack.current != "main":
        if stack.current is None:
            yield "It happened in a thread that runs no Python."
        else:
            sites = stack.threads[stack.current]
            yield "It happened in a background thread:"
            yield from frames(sites) or library_lines(sites[-_INNERMOST_LIBRARY_FRAMES:])
        if main:
            yield "The main thread was at:"
    yield from main


def _threads(stack: Stack) -> Iterator[str]:
    main = frames(stack.threads["main"])
    yield "running" if main else "idle"
    yield from main
    for name, sites in stack.threads.items():
        if name != "main" and (lines := frames(sites)):
            yield f"  in the background, {name}:"
            yield from (f"  {line}" for line in lines)
