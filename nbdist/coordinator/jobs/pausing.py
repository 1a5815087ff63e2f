"""Pauses the user's cell at a safe point, with every rank at the same step or else not at all."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from nbdist import ranksets
from nbdist.coordinator.cluster.records import TaskState
from nbdist.coordinator.jobs.job import Job
from nbdist.diagnostics import diagnosis
from nbdist.protocol import control
from nbdist.protocol.reports import Report

_POSITION_SECONDS = 1.0  # A rank that holds the GIL cannot say where it is.
_BLOCKED_SECONDS = 1.0


class Pause:
    """One attempt, as a step of its job. Until it is `decided` it can be withdrawn, unnoticed."""

    def __init__(self, job: Job, task: TaskState, ranks: Sequence[int]) -> None:
        self.decided = False
        self._job, self._task, self._cluster, self._ranks = job, task, job.cluster, ranks
        self._now = job.cluster.clock.monotonic
        self._since = self._now()
        self._aimed = False
        self._number = self._cluster.last_probe = self._cluster.last_probe + 1
        # Those that have ended are asked too, so that no other stops short of their last step.
        self._cluster.tell(control.Hold(task.id, self._number), ranks)

    def withdraw(self) -> None:
        self._cluster.tell(control.Decision(self._task.id, pause=False), self._ranks)

    def attend(self, busy: Sequence[int], reports: Callable[[], Mapping[int, Report]]) -> bool:
        """False if this attempt has failed."""
        if self.decided:
            return True
        if not self._aimed:
            return self._aim()
        arrivals = self._task.arrivals.items()
        arrived = {rank: each.report for rank, each in arrivals if each.pause == self._number}
        if all(rank in arrived for rank in busy):
            return self._decide(arrived, reports())
        blocked = _waiting_for(arrived, reports()) if arrived else []
        if not blocked:
            self._since = self._now()
        elif self._now() - self._since > _BLOCKED_SECONDS:
            self._job.cannot_pause = (
                f"its ranks do not reach a safe point together: while {ranksets.named(arrived)} "
                f"stood at one, {ranksets.named(blocked)} waited in a call"
            )
            return False
        return True

    def _aim(self) -> bool:
        positions = [p for p in self._task.positions.values() if p.pause == self._number]
        if len(positions) < len(self._ranks):
            return self._now() - self._since < _POSITION_SECONDS
        steps = max(position.steps for position in positions) + 1
        self._cluster.tell(control.PauseAt(self._task.id, steps), self._ranks)
        self._aimed = True
        return True

    def _decide(self, arrived: Mapping[int, Report], reports: Mapping[int, Report]) -> bool:
        """A paused cell looks like one that has ended, so that must be no fault."""
        ended = {rank: replace(report, ending="ok") for rank, report in arrived.items()}
        if _is_ahead(arrived) or diagnosis.diagnose({**reports, **ended}) is not None:
            self._job.cannot_pause = "at its safe point a call still waits for its match"
            return False
        self.decided = True
        self._cluster.tell(control.Decision(self._task.id, pause=True), arrived)
        return True


def _is_ahead(arrived: Mapping[int, Report]) -> bool:
    """Whether a visit's collective would meet one of the job's. Threads keep their own pace."""
    counts: dict[str, set[int]] = {}
    threaded = set()
    for report in arrived.values():
        for name, group in report.groups.items():
            counts.setdefault(name, set()).add(group.issued)
            if group.retired or any(entry.thread for entry in group.entries.values()):
                threaded.add(name)
    return any(len(seen) > 1 for name, seen in counts.items() if name not in threaded)


def _waiting_for(arrived: Mapping[int, Report], reports: Mapping[int, Report]) -> list[int]:
    waits = diagnosis.waits({**reports, **arrived})
    return [r for r, wait in waits.items() if r not in arrived and arrived.keys() & wait[1].ranks]
