"""Hands each kind of work to the part of the rank that does it."""

import gc
import pickle
import time
from collections import ChainMap
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from types import CodeType

import torch

from nbdist.group.world import World
from nbdist.protocol import checkpoints, control, tasks
from nbdist.protocol.work import Frames, Work
from nbdist.rank import tracebacks
from nbdist.rank.checkpoint.describing import Describer
from nbdist.rank.checkpoint.manager import CheckpointManager
from nbdist.rank.checkpoint.setup import SetUp
from nbdist.rank.inspect import Inspector
from nbdist.rank.inspect.peaks import Peaks
from nbdist.rank.inspect.tracing import Tracer
from nbdist.rank.integrations import by_hand, optimizers
from nbdist.rank.interrupts import Interrupts
from nbdist.rank.ipython import prompts
from nbdist.rank.ipython.engine import Engine
from nbdist.rank.metrics import MetricsLog
from nbdist.rank.recovery.healing import Recovery
from nbdist.rank.resume.cursor import Cursor
from nbdist.rank.resume.places import Place
from nbdist.rank.scope import Scope
from nbdist.rank.script.main_module import MainModule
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
        given: Mapping[str, object],
        go_on: Callable[[Place], None],
        script: MainModule | None,
    ) -> None:
        self.last_error: BaseException | None = None  # For `%dist debug`.
        self.peaks = Peaks(device, recovery.allocator_may_block)
        self.tracer = Tracer(world, self.peaks.read_gpu) if world else None
        self.variables = Variables(scope, device, order.beside_coordinator)
        self._order, self._engine, self._scope = order, engine, scope
        self._recovery, self._interrupts, self._device = recovery, interrupts, device
        self._inspector = Inspector(engine.shell, scope, device, self, self.peaks)
        self._go_on, self.cursor = go_on, Cursor(scope.globals, device)
        self._script = script
        self._set_up = SetUp(engine.shell, world)
        hidden = ChainMap(dict(given), engine.shell.user_ns_hidden)
        names, spent = self._set_up.names, optimizers.spent_gradients
        self._describer = describer = Describer(scope, hidden, self.cursor, names, spent)
        self._checkpoints = CheckpointManager(scope, order, device, log, describer, self.cursor)
        engine.shell.on_reset = lambda: self.cursor.give_up("the variables have been reset since")

    def begin(self, work: Work[object]) -> None:
        """Let go of what earlier tasks hold, and this one has no use for."""
        self._inspector.begin(work)
        if isinstance(work, tasks.FreeMemory):
            self.cursor.give_up("`%dist free` has dropped it")
        if self.last_error is None or not work.traits.allocates:
            return
        if tracebacks.is_out_of_memory(self.last_error):
            self.last_error = None  # Its frames may hold the tensors that filled memory.
            self.cursor.give_up("memory has run out since")
            gc.collect()  # A library may have left the error in a cycle.
        elif isinstance(work, tasks.RunCell):
            self.last_error = None

    def end(self) -> None:
        """Note that a task has ended, and that no cell stands beneath it."""
        self.cursor.end_task()
        self._describer.photographer.bulks.clear()

    def do(self, work: Work[object], frames: Frames) -> object:
        """Do work on the main thread, and give its answer."""
        shell = self._engine.shell
        match work:
            case tasks.RunCell(setup=True):
                inputs = self._set_up.names(work.code).needs & self._scope.keys()
                with self._set_up.cell(work.code) as flow:
                    self._run_cell(work)
                self._checkpoints.adopt(flow.binds)
                self._describer.photographer.note_set_up(flow.binds, inputs)
                return flow
            case tasks.RunCell():
                self._run_cell(work)
            case tasks.ReadScript() if self._script:
                return self._script.read()
            case tasks.EndScript() if self._script:
                if work.exits:
                    self.last_error = None
                    self.cursor.give_up("the script has exited")
                self._script.end(work)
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
            case checkpoints.GetOffer():
                return self.cursor.offer()
            case checkpoints.TakeOffer():
                self.cursor.take_offer()
            case checkpoints.Save() | checkpoints.Discard() | checkpoints.Locate():
                return self._checkpoints.do(work)
            case checkpoints.MakeWay() | checkpoints.Check():
                self._set_up.forget_meshes()
                if self._script is not None:  # A loader's new workers may import it.
                    self._script.locate()
                return self._checkpoints.do(work)
            case checkpoints.Apply(groups) | checkpoints.Abandon(groups):
                answer = self._checkpoints.do(work)
                if groups:
                    self._set_up.destroy(groups)
                return answer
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
        place = self.cursor.begin(cell.code, cell.resumes) or Place()

        def go_on(code: CodeType) -> CodeType:
            self._go_on(place)
            return place.enter(code, self._device)

        start = place.statement, go_on
        done = place.steps[-1] if place.steps else 0
        counting = by_hand.counted(done) if cell.kept else nullcontext()
        with self.peaks.cell(cell.number), tracing, counting, shell.within(self._scope):
            if cell.command and self._script:
                self._script.run(cell.code, place, go_on)
            else:
                self._interrupts.allow_awaiting(lambda: shell.run(cell, *start), loop.run)
