"""A cluster's life from start to stop. The magics and `Cluster` are thin layers over this."""

import atexit
import linecache
import math
import os
import threading
import time
from collections.abc import Container, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from nbdist import ranksets
from nbdist.client.interrupt_guard import InterruptGuard, plain
from nbdist.client.observer import Observer
from nbdist.coordinator import launchers, status
from nbdist.coordinator.fleet import Fleet
from nbdist.coordinator.placement import Place
from nbdist.coordinator.recovery import Healer, Healing, world_group
from nbdist.coordinator.supervision import CellSupervisor, Outcome
from nbdist.diagnostics import recovery_report, stacks, wording
from nbdist.diagnostics.explain import Explainer
from nbdist.errors import DistributedError, StartError
from nbdist.protocol import tasks
from nbdist.protocol.options import Options
from nbdist.protocol.reports import Trace, cell_file
from nbdist.ranksets import BadOption, Ranks

_ASSIST_SECONDS = 1.0


class Session:
    def __init__(self, options: Options, observer: Observer) -> None:
        self.options = options
        self.raised: Sequence[int] = ()  # In the last cell.
        self.last_cell: int | None = None
        self.on_comm: Any = None  # Takes (engine, message) for each widget message from a rank.
        self._fleet: Fleet | None = None
        self._lock = threading.RLock()
        self._cells = 0
        self._cell_ranks: Sequence[int] = ()
        self._unhealed: int | None = None  # The failed task, while healing has to wait.
        self._owner = os.getpid()
        with InterruptGuard() as stop:
            self._start(options, stop, observer)

    @property
    def running(self) -> bool:
        return self._fleet is not None

    @property
    def ended(self) -> bool:
        """Stopped for good, and not just between old ranks and new in a restart."""
        if self.running or not self._lock.acquire(blocking=False):
            return False
        try:
            return not self.running
        finally:
            self._lock.release()

    @property
    def fleet(self) -> Fleet:
        if self._fleet is None:
            raise DistributedError("These ranks have been stopped. Start new ones.")
        return self._fleet

    @property
    def size(self) -> int:
        return len(self.fleet.members)

    def status(self) -> list[status.RankStatus]:
        if (fleet := self._fleet) is None:
            return []
        inbox = fleet.monitor.inbox
        return status.of(fleet.members, inbox.task if inbox else None)

    def stacks(self, ranks: Ranks = None) -> str:
        return stacks.describe(self.fleet, ranksets.parse(ranks, self.size))

    def summary(self) -> str:
        """`2 ranks on the CPU, over native`"""
        ranks = self.status()
        if not ranks:
            return "stopped"
        gpus = len({(rank.host, rank.device) for rank in ranks})
        where = "the CPU" if ranks[0].device == "cpu" else f"{gpus} GPU{'s' * (gpus > 1)}"
        over = "with no group" if ranks[0].transport == "none" else f"over {ranks[0].transport}"
        return f"{len(ranks)} rank{'s' * (len(ranks) > 1)} on {where}, {over}"

    def run_cell(
        self,
        code: str,
        ranks: Sequence[int],
        observer: Observer,
        *,
        timeout: float | None = None,
        trace: bool = False,
        number: int = 0,
        first_line: int = 1,
        notebook_names: Container[str] = (),
        autoreload: Sequence[tuple[str, str]] = (),
    ) -> None:
        if timeout is not None and not (timeout > 0 and math.isfinite(timeout)):
            raise BadOption(f"--timeout {timeout}: give a number of seconds above 0.")
        self._cells = self.last_cell = number = max(number, self._cells + 1)
        self._cell_ranks = ranks
        # For stacks that come without their source, from a crash or a rank that cannot answer.
        lines = ["\n"] * (first_line - 1) + code.splitlines(keepends=True)
        linecache.cache[cell_file(number)] = len(code), None, lines, cell_file(number)
        cell = tasks.RunCell(code, number, first_line, trace, autoreload)
        explainer = Explainer(number, notebook_names, self.options.backend != "none")
        self.perform(dict.fromkeys(ranks, cell), observer, timeout=timeout, explainer=explainer)

    def perform(
        self,
        work: dict[int, Any],
        observer: Observer,
        frames: Sequence[Any] = (),
        *,
        timeout: float | None = None,
        explainer: Explainer | None = None,
    ) -> Outcome:
        """Run the user's work. A fault is healed, and then raised."""
        explainer = explainer or Explainer(managed=self.options.backend != "none")
        with self.exclusively(), InterruptGuard() as stop:
            fleet = self.fleet
            self._prepare(list(work), stop, observer, explainer)
            supervisor = CellSupervisor(fleet, stop, observer, timeout, explainer.notice)
            try:
                outcome = supervisor.run(work, frames)
            except BaseException:
                self._unhealed = self._unhealed or max(member.submitted for member in fleet.members)
                raise
            if isinstance(next(iter(work.values())), tasks.RunCell | tasks.CallFunction):
                self.raised = outcome.ended("raised")
            damaged = fleet.aborted or any(report.damaged for report in outcome.reports.values())
            if not (outcome.failed or (damaged and not any(m.mourned for m in fleet.members))):
                return outcome
            healing = self._heal(outcome.task, stop, observer, outcome.broken)
            if outcome.failed or healing.replaced:
                raise explainer.error(outcome, healing)
            return outcome

    @contextmanager
    def exclusively(self) -> Iterator[None]:
        with self._lock:
            yield

    def query(self, work: dict[int, Any], seconds: float) -> dict[int, Any]:
        """Answers from those ranks that are free and quick. Never waits for a busy one."""
        fleet = self._fleet
        if fleet is None or not self._lock.acquire(blocking=False):
            return {}
        try:
            free = {rank: own for rank, own in work.items() if self._is_free(rank)}
            inbox, deadline = fleet.submit(free), time.monotonic() + seconds
            while len(inbox.finished) < len(free) and time.monotonic() < deadline:
                if any(fleet.members[rank].exit for rank in free):
                    break
                fleet.monitor.wait(0.02)
            return {rank: done.value for rank, done in sorted(inbox.finished.items())}
        finally:
            fleet.monitor.inbox = None
            self._lock.release()

    def assist(self, request: tasks.Assist, ranks: Sequence[int]) -> Any:
        for rank in filter(self._is_free, ranks):
            return self.query({rank: request}, _ASSIST_SECONDS).get(rank)
        return None

    def traces(self) -> list[Trace]:
        """The last cell's calls, from each rank that ran it and can still say."""
        answers = self.query(dict.fromkeys(self._cell_ranks, tasks.FetchTrace()), 60)
        return [
            trace for trace in answers.values() if trace is not None and trace.end > trace.start
        ]

    def restart(self, ranks: Ranks, changes: Mapping[str, Any], observer: Observer) -> None:
        with self.exclusively(), InterruptGuard() as stop:
            if ranks is None:
                self._start(self.options.changed(changes), stop, observer)
            elif changes:
                raise BadOption("--ranks replaces ranks as they were. Leave out the other options.")
            else:
                self._replace(ranksets.parse(ranks, self.size, "--ranks"), stop, observer)

    def stop(self) -> None:
        if os.getpid() != self._owner:  # A forked child of the kernel is exiting.
            return
        fleet, self._fleet = self._fleet, None
        atexit.unregister(self.stop)
        if fleet is not None:
            fleet.monitor.broken = "The ranks were stopped."
            with self._lock, InterruptGuard():
                fleet.close()

    def _is_free(self, rank: int) -> bool:
        member = self.fleet.members[rank]
        return member.connected and member.exit is None and not member.busy and member.responsive

    def _start(self, options: Options, stop: InterruptGuard, observer: Observer) -> None:
        # Before anything is ended, so that a bad option costs no variables.
        launchers.for_options(options)
        places: list[Place] | None = None
        if self._fleet is not None and self._fleet.suits(options):
            places = self._fleet.place(options)
        elif self._fleet is not None and self._fleet.same_hosts(options):
            self._fleet.place(options)
        try:
            if places is None:
                self.stop()
                self._fleet = Fleet(options)
                atexit.register(self.stop)
                self._fleet.on_comm = lambda *comm: self.on_comm and self.on_comm(*comm)
                self._fleet.launch(stop, observer)
                places = self._fleet.place(options)
            fleet = self.fleet
            fleet.clear(stop, observer)
            fleet.options = self.options = options
            self._unhealed, self._cell_ranks, self.raised = None, (), ()
            fleet.spawn(places, stop, observer)
            self._check_start(None)
            observer.notice("Forming the group…")
            self._check_start(Healer(fleet, stop, observer).form([world_group(fleet)], 1))
        except BaseException:
            self.stop()
            raise
        finally:
            observer.notice("")

    def _check_start(self, forming: Outcome | None) -> None:
        dead = {member.rank: member.exit for member in self.fleet.members if member.exit}
        if dead:
            rank, death = next(iter(dead.items()))
            text = f"rank {rank} {wording.death(death.code)} while starting.\n{death.log}"
            raise StartError(death.lost or text.strip(), dead)
        if forming is None:
            return
        if forming.interrupted:
            raise plain(KeyboardInterrupt("Stopped while the ranks formed their group."))
        if forming.failed or forming.busy:
            ranks = forming.ended("raised") or forming.busy or forming.ended("released")
            failure = next((done.failure for r in ranks if (done := forming.finished.get(r))), None)
            cause = forming.broken or (failure.traceback if failure else "It does not answer.")
            raise StartError(f"{ranksets.named(ranks)} could not join the group.\n{cause}", ranks)

    def _replace(self, ranks: list[int], stop: InterruptGuard, observer: Observer) -> None:
        fleet = self.fleet
        if obstacle := fleet.cannot_replace():
            raise BadOption(f"{obstacle} Use `%dist restart` without --ranks.")
        fleet.kill(ranks, stop, observer)
        healing = self._heal(self._unhealed or 0, stop, observer, fleet.failure())
        if healing.problem is not None:
            raise StartError(f"{healing.problem}\nRun `%dist restart` for fresh ranks.", ranks)
        survivors = [rank for rank in range(self.size) if rank not in healing.replaced]
        lines = [
            *recovery_report.replaced(sorted(healing.replaced), survivors),
            *recovery_report.models(healing),
        ]
        observer.remark(
            "\n".join(lines + [recovery_report.still_busy(list(healing.busy))] * bool(healing.busy))
        )

    def _prepare(
        self, ranks: list[int], stop: InterruptGuard, observer: Observer, explainer: Explainer
    ) -> None:
        """Deal with what happened between cells. A new, empty rank must not pass unnoticed."""
        fleet = self.fleet
        broken = fleet.failure()
        if not (broken or self._unhealed is not None or any(m.exit for m in fleet.members)):
            return
        dead = [member for member in fleet.members if member.exit]
        free = not any(fleet.members[rank].exit or fleet.members[rank].busy for rank in ranks)
        if dead and free and not broken and all(member.mourned for member in dead):
            return  # The survivors can still work alone.
        healing = self._heal(self._unhealed or 0, stop, observer, broken)
        reports = {member.rank: member.report for member in fleet.members}
        if broken or healing.replaced or healing.interrupted:
            between = Outcome(
                0, (), {}, {}, reports, broken=broken, interrupted=healing.interrupted
            )
            error = explainer.error(between, healing)
            error.args = (f"{error}\nThis cell was not run.",)
            raise error
        # The others can still work alone, which lets the user save what they hold.
        if stuck := [rank for rank in healing.busy if rank in ranks]:
            rows = [
                (r, [wording.place(reports[r].site), wording.source(reports[r].site)])
                for r in stuck
            ]
            lines = ["This cell was not run: an earlier one is still running."]
            lines += [
                *wording.table(row for row in rows if row[1][0]),
                recovery_report.still_busy(stuck),
            ]
            raise DistributedError("\n".join(lines), stuck)
        if remarks := list(recovery_report.models(healing)):
            observer.remark("\n".join(remarks))

    def _heal(
        self, task: int, stop: InterruptGuard, observer: Observer, broken: str | None
    ) -> Healing:
        healing = (
            Healing(problem=broken) if broken else Healer(self.fleet, stop, observer).heal(task)
        )
        self._unhealed = None if healing.done else self._unhealed or task
        observer.notice("")
        return healing
