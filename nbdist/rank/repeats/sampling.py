"""Samples a step's batch, rates and loss, from code that tells us nothing.

The batch is what the step's first model is called with, and the loss is what its last backward
pass starts from. A GPU's numbers are copied when its stream gets there, and nothing waits for that.
"""

import inspect
import math
import sys
import zlib
from array import array
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from threading import get_ident
from time import perf_counter
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.nn import Module

from nbdist import probes
from nbdist.group.torch_internals import not_compiled
from nbdist.rank.integrations.wrapping import Wrappers
from nbdist.rank.repeats.ring import Digest
from nbdist.serialization.sharded import is_dtensor

_MAX_TENSORS, _MAX_ELEMENTS, _MAX_ITEMS, _MAX_DEPTH = 4, 512, 16, 4
_MAX_EVENTS, _EVENT_SECONDS = 50_000, 5e-7  # The calls and returns before a model's.
_HALVES = (torch.float16, torch.bfloat16)
# By how much of itself a loss may differ between two runs: on a CPU, on a GPU, and in 16 bits.
_CPU_NOISE, _GPU_NOISE, _HALF_NOISE = 1e-5, 2e-3, 2e-2


@not_compiled
@dataclass
class Sample:
    """What has been seen of one step so far. Its tensors are small copies, on the host."""

    batch: list[Tensor] | None = None
    rates: list[float] = field(default_factory=list)
    loss: Tensor | None = None
    noise: float = _CPU_NOISE
    seconds: float = 0.0  # What taking it has cost.
    copies: list[torch.cuda.Event] = field(default_factory=list)

    def is_ready(self) -> bool:
        return all(copy.query() for copy in self.copies)

    def digest(self) -> Digest:
        batch = 0 if self.batch else -1
        for tensor in self.batch or ():
            batch = zlib.crc32(tensor.view(-1).view(torch.uint8).numpy().data, batch)
        rates = zlib.crc32(array("d", self.rates)) if self.rates else -1
        loss = 0.0 if self.loss is None else self.loss.item()
        return Digest(batch, rates, self.rates[0] if self.rates else 0, self.loss is not None, loss)

    def note_rates(self, optimizer: torch.optim.Optimizer) -> None:
        for rate in (group.get("lr") for group in optimizer.param_groups):
            if isinstance(rate, int | float) or (isinstance(rate, Tensor) and rate.is_cpu):
                with suppress(RuntimeError, ValueError):
                    self.rates.append(float(rate))

    def note_batch(self, module: Module, inputs: Any) -> None:
        weight = next(Module.parameters(module), None)
        if weight is None:  # A data set's transform, say.
            return
        tensors = islice(tensors_in(inputs), _MAX_TENSORS)
        self.batch = [self._copy(thinned(each)) for each in tensors]
        if weight.dtype in _HALVES or torch.is_autocast_enabled(
            "cuda" if weight.is_cuda else "cpu"
        ):
            self.noise = _HALF_NOISE

    def note_loss(self, roots: Any) -> None:
        loss = roots[0].detach()
        loss = loss.to_local() if is_dtensor(loss) else loss
        if is_plain(loss) and loss.numel() == 1 and loss.is_floating_point():
            self.loss = self._copy(loss)
            noise = _CPU_NOISE if loss.is_cpu else _GPU_NOISE
            self.noise = max(self.noise, _HALF_NOISE if loss.dtype in _HALVES else noise)

    def _copy(self, tensor: Tensor) -> Tensor:
        if tensor.is_cpu:
            return tensor.clone(memory_format=torch.contiguous_format)
        copy = tensor.to("cpu", non_blocking=True, memory_format=torch.contiguous_format)
        self.copies.append(torch.cuda.current_stream(tensor.device).record_event())
        return copy


@not_compiled
class Sampler:
    """Fills in a step's sample, from the passes of the thread that made it.

    It finds the batch with `sys.setprofile`, which it holds only until the model is called. That
    costs other steps nothing, and torch.compile would compile again for a hook or a wrapper.
    """

    def __init__(self) -> None:
        self.sample: Sample | None = None
        self._wrappers = Wrappers()
        self._thread = get_ident()
        self._call = inspect.unwrap(Module.__call__).__code__
        self._events = 0

    def install(self) -> None:
        probes.REPEATS.run(self._wrappers.add, torch.autograd, "_engine_run_backward", self._wrap)

    def remove(self) -> None:
        self._wrappers.remove()

    def begin(self) -> None:
        self.sample, self._events = Sample(), 0
        if sys.getprofile() is None and probes.REPEATS.failure is None:
            sys.setprofile(self._watch)

    def take(self) -> Sample | None:
        sample, self.sample = self.sample, None
        if sample is not None:
            self._unwatch()
            sample.seconds += self._events * _EVENT_SECONDS
        return sample

    def _watch(self, frame: FrameType, event: str, _: Any) -> None:
        self._events += 1
        if frame.f_code is self._call and event == "call" and torch.is_grad_enabled():
            module, *inputs = (frame.f_locals[name] for name in self._call.co_varnames[:3])
            self._note(Sample.note_batch, module, inputs)
            if self.sample is None or self.sample.batch is not None:
                self._unwatch()
        elif self._events > _MAX_EVENTS:
            self._unwatch()

    def _unwatch(self) -> None:
        if sys.getprofile() == self._watch:
            sys.setprofile(None)

    def _wrap(self, original: Any) -> Any:
        def run_backward(*args: Any, **kwargs: Any) -> Any:
            if not is_dynamo_compiling() and self.sample and args and get_ident() == self._thread:
                self._unwatch()
                self._note(Sample.note_loss, args[0])
            return original(*args, **kwargs)

        return run_backward

    def _note(self, method: Callable[..., None], *values: Any) -> None:
        if self.sample is None or torch.compiler.is_compiling() or torch.jit.is_tracing():
            return
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            return
        began = perf_counter()
        with suppress(Exception):  # Such as a mapping that cannot be read.
            method(self.sample, *values)
        self.sample.seconds += perf_counter() - began


def is_plain(value: Any) -> bool:
    """Say whether it is an ordinary tensor, whose elements can be copied."""
    return (
        type(value) is Tensor
        and (value.is_cpu or value.is_cuda)
        and value.layout is torch.strided
        and not (value.is_nested or value.is_quantized or value.is_complex())
        and not torch._C._functorch.is_functorch_wrapped_tensor(value)
    )


def tensors_in(value: Any, depth: int = _MAX_DEPTH) -> Iterator[Tensor]:
    """Give the tensors in some inputs, but for those that a model has computed."""
    if isinstance(value, Tensor):
        if is_plain(value) and value.grad_fn is None and value.numel():
            yield value.detach()
    elif depth and isinstance(value, tuple | list | Mapping):
        if isinstance(value, Mapping):  # A set may have given the order of its keys.
            value = [value[key] for key in sorted(islice(value, _MAX_ITEMS), key=str)]
        for item in value[:_MAX_ITEMS]:
            yield from tensors_in(item, depth - 1)


def thinned(tensor: Tensor) -> Tensor:
    """Give a view of at most so many elements, which has some of each row where it can."""
    if tensor.numel() <= _MAX_ELEMENTS:
        return tensor
    room, steps = _MAX_ELEMENTS, []
    for side in tensor.shape:
        steps.append(math.ceil(side / min(side, room, 64)))
        room //= math.ceil(side / steps[-1])
    return tensor[tuple(slice(step // 2, None, step) for step in steps)]
