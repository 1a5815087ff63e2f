"""Follows each DistributedSampler's epochs, by how far their iterators have got at each step."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from operator import length_hint
from typing import Any
from weakref import WeakKeyDictionary, ref

from torch import Tensor
from torch.optim import Optimizer

from nbdist.frames import site_of
from nbdist.group.calls import Call
from nbdist.group.records import Record
from nbdist.protocol.mistakes import PaddedEvaluation, SameOrder
from nbdist.protocol.reports import Site
from nbdist.rank.mistakes import source
from nbdist.rank.mistakes.outbox import Outbox
from nbdist.rank.repeats.sampling import is_plain

_MAX_COUNTERS, _MAX_SUMS = 16, 256


@dataclass
class _Epoch:
    """One pass of a sampler, until two steps have shown whether it feeds them."""

    sampler: ref[Any]
    order: tuple[int, int]
    indices: Iterator[int]
    site: Site | None
    optimizer: ref[Optimizer] | None = None  # The first to step since it began,
    left: int = 0  # and its indices by then.


@dataclass
class _Evaluation:
    """A pass of a sampler that has given this rank a sample twice, with no backward pass so far."""

    indices: Iterator[int]
    samples: int
    padded: int
    own: int  # This rank's samples, without that one.
    site: Site | None = None  # Of the first sum over the ranks.
    sums: list[tuple[tuple[int, int], Tensor]] = field(default_factory=list)  # With their lines.


class Samplers:
    """Follows the samplers of one cell. Main thread only."""

    def __init__(self, outbox: Outbox) -> None:
        self.epochs: list[_Epoch] = []
        self.evaluation: _Evaluation | None = None
        self._outbox = outbox
        self._last: WeakKeyDictionary[Any, _Epoch] = WeakKeyDictionary()  # That fed training.
        self._evaluated, self._has_reported = 0, False

    def note_epoch(self, sampler: Any, indices: Iterator[int]) -> None:
        self.finish_evaluation()
        self.epochs = [each for each in self.epochs[-3:] if each.sampler() is not sampler]
        if sampler.shuffle:
            order = sampler.seed, sampler.epoch
            self.epochs.append(_Epoch(ref(sampler), order, indices, source.here()))
        samples, own = len(sampler.dataset), sampler.num_samples - 1
        if own * sampler.num_replicas + sampler.rank >= samples and self._evaluated < 2:
            self.evaluation = _Evaluation(indices, samples, sampler.total_size, own)

    def note_call(self, call: Call, record: Record) -> None:
        if (evaluation := self.evaluation) is None or record.by_model() or not call.inputs:
            return
        if "gather" in (call.signature.label or call.name) or len(evaluation.sums) > _MAX_SUMS:
            self.evaluation = None  # Whoever has the samples may drop the repeated ones.
        elif call.name in ("all_reduce", "reduce") and call.op in ("sum", "avg") and record.code:
            evaluation.site = evaluation.site or site_of(record.code, record.line)
            for tensor in (each.detach() for each in call.inputs):
                if is_plain(tensor) and tensor.numel() <= _MAX_COUNTERS:
                    line = id(record.code), record.line
                    evaluation.sums.append((line, self._outbox.copy(tensor)))

    def note_training(self) -> None:
        """End an evaluation at a pass with gradients. One that has summed nothing was none."""
        if self.evaluation is not None and not self.evaluation.sums:
            self.evaluation = None
        self.finish_evaluation()

    def before_step(self, optimizer: Optimizer) -> None:
        for epoch in list(self.epochs):
            if epoch.optimizer is None:
                epoch.optimizer, epoch.left = ref(optimizer), length_hint(epoch.indices)
            elif epoch.optimizer() in (optimizer, None):
                self.epochs.remove(epoch)
                if length_hint(epoch.indices) < epoch.left and (sampler := epoch.sampler()):
                    self._compare(sampler, epoch)

    def finish_evaluation(self) -> None:
        evaluation, self.evaluation = self.evaluation, None
        if evaluation is not None and evaluation.site and not length_hint(evaluation.indices):
            self._evaluated += 1
            self._outbox.post(lambda: _judge(evaluation))

    def _compare(self, sampler: Any, epoch: _Epoch) -> None:
        last, self._last[sampler], epoch.indices = self._last.get(sampler), epoch, iter(())
        is_same = last and (last.order, last.optimizer) == (epoch.order, epoch.optimizer)
        if is_same and not self._has_reported:
            self._has_reported, name = True, source.path_to(sampler, "sampler")
            self._outbox.tell(SameOrder(name, epoch.order[1], epoch.site))


def _judge(evaluation: _Evaluation) -> PaddedEvaluation | None:
    """A rank that adds a count of its samples without the repeated one has masked that."""
    numbers: list[float] = []
    totals: dict[tuple[tuple[int, int], int], float] = {}
    for line, tensor in evaluation.sums:
        for place, number in enumerate(tensor.flatten().tolist()):
            numbers.append(number)
            totals[line, place] = totals.get((line, place), 0) + number
    numbers += totals.values()
    if evaluation.own in numbers and evaluation.own + 1 not in numbers:
        return None
    return PaddedEvaluation(evaluation.samples, evaluation.padded, evaluation.site)
