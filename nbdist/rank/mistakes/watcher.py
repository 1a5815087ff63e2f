"""Decides when to observe a training loop: closely at first, and then at growing intervals.

An ordinary step does not come here. Nothing here makes a collective, writes a tensor of the user's,
or waits for a GPU while a cell runs.
"""

import sys
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from threading import get_ident
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.compiler import is_dynamo_compiling
from torch.optim import Optimizer
from torch.utils.data import DistributedSampler

from nbdist import probes, training
from nbdist.group.calls import Call
from nbdist.group.operator_internals import count_dispatch_modes
from nbdist.group.records import Record
from nbdist.group.torch_internals import in_backward, not_compiled
from nbdist.group.world import World
from nbdist.protocol.mistakes import Observed
from nbdist.rank.integrations import models, optimizers
from nbdist.rank.integrations.wrapping import Wrappers
from nbdist.rank.mistakes import waits
from nbdist.rank.mistakes.batches import BatchSampler
from nbdist.rank.mistakes.graphs import Graphs
from nbdist.rank.mistakes.outbox import Outbox
from nbdist.rank.mistakes.replicas import Replicas
from nbdist.rank.mistakes.samplers import Samplers

_GAVE_UP = "The rest of this cell gets no TrainingWarning, since nbdist could not observe it."
_CLOSE_STEPS = 3  # Of each new optimiser.
_GROWTH, _MAX_INTERVAL = 8, 1024
_MAX_PASSES = 4  # Backward passes that are watched closely before any step.
_NEVER = sys.maxsize
_MAX_OPTIMIZERS, _MAX_CALLS = 16, 1024  # In a cell, and in its closely watched steps.


@dataclass
class _Schedule:
    """One optimiser's steps in a cell."""

    number: int
    due: int  # Its weights are next read after so many.
    since: int | None  # The cell's steps at its last, if every pass from then on is seen.


class _CloseUp:
    """The observers of a few steps, whose calls take the slow path."""

    def __init__(self, world: World, outbox: Outbox, number: int) -> None:
        self.batches = BatchSampler(outbox, world.device, number)
        self.graphs, self.unawaited = Graphs(outbox), waits.Unawaited(world.ledger)
        self.until = 0  # The cell's step with which it ends.
        self.calls = self.passes = 0


@not_compiled
class _Cell:
    """Passes one cell's events to the observers that want them now."""

    def __init__(self, world: World, send: Callable[[Observed], None]) -> None:
        self.steps = 0  # Those that it has heard of.
        self.schedules: WeakKeyDictionary[Optimizer, _Schedule] = WeakKeyDictionary()
        self.outbox = Outbox(send)
        self.close_up: _CloseUp | None = None
        self.hidden: deque[range] = deque(maxlen=64)  # Calls that are no part of the training.
        self.samplers = Samplers(self.outbox)
        self.replicas = Replicas(world.ledger, self.outbox, self._since)
        self._world, self._read_until = world, world.ledger.calls
        self._optimizers = self._close_ups = 0
        self._split = False

    @property
    def wants_calls(self) -> bool:
        is_close = self.close_up is not None and self.close_up.calls < _MAX_CALLS
        return is_close or self.samplers.evaluation is not None

    @property
    def wants_passes(self) -> bool:
        is_due = any(schedule.since is not None for schedule in self.schedules.values())
        return bool(self.close_up or not self._close_ups or is_due or self.samplers.evaluation)

    def forward(self, model: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        self.samplers.note_training()
        self.replicas.note_forward(model, self.steps)
        if close_up := self.close_up or (None if self._close_ups else self._look_closely()):
            close_up.batches.note_forward(model, args, kwargs)

    def backward(self, roots: Sequence[Any]) -> None:
        self.samplers.note_training()
        if close_up := self.close_up or (self._look_closely() if not self._close_ups else None):
            close_up.batches.note_backward(roots)
            close_up.graphs.note_backward(roots)
            close_up.passes += 1
            if close_up.passes > _MAX_PASSES and not self.steps:
                self._end_close_up()

    def call(self, call: Call, record: Record) -> None:
        self.samplers.note_call(call, record)
        if close_up := self.close_up:
            close_up.calls += 1
            close_up.batches.note_call(call, record)
            close_up.graphs.note_call(call, record)
            close_up.unawaited.note_call(call, record)

    def epoch(self, sampler: Any, indices: Iterator[int]) -> None:
        self.outbox.note_filters()
        self.samplers.note_epoch(sampler, indices)

    def before_step(self, optimizer: Optimizer) -> None:
        history = optimizers.history_of(optimizer)
        self.samplers.before_step(optimizer)
        if (schedule := self.schedules.get(optimizer)) is None:
            self._optimizers += 1
            saw_all = not self.steps and bool(self.close_up or not self._close_ups)
            schedule = _Schedule(self._optimizers, _NEVER, 0 if saw_all else None)
            self.schedules[optimizer] = schedule
            if self._optimizers <= _MAX_OPTIMIZERS:
                rounds = (_CLOSE_STEPS - 1) * min(len(self.schedules), 2)
                (self.close_up or self._look_closely()).until = self.steps + 1 + rounds
                schedule.due = 0
        if close_up := self.close_up:
            self.outbox.note_filters()
            self._split |= close_up.batches.split
            close_up.batches.before_step(optimizer)
            close_up.graphs.before_step(optimizer)
            if early := close_up.unawaited.before_step(optimizer):
                self.outbox.tell(early)
        if (steps := history.turns) >= schedule.due:
            self.outbox.note_filters()
            # Whether a pass splits the model shows only once a whole step has been seen.
            split = self._split or not schedule.due
            schedule.due = max(steps + 1, min(_GROWTH * steps, steps + _MAX_INTERVAL))
            self.replicas.look(optimizer, schedule.number, steps, schedule.since, split)
        self.steps += 1
        schedule.since = self.steps if steps + 1 >= schedule.due else None
        history.due = schedule.due - 1
        self.outbox.send_ready()

    def after_step(self) -> None:
        if (close_up := self.close_up) is None:
            return
        if self.steps < close_up.until:
            close_up.batches.after_step()
            close_up.graphs.after_step()
        else:
            self._end_close_up()
            self.outbox.send_ready()

    def end(self, well: bool) -> None:
        """Send what is left. After a fault the weights are for recovery to compare."""
        if well or self._world.device.type != "cuda":  # Else a copy may be of garbage.
            self._end_close_up()
            self.samplers.finish_evaluation()
            if well:
                self.replicas.finish(self._steps_of)
            self.outbox.drain()

    def _look_closely(self) -> _CloseUp:
        self._close_ups += 1
        self.close_up = _CloseUp(self._world, self.outbox, self._close_ups)
        return self.close_up

    def _end_close_up(self) -> None:
        close_up, self.close_up, ledger = self.close_up, None, self._world.ledger
        if close_up is not None:
            close_up.batches.stop_listening()
            close_up.graphs.after_step()
            if self.steps > 1:
                close_up.batches.report()
        since, self._read_until = self._read_until, ledger.calls
        for found in waits.in_source(self._since(since), self._world.rank):
            self.outbox.tell(found)

    def _steps_of(self, parameters: set[int]) -> tuple[int, Sequence[float]]:
        for optimizer in list(self.schedules):
            groups = optimizer.param_groups
            if any(id(p) in parameters for group in groups for p in group["params"]):
                rates = [rate for group in groups if isinstance(rate := group.get("lr"), float)]
                return optimizers.history_of(optimizer).turns, rates
        return 0, ()

    def _since(self, ticket: int) -> list[Record]:
        records = self._world.ledger.since(ticket)
        for tickets in (each for each in self.hidden if each.stop > ticket):
            records = [record for record in records if record.ticket not in tickets]
        return records


@not_compiled
class Watcher:
    """Observes the cells that it is `watching`, on the thread that made it, and `send`s that.

    An error of its own ends a cell's observations, and never the cell.
    """

    def __init__(self, world: World, send: Callable[[Observed], None]) -> None:
        self._world, self._send, self._thread = world, send, get_ident()
        self._cell: _Cell | None = None
        self.eager = False

    def install(self) -> None:
        probes.MISTAKES.run(self._install)

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Observe one cell, or one script."""
        if probes.MISTAKES.failure is None:
            self._listen(_Cell(self._world, self._send))
        well = False
        try:
            yield
            well = not self._world.damaged
        finally:
            if (cell := self._cell) is not None:
                self._tell(cell.end, well)
            self._pause()

    @contextmanager
    def _unwatched(self) -> Iterator[None]:
        cell, calls = self._pause(), self._world.ledger.calls
        try:
            yield
        finally:
            if cell is not None:
                if tickets := range(calls + 1, self._world.ledger.calls + 1):
                    cell.hidden.append(tickets)
                self._listen(cell)

    def _pause(self) -> _Cell | None:
        if (cell := self._cell) is not None and cell.close_up is not None:
            cell.close_up.batches.stop_listening()
        self._listen(None)
        return cell

    def _listen(self, cell: _Cell | None) -> None:
        """Follow this cell, and have only those hooks call us that it wants now."""
        self._cell, optimizers.observer = cell, self if cell else None
        self.eager = bool(cell and (cell.close_up or cell.samplers.epochs or cell.outbox.waiting))
        models.on_forward = self._on_forward if cell and cell.wants_passes else None
        self._world.ledger.observe(self._on_call if cell and cell.wants_calls else None)

    def _install(self) -> None:
        Wrappers().add(torch.autograd, "_engine_run_backward", self._wrap_backward)
        # So that a snapshot refers to it by name, and does not copy this watcher.
        ours = globals()["_engine_run_backward"] = torch.autograd._engine_run_backward
        ours.__module__ = __name__
        Wrappers().add(DistributedSampler, "__iter__", self._wrap_sampler)
        training.on_unwatched = self._unwatched

    def _tell(self, event: Callable[..., None], *arguments: Any) -> None:
        """Pass on an event, unless tensors cannot be read now."""
        capturing = self._world.device.type == "cuda" and torch.cuda.is_current_stream_capturing()
        if capturing or count_dispatch_modes() or torch.jit.is_tracing():
            return
        try:
            event(*arguments)
        except Exception as error:
            print(f"{_GAVE_UP} {type(error).__name__}: {error}", file=sys.stderr)
            self._pause()
        self._listen(self._cell)

    def before_step(self, optimizer: Optimizer) -> None:
        if cell := self._cell_on_this_thread():
            self._tell(cell.before_step, optimizer)

    def after_step(self) -> None:
        if (cell := self._cell_on_this_thread()) and cell.close_up:
            self._tell(cell.after_step)

    def _cell_on_this_thread(self) -> _Cell | None:
        return self._cell if get_ident() == self._thread and not in_backward() else None

    def _on_forward(self, model: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        if torch.is_grad_enabled() and (cell := self._cell_on_this_thread()):
            self._tell(cell.forward, model, args, kwargs)

    def _on_backward(self, roots: Sequence[Any]) -> None:
        if cell := self._cell_on_this_thread():
            self._tell(cell.backward, roots)

    def _on_call(self, call: Call, record: Record) -> None:
        if (cell := self._cell) and record.thread is None:
            self._tell(cell.call, call, record)

    def _on_epoch(self, sampler: Any, indices: Iterator[int]) -> None:
        is_stock = type(sampler).__iter__ is DistributedSampler.__iter__
        if (cell := self._cell) and is_stock and get_ident() == self._thread:
            self._tell(cell.epoch, sampler, indices)

    def _wrap_backward(self, original: Any) -> Any:
        def run_backward(*args: Any, **kwargs: Any) -> Any:
            # `autograd.grad`, as for a gradient penalty, is a part of the forward pass.
            if not is_dynamo_compiling() and models.on_forward and kwargs.get("accumulate_grad"):
                self._on_backward(args[0])
            return original(*args, **kwargs)

        return run_backward

    def _wrap_sampler(self, original: Any) -> Any:
        def __iter__(sampler: Any) -> Iterator[int]:
            indices = original(sampler)
            self._on_epoch(sampler, indices)
            return indices

        return __iter__
