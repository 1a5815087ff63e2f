"""Runs other tasks while a cell stands at a safe point, and hides them from that cell."""

import asyncio
import sys
from collections.abc import Callable, Coroutine, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, redirect_stderr, redirect_stdout
from queue import Queue
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from nbdist.protocol import control, tasks
from nbdist.rank.integrations import models
from nbdist.rank.state import randomness, walk

_MAY_RUN_MODELS = (tasks.RunCell, tasks.CallFunction, tasks.Pull, tasks.Push)
_BATCH_NORM: Any = torch.nn.BatchNorm1d.__base__  # That of every kind.
_MODES = "The job's modules are back in the train or eval mode that it had them in."

Perform = Callable[[tasks.Task, list[Any]], Coroutine[Any, Any, None]]


class Visits:
    """The main thread's. It takes the tasks that the reporter's thread puts in `inbox`."""

    def __init__(
        self,
        inbox: Queue[control.Visit],
        perform: Perform,
        namespace: dict[str, Any],
        device: torch.device,
    ) -> None:
        self.active = False
        self._inbox, self._perform = inbox, perform
        self._namespace, self._device = namespace, device
        self._streams = sys.stdout, sys.stderr
        self._loop: asyncio.AbstractEventLoop | None = None

    def serve(self) -> tasks.Task:
        """Gives the task in which the cell goes on."""
        # A loop's safe point is inside a trace function, where Python has turned tracing off.
        return sys.call_tracing(self._serve, ())

    def around(self, work: Any) -> Any:
        """A context in which the user's work can run the paused cell's models, and change none."""
        wanted = self.active and isinstance(work, _MAY_RUN_MODELS)
        return self._undisturbed() if wanted else nullcontext()

    def _serve(self) -> tasks.Task:
        self._loop = self._loop or asyncio.new_event_loop()
        with self._outside_the_cell():
            while not isinstance((visit := self._inbox.get()).task.work, tasks.Resume):
                frames = [memoryview(frame) for frame in visit.frames]
                self._loop.run_until_complete(self._perform(visit.task, frames))
        return visit.task

    @contextmanager
    def _outside_the_cell(self) -> Iterator[None]:
        """Out of its event loop, and of any `with` block that it has paused in."""
        loop, task = asyncio.get_running_loop(), asyncio.current_task()
        assert task is not None
        asyncio._leave_task(loop, task)
        asyncio._set_running_loop(None)
        self.active = True
        try:
            with (
                torch.inference_mode(False),
                torch.enable_grad(),
                torch.autocast(self._device.type, enabled=False),
                redirect_stdout(self._streams[0]),
                redirect_stderr(self._streams[1]),
            ):
                yield
        finally:
            self.active = False
            asyncio._set_running_loop(loop)
            asyncio._enter_task(loop, task)

    @contextmanager
    def _undisturbed(self) -> Iterator[None]:
        with ExitStack() as undo:
            undo.callback(randomness.restore, randomness.capture(self._device), self._device)
            modes = {module: module.training for module in self._modules()}
            undo.callback(_restore_modes, modes)
            for module in modes:
                if isinstance(module, _BATCH_NORM) and module.track_running_stats:
                    module.track_running_stats = False  # It still uses them to evaluate.
                    undo.callback(setattr, module, "track_running_stats", True)
                elif isinstance(module, DistributedDataParallel):
                    flag = "require_forward_param_sync"
                    undo.callback(setattr, module, flag, getattr(module, flag))
            for module in models.sharded_modules():
                if not models.is_gathered(module):
                    undo.callback(module.reshard)
            yield

    def _modules(self) -> set[torch.nn.Module]:
        roots = [each.value for each in walk.find(self._namespace, torch.nn.Module, nearby=True)]
        found: set[torch.nn.Module] = set()
        for root in [*roots, *(model for model, _ in models.everyone())]:
            if isinstance(root, torch.nn.Module) and root not in found:
                found.update(root.modules())
        return found


def _restore_modes(modes: dict[torch.nn.Module, bool]) -> None:
    changed = [module for module, training in modes.items() if module.training != training]
    for module in changed:
        module.training = modes[module]
    if changed:
        print(_MODES, file=sys.stderr)
