"""Every rank's Python stack, merged where alike."""

from collections.abc import Iterator, Sequence

from nbdist import ranksets
from nbdist.coordinator.fleet import Fleet
from nbdist.diagnostics import wording
from nbdist.frames import library_lines, listing
from nbdist.protocol.control import Stack
from nbdist.protocol.reports import Site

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
        yield from ["The main thread was at:"] * bool(main)
    yield from main


def _threads(stack: Stack) -> Iterator[str]:
    main = frames(stack.threads["main"])
    yield "running" if main else "idle"
    yield from main
    for name, sites in stack.threads.items():
        if name != "main" and (lines := frames(sites)):
            yield f"  in the background, {name}:"
            yield from (f"  {line}" for line in lines)
