"""The coordinator's state machine: events in, commands out, and the clients' jobs between."""

from collections.abc import Sequence
from typing import Any

from nbdist.coordinator import events
from nbdist.coordinator.checkpoints import snapshots, writing
from nbdist.coordinator.cluster import status
from nbdist.coordinator.cluster.phases import ClusterPhase
from nbdist.coordinator.cluster.state import Clock, ClusterState, Steps
from nbdist.coordinator.jobs import lifecycle, syncing
from nbdist.coordinator.jobs.job import Follower
from nbdist.coordinator.scheduler import ENDING, Ending, Scheduler
from nbdist.diagnostics import wording
from nbdist.errors import DistributedError
from nbdist.protocol import requests
from nbdist.protocol.metrics import Logged
from nbdist.protocol.status import ClusterStatus
from nbdist.protocol.syncing import GetStamps, Update
from nbdist.ranksets import BadOption

_UNUSED_SECONDS = 30.0  # For the client that started this process to start the ranks.


class StateMachine:
    """A whole cluster, as a function of events and the clock. One thread calls `handle`.

    Each request of a client that stays gets exactly one `Done`. No client is ever waited for,
    except at its own job's prompt.
    """

    def __init__(self, name: str, named: bool, clock: Clock) -> None:
        """One that is not `named` has no idle timeout, since it ends with its owner."""
        self.name = name
        self.cluster = ClusterState(clock)
        self.clients: dict[str, float] = {}  # When each attached one was last heard from.
        self.scheduler = Scheduler(
            self.cluster, name if named else None, self.clients, self._announce, self._stop
        )
        self.cluster.idle_timeout = requests.IDLE_TIMEOUT_SECONDS if named else None
        self._now = clock.monotonic
        self._born = self._attended_at = self._now()

    @property
    def busy(self) -> bool:
        """Whether something waits for time to pass, so that `handle` should be called often."""
        cluster = self.cluster
        return self.scheduler.busy or bool(cluster.side_steps) or cluster.abort_rounds.is_open

    def handle(self, *happened: events.Event) -> list[events.Command]:
        """With no events, only time has passed. A batch costs little more than one event."""
        cluster = self.cluster
        cluster.check_hosts()
        for event in happened:
            self._apply(event)
        cluster.check_health()
        self.scheduler.run()
        cluster.check_aborts()
        self._end_if_unwanted()
        for steps in list(cluster.side_steps):
            if next(steps, True) is not None:
                cluster.side_steps.remove(steps)
        commands, cluster.commands = cluster.commands, []
        return commands

    def status(self) -> ClusterStatus:
        cluster, jobs, now = self.cluster, self.scheduler, self._now()
        hosts: dict[str, list[int]] = {}
        for rank in cluster.ranks:
            hosts.setdefault(rank.place.env["GROUP_RANK"], []).append(rank.rank)
        return ClusterStatus(
            name=self.name,
            state=cluster.phase.value,
            options=cluster.options,
            ranks=status.of(cluster),
            hosts=list(hosts.values()),
            nearby=cluster.deployment.traits.nearby,
            age=now - self._born,
            idle=0.0 if jobs.job else now - jobs.worked_at,
            idle_timeout=self.cluster.idle_timeout,
            clients=len(self.clients),
            job=jobs.job.status() if jobs.job else None,
            queued=len(jobs.queue),
            last_cell=jobs.last_cell.status() if jobs.last_cell else None,
            cell_ranks=cluster.cell_ranks,
            raised=cluster.raised,
            failure=cluster.failure,
            can_replace=cluster.cannot_replace() is None,
            background=jobs.outputs.background.status() if jobs.outputs.background else None,
        )

    # Events.

    def _apply(self, event: events.Event) -> None:
        cluster = self.cluster
        match event:
            case events.FromHost(_, requests.Comm() as comm, frames):
                # A widget opens in one notebook. The others ignore what they hear of it later.
                opening = comm.kind == "comm_open"
                for client in self.clients:
                    if not opening or client == self.scheduler.widget_client:
                        self._send((client, 0), comm, frames)
            case events.FromHost(engine, Logged() as logged) if rank := cluster.rank_of(engine):
                cluster.metrics.add(rank.rank, logged)
                if self.scheduler.job is not None:
                    self.scheduler.job.has_logged()
            case events.FromHost(sender, message, frames):
                cluster.receive(sender, message, frames)
            case events.RankOutput(engine, task, data) if rank := cluster.rank_of(engine):
                job = self.scheduler.outputs.add(task, rank.rank, data) or self.scheduler.current
                if job is not None and task in job.tasks:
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
        client, jobs = whom[0], self.scheduler
        match message:
            case requests.Submit():
                jobs.submit(whom, message, frames)
            case requests.Cancel():
                jobs.cancel(whom)
            case requests.Input():
                for job in jobs.running:
                    if job.asked and job.asked[0] == whom:
                        job.answer = message
            case requests.Renew():
                jobs.renew(client)
            case requests.Release(number):
                jobs.release(client, number)
            case requests.Comm(engine) if self.cluster.rank_of(engine):
                self.cluster.commands.append(events.ToEngine(engine, message, frames))
            case requests.Attach():
                self.clients[client] = self._now()
                self.cluster.record("client", "attached", f"{len(self.clients)} now")
                self._send(whom, requests.Done(self.status()))
            case requests.GetStatus():
                self._send(whom, requests.Done(self.status()))
            case requests.GetEvents(routine):
                self._send(whom, requests.Done(self.cluster.history.events(routine)))
            case requests.GetStacks():
                self.cluster.side_steps.append(self._send_stacks(whom, message))
            case requests.GetOutput() | requests.Wait():
                try:
                    self._send_output(whom, message)
                except BadOption as error:
                    self._send(whom, requests.Done(error=requests.JobError.of(error)))
            case requests.GetSnapshots():
                self._send(whom, requests.Done(snapshots.describe(self.cluster)))
            case requests.GetMetrics(cursor, run_id):
                self._send(whom, requests.Done(self.cluster.metrics.since(cursor, run_id)))
            case GetStamps(folder):
                self._send(whom, requests.Done(syncing.stamps(self.cluster, folder)))
            case Update(folder, changes):
                syncing.update(self.cluster, folder, changes)
                self._send(whom, requests.Done())
            case requests.Stop():
                self._stop("it was asked to stop")

    def _forget(self, client: str) -> None:
        """Its running job goes on. Those that had yet to begin are dropped."""
        if self.clients.pop(client, None) is not None:
            self._attended_at = self._now()
            self.cluster.record("client", "left", f"{len(self.clients)} now")
        self.scheduler.forget(client)

    def _announce(self) -> None:
        snapshot = self.status()
        for client in self.clients:
            self._send((client, 0), snapshot)

    # Answers that need no turn.

    def _send(self, whom: Follower, message: Any, frames: Sequence[Any] = ()) -> None:
        self.cluster.commands.append(events.ToClient(*whom, message, frames))

    def _send_stacks(self, whom: Follower, request: requests.GetStacks) -> Steps[None]:
        stacks = yield from status.fetch_stacks(self.cluster, request)
        self._send(whom, requests.Done(stacks))

    def _send_output(self, whom: Follower, request: requests.GetOutput | requests.Wait) -> None:
        outputs, cell = self.scheduler.outputs, request.cell
        waits = isinstance(request, requests.Wait)
        if waits and cell is None:
            if outputs.background is None:
                raise BadOption("There is no background job. `%%distributed --background` is one.")
            cell = outputs.background.cell
        kept = outputs.find(cell)
        job = kept.job
        cancels = getattr(request, "cancels", False)
        if not cancels:
            self._send(whom, requests.Output(kept.pieces()))
            for message in job.messages:
                self._send(whom, requests.Message(message))
        if job.ended or not getattr(request, "follow", True):
            self.scheduler.has_seen(job)
            self._send(whom, requests.Done(job.status(), job.error))
            return
        job.follow(whom)
        if cancels:
            job.cancel("it was cancelled")
        elif waits:
            job.waiters.add(whom)

    # The end.

    def _end_if_unwanted(self) -> None:
        if self.clients or self.scheduler.busy:
            return
        limit = self.cluster.idle_timeout
        unwanted = self._now() - max(self.scheduler.worked_at, self._attended_at)
        if self.cluster.phase is ClusterPhase.NEW and unwanted > _UNUSED_SECONDS:
            self._stop("nobody started its ranks")
        elif limit is not None and unwanted > limit:
            self._stop(f"it had no client and no job for {wording.duration(limit)}")

    def _stop(self, cause: str, failed: Ending | None = None) -> None:
        if self.cluster.phase in ENDING:
            return
        self.cluster.move(ClusterPhase.STOPPING, cause)
        stopped = DistributedError("The ranks were stopped.")
        ending = [failed] if failed else []
        ending += [(job, stopped) for job in self.scheduler.clear()]
        self.cluster.side_steps.append(self._shut_down(cause, ending))

    def _shut_down(self, cause: str, jobs: list[Ending]) -> Steps[None]:
        cluster = self.cluster
        yield from writing.finish(cluster)
        yield from lifecycle.shut_down(cluster, "the cluster stops")
        cluster.move(ClusterPhase.STOPPED, "its processes have ended")
        cluster.commands.append(events.Exit(cluster.checkpoints.memory))
        for job, error in jobs:
            job.end(None, error, last=True)
        for client in self.clients:
            self._send((client, 0), requests.Ended(cause))
