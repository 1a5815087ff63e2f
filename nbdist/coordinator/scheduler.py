"""Whose turn it is: the queue of jobs, transactions, and visits to a job at its safe points."""

import itertools
import traceback
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from nbdist.coordinator import events, long_runs
from nbdist.coordinator.checkpoints import restoring, snapshots
from nbdist.coordinator.cluster.phases import ClusterPhase, JobPhase
from nbdist.coordinator.cluster.state import ClusterState, Steps
from nbdist.coordinator.jobs import procedures
from nbdist.coordinator.jobs.job import Follower, Job
from nbdist.coordinator.jobs.outputs import OutputArchive
from nbdist.errors import DistributedError
from nbdist.protocol import requests, tasks
from nbdist.ranksets import BadOption

LEASE_SECONDS = 5.0  # For how long a transaction that makes no progress may keep others waiting,
_PAUSED_LEASE_SECONDS = 60.0  # or only a job that it has paused.
_QUEUE_NOTICE_SECONDS = 1.0
_TIDY_SECONDS = 5.0
ENDING = (ClusterPhase.STOPPING, ClusterPhase.STOPPED)
_UNSTARTED = (ClusterPhase.NEW, ClusterPhase.STARTING)
_RESTARTS = requests.Restart | requests.Replace
_OVERTAKEN = (
    f"This transfer stood still for {LEASE_SECONDS:g} s while another client waited, so it was "
    "given up. No variable was changed. Run it again."
)

Ending = tuple[Job, BaseException | None]


class Scheduler:
    """Jobs run one at a time, in the order of their arrival. The coordinator's thread owns it.

    A job in the background is paused for those that come after it, and any cell for a snapshot
    that is due. Such a `visitor` has the ranks to itself, like any job.
    """

    def __init__(
        self,
        cluster: ClusterState,
        name: str | None,
        clients: Mapping[str, float],
        on_new_ranks: Callable[[], None],
        stop: Callable[[str, Ending], None],
    ) -> None:
        self.queue: deque[Job] = deque()
        self.job: Job | None = None
        self.visitor: Job | None = None
        self.outputs = OutputArchive()
        self.last_cell: Job | None = None
        self.widget_client: str | None = None
        self._cluster, self._name, self._clients = cluster, name, clients
        self._on_new_ranks, self._stop = on_new_ranks, stop
        self._now = cluster.clock.monotonic
        self._steps: dict[Job, Steps[Any]] = {}
        self._numbers = itertools.count(1)
        self._transaction: tuple[str, int] | None = None
        self._periodic: Job | None = None  # A snapshot that waits for a safe point.
        self._unseen_failure: Job | None = None
        self.worked_at = self._renewed_at = self._free_at = self._now()

    @property
    def busy(self) -> bool:
        return bool(self.job or self.queue)

    @property
    def current(self) -> Job | None:
        return self.visitor or self.job

    @property
    def running(self) -> list[Job]:
        return list(self._steps)

    # What clients ask.

    def submit(self, whom: Follower, submit: requests.Submit, frames: Sequence[Any]) -> None:
        spec, phase, job = submit.spec, self._cluster.phase, self.job
        own_turn = self._transaction == (whom[0], submit.transaction)
        taken = self.visitor or (job and not job.background)
        others_first = taken or (not own_turn and (self.queue or self._transaction))
        done: requests.Done
        if phase in ENDING:
            error = requests.JobError.of(DistributedError("The ranks were stopped."))
            done = requests.Done(error=error, last=True)
        elif isinstance(spec, requests.Query) and others_first:
            done = requests.Done({})
        elif submit.continues and not own_turn:
            done = requests.Done(error=requests.JobError("DistributedError", _OVERTAKEN))
        elif isinstance(spec, requests.Start) and phase not in _UNSTARTED:
            refusal = procedures.refusal(self._cluster, spec, self._name)
            done = requests.Done(False, requests.JobError.of(refusal) if refusal else None)
        else:
            self.queue.append(Job(self._cluster, next(self._numbers), submit, whom, frames))
            return
        self._cluster.commands.append(events.ToClient(*whom, done))

    def cancel(self, whom: Follower) -> None:
        for job in self.running:
            if whom in job.waiters:
                job.dismiss(whom)
            elif whom in job.followers:
                job.cancel("the stop button")
        for queued in [queued for queued in self.queue if whom in queued.followers]:
            self._withdraw(queued, KeyboardInterrupt("Stopped while queued. Nothing was run."))

    def renew(self, client: str) -> None:
        if self._transaction and self._transaction[0] == client:
            self._renewed_at = self._now()

    def release(self, client: str, transaction: int) -> None:
        if self._transaction == (client, transaction):
            self._transaction = None

    def has_seen(self, job: Job) -> None:
        if job is self._unseen_failure:
            self._unseen_failure = None

    def forget(self, client: str) -> None:
        """Its running job goes on. Those that had yet to begin are dropped."""
        for job in (*self.queue, *(kept.job for kept in self.outputs.kept), *self.running):
            job.forget(client)
        for queued in [job for job in self.queue if job.submitter and not job.followers]:
            self._withdraw(queued, KeyboardInterrupt("Its client has left."))
        if (last := self.current) and last.work is tasks.PostMortem and not last.followers:
            last.cancel("its client has left")
        if self._transaction is not None and self._transaction[0] == client:
            self._abandon_transaction()

    def clear(self) -> list[Job]:
        """Gives the jobs that have yet to end."""
        jobs = [*self.running, *self.queue]
        self.job = self.visitor = self._periodic = self._transaction = self._cluster.task = None
        self._steps.clear()
        self.queue.clear()
        return jobs

    # Turns.

    def run(self) -> None:
        """Until every job has to wait."""
        while job := self.visitor or self._begin_visit() or self.job or self._begin_next():
            was = job.phase
            if job is self.job:
                job.pause_wanted = self._wants_pause(job)
            try:
                next(self._steps[job])
            except StopIteration as stop:
                self._end(job, stop.value, None)
            except (DistributedError, BadOption, KeyboardInterrupt, TimeoutError) as error:
                self._end(job, None, error)
            except Exception as error:
                self._end(job, None, self._contain(error))
            else:
                if job.phase is was or job.phase is not JobPhase.PAUSED:
                    break
        self._attend_queue()

    def _begin_next(self) -> Job | None:
        self.job = self._begin(self._next(list(self.queue)))
        return self.job

    def _begin_visit(self) -> Job | None:
        job = self.job
        if job is None or job.phase is not JobPhase.PAUSED or job.has_cancel:
            return None
        if any(rank.exit for rank in job.members):
            return None
        if self._periodic is not None and self._transaction is None:
            self.visitor, self._periodic = self._periodic, None
            self._steps[self.visitor] = snapshots.take_periodic(self.visitor)
        else:
            self.visitor = self._begin(self._next(self._visitors(job)))
        if self.visitor is not None:
            self.visitor.visiting = job
        return self.visitor

    def _next(self, jobs: list[Job]) -> Job | None:
        job = next((each for each in jobs if self._transaction in (None, each.transaction)), None)
        lease = LEASE_SECONDS if jobs else _PAUSED_LEASE_SECONDS
        waiting = jobs or self.job
        if job is None and waiting and self._transaction and self._now() - self._renewed_at > lease:
            self._abandon_transaction()
            job = self.queue[0]
        return job

    def _begin(self, job: Job | None) -> Job | None:
        if job is not None:
            self.queue.remove(job)
            self._transaction, self._steps[job] = job.transaction, self._perform(job)
        return job

    def _visitors(self, host: Job) -> list[Job]:
        """Those in the queue that it would pause for."""
        if not host.background:
            return []
        return list(itertools.takewhile(lambda j: not isinstance(j.spec, _RESTARTS), self.queue))

    def _wants_pause(self, job: Job) -> bool:
        if not job.pausable:
            return False
        if self._periodic is None and snapshots.is_due(job):
            spec = requests.Submit(requests.TakeSnapshot(()))
            self._periodic = Job(self._cluster, next(self._numbers), spec, None)
        self._turn_away(job)
        mid_visit = job.background and self._transaction is not None
        return bool(self._periodic or mid_visit or self._visitors(job))

    def _turn_away(self, host: Job) -> None:
        """Those that cannot visit it, or have waited too long for its safe point."""
        obstacle, host.cannot_pause = host.cannot_pause, None
        for visitor in [*self._visitors(host), *filter(None, [self._periodic])]:
            waited = self._now() - max(visitor.queued_at, self._free_at)
            refusal = long_runs.refusal(host, visitor, waited, obstacle)
            if refusal is None:
                continue
            if visitor is self._periodic:
                self._periodic = None
                snapshots.missed(host, str(refusal))
                visitor.end(None, refusal)
            elif isinstance(visitor.spec, requests.Query):
                self.queue.remove(visitor)
                visitor.move(JobPhase.RUNNING, "no safe point came")
                visitor.end({})
            else:
                self._withdraw(visitor, refusal)

    def _perform(self, job: Job) -> Steps[Any]:
        spec, cluster = job.spec, self._cluster
        job.notice("")
        if job.visiting is not None and (unwelcome := long_runs.refusal(job.visiting, job)):
            raise unwelcome
        match spec:
            case requests.Start() if cluster.phase is ClusterPhase.NEW:
                if self._name is not None and spec.idle_timeout is not None:
                    cluster.idle_timeout = spec.idle_timeout
                yield from procedures.start(job, spec.options, spec.environment)
                return True
            case requests.Start():
                job.move(JobPhase.RUNNING, "the ranks run already")
                if refusal := procedures.refusal(cluster, spec, self._name):
                    raise refusal
                return False
            case requests.Restart():
                return (yield from restoring.restart(job, spec))
            case requests.Replace():
                return (yield from procedures.replace_ranks(job, spec))
            case requests.Query():
                return (yield from procedures.query(job, spec))
            case requests.TakeSnapshot():
                return (yield from snapshots.take_for_user(job, spec))
            case requests.Restore():
                return (yield from restoring.restore_for_user(job, spec))
        if job.work is tasks.RunCell:
            job.cell = cluster.number_cell(next(iter(spec.work.values())).number)
            job.label, self.last_cell = f"cell {job.cell}", job
            self.widget_client = job.submitter and job.submitter[0]
        if job.runs_users_code:
            self.outputs.open(job)
        if (failed := self._unseen_failure) is not None and job.submitter is not None:
            self._unseen_failure = None
            job.say(long_runs.unseen_failure(failed))
        return (yield from long_runs.run(job, spec))

    def _end(self, job: Job, value: Any, error: BaseException | None) -> None:
        cluster = self._cluster
        del self._steps[job]
        cluster.task = None
        self._renewed_at = self._free_at = self._now()
        if job is self.visitor:
            self.visitor = None
        else:
            self.job = None
            cluster.abandon(cluster.ranks)
            if (periodic := self._periodic) is not None:
                self._periodic = None
                periodic.end(None, KeyboardInterrupt("Its cell has ended."))
        if not isinstance(job.spec, requests.Query):
            self.worked_at = self._now()
        if cluster.phase in _UNSTARTED:  # Its error waits until nothing is left behind.
            self._stop("its ranks could not be started", (job, error))
            return
        cluster.check_health()
        if isinstance(job.spec, requests.Restart) or (
            isinstance(job.spec, requests.Start) and not error
        ):
            self._on_new_ranks()
        if job.background and job.accepted and error and not (job.cancelled or job.prompted):
            self._unseen_failure = job
        job.end(value, error)

    def _contain(self, error: Exception) -> DistributedError:
        """A bug of ours should cost one job, and not the ranks' variables."""
        cluster = self._cluster
        place = traceback.extract_tb(error.__traceback__)[-1]
        cause = f"{type(error).__name__} in {place.filename}, line {place.lineno}"
        cluster.record("coordinator", "internal error", cause)
        cluster.failed_task = cluster.failed_task or cluster.last_task
        cluster.abort("an internal error")
        text = "".join(traceback.format_exception(error))
        return DistributedError(f"nbdist's coordinator has a bug. Please report it.\n{text}")

    def _attend_queue(self) -> None:
        job, current, now = self.job, self.current, self._now()
        if job is None or current is None:
            return
        if (checkpoints := self._cluster.checkpoints).unreported and job.followers:
            job.say(checkpoints.unreported)
            checkpoints.unreported = ""
        if job.has_cancel and not (current is job or current.followers or current.cancelled):
            current.cancel("the job that it visits was asked to stop")
        if job.phase is not JobPhase.RUNNING or not job.pausable:
            self._free_at = now  # No safe point could have come.
        if not self.queue:
            return
        restarts = any(isinstance(queued.spec, _RESTARTS) for queued in self.queue)
        for each in self.running if restarts else ():
            if (
                each.runs_users_code
                and not each.cancelled
                and (each.background or not each.followers)
            ):
                each.cancel("a restart waits")
        # A rank reads a push from the client's own memory, so a frozen client would stall it.
        heard_at = self._clients.get(current.submitter[0], now) if current.submitter else now
        if current.work is tasks.Push and not current.cancelled and now - heard_at > LEASE_SECONDS:
            current.cancel("its client is silent, and another waits")
        for queued in self.queue:
            if now - queued.queued_at > _QUEUE_NOTICE_SECONDS:
                queued.notice(_waiting_for(current))

    def _withdraw(self, queued: Job, error: BaseException) -> None:
        self.queue.remove(queued)
        queued.end(None, error)

    def _abandon_transaction(self) -> None:
        """The ranks may be holding half of a push, or lending the values of a pull."""
        self._transaction = None
        work = dict.fromkeys(range(len(self._cluster.ranks)), tasks.Commit(keep=False))
        if self._cluster.phase not in ENDING:
            tidy = requests.Submit(requests.Query(work, _TIDY_SECONDS))
            self.queue.appendleft(Job(self._cluster, next(self._numbers), tidy, None))


def _waiting_for(job: Job) -> str:
    withdraw = "Press stop to withdraw this one."
    if job.background and not job.cancelled:
        what = "reach a safe point" if job.pausable else "go on"
        return f"Waiting for {job.label} to {what}. {withdraw}"
    how = " `%dist output --follow` shows that one, and can stop it."
    return f"Waiting for {job.label} to end.\n{withdraw}{how * job.runs_users_code}"
