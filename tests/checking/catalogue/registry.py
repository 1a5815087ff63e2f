"""What the catalogue knows about a bug."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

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
