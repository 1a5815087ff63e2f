"""Lets a check train a model and its optimiser, and then puts everything back."""

from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from types import FunctionType, ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from nbdist.rank.isolation import GENERATORS, modules, rewind_afterwards
from nbdist.rank.isolation.journal import Journal, is_readable
from nbdist.serialization import references
from nbdist.serialization.sharded import is_dtensor

_DEPTH = 5  # From a wrapper to its manager, that one's list, a bucket in it, and its tensor.
_MAX_ITEMS = 10_000
_NOT_THE_USERS = ("torch", "nbdist", "builtins", "logging", "threading")


class Kept:
    """A model whose gradients are set aside, and whose tensors are copied when first written to."""

    def __init__(self, model: Module, others: Iterable[Tensor], journal: Journal) -> None:
        self._journal = journal
        self._weights = [*model.parameters(), *others]
        self._by_storage: dict[int, list[Tensor]] = defaultdict(list)
        # These are views of a buffer that something else reads, so they must stay.
        self._views = [(p, p.grad) for p in self._weights if p.is_leaf and _is_view(p.grad)]
        self.guard(view for _, view in self._views if view is not None)

    def guard(self, tensors: Iterable[Tensor]) -> None:
        for tensor in map(_storing, tensors):
            if is_readable(tensor):
                self._by_storage[tensor.untyped_storage().data_ptr()].append(tensor)

    def before_write(self, target: Any) -> None:
        for each in target if isinstance(target, list | tuple) else [target]:
            if isinstance(each, list | tuple):
                self.before_write(each)
            elif isinstance(each, Tensor) and is_readable(each := _storing(each)):
                for tensor in self._by_storage.pop(each.untyped_storage().data_ptr(), ()):
                    self._journal.watch(tensor)

    def clear_gradients(self) -> None:
        for weight in self._weights:
            if weight.is_leaf:
                weight.grad = None
        for weight, view in self._views:
            weight.grad = view
        sums = (getattr(weight, "main_grad", None) for weight in self._weights)  # Megatron's.
        for each in [*(view for _, view in self._views), *sums]:
            if each is not None:
                self.before_write(each)
                each.detach().zero_()


@contextmanager
def kept(model: Module, optimizer: object = None) -> Iterator[Kept]:
    """Clear the gradients, and afterwards put back all that the model and optimiser lead to.

    Only a write under a `Rehearsal` that reports to `before_write` is seen.
    """
    everything = modules.all_parts([model]).values()
    # DDP's attributes go with its reducer's state, but for one flag and the state of its hooks.
    wrappers = [each for each in everything if isinstance(each, DistributedDataParallel)]
    parts = [each for each in everything if not isinstance(each, DistributedDataParallel)]
    hooks = [references.own_dict(state) for each in wrappers for _, state in each._comm_hooks]
    holders = list(modules.holders(parts))
    weights = list(model.parameters())
    found = list(reachable([*map(vars, parts), *map(vars, weights), *hooks, optimizer]))
    known = set(map(id, weights))
    others = [p for p in parameters_of(found) if id(p) not in known]
    holders += [each for each in found if isinstance(each, dict | list | set | deque)]
    tensors = [*weights, *others, *(each for each in found if isinstance(each, Tensor))]
    journal = Journal()
    with ExitStack() as undo:
        undo.callback(_put_back, [(p, _data(p), p.grad) for p in [*weights, *others] if p.is_leaf])
        undo.enter_context(journal.call(holders, undone=True))
        for each in found:
            rewind_afterwards(each, undo)
        for each in wrappers:
            flag = "require_forward_param_sync"
            undo.callback(setattr, each, flag, getattr(each, flag))
        state = Kept(model, others, journal)
        state.guard(tensors)
        state.clear_gradients()
        yield state


def reachable(roots: Iterable[object]) -> Iterator[Any]:
    """Yield what these lead to, through containers, optimisers and the user's own objects."""
    level, seen = list(roots), set()
    for _ in range(_DEPTH + 1):
        deeper: list[object] = []
        for value in level:
            if id(value) in seen or type(value) in references.SCALARS:
                continue
            seen.add(id(value))
            if isinstance(value, dict | list | tuple | set | deque):
                if 0 < len(value) <= _MAX_ITEMS:
                    deeper += _items(value)
                    yield value
            elif isinstance(value, (Tensor, *GENERATORS)):
                yield value
            elif _is_users(value) and (own := references.own_dict(value)) is not None:
                deeper += _items(own)
                yield from (value, own)
        level = deeper


def parameters_of(values: Iterable[object]) -> list[Tensor]:
    """Give the tensors that the optimisers among these hold, each once."""
    optimizers = (each for each in values if isinstance(each, Optimizer))
    groups = (group for each in optimizers for group in each.param_groups)
    return list({id(p): p for group in groups for p in group["params"]}.values())


def _items(container: Any) -> Iterable[object]:
    if not isinstance(container, dict):
        return container
    return (item for key, item in container.items() if not (type(key) is str and _is_torchs(key)))


def _is_torchs(attribute: str) -> bool:
    return attribute.endswith("_hooks") or attribute in ("_modules", "_parameters", "_buffers")


def _is_users(value: object) -> bool:
    if isinstance(value, Optimizer):
        return True
    library = type(value).__module__.partition(".")[0]
    code = Module | ModuleType | FunctionType | type
    return library not in _NOT_THE_USERS and not isinstance(value, code)


def _is_view(gradient: Tensor | None) -> bool:
    if gradient is None or not is_readable(gradient):
        return False
    return gradient.untyped_storage().nbytes() > gradient.nbytes or gradient._is_view()


def _storing(tensor: Any) -> Tensor:
    return tensor._local_tensor if is_dtensor(tensor) else tensor


def _data(weight: Tensor) -> Tensor | None:
    return weight.data if is_readable(weight) else None


def _put_back(weights: list[tuple[Tensor, Tensor | None, Tensor | None]]) -> None:
    with torch.no_grad():
        for weight, data, gradient in weights:
            if data is not None and not weight.is_set_to(data):
                weight.data = data
            weight.grad = gradient
