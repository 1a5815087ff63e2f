"""What the catalogue knows about a bug."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch

import nbdist
from nbdist.collectives.group_view import own_device

Build = Callable[[bool, torch.dtype, torch.device], dict]


@dataclass(frozen=True)
class Bug:
    """A mistake, and the code that makes it or avoids it.

    `build(planted, dtype, device)` is called on each of `ranks` ranks, and gives the keyword
    arguments of `nbdist.check`.

    `places` says where the mistake is or first shows: "loss", or names of the reference's modules
    and parameters. If every gradient is wrong, that is the last layer, where backward begins.
    """

    name: str
    family: str
    ranks: int
    places: tuple[str, ...]
    build: Build


BUGS: dict[str, Bug] = {}


def bug(family: str, *places: str, ranks: int = 2) -> Callable[[Build], Build]:
    """Enter a function in the catalogue under its own name."""

    def register(build: Build) -> Build:
        assert build.__name__ not in BUGS
        BUGS[build.__name__] = Bug(build.__name__, family, ranks, places, build)
        return build

    return register


class Outcome(NamedTuple):
    twin_passes: bool
    is_found: bool
    is_placed: bool
    right: str  # The twin's report.
    wrong: str


def outcome(name: str, dtype: torch.dtype) -> Outcome:
    """Check a bug's right twin, and then the bug. Every rank calls this."""
    own = BUGS[name]
    right, wrong = (nbdist.check(**own.build(each, dtype, own_device())) for each in (False, True))
    is_placed = any(f"{wrong.place}.".startswith(f"{place}.") for place in own.places)
    return Outcome(right.ok, not wrong.ok, is_placed, str(right), str(wrong))
