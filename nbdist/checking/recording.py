"""Runs a rank's part of the parallel step, and keeps a sketch of every tensor that is compared."""

from collections import Counter
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from nbdist.checking import optimizing, passes, rehearsal, sketches, whole
from nbdist.checking.fitting import Piece
from nbdist.checking.keeping import Kept, kept
from nbdist.checking.optimizing import Rule
from nbdist.checking.rehearsal import Rehearsal
from nbdist.rank.integrations import data_parallel
from nbdist.rank.state import shards
from nbdist.serialization.sharded import is_dtensor

_PEEK = 8  # A weight whose first values are so many times the same is taken for a constant.


@dataclass
class Weight:
    """What a rank saw of one parameter, or of a tensor that only its optimiser holds."""

    name: str  # Empty for the latter.
    value: Piece
    epsilon: float
    is_constant: bool
    is_frozen: bool
    gradient: Piece | None = None
    rule: Rule | None = None
    stepped_gradient: Piece | None = None  # As the innermost optimiser saw it.
    stepped_value: Piece | None = None
    second_gradient: Piece | None = None


@dataclass
class Recording:
    """All that a rank sends to be compared."""

    rank: int
    weights: list[Weight] = field(default_factory=list)
    ties: dict[str, str] = field(default_factory=dict)  # From a weight's later names to its first.
    modules: list[str] = field(default_factory=list)
    outputs: dict[tuple[str, int], list[Piece]] = field(default_factory=dict)
    communicating: set[str] = field(default_factory=set)  # Modules that make collectives.
    losses: list[float] = field(default_factory=list)
    epsilon: float = 0.0
    draws: tuple[float, float] | None = None  # None if it drew what no seed can line up.
    wraps_optimizer: bool = False  # Its optimiser may do the gradients' reduction itself.

    def changes_by_itself(self) -> bool:
        """Say whether the second pass gave other gradients than the first."""
        pairs = ((each.gradient, each.second_gradient) for each in self.weights)
        return any(
            (one is None) != (other is None)
            if one is None or other is None
            else not sketches.norm(one.sketch - other.sketch) <= 1e-6 * sketches.norm(one.sketch)
            for one, other in pairs
        )


def record(
    rank: int, step: passes.Step, model: nn.Module, batch: Any, optimizer: Any, device: torch.device
) -> Recording:
    """Take two passes, with the optimiser's first step between them, and then undo it all."""
    inner = [] if optimizer is None else optimizing.innermost(optimizer)
    reshard(model)
    with kept(model, optimizer) as state:
        return _Recorder(rank, model, state, inner).run(step, batch, optimizer, device)


def reshard(model: nn.Module) -> None:
    """Have FSDP2 show its shards, and not the whole weights that a forward pass has left."""
    for module in data_parallel.sharded_parts(model):
        module.reshard()


class _Recorder:
    """Makes one recording. Its pieces hold queued sketches until the end."""

    def __init__(self, rank: int, model: nn.Module, state: Kept, inner: list[Optimizer]) -> None:
        self._model, self._state, self._inner = model, state, inner
        self._rehearsal = Rehearsal(state.before_write, alone=False)
        self._made = made = Recording(rank)
        self._queued: list[tuple[Tensor, sketches.Sketch]] = []
        self._calls: Counter[str] = Counter()
        self._last: tuple[int, int, Piece] | None = None
        self._weights: dict[int, tuple[Tensor, Weight]] = {}
        for name, tensor in passes.named_weights(model).items():
            if id(tensor) in self._weights:
                made.ties[name] = self._weights[id(tensor)][1].name
            self._weight(tensor, name)
        for optimizer in inner:
            for tensor, rule in optimizing.rules(optimizer):
                self._weight(tensor, "").rule = rule
        made.modules = list(passes.first_names(model))

    def run(self, step: passes.Step, batch: Any, optimizer: Any, device: torch.device) -> Recording:
        made, model = self._made, self._model
        rehearsal.seed(0, device)
        with ExitStack() as undo:
            undo.enter_context(passes.showing_outputs(model, self._note_output))
            self._follow_collectives(undo)
            made.losses = passes.run(step, model, whole.fresh(batch), self._rehearsal)
        made.draws = None if self._rehearsal.draws else rehearsal.next_draws()
        reshard(model)
        for tensor, weight in self._named():
            weight.gradient = self._gradient(tensor, passes.gradient_of(tensor))
        if optimizer is not None:
            self._step(optimizer)
        self._state.clear_gradients()
        rehearsal.seed(0, device)
        passes.run(step, model, whole.fresh(batch), self._rehearsal)
        reshard(model)
        for tensor, weight in self._named():
            weight.second_gradient = self._gradient(tensor, passes.gradient_of(tensor))
        made.epsilon = self._rehearsal.epsilon
        fetched = sketches.fetch([queued for queued, _ in self._queued])
        for (_, empty), sketch in zip(self._queued, fetched, strict=True):
            empty[:] = sketch
        return made

    def _step(self, optimizer: Any) -> None:
        def note_gradients(inner: Optimizer, *_: Any) -> None:
            for tensor in (each for group in inner.param_groups for each in group["params"]):
                if tensor.grad is not None and id(tensor) in self._weights:
                    self._weights[id(tensor)][1].stepped_gradient = self._gradient(
                        tensor, tensor.grad
                    )

        foreign = any(not weight.name for weight in self._made.weights)
        self._made.wraps_optimizer = self._inner != [optimizer]
        with ExitStack() as undo:
            for inner in self._inner:
                inner.state = optimizing.first_state(inner)
                if foreign or self._made.wraps_optimizer:
                    undo.enter_context(inner.register_step_pre_hook(note_gradients))
            self._state.before_write([tensor for tensor, _ in self._weights.values()])
            with self._rehearsal:
                optimizer.step()
                for tensor, weight in self._named():
                    weight.stepped_value = self._piece(tensor)
                if hasattr(optimizer, "zero_grad"):
                    optimizer.zero_grad()

    def _follow_collectives(self, undo: ExitStack) -> None:
        """Note the modules with several children that make collectives, as those of experts do."""
        for name, module in passes.first_names(self._model).items():
            if name and passes.takes_hooks(module) and len(module._modules) > 1:
                before: list[int] = []

                def enter(*_: Any, before: list[int] = before) -> None:
                    before.append(self._rehearsal.collectives)

                def leave(*_: Any, before: list[int] = before, name: str = name) -> None:
                    if before and before.pop() != self._rehearsal.collectives:
                        self._made.communicating.add(name)

                undo.enter_context(module.register_forward_pre_hook(enter))
                undo.enter_context(module.register_forward_hook(leave))

    def _note_output(self, name: str, tensors: list[Tensor]) -> None:
        call, self._calls[name] = self._calls[name], self._calls[name] + 1
        for position, tensor in enumerate(tensors if call < passes.MAX_CALLS else ()):
            self._rehearsal.note_type(tensor.dtype)
            now = self._rehearsal.operators, id(tensor)
            if self._last is None or self._last[:2] != now:  # Else it is its last child's.
                self._last = (*now, self._piece(tensor))
            pieces = self._made.outputs.setdefault((name, position), [])
            pieces.append(self._last[2]._replace(call=call))

    def _weight(self, tensor: Tensor, name: str) -> Weight:
        if id(tensor) not in self._weights:
            first = sketches.local(tensor).reshape(-1)[:_PEEK].tolist()
            epsilon = rehearsal.epsilon_of(tensor.dtype)
            frozen = not tensor.requires_grad
            weight = Weight(name, self._piece(tensor), epsilon, len(set(first)) < 2, frozen)
            self._weights[id(tensor)] = tensor, weight
            self._made.weights.append(weight)
        return self._weights[id(tensor)][1]

    def _named(self) -> Iterable[tuple[Tensor, Weight]]:
        return (each for each in self._weights.values() if each[1].name)

    def _gradient(self, tensor: Tensor, gradient: Tensor | None) -> Piece | None:
        if gradient is not None and is_dtensor(gradient) and is_dtensor(tensor):
            gradient = gradient.redistribute(placements=tensor.placements)  # type: ignore[attr-defined]
        return None if gradient is None else self._piece(gradient)

    def _piece(self, tensor: Tensor) -> Piece:
        sketch = sketches.empty()
        with passes.unseen(tensor) as numbers:
            self._queued.append((sketches.queue(numbers), sketch))
        shape = tuple(numbers.shape)
        runs = shards.sharding(tensor, shape).runs if is_dtensor(tensor) else None
        return Piece(self._made.rank, shape, sketch, runs=runs)
