"""Where a cell stands, and how it goes on from there."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import Any

import torch

from nbdist.rank.integrations import optimizers
from nbdist.rank.resume import frames, settings
from nbdist.rank.resume.frames import Frame
from nbdist.rank.resume.recipes import Recipe, rebuilder, reducer
from nbdist.rank.resume.slots import Unresumable
from nbdist.rank.state import randomness


@dataclass
class Place:
    """A place in a cell, with the values that its frames hold. The default is its beginning."""

    statement: int = 0  # Among those at the cell's top level.
    frame: Frame | None = None  # The outermost, unless that statement has yet to begin.
    settings: dict[str, Any] = field(default_factory=dict)
    steps: tuple[int, ...] = ()  # As the cell's safe points count them.
    turns: optimizers.Counts = field(default_factory=list)
    random: dict[str, Any] = field(default_factory=dict)  # If other cells may have drawn since.
    running: dict[Any, Frame] = field(default_factory=dict)  # Generators among its frames.

    def frames(self) -> list[Frame]:
        outermost = [self.frame, *self.running.values()] if self.frame else []
        return [each for frame in outermost for each in frame.chain()]

    def enter(self, statement: CodeType, device: torch.device) -> CodeType:
        """Give the code to run in the place of its statement's, and set what that had set."""
        settings.restore(settings.OF_THE_CELL, self.settings)
        if self.random:
            randomness.restore(self.random, device)
        optimizers.count_on(self.turns)
        frame, self.frame, self.running, self.settings = self.frame, None, {}, {}
        return statement if frame is None else frames.runnable(frame)


@dataclass
class Standing:
    """A cell at a safe point. Its frames are read only if its place is wanted."""

    statement: int | None  # None in a cell that another runs, as `%%capture` does.
    stack: Sequence[FrameType]  # Innermost first.
    traced: bool
    steps: tuple[int, ...]
    settings: dict[str, Any] = field(default_factory=lambda: settings.capture(settings.OF_THE_CELL))
    turns: optimizers.Counts = field(default_factory=optimizers.counts)

    def place(self) -> Place:
        """Raises Unresumable if the cell could not go on from here."""
        if self.statement is None:
            raise Unresumable("it trains in a cell that a magic runs. Leave that magic out")
        frame, running = frames.capture(self.stack, self.traced)
        return Place(self.statement, frame, self.settings, self.steps, self.turns, {}, running)


@reducer(Place)
def _place(writer: Any, place: Place) -> Recipe:
    counts = place.steps, place.turns
    return new_place, (place.statement, place.frame, place.settings, *counts, place.random)


@rebuilder
def new_place(reader: Any, *fields: Any) -> Place:
    return Place(*fields)
