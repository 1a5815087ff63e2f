"""Sees one task through: whatever the ranks do, this returns."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from nbdist import ranksets
from nbdist.coordinator import events
from nbdist.coordinator.job import Job
from nbdist.coordinator.state import Steps
from nbdist.diagnostics import diagnosis
from nbdist.diagnostics.diagnosis import Verdict
from nbdist.diagnostics.outcome import Outcome
from nbdist.protocol import control, requests
from nbdist.protocol.reports import Report

_DIAGNOSIS_SECONDS = 0.03
_LATECOMER_SECONDS = 0.3  # Lets ranks that are a moment behind reach the call, and be described.
_NOTICE_SECONDS = 0.3
_RELEASE_SECONDS = {"nccl": 0.5}  # An abort there spoils tensors, so let calls complete first.
_QUICK_RELEASE_SECONDS = 0.05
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

    def abort(self, cause: str) -> None:
        if not self.cluster.aborted:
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
            self.abort(f"{ranksets.named(outcome.deaths)} died")
            if cluster.cannot_replace():  # So no recovery is worth waiting for.
                self.give_up_at = min(self.give_up_at, self.now() + _ABORT_SECONDS)
        if self.job.take_cancel():
            outcome.interrupted = True
            self._interrupt()
        if cluster.awaits_launcher:
            return False
        settled = self._attend()
        if outcome.broken or self.now() > self.give_up_at:
            if outcome.busy:
                self.abort(f"gave up waiting for {ranksets.named(outcome.busy)}")
            return True
        return settled and not outcome.busy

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

    def __init__(self, job: Job, timeout: float | None, describe: Callable[[Outcome], str]) -> None:
        super().__init__(job)
        self._timeout = timeout
        self._describe = describe
        self._began = self.now()
        self._diagnosed_at = self._noticed_at = float("-inf")
        self._interrupted_at: float | None = None
        self._failed_at: float | None = None
        self._diagnosis: _Diagnosis | None = None
        self._suspicion: _Suspicion | None = None
        self._floor: tuple[int, float] | None = None

    def supervise(self, run: requests.Run) -> Steps[Outcome]:
        frames, self.job.frames = self.job.frames, ()
        self.job.task = self.cluster.last_task + 1
        outcome = yield from self.run(run.work, frames, run.directory, run.path)
        if outcome.verdict is not None and not outcome.ended("interrupted"):
            # By now more ranks have reached the call, so the picture is fuller.
            outcome.verdict = diagnosis.diagnose(outcome.reports) or outcome.verdict
        return outcome

    def _interrupt(self) -> None:
        super()._interrupt()
        if self._interrupted_at is None:
            self._interrupted_at = self.now()
        self.cluster.tell(control.Interrupt(self.outcome.task), self.outcome.busy)

    def _attend(self) -> bool:
        outcome, now = self.outcome, self.now()
        overdue = self._timeout is not None and now - self._began > self._timeout
        if overdue and outcome.busy and self._interrupted_at is None:
            outcome.timeout = self._timeout
            self.cluster.record(self.job.label, "asked to stop", f"{self._timeout:g} s have passed")
            self._interrupt()
        if self._interrupted_at is not None:
            self._release(now - self._interrupted_at)
            return True
        self._serve_prompt()
        if outcome.busy and outcome.failed:
            self._failed_at = now if self._failed_at is None else self._failed_at
            self._after_fault(now - self._failed_at)
        if self.cluster.aborted or self.cluster.options.backend == "none":
            return True
        if self._diagnosis is None or self._diagnosis.revision != self.cluster.revision:
            if outcome.busy and now - self._diagnosed_at < _DIAGNOSIS_SECONDS:
                return False
            reports = self.reports()
            self._diagnosis = _Diagnosis(
                self.cluster.revision, reports, diagnosis.diagnose(reports)
            )
            self._diagnosed_at = now
        return self._confirm(self._diagnosis.reports, self._diagnosis.verdict)

    def _release(self, since: float) -> None:
        """A signal does not end a wait inside a transport."""
        for rank in (self.cluster.ranks[number] for number in self.outcome.busy):
            transport = rank.configured.transport if rank.configured else ""
            grace = _RELEASE_SECONDS.get(transport, _QUICK_RELEASE_SECONDS)
            if since > (grace if rank.report.wait else _ABORT_SECONDS):
                self.abort(f"rank {rank.rank} did not stop by itself")

    def _after_fault(self, since: float) -> None:
        outcome = self.outcome
        if since > _NOTICE_SECONDS and since - self._noticed_at > _NOTICE_SECONDS:
            self._noticed_at = since
            outcome.reports = self.reports()
            self.job.notice(self._describe(outcome))
        if self.cluster.options.backend == "none" and since > _ABORT_SECONDS:
            # With no ledger we cannot tell a hopeless wait from a slow one.
            self.abort("a rank has failed, and no ledger says who waits for it")
            inside = all(self.cluster.ranks[r].report.in_distributed for r in outcome.busy)
            if inside and since > 2 * _ABORT_SECONDS:
                self._interrupt()

    def _confirm(self, reports: Mapping[int, Report], verdict: Verdict | None) -> bool:
        """A verdict needs a second round of reports, with no progress between the two."""
        cluster, suspicion = self.cluster, self._suspicion
        if verdict is None:
            self._suspicion = None
            if self.outcome.ended("released") and not self.outcome.ended("raised"):
                self._abort_if_unexplained()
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
        running = any(r.ending is None and r.wait is None for r in reports.values())
        if running and self.now() - suspicion.raised_at < _LATECOMER_SECONDS:
            return False
        self.outcome.verdict = verdict
        cause = f"{ranksets.named(verdict.ranks)} at fault"
        self.cluster.record(self.job.label, f"verdict: {verdict.kind}", cause)
        self.abort("the verdict")
        return True

    def _abort_if_unexplained(self) -> None:
        """A transport failed by itself, so its other members may wait for ever."""
        if self._failed_at is not None and self.now() - self._failed_at > _ABORT_SECONDS:
            self.abort("a transport has failed")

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
        if job.asked is not None or not askers or not job.followers:
            return
        holder, since = self._floor or (-1, 0.0)
        rank = holder if holder in askers else min(askers)
        if rank != holder and holder in self.outcome.busy:
            waiting = self.cluster.ranks[holder].report.wait is not None
            if not waiting and self.now() - since < _FLOOR_SECONDS:
                return
        prompt, job.asked = prompts[rank][0], (job.followers[0], rank)
        wanted = requests.InputWanted(f"[rank {rank}] {prompt.text}", prompt.password)
        self.cluster.commands.append(events.ToClient(*job.followers[0], wanted))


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
