"""Keeps an aborted NCCL call's garbage out of the weights, without making the host wait for it.

Before a fused optimiser's step, the host waits until every peer has *launched* the calls that the
step depends on. Such calls complete unless a rank dies, so the step is queued behind them, and the
host keeps its lead over the GPU. If they do fail, the GPU skips the step: see step_undo.py. Any
other optimiser waits for the calls to complete, before its step or else after its CUDA graph.
"""

import functools
import threading
import time
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, Literal
from weakref import WeakKeyDictionary, WeakValueDictionary, ref

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from nbdist.group import cuda_internals, graphs, step_undo
from nbdist.group.records import Record
from nbdist.group.torch_internals import not_compiled, opaque
from nbdist.group.world import World
from nbdist.protocol.control import DEAF_SECONDS

_POLL_SECONDS = 0.0002
_DRAIN_SECONDS = 2.0
_LATE_SECONDS = 0.75 * DEAF_SECONDS
_CATCH_UP_SECONDS = 0.05

# Given a key and a number, gives an event that is set once so many ranks have asked with that key.
Meet = Callable[[Hashable, int], AbstractContextManager[threading.Event]]
Fate = Literal["undone", "undone late", "spoiled"]


@dataclass(eq=False)
class _Step:
    """One that was queued behind calls that had yet to complete."""

    optimizer: ref[Optimizer]
    undo: step_undo.Undo | None
    stream: torch.cuda.Stream
    calls: set[Record] = field(default_factory=set)
    launches: dict[Any, int] = field(default_factory=dict)  # Each communicator's last of them.
    end: Any = None  # An event.
    phase: Literal["queued", "sound", "secured", "spoiled"] = "queued"

    def follows(self, records: Sequence[Record]) -> None:
        self.calls.update(records)
        for record in records:
            if (number := getattr(record.pending, "number", None)) is not None:
                self.launches[record.queue] = number

    def can_run(self) -> bool:
        return all(queue.has_run(number) for queue, number in list(self.launches.items()))

    def is_stuck(self) -> bool:
        """Whether it stands behind a frozen call. Only until the kernels are released."""
        return any(q.frozen and not q.has_run(number) for q, number in list(self.launches.items()))

    def is_frozen(self) -> bool:
        return any(queue.frozen for queue in list(self.launches))


@dataclass
class _Track:
    """One optimiser's steps."""

    flags: list[torch.Tensor] = field(default_factory=list)  # For Skip, used in turn.
    last_end: Any = None  # An event at the end of the step before `step`.
    step: _Step | None = None


@not_compiled
class StepGuard:
    """Whichever thread steps an optimiser calls its hooks. See each method for the rest."""

    def __init__(
        self, world: World, meet: Meet, on_fate: Callable[[Optimizer, Fate], None]
    ) -> None:
        self._world, self._meet, self._on_fate = world, meet, on_fate
        self._tracks: WeakKeyDictionary[Optimizer, _Track] = WeakKeyDictionary()
        # By id, until each is known to be sound, or is undone. Their tracks own them.
        self._unsettled: WeakValueDictionary[int, _Step] = WeakValueDictionary()
        self._met: dict[str, Hashable] = {}  # For each group, what its members last agreed on.
        self._aborts: list[None] = []  # One for each that is under way. Two threads count here.
        self._lock = threading.RLock()
        self._listened_at, self._late_until = time.monotonic(), 0.0
        self._late_in = -1  # The last generation in which an abort may have gone ahead without us.

    def install(self) -> None:
        @opaque
        def before_step(optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
            closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
            if not callable(closure):
                return self._before_update(optimizer)
            if not step_undo.is_torchs_own(optimizer):  # It may write before it calls that.
                self._before_update(optimizer)

            @functools.wraps(closure)
            def guarded(*args: Any, **kwargs: Any) -> Any:
                loss = closure(*args, **kwargs)
                self._before_update(optimizer)
                return loss

            if "closure" in kwargs:
                return args, {**kwargs, "closure": guarded}
            return (args[0], guarded, *args[2:]), kwargs

        register_optimizer_step_pre_hook(before_step)
        register_optimizer_step_post_hook(opaque(lambda optimizer, *_: self._after_step(optimizer)))
        graphs.around_replayed_step = self._replaying
        cuda_internals.before_state_dict(self._before_reading_weights)

    # On the thread that steps.

    def _before_update(self, optimizer: Optimizer) -> None:
        if cuda_internals.is_capturing():
            return graphs.note_step(optimizer)
        track = self._finish_last_step(optimizer)
        calls = self._awaited_calls()
        if any(record.writes for record in calls):
            make_undo = self._way_to_undo(optimizer, track)
            if make_undo is not None and self._await_peers(calls):
                calls = self._awaited_calls()
                if not calls or self._queue(optimizer, track, calls, make_undo):
                    return self._await_listening()
            self._world.complete(lambda record: record.writes and record in calls)
        return self._await_listening()

    def _after_step(self, optimizer: Optimizer) -> None:
        if (track := self._tracks.get(optimizer)) is None or cuda_internals.is_capturing():
            return
        end = torch.cuda.current_stream(self._world.device).record_event()
        if (step := track.step) is None:
            track.last_end = end
            return
        step.end = end
        if step.undo is not None:
            step.undo.after_step(optimizer)

    @contextmanager
    def _replaying(self, optimizer: Optimizer, queues: Sequence[Any]) -> Iterator[None]:
        """Guard a graph's step, which comes behind the graph's own calls.

        The next launch on each of `queues` will stand for those calls. The host waits for them
        after the replay, so that it holds no lock of the driver's if the step must be rescued.
        """
        track, device = self._finish_last_step(optimizer), self._world.device
        self._world.complete_inputs()
        self._await_listening()
        track.last_end = torch.cuda.current_stream(device).record_event()
        undo = step_undo.Copy(optimizer, device) if step_undo.is_torchs_own(optimizer) else None
        step = track.step = _Step(ref(optimizer), undo, torch.cuda.current_stream(device))
        # Before the replay, which may block in a full queue while an abort comes.
        step.launches = {queue: queue.launched + 1 for queue in queues}
        with self._lock:
            if step.is_frozen():
                track.step = None
                self._world.refuse_after_abort()
            self._unsettled[id(step)] = step
        try:
            yield
        finally:
            step.calls.update(self._awaited_calls())
            self._after_step(optimizer)
        try:
            self._world.complete(step.calls.__contains__)
        finally:
            self._conclude(step)

    def _finish_last_step(self, optimizer: Optimizer) -> _Track:
        """Wait for this optimiser's last step, which bounds the host's lead."""
        track = self._tracks.get(optimizer) or self._tracks.setdefault(optimizer, _Track())
        if (step := track.step) is not None:
            if step.end is None:  # It raised.
                self._after_step(optimizer)
            step.end.synchronize()  # The ledger has its calls as awaited, so a hang is diagnosed.
            self._world.complete(step.calls.__contains__)
            self._await_listening()
            self._conclude(step)
            track.step, track.last_end = None, step.end
        return track

    def _awaited_calls(self) -> list[Record]:
        """The open calls that a stream of the cell's has been made to wait for."""
        ledger = self._world.ledger
        ledger.sweep_in_order()
        return [r for r in list(ledger.open.values()) if r.early and r.awaited_ticket]

    def _way_to_undo(
        self, optimizer: Optimizer, track: _Track
    ) -> Callable[[], step_undo.Undo] | None:
        skips = step_undo.is_torchs_own(optimizer) and step_undo.is_fused(optimizer)
        if track.last_end is None or not skips:
            return None
        while len(track.flags) < 2:
            track.flags.append(torch.zeros((), dtype=torch.float32, device="cpu").pin_memory())
        track.flags.reverse()
        return functools.partial(step_undo.Skip, optimizer, track.flags[0], self._world.device)

    def _await_peers(self, calls: list[Record]) -> bool:
        """Wait until each call that writes has been launched by all, or has completed.

        False if one has failed instead.
        """
        ledger, writers = self._world.ledger, [record for record in calls if record.writes]
        with ExitStack() as meetings:
            met = {}
            for log in dict.fromkeys(record.log for record in writers if record.seq):
                key = self._world.generation, log.name, log.ranks[0], log.digest
                if self._met.get(log.name) != key:
                    met[log] = key, meetings.enter_context(self._meet(key, len(log.ranks)))
            for record in writers:
                if not record.seq:
                    self._world.settle(lambda other: other is record)  # noqa: B023
                elif record.log in met:
                    key, event = met[record.log]
                    while record.pending is not None and not event.wait(_POLL_SECONDS):
                        ledger.poll(record)
                        if record.log.aborted:
                            return False
                    if event.is_set():
                        self._met[record.log.name] = key
        return not any(record.error for record in writers)

    def _queue(
        self,
        optimizer: Optimizer,
        track: _Track,
        calls: list[Record],
        make_undo: Callable[[], step_undo.Undo],
    ) -> bool:
        """Let the step go ahead of its calls. False if an abort has begun."""
        if any(record.pending is not None and record.pending.number is None for record in calls):  # type: ignore[attr-defined]
            return False
        undo = make_undo()
        step = _Step(ref(optimizer), undo, torch.cuda.current_stream(self._world.device))
        step.follows(calls)
        with self._lock:
            if not (self._aborts or step.is_frozen() or any(record.error for record in calls)):
                track.step = self._unsettled[id(step)] = step
                return True
        undo.after_step(optimizer)
        return False

    def _await_listening(self) -> None:
        """Hear the coordinator, if this rank has been deaf: its calls may only seem complete."""
        if self._is_late():
            while self._is_late() or self._aborts:
                time.sleep(_CATCH_UP_SECONDS / 10)
        if self._late_in == self._world.generation:
            while self._aborts:
                time.sleep(_POLL_SECONDS)
            self._world.refuse_after_abort()

    def _before_reading_weights(self) -> None:
        """So that no checkpoint holds a step that is about to be undone."""
        if self._unsettled and not cuda_internals.is_capturing():
            calls = {record for step in self._steps() for record in step.calls}
            self._world.settle(calls.__contains__)
            self._await_listening()
            for step in self._steps():
                self._conclude(step)

    # On the main thread.

    def conclude(self) -> None:
        """Undo the steps that an abort has caught, and forget those that have run."""
        for step in self._steps():
            if step.phase != "queued" or not (step.is_frozen() or self._is_late()):
                self._conclude(step)

    def _conclude(self, step: _Step) -> None:
        if step.phase == "queued" and not (step.can_run() or step.is_frozen()):
            return
        if step.phase != "sound" and step.is_frozen():
            (step.end or step.stream).synchronize()  # The release comes after `secure`.
        with self._lock:
            if self._unsettled.pop(id(step), None) is None or not (optimizer := step.optimizer()):
                return
        undo, step.undo = step.undo, None
        if undo is not None and step.end is None:
            undo.after_step(optimizer)
        if step.phase == "spoiled":
            self._on_fate(optimizer, "spoiled")
        elif step.phase == "secured" and undo is not None and undo.undo(optimizer):
            self._on_fate(optimizer, "undone late" if undo.has_leaked else "undone")

    # On the threads that obey the coordinator.

    def note_listening(self) -> None:
        """All that the coordinator has said so far has been obeyed."""
        now = time.monotonic()
        if now - self._listened_at > _LATE_SECONDS:
            self._late_until = now + _CATCH_UP_SECONDS
        self._listened_at = now
        if not (self._aborts or self._is_late()):
            for step in self._queued():
                if step.can_run() and not step.is_frozen():
                    step.phase = "sound"

    def begin_abort(self) -> bool:
        """Queue no more steps. Gives whether `aborting` has steps to see to, which takes time."""
        self._aborts.append(None)
        if self._is_late():
            self._late_in = self._world.generation
        return bool(self._queued())

    def has_stuck_steps(self) -> bool:
        return any(step.phase in ("secured", "spoiled") for step in self._steps())

    def give_up(self) -> None:
        """The peers aborted before this rank had heard, so its steps may have run on garbage."""
        for step in self._queued():
            if step.is_frozen():
                step.phase = "spoiled"

    @contextmanager
    def aborting(self, after_death: bool) -> Iterator[None]:
        """Around the freeze that follows `begin_abort`. Then no queued step can do harm."""
        deadline = time.monotonic() + (0 if after_death else _DRAIN_SECONDS)
        while time.monotonic() < deadline and not all(step.can_run() for step in self._queued()):
            time.sleep(_POLL_SECONDS * 10)
        try:
            yield
            with self._lock:
                for step in self._queued():
                    self._secure(step)
        finally:
            self._aborts.pop()

    def _secure(self, step: _Step) -> None:
        if not step.is_stuck() or not (optimizer := step.optimizer()):
            return
        undo = step.undo
        is_secured = undo is not None and undo.secure(optimizer, self._tracks[optimizer].last_end)
        # Only the GPU knows whether a flag was in time. A copy is of no use if the step has begun.
        if isinstance(undo, step_undo.Skip) or step.is_stuck():
            step.phase = "secured" if is_secured else "spoiled"

    # On any thread.

    def _steps(self) -> list[_Step]:
        return [step for weak in self._unsettled.valuerefs() if (step := weak())]

    def _queued(self) -> list[_Step]:
        return [step for step in self._steps() if step.phase == "queued"]

    def _is_late(self) -> bool:
        now = time.monotonic()
        return now - self._listened_at > _LATE_SECONDS or now < self._late_until
