"""Decides what a snapshot holds: its named variables, and an image if a cell is to go on."""

import time
from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import nullcontext
from dataclasses import replace
from functools import lru_cache
from typing import Any

from torch import Tensor

from nbdist import probes
from nbdist.protocol.checkpoints import Flow, Save
from nbdist.rank.checkpoint import choosing, imaging, saving
from nbdist.rank.checkpoint.index import Index, NotYet, Refused
from nbdist.rank.resume import images
from nbdist.rank.resume.cursor import Cursor
from nbdist.rank.resume.images import Photographer
from nbdist.rank.resume.slots import Unresumable
from nbdist.rank.scope import Scope
from nbdist.rank.state import walk

_MAX_PUT_OFF = 8  # Safe points in a row, for an image that would be truer at a later one.
_TRIALS = 2  # For each cell: as it begins, and at its first step.


Description = tuple[Index, dict[str, Tensor], str]  # The last says why no cell can go on from it.


class Describer:
    """Fills in a snapshot's index, and lists its tensors. Main thread only."""

    def __init__(
        self,
        scope: Scope,
        hidden: Mapping[str, Any],
        cursor: Cursor,
        names: Callable[[str, int], Flow],
        spent: Callable[[], Container[int]],
    ) -> None:
        """Begin with no snapshot. The `hidden` variables are on every rank.

        `names` gives a cell's from one of its statements on, and `spent` the ids of the
        parameters whose gradients a step has used.
        """
        self.photographer, self.originals = Photographer(scope.globals, hidden), imaging.Originals()
        self._scope, self._hidden, self._cursor = scope, hidden, cursor
        self._names, self._spent = lru_cache(maxsize=4)(names), spent
        self._cell, self._count, self._put_off = "", 0, 0

    def descriptions(self, order: Save) -> Iterator[Description]:
        """Give the snapshot, and then ever smaller ones, for when memory is short."""
        why = ""
        if order.stopped and not (order.cell and self._cursor.holds(order.cell.code)):
            order, why = replace(order, cell=None, stopped=False), "It has been given up."
        if order.must_resume and order.cell is None:
            raise Refused("The script does not stand at a safe point.")
        code = order.cell.code if order.cell else ""
        if code != self._cell or not self._cursor.is_halted:
            self._cell, self._count = code, 0
        for others_too in (True, False) if order.cell or not order.names else ():
            index, tensors, named = self._named(order)
            try:
                self._add_image(order, index, tensors, named, others_too)
            except Unresumable as error:
                why = f"{str(error)[0].upper()}{str(error)[1:]}."
                if order.must_resume:
                    raise Refused(why) from None
                break
            yield index, tensors, "" if order.cell else why
            why = "There is too little memory for all that it uses."
        if not order.must_resume:
            yield *self._named(order)[:2], why

    def _named(self, order: Save) -> tuple[Index, dict[str, Tensor], dict[str, Any]]:
        scope = self._scope
        named = {name: scope[name] for name in order.names if name in scope}
        if not order.names:
            own, whole = self._own(order, scope.copy()), self._names(self._cell, 0)
            used = (
                choosing.used_by([*whole.needs, *whole.binds, *scope.locals()], own)
                if order.cell and not order.stopped
                else own
            )
            named = choosing.candidates(used)
        try:
            return *self._indexed(order, named), named
        except Refused:
            if order.names:
                raise
        named = {name: value for name, value in named.items() if self._can_name(order, name, value)}
        return *self._indexed(order, named), named

    def _own(self, order: Save, variables: Mapping[str, Any]) -> dict[str, Any]:
        """Give the variables that may be kept unasked."""
        return {
            name: value
            for name, value in variables.items()
            if not (walk.is_history(name) or self._hidden.get(name, self) is value)
            and not (order.folder and type(value) is str and images.is_secret(name))
        }

    def _indexed(self, order: Save, named: dict[str, Any]) -> tuple[Index, dict[str, Tensor]]:
        index = Index(order.buffer.serial, time.time(), list(order.names or named))
        return index, saving.describe(index, named, self._spent(), order.folder is not None)

    def _can_name(self, order: Save, name: str, value: Any) -> bool:
        try:
            return bool(self._indexed(order, {name: value}))
        except Refused:
            return False

    def _add_image(
        self,
        order: Save,
        index: Index,
        tensors: dict[str, Tensor],
        named: dict[str, Any],
        others_too: bool,
    ) -> None:
        if not probes.IMAGES.holds():
            raise Unresumable(probes.IMAGES.notice().rstrip("."))
        used, whole = named.keys() - self._scope.locals().keys(), self._names(self._cell, 0)
        others = list(self._own(order, self._scope.globals)) if others_too else []
        with_trial = self._count < _TRIALS and (order.must_resume or order.by_user)
        with (
            self._cursor.place(order.stopped, order.halted)
            if order.cell
            else nullcontext() as place
        ):
            used |= self._names(self._cell, place.statement if place else 0).needs
            draft = self.photographer.take(place, used, named, others, with_trial)
        if draft.is_early and self._cursor.is_halted and not order.by_user:
            self._put_off += 1
            if self._put_off <= _MAX_PUT_OFF:
                raise NotYet("A later safe point will be better for it.")
        else:
            self._put_off = 0
        draft.header["bound"] = {name: name in self._scope.globals for name in whole.binds}
        drafts, self._count = {"job": draft}, self._count + 1
        if (inputs := self.photographer.take_inputs()) is not None:
            drafts["inputs"] = inputs
        imaging.attach(
            index,
            tensors,
            drafts,
            self.photographer.process(order.folder is not None),
            self.originals,
        )
