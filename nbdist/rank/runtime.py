"""One rank: it performs the coordinator's tasks, and can say at any moment how it stands."""

import gc
import importlib
import itertools
import os
import pickle
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from types import CodeType
from typing import Any

import torch

import nbdist
from nbdist import group, probes, training
from nbdist.frames import of_all_threads, site_of, users_frame
from nbdist.group.dispatch import Released
from nbdist.group.ledger import Ledger
from nbdist.group.world import World
from nbdist.protocol import checkpoints, syncing, tasks
from nbdist.protocol.control import Arrived, Spawn
from nbdist.protocol.reports import Ending, Report
from nbdist.rank import inspect, link, settings, tracebacks, visits
from nbdist.rank.checkpoint.manager import CheckpointManager
from nbdist.rank.checkpoint.setup import SetUp
from nbdist.rank.halt import SafePoints
from nbdist.rank.inspect.tracing import Tracer
from nbdist.rank.integrations import optimizers
from nbdist.rank.interrupts import Interrupts
from nbdist.rank.ipython import output, progress_bars, prompts
from nbdist.rank.ipython.output import Output
from nbdist.rank.ipython.shell import RankShell
from nbdist.rank.link import Link
from nbdist.rank.metrics import MetricsLog
from nbdist.rank.recovery.healing import Recovery
from nbdist.rank.signals import SignalGuard
from nbdist.rank.store import CoordinatorStore
from nbdist.rank.usage import Gauge
from nbdist.rank.variables import Variables

_USERS_WORK = (
    *(tasks.RunCell, tasks.CallFunction, tasks.Push, tasks.Pull, tasks.PostMortem),
    checkpoints.Work,  # A `state_dict` is the user's code too.
)
_TORCHRUNS = {
    "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK", "MASTER_ADDR",
    "MASTER_PORT",
}  # fmt: skip
_MAY_ALLOCATE = (tasks.RunCell, tasks.CallFunction, tasks.Push)


class Rank:
    """The main thread performs tasks, one at a time, and publishes one `Finished` for each.

    A cell that pauses ends its task, and goes on in another. The tasks between run on its stack.
    Any thread may call `report`, which never waits for the task.
    """

    def __init__(self, order: Spawn, device: torch.device, url: str, key: str, log: Path) -> None:
        probes.check(on_gpu=device.type == "cuda")
        self.order = order
        self.device = device
        self.task = 0
        self.ending: Ending | None = "ok"
        self.interrupts = Interrupts(protected=(group, output, link))
        self.output = Output(log, self.interrupts.take)
        self.log = MetricsLog()
        training.on_log = self.log.add
        self.output.metrics = self.log.take
        self.link = Link(self, url, key)
        self.world: World | None = None
        self._tracer: Tracer | None = None
        store = CoordinatorStore(self.link.ask)
        if order.backend != "none":
            self.world = World(store, order.rank, order.size, order.backend, device, True)
            self.world.take_interrupt = self.interrupts.take
            self._tracer = Tracer(self.world)
            self.output.timestamps.ledger = self.world.ledger
            self.world.tell_coordinator = self.link.tell
        self.recovery = Recovery(self.world, store, self.link.meet)
        self.safe_points = SafePoints(self.interrupts, self.world.ledger if self.world else None)
        self._gauge = Gauge(device)
        self._late_settings = settings.LateSettings() if device.type == "cuda" else None
        self._serials = itertools.count(1)
        self._reporting = threading.Lock()
        self._began = self._ended = 0.0
        self.last_error: BaseException | None = None
        self._path: list[str] = []
        self._synced = log.with_name(syncing.FOLDER)
        self._is_new = True
        self._signals = SignalGuard()
        self._abandoned = False
        self.safe_points.on_arrival, self.safe_points.on_pause = self._arrive, self._pause

    def attach(self, shell: RankShell, publish: Callable[..., None]) -> None:
        self._shell, self._publish = shell, publish
        self._variables = Variables(shell.user_ns, self.device, self.order.beside_coordinator)
        self.checkpoints = CheckpointManager(
            shell.user_ns, self.order, self.device, self.log, optimizers.spent_gradients
        )
        self.set_up = SetUp(shell, self.world, self.checkpoints)
        self._inspector = inspect.Inspector(shell, self.device, self)
        shell.prepare()
        shell.before_statement = self.safe_points.before_statement
        self._provide_names()
        sys.argv = [""]
        self.interrupts.install()
        self.output.capture(publish)
        self._visits = visits.Visits(self.link.visits, self.perform, shell.user_ns, self.device)
        progress_bars.install(self.output)
        prompts.install(
            self.output.send, self.link.answers, lambda: None if self.ending else self.task
        )
        self.link.start()

    async def perform(self, task: tasks.Task | tasks.Ping, frames: list[Any]) -> None:
        if isinstance(task, tasks.Ping):
            return self._publish(tasks.Pong())
        users = isinstance(task.work, (*_USERS_WORK, *inspect.USERS_WORK))
        self._begin(task, users)
        value, error = None, None
        try:
            if users:
                value = await self.interrupts.allow(
                    task.id, lambda: self._do_users(task.work, frames)
                )
                self.recovery.settle()
            else:
                value = await self._do(task.work, frames)
        except BaseException as raised:
            error = raised
        self.safe_points.end()
        if os.getpid() != self._gauge.pid:  # The cell forked, and this is the child.
            os._exit(_exit_code(error))
        self._finish(task, users, value, error)
        del error  # Its traceback holds this frame, and a cycle would keep every frame's tensors.
        return None

    def report(self, in_passing: bool = False) -> Report:
        """One that is `in_passing` says less of a group whose calls are under way."""
        on_main = threading.current_thread() is threading.main_thread()
        with self._reporting:
            state: dict[str, Any] = {}
            calls = bytes_moved = 0
            if (world := self.world) is not None:
                ledger = world.ledger
                calls, bytes_moved = ledger.calls, ledger.bytes_moved
                state = self._calls(ledger, in_passing and self.ending is None)
            if self.ending is None:
                innermost, users_line = _main_threads_place()
                state["in_distributed"] = "torch/distributed" in innermost.co_filename
                state["site"] = users_line and site_of(*users_line)
            self._gauge.refresh(on_main, bool(world and world.ledger.has_early_calls()))
            return Report(
                rank=self.order.rank,
                serial=next(self._serials),
                task=self.task,
                ending=self.ending,
                probe=self.link.probe,
                damaged=self.recovery.damaged,
                presses=self.interrupts.delivered,
                handling=self.ending is None and self.interrupts.is_being_handled(),
                safe_point=self.safe_points.reached,
                steps=self.safe_points.steps,
                elapsed=(self._ended or time.monotonic()) - self._began if self._began else 0.0,
                usage=self._gauge.read(calls, bytes_moved),
                unguarded=probes.unguarded(),
                **state,
            )

    def _calls(self, ledger: Ledger, in_passing: bool) -> dict[str, Any]:
        """The fields of a report that a diagnosis reads."""
        assert self.recovery.threads is not None
        running, waits, main_is_parked, synchronizing = self.recovery.threads.activity()
        groups, wait = ledger.read(in_passing)
        if wait and wait.early and not wait.log.down and self.task == self.recovery.users_task:
            running -= synchronizing  # They wait for that call too. Recovery would release them.
        in_flight = self.recovery.in_flight()
        if self.ending is None and main_is_parked and len(waits) == 1 and not (running or wait):
            wait = waits.pop()  # Nothing but that thread can wake the cell.
        return {
            "groups": groups,
            "wait": wait and wait.entry(),
            "waited": time.perf_counter() - (wait.waited_from or wait.start) if wait else 0.0,
            "in_flight": in_flight and in_flight.entry(),
            "progress": ledger.progress,
            "threads_calling": not running.isdisjoint(list(ledger.callers)),
            "threads_running": bool(running),
            "thread_waits": tuple(record.entry() for record in waits),
        }

    def _begin(self, task: tasks.Task, users: bool) -> None:
        with self._reporting:
            self.task, self.ending, self.interrupts.delivered = task.id, None, 0
            self._abandoned = False
            self.safe_points.begin(task.id)
            if users:
                self._began, self._ended = time.monotonic(), 0.0
        if self.recovery.threads is not None and self._is_new:
            self.recovery.threads.exclude_present()
        self._is_new = False
        self.recovery.begin(task.id, users)
        self._forget_last_error(task.work)
        self._inspector.begin(task.work)
        if task.directory is not None:
            with suppress(OSError):  # Another host may not have it.
                os.chdir(task.directory)
        if task.path is not None:
            given = [entry.replace(syncing.PREFIX, f"{self._synced}/", 1) for entry in task.path]
            own = [entry for entry in sys.path if entry not in (*given, *self._path)]
            self._path = given
            sys.path[:] = given + own
        if users:
            if self._synced.exists():
                importlib.invalidate_caches()
            self._provide_names()
            for name in _TORCHRUNS & self.order.env.keys():  # Lightning, for one, removes some.
                os.environ.setdefault(name, self.order.env[name])
            self.output.begin(task.id)
            self.link.wake()

    def _arrive(self, pause: int) -> None:
        self.recovery.settle()
        self.link.tell(Arrived(pause, self.report()))

    def _pause(self) -> None:
        began = self._began
        with (
            self.interrupts.paused(sys._getframe()),
            optimizers.counted_apart(),
            self.output.paused(),
        ):
            self._signals.put_up()
            self._finish(tasks.Task(self.task, None), True, tasks.Paused(), None)
            task = self._visits.serve()
            self._begin(task, True)
        self._began, self._abandoned, self.interrupts.task = began, task.work.abandon, task.id
        for news in self._signals.take_down():
            print(news, file=sys.stderr)
        if self._abandoned:
            raise Released("The cell cannot go on from its safe point.")

    async def _do_users(self, work: Any, frames: list[Any]) -> Any:
        try:
            for news in self._signals.take_down():
                print(news, file=sys.stderr)
            with self._shell.reloading(work), self._visits.around(work):
                return await self._do(work, frames)
        finally:
            self._signals.put_up()
            if self._late_settings is not None:
                self._late_settings.after_cell()

    async def _do(self, work: Any, frames: list[Any]) -> Any:
        match work:
            case tasks.RunCell(setup=True):
                with self.set_up.cell(work.code) as flow:
                    await self._run_cell(work)
                return flow
            case tasks.RunCell():
                return await self._run_cell(work)
            case checkpoints.Examine():
                return self.set_up.examine(work.code)
            case checkpoints.MakeWay():
                return self.set_up.make_way(work)
            case checkpoints.Work():
                return self.checkpoints.do(work)
            case tasks.Assist():
                return self._shell.assist(work)
            case tasks.PostMortem():
                return self.last_error is not None and prompts.post_mortem(self.last_error)
            case tasks.Show() | tasks.FetchChunks() | tasks.ListMemory() | tasks.FreeMemory():
                return self._inspector.do(work)
            case tasks.FetchTrace():
                # A round trip's error would put the ranks of one host out of step with each other.
                local = self.order.beside_coordinator
                clock = time.time if local else lambda: self.link.ask("clock")
                return self._tracer and pickle.dumps(self._tracer.trace(clock))
            case tasks.QueryState() | tasks.Reconfigure() | tasks.Inspect() | tasks.RepairModels():
                return self.recovery.do(work, self._shell.user_ns)
        return self._variables.do(work, frames)

    async def _run_cell(self, cell: tasks.RunCell) -> None:
        if self._tracer is None:
            return await self._shell.run(cell)
        self._tracer.begin(cell.trace)
        try:
            return await self._shell.run(cell)
        finally:
            self._tracer.end()

    def _forget_last_error(self, work: Any) -> None:
        """It is kept for `%dist debug`, but its frames may hold the tensors that filled memory."""
        if self.last_error is None or not isinstance(work, _MAY_ALLOCATE):
            return
        if tracebacks.is_out_of_memory(self.last_error):
            self.last_error = None
            gc.collect()  # A library may have left the error in a cycle.
        elif isinstance(work, tasks.RunCell):
            self.last_error = None

    def _provide_names(self) -> None:
        """Again for each cell, so that they come back after %reset."""
        given = {
            "rank": self.order.rank,
            "world_size": self.order.size,
            "local_rank": self.order.local_rank,
            "device": self.device,
            "torch": torch,
            "dist": torch.distributed,
            "nbdist": nbdist,
        }
        for name, value in given.items():
            self._shell.user_ns.setdefault(name, value)

    def _finish(
        self, task: tasks.Task, users: bool, value: Any, error: BaseException | None
    ) -> None:
        ending: Ending = "ok" if error is None else "raised"
        if self.interrupts.delivered and error is not None:
            ending = "interrupted"
        elif self._abandoned or self.recovery.was_released(error):
            ending = "released"
        failure = where = None
        if error is not None:
            failure, where = tracebacks.failure(error), tracebacks.innermost_users_line(error)
            if self.device.type == "cuda":
                advice = settings.advice_on_sharing(
                    failure.summary, self.device, self.order.local_rank
                )
                failure = replace(failure, traceback=failure.traceback + advice)
            if failure.fatal and self.world is not None:
                self.world.ledger.gpu_failed = True
            if isinstance(task.work, tasks.RunCell | tasks.CallFunction):
                self.last_error = error
            if tracebacks.is_out_of_memory(error):
                failure = self._inspector.with_largest(failure, error)
        self.log.await_gpu()
        self.output.flush()
        self.output.busy = False
        with self._reporting:
            self.ending = ending
            self._ended = time.monotonic() if users else self._ended
        finished = tasks.Finished(self.report(), value, failure, where)
        self._publish(finished, self._variables.take_frames())


def _exit_code(error: BaseException | None) -> int:
    """As Python's own, at the end of a script."""
    code = error.code if isinstance(error, SystemExit) else None
    if error is not None and not isinstance(error, SystemExit):
        code = tracebacks.failure(error).traceback
    if code is None or isinstance(code, int):
        return code or 0
    print(code, file=sys.stderr)
    return 1


def _main_threads_place() -> tuple[CodeType, tuple[CodeType, int] | None]:
    """Its innermost code, and the innermost line of the user's."""
    with of_all_threads() as frames:
        innermost = frames[threading.main_thread().ident or 0]
        frame = users_frame(innermost)
        return innermost.f_code, (frame.f_code, frame.f_lineno) if frame else None
