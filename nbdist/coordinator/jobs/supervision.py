"""Sees one task through: whatever the ranks do, this returns."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace

from nbdist import ranksets
from nbdist.coordinator.cluster.state import Steps
from nbdist.coordinator.halt import HaltPhase
from nbdist.coordinator.jobs.job import Job
from nbdist.coordinator.jobs.prompts import Prompter
from nbdist.coordinator.jobs.stopping import Stop
from nbdist.diagnostics import damage, diagnosis
from nbdist.diagnostics.diagnosis import Verdict
from nbdist.diagnostics.outcome import Outcome
from nbdist.protocol import control, debugging, requests
from nbdist.protocol.reports import Report

_DIAGNOSIS_SECONDS = 0.03
_LATECOMER_SECONDS = 0.3  # Lets ranks that are a moment behind reach the call, and be described.
_NOTICE_SECONDS = 0.3
_SAVING_SECONDS = 60.0  # For ranks that catch a timeout, where nobody may be there to press stop.
_ABORT_SECONDS = 1.0
_GIVE_UP_SECONDS = 3.0
_SILENT_SECONDS = 10.0


class Supervisor:
    """Waits for one task of our own, which cannot deadlock and holds interrupts back.

    It is a step of its job, on the coordinator's thread. If it gives up on a rank that is still
    at work, it has aborted the groups first, so that no other rank waits for that one.
    """

    def __init__(self, job: Job, ranks: Collection[int], cell: int | None = None) -> None:
        """Open a task for these ranks. `cell` names the halted one that it resumes."""
        self.job = job
        self.cluster = job.cluster
        self.now = job.cluster.clock.monotonic
        self.give_up_at = float("inf")
        self.task = task = job.cluster.open_task(cell)
        self.outcome = Outcome(task.id, list(ranks), task.finished, task.frames, busy=list(ranks))

    def wait(self) -> Steps[Outcome]:
        """Follow the task, once it has been sent, to its end."""
        yield
        while not self._is_over():
            yield
        self.cluster.task = None
        self.outcome.reports = self.reports()
        return self.outcome

    def abort(self, cause: str, ranks: Collection[int] = ()) -> None:
        """Release whoever waits for these ranks, which will make no more calls."""
        if not self.cluster.all_aborted:
            self.cluster.abort(cause)

    def reports(self) -> dict[int, Report]:
        """Give the ranks' reports. One yet to begin the task runs, and one left out has ended."""
        reports = {}
        for rank in self.cluster.ranks:
            report = rank.report
            if rank.exit is not None:
                report = replace(report, ending="raised")
            elif report.task < rank.submitted:
                report = replace(report, ending=None, wait=None)
            elif report.task != self.outcome.task and report.ending not in (None, "ok"):
                report = replace(report, ending="ok", wait=None)
            reports[rank.rank] = report
        return reports

    def _is_over(self) -> bool:
        cluster, outcome = self.cluster, self.outcome
        outcome.broken = cluster.failure
        outcome.deaths = {r.rank: r.exit for r in cluster.ranks if r.exit and not r.death_reported}
        gone = outcome.finished.keys() | outcome.deaths.keys()
        outcome.busy = [rank for rank in outcome.asked if rank not in gone]
        if outcome.deaths:
            self.abort(f"{ranksets.named(outcome.deaths)} died", outcome.deaths)
            if cluster.cannot_replace():  # So no recovery is worth waiting for.
                self.give_up_at = min(self.give_up_at, self.now() + _ABORT_SECONDS)
        self._heed_cancel()
        if cluster.awaits_launcher:
            return False
        settled = self._attend()
        if outcome.broken or self.now() > self.give_up_at:
            if outcome.busy:
                cluster.abandoned_task = outcome.task
                self.abort(f"gave up waiting for {ranksets.named(outcome.busy)}", outcome.busy)
            return True
        return settled and not outcome.busy

    def _heed_cancel(self) -> None:
        if self._can_interrupt() and self.job.take_cancel():
            self.outcome.interrupted = True
            self._interrupt()

    def _can_interrupt(self) -> bool:
        return True

    def _interrupt(self) -> None:
        self.give_up_at = min(self.give_up_at, self.now() + _GIVE_UP_SECONDS)

    def _attend(self) -> bool:
        """Act on what has happened, and say whether the task may end once every rank has."""
        cluster = self.cluster
        if failed := self.outcome.ended("raised", "released"):
            self.abort(f"task {self.task.id} failed on {ranksets.named(failed)}")
        if any(cluster.silence(cluster.ranks[r]) > _SILENT_SECONDS for r in self.outcome.busy):
            self.give_up_at = float("-inf")
        return True


class CellSupervisor(Supervisor):
    """Waits for the user's code, which may do anything. It never aborts ranks for being slow."""

    def __init__(
        self,
        job: Job,
        run: requests.Run,
        describe: Callable[[Outcome], str],
        haltable: bool,
        cell: int | None = None,
    ) -> None:
        """Open the task. Only a `haltable` one is halted for visitors."""
        super().__init__(job, run.work, cell)
        self._run, self._describe, self._haltable = run, describe, haltable
        self._sent_at = self._attended_at = self.now()
        self._began = job.progress.began_at if cell and job.progress.began_at else self._sent_at
        self._prompter = Prompter(job, self.task)
        self._diagnosed_at = self._noticed_at = float("-inf")
        self._stop: Stop | None = None
        self._stopped_at = float("inf")
        self._failed_at: float | None = None
        self._diagnosis: _Diagnosis | None = None
        self._suspicion: _Suspicion | None = None

    def supervise(self) -> Steps[Outcome]:
        """Send the task, and follow it to its end."""
        job, run = self.job, self._run
        job.progress.note_task(self.task)
        self._heed_cancel()  # First, so that a halted cell stops where it stands.
        if self._haltable and self.task.cell == self.task.id and job.progress.wants_snapshot:
            self._attend_visitors()  # Before the cell begins, so that it halts at its first step.
        client = job.submitter[0] if job.submitter and job.is_program else ""
        if (breakpoints := self.cluster.breakpoints.get(client)) and self._stop is None:
            self.task.debugger = client
            self.cluster.tell(debugging.Debug(self.task.id, breakpoints), run.work)
        self.cluster.send(self.task.id, run.work, job.take_frames(), run.directory, run.path)
        outcome = yield from self.wait()
        if outcome.verdict is not None and not outcome.ended("interrupted"):
            # By now more ranks have reached the call, so the picture is fuller.
            outcome.verdict = diagnosis.diagnose(outcome.reports) or outcome.verdict
        if (stop := self._stop) is not None:
            safe = all(outcome.reports[rank].safe_point for rank in outcome.asked)
            outcome.torn = stop.was_training and stop.phase is HaltPhase.INTERRUPTING and not safe
        return outcome

    def abort(self, cause: str, ranks: Collection[int] = ()) -> None:
        reports = {rank.rank: rank.report for rank in self.cluster.ranks}
        self._abort_groups(cause, damage.groups_with(reports, ranks))

    def _abort_groups(self, cause: str, groups: Collection[str]) -> None:
        self._withdraw_halt()
        if self._stop is not None:  # First, so that a released rank finds its interrupt.
            self._stop.hurry(self.outcome.busy)
        if not self.cluster.all_aborted:
            self.cluster.abort(cause, groups)

    def _can_interrupt(self) -> bool:
        """Say whether it can be stopped now. One that is told to serve is, when it resumes."""
        halt = self.task.halt
        return halt is None or halt.phase is not HaltPhase.SERVING or self._failed_at is not None

    def _interrupt(self) -> None:
        if self._stop is None:
            self._stop = Stop(self.job, self.task, self.outcome.busy)
        else:
            self._stop.press_again(self.outcome.busy)

    def _attend(self) -> bool:
        outcome, cluster, now = self.outcome, self.cluster, self.now()
        if self.task.debugger is not None and any(rank.pause for rank in cluster.ranks):
            self._began += now - self._attended_at  # Time in the debugger is no time for a timeout.
            self.job.progress.discount(now - self._attended_at)
        self._attended_at = now
        self._watch_timeout(now)
        if self._haltable:
            self._attend_visitors()
        if self._stop is None and outcome.busy and self._has_quit():
            self._interrupt()
        if self._stop is None or self._stop.phase is not HaltPhase.HOLDING:
            self._prompter.attend(outcome.busy)
        if self._stop is None:
            if outcome.busy and outcome.failed:
                self._failed_at = now if self._failed_at is None else self._failed_at
                self._after_fault(now - self._failed_at)
        elif self._stop.attend(outcome.busy):
            self.give_up_at = float("-inf")
        elif self._stop.phase is HaltPhase.HOLDING:
            return True
        if cluster.all_aborted or cluster.options.backend == "none":
            return True
        if cluster.aborted and not outcome.busy:  # Recovery finds whatever else is broken.
            return True
        if self._diagnosis is None or self._diagnosis.revision != cluster.revision:
            if outcome.busy and now - self._diagnosed_at < _DIAGNOSIS_SECONDS:
                return False
            reports = self.reports()
            if cluster.aborted or self._stop is not None:
                self._abort_what_is_down(reports)
                reports = damage.after_abort(reports, cluster.aborted_groups)
            self._diagnosis = _Diagnosis(cluster.revision, reports, diagnosis.diagnose(reports))
            self._diagnosed_at = now
        return self._confirm(self._diagnosis.reports, self._diagnosis.verdict)

    def _attend_visitors(self) -> None:
        """Halt the cell while other jobs wait for that, and all is well."""
        job, outcome, cluster, task = self.job, self.outcome, self.cluster, self.task
        steps = (rank.report.steps for rank in cluster.ranks if rank.report.task == task.id)
        job.progress.note_steps(max(steps, default=0))
        job.progress.advance_check()
        wanted = job.visitors.are_waiting(job, self._sent_at)
        if not wanted or self._stop or cluster.aborted or outcome.failed:
            self._withdraw_halt()
        elif outcome.busy:
            halt = task.halt
            if halt is None or halt.phase is HaltPhase.WITHDRAWN:
                # Ranks that have ended are asked too, so that no other stops short of them.
                halt = cluster.halt(task, "serve", outcome.asked)
            if obstacle := halt.try_to_serve(outcome.busy, self.reports):
                job.visitors.turn_away(job, obstacle)

    def _withdraw_halt(self) -> None:
        halt = self.task.halt
        if halt and not self._stop and halt.phase in (HaltPhase.HOLDING, HaltPhase.APPROACHING):
            halt.withdraw()

    def _has_quit(self) -> bool:
        """Say whether the user has left a rank's debugger with `q`, which ends the whole cell."""
        return any(done.failure and done.failure.quit for done in self.task.finished.values())

    def _watch_timeout(self, now: float) -> None:
        outcome, stop, timeout = self.outcome, self._stop, self._run.timeout
        if stop and stop.presses == 1 and self.job.is_script and outcome.busy:
            self._stopped_at = min(self._stopped_at, now)
            if now - self._stopped_at > control.GRACE_SECONDS:
                self._interrupt()
        if timeout is None or not outcome.busy or not self._can_interrupt():
            return
        overdue = now - self._began - timeout
        if stop is None and overdue > 0:
            outcome.timeout = timeout
            self.cluster.record(self.job.label, "asked to stop", f"{timeout:g} s have passed")
            self._interrupt()
        elif stop is not None and stop.presses == 1 and overdue > _SAVING_SECONDS:
            self._interrupt()

    def _abort_what_is_down(self, reports: Mapping[int, Report]) -> None:
        """Abort each group that has failed on a rank, lest its other members wait for ever."""
        if down := damage.down_groups(reports) - self.cluster.aborted_groups:
            self._abort_groups("a transport has failed", down)

    def _after_fault(self, since: float) -> None:
        outcome = self.outcome
        if self.job.is_script:  # As under torchrun, one rank's failure ends them all.
            if since > _ABORT_SECONDS:
                self._interrupt()
            return
        if since > _NOTICE_SECONDS and since - self._noticed_at > _NOTICE_SECONDS:
            self._noticed_at = since
            outcome.reports = self.reports()
            self.job.audience.notice(self._describe(outcome))
        if self._run.restarts and outcome.deaths and since > _ABORT_SECONDS:
            self._interrupt()  # All that the survivors do now would be undone.
        elif self.cluster.options.backend == "none" and since > _ABORT_SECONDS:
            # With no ledger we cannot tell a hopeless wait from a slow one.
            self._abort_groups("a rank has failed, and no ledger says who waits for it", ())
            inside = all(self.cluster.ranks[r].report.in_distributed for r in outcome.busy)
            if inside and since > 2 * _ABORT_SECONDS:
                self._interrupt()

    def _confirm(self, reports: Mapping[int, Report], verdict: Verdict | None) -> bool:
        """Act on a verdict once a second round of reports shows no progress. False until then."""
        cluster, suspicion = self.cluster, self._suspicion
        if verdict is None:
            self._suspicion = None
            if self._failed_at is not None and self.now() - self._failed_at > _ABORT_SECONDS:
                self._abort_what_is_down(reports)
            return True
        concerned = {*verdict.calls, *verdict.ranks}
        progress = {} if verdict.is_final else {r: reports[r].progress for r in concerned}
        if suspicion is None or not progress.items() <= suspicion.progress.items():
            everyones = {rank: report.progress for rank, report in reports.items()}
            probe = cluster.last_probe = cluster.last_probe + 1
            self._suspicion = _Suspicion(probe, everyones, self.now())
            self.cluster.tell(control.Probe(probe))
            return False
        if any(cluster.ranks[rank].probe < suspicion.probe for rank in concerned):
            return False
        is_first = not cluster.aborted and self._stop is None
        running = any(r.ending is None and r.wait is None for r in reports.values())
        if is_first and running and self.now() - suspicion.raised_at < _LATECOMER_SECONDS:
            return False
        if is_first:
            self.outcome.verdict = verdict
        cause = f"{ranksets.named(verdict.ranks)} at fault"
        cluster.record(self.job.label, f"verdict: {verdict.kind}", cause)
        self._abort_groups("the verdict", verdict.groups)
        self._suspicion = None
        return True


@dataclass(frozen=True)
class _Diagnosis:
    revision: int
    reports: Mapping[int, Report]
    verdict: Verdict | None


@dataclass(frozen=True)
class _Suspicion:
    probe: int
    progress: dict[int, int]
    raised_at: float
