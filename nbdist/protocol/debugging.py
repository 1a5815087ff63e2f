"""What the graphical debugger sends between a notebook and its ranks.

Arguments and responses are the Debug Adapter Protocol's, as JSON data.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

Json = dict[str, Any]

ANSWER_SECONDS = 10.0  # A kernel hears nothing else on its control channel while it waits.
MOVES = ("continue", "next", "stepIn", "stepOut")


@dataclass(frozen=True)
class Breakpoints:
    """Where a client's programs are to stop. A file is named as a rank's code names it."""

    lines: Mapping[str, Sequence[Json]] = field(default_factory=dict)
    exceptions: Sequence[str] = ()  # The filters that are on.


@dataclass(frozen=True)
class SetBreakpoints:
    """From a client, for the programs that it runs. None: its debugger is off."""

    breakpoints: Breakpoints | None


@dataclass(frozen=True)
class Debug:
    """To a rank, before a task or during it."""

    task: int
    breakpoints: Breakpoints | None


class Command(NamedTuple):
    """A request to one rank's debugger. Its answer is the response."""

    name: str
    arguments: Json


END_STEP = Command("endStep", {})  # Our own, for a rank that has yet to finish a step.


@dataclass(frozen=True)
class Commands:
    """From a client. It is answered with each rank's response, or None if that is late."""

    by_rank: Mapping[int, Command]


class Pause(NamedTuple):
    """One stay of a rank in the debugger."""

    number: int  # Counts the process's.
    reason: str
    text: str = ""


@dataclass(frozen=True)
class Paused:
    """Tells a client which ranks of its program are paused, whenever that has changed."""

    ranks: Mapping[int, Pause]
