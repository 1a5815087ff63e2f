"""Sees a module write to its own weights, which are too large to be copied just in case.

A pass may mask or clamp them, or update a momentum encoder, and `eval()` may merge an adapter.
"""

import re
import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode, handle_torch_function, has_torch_function

from nbdist.rank.isolation.journal import Journal, is_readable

# Such as `mul_`, `__imul__`, and an assignment to an item or to `data`.
_IN_PLACE = re.compile(r".*[^_]_|__(set|setitem|i(add|sub|mul|\w*div|mod|pow|and|x?or|.shift))__")
# Under any mode these leave their fused kernels for evaluation, and give other numbers.
_FUSED = (nn.MultiheadAttention, nn.TransformerEncoder, nn.TransformerEncoderLayer)

_in_mode = ContextVar("in_mode", default=False)


@contextmanager
def watching(modules: Collection[nn.Module], journal: Journal) -> Iterator[None]:
    """Have the journal copy each weight of these modules just before it is first written to."""
    with _Writes(modules, journal), _setting_in_mode(True):
        yield


def call(method: Callable[..., Any], module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """Call a module's method, outside that watch if it would change the result."""
    fused = type(module) in _FUSED and not module.training and method.__name__ == "forward"
    if not (fused and _in_mode.get() and has_torch_function([module])):
        return method(module, *args, **kwargs)
    with _setting_in_mode(False):
        return handle_torch_function(method, [], module, *args, **kwargs)


@contextmanager
def _setting_in_mode(value: bool) -> Iterator[None]:
    token = _in_mode.set(value)
    try:
        yield
    finally:
        _in_mode.reset(token)


class _Writes(TorchFunctionMode):
    """Sees each call of torch's, and tells the journal of those that write to a weight."""

    def __init__(self, modules: Collection[nn.Module], journal: Journal) -> None:
        super().__init__()
        self._journal = journal
        self._by_storage: dict[int, list[Tensor]] = {}  # So a write through a view counts too.
        # The first FSDP moves its weights about in every pass, and keeps track of where they are.
        flat = getattr(sys.modules.get("torch.distributed.fsdp"), "FullyShardedDataParallel", ())
        if not any(isinstance(module, flat) for module in modules):
            for weight in (each for module in modules for each in module._parameters.values()):
                if weight is not None and is_readable(weight):
                    self._by_storage.setdefault(_storage(weight), []).append(weight)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not torch.compiler.is_compiling():
            for target in _targets(getattr(func, "__name__", ""), args, kwargs):
                if isinstance(target, Tensor) and is_readable(target):
                    for weight in self._by_storage.pop(_storage(target), ()):
                        self._journal.watch(weight)
        return func(*args, **kwargs)


def _targets(name: str, args: Any, kwargs: dict[str, Any]) -> Iterator[object]:
    """Give what a call of torch's writes to, as its name and its `out` tell."""
    written = [kwargs.get("out")]
    if name.endswith("_") and _IN_PLACE.fullmatch(name):
        written.append(args[0] if args else kwargs.get("tensor"))  # As `nn.init` passes it.
    for each in written:
        yield from each if isinstance(each, list | tuple) else [each]


def _storage(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
