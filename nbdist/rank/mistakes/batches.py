"""Samples what a data-parallel model is given, and the noise that is drawn for it."""

import re
import sys
import zlib
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from types import FrameType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nbdist.group.calls import Call
from nbdist.group.records import Record
from nbdist.group.torch_internals import in_backward, not_compiled
from nbdist.protocol.mistakes import Batches, Input, Pass
from nbdist.protocol.reports import Site
from nbdist.rank.integrations import data_parallel, models
from nbdist.rank.mistakes import source
from nbdist.rank.mistakes.outbox import Outbox, checksum
from nbdist.rank.repeats.sampling import is_plain, tensors_in, thinned

_MAX_MODELS, _MAX_INPUTS, _MAX_EVENTS = 4, 6, 20_000
_SCALAR_BYTES = 64  # A call that is no larger carries a loss or a count.
_GAUSSIAN = {"randn", "randn_like", "normal", "normal_"}
_SHAPED_LIKE = re.compile(r"randn_like|randn\(.*\.(shape|size)")
# One process too would draw one sample of a weight's noise for the whole batch.
_FOR_WEIGHTS = re.compile(
    r"(?i)weight|bias|param|\b[wbp]\b|\b[wb]_|_like\(self\.|\.data\b|\.grad\b"
)


@dataclass
class _Sample:
    """One tensor, as copies on the host."""

    name: str
    shape: tuple[int, ...]
    offset: int
    checksum: Tensor
    values: Tensor

    def read(self) -> Input:
        values = self.values.double().numpy().ravel()
        distinct = len(np.unique(values))
        varied = distinct > 3 or distinct == len(values) > 1 or (distinct > 1 and len(values) > 31)
        rows = self.values.double().numpy().reshape(-1, self.values.shape[-1] if self.shape else 1)
        ordered = bool((rows[:, 1:] >= rows[:, :-1]).all())
        digest = zlib.crc32(values.data, int(self.checksum) % 2**32)
        return Input(self.name, self.shape, digest, self.offset, varied, ordered)


@dataclass
class _Pass:
    inputs: list[_Sample]
    generators: int = 0
    drew_before: bool = False
    drew_inside: bool = False
    loss: Tensor | None = None
    noise: Site | None = None
    noise_inside: bool = False

    def read(self) -> Pass:
        return Pass(
            [each.read() for each in self.inputs],
            None if self.loss is None else self.loss.item(),
            self.generators, self.drew_before, self.drew_inside, self.noise, self.noise_inside,
        )  # fmt: skip


@dataclass
class _Series:
    """One model's passes, one for each step."""

    ranks: Sequence[int]
    name: str
    site: Site | None
    passes: list[_Pass] = field(default_factory=list)
    split: bool = False  # Its ranks exchange activations, so they may share a batch on purpose.

    def overlaps(self, ranks: Sequence[int]) -> bool:
        return len(set(ranks).intersection(self.ranks)) > 1


@not_compiled
class BatchSampler:
    """Follows a few steps. Calls come from autograd's threads too, while the main one waits."""

    def __init__(self, outbox: Outbox, device: torch.device, number: int) -> None:
        """`number` tells it from the cell's others."""
        self.split = False  # The ranks have exchanged more than gradients and scalars.
        self._outbox, self._device, self._number = outbox, device, number
        self._series: dict[Hashable, _Series] = {}
        self._sampled: set[Hashable] = set()  # In this step.
        self._forward: list[tuple[_Series, _Pass]] = []  # Those that await their backward pass.
        self._generators: int | None = None  # After the last step.
        self._after_backward = False
        self._reduced: dict[str, tuple[Sequence[int], int, list[_Sample]]] = {}  # By group.
        self._listens = 2  # So many more steps may be profiled, if any draws random numbers.
        self._events = self._before_draw = 0
        self._noise: tuple[Site | None, bool] = None, False

    def note_forward(self, model: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        key, group = models.key_of(model), data_parallel.group_of(model)
        if key in self._sampled or group is None or group.size() == 1:
            return
        self._sampled.add(key)
        if key not in self._series and len(self._series) < _MAX_MODELS:
            name = source.name_of(model, "model")
            self._series[key] = _Series(group.spec.ranks, name, source.here())
        if series := self._series.get(key):
            inputs = [self._sample(*each) for each in islice(_named(args, kwargs), _MAX_INPUTS)]
            generators = self._digest_generators()
            one = _Pass(inputs, generators, self._generators not in (None, generators))
            self._forward.append((series, one))
            self._after_backward = False

    def note_backward(self, roots: Sequence[Any]) -> None:
        self.stop_listening()
        forward, self._forward, self._after_backward = self._forward, [], True
        if not forward:
            return
        loss = roots[0].detach() if isinstance(roots[0], Tensor) else None
        copy = self._outbox.copy(loss) if is_plain(loss) and loss.numel() == 1 else None  # type: ignore
        generators = self._digest_generators()
        for series, one in forward:
            one.loss, one.drew_inside = copy, generators != one.generators
            one.noise, one.noise_inside = self._noise
            series.passes.append(one)
        self._noise = None, False

    def note_call(self, call: Call, record: Record) -> None:
        is_fsdps = call.name in ("all_gather_single", "reduce_scatter_single") and record.by_model()
        if call.name == "barrier" or (is_fsdps and models.sharded_modules()):
            return
        ranks = record.log.ranks
        if self._after_backward or in_backward():
            if call.name == "all_reduce" and not self._sampled:
                _, nbytes, samples = self._reduced.get(record.log.name, (ranks, 0, []))
                tensor = call.inputs[0].detach()
                if len(samples) < 2 and is_plain(tensor) and tensor.numel() > 1:
                    samples.append(self._sample("", tensor))
                self._reduced[record.log.name] = ranks, nbytes + call.nbytes, samples
        elif call.name != "broadcast":  # As of DDP's buffers.
            is_scalar = call.name == "all_reduce" and call.nbytes <= _SCALAR_BYTES
            self.split |= call.nbytes > _SCALAR_BYTES
            for series, one in (each for each in self._forward if each[0].overlaps(ranks)):
                # Parts of one loss would differ, unlike a loss that is only logged.
                if is_scalar and is_plain(tensor := call.inputs[0].detach()) and tensor.numel():
                    one.inputs.append(self._sample("", tensor))
                else:
                    series.split = True

    def before_step(self, optimizer: torch.optim.Optimizer) -> None:
        """Keep this step's samples of gradients, if the user's own calls have averaged them all."""
        reduced, self._reduced = self._reduced, {}
        if not reduced or self._generators is None:  # Else its forward pass went unseen.
            return
        held = [p for group in optimizer.param_groups for p in group["params"]]
        wanted = sum(p.nbytes for p in held if p.grad is not None)
        for name, (ranks, nbytes, samples) in reduced.items():
            if 0 < wanted <= nbytes < 2 * wanted:
                series = self._series.setdefault(name, _Series(ranks, "", source.here()))
                generators = self._digest_generators()
                series.passes.append(_Pass(samples, generators, generators != self._generators))
                series.split |= self.split

    def after_step(self) -> None:
        self._sampled, self._forward, self._after_backward = set(), [], False
        earlier, self._generators = self._generators, self._digest_generators()
        passes = [one for series in self._series.values() for one in series.passes if series.name]
        drew = earlier not in (None, self._generators) or any(p.drew_inside for p in passes)
        if passes and drew and self._listens and sys.getprofile() is None:
            self._listens, self._events = self._listens - 1, 0
            sys.setprofile(self._listen)

    def stop_listening(self) -> None:
        if sys.getprofile() == self._listen:
            sys.setprofile(None)

    def report(self) -> None:
        for key, series in self._series.items():
            if len(series.passes) > 1 and not series.split:
                self._post((key, self._number), series)

    def _post(self, key: Hashable, series: _Series) -> None:
        def build() -> Batches:
            passes = [one.read() for one in series.passes]
            return Batches(key, series.ranks, series.name, passes, series.site)

        self._outbox.post(build)

    def _listen(self, frame: FrameType, event: str, function: Any) -> None:
        """Find a line that draws noise. To wrap torch's functions would make it compile again."""
        self._events += 1
        if self._events > _MAX_EVENTS:
            self.stop_listening()
        elif event == "c_call" and getattr(function, "__name__", "") in _GAUSSIAN:
            self._before_draw = self._digest_generators() if _is_eager_pass() else 0
        elif event == "c_return" and self._before_draw:
            before, self._before_draw, site = self._before_draw, 0, source.here()
            if site and before != self._digest_generators():
                # Outside a model, a draw of any other shape may be of all the ranks' data.
                fits = self._forward or _SHAPED_LIKE.search(site.source)
                if fits and not _FOR_WEIGHTS.search(site.source):
                    self._noise = site, bool(self._forward)
                    self.stop_listening()

    def _sample(self, name: str, tensor: Tensor) -> _Sample:
        copies = self._outbox.copy(checksum(tensor)), self._outbox.copy(thinned(tensor))
        return _Sample(name, tuple(tensor.shape), int(tensor.storage_offset()), *copies)

    def _digest_generators(self) -> int:
        digest = zlib.crc32(torch.get_rng_state().numpy().data)
        if self._device.type == "cuda":
            digest = zlib.crc32(torch.cuda.get_rng_state(self._device).numpy().data, digest)
        return digest


def _is_eager_pass() -> bool:
    capturing = torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
    return torch.is_grad_enabled() and not (capturing or torch.compiler.is_compiling())


def _named(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Iterator[tuple[str, Tensor]]:
    named = [(f"argument {number}", value) for number, value in enumerate(args, 1)]
    for name, value in named + [(f"`{key}`", kwargs[key]) for key in sorted(kwargs)]:
        yield from ((name, tensor) for tensor in tensors_in(value))
