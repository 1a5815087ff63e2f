"""Reads the weights that data-parallel ranks should share, and notes how their passes went."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import Tensor
from torch.optim import Optimizer

from nbdist.group.ledger import Ledger
from nbdist.group.records import Record
from nbdist.protocol.mistakes import Reduction, Replica, Role, Weight
from nbdist.protocol.reports import Site
from nbdist.rank.integrations import data_parallel, models
from nbdist.rank.mistakes import source
from nbdist.rank.mistakes.outbox import Build, Outbox, checksum
from nbdist.rank.repeats.sampling import is_plain, thinned

_VALUES = 8
_EXCHANGE = re.compile(r"reduce|broadcast|all_gather|send\b|Averager|average_param|LocalSGD")
_FOR_A_LOG = re.compile(r"\(\W*\w*(loss|acc(?!um)|metric|correct|count|tokens)")
_MOVES = r"\.(to|cuda|cpu|half|bfloat16|float|double)\("
_SHARING = ("all_reduce", "reduce", "broadcast", "send", "recv", "all_gather", "all_gather_single")

_Roles = list[tuple[str, Tensor, Role]]
# Each parameter's name, role, shape and number of values; then all their checksums and values.
_Copies = tuple[list[tuple[str, Role, tuple[int, ...], int]], Tensor, Tensor]

_averaged: WeakSet[Any] = WeakSet()  # Models whose weights or gradients travel by the user's calls.


@dataclass
class _Seen:
    """What one cell has seen of one model. It refers to none of the user's objects."""

    name: str
    passed_at: int = -1  # The cell's steps before its last forward pass,
    calls_before: int = 0  # and the rank's calls.
    syncs: bool = True
    looked_at: int | None = None  # The rank's calls, at the last look.
    optimizer: str = "optimizer"
    reduction: Reduction = "reduced"
    largest: torch.Size | None = None  # Of its parameters, once a step has gone unreduced.
    may_average: bool = False
    averaged: bool = False
    postponed: Build | None = None  # Its last look, which counts if it never does average.
    site: Site | None = None
    mended: str = ""
    rates: Sequence[float] = ()
    outside: dict[int, str] = field(default_factory=dict)  # Names, by id.


class Replicas:
    """Follows the data-parallel models of one cell. Main thread only."""

    def __init__(
        self, ledger: Ledger, outbox: Outbox, since: Callable[[int], list[Record]]
    ) -> None:
        """`since` gives the training's calls after the one with that ticket."""
        self._ledger, self._outbox, self._since = ledger, outbox, since
        self._seen: WeakKeyDictionary[Any, _Seen] = WeakKeyDictionary()
        self._unreduced: list[_Seen] = []

    def note_forward(self, model: Any, steps: int) -> None:
        """Note a pass that could be trained on."""
        seen = self._seen.get(model) or self._meet(model)
        seen.passed_at, seen.calls_before = steps, self._ledger.calls
        seen.syncs = vars(model).get("require_backward_grad_sync", True)

    def look(
        self, optimizer: Optimizer, number: int, steps: int, since: int | None, split: bool
    ) -> None:
        """Read the models that an optimiser is about to step.

        It has taken `steps`, and every pass has been seen `since` that step of the cell's. If the
        ranks `split` a pass between them, a large parameter outside the wrapper may be a shard.
        """
        held = {id(p): p for group in optimizer.param_groups for p in group["params"]}
        owned = [(model, self._roles(model, held)) for model, _ in models.everyone()]
        outside = held.keys() - {id(p) for _, roles in owned for _, p, _ in roles}
        for model, roles in owned:
            if not roles or not _should_agree(model):
                continue
            seen = self._seen.get(model) or self._meet(model)
            if seen.looked_at is None:
                seen.optimizer, seen.site = source.name_of(optimizer, "optimizer"), source.here()
            rates = (group.get("lr") for group in optimizer.param_groups)
            seen.rates = [rate for rate in rates if isinstance(rate, float)]
            if since is not None and not models.is_sharded(model):
                self._note_reduction(model, seen, since)
            self._note_averaging(seen)
            seen.looked_at = self._ledger.calls
            others = [p for i, p in held.items() if i in outside and p.grad is not None]
            roles += self._outside(
                seen, optimizer, [p for p in others if p.numel() == 1 or not split]
            )
            self._read(model, seen, roles, (number, steps), steps, final=False)

    def finish(self, steps_of: Callable[[set[int]], tuple[int, Sequence[float]]]) -> None:
        """Read each DDP model that the cell has used. `steps_of` also gives its last rates."""
        for seen in self._unreduced:
            self._note_averaging(seen)
            if seen.postponed and not seen.averaged:  # Its model may have gone with its function.
                self._outbox.post(seen.postponed)
        for model, seen in list(self._seen.items()):
            if seen.averaged:
                _averaged.add(model)
            if not (seen.postponed or models.is_sharded(model)) and _should_agree(model):
                roles = self._roles(model, None)
                steps, rates = steps_of({id(p) for _, p, _ in roles})
                seen.rates = rates or seen.rates
                self._read(model, seen, roles, (), steps, final=True)

    def _meet(self, model: Any) -> _Seen:
        seen = self._seen[model] = _Seen(source.name_of(model, "model"), site=source.here())
        seen.averaged = model in _averaged
        return seen

    def _roles(self, model: Any, held: dict[int, Tensor] | None) -> _Roles:
        """Give the model's parameters that are `held`, or else all that can be trained."""
        if models.is_sharded(model):
            return [("", p, "wrapped") for p in model.parameters() if held and id(p) in held]
        reduced = set(map(id, models.reducers_inputs(model)[0]))
        known = set(map(id, models.replicated_parameters(model)))
        return [
            (name, p, "wrapped" if id(p) in reduced else "thawed" if id(p) in known else "added")
            for name, p in model.module.named_parameters()
            if p.requires_grad and (held is None or id(p) in held)
        ]

    def _outside(self, seen: _Seen, optimizer: Optimizer, others: list[Tensor]) -> _Roles:
        if any(id(p) not in seen.outside for p in others):
            places = {
                id(p): f'{seen.optimizer}.param_groups[{number}]["params"][{place}]'
                for number, group in enumerate(optimizer.param_groups)
                for place, p in enumerate(group["params"])
            }
            for p, name in zip(others, source.names_of(others), strict=True):
                seen.outside[id(p)] = name or places[id(p)]
        return [(seen.outside[id(p)], p, "outside") for p in others]

    def _note_reduction(self, model: Any, seen: _Seen, since: int) -> None:
        """Note why DDP has not averaged this step's gradients, if it has not."""
        if seen.reduction == "reduced" and any(p.grad is not None for p in model.parameters()):
            log = model.process_group.dispatcher.log
            if seen.passed_at < since:
                seen.reduction = "bypassed"
                inner = source.name_of(model.module, "")
                call = r"(\.module(\.forward)?\()" + (rf"|(?<![\w.]){inner}\(" if inner else "")
                if site := source.nearest(call):
                    mended = re.sub(call, lambda m: "(" if m[1] else f"{seen.name}(", site.source)
                    seen.site, seen.mended = site, mended
            elif not seen.syncs:
                seen.reduction = "no_sync"
                seen.site = source.nearest(r"no_sync|require_backward_grad_sync") or seen.site
            elif not any(r.log is log and r.in_backward for r in self._since(seen.calls_before)):
                seen.reduction = "unhooked"
                wrapper = rf"(\b{seen.name}(\.module)?|(DDP|Parallel)\(.*\))"
                seen.site = source.nearest(wrapper + _MOVES) or seen.site
            if seen.reduction != "reduced":
                lines = filter(_EXCHANGE.search, source.reachable_lines())
                seen.may_average = not all(map(_FOR_A_LOG.search, lines))
                seen.largest = max(models.reducers_inputs(model)[0], key=torch.numel).shape
                self._unreduced.append(seen)

    def _note_averaging(self, seen: _Seen) -> None:
        """Look for a call that could carry the largest parameter, as local SGD's do."""
        if seen.largest is None or seen.looked_at is None or seen.averaged:
            return
        for record in self._since(seen.looked_at):
            if record.signature.name in _SHARING and not record.by_model():
                for shape in record.signature.shapes:
                    is_flat = len(shape) == 1 and shape[0] >= seen.largest.numel()
                    seen.averaged |= is_flat or shape == seen.largest

    def _read(
        self,
        model: Any,
        seen: _Seen,
        roles: _Roles,
        key: tuple[int, ...],
        steps: int,
        final: bool,
    ) -> None:
        if seen.reduction != "reduced" and seen.averaged:
            return
        sharded, group = models.is_sharded(model), data_parallel.group_of(model)
        ignored = getattr(model, "parameters_to_ignore", ())
        by_device: dict[torch.device, _Roles] = {}
        for name, parameter, role in roles:
            tensor = parameter.detach()
            if name and name not in ignored and is_plain(tensor) and tensor.numel():
                by_device.setdefault(tensor.device, []).append((name, tensor, role))
        if not by_device:
            return
        parts = [self._copies(own) for own in by_device.values()]
        # Equal counts of calls show that no rank is ahead, as one that has joined would be.
        identity = models.key_of(model)
        world = group.dispatcher.world
        moment = identity, *key, world.generation, group.dispatcher.log.issued
        replica = Replica(
            moment, group.spec.ranks, group.size() == world.size, identity,
            seen.name, sharded, seen.optimizer, steps, final, {}, seen.rates, seen.reduction,
            seen.may_average, seen.site, seen.mended,
        )  # fmt: skip

        def build(**changes: Any) -> Replica:
            return replica._replace(weights=dict(_weights(parts)), **changes)

        self._outbox.post(build)
        if seen.may_average and steps:
            seen.postponed = partial(build, key=(moment, "again"), final=True)

    def _copies(self, own: _Roles) -> _Copies:
        values = [_some_values(tensor) for _, tensor, _ in own]
        return (
            [(n, r, tuple(t.shape), v.numel()) for (n, t, r), v in zip(own, values, strict=True)],
            self._outbox.copy(torch.stack([checksum(tensor) for _, tensor, _ in own])),
            self._outbox.copy(torch.cat(values)),
        )


def _weights(parts: list[_Copies]) -> Iterator[tuple[str, Weight]]:
    for described, checksums, values in parts:
        numbers, at = values.tolist(), 0
        for (name, role, shape, count), total in zip(described, checksums.tolist(), strict=True):
            yield name, Weight(role, shape, total, numbers[at : at + count])
            at += count


def _some_values(tensor: Tensor) -> Tensor:
    count = min(_VALUES, tensor.numel())
    if not tensor.is_contiguous():
        return thinned(tensor).flatten()[:count]
    return tensor.as_strided((count,), ((tensor.numel() - 1) // max(1, count - 1),))


def _should_agree(model: Any) -> bool:
    """A communication hook of the user's, or that of local SGD, may let replicas part."""
    group = data_parallel.group_of(model)
    return group is not None and group.size() > 1 and not data_parallel.has_own_hook(model)
