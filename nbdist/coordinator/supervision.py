"""Sees one task through: whatever the ranks do, this returns."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from nbdist.client.interrupt_guard import InterruptGuard
from nbdist.client.observer import Observer
from nbdist.coordinator.fleet import Fleet
from nbdist.diagnostics import diagnosis
from nbdist.diagnostics.diagnosis import Verdict
from nbdist.protocol import control, tasks
from nbdist.protocol.reports import Report

_TICK_SECONDS = 0.02
_DIAGNOSIS_SECONDS = 0.03
_LATECOMER_SECONDS = 0.3  # Lets ranks that are a moment behind reach the call, and be described.
_NOTICE_SECONDS = 0.3
_RELEASE_SECONDS = {"nccl": 0.5}  # An abort there spoils tensors, so let calls complete first.
_QUICK_RELEASE_SECONDS = 0.05
_ABORT_SECONDS = 1.0
_GIVE_UP_SECONDS = 3.0
_SILENT_SECONDS = 10.0
_FLOOR_SECONDS = 0.5


@dataclass
class Outcome:
    task: int
    asked: Sequence[int]
    finished: dict[int, tasks.Finished]
    frames: dict[int, list[Any]]
    reports: dict[int, Report] = field(default_factory=dict)
    verdict: Verdict | None = None
    deaths: dict[int, control.Exited] = field(default_factory=dict)
    busy: Sequence[int] = ()  # Still at it.
    interrupted: bool = False
    timeout: float | None = None  # Set if it ran out.
    broken: str | None = None

    def ended(self, *endings: str) -> list[int]:
        return sorted(r for r, done in list(self.finished.items()) if done.report.ending in endings)

    @property
    def failed(self) -> bool:
        trouble = self.verdict or self.deaths or self.interrupted or self.timeout or self.broken
        return bool(trouble or self.ended("raised", "released", "interrupted"))


class Supervisor:
    """Waits for a task of our own, which cannot deadlock and holds interrupts back."""

    def __init__(self, fleet: Fleet, stop: InterruptGuard, observer: Observer) -> None:
        self.fleet = fleet
        self.stop = stop
        self.observer = observer
        self.give_up_at = float("inf")

    def run(self, work: dict[int, Any], frames: Sequence[Any] = ()) -> Outcome:
        fleet = self.fleet
        self.inbox = fleet.submit(work, frames, self._listener())
        self.outcome = outcome = Outcome(
            self.inbox.task, list(work), self.inbox.finished, self.inbox.frames
        )
        try:
            while True:
                outcome.broken = fleet.failure()
                outcome.deaths = fleet.deaths()
                gone = outcome.finished.keys() | outcome.deaths.keys()
                outcome.busy = [rank for rank in work if rank not in gone]
                if outcome.deaths:
                    self.abort()
                    if fleet.cannot_replace():  # So no healing is worth waiting for.
                        self.give_up_at = min(self.give_up_at, time.monotonic() + _ABORT_SECONDS)
                if self.stop.newly_pressed():
                    outcome.interrupted = True
                    self._interrupt()
                settled = self._attend()
                if outcome.broken or time.monotonic() > self.give_up_at:
                    if outcome.busy:
                        self.abort()
                    break
                if settled and not outcome.busy:
                    break
                self.observer.tick()
                fleet.monitor.wait(_TICK_SECONDS)
        except BaseException:  # From a signal handler, say. Nobody would watch the task now.
            self._interrupt()
            self.abort()
            raise
        finally:
            fleet.monitor.inbox = None
        outcome.reports = self.reports()
        return outcome

    def abort(self) -> None:
        if not self.fleet.aborted:
            self.fleet.abort()

    def reports(self) -> dict[int, Report]:
        """A rank that has yet to begin the task is running, and one left out has finished."""
        reports = {}
        for member in self.fleet.members:
            report = member.report
            if member.exit is not None:
                report = replace(report, ending="raised")
            elif report.task < member.submitted:
                report = replace(report, ending=None, wait=None)
            elif report.task != self.outcome.task and report.ending not in (None, "ok"):
                report = replace(report, ending="ok", wait=None)
            reports[member.rank] = report
        return reports

    def _listener(self) -> Observer | None:
        return None

    def _interrupt(self) -> None:
        self.give_up_at = min(self.give_up_at, time.monotonic() + _GIVE_UP_SECONDS)

    def _attend(self) -> bool:
        """False while the task must not end, even if every rank has."""
        if self.outcome.ended("raised", "released"):
            self.abort()
        if any(self.fleet.members[rank].silence > _SILENT_SECONDS for rank in self.outcome.busy):
            self.give_up_at = 0
        return True


class CellSupervisor(Supervisor):
    """Waits for the user's code, which may do anything."""

    def __init__(
        self,
        fleet: Fleet,
        stop: InterruptGuard,
        observer: Observer,
        timeout: float | None,
        describe: Callable[[Outcome], str],
    ) -> None:
        super().__init__(fleet, stop, observer)
        self._timeout = timeout
        self._describe = describe
        self._began = time.monotonic()
        self._diagnosed_at = self._noticed_at = 0.0
        self._interrupted_at: float | None = None
        self._failed_at: float | None = None
        self._suspicion: _Suspicion | None = None
        self._floor: tuple[int, float] | None = None

    def run(self, work: dict[int, Any], frames: Sequence[Any] = ()) -> Outcome:
        outcome = super().run(work, frames)
        if outcome.verdict is not None and not outcome.ended("interrupted"):
            # By now more ranks have reached the call, so the picture is fuller.
            outcome.verdict = diagnosis.diagnose(outcome.reports) or outcome.verdict
        return outcome

    def _listener(self) -> Observer:
        return self.observer

    def _interrupt(self) -> None:
        super()._interrupt()
        self._interrupted_at = self._interrupted_at or time.monotonic()
        self.fleet.tell(control.Interrupt(self.outcome.task), self.outcome.busy)

    def _attend(self) -> bool:
        outcome, now = self.outcome, time.monotonic()
        overdue = self._timeout is not None and now - self._began > self._timeout
        if overdue and outcome.busy and self._interrupted_at is None:
            outcome.timeout = self._timeout
            self._interrupt()
        if self._interrupted_at is not None:
            self._release(now - self._interrupted_at)
            return True
        self._serve_prompt()
        if outcome.busy and outcome.failed:
            self._failed_at = self._failed_at or now
            self._after_fault(now - self._failed_at)
        if self.fleet.aborted or self.fleet.options.backend == "none":
            return True
        if outcome.busy and now - self._diagnosed_at < _DIAGNOSIS_SECONDS:
            return False
        self._diagnosed_at = now
        return self._diagnose()

    def _release(self, since: float) -> None:
        """A signal does not end a wait inside a transport."""
        busy = [self.fleet.members[rank] for rank in self.outcome.busy]
        for member in busy:
            transport = member.formed.transport if member.formed else ""
            patience = _RELEASE_SECONDS.get(transport, _QUICK_RELEASE_SECONDS)
            if since > (patience if member.report.wait else _ABORT_SECONDS):
                self.abort()

    def _after_fault(self, since: float) -> None:
        outcome = self.outcome
        if since > _NOTICE_SECONDS and since - self._noticed_at > _NOTICE_SECONDS:
            self._noticed_at = since
            outcome.reports = self.reports()
            self.observer.notice(self._describe(outcome))
        if self.fleet.options.backend == "none" and since > _ABORT_SECONDS:
            # With no ledger we cannot tell a hopeless wait from a slow one.
            self.abort()
            inside = all(self.fleet.members[r].report.in_distributed for r in outcome.busy)
            if inside and since > 2 * _ABORT_SECONDS:
                self._interrupt()

    def _diagnose(self) -> bool:
        """A verdict needs a second round of reports, with no progress between the two."""
        reports, suspicion = self.reports(), self._suspicion
        verdict = diagnosis.diagnose(reports)
        if verdict is None:
            self._suspicion = None
            if self.outcome.ended("released") and not self.outcome.ended("raised"):
                self._abort_if_unexplained()
            return True
        concerned = {*verdict.calls, *verdict.ranks}
        progress = {} if verdict.is_final else {r: reports[r].progress for r in concerned}
        if suspicion is None or not progress.items() <= suspicion.progress.items():
            everyones = {rank: report.progress for rank, report in reports.items()}
            probe = 1 + max(report.probe for report in reports.values())
            self._suspicion = _Suspicion(
                max(probe, suspicion.probe + 1 if suspicion else 0), everyones
            )
            self.fleet.tell(control.Probe(self._suspicion.probe))
            return False
        if any(reports[rank].probe < suspicion.probe for rank in concerned):
            return False
        running = any(r.ending is None and r.wait is None for r in reports.values())
        if running and time.monotonic() - suspicion.raised_at < _LATECOMER_SECONDS:
            return False
        self.outcome.verdict = verdict
        self.abort()
        return True

    def _abort_if_unexplained(self) -> None:
        """A transport failed by itself, so its other members may wait for ever."""
        if self._failed_at is not None and time.monotonic() - self._failed_at > _ABORT_SECONDS:
            self.abort()

    def _serve_prompt(self) -> None:
        """One rank at a time. A rank in the debugger keeps the floor while it keeps asking."""
        prompts = list(self.inbox.prompts)
        if not prompts:
            return
        holder, since = self._floor or (-1, 0.0)
        chosen = min(prompts, key=lambda asked: (asked[0] != holder, asked[0]))
        rank, prompt = chosen
        if rank != holder and holder in self.outcome.busy:
            waiting = self.fleet.members[holder].report.wait is not None
            if not waiting and time.monotonic() - since < _FLOOR_SECONDS:
                return
        self.inbox.prompts.remove(chosen)
        if rank not in self.outcome.busy:
            return
        with self.stop.cutting_short():
            text = self.observer.ask(f"[rank {rank}] {prompt.text}", prompt.password)
            self.fleet.tell(control.Answer(prompt.task, text), [rank])
        self._floor = rank, time.monotonic()


@dataclass
class _Suspicion:
    probe: int
    progress: dict[int, int]
    raised_at: float = field(default_factory=time.monotonic)
