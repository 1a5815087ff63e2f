"""A rank's side of one restore, from finding the snapshot until all of it is back, or none."""

import gc
from collections.abc import Collection
from contextlib import suppress
from functools import cached_property
from typing import Any

import torch

from nbdist.protocol import checkpoints
from nbdist.rank.checkpoint import variables
from nbdist.rank.checkpoint.imaging import Image, Originals
from nbdist.rank.checkpoint.index import Source
from nbdist.rank.checkpoint.restoring import IsOwn, Restoration
from nbdist.rank.resume.places import Place
from nbdist.rank.scope import Scope


class Restore:
    """Puts back the named variables in place, or else the whole image. Main thread only.

    The steps are `describe`, `make_way` before any replay, `check`, and `apply` or `abandon`.
    """

    def __init__(
        self,
        source: Source,
        rank: int,
        size: int,
        device: torch.device,
        scope: Scope,
        is_own: IsOwn,
    ) -> None:
        self._source, self._device, self._scope = source, device, scope
        self.named = Restoration(source, rank, size, device, scope, is_own)
        self.index = self.named.index
        self.image: Image | None = None
        if self.index.image and not self.named.reshards:
            self.image = Image(source, rank, scope.globals, device)
        self.values: Collection[Any] = ()  # The named variables', if the image has made them.
        self._order = checkpoints.Check()
        self._replayed: Collection[str] = ()
        self._kept: dict[str, Any] = {}  # A survivor's own.
        self._finalizers: Collection[Any] = ()

    @cached_property
    def _before(self) -> variables.Before:
        return variables.Before(self._scope.globals)

    def describe(self, **stored: Any) -> checkpoints.Found:
        index, image, size = self.index, self.image, self._source.size
        for rank in range(size) if self.named.reshards else ():
            self._source.index(rank)
        wanted = [name for name, each in index.variables.items() if each.kind != "value"]
        obstacle = "It holds only the variables that were named."
        if self.named.reshards:
            obstacle = f"It was taken on another number of ranks. Start {size} for it."
        elif image is not None and not (obstacle := image.obstacle()):
            wanted += image.needed
            stored |= {"groups": image.groups, "needs_set_up": image.needs_set_up}
        lacking = [name for name in dict.fromkeys(wanted) if name not in self._scope]
        return checkpoints.Found(
            index.names, lacking, size, index.time, obstacle=obstacle, **stored
        )

    def make_way(self, made: Collection[str]) -> None:
        """Prepare for the set-up cells, which make these variables, to run again."""
        self._replayed, names = made, self._scope.globals
        self._before.make_room(made, self._device)
        for name in set(made) & set(self.index.names):
            names.pop(name, None)
        if self.image is not None and not self.image.obstacle():
            with suppress(Exception):  # The replay says what it lacks.
                self.image.bind_inputs()
        self.named.bind_missing_values()

    def check(self, order: checkpoints.Check, originals: Originals) -> None:
        before, names = self._before, self._scope.globals
        self._order = order
        if not order.whole:
            self._kept = self._own_among(self._replayed, self.index.names)
            self.named.check()
            return
        image = self.image
        assert image is not None
        undone = [*self.index.names, *([*image.needed, *image.bound] if order.resumes else ())]
        held = {*image.needed, *image.others}
        replayed = self._own_among(set(self._replayed) - held, undone)
        self._kept = before.unrelated(held, undone) | {
            n: v for n, v in replayed.items() if not image.needs_set_up
        }
        remade = dict(names) if image.needs_set_up else {}
        if self._replayed:  # What it has built is of no more use, and may fill the GPU.
            for name in names.keys() & held:
                del names[name]
            gc.collect()
        before.return_to_gpu()
        theirs, self._finalizers = variables.addresses(self._kept), originals.finalizers
        free = {k: v for k, v in originals.of(self.index).items() if v.data_ptr() not in theirs}
        image.read(remade, free, order.resumes)

    def apply(self) -> Place | None:
        """Give the place from which its cell goes on, if it is to."""
        names, order, place = self._scope.globals, self._order, None
        if self.image is None or not order.whole:
            self.named.apply()
        else:
            place, named = self.image.finish(self._finalizers)
            self.values = named.values()
            own, held = self._before.variables, {*self.image.needed, *self.image.others}
            for name in self.image.bound if order.resumes else ():
                if not self.image.bound[name]:
                    names.pop(name, None)
            if not order.resumes:  # No function is there to hold its own.
                names.update({name: named[name] for name in named.keys() - held - own.keys()})
        names.update(self._kept)
        self._before.variables, self._kept = {}, {}
        if order.whole or self._replayed:
            gc.collect()
        self._before.return_to_gpu()
        return place if order.resumes else None

    def abandon(self) -> None:
        self.named.abandon()
        self.image = None
        if self._order.whole or self._replayed:
            self._before.put_back()

    def _own_among(self, names: Collection[str], undone: Collection[str]) -> dict[str, Any]:
        """Give a survivor's own values of those variables, which a replay has made anew."""
        own = self._before.unrelated(names, undone)
        return {name: each for name, each in own.items() if not variables.is_bound_to_set_up(each)}
