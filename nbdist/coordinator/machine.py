"""The coordinator's state machine: events in, commands out, and the clients' jobs between."""

import itertools
import traceback
from collections import deque
from collections.abc import Sequence
from typing import Any

from nbdist import ranksets
from nbdist.coordinator import events, lifecycle, procedures, status
from nbdist.coordinator.job import Follower, Job
from nbdist.coordinator.outputs import OutputArchive
from nbdist.coordinator.phases import ClusterPhase, JobPhase
from nbdist.coordinator.state import Clock, ClusterState, Steps
from nbdist.diagnostics import wording
from nbdist.errors import DistributedError
from nbdist.protocol import requests, tasks
from nbdist.protocol.snapshot import Snapshot
from nbdist.ranksets import BadOption

LEASE_SECONDS = 5.0  # For how long a transaction that makes no progress may keep others waiting.
_UNUSED_SECONDS = 30.0  # For the client that started this process to start the ranks.
_QUEUE_NOTICE_SECONDS = 1.0
_TIDY_SECONDS = 5.0
_ENDING = (ClusterPhase.STOPPING, ClusterPhase.STOPPED)
_UNSTARTED = (ClusterPhase.NEW, ClusterPhase.STARTING)
_OVERTAKEN = (
    f"This transfer stood still for {LEASE_SECONDS:g} s while another client waited, so it was "
    "given up. No variable was changed. Run it again."
)


class StateMachine:
    """A whole cluster, as a function of events and the clock. One thread calls `handle`.

    Jobs run one at a time, in the order of their arrival. Each request of a client that stays
    gets exactly one `Done`. No client is ever waited for, except at its own job's prompt.
    """

    def __init__(self, name: str, named: bool, clock: Clock) -> None:
        """One that is not `named` has no idle timeout, since it ends with its owner."""
        self.name = name
        self.cluster = ClusterState(clock)
        self.queue: deque[Job] = deque()
        self.job: Job | None = None
        self.outputs = OutputArchive()
        self.clients: dict[str, float] = {}  # When each attached one was last heard from.
        self.cluster.idle_timeout = requests.IDLE_TIMEOUT_SECONDS if named else None
        self._named = named
        self._now = clock.monotonic
        self._steps: Steps[Any] | None = None  # Those of `job`.
        self._side_steps: list[Steps[None]] = []  # Those that run beside it.
        self._jobs = itertools.count(1)
        self._last_cell: Job | None = None
        self._transaction: tuple[str, int] | None = None
        self._widget_client: str | None = None
        self._born = self._worked_at = self._attended_at = self._renewed_at = self._now()

    @property
    def busy(self) -> bool:
        """Whether something waits for time to pass, so that `handle` should be called often."""
        return bool(self.job or self.queue or self._side_steps)

    def handle(self, *happened: events.Event) -> list[events.Command]:
        """With no events, only time has passed. A batch costs little more than one event."""
        cluster = self.cluster
        cluster.check_hosts()
        for event in happened:
            self._apply(event)
        cluster.check_health()
        self._run_jobs()
        self._end_if_unwanted()
        self._side_steps = [steps for steps in self._side_steps if next(steps, True) is None]
        commands, cluster.commands = cluster.commands, []
        return commands

    def snapshot(self) -> Snapshot:
        cluster, now = self.cluster, self._now()
        hosts: dict[str, list[int]] = {}
        for rank in cluster.ranks:
            hosts.setdefault(rank.place.env["GROUP_RANK"], []).append(rank.rank)
        return Snapshot(
            name=self.name,
            state=cluster.phase.value,
            options=cluster.options,
            ranks=status.of(cluster),
            hosts=list(hosts.values()),
            nearby=cluster.deployment.traits.nearby,
            age=now - self._born,
            idle=0.0 if self.job else now - self._worked_at,
            idle_timeout=self.cluster.idle_timeout,
            clients=len(self.clients),
            job=self.job.status() if self.job else None,
            queued=len(self.queue),
            last_cell=self._last_cell.status() if self._last_cell else None,
            cell_ranks=cluster.cell_ranks,
            raised=cluster.raised,
            failure=cluster.failure,
            can_replace=cluster.cannot_replace() is None,
        )

    # Events.

    def _apply(self, event: events.Event) -> None:
        cluster = self.cluster
        match event:
            case events.FromHost(_, requests.Comm() as comm, frames):
                # A widget opens in one notebook. The others ignore what they hear of it later.
                opening = comm.kind == "comm_open"
                for client in self.clients:
                    if not opening or client == self._widget_client:
                        self._send((client, 0), comm, frames)
            case events.FromHost(sender, message, frames):
                cluster.receive(sender, message, frames)
            case events.RankOutput(engine, task, data) if rank := cluster.rank_of(engine):
                job = self.outputs.add(task, rank.rank, data) or self.job
                if job is not None and job.task == task:
                    job.tell(requests.Output([(rank.rank, data)]))
            case events.FromClient(client, ticket, message, frames):
                if client in self.clients:
                    self.clients[client] = self._now()
                self._from_client((client, ticket), message, frames)
            case events.ClientGone(client):
                self._forget(client)
            case events.LauncherPrepared(result):
                cluster.prepared.append(result)
            case events.Listening(ports):
                cluster.deployment.ports = ports
            case events.LauncherStatus():
                cluster.launcher_says(event)
            case events.LauncherStopped():
                cluster.deployment.launched = False
            case events.Terminate(cause):
                self._stop(cause)

    def _from_client(self, whom: Follower, message: Any, frames: Sequence[Any]) -> None:
        client, job = whom[0], self.job
        match message:
            case requests.Submit():
                self._submit(whom, message, frames)
            case requests.Cancel():
                if job is not None and whom in job.followers:
                    job.cancel("the stop button")
                for queued in [queued for queued in self.queue if whom in queued.followers]:
                    self.queue.remove(queued)
                    queued.end(None, KeyboardInterrupt("Stopped while queued. Nothing was run."))
            case requests.Input() if job is not None and job.asked and job.asked[0] == whom:
                job.answer = message
            case requests.Renew() if self._transaction and self._transaction[0] == client:
                self._renewed_at = self._now()
            case requests.Release(number) if self._transaction == (client, number):
                self._transaction = None
            case requests.Comm(engine) if self.cluster.rank_of(engine):
                self.cluster.commands.append(events.ToEngine(engine, message, frames))
            case requests.Attach():
                self.clients[client] = self._now()
                self.cluster.record("client", "attached", f"{len(self.clients)} now")
                self._send(whom, requests.Done(self.snapshot()))
            case requests.GetSnapshot():
                self._send(whom, requests.Done(self.snapshot()))
            case requests.GetEvents(routine):
                self._send(whom, requests.Done(self.cluster.history.events(routine)))
            case requests.GetStacks():
                self._side_steps.append(self._send_stacks(whom, message))
            case requests.GetOutput():
                self._send_output(whom, message)
            case requests.Stop():
                self._stop("it was asked to stop")

    def _forget(self, client: str) -> None:
        """Its running job goes on. Those that had yet to begin are dropped."""
        if self.clients.pop(client, None) is not None:
            self._attended_at = self._now()
            self.cluster.record("client", "left", f"{len(self.clients)} now")
        for job in (*self.queue, *(kept.job for kept in self.outputs.kept), self.job):
            if job is not None:
                job.forget(client)
        for queued in [job for job in self.queue if job.submitter and not job.followers]:
            self.queue.remove(queued)
            queued.end(None, KeyboardInterrupt("Its client has left."))
        if self.job is not None and self.job.work is tasks.PostMortem and not self.job.followers:
            self.job.cancel("its client has left")
        if self._transaction is not None and self._transaction[0] == client:
            self._abandon_transaction()

    # The queue.

    def _submit(self, whom: Follower, submit: requests.Submit, frames: Sequence[Any]) -> None:
        spec, phase = submit.spec, self.cluster.phase
        own_turn = self._transaction == (whom[0], submit.transaction)
        others_first = self.job or (not own_turn and (self.queue or self._transaction))
        if phase in _ENDING:
            error = requests.JobError.of(DistributedError("The ranks were stopped."))
            self._send(whom, requests.Done(error=error, last=True))
        elif isinstance(spec, requests.Query) and others_first:
            self._send(whom, requests.Done({}))
        elif submit.continues and not own_turn:
            self._send(whom, requests.Done(error=requests.JobError("DistributedError", _OVERTAKEN)))
        elif isinstance(spec, requests.Start) and phase not in _UNSTARTED:
            refusal = self._refusal(spec)
            self._send(
                whom, requests.Done(False, requests.JobError.of(refusal) if refusal else None)
            )
        else:
            self.queue.append(Job(self.cluster, next(self._jobs), submit, whom, frames))

    def _run_jobs(self) -> None:
        while self.job is not None or self._begin_next():
            assert self.job is not None and self._steps is not None
            try:
                next(self._steps)
            except StopIteration as stop:
                self._end_job(stop.value, None)
            except (DistributedError, BadOption, KeyboardInterrupt, TimeoutError) as error:
                self._end_job(None, error)
            except Exception as error:
                self._end_job(None, self._contain(error))
            else:
                break
        self._attend_queue()

    def _begin_next(self) -> bool:
        stalled = self._now() - self._renewed_at > LEASE_SECONDS
        job = next((j for j in self.queue if self._transaction in (None, j.transaction)), None)
        if job is None and self.queue and stalled:
            self._abandon_transaction()
            job = self.queue[0]
        if job is None:
            return False
        self.queue.remove(job)
        self.job, self._transaction, self._steps = job, job.transaction, self._perform(job)
        return True

    def _perform(self, job: Job) -> Steps[Any]:
        spec = job.spec
        job.notice("")
        if isinstance(spec, requests.Start):
            if self.cluster.phase is ClusterPhase.NEW:
                if self._named and spec.idle_timeout is not None:
                    self.cluster.idle_timeout = spec.idle_timeout
                yield from procedures.start(job, spec.options, spec.surroundings)
                return True
            job.move(JobPhase.RUNNING, "the ranks run already")
            if refusal := self._refusal(spec):
                raise refusal
            return False
        if isinstance(spec, requests.Restart):
            return (yield from procedures.start(job, spec.options, spec.surroundings))
        if isinstance(spec, requests.Replace):
            return (yield from procedures.replace_ranks(job, spec))
        if isinstance(spec, requests.Query):
            return (yield from procedures.query(job, spec))
        if job.work is tasks.RunCell:  # Numbers must not repeat, whoever's notebook they are from.
            earlier = (self._last_cell and self._last_cell.cell) or 0
            job.cell = max(next(iter(spec.work.values())).number, earlier + 1)
            job.label, self._last_cell = f"cell {job.cell}", job
            self._widget_client = job.submitter and job.submitter[0]
        if job.runs_users_code:
            self.outputs.open(job)
        return (yield from procedures.run(job, spec))

    def _end_job(self, value: Any, error: BaseException | None) -> None:
        job, cluster = self.job, self.cluster
        assert job is not None
        self.job = self._steps = cluster.task = None
        self._renewed_at = self._now()
        if not isinstance(job.spec, requests.Query):
            self._worked_at = self._now()
        if cluster.phase in _UNSTARTED:  # Its error waits until nothing is left behind.
            self._stop("its ranks could not be started", (job, error))
            return
        cluster.check_health()
        if isinstance(job.spec, requests.Start | requests.Restart) and error is None:
            snapshot = self.snapshot()
            for client in self.clients:
                self._send((client, 0), snapshot)
        job.end(value, error)

    def _contain(self, error: Exception) -> DistributedError:
        """A bug of ours should cost one job, and not the ranks' variables."""
        cluster = self.cluster
        place = traceback.extract_tb(error.__traceback__)[-1]
        cause = f"{type(error).__name__} in {place.filename}, line {place.lineno}"
        cluster.record("coordinator", "internal error", cause)
        cluster.failed_task = cluster.failed_task or cluster.last_task
        cluster.abort("an internal error")
        text = "".join(traceback.format_exception(error))
        return DistributedError(f"nbdist's coordinator has a bug. Please report it.\n{text}")

    def _attend_queue(self) -> None:
        job, now = self.job, self._now()
        if job is None or not self.queue:
            return
        restarts = any(isinstance(j.spec, requests.Restart | requests.Replace) for j in self.queue)
        if restarts and job.runs_users_code and not (job.followers or job.cancelled):
            job.cancel("a restart waits, and nobody follows it")
        # A rank reads a push from the client's own memory, so a frozen client would stall it.
        heard_at = self.clients.get(job.submitter[0], now) if job.submitter else now
        if job.work is tasks.Push and not job.cancelled and now - heard_at > LEASE_SECONDS:
            job.cancel("its client is silent, and another waits")
        for queued in self.queue:
            if now - queued.queued_at > _QUEUE_NOTICE_SECONDS:
                how = " `%dist output --follow` shows that one, and can stop it."
                queued.notice(
                    f"Waiting for {job.label} to end.\n"
                    f"Press stop to withdraw this one.{how * job.runs_users_code}"
                )

    def _abandon_transaction(self) -> None:
        """The ranks may be holding half of a push, or lending the values of a pull."""
        self._transaction = None
        work = dict.fromkeys(range(len(self.cluster.ranks)), tasks.Commit(keep=False))
        if self.cluster.phase not in _ENDING:
            tidy = requests.Submit(requests.Query(work, _TIDY_SECONDS))
            self.queue.appendleft(Job(self.cluster, next(self._jobs), tidy, None))

    def _refusal(self, wanted: requests.Start) -> BadOption | None:
        name = self.name if self._named else None
        return procedures.refusal(self.cluster, wanted, name)

    # Answers that need no turn.

    def _send(self, whom: Follower, message: Any, frames: Sequence[Any] = ()) -> None:
        self.cluster.commands.append(events.ToClient(*whom, message, frames))

    def _send_stacks(self, whom: Follower, request: requests.GetStacks) -> Steps[None]:
        stacks = yield from status.fetch_stacks(self.cluster, request)
        self._send(whom, requests.Done(stacks))

    def _send_output(self, whom: Follower, request: requests.GetOutput) -> None:
        cells = {kept.job.cell: kept for kept in self.outputs.kept if kept.job.cell is not None}
        running = [kept for kept in self.outputs.kept if not kept.job.ended]
        if request.cell is None:
            found = [*cells.values(), *running][-1:]
        else:
            found = [cells[request.cell]] if request.cell in cells else []
        if not found:
            known = f"These are: {ranksets.label(cells)}." if cells else "Run a %%distributed cell."
            what = "any cell" if request.cell is None else f"cell {request.cell}"
            error = BadOption(f"No output of {what} is kept. {known}")
            self._send(whom, requests.Done(error=requests.JobError.of(error)))
            return
        job = found[0].job
        self._send(whom, requests.Output(found[0].pieces()))
        for remark in job.remarks:
            self._send(whom, requests.Remark(remark))
        if request.follow and not job.ended:
            job.follow(whom)
        else:
            self._send(whom, requests.Done(job.status(), job.error))

    # The end.

    def _end_if_unwanted(self) -> None:
        if self.clients or self.job or self.queue:
            return
        limit = self.cluster.idle_timeout
        unwanted = self._now() - max(self._worked_at, self._attended_at)
        if self.cluster.phase is ClusterPhase.NEW and unwanted > _UNUSED_SECONDS:
            self._stop("nobody started its ranks")
        elif limit is not None and unwanted > limit:
            self._stop(f"it had no client and no job for {wording.duration(limit)}")

    def _stop(self, cause: str, failed: tuple[Job, BaseException | None] | None = None) -> None:
        if self.cluster.phase in _ENDING:
            return
        self.cluster.move(ClusterPhase.STOPPING, cause)
        stopped = DistributedError("The ranks were stopped.")
        ending = [failed] if failed else []
        ending += [(job, stopped) for job in (self.job, *self.queue) if job is not None]
        self.job = self._steps = self._transaction = self.cluster.task = None
        self.queue.clear()
        self._side_steps.append(self._shut_down(cause, ending))

    def _shut_down(self, cause: str, jobs: list[tuple[Job, BaseException | None]]) -> Steps[None]:
        cluster = self.cluster
        yield from lifecycle.shut_down(cluster, "the cluster stops")
        cluster.move(ClusterPhase.STOPPED, "its processes have ended")
        cluster.commands.append(events.Exit())
        for job, error in jobs:
            job.end(None, error, last=True)
        for client in self.clients:
            self._send((client, 0), requests.Ended(cause))
