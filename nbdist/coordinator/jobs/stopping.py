"""Stops the user's task: at a safe point if it is training, and else at once."""

from collections.abc import Sequence

from nbdist import ranksets
from nbdist.coordinator.cluster.records import RankState, TaskState
from nbdist.coordinator.halt import POSITION_SECONDS, HaltPhase
from nbdist.coordinator.jobs.job import Job
from nbdist.protocol import control

SAFE_POINT_SECONDS = 5.0
_NOTICE_SECONDS = 0.5
_RELEASE_SECONDS = 1.0
_GIVE_UP_SECONDS = 3.0
_AGAIN = "\nPress again to stop at once."


class Stop:
    """Leads a halt that ends its task, from the first press of the stop button.

    It aborts only groups that keep a rank from its interrupt. Ranks that have caught the first
    press are left to finish, so that they can save their work.
    """

    def __init__(self, job: Job, task: TaskState, busy: Sequence[int]) -> None:
        self.presses = 1
        self.was_training = False
        self._job, self._task, self._cluster = job, task, job.cluster
        self._now = job.cluster.clock.monotonic
        self._since = self._now()
        # A script that misses its safe point loses its place. Half its grace is for the snapshot.
        at_stake = job.is_script and job.cancelled
        self._patience = control.GRACE_SECONDS / 2 if at_stake else SAFE_POINT_SECONDS
        self._halt = self._cluster.halt(task, "stop", busy)

    @property
    def phase(self) -> HaltPhase:
        return self._halt.phase

    def press_again(self, busy: Sequence[int]) -> None:
        self.presses += 1
        self._at_once(busy, "it was asked again")

    def hurry(self, busy: Sequence[int]) -> None:
        """Stop at once, since a fault has come between and the safe point will not be reached."""
        if self.phase is not HaltPhase.INTERRUPTING and self._uninterrupted(busy):
            self._at_once(busy, "a fault came first")

    def attend(self, busy: Sequence[int]) -> bool:
        """Take the next step, and say whether it is time to give up on the busy ranks."""
        waited, rest = self._now() - self._since, self._uninterrupted(busy)
        if self.phase is not HaltPhase.INTERRUPTING and any(rank.pause for rank in rest):
            self._at_once(busy, "a rank is paused in the debugger")
        elif self.phase is HaltPhase.HOLDING:
            self._choose(busy, waited)
        elif self.phase is HaltPhase.APPROACHING and rest:
            if waited > self._patience:
                self._at_once(busy, f"no safe point came in {self._patience:g} s")
            elif waited > _NOTICE_SECONDS:
                self._job.audience.notice(f"Stopping when this step ends.{_AGAIN}")
        elif not rest and (self.phase is HaltPhase.APPROACHING or self._are_handling(busy)):
            if busy and waited > _NOTICE_SECONDS:
                caught = ranksets.named(busy, "has", "have")
                self._job.audience.notice(f"{caught} caught the interrupt.{_AGAIN}")
        else:
            if waited > _RELEASE_SECONDS:
                self._release(rest)
            return waited > _GIVE_UP_SECONDS
        return False

    def _choose(self, busy: Sequence[int], waited: float) -> None:
        positions = self._halt.positions
        self.was_training = any(position.training for position in positions.values())
        patience = self._patience if self.was_training else POSITION_SECONDS
        if self._task.prompts:
            self._at_once(busy, "a rank waits at a prompt")
        elif any(rank not in positions for rank in busy):
            if waited > patience:
                self._at_once(busy, "a rank did not say where it is")
        elif self.was_training and not self._cluster.aborted:
            self._record(f"after {self._halt.aim()} steps")
        else:
            self._at_once(busy, "it has no training loop")

    def _at_once(self, busy: Sequence[int], cause: str) -> None:
        issued: dict[str, int] = {}
        if self.phase is HaltPhase.HOLDING and self.presses == 1:
            counts = [position.issued for position in self._halt.positions.values()]
            ended = [done.report.groups for done in self._task.finished.values()]
            counts += [{name: group.issued for name, group in each.items()} for each in ended]
            for name, count in (item for each in counts for item in each.items()):
                issued[name] = max(issued.get(name, 0), count)
        self._halt.interrupt(control.Interrupt(self._task.id, self.presses, issued), busy)
        self._task.prompts.clear()  # The interrupt ends them.
        self._job.audience.withdraw_question()
        self._record(cause)
        self._since = self._now()

    def _release(self, ranks: Sequence[RankState]) -> None:
        """Abort the groups that these ranks wait in. A signal does not end such a wait."""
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
        ranks, prompts = self._cluster.ranks, self._task.prompts
        handling = self.presses == 1 and all(ranks[r].report.handling or r in prompts for r in busy)
        if handling:
            self._since = max(self._since, self._now() - _RELEASE_SECONDS)  # Time to end, after it.
        return handling

    def _record(self, cause: str) -> None:
        self._cluster.record(self._job.label, self.phase, cause)
