"""Hands each kind of work to the part of the rank that does it."""

import gc
import pickle
import time
from collections.abc import Callable
from contextlib import nullcontext

import torch

from nbdist.group.world import World
from nbdist.protocol import checkpoints, control, tasks
from nbdist.protocol.work import Frames, Work
from nbdist.rank import tracebacks
from nbdist.rank.checkpoint.manager import CheckpointManager
from nbdist.rank.checkpoint.setup import SetUp
from nbdist.rank.inspect import Inspector
from nbdist.rank.inspect.tracing import Tracer
from nbdist.rank.integrations import optimizers
from nbdist.rank.interrupts import Interrupts
from nbdist.rank.ipython import prompts
from nbdist.rank.ipython.engine import Engine
from nbdist.rank.metrics import MetricsLog
from nbdist.rank.recovery.healing import Recovery
from nbdist.rank.scope import Scope
from nbdist.rank.variables import Variables


class Handlers:
    """The parts of a rank that do its work, and the last error, which they share."""

    def __init__(
        self,
        order: control.Spawn,
        device: torch.device,
        engine: Engine,
        scope: Scope,
        world: World | None,
        recovery: Recovery,
        interrupts: Interrupts,
        log: MetricsLog,
    ) -> None:
        self.last_error: BaseException | None = None  # For `%dist debug`.
        self.tracer = Tracer(world) if world else None
        self.variables = Variables(scope, device, order.beside_coordinator)
        self._order, self._engine, self._scope = order, engine, scope
        self._recovery, self._interrupts = recovery, interrupts
        self._inspector = Inspector(engine.shell, scope, device, self)
        spent = optimizers.spent_gradients
        self._checkpoints = CheckpointManager(scope.globals, order, device, log, spent)
        self._set_up = SetUp(engine.shell, world, self._checkpoints)

    def begin(self, work: Work[object]) -> None:
        """Let go of what earlier tasks hold, and this one has no use for."""
        self._inspector.begin(work)
        if self.last_error is None or not work.traits.allocates:
            return
        if tracebacks.is_out_of_memory(self.last_error):
            self.last_error = None  # Its frames may hold the tensors that filled memory.
            gc.collect()  # A library may have left the error in a cycle.
        elif isinstance(work, tasks.RunCell):
            self.last_error = None

    def do(self, work: Work[object], frames: Frames) -> object:
        """Do work on the main thread, and give its answer."""
        shell = self._engine.shell
        match work:
            case tasks.RunCell(setup=True):
                with self._set_up.cell(work.code) as flow:
                    self._run_cell(work)
                return flow
            case tasks.RunCell():
                self._run_cell(work)
            case tasks.Resume():
                pass  # Its cell has been abandoned already.
            case tasks.Assist():
                with shell.within(self._scope):
                    return shell.assist(work)
            case tasks.PostMortem():
                return self.last_error is not None and prompts.post_mortem(self.last_error)
            case tasks.Show() | tasks.FetchChunks() | tasks.ListMemory() | tasks.FreeMemory():
                return self._inspector.do(work)
            case tasks.QueryState() | tasks.Reconfigure() | tasks.Inspect() | tasks.RepairModels():
                return self._recovery.do(work, self._scope.copy())
            case checkpoints.Examine():
                return self._set_up.examine(work.code)
            case checkpoints.MakeWay():
                self._set_up.make_way(work)
            case checkpoints.Save() | checkpoints.Discard() | checkpoints.Locate():
                return self._checkpoints.do(work)
            case checkpoints.Check() | checkpoints.Apply():
                return self._checkpoints.do(work)
            case _:
                return self.variables.do(work, frames)
        return None

    def do_beside(self, work: Work[object], coordinator_time: Callable[[], float]) -> object:
        """Do concurrent work, on a thread of its own, and give its answer."""
        if not isinstance(work, tasks.FetchTrace):
            return self._checkpoints.write(work)
        # A round trip's error would put the ranks of one host out of step with each other.
        clock = time.time if self._order.beside_coordinator else coordinator_time
        return pickle.dumps(self.tracer.trace(clock)) if self.tracer else b""

    def note_failure(self, work: Work[object], error: BaseException) -> tasks.Failure:
        """Keep a program's error for the debugger, and give it as the user should see it."""
        failure = tracebacks.failure(error)
        if work.traits.program:
            self.last_error = error
        if tracebacks.is_out_of_memory(error):
            failure = self._inspector.with_largest(failure, error)
        return failure

    def _run_cell(self, cell: tasks.RunCell) -> None:
        shell, loop = self._engine.shell, self._engine.loop
        tracing = self.tracer.cell(cell.trace) if self.tracer else nullcontext()
        with tracing, shell.within(self._scope):
            self._interrupts.allow_awaiting(lambda: shell.run(cell), loop.run)
