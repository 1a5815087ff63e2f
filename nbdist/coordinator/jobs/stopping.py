"""Stops the user's task: at a safe point if it is training, and else at once."""

from collections.abc import Sequence
from enum import StrEnum

from nbdist import ranksets
from nbdist.coordinator.cluster.records import RankState, TaskState
from nbdist.coordinator.jobs.job import Job
from nbdist.protocol import control

SAFE_POINT_SECONDS = 5.0
_POSITION_SECONDS = 1.0  # A rank that holds the GIL cannot say where it is.
_NOTICE_SECONDS = 0.5
_RELEASE_SECONDS = 1.0
_GIVE_UP_SECONDS = 3.0
_AGAIN = "\nPress again to stop at once."


class StopPhase(StrEnum):
    HOLDING = "holding"  # The ranks say how far they have got.
    TO_SAFE_POINT = "running to a safe point"
    AT_ONCE = "stopping at once"


class Stop:
    """From the first press until the task ends. It is a step of its job.

    It aborts only groups that keep a rank from its interrupt. Ranks that have caught the first
    press are left to finish, so that they can save their work.
    """

    def __init__(self, job: Job, task: TaskState, busy: Sequence[int]) -> None:
        self.phase = StopPhase.HOLDING
        self.presses = 1
        self.was_training = False
        self._job, self._task, self._cluster = job, task, job.cluster
        self._now = job.cluster.clock.monotonic
        self._since = self._now()
        self._cluster.tell(control.Hold(task.id), busy)

    def press_again(self, busy: Sequence[int]) -> None:
        self.presses += 1
        self._at_once(busy, "it was asked again")

    def hurry(self, busy: Sequence[int]) -> None:
        """A fault has come between, so the safe point will not be reached."""
        if self.phase is not StopPhase.AT_ONCE and self._uninterrupted(busy):
            self._at_once(busy, "a fault came first")

    def attend(self, busy: Sequence[int]) -> bool:
        """True once it is time to give up on the ranks that are still busy."""
        waited, rest = self._now() - self._since, self._uninterrupted(busy)
        if self.phase is StopPhase.HOLDING:
            self._choose(busy, waited)
        elif self.phase is StopPhase.TO_SAFE_POINT and rest:
            if waited > SAFE_POINT_SECONDS:
                self._at_once(busy, f"no safe point came in {SAFE_POINT_SECONDS:g} s")
            elif waited > _NOTICE_SECONDS:
                self._job.notice(f"Stopping when this step ends.{_AGAIN}")
        elif not rest and (self.phase is StopPhase.TO_SAFE_POINT or self._are_handling(busy)):
            if busy and waited > _NOTICE_SECONDS:
                caught = ranksets.named(busy, "has", "have")
                self._job.notice(f"{caught} caught the interrupt.{_AGAIN}")
        else:
            if waited > _RELEASE_SECONDS:
                self._release(rest)
            return waited > _GIVE_UP_SECONDS
        return False

    def _choose(self, busy: Sequence[int], waited: float) -> None:
        positions = {r: p for r, p in self._task.positions.items() if not p.pause}
        self.was_training = any(position.training for position in positions.values())
        patience = SAFE_POINT_SECONDS if self.was_training else _POSITION_SECONDS
        if self._task.prompts:
            self._at_once(busy, "a rank waits at a prompt")
        elif any(rank not in positions for rank in busy):
            if waited > patience:
                self._at_once(busy, "a rank did not say where it is")
        elif self.was_training and not self._cluster.aborted:
            steps = max(position.steps for position in positions.values()) + 1
            self._move(StopPhase.TO_SAFE_POINT, f"after {steps} steps")
            self._cluster.tell(control.StopAt(self._task.id, steps), busy)
        else:
            self._at_once(busy, "it has no training loop")

    def _at_once(self, busy: Sequence[int], cause: str) -> None:
        issued: dict[str, int] = {}
        if self.phase is StopPhase.HOLDING and self.presses == 1:
            counts = [position.issued for position in self._task.positions.values()]
            ended = [done.report.groups for done in self._task.finished.values()]
            counts += [{name: group.issued for name, group in each.items()} for each in ended]
            for name, count in (item for each in counts for item in each.items()):
                issued[name] = max(issued.get(name, 0), count)
        self._move(StopPhase.AT_ONCE, cause)
        self._since = self._now()
        self._cluster.tell(control.Interrupt(self._task.id, self.presses, issued), busy)

    def _release(self, ranks: Sequence[RankState]) -> None:
        """A signal does not end a wait inside a transport."""
        for rank in ranks:
            report, cause = rank.report, f"rank {rank.rank} did not stop by itself"
            groups = {name for name, group in report.groups.items() if group.busy}
            if not self._cluster.all_aborted:
                self._cluster.abort(cause, {report.wait.group} if report.wait else groups)

    def _uninterrupted(self, busy: Sequence[int]) -> list[RankState]:
        ranks = (self._cluster.ranks[number] for number in busy)
        return [
            r for r in ranks if r.report.task != self._task.id or r.report.presses < self.presses
        ]

    def _are_handling(self, busy: Sequence[int]) -> bool:
        handling = self.presses == 1 and all(self._cluster.ranks[r].report.handling for r in busy)
        if handling:
            self._since = max(self._since, self._now() - _RELEASE_SECONDS)  # Time to end, after it.
        return handling

    def _move(self, phase: StopPhase, cause: str) -> None:
        self.phase = phase
        self._cluster.record(self._job.label, phase, cause)
