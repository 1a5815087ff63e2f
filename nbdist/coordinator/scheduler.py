"""Runs the queue's jobs one at a time, and visitors while one is halted."""

from collections.abc import Callable, Mapping

from nbdist.coordinator import user_jobs
from nbdist.coordinator.checkpoints import last, restoring, snapshots
from nbdist.coordinator.cluster.phases import ClusterPhase, JobPhase
from nbdist.coordinator.cluster.state import ClusterState, Steps
from nbdist.coordinator.jobs import procedures
from nbdist.coordinator.jobs.audience import Follower
from nbdist.coordinator.jobs.job import Job
from nbdist.coordinator.jobs.outputs import OutputArchive
from nbdist.coordinator.queue import LEASE_SECONDS, RESTARTS, JobQueue, refusal
from nbdist.errors import DistributedError
from nbdist.protocol import control, requests, tasks
from nbdist.protocol.work import Frames
from nbdist.ranksets import BadOption

_QUEUE_NOTICE_SECONDS = 1.0
ENDING = (ClusterPhase.STOPPING, ClusterPhase.STOPPED)
_UNSTARTED = (ClusterPhase.NEW, ClusterPhase.STARTING)
_OVERTAKEN = (
    f"This transfer stood still for {LEASE_SECONDS:g} s while another client waited, so it was "
    "given up. No variable was changed. Run it again."
)

Ending = tuple[Job, BaseException | None]


class Scheduler:
    """Gives each job its turn. A job is a generator, which this resumes after every event.

    While a job is halted, a visitor has the ranks to itself, like any job.
    """

    def __init__(
        self,
        cluster: ClusterState,
        name: str | None,
        clients: Mapping[str, float],
        on_new_ranks: Callable[[], None],
        stop: Callable[[str, Ending | None], None],
    ) -> None:
        self.queue = JobQueue(cluster)
        self.outputs = OutputArchive()
        self.last_cell: Job | None = None
        self.widget_client: str | None = None
        self._cluster, self._name, self._clients = cluster, name, clients
        self._on_new_ranks, self._stop = on_new_ranks, stop
        self._now = cluster.clock.monotonic
        self._steps: dict[Job, Steps[object]] = {}  # The job that runs, and then any visitor.
        self._unseen_failure: Job | None = None
        self.worked_at = self._now()

    @property
    def running(self) -> list[Job]:
        return list(self._steps)

    @property
    def job(self) -> Job | None:
        return next(iter(self._steps), None)

    @property
    def current(self) -> Job | None:
        """The job that has the ranks: the visitor, if there is one."""
        return next(reversed(self._steps), None)

    @property
    def busy(self) -> bool:
        return bool(self._steps or self.queue)

    # What clients ask.

    def submit(
        self, whom: Follower, submit: requests.Submit, frames: Frames
    ) -> requests.Done | None:
        """Queue a job, or else give the answer that it needs no turn for."""
        spec, phase, queue = submit.spec, self._cluster.phase, self.queue
        own_turn = queue.transaction == (whom[0], submit.transaction)
        taken = self.current is not None and not self.current.background
        others_first = taken or (not own_turn and (queue.submitted or queue.transaction))
        if phase in ENDING:
            error = requests.JobError.of(DistributedError("The ranks were stopped."))
            return requests.Done(error=error, last=True)
        if isinstance(spec, requests.Query) and others_first:
            return requests.Done({})
        if submit.continues and not own_turn:
            return requests.Done(error=requests.JobError("DistributedError", _OVERTAKEN))
        if isinstance(spec, requests.Start) and phase not in _UNSTARTED:
            different = procedures.refusal(self._cluster, spec, self._name)
            return requests.Done(False, requests.JobError.of(different) if different else None)
        queue.add(submit, whom, frames)
        return None

    def cancel(self, whom: Follower) -> None:
        for job in self.running:
            if job.audience.only_waits(whom):
                job.audience.dismiss(whom, requests.Done(job.status()))
            elif whom in job.audience.followers:
                job.cancel("the stop button")
        for job in self.queue:
            if whom in job.audience.followers:
                error = KeyboardInterrupt("Stopped while queued. Nothing was run.")
                self.queue.withdraw(job, error)

    def has_seen(self, job: Job) -> None:
        if job is self._unseen_failure:
            self._unseen_failure = None

    def forget(self, client: str) -> None:
        """Drop a client that has left. Its running job goes on, and its queued ones do not."""
        for job in self.running:
            job.audience.forget(client)
            if isinstance(job.work, tasks.PostMortem) and not job.audience.followers:
                job.cancel("its client has left")
        if self._cluster.phase not in ENDING:
            self.queue.forget(client)

    def clear(self) -> list[Job]:
        """Drop every job that has yet to end, and give them."""
        jobs = [*self.running, *self.queue]
        self._cluster.task = None
        self._steps.clear()
        self.queue.clear()
        return jobs

    # Turns.

    def run(self) -> None:
        """Resume jobs until each has to wait."""
        while job := self._next():
            was = job.phase
            try:
                next(self._steps[job])
            except StopIteration as stop:
                self._end(job, stop.value, None)
            except (DistributedError, BadOption, KeyboardInterrupt, TimeoutError) as error:
                self._end(job, None, error)
            else:
                if job.phase is was or job.phase is not JobPhase.HALTED:
                    break
        self._attend_queue()

    def contain(self, bug: DistributedError) -> None:
        """Let a bug of ours cost the job at hand, and neither the ranks nor the other jobs."""
        cluster = self._cluster
        job = self.current or next(iter(self.queue), None)
        if job is None:
            return
        self._steps.pop(job, None)
        self.queue.remove(job)
        cluster.task = None
        if cluster.phase in _UNSTARTED:
            self._give_up(job, bug)
            return
        job.break_off(bug)
        cluster.failed_task = cluster.failed_task or cluster.last_task
        for rank in cluster.ranks:  # Nobody would stop them, or end a halt that has begun.
            if rank.busy:
                cluster.tell(control.Interrupt(rank.submitted), [rank.rank])
        cluster.abort("an internal error")

    def _next(self) -> Job | None:
        """Give the job to resume, after beginning one if it is time to."""
        job = self.current
        self._cluster.abandon_halted(self.job.resumable if self.job else None)
        if job is None:
            self.queue.withdraw_due_snapshot()
        elif job.phase is not JobPhase.HALTED or job.has_cancel or job.progress.lost_a_member:
            return job
        if (new := self.queue.take(job)) is None:
            return job
        self._steps[new] = self._perform(new, job)
        return new

    def _perform(self, job: Job, halted: Job | None) -> Steps[object]:
        spec, cluster = job.spec, self._cluster
        job.audience.notice("")
        if halted is not None:
            job.visit(halted)
            if unwelcome := refusal(halted, job):
                raise unwelcome
        match spec:
            case requests.Start() if cluster.phase is ClusterPhase.NEW:
                if self._name is not None and spec.idle_timeout is not None:
                    cluster.idle_timeout = spec.idle_timeout
                yield from procedures.start(job, spec.options, spec.environment)
                return True
            case requests.Start():
                job.move(JobPhase.RUNNING, "the ranks run already")
                if different := procedures.refusal(cluster, spec, self._name):
                    raise different
                return False
            case requests.Restart():
                if spec.restore is None:
                    yield from last.before_restart(job)
                yield from restoring.restart(job, spec)
            case requests.Replace():
                yield from procedures.replace_ranks(job, spec)
            case requests.Query():
                return (yield from procedures.query(job, spec))
            case requests.TakeSnapshot():
                yield from snapshots.take_for_user(job, spec)
            case requests.DueSnapshot():
                yield from snapshots.take_due(job)
            case requests.LastSnapshot():
                job.move(JobPhase.RUNNING, "its turn has come")
                yield from last.take(job, spec, self.last_cell)
            case requests.Restore():
                yield from restoring.restore_for_user(job, spec)
            case requests.Run():
                return (yield from self._run(job, spec))
        return None

    def _run(self, job: Job, spec: requests.Run) -> Steps[object]:
        if isinstance(job.work, tasks.RunCell):
            job.name_cell(self._cluster.number_cell(job.work.number))
            self.last_cell, self.widget_client = job, job.submitter and job.submitter[0]
        if job.is_program:
            self.outputs.open(job)
        if (failed := self._unseen_failure) is not None and failed.error is not None:
            self._unseen_failure = None
            job.audience.say(
                f"The background job, {failed.label}, has ended with {failed.error.kind}. "
                "`%dist wait` shows it."
            )
        return (yield from user_jobs.run(job, spec))

    def _end(self, job: Job, value: object, error: BaseException | None) -> None:
        cluster, spec = self._cluster, job.spec
        cluster.task = None
        self.queue.renew()
        if job.visited is None:
            cluster.checkpoints.end_job(job.progress.steps)
        if not isinstance(spec, requests.Query):
            self.worked_at = self._now()
        if cluster.phase in _UNSTARTED:  # Its error waits until nothing is left behind.
            del self._steps[job]
            self._give_up(job, error)
            return
        cluster.check_health()
        if isinstance(spec, requests.Restart) or (isinstance(spec, requests.Start) and not error):
            self._on_new_ranks()
        if job.refusal and (error is None or isinstance(error, KeyboardInterrupt)):
            error = job.refusal
        wished = job.cancelled and not job.refusal
        unseen = job.background and not (wished or job.audience.present)
        if error and unseen and job.progress.began_at is not None:
            self._unseen_failure = job
        job.end(value, error)
        del self._steps[job]  # Last, so that a bug above is laid to this job.
        if isinstance(spec, requests.LastSnapshot) and spec.folder is None and error is None:
            self._stop("it was asked to stop", None)  # Before a halted cell can go on.

    def _give_up(self, job: Job, error: BaseException | None) -> None:
        self._cluster.checkpoints.spare()
        if self._cluster.checkpoints.spared:
            job.audience.say("The snapshot stays in memory for an hour: start again, and restore.")
        self._stop("its ranks could not be started", (job, error))

    def _attend_queue(self) -> None:
        job, current, now = self.job, self.current, self._now()
        if job is None or current is None:
            return
        if job.audience.followers and (failure := self._cluster.checkpoints.take_unreported()):
            job.audience.say(failure)
        attended = current is job or current.audience.followers
        if job.has_cancel and not (attended or current.cancelled):
            current.cancel("the job that it visits was asked to stop")
        if not self.queue.submitted:
            return
        if any(isinstance(queued.spec, RESTARTS) for queued in self.queue):
            for each in self.running:
                unattended = each.background or not each.audience.followers
                if each.is_program and unattended and not each.cancelled:
                    each.cancel("a restart waits")
        # A rank reads a push from the client's own memory, so a frozen client would stall it.
        heard_at = self._clients.get(current.submitter[0], now) if current.submitter else now
        stalled = isinstance(current.work, tasks.Push) and now - heard_at > LEASE_SECONDS
        if stalled and not current.cancelled:
            current.cancel("its client is silent, and another waits")
        for queued in self.queue:
            if now - queued.queued_at > _QUEUE_NOTICE_SECONDS:
                queued.audience.notice(_waiting_for(current))


def _waiting_for(job: Job) -> str:
    withdraw = "Press stop to withdraw this one."
    if job.background and not job.cancelled:
        what = "reach a safe point" if job.phase is JobPhase.RUNNING else "go on"
        return f"Waiting for {job.label} to {what}. {withdraw}"
    if job.is_program:
        withdraw += " `%dist output --follow` shows that one, and can stop it."
    return f"Waiting for {job.label} to end.\n{withdraw}"
