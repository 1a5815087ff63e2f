"""Every rank's Python stack, merged where alike."""

import linecache
from collections.abc import Iterator, Sequence
from pathlib import PurePath

from nbdist.cluster import ranksets, wording
from nbdist.cluster.fleet import Fleet
from nbdist.frames import OURS, is_users
from nbdist.messages.control import Stack
from nbdist.messages.reports import Site

_ANSWER_SECONDS = 0.5
_INNERMOST_LIBRARY_FRAMES = 2


def fetch(fleet: Fleet, ranks: Sequence[int]) -> dict[int, Stack | None]:
    members = [fleet.members[rank] for rank in ranks if fleet.members[rank].exit is None]
    answers = fleet.switchboard.ask([(m.engine, "stack", ()) for m in members], _ANSWER_SECONDS)
    found = {member.rank: answer for member, answer in zip(members, answers, strict=True)}
    # A rank whose GIL is held cannot answer, but its agent can make it dump its stack.
    silent: dict[str, list[str]] = {}
    for member in members:
        if found[member.rank] is None:
            silent.setdefault(member.place.agent, []).append(member.engine)
    questions = [(agent, "stack", tuple(engines)) for agent, engines in silent.items()]
    for dumps in filter(None, fleet.switchboard.ask(questions, 4 * _ANSWER_SECONDS)):
        found |= {member.rank: dumps[member.engine] for member in members if member.engine in dumps}
    return found


def describe(fleet: Fleet, ranks: Sequence[int]) -> str:
    found = fetch(fleet, ranks)
    alike: dict[str, list[int]] = {}
    for rank in ranks:
        stack, death = found.get(rank), fleet.members[rank].exit
        if death is not None:
            text = f"dead: {wording.fate(death)}"
        elif stack is None:
            text = "no answer: is it stopped?"
        else:
            text = "\n".join(_threads(stack))
        alike.setdefault(text, []).append(rank)
    return "\n".join(f"[{ranksets.label(some)}] {text}" for text, some in alike.items())


def frames(sites: Sequence[Site]) -> Iterator[str]:
    """The user's frames, then the innermost of the library that they called."""
    users = [index for index, site in enumerate(sites) if is_users(site.file)]
    inner = (
        [site for site in sites[users[-1] + 1 :] if not site.file.startswith(OURS)] if users else []
    )
    for site in (sites[index] for index in users):
        function = "" if site.function == "<module>" else f", in {site.function}"
        yield f"  {wording.place(site)}{function}"
        if source := site.source or linecache.getline(site.file, site.line).strip():
            yield f"    {source}"
    for site in inner[-_INNERMOST_LIBRARY_FRAMES:]:
        file = "/".join(PurePath(site.file).parts[-2:])
        yield f"  … {file}, line {site.line}, in {site.function}"


def _threads(stack: Stack) -> Iterator[str]:
    main = list(frames(stack.threads["main"]))
    yield "running" if main else "idle"
    yield from main
    for name, sites in stack.threads.items():
        if name != "main" and (lines := list(frames(sites))):
            yield f"  in the background, {name}:"
            yield from (f"  {line}" for line in lines)
