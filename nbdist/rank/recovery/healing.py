"""A rank's part in healing, which the coordinator leads."""

import threading
import time
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch.distributed import Store

from nbdist.errors import DistributedError
from nbdist.group import device_waits, torch_internals
from nbdist.group.records import GroupLog, Record
from nbdist.group.step_guard import Meet, StepGuard
from nbdist.group.world import World
from nbdist.protocol import tasks
from nbdist.protocol.control import Abort, AskMembers, Release
from nbdist.protocol.models import Inventory, ModelKey
from nbdist.protocol.reports import WORLD, Entry
from nbdist.protocol.work import Work
from nbdist.rank import tracebacks
from nbdist.rank.integrations import (
    accelerate_internals,
    deepspeed_internals,
    models,
    optimizers,
    refusals,
    scalers,
)
from nbdist.rank.recovery import inventory
from nbdist.rank.recovery.aborts import GpuAborts
from nbdist.rank.recovery.threads import UserThreads
from nbdist.rank.recovery.unmanaged import UnmanagedGroups
from nbdist.rank.state import walk

_DRAIN_SECONDS, _DRAIN_POLL_SECONDS = 0.3, 0.002
_MAX_CALLS = 64


class Recovery:
    """Knows what a task left open, and mends it on the main thread. The link has it `obey`."""

    def __init__(self, world: World | None, store: Store, meet: Meet) -> None:
        self._world = world
        self._unmanaged = UnmanagedGroups(store) if world is None else None
        self.threads = UserThreads(world.ledger) if world else None
        self.users_task = self._calls_before = 0
        self._began = 0.0
        self._threads_before: set[threading.Thread | None] = set()
        self._cancelled: list[Entry] = []
        self._cut_threads: list[str] = []
        deepspeed_internals.watch()
        scalers.watch(world.complete_inputs if world else lambda: None)
        if world is not None:
            models.watch(world.ledger)
            accelerate_internals.watch(world)
        self._steps: StepGuard | None = None
        self._gpu_aborts: GpuAborts | None = None
        if world is not None and world.device.type == "cuda" and world.tell_coordinator:
            device_waits.install(world)
            self._steps = StepGuard(world, meet, optimizers.note_fate)
            self._steps.install()
            self._gpu_aborts = GpuAborts(world, self._steps, world.tell_coordinator)

    @property
    def damaged(self) -> bool:
        return (
            self._unmanaged.aborted
            if self._unmanaged
            else bool(self._world and self._world.damaged)
        )

    def begin(self, task: int, users: bool) -> None:
        self.undo_steps()
        if users:
            optimizers.task = task
        if self._world is None or self.threads is None:
            return
        ledger = self._world.ledger
        self._world.disrupted, self._began = False, time.perf_counter()
        ledger.spent.clear()
        if users:
            self.users_task, self._calls_before = task, ledger.calls
            self._world.begin_task()
            running, waits, *_ = self.threads.activity()
            self._threads_before = {*running, *(record.blocked for record in waits)}
            ledger.callers.intersection_update(self._threads_before)

    def settle(self) -> None:
        """A task ends only when its calls have, even those that returned early."""
        if self._world is not None:
            self._world.settle(self._awaited_now)

    def allocator_may_block(self) -> bool:
        """Say whether a user's thread may hold the GPU's allocator, behind a stuck kernel."""
        if self._world is None or self.threads is None or not self._world.ledger.has_early_calls():
            return False
        return bool(self.threads.activity().running - {threading.current_thread()})

    def in_flight(self) -> Record | None:
        """The task's oldest open call for which it may be waiting, unseen."""
        records = list(self._world.ledger.open.values()) if self._world else []
        return next((r for r in records if r.polled or self._may_block(r)), None)

    def _may_block(self, record: Record) -> bool:
        return bool(record.early or record.blocked) and self._is_own(record)

    def _awaited_now(self, record: Record) -> bool:
        return record.awaited_ticket > 0 and (record.waited_from or 0) >= self._began

    def obey(self, order: Abort | Release | AskMembers) -> None:
        match order:
            case Abort() if self._gpu_aborts is not None:
                self._gpu_aborts.freeze(order)
            case Abort(generation, groups) if self._world is not None:
                self._world.abort(generation, groups)
            case Abort(generation) if self._unmanaged is not None:
                self._unmanaged.abort(generation)
            case Release() if self._gpu_aborts is not None:
                self._gpu_aborts.release(order)
            case AskMembers(_, generation, group) if self._world is not None:
                self._world.connect_on_gpu(generation, group)

    def note_listening(self) -> None:
        if self._steps is not None:
            self._steps.note_listening()

    def undo_steps(self) -> None:
        """Take back those that an abort has caught on the GPU, before anything reads them."""
        if self._steps is not None:
            self._steps.conclude()

    def gives_up_waiting(self, key: str) -> bool:
        """Say whether an abort has ended a wait for this key of the store."""
        if self._world is None:
            return self.damaged
        abandoned = self._world.abandons(key)
        self._world.disrupted |= abandoned and not self._world.ledger.on_users_thread()
        return abandoned

    def was_released(self, error: BaseException | None) -> bool:
        world = self._world
        if world is None:
            return error is not None and (self.damaged or _is_gloos(error))
        # A failed future raises in torch's code, so that the group never sees the exception.
        world.ledger.sweep()
        records = list(world.ledger.open.values())
        failed = any(r.error and (self._awaited_now(r) or (r.polled and error)) for r in records)
        # It may also have come from a thread's call, by way of the thread's future.
        passed_on = type(error) is DistributedError and any(r.thread and r.error for r in records)
        return world.disrupted or failed or passed_on

    def do(self, work: Work[object], namespace: dict[str, Any]) -> object:
        if isinstance(work, tasks.QueryState):
            return self._state(work.failed_task)
        if isinstance(work, tasks.Reconfigure):
            return self._form(work)
        if isinstance(work, tasks.Inspect):
            defined = [name for name in work.names if name in namespace]
            return replace(self._inspect(namespace, work.checksums), defined=defined)
        assert isinstance(work, tasks.RepairModels)
        return _repair(work)

    def _state(self, failed_task: int) -> tasks.StateReply:
        world = self._world
        if world is None:
            return tasks.StateReply([], 0)
        ledger = world.ledger
        deadline = time.monotonic() + _DRAIN_SECONDS
        ledger.sweep()
        while self._is_unsettled(world) and time.monotonic() < deadline:
            time.sleep(_DRAIN_POLL_SECONDS)
            ledger.sweep()
        for group in world.groups.values():
            group.drop_batch()
        records = list(ledger.open.values())
        own: list[Record] = []
        if self.users_task == failed_task:
            for log in list(ledger.logs.values()):  # NCCL can complete these with no peer.
                own += [*list(log.tail)[-1:], *(last for _, _, last, _ in log.sent.values())]
            own = [r for r in dict.fromkeys([*own, *records]) if self._is_own(r)]
        return tasks.StateReply(
            [group.spec for group in world.groups.values()],
            torch_internals.group_count(),
            _entries(own),
            _entries([record for record in records if record.early]),
        )

    def _is_unsettled(self, world: World) -> bool:
        """Healthy calls may be under way on a GPU, and a new thread be about to make its first."""
        assert self.threads is not None
        new = self.threads.activity().running - self._threads_before - world.ledger.callers
        return bool(new or (world.ledger.waiting_for() and not world.damaged))

    def _is_own(self, record: Record) -> bool:
        """Made by the task, or by a thread that the task set to work."""
        made_since = record.ticket > self._calls_before and not record.log.retired
        return made_since and record.thread not in self._threads_before

    def _form(self, order: tasks.Reconfigure) -> tasks.Configured:
        world = self._world
        if world is None:
            assert self._unmanaged is not None
            self._unmanaged.discard(order.generation)
            return tasks.Configured("none")
        renewed = [g.dispatcher.log for name, g in world.groups.items() if name not in order.intact]
        self._count_losses(world, renewed, order.matched)
        world.form(order.generation, order.groups, order.group_count, order.intact)
        transports = world.groups[WORLD].dispatcher.transports
        notes = dict.fromkeys(transport.note for transport in transports if transport.note)
        return tasks.Configured(transports[-1].name, "; ".join(notes))

    def _count_losses(self, world: World, logs: list[GroupLog], matched: Mapping[str, int]) -> None:
        assert self.threads is not None
        world.ledger.sweep()
        lost = world.ledger.open_in(logs)
        unseen = [r for r in lost if r.thread or not (r.awaited_ticket or r.by_model() or r.polled)]
        self._cancelled += _entries(unseen)
        self._cut_threads += self.threads.cut_off(logs)
        # NCCL completes some calls that will never be matched, and some that differ.
        doubtful = [
            r for log in logs for r in log.tail if r.early and r.seq > matched.get(log.name, r.seq)
        ]
        exposed = any(r.early and r.awaited_ticket and r.writes for r in [*lost, *doubtful])
        for model, passes in models.everyone():
            passes.exposed |= exposed
            try:
                passes.in_forward, groups = models.is_in_forward(model), models.groups_of(model)
            except Exception as error:
                refusals.refuse_unchecked(model, f"{type(error).__name__}: {error}")
                continue
            names = {group.dispatcher.log for group in groups} if groups else logs
            for record in [*lost, *doubtful]:
                if record.by_model() and record.log in names:
                    passes.caught_in(record)

    def _inspect(self, namespace: dict[str, Any], checksums: bool) -> Inventory:
        lost = self._world.lost_graphs if self._world else set()
        found = walk.find(namespace, torch.cuda.CUDAGraph, nearby=True) if lost else []
        names = {id(each.value): each.path for each in found}
        graphs = [names.get(id(lost.pop()), "") for _ in range(len(lost))]
        cancelled, cut, self._cancelled, self._cut_threads = (
            self._cancelled,
            self._cut_threads,
            [],
            [],
        )
        return replace(
            inventory.take(namespace, checksums),
            cancelled=cancelled,
            cut_threads=cut,
            graphs=graphs,
        )


def _is_gloos(error: BaseException) -> bool:
    return "gloo/transport" in tracebacks.failure(error).summary


def _repair(order: tasks.RepairModels) -> dict[ModelKey, str]:
    problems = {}
    for model, passes in models.everyone():
        try:
            if passes.key in order.repairs:
                models.repair(model, order.repairs[passes.key])
        except Exception as error:
            problems[passes.key] = f"{type(error).__name__}: {error}"
            refusals.refuse(model, problems[passes.key])
    for engine in deepspeed_internals.engines():
        try:
            if (key := deepspeed_internals.key_of(engine)) in order.repairs:
                deepspeed_internals.disable(engine)
        except Exception as error:
            problems[key] = f"{type(error).__name__}: {error}"
    return problems


def _entries(records: list[Record]) -> list[Entry]:
    """The newest of each group's, which are the likeliest to have no match."""
    by_log: dict[GroupLog, list[Record]] = {}
    for record in sorted(records, key=lambda record: record.ticket):
        by_log.setdefault(record.log, []).append(record)
    return [record.entry() for some in by_log.values() for record in some[-_MAX_CALLS:]]
