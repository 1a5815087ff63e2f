"""Runs the step on the one-process model, and sketches the regions that the ranks hold."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from nbdist.checking import fitting, memory, optimizing, passes, rehearsal, sketches, whole
from nbdist.checking.fitting import Piece, Spot
from nbdist.checking.keeping import Kept, kept
from nbdist.checking.optimizing import Rule
from nbdist.checking.regions import Region, Search, Shape
from nbdist.checking.rehearsal import Jitter, Rehearsal
from nbdist.checking.sketches import Sketch

Stage = Literal["weight", "output", "loss", "gradient", "update", "second"]
Source = tuple[str, ...]  # One of the reference's weights, or several that are joined end to end.
NUMBER = Spot(0, Region((), (), ()))
CLOSE = 0.2  # A residual under this is that of the right layout.
_MAX_FAILED_SEARCHES = 8


class Key(NamedTuple):
    """Names a tensor that is compared. `position` counts among a module's outputs."""

    stage: Stage
    source: Source = ()
    position: int = 0


LOSS = Key("loss")


@dataclass
class Reading:
    """What one run of the reference gave. Its outputs are in the order in which they came."""

    sketches: dict[Key, dict[Spot, Sketch]] = field(default_factory=lambda: defaultdict(dict))
    backward_order: dict[str, int] = field(default_factory=dict)  # Of weights with a gradient.
    epsilon: float = 0.0
    draws: tuple[float, float] | None = None


class Reference:
    """The one-process model, with its step and its batch."""

    def __init__(self, model: nn.Module, step: passes.Step, batch: Any, parallel: Kept) -> None:
        self.model, self.step, self.batch, self.parallel = model, step, batch, parallel
        named = passes.named_weights(model)
        first = {id(weight): name for name, weight in reversed(named.items())}
        self.first_names = {name: first[id(weight)] for name, weight in named.items()}
        self.weights = {name: named[name] for name in self.first_names.values()}
        self.modules = passes.first_names(model)
        self.device = next(iter(self.weights.values())).device
        self.search = Search()
        self._values: dict[tuple[Source, Region], Sketch] = {}

    def shape(self, source: Source) -> Shape:
        shapes = [sketches.local(self.weights[name]).shape for name in source]
        return tuple(shapes[0]) if len(source) == 1 else (sum(each.numel() for each in shapes),)

    def values(self, source: Source, regions: Sequence[Region]) -> list[Sketch]:
        """Sketch these regions of a weight, as it is before any step."""
        if new := [region for region in regions if (source, region) not in self._values]:
            tensors = [sketches.local(self.weights[name]) for name in source]
            found = sketches.fetch([sketches.queue(_taken(tensors, region)) for region in new])
            self._values.update(zip(((source, each) for each in new), found, strict=True))
        return [self._values[source, region] for region in regions]

    def run(
        self,
        spots: Mapping[Key, Collection[Spot]],
        *,
        outputs: Mapping[Key, Sequence[Piece]] | None = None,
        rules: Mapping[str, Rule] | None = None,
        jitter: Jitter | None = None,
        seed: int = 0,
    ) -> Reading:
        """Read these spots, and those that the `outputs` could be, running only that far."""
        with kept(self.model) as state:
            return _Run(self, state, spots, outputs or {}, jitter).through(rules or {}, seed)


class _Run:
    def __init__(
        self,
        reference: Reference,
        state: Kept,
        spots: Mapping[Key, Collection[Spot]],
        outputs: Mapping[Key, Sequence[Piece]],
        jitter: Jitter | None,
    ) -> None:
        self._reference, self._state, self._spots, self._outputs = reference, state, spots, outputs
        self._rehearsal = Rehearsal(self._before_write, alone=True, jitter=jitter)
        self._reading, self._jitter = Reading(), jitter
        self._queued: list[tuple[Key, Spot, Tensor]] = []
        self._calls: Counter[str] = Counter()
        self._failed_searches = 0
        self._memory = memory.Watch()
        self._last: tuple[tuple[int, int], dict[Region, Tensor]] = (0, 0), {}

    def through(self, rules: Mapping[str, Rule], seed: int) -> Reading:
        reference, reading = self._reference, self._reading
        stages = {key.stage for key in self._spots}
        order = reading.backward_order
        with ExitStack() as undo:
            undo.enter_context(passes.showing_outputs(reference.model, self._note_output))
            for name, weight in reference.weights.items():
                if weight.requires_grad:

                    def note(_: Tensor, name: str = name) -> None:
                        order.setdefault(name, len(order))

                    undo.enter_context(weight.register_post_accumulate_grad_hook(note))
            if losses := self._pass(seed):
                reading.sketches[LOSS][NUMBER] = np.array([sum(losses)])
        reading.draws = None if self._rehearsal.draws else rehearsal.next_draws()
        reading.epsilon = self._rehearsal.epsilon
        self._read("gradient", passes.gradient_of)
        if stages & {"update", "second"}:
            self._step(rules)
            self._read("update", lambda weight: weight)
        if "second" in stages:
            self._state.clear_gradients()
            self._pass(seed)
            self._read("second", passes.gradient_of)
        fetched = sketches.fetch([queued for _, _, queued in self._queued])
        for (key, spot, _), sketch in zip(self._queued, fetched, strict=True):
            before = reference.values(key.source, [spot.region])[0] if key.stage == "update" else 0
            reading.sketches[key][spot] = sketch - before
        return reading

    def _before_write(self, target: Any) -> None:
        self._state.before_write(target)
        self._reference.parallel.before_write(target)

    def _pass(self, seed: int) -> list[float]:
        reference = self._reference
        rehearsal.seed(seed, reference.device)
        batch = whole.fresh(reference.batch, reference.device)
        return passes.run(reference.step, reference.model, batch, self._rehearsal)

    def _step(self, rules: Mapping[str, Rule]) -> None:
        """Take a new optimiser's first step, on copies in its own type where that is another."""
        stepped, copies = [], []
        for name, rule in rules.items():
            master = weight = self._reference.weights[name]
            if (gradient := passes.gradient_of(weight)) is None:
                continue
            self._before_write(weight)
            if rule.dtype is not weight.dtype:
                copies.append((weight, master := weight.detach().to(rule.dtype)))
            gradient = self._jitter.nudged(name, gradient) if self._jitter else gradient
            master.grad = gradient.to(rule.dtype)
            stepped.append((master, rule))
        for optimizer in optimizing.build(stepped):
            optimizer.step()
        for weight, master in copies:
            weight.data.copy_(master)

    def _read(self, stage: Stage, pick: Callable[[Tensor], Tensor | None]) -> None:
        for key, spots in self._spots.items():
            if key.stage == stage:
                weights = [self._reference.weights[name] for name in key.source]
                tensors = [sketches.local(_or_zeros(pick(each), each)) for each in weights]
                for spot in spots:
                    self._queued.append((key, spot, sketches.queue(_taken(tensors, spot.region))))

    def _note_output(self, name: str, tensors: list[Tensor]) -> None:
        call, self._calls[name] = self._calls[name], self._calls[name] + 1
        for position, tensor in enumerate(tensors if call < passes.MAX_CALLS else ()):
            key = Key("output", (name,), position)
            self._rehearsal.note_type(tensor.dtype)
            self._memory.note(tensor)
            if (now := (self._rehearsal.operators, id(tensor))) != self._last[0]:
                self._last = now, {}  # Else it is its last child's, and has been sketched.
            with passes.unseen(tensor) as numbers:
                regions = [spot.region for spot in self._spots.get(key, ()) if spot.call == call]
                for alike in fitting.by_shape(self._outputs.get(key, ())).values():
                    regions += self._regions(numbers, alike, self._outputs[key])
                for region in regions:
                    self._queued.append((key, Spot(call, region), self._queue(numbers, region)))

    def _regions(self, tensor: Tensor, alike: list[Piece], pieces: Sequence[Piece]) -> list[Region]:
        """Give the regions of an output that some pieces of one shape could be."""
        search, peers = self._reference.search, [each.shape for each in pieces if not each.call]
        is_cut_short = any(each.call == passes.MAX_CALLS - 1 for each in pieces)
        shapes = tuple(tensor.shape), alike[0].shape, peers, len(pieces) * (1 + 7 * is_cut_short)
        usual = search.usual(*shapes)
        if tensor.shape == alike[0].shape:
            return usual
        if self._failed_searches >= _MAX_FAILED_SEARCHES:
            return usual
        for regions in chain([usual], search.unusual(*shapes)):
            if regions and self._closeness(tensor, alike, regions) < CLOSE:
                if regions is not usual:
                    search.learn(regions)
                return regions
        self._failed_searches += bool(usual)
        return usual

    def _closeness(self, tensor: Tensor, alike: list[Piece], regions: list[Region]) -> float:
        found = sketches.fetch([self._queue(tensor, region) for region in regions])
        spots = (Spot(0, region) for region in regions)
        return fitting.closeness(alike, dict(zip(spots, found, strict=True)))

    def _queue(self, tensor: Tensor, region: Region) -> Tensor:
        if region not in (known := self._last[1]):
            known[region] = sketches.queue(region.take(tensor))
        return known[region]


def _or_zeros(tensor: Tensor | None, like: Tensor) -> Tensor:
    return like.new_zeros(()).expand(like.shape) if tensor is None else tensor


def _taken(tensors: Sequence[Tensor], region: Region) -> Tensor:
    """Give a region of one tensor, or of several that are joined end to end."""
    if len(tensors) == 1:
        return region.take(tensors[0])
    return torch.cat([part for run in region.runs[0] for part in _stretch(tensors, *run)])


def _stretch(tensors: Sequence[Tensor], start: int, stop: int) -> Iterable[Tensor]:
    for tensor in tensors:
        if start < tensor.numel() and stop > 0:
            yield tensor.reshape(-1)[max(start, 0) : stop]
        start, stop = start - tensor.numel(), stop - tensor.numel()
