"""Knows where a rank's cell stands, where one was stopped, and where the next is to go on."""

import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from nbdist.protocol.checkpoints import Offer
from nbdist.rank.integrations import optimizers
from nbdist.rank.resume.places import Place, Standing
from nbdist.rank.resume.slots import Unresumable
from nbdist.rank.resume.stops import StoppedCell

_MAX_STEPS = 2  # Of later cells, after which a stopped one is given up.


class Cursor:
    """Holds those three places. Main thread only.

    A stopped cell keeps its functions' variables alive, so it is given up once it is outdated.
    """

    def __init__(self, namespace: dict[str, Any], device: torch.device) -> None:
        self.pending: Place | None = None  # Where the next cell that resumes goes on.
        self._namespace, self._device = namespace, device
        self._standing: Standing | None = None
        self._stopped: StoppedCell | None = None
        self._code = self._stopped_code = self._why_not = ""
        self._steps = self._steps_then = 0

    @property
    def is_halted(self) -> bool:
        return self._standing is not None

    @contextmanager
    def halted_at(self, standing: Standing) -> Iterator[None]:
        self._standing = standing
        try:
            yield
        finally:
            self._standing = None

    @contextmanager
    def place(self, stopped: bool, halted: bool) -> Iterator[Place]:
        """Give the place from which the cell at hand would go on, or else the `stopped` one."""
        if stopped:
            assert self._stopped is not None
            with self._stopped.as_it_stood(self._namespace) as place:
                yield place
        elif self._standing is not None:
            yield self._standing.place()
        elif halted:  # On the other ranks. Here it has ended already.
            yield Place(sys.maxsize)
        else:
            yield self.pending or Place()

    def begin(self, code: str, resumes: bool) -> Place | None:
        """Note that a cell begins, and give the place at which it does, unless that is its top."""
        if self._standing is not None:
            return None
        place, self.pending, self._code = self.pending, None, code
        if self._stopped is not None:
            own = (f.code.co_name for f in self._stopped.place.frames() if f.names is None)
            calls = any(re.search(rf"\b{re.escape(name)}\(", code) for name in own)
            if calls or code == self._stopped_code:
                self.give_up("its code has been run again since")
        return place if resumes else None

    def stop_at(self, standing: Standing, steps: int) -> None:
        if self._standing is not None:  # It is a visit that stops.
            return
        self._stopped, self._stopped_code, self._steps = None, self._code, steps
        self._steps_then = -1
        try:
            self._stopped = StoppedCell(standing, self._namespace, self._device)
        except Unresumable as error:
            self._why_not = str(error)

    def end_task(self) -> None:
        if self._stopped is not None and self._steps_then < 0:
            self._steps_then = optimizers.steps_taken
            self._stopped.settle(self._namespace)

    def after_step(self) -> None:
        if (
            self._stopped is not None
            and 0 <= self._steps_then < optimizers.steps_taken - _MAX_STEPS
        ):
            self.give_up("another cell has trained since")

    def give_up(self, why: str) -> None:
        if self._stopped is not None:
            self._stopped, self._why_not = None, why

    def offer(self) -> Offer:
        return Offer(self._stopped_code, self._steps, "" if self._stopped else self._why_not)

    def holds(self, code: str) -> bool:
        """Say whether this cell was stopped, and can go on."""
        return self._stopped is not None and code == self._stopped_code

    def take_offer(self) -> None:
        stopped, self._stopped, self._stopped_code = self._stopped, None, ""
        assert stopped is not None
        self.pending = stopped.go_on()
