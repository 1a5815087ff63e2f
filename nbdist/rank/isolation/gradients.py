"""Keeps a visit's passes out of the job's gradients, and out of DDP's account of them."""

import sys
import weakref
from collections.abc import Callable, Collection
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_leaves

from nbdist import probes
from nbdist.errors import DistributedError
from nbdist.rank.integrations import optimizers
from nbdist.rank.isolation import patching

_BACK = "The job's gradients are back as they were. Read or use a visit's own in the same cell."


def shield(own: Collection[Module], undo: ExitStack) -> None:
    """Put these modules' gradients back afterwards, if a backward pass has been made."""
    if not own:
        return
    passes = _Passes(own)
    undo.callback(passes.restore)
    undo.callback(setattr, torch.autograd, "backward", passes.torchs_backward)
    torch.autograd.backward = passes.backward
    if probes.ISOLATION.holds():
        patching.wrap([DistributedDataParallel], "forward", passes.forward, undo)


class _Passes:
    """One visit's forward passes through DDP, and its backward passes."""

    def __init__(self, own: Collection[Module]) -> None:
        self.torchs_backward = torch.autograd.backward
        self._replicated = {id(each) for each in own if isinstance(each, DistributedDataParallel)}
        parameters = (each for module in own for each in module._parameters.values())
        self._gradients = [(p, p.grad) for p in parameters if p is not None and p.is_leaf]
        self._copies: list[Tensor | None] | None = None
        self._outputs: dict[int, list[Tensor]] = {}  # Of each model's last pass.
        self._accumulating = self._over = False

    def forward(
        self, original: Callable[..., Any], model: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        """Run a DDP model with no collective, and leave its reducer alone until a backward pass.

        DDP's own forward pass would have the job's next backward pass reduce, on this rank alone.
        """
        if id(model) not in self._replicated:
            return original(model, *args, **kwargs)
        synced, model.require_forward_param_sync = model.require_forward_param_sync, False
        try:
            with torch.no_grad():
                args, kwargs = model._pre_forward(*args, **kwargs)
            output = model.module(*args, **kwargs)
        finally:
            with torch.no_grad():
                model._post_forward(None)
            model.require_forward_param_sync = synced
        if torch.is_grad_enabled() and model.require_backward_grad_sync:
            outputs = [t for t in tree_leaves(output) if isinstance(t, Tensor) and t.grad_fn]
            self._outputs[id(model)] = outputs
            weak = weakref.ref(model)  # An output may be kept for long after its model is dropped.
            for tensor in outputs:
                tensor.register_hook(lambda _: self._prepare_reducer(weak()))
        return output

    def backward(self, *args: Any, **kwargs: Any) -> None:
        if self._copies is None and not optimizers.rehearsing:  # A check keeps them itself.
            self._copies = [g if g is None else g.detach().clone() for _, g in self._gradients]
        outer, self._accumulating = self._accumulating, kwargs.get("inputs") is None
        try:
            self.torchs_backward(*args, **kwargs)
        finally:
            self._accumulating = outer

    def restore(self) -> None:
        gradients, copies = self._gradients, self._copies
        self._gradients, self._copies, self._outputs, self._over = [], [], {}, True
        if copies is None:
            return
        for (parameter, gradient), copy in zip(gradients, copies, strict=True):
            if gradient is not None and copy is not None:
                gradient.data.copy_(copy)
            parameter.grad = gradient
        print(_BACK, file=sys.stderr)

    def _prepare_reducer(self, model: Any) -> None:
        if self._over:
            raise DistributedError(
                "This forward pass through a DDP model was made in an earlier visit, so its "
                "gradients would not be averaged. Make both passes in one cell."
            )
        if self._accumulating and (outputs := self._outputs.pop(id(model), None)) is not None:
            unused = model.find_unused_parameters and not model.static_graph
            model.reducer.prepare_for_forward()
            model.reducer._rebuild_buckets()
            model.reducer.prepare_for_backward(outputs if unused else [])
