"""A rank's part in healing, which the coordinator leads."""

import time
from typing import Any

from torch.distributed import Store

from nbdist.engine import models
from nbdist.engine.unmanaged import UnmanagedGroups
from nbdist.group import torch_internals
from nbdist.group.ledger import Record
from nbdist.group.world import World
from nbdist.protocol import tasks
from nbdist.protocol.reports import WORLD

_DRAIN_SECONDS, _DRAIN_POLL_SECONDS = 0.3, 0.002


class Recovery:
    """Knows what a task left open, and mends it on the main thread. Any thread may `abort`."""

    def __init__(self, world: World | None, store: Store) -> None:
        self._world = world
        self._unmanaged = UnmanagedGroups(store) if world is None else None
        self._task = self._calls_before = 0
        self._began = 0.0
        self._exposed = False
        models.watch_for_models()

    @property
    def damaged(self) -> bool:
        return (
            self._unmanaged.aborted
            if self._unmanaged
            else bool(self._world and self._world.damaged)
        )

    def begin(self, task: int, users: bool) -> None:
        if self._world is not None:
            self._world.disrupted = False
            self._world.ledger.spent.clear()
            self._began = time.perf_counter()
            if users:
                self._task, self._calls_before = task, self._world.ledger.calls
                if not self._world.ledger.open:
                    self._world.ledger.callers.clear()

    def settle(self) -> None:
        """A task ends only when its calls have, even those that returned early."""
        if self._world is not None:
            self._world.settle(self._awaited_now)

    def in_flight(self) -> Record | None:
        return self._world.ledger.in_flight(after=self._calls_before) if self._world else None

    def _awaited_now(self, record: Record) -> bool:
        return record.awaited_ticket > 0 and (record.waited_from or 0) >= self._began

    def abort(self, generation: int) -> None:
        if self._world is not None:
            self._world.abort(generation)
        elif self._unmanaged is not None:
            self._unmanaged.abort(generation)

    def gives_up_waiting(self) -> bool:
        """For a wait in the store."""
        if self._world is None:
            return self.damaged
        self._world.disrupted |= self._world.aborted
        return self._world.aborted

    def was_released(self, error: BaseException | None) -> bool:
        world = self._world
        if world is None:
            return error is not None and (self.damaged or "gloo/transport" in str(error))
        # A failed future raises in torch's code, so that the group never sees the exception.
        world.ledger.sweep()
        wait = world.ledger.waiting_for()
        failed = wait is not None and wait.error is not None and self._awaited_now(wait)
        return world.disrupted or failed

    def do(self, work: Any, namespace: dict[str, Any]) -> Any:
        if isinstance(work, tasks.QueryState):
            return self._state(work.failed_task)
        if isinstance(work, tasks.Reconfigure):
            return self._form(work)
        exposed, self._exposed = self._exposed, False
        names = {id(value): name for name, value in reversed(namespace.items()) if name[:1] != "_"}
        lost = self._world.lost_graphs if self._world else set()
        graphs = [tasks.LostGraph(names.get(id(lost.pop()), "")) for _ in range(len(lost))]
        return [*models.repair(names, work.drop_gradients, exposed), *graphs]

    def _state(self, failed_task: int) -> tasks.StateReply:
        world = self._world
        if world is None:
            return tasks.StateReply([], 0, False, False)
        ledger = world.ledger
        # Healthy calls may still be under way on a GPU, and aborting those would spoil tensors.
        deadline = time.monotonic() + _DRAIN_SECONDS
        ledger.sweep()
        while ledger.waiting_for() and not world.damaged and time.monotonic() < deadline:
            time.sleep(_DRAIN_POLL_SECONDS)
            ledger.sweep()
        for group in world.groups.values():
            group.drop_batch()
        return tasks.StateReply(
            groups=[group.spec for group in world.groups.values()],
            group_count=torch_internals.group_count(),
            made_calls=self._task == failed_task and ledger.calls > self._calls_before,
            mid_step=models.any_mid_step() or any(r.by_model() for r in list(ledger.open.values())),
        )

    def _form(self, order: tasks.Reconfigure) -> tasks.Configured:
        world = self._world
        if world is None:
            assert self._unmanaged is not None
            self._unmanaged.discard(order.generation)
            return tasks.Configured("none")
        self._exposed |= any(r.early and r.awaited_ticket for r in list(world.ledger.open.values()))
        world.form(order.generation, order.groups, order.group_count)
        transports = world.groups[WORLD].dispatcher.transports
        notes = dict.fromkeys(transport.note for transport in transports if transport.note)
        return tasks.Configured(transports[-1].name, "; ".join(notes))
