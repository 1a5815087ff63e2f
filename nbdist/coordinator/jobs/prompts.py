"""Puts the ranks' prompts to the user, one at a time."""

from collections.abc import Collection

from nbdist.coordinator.cluster.records import TaskState
from nbdist.coordinator.jobs.job import Job
from nbdist.protocol import control, requests

_FLOOR_SECONDS = 0.5


class Prompter:
    """Serves one task's prompts. A rank in the debugger keeps the floor while it keeps asking.

    With no follower the prompts wait, and one that was put to a client that left is put again.
    """

    def __init__(self, job: Job, task: TaskState) -> None:
        self._job, self._task = job, task
        self._holder, self._answered_at = -1, 0.0

    def attend(self, busy: Collection[int]) -> None:
        cluster, audience, prompts = self._job.cluster, self._job.audience, self._task.prompts
        if (answered := audience.take_answer()) is not None:
            rank, answer = answered
            cluster.tell(control.Answer(self._task.id, answer.text), [rank])
            if rest := prompts.pop(rank, [])[1:]:
                prompts[rank] = rest
            self._holder, self._answered_at = rank, cluster.clock.monotonic()
        askers = [rank for rank in prompts if rank in busy]
        if not askers or not audience.can_ask:
            return
        rank = self._holder if self._holder in askers else min(askers)
        if rank != self._holder and self._holder in busy:
            waiting = cluster.ranks[self._holder].report.wait is not None
            if not waiting and cluster.clock.monotonic() - self._answered_at < _FLOOR_SECONDS:
                return
        prompt = prompts[rank][0]
        audience.ask(rank, requests.InputWanted(f"[rank {rank}] {prompt.text}", prompt.password))
