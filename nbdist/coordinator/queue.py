"""The jobs that wait for their turn, or for a safe point of the one that runs."""

import itertools
from collections import deque
from collections.abc import Iterator

from nbdist.coordinator.checkpoints import snapshots
from nbdist.coordinator.cluster.phases import JobPhase
from nbdist.coordinator.cluster.state import ClusterState
from nbdist.coordinator.jobs.audience import Follower
from nbdist.coordinator.jobs.job import Job
from nbdist.diagnostics import wording
from nbdist.errors import DistributedError
from nbdist.protocol import requests, tasks
from nbdist.protocol.work import Frames
from nbdist.ranksets import BadOption

LEASE_SECONDS = 5.0  # For how long a transaction that makes no progress may keep others waiting,
_HALTED_LEASE_SECONDS = 60.0  # or only a job that it has halted.
_FIRST_STEP_SECONDS = 10.0  # For how long a visit waits for a job that has taken no step,
_STEP_SECONDS = 60.0  # and at the least for one that has.
_TIDY_SECONDS = 5.0
_MARK_ONE = (
    "A loop with an optimiser has one at its top; in any other, call `nbdist.safe_point()` on "
    "every rank."
)
RESTARTS = requests.Restart | requests.Replace
_HALT_ANY_CELL = requests.DueSnapshot | requests.LastSnapshot


class JobQueue:
    """Jobs in the order of their arrival, and the transaction that may go before them.

    A cell in the background is halted for the jobs that come after it, up to any restart. Every
    cell is halted for a snapshot that is due.
    """

    def __init__(self, cluster: ClusterState) -> None:
        self.transaction: tuple[str, int] | None = None  # Only its jobs may begin.
        self._jobs: deque[Job] = deque()
        self._cluster, self._now = cluster, cluster.clock.monotonic
        self._numbers = itertools.count(1)
        self._renewed_at = self._now()

    def __iter__(self) -> Iterator[Job]:
        return iter(list(self._jobs))

    def __len__(self) -> int:
        return len(self._jobs)

    @property
    def submitted(self) -> int:
        """How many of them came from clients."""
        return sum(job.submitter is not None for job in self._jobs)

    def add(self, submit: requests.Submit, whom: Follower, frames: Frames) -> None:
        self._jobs.append(Job(self._cluster, self, next(self._numbers), submit, whom, frames))

    def take(self, halted: Job | None = None) -> Job | None:
        """Give the job whose turn it is, or the next that may visit the `halted` one."""
        jobs = self._visitors(halted) if halted else list(self._jobs)
        job = next((each for each in jobs if self.transaction in (None, each.transaction)), None)
        lease = LEASE_SECONDS if jobs else _HALTED_LEASE_SECONDS
        stalled = self.transaction is not None and self._now() - self._renewed_at > lease
        if job is None and stalled and (jobs or halted):
            job = self._abandon_transaction()
        if job is not None:
            self.transaction = job.transaction
            self.remove(job)
        return job

    def remove(self, job: Job) -> None:
        if job in self._jobs:
            self._jobs.remove(job)

    def withdraw(self, job: Job, error: BaseException) -> None:
        job.end(None, error)
        self.remove(job)

    def withdraw_due_snapshot(self) -> None:
        for job in self:
            if isinstance(job.spec, requests.DueSnapshot):
                self.withdraw(job, KeyboardInterrupt("Its cell has ended."))

    def clear(self) -> None:
        self._jobs.clear()
        self.transaction = None

    # Transactions.

    def renew(self, client: str | None = None) -> None:
        """Extend the transaction's lease, if it is this client's or none is named."""
        if self.transaction is not None and client in (None, self.transaction[0]):
            self._renewed_at = self._now()

    def release(self, client: str, transaction: int) -> None:
        if self.transaction == (client, transaction):
            self.transaction = None

    def forget(self, client: str) -> None:
        """Drop the jobs and the transaction of a client that has left."""
        for job in self:
            job.audience.forget(client)
            if job.submitter and not job.audience.followers:
                self.withdraw(job, KeyboardInterrupt("Its client has left."))
        if self.transaction is not None and self.transaction[0] == client:
            self._abandon_transaction()

    def _abandon_transaction(self) -> Job:
        """Queue a job that has the ranks drop half of a push, or the values lent for a pull."""
        self.transaction = None
        work = dict.fromkeys(range(len(self._cluster.ranks)), tasks.Commit(keep=False))
        return self.add_first(requests.Query(work, _TIDY_SECONDS))

    def add_first(self, spec: requests.JobSpec) -> Job:
        """Queue a job of the coordinator's own, before all others."""
        self._jobs.appendleft(Job(self._cluster, self, next(self._numbers), requests.Submit(spec)))
        return self._jobs[0]

    # Visitors.

    def are_waiting(self, job: Job, since: float) -> bool:
        """Say whether the job should be halted, after refusing those who cannot wait longer."""
        queued = any(isinstance(each.spec, requests.DueSnapshot) for each in self._jobs)
        if not queued and snapshots.is_due(job):
            self.add_first(requests.DueSnapshot())
        for visitor in self._visitors(job):
            waited = self._now() - max(visitor.queued_at, since)
            if unwelcome := refusal(job, visitor):
                self.withdraw(visitor, unwelcome)
            elif waited > _patience(job, visitor):
                self._refuse(job, visitor, _why_late(job, waited))
        return bool(self._visitors(job)) or (job.background and self.transaction is not None)

    def turn_away(self, job: Job, obstacle: str) -> None:
        why = (
            f"{job.label} could not be halted, since {obstacle}. Call `nbdist.safe_point()` on "
            "every rank, where none is owed a message."
        )
        for visitor in self._visitors(job):
            self._refuse(job, visitor, why)

    def _visitors(self, job: Job) -> list[Job]:
        ahead = itertools.takewhile(lambda each: not isinstance(each.spec, RESTARTS), self._jobs)
        return [v for v in ahead if job.background or isinstance(v.spec, _HALT_ANY_CELL)]

    def _refuse(self, job: Job, visitor: Job, why: str) -> None:
        if isinstance(visitor.spec, requests.Query):
            visitor.move(JobPhase.RUNNING, "no safe point came")
            visitor.end({})
            self.remove(visitor)
            return
        if isinstance(visitor.spec, requests.DueSnapshot):
            snapshots.missed(job, why[0].upper() + why[1:])
        remedy = "The job goes on. `%dist stacks` shows where it is, and `%dist cancel` stops it."
        self.withdraw(visitor, DistributedError(f"This was not run: {why}\n{remedy}"))


def refusal(job: Job, visitor: Job) -> BadOption | None:
    """Say why a request can never run as a visit."""
    if not isinstance(spec := visitor.spec, requests.Run):
        return None
    setup = isinstance(visitor.work, tasks.RunCell) and visitor.work.setup
    flags = {"--background": spec.background, "--restarts": spec.restarts, "--setup": setup}
    for flag in (flag for flag, given in flags.items() if given):
        return BadOption(
            f"This was not run: {job.label} is running in the background, and no {flag} cell can "
            "run beside it. End that one first, with `%dist wait` or `%dist cancel`."
        )
    return None


def _patience(job: Job, visitor: Job) -> float:
    """Give the seconds for which a visitor waits for a safe point."""
    spec, progress = visitor.spec, job.progress
    if isinstance(spec, requests.Query):
        return spec.seconds
    if isinstance(spec, requests.Run) and spec.timeout:
        return spec.timeout
    if not progress.recent_steps or progress.began_at is None:
        return float("inf") if isinstance(spec, requests.DueSnapshot) else _FIRST_STEP_SECONDS
    pace = (job.cluster.clock.monotonic() - progress.began_at) / progress.recent_steps
    return max(_STEP_SECONDS, 3 * pace)


def _why_late(job: Job, waited: float) -> str:
    if job.status().prompts:
        return f"{job.label} waits for input. Answer it under `%dist wait`."
    return (
        f"{job.label} has reached no safe point in {wording.duration(waited)}. {_MARK_ONE} "
        "If its next is only far off, `%%distributed --timeout S` waits for that long."
    )
