"""Sees one task through: whatever the ranks do, this returns."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from nbdist import ranksets
from nbdist.coordinator import events
from nbdist.coordinator.cluster.state import Steps
from nbdist.coordinator.jobs.job import Job
from nbdist.coordinator.jobs.pausing import Pause
from nbdist.coordinator.jobs.stopping import Stop, StopPhase
from nbdist.diagnostics import damage, diagnosis
from nbdist.diagnostics.diagnosis import Verdict
from nbdist.diagnostics.outcome import Outcome
from nbdist.protocol import control, requests, tasks
from nbdist.protocol.reports import Report

_DIAGNOSIS_SECONDS = 0.03
_LATECOMER_SECONDS = 0.3  # Lets ranks that are a moment behind reach the call, and be described.
_NOTICE_SECONDS = 0.3
_SAVING_SECONDS = 60.0  # For ranks that catch a timeout, where nobody may be there to press stop.
_ABORT_SECONDS = 1.0
_GIVE_UP_SECONDS = 3.0
_SILENT_SECONDS = 10.0
_FLOOR_SECONDS = 0.5


class Supervisor:
    """Waits for one task of our own, which cannot deadlock and holds interrupts back.

    It is a step of its job, on the coordinator's thread. If it gives up on a rank that is still
    at work, it has aborted the groups first, so that no other rank waits for that one.
    """

    def __init__(self, job: Job) -> None:
        self.job = job
        self.cluster = job.cluster
        self.now = job.cluster.clock.monotonic
        self.give_up_at = float("inf")

    def run(
        self,
        work: Mapping[int, Any],
        frames: Sequence[Any] = (),
        directory: str | None = None,
        path: Sequence[str] | None = None,
    ) -> Steps[Outcome]:
        cluster = self.cluster
        self.task = task = cluster.submit(work, frames, directory, path)
        self.outcome = outcome = Outcome(task.id, list(work), task.finished, task.frames)
        while True:
            yield
            if self._is_over():
                break
        cluster.task = None
        outcome.reports = self.reports()
        return outcome

    def abort(self, cause: str, ranks: Collection[int] = ()) -> None:
        """These ranks will make no more calls."""
        if not self.cluster.all_aborted:
            self.cluster.abort(cause)

    def reports(self) -> dict[int, Report]:
        """A rank that has yet to begin the task is running, and one left out has finished."""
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
        if self._can_interrupt() and self.job.take_cancel():
            outcome.interrupted = True
            self._interrupt()
        if cluster.awaits_launcher:
            return False
        settled = self._attend()
        if outcome.broken or self.now() > self.give_up_at:
            if outcome.busy:
                self.abort(f"gave up waiting for {ranksets.named(outcome.busy)}", outcome.busy)
            return True
        return settled and not outcome.busy

    def _can_interrupt(self) -> bool:
        return True

    def _interrupt(self) -> None:
        self.give_up_at = min(self.give_up_at, self.now() + _GIVE_UP_SECONDS)

    def _attend(self) -> bool:
        """False while the task must not end, even if every rank has."""
        cluster = self.cluster
        if failed := self.outcome.ended("raised", "released"):
            self.abort(f"task {self.task.id} failed on {ranksets.named(failed)}")
        if any(cluster.silence(cluster.ranks[r]) > _SILENT_SECONDS for r in self.outcome.busy):
            self.give_up_at = float("-inf")
        return True


class CellSupervisor(Supervisor):
    """Waits for the user's code, which may do anything. It never aborts ranks for being slow."""

    def __init__(self, job: Job, began: float, describe: Callable[[Outcome], str]) -> None:
        """`began` is when its cell did, which may have been paused since."""
        super().__init__(job)
        self._describe = describe
        self._began = began
        self._pause: Pause | None = None
        self._diagnosed_at = self._noticed_at = float("-inf")
        self._stop: Stop | None = None
        self._failed_at: float | None = None
        self._diagnosis: _Diagnosis | None = None
        self._suspicion: _Suspicion | None = None
        self._floor: tuple[int, float] | None = None

    def supervise(self, run: requests.Run) -> Steps[Outcome]:
        frames, self.job.frames = self.job.frames, ()
        self._timeout, self._restartable = run.timeout, run.restarts > 0
        self.job.task = self.cluster.last_task + 1
        if not any(isinstance(work, tasks.Resume) for work in run.work.values()):
            self.job.tasks.add(self.job.task)
        outcome = yield from self.run(run.work, frames, run.directory, run.path)
        if outcome.verdict is not None and not outcome.ended("interrupted"):
            # By now more ranks have reached the call, so the picture is fuller.
            outcome.verdict = diagnosis.diagnose(outcome.reports) or outcome.verdict
        if (stop := self._stop) is not None:
            safe = all(outcome.reports[rank].safe_point for rank in outcome.asked)
            outcome.torn = stop.was_training and stop.phase is StopPhase.AT_ONCE and not safe
        return outcome

    def abort(self, cause: str, ranks: Collection[int] = ()) -> None:
        reports = {rank.rank: rank.report for rank in self.cluster.ranks}
        self._abort_groups(cause, damage.groups_with(reports, ranks))

    def _abort_groups(self, cause: str, groups: Collection[str]) -> None:
        self._withdraw_pause()
        if self._stop is not None:  # First, so that a released rank finds its interrupt.
            self._stop.hurry(self.outcome.busy)
        if not self.cluster.all_aborted:
            self.cluster.abort(cause, groups)

    def _can_interrupt(self) -> bool:
        """A cell that has been told to pause is stopped when it resumes."""
        return self._pause is None or not self._pause.decided or self._failed_at is not None

    def _interrupt(self) -> None:
        self._withdraw_pause()
        if self._stop is None:
            self._stop = Stop(self.job, self.task, self.outcome.busy)
        else:
            self._stop.press_again(self.outcome.busy)

    def _attend(self) -> bool:
        outcome, cluster, now = self.outcome, self.cluster, self.now()
        self._watch_timeout(now)
        self._attend_pause()
        if self._stop is None:
            self._serve_prompt()
            if outcome.busy and outcome.failed:
                self._failed_at = now if self._failed_at is None else self._failed_at
                self._after_fault(now - self._failed_at)
        elif self._stop.attend(outcome.busy):
            self.give_up_at = float("-inf")
        elif self._stop.phase is StopPhase.HOLDING:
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

    def _attend_pause(self) -> None:
        job, outcome, cluster = self.job, self.outcome, self.cluster
        if not job.pausable:
            return
        reports = [r.report for r in cluster.ranks if r.report.task == self.task.id]
        job.steps = max([job.steps, *(job.steps_before + report.steps for report in reports)])
        if not job.pause_wanted or self._stop or cluster.aborted or outcome.failed:
            self._withdraw_pause()
        elif outcome.busy:
            self._pause = self._pause or Pause(job, self.task, outcome.asked)
            if not self._pause.attend(outcome.busy, self.reports):
                self._withdraw_pause()

    def _withdraw_pause(self) -> None:
        if self._pause is not None and not self._pause.decided:
            self._pause.withdraw()
            self._pause = None

    def _watch_timeout(self, now: float) -> None:
        outcome, stop = self.outcome, self._stop
        if self._timeout is None or not outcome.busy or not self._can_interrupt():
            return
        overdue = now - self._began - self._timeout
        if stop is None and overdue > 0:
            outcome.timeout = self._timeout
            self.cluster.record(self.job.label, "asked to stop", f"{self._timeout:g} s have passed")
            self._interrupt()
        elif stop is not None and stop.presses == 1 and overdue > _SAVING_SECONDS:
            self._interrupt()

    def _abort_what_is_down(self, reports: Mapping[int, Report]) -> None:
        """A group that has failed on one rank may keep its other members waiting for ever."""
        if down := damage.down_groups(reports) - self.cluster.aborted_groups:
            self._abort_groups("a transport has failed", down)

    def _after_fault(self, since: float) -> None:
        outcome = self.outcome
        if since > _NOTICE_SECONDS and since - self._noticed_at > _NOTICE_SECONDS:
            self._noticed_at = since
            outcome.reports = self.reports()
            self.job.notice(self._describe(outcome))
        if self._restartable and outcome.deaths and since > _ABORT_SECONDS:
            self._interrupt()  # All that the survivors do now would be undone.
        elif self.cluster.options.backend == "none" and since > _ABORT_SECONDS:
            # With no ledger we cannot tell a hopeless wait from a slow one.
            self._abort_groups("a rank has failed, and no ledger says who waits for it", ())
            inside = all(self.cluster.ranks[r].report.in_distributed for r in outcome.busy)
            if inside and since > 2 * _ABORT_SECONDS:
                self._interrupt()

    def _confirm(self, reports: Mapping[int, Report], verdict: Verdict | None) -> bool:
        """A verdict needs a second round of reports, with no progress between the two."""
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

    def _serve_prompt(self) -> None:
        """One rank at a time. A rank in the debugger keeps the floor while it keeps asking.

        With no follower the prompts wait, and one that was put to a client that left is put again.
        """
        job, prompts = self.job, self.task.prompts
        if job.asked is not None and job.answer is not None:
            rank = job.asked[1]
            self.cluster.tell(control.Answer(self.task.id, job.answer.text), [rank])
            if rest := prompts.pop(rank, [])[1:]:
                prompts[rank] = rest
            job.asked, job.answer, self._floor = None, None, (rank, self.now())
        askers = [rank for rank in prompts if rank in self.outcome.busy]
        if job.asked is not None or not askers or not job.prompted:
            return
        holder, since = self._floor or (-1, 0.0)
        rank = holder if holder in askers else min(askers)
        if rank != holder and holder in self.outcome.busy:
            waiting = self.cluster.ranks[holder].report.wait is not None
            if not waiting and self.now() - since < _FLOOR_SECONDS:
                return
        prompt, job.asked = prompts[rank][0], (job.prompted[0], rank)
        wanted = requests.InputWanted(f"[rank {rank}] {prompt.text}", prompt.password)
        self.cluster.commands.append(events.ToClient(*job.prompted[0], wanted))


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
