"""Compares autograd's graph with the optimisers, and with the calls that cut it."""

import gc
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

import torch
from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer

from nbdist.frames import site_of
from nbdist.group.calls import Call
from nbdist.group.records import Record
from nbdist.protocol.mistakes import CutGraph, StaleOptimizer
from nbdist.protocol.reports import Site
from nbdist.rank.integrations import models, optimizers
from nbdist.rank.mistakes import source
from nbdist.rank.mistakes.outbox import Build, Outbox, checksum
from nbdist.rank.repeats.sampling import is_plain
from nbdist.rank.state import names

_MAX_CUTS = 4
# These leave their tensor its graph, and their backward pass the identity, which can be right.
_IN_PLACE = ("all_reduce", "broadcast", "reduce")
_OPERANDS = ("self", "other", "mat1", "mat2", "input", "target")

Leaves = WeakValueDictionary[int, Tensor]


@dataclass
class _Cut:
    """A call whose input had a graph."""

    call: str
    site: Site
    leaves: Leaves
    outputs: list[Tensor]  # Until the backward pass.


class Graphs:
    """Follows the graphs of a few steps. Main thread only."""

    def __init__(self, outbox: Outbox) -> None:
        self._outbox = outbox
        self._cuts: dict[Site, _Cut] = {}
        self._constants: list[Build] = []  # They wait for a step, which may show worse.
        self._used = Leaves()  # By the backward passes, once an optimiser is suspect.
        self._suspects: WeakKeyDictionary[Optimizer, bool] = WeakKeyDictionary()  # Or judged.

    def note_call(self, call: Call, record: Record) -> None:
        if call.name in _IN_PLACE or record.code is None or not torch.is_grad_enabled():
            return
        nodes = [tensor.grad_fn for tensor in call.inputs if tensor.grad_fn is not None]
        if nodes and len(self._cuts) < _MAX_CUTS:
            site = site_of(record.code, record.line)
            name = call.signature.label or call.name
            self._cuts[site] = _Cut(name, site, Leaves(_leaves(nodes)), list(call.outputs))

    def note_backward(self, roots: Sequence[Any]) -> None:
        nodes = [root.grad_fn for root in roots if isinstance(root, Tensor)]
        if any(self._suspects.values()):
            self._used.update(_leaves(nodes))
        for cut in self._cuts.values():
            outputs, cut.outputs = [each.detach() for each in cut.outputs], []
            if outputs and all(map(is_plain, outputs)):
                self._find_constant(cut, outputs, nodes)

    def before_step(self, optimizer: Optimizer) -> None:
        held = [p for group in optimizer.param_groups for p in group["params"] if p.requires_grad]
        starved = [p for p in held if p.grad is None]
        for cut in self._cuts.values():
            cut.outputs = []
            if own := [p for p in starved if id(p) in cut.leaves]:
                self._outbox.tell(CutGraph(cut.call, source.names_of(own), cut.site))
                return
        if optimizer not in self._suspects:
            if starved or (held and id(held[0]) in optimizers.spent_gradients()):
                self._suspects[optimizer] = True
        elif self._suspects[optimizer] and self._used:
            self._suspects[optimizer] = False
            spent = optimizers.spent_gradients()
            idle = [p for p in held if p.grad is None or id(p) in spent]
            self._find_stale(optimizer, held, [p for p in idle if id(p) not in self._used])

    def after_step(self) -> None:
        """Report the results that were constants, and forget the cuts that starve nothing."""
        while self._constants:
            self._outbox.post(self._constants.pop())
        self._cuts = {
            site: cut
            for site, cut in self._cuts.items()
            if any(leaf.grad is None for leaf in cut.leaves.values())
        }

    def _find_constant(self, cut: _Cut, outputs: list[Tensor], nodes: list[Any]) -> None:
        """Look for the call's result among the operands of the loss that have no gradient.

        A checksum ignores order, so it knows the result after a `cat` or a transpose too.
        """
        size, kind = sum(each.numel() for each in outputs), outputs[0].dtype
        found = [t for t in _constants(nodes) if t.numel() == size > 1 and t.dtype == kind]
        if not found:
            return
        parts = torch.stack([checksum(each) for each in outputs])
        sums = torch.stack([parts.sum(dtype=parts.dtype), *map(checksum, found)])
        copy, finding = self._outbox.copy(sums), CutGraph(cut.call, (), cut.site)
        self._constants.append(lambda: finding if copy[0] and copy[0] in copy[1:] else None)

    def _find_stale(self, optimizer: Optimizer, held: list[Tensor], idle: list[Tensor]) -> None:
        """Report idle parameters, unless they are only a part of the model that goes unused."""
        shards = [p for module in models.sharded_modules() for p in module.parameters()]
        trained = {id(p): p for p in (*self._used.values(), *shards) if p.grad is not None}
        for each in (*held, *_held_by(optimizers.histories)):
            trained.pop(id(each), None)
        if not idle or not any(isinstance(p, torch.nn.Parameter) for p in trained.values()):
            return
        alive = [each for each in gc.get_objects() if issubclass(type(each), Module | Optimizer)]
        modules = [each for each in alive if isinstance(each, Module)]
        in_use = {id(p) for m in modules for p in vars(m).get("_parameters", {}).values()}
        taken = set(map(id, _held_by(each for each in alive if isinstance(each, Optimizer))))
        orphans = [p for i, p in trained.items() if i in in_use and i not in taken]
        loose = [p for p in idle if id(p) not in in_use and isinstance(p, torch.nn.Parameter)]
        is_copy = len(idle) == len(held) and not _shapes(idle) - _shapes(orphans)
        stale = len(idle) if is_copy else sum(not source.name_of(p, "") for p in loose)
        if stale and orphans:
            own = sorted(filter(None, source.names_of(orphans)))
            kind = type(names.unwrapped(optimizer))
            self._outbox.tell(
                StaleOptimizer(
                    source.name_of(optimizer, "optimizer"),
                    f"torch.optim.{kind.__name__}" if hasattr(torch.optim, kind.__name__) else "",
                    stale,
                    len(held),
                    own,
                    own[0].partition(".")[0].partition("[")[0] if own else "model",
                    not set(map(id, shards)).isdisjoint(map(id, orphans)),
                    source.here(),
                )
            )


def _nodes(roots: Iterable[Any]) -> Iterator[Any]:
    stack = [root for root in roots if root is not None]
    seen = set(stack)
    while stack:
        yield (node := stack.pop())
        for child, _ in node.next_functions:
            if child is not None and child not in seen:
                seen.add(child)
                stack.append(child)


def _leaves(roots: Iterable[Any]) -> dict[int, Tensor]:
    leaves = (node.variable for node in _nodes(roots) if node.name().endswith("AccumulateGrad"))
    return {id(leaf): leaf for leaf in leaves}


def _constants(roots: Iterable[Any]) -> Iterator[Tensor]:
    """Give the saved operands that need no gradient. One behind a hook is left packed."""
    for node in _nodes(roots):
        for name in _OPERANDS:
            saved = getattr(node, f"_raw_saved_{name}", None)
            if saved is not None and getattr(saved, "unpack_hook", True) is None:
                tensor = getattr(node, f"_saved_{name}")
                if is_plain(tensor) and not tensor.requires_grad:
                    yield tensor


def _held_by(every: Iterable[Optimizer]) -> list[Tensor]:
    groups = [group for each in every for group in vars(each).get("param_groups", ())]
    return [parameter for group in groups for parameter in group["params"]]


def _shapes(tensors: Iterable[Tensor]) -> Counter[torch.Size]:
    return Counter(tensor.shape for tensor in tensors)
