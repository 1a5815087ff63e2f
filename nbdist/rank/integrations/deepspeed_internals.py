"""Follows DeepSpeed's engines through their steps. All their private names are here.

An engine keeps half-reduced gradients, and in ZeRO's stage 3 half-gathered weights, in buffers that
it has no way to reset. So one that a fault has caught in a step is not repaired, but refuses to
train on.
"""

import functools
import time
from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType
from typing import Any
from weakref import WeakKeyDictionary

import torch

from nbdist import probes
from nbdist.errors import DistributedError
from nbdist.group.after_import import after_import
from nbdist.group.torch_internals import opaque
from nbdist.protocol.models import DeepSpeedEngine, ModelKey
from nbdist.rank.integrations import models, optimizers, passes, refusals


@dataclass
class _Progress:
    """How far one engine has got in its step. The thread that runs a pass writes it."""

    key: ModelKey
    in_forward: bool = False  # Only where that gathers weights.
    in_backward: bool = False
    in_step: bool = False
    torn: bool = False  # An earlier step never ended.
    backward_ends: int = 0  # Only ever compared between ranks.
    disabled: bool = False

    def refuse_if_disabled(self) -> None:
        if self.disabled:
            raise DistributedError(
                "A fault caught this DeepSpeed engine in the middle of a step, so it would train "
                "on wrong gradients. Build a new model and engine, and load a checkpoint."
            )


_engines: WeakKeyDictionary[Any, _Progress] = WeakKeyDictionary()


def watch() -> None:
    after_import(
        "deepspeed.runtime.engine", functools.partial(probes.DEEPSPEED.run, _watch_engines)
    )


def engines() -> list[Any]:
    return [engine for engine in _engines if not refusals.is_refused(engine)]


def describe(engine: Any, name: str) -> DeepSpeedEngine:
    own = _engines[engine]
    torn = own.torn or own.in_step
    return DeepSpeedEngine(
        own.key,
        name,
        engine.global_steps,
        (engine.micro_steps, own.backward_ends),
        own.in_forward or own.in_backward or torn,
        torn,
        own.disabled,
    )


def key_of(engine: Any) -> ModelKey:
    return _engines[engine].key


def disable(engine: Any) -> None:
    """Stop an engine from training on.

    It can still save a checkpoint, which must not wait for gathers that were cancelled.
    """
    _engines[engine].disabled = True
    if not engine.zero_optimization_partition_weights():
        return
    engine.module.ds_inflight_param_registry.clear()
    for parameter in engine.module.parameters():
        if parameter.ds_status.name == "INFLIGHT":  # Only an available one can be released.
            parameter.ds_status = type(parameter.ds_status).AVAILABLE
    engine.empty_partition_cache()


def _watch_engines(module: ModuleType) -> None:
    kind = module.DeepSpeedEngine
    init = kind.__init__

    @functools.wraps(init)
    def note(engine: Any, *args: Any, **kwargs: Any) -> None:
        init(engine, *args, **kwargs)
        _engines[engine] = own = _Progress(models.next_key("DeepSpeedEngine"))
        if engine.zero_optimization_partition_weights():
            _watch_gathering(engine.module, own)

    kind.__init__ = note
    _wrap(kind, "forward", _forward)
    _wrap(kind, "backward", _backward)
    _wrap(kind, "step", _step)
    # A plain `loss.backward()` goes through these two, in the versions that allow one.
    if hasattr(kind, "_backward_post_hook"):
        _wrap(kind, "_backward_prologue", _begin_backward)
        _wrap(kind, "_backward_epilogue", _end_backward)


def _wrap(
    kind: type, name: str, around: Callable[[Any, _Progress, Callable[[], Any]], Any]
) -> None:
    original = getattr(kind, name)

    @functools.wraps(original)
    def method(engine: Any, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or (own := _engines.get(engine)) is None:
            return original(engine, *args, **kwargs)
        own.refuse_if_disabled()
        return around(engine, own, functools.partial(original, engine, *args, **kwargs))

    setattr(kind, name, method)


def _watch_gathering(model: torch.nn.Module, own: _Progress) -> None:
    """Follow ZeRO's gathers on the model, since `generate` calls it without the engine."""

    @opaque
    def before(*_: Any) -> None:
        own.refuse_if_disabled()
        own.in_forward = True

    @opaque
    def after(*_: Any) -> None:
        own.in_forward = False

    model.register_forward_pre_hook(before, prepend=True)
    model.register_forward_hook(after)


def _forward(engine: Any, own: _Progress, call: Callable[[], Any]) -> Any:
    if engine.module.training and torch.is_grad_enabled():
        passes.trained_at = time.monotonic()
    return call()


def _backward(engine: Any, own: _Progress, call: Callable[[], Any]) -> Any:
    own.in_backward = True
    return _end_backward(engine, own, call)


def _begin_backward(engine: Any, own: _Progress, call: Callable[[], Any]) -> Any:
    own.in_backward = True
    return call()


def _end_backward(engine: Any, own: _Progress, call: Callable[[], Any]) -> Any:
    result = call()
    own.in_backward, own.backward_ends = False, own.backward_ends + 1
    return result


def _step(engine: Any, own: _Progress, call: Callable[[], Any]) -> Any:
    """Count an engine's step as one.

    It steps its optimiser once for each group of parameters, and gathers the weights after.
    """
    optimizer, before = engine.basic_optimizer, engine.global_steps
    if optimizer is None:
        return call()  # It says what is missing.
    own.torn, own.in_step = own.torn or own.in_step, True
    with optimizers.uncounted(optimizer):
        result = call()
    own.in_step = False
    if engine.global_steps != before:
        optimizers.count_step(optimizer)
    return result
