"""One rank: it performs the tasks in its inbox, and can say at any moment how it stands."""

import itertools
import os
import sys
import threading
import time
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn

import torch

from nbdist import group, probes, training
from nbdist.group.dispatch import Released
from nbdist.group.world import World
from nbdist.protocol import checkpoints, control, tasks
from nbdist.protocol.metrics import NewRun
from nbdist.protocol.reports import Ending, Report
from nbdist.protocol.work import Frames, Traits, Work
from nbdist.rank import activity, debugging, isolation, link, settings, tracebacks
from nbdist.rank.debugging.debugger import Debugger
from nbdist.rank.environment import Environment
from nbdist.rank.halt import Point, SafePoints
from nbdist.rank.inbox import Inbox
from nbdist.rank.integrations import compilations, optimizers, trainers
from nbdist.rank.interrupts import Interrupts
from nbdist.rank.ipython import engine, event_loop, output, progress_bars, prompts
from nbdist.rank.metrics import MetricsLog
from nbdist.rank.mistakes.watcher import Watcher
from nbdist.rank.recovery.healing import Recovery
from nbdist.rank.repeats.step_log import StepLog
from nbdist.rank.resume.places import Standing
from nbdist.rank.scope import Scope
from nbdist.rank.script.main_module import MainModule
from nbdist.rank.signals import SignalGuard
from nbdist.rank.store import CoordinatorStore
from nbdist.rank.tasks import Handlers
from nbdist.rank.termination import Termination
from nbdist.rank.usage import Gauge

_WINDING_DOWN = "The script's own handler has had the signal, and it would stop again if resumed."


class Runtime:
    """Performs tasks on the main thread, one at a time, and publishes one `Finished` for each.

    A cell that halts ends its task, and goes on in another. The same loop serves the tasks
    between, on top of that cell's stack. Any thread may call `report`, which never waits for one.
    """

    def __init__(
        self, order: control.Spawn, device: torch.device, url: str, key: str, folder: Path
    ) -> None:
        if device.type == "cuda":  # The fork server has tried the others.
            probes.check(on_gpu=True)
        self.order, self.device = order, device
        self.ending: Ending | None = "ok"  # The last task's, or None while it runs.
        self.interrupts = Interrupts(
            protected=(group, output, link, event_loop, debugging),
            barriers=(Runtime._serve.__code__, event_loop.LOOP_BOUNDARY),
        )
        self._task = tasks.Task(0, tasks.Ping())
        self._halted = 0  # The task in which the cell began that stands beneath this one.
        self._began = self._ended = 0.0
        self._serials = itertools.count(1)
        self._reporting = threading.Lock()
        self.termination = Termination()
        self._gauge, self._signals = Gauge(device), SignalGuard(self.termination.handler)
        is_script, on_gpu = order.script is not None, device.type == "cuda"
        self._late_settings = settings.LateSettings(is_script) if on_gpu else None
        self._output = output.Output(folder / f"{order.engine}.out", self.interrupts.take)
        self._log = MetricsLog(self._output.flush)
        training.on_log, self._output.metrics = self._log.add, self._log.take
        training.on_new_run = lambda name: self._log.new_run(NewRun(name))
        trainers.watch(self._log)

        compilations.watch()

        self._link = link.Link(self, url, key)
        self.debugger = Debugger(self.interrupts, folder, lambda: self._link.tell(self.report()))
        store = CoordinatorStore(self._link.ask)
        self._world = world = self._make_world(store)
        self.recovery = Recovery(world, store, self._link.meet)
        self._steps = steps = StepLog(folder / f"rank{order.rank}.steps")
        self.safe_points = SafePoints(self.interrupts, world.ledger if world else None, self, steps)

        self._script = None
        if order.script is not None:
            self._script = MainModule(order.script, order, folder, self._output, world)
        with self._script.starting_engine() if self._script else nullcontext():
            self._engine = engine.start(order, url, key, folder, self._output)
        self.watcher = Watcher(world, self._engine.publish) if world and order.size > 1 else None
        self._scope = scope = Scope(self._engine.shell.user_ns)
        self._environment = Environment(order, device, folder, scope.globals)
        self._handlers = Handlers(
            order,
            device,
            self._engine,
            scope,
            world,
            self.recovery,
            self.interrupts,
            self._log,
            {} if self._script else self._environment.given,
            lambda place: self.safe_points.go_on(place.steps),
            self._script,
        )
        self.inbox = Inbox(self._perform_beside, self._engine.loop.wake)

    def run(self) -> None:
        """Serve tasks until this process is killed."""
        self._engine.shell.prepare()
        self._engine.shell.before_statement = self.safe_points.before_statement
        if self.watcher is not None:
            self.watcher.install()
        self.interrupts.install()
        self.termination.install()
        self._output.capture(self._engine.publish)
        self._streams = sys.stdout, sys.stderr
        progress_bars.install(self._output)
        prompts.install(self._output.send, self._link.answers, self._running, self.interrupts)
        if self._script is not None:
            self._script.install(self._engine.shell, self._environment.given, self._leave_script)
        self._link.start()
        if self.recovery.threads is not None:
            self.recovery.threads.exclude_present()
        self._serve()

    def report(self, in_passing: bool = False) -> Report:
        """Say how the rank stands. One `in_passing` says less of groups with calls under way."""
        on_main = threading.current_thread() is threading.main_thread()
        ledger = self._world.ledger if self._world else None
        with self._reporting:
            task, running = self._task.id, self.ending is None
            fields: dict[str, Any] = {}
            if ledger is not None:
                fields = activity.calls(ledger, self.recovery, task, running, in_passing)
            if running:
                fields |= activity.place()
            self._gauge.refresh(on_main, bool(ledger and ledger.has_early_calls()))
            return Report(
                rank=self.order.rank,
                serial=next(self._serials),
                task=task,
                ending=self.ending,
                probe=self._link.probe,
                damaged=self.recovery.damaged,
                presses=self.interrupts.delivered,
                handling=running and self.interrupts.is_being_handled(),
                safe_point=self.safe_points.reached,
                steps=self.safe_points.steps,
                turns=self._steps.turns,
                handles=self.termination.handled,
                repeats=self._steps.repeats,
                halted=self._halted,
                pause=self.debugger.pause,
                elapsed=(self._ended or time.monotonic()) - self._began if self._began else 0.0,
                usage=self._gauge.read(*((ledger.calls, ledger.bytes_moved) if ledger else (0, 0))),
                unguarded=probes.unguarded(),
                **fields,
            )

    # At a safe point.

    def arrive(self, halt: int) -> None:
        self.recovery.settle()
        self._link.tell(control.Arrived(halt, self.report()))

    def stop_at(self, point: Point) -> None:
        standing = Standing(self._engine.shell.statement, *point)
        self._handlers.cursor.stop_at(standing, self.safe_points.steps)
        self.termination.was_handled |= self.interrupts.users_handler() is not None

    def after_step(self) -> None:
        self._handlers.cursor.after_step()

    def serve_halted(self, cell: int, point: Point) -> None:
        began, tracer = self._began, self._handlers.tracer
        with (
            self._handlers.peaks.halted(),
            self._handlers.cursor.halted_at(Standing(self._engine.shell.statement, *point)),
            self._script.halted() if self._script else nullcontext(),
            self.interrupts.halted(),
            self._engine.loop.set_aside(),
            self._output.halted(),
            self._scope.halted_in(point.frames),
            optimizers.counted_apart(),
            training.unwatched(),
            isolation.outside_the_cell(self.device, self._streams),
            tracer.halted() if tracer else nullcontext(),
        ):
            self._signals.put_up()
            self._finish(tasks.Halted(), None, halted=cell)
            # A loop's safe point is inside a trace function, where Python has turned tracing off.
            resume = sys.call_tracing(self._serve, ())
            self._begin(resume, resumes=cell)
        self._began, self.interrupts.task = began, resume.id
        self._take_signals_back()
        if resume.work == tasks.Resume(abandon=True):
            raise Released("The cell cannot go on from its safe point.")

    # Tasks.

    def _serve(self) -> tasks.Task:
        """Perform what comes, until a task resumes the halted cell. Give that one."""
        while True:
            if not self._halted:
                self._engine.loop.idle(until=self.inbox.has_task)
            task, frames = self.inbox.take()
            if isinstance(task.work, tasks.Ping):
                self._engine.publish(tasks.Pong())
            elif isinstance(task.work, tasks.Resume) and self._halted:
                return task
            else:
                self._perform(task, frames)
            del task, frames  # Their bulk data.

    def _perform(self, task: tasks.Task, frames: Frames) -> None:
        value: object = None
        work, error = task.work, None
        self._begin(task)
        used = self._scope.used_by_halted() if self._halted and work.traits.program else {}
        try:
            if isinstance(work, checkpoints.Save) and self._script and self.termination.was_handled:
                value = checkpoints.Refusal(_WINDING_DOWN)
            elif work.traits.users:
                value = self._do_users(task, frames)
            elif isinstance(work, checkpoints.Recall):
                value = self._steps.recall(work)
            else:
                value = self._handlers.do(work, frames)
        except BaseException as raised:
            error = raised
        self.safe_points.end()
        if os.getpid() != self._gauge.pid:  # The cell forked, and this is the child.
            os._exit(_exit_code(error))
        if not self._halted:
            self._scope.forget_lent()
            self._handlers.end()
        rebound = [name for name, was in used.items() if self._scope.get(name, used) is not was]
        self._finish(value, error, self._halted, rebound)
        del error  # Its traceback holds this frame, and a cycle would keep every frame's tensors.

    def _perform_beside(self, task: tasks.Task) -> None:
        answer: object = False  # Anything but None, which stands for no answer yet.
        try:
            answer = self._handlers.do_beside(task.work, lambda: self._link.ask(control.GetTime()))
        finally:
            self._link.tell(control.Reply(task.id, answer))

    def _do_users(self, task: tasks.Task, frames: Frames) -> object:
        work = task.work

        def do() -> object:
            try:
                self._take_signals_back()
                with self._engine.shell.reloading(work):
                    return self._handlers.do(work, frames)
            finally:
                self._signals.put_up()
                if self._late_settings is not None:
                    self._late_settings.after_cell()

        # Outside the interruptible part, so that no press can leave it half undone.
        with self._as_notebook(work), self._isolation(work.traits), self._watching(work.traits):
            value = self.interrupts.allow(task.id, do)
            self.recovery.settle()
        return value

    def _as_notebook(self, work: Work[object]) -> AbstractContextManager[None]:
        """Lend a script's rank to a notebook's work. A snapshot sees it as the script does."""
        is_ours = tasks.is_scripts(work) or type(work).__module__ == checkpoints.__name__
        return self._script.visited() if self._script and not is_ours else nullcontext()

    def _leave_script(self) -> NoReturn:
        """End the script's task with its stack as it stands, and serve the rest on top of that."""
        self.recovery.settle()
        self.safe_points.end()
        self.interrupts.task = None
        self._finish(None, None, 0)
        while True:
            self._serve()

    def _watching(self, traits: Traits) -> AbstractContextManager[None]:
        if self.watcher is not None and traits.program and not self._halted:
            return self.watcher.watching()
        return nullcontext()

    def _isolation(self, traits: Traits) -> AbstractContextManager[None]:
        if traits.isolated == "always" or (traits.isolated == "as a visit" and self._halted):
            return isolation.isolated(self._scope, self.device)
        if traits.pickles and self._halted:
            return isolation.same_random_state(self.device)
        return nullcontext()

    def _begin(self, task: tasks.Task, resumes: int = 0) -> None:
        users = task.work.traits.users
        self._steps.begin(task.work, bool(self._halted))
        with self._reporting:
            self._task, self.ending, self.interrupts.delivered = task, None, 0
            self.safe_points.begin(resumes or task.id, self._halted)
            if resumes:
                self._halted = 0
            if users:
                self._began, self._ended = time.monotonic(), 0.0
        self.recovery.begin(task.id, users)
        if not resumes:
            self._handlers.begin(task.work)
        self._environment.prepare(task)
        if users:
            self._output.begin(task.id)
            self._link.wake()
            self.debugger.begin(task.id)

    def _finish(
        self, value: object, error: BaseException | None, halted: int, rebound: Sequence[str] = ()
    ) -> None:
        self.debugger.end(halts=isinstance(value, tasks.Halted))
        work = self._task.work
        ending: Ending = "ok" if error is None else "raised"
        if self.interrupts.delivered and error is not None:
            ending = "interrupted"
        elif (isinstance(work, tasks.Resume) and work.abandon) or self.recovery.was_released(error):
            ending = "released"
        failure = where = None
        if error is not None:
            failure, where = self._failure(work, error), tracebacks.innermost_users_line(error)
        self._steps.end(bool(halted), error is None, self.safe_points.steps)
        self._log.end_task()
        self._output.end()
        with self._reporting:
            self.ending, self._halted = ending, halted
            if work.traits.users:
                self._ended = time.monotonic()
        finished = tasks.Finished(self.report(), value, failure, where, rebound)
        self._engine.publish(finished, self._handlers.variables.take_frames())

    def _failure(self, work: Work[object], error: BaseException) -> tasks.Failure:
        failure = self._handlers.note_failure(work, error)
        if failure.fatal and self._world is not None:
            self._world.ledger.gpu_failed = True
        if self.device.type != "cuda":
            return failure
        advice = settings.advice_on_sharing(failure.summary, self.device, self.order.local_rank)
        return replace(failure, traceback=failure.traceback + advice)

    def _running(self) -> int | None:
        return None if self.ending else self._task.id

    def _take_signals_back(self) -> None:
        for news in self._signals.take_down():
            print(news, file=sys.stderr)

    def _make_world(self, store: CoordinatorStore) -> World | None:
        order = self.order
        if order.backend == "none":
            return None
        world = World(store, order.rank, order.size, order.backend, self.device, True)
        world.take_interrupt, world.tell_coordinator = self.interrupts.take, self._link.tell
        world.hides_default = order.script is not None
        if world.hides_default and self._late_settings is not None:
            world.before_init = self._late_settings.before_group
        self._output.timestamps.ledger = world.ledger
        return world


def _exit_code(error: BaseException | None) -> int:
    """Give the code with which Python would end a script."""
    code = error.code if isinstance(error, SystemExit) else None
    if error is not None and not isinstance(error, SystemExit):
        code = tracebacks.failure(error).traceback
    if code is None or isinstance(code, int):
        return code or 0
    print(code, file=sys.stderr)
    return 1
