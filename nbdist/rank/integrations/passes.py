"""Follows each distributed model's forward and backward passes.

That tells which models a fault has caught in the middle, and lets what healing had to drop raise
when it is used.
"""

import functools
import time
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from nbdist.errors import DistributedError
from nbdist.group import torch_internals
from nbdist.group.ledger import Ledger
from nbdist.group.records import Record
from nbdist.protocol.models import Damage, ModelKey

trained_at = float("-inf")  # When a model last began a forward pass that could be trained on.
_owing: "weakref.WeakSet[Passes]" = weakref.WeakSet()


@torch_internals.not_compiled
class Passes:
    """Follows one model's passes. Their thread writes it, and the main thread between tasks.

    It lives as long as its model, which it does not keep alive.
    """

    def __init__(
        self, model: Any, key: ModelKey, ledger: Ledger, gradients: Callable[[Any], Iterable[Any]]
    ) -> None:
        self.key = key
        self.name = ""
        self.in_forward = self.in_backward = self.evaluating = self.exposed = False
        self.damage = Damage.NONE
        self._model = weakref.ref(model)
        self._ledger = ledger
        self._gradients = gradients
        self._epoch = 0  # Passes from before the last repair are stale.
        self._forward_until = self._backward_until = 0  # The rank's last call by then.
        self._graph_task = -1
        self._count = self._owed = 0
        self._sample: tuple[Callable[[], Tensor | None], int] | None = None
        self._awaited: Callable[[], Any] = lambda: None

    @property
    def count(self) -> int:
        """Backward passes since its gradients were last zeroed, or changed in another way."""
        if self._sample is None or (sampled := self._sample[0]()) is None:
            return 0
        unchanged = sampled._version == self._sample[1] and sampled is self._first_gradient()
        return self._count if unchanged else 0

    @property
    def unfinished_count(self) -> int:
        return self._count + 1 if self.in_backward else self.count

    @property
    def has_trained(self) -> bool:
        return self._graph_task >= 0

    @property
    def awaits_backward(self) -> bool:
        return self._awaited() is not None

    def note_mode(self, training: bool) -> None:
        """Note whether the forward pass that begins could be trained on."""
        global trained_at
        self.evaluating = not (training and torch.is_grad_enabled())
        if not self.evaluating:
            trained_at = time.monotonic()

    def after_forward(self, output: Any, before_hooks: bool = False) -> None:
        """Hooks on the output run before those on its node, which are cheaper."""
        self.in_forward, self._forward_until = False, self._ledger.calls
        if not torch.is_grad_enabled():
            return
        hook = functools.partial(self._before_backward, self._epoch)
        self._awaited = weakref.ref(hook)
        for tensor in (output,) if isinstance(output, Tensor) else tree_leaves(output):
            if isinstance(tensor, Tensor) and (node := tensor.grad_fn) is not None:
                _hook_first(tensor, hook) if before_hooks else node.register_prehook(hook)

    def caught_in(self, record: Record) -> None:
        """Note the damage from a call that cannot complete, if this model made or awaited it."""
        if self.in_backward or record.ticket <= self._backward_until:
            self.damage = Damage.GRADIENTS
        elif self.in_forward or record.ticket <= self._forward_until:
            self.damage = max(self.damage, Damage.PASSES)

    def reset(self, damage: Damage, owed: int) -> None:
        self.damage, self.in_forward, self.in_backward = Damage.NONE, False, False
        if damage >= Damage.PASSES:
            self._epoch, self._awaited = self._epoch + 1, lambda: None
        if damage is Damage.GRADIENTS:
            self._count, self._sample, self._owed = 0, None, max(owed, self._owed, 1)
            _owing.add(self)
            _watch_zero_grad()

    def _before_backward(self, epoch: int, _: Any) -> None:
        if torch.compiler.is_compiling():  # Compiled autograd traces every hook.
            return
        if epoch != self._epoch:
            raise DistributedError(
                f"This forward pass through {self._described()} was dropped when the model was "
                "reset after a fault. Run the forward pass again."
            )
        if (task := torch._C._current_graph_task_id()) not in (self._graph_task, -1):
            self._count, self._graph_task, self.in_backward = self.count, task, True
            self._awaited = lambda: None
            # Twice, to come after DDP's and FSDP's own callbacks, which make calls too.
            queue = torch.autograd.Variable._execution_engine.queue_callback
            queue(lambda: queue(self._after_backward))

    def _after_backward(self) -> None:
        self.in_backward, self._backward_until = False, self._ledger.calls
        self._count += 1
        gradient = self._first_gradient()
        self._sample = None if gradient is None else (weakref.ref(gradient), gradient._version)
        if self._owed:
            self._forgive(1)

    def _forgive(self, passes: int) -> None:
        self._owed = max(0, self._owed - passes)
        if not self._owed:
            _owing.discard(self)

    def _first_gradient(self) -> Tensor | None:
        for each in self._gradients(self._model()):
            if each is not None:
                return each
        return None

    def _has_any(self, parameters: Iterable[Tensor]) -> bool:
        own = set(map(id, model.parameters())) if (model := self._model()) is not None else set()
        return any(id(parameter) in own for parameter in parameters)

    def _described(self) -> str:
        return f"`{self.name}`" if self.name else "a model"


def refuse_dropped_gradients(optimizer: torch.optim.Optimizer) -> None:
    for each in list(_owing) if _owing else ():
        # An output that we cannot see into hides its backward pass, but not the gradient.
        made_up = each._owed == 1 and not each._count and each._first_gradient() is not None
        if not made_up and each._has_any(_parameters(optimizer)):
            raise DistributedError(
                f"The gradients of {each._described()} were dropped after a fault, and this step "
                f"lacks {each._owed} backward pass{'es' if each._owed > 1 else ''}. Run the step's "
                "forward and backward passes again, or call zero_grad() to do without them."
            )


def _hook_first(tensor: Tensor, hook: Callable[[Any], None]) -> None:
    ours = tensor.register_hook(hook).id
    hooks: Any = tensor._backward_hooks
    for other in [key for key in hooks if key != ours]:
        hooks[other] = hooks.pop(other)  # C++ reads the plain dict, which `move_to_end` leaves be.


def _parameters(owner: Any) -> Iterable[Tensor]:
    if isinstance(owner, torch.nn.Module):
        return owner.parameters()
    return (parameter for group in owner.param_groups for parameter in group["params"])


@functools.cache
def _watch_zero_grad() -> None:
    @torch_internals.opaque
    def forgive(owner: Any) -> None:
        for each in list(_owing):
            if each._has_any(_parameters(owner)):
                each._forgive(each._owed)

    def watched(original: Any) -> Any:
        @functools.wraps(original)
        def zero_grad(owner: Any, *args: Any, **kwargs: Any) -> Any:
            if not torch.compiler.is_compiling() and _owing:
                forgive(owner)
            return original(owner, *args, **kwargs)

        return zero_grad

    for kind in (torch.nn.Module, torch.optim.Optimizer):
        kind.zero_grad = watched(kind.zero_grad)  # type: ignore[method-assign]
