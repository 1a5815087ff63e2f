"""Changes what is known of the cluster, by what its ranks, agents and launcher say."""

from nbdist.coordinator import events
from nbdist.coordinator.cluster.phases import DeploymentPhase, RankPhase
from nbdist.coordinator.cluster.records import RankState
from nbdist.coordinator.cluster.state import LOST_SECONDS, SILENCE_SECONDS, ClusterState, headline
from nbdist.diagnostics import wording
from nbdist.protocol import control, tasks
from nbdist.protocol.reports import Report
from nbdist.protocol.work import Frames

_UNKNOWN_CODE = 255


class Listener:
    """Applies each message from a host to the cluster's state, and notices silence."""

    def __init__(self, cluster: ClusterState) -> None:
        self._cluster = cluster
        self._checked_at = cluster.clock.monotonic()

    def receive(self, sender: str, message: object, frames: Frames = ()) -> None:
        cluster = self._cluster
        if (rank := cluster.rank_of(sender)) is not None:
            rank.heard_at = cluster.clock.monotonic()
        match message:
            case Report() if rank is not None:
                self._reported(rank, message)
            case control.Unchanged(probe, serial) if rank and rank.report.serial == serial:
                rank.probe = probe
            case control.Ask():
                self._answer(sender, message)
            case control.Reply(ticket, value) if ticket in cluster.replies:
                cluster.replies[ticket] = value
            case _ if rank is not None:
                self._from_rank(rank, message, frames)
            case _ if cluster.deployment.phase is DeploymentPhase.RUNNING:
                self._from_agent(sender, message)

    def launcher_says(self, status: events.LauncherStatus) -> None:
        cluster, deployment = self._cluster, self._cluster.deployment
        news = status.failure is not None and deployment.status.failure is None
        deployment.status = status
        if news and deployment.traits.remote:  # For good, whatever is heard of them later.
            deployment.silent.clear()
            for rank in cluster.ranks:
                rank.exit = control.Exited(rank.engine, _UNKNOWN_CODE, "", lost=status.failure)
                if rank.phase is not RankPhase.DEAD:
                    cluster.move_rank(rank, RankPhase.DEAD, headline(status.failure))

    def check_hosts(self) -> None:
        """Give up on those that have long been silent."""
        now, deployment = self._cluster.clock.monotonic(), self._cluster.deployment
        pause, self._checked_at = now - self._checked_at, now
        heard = deployment.heard_at
        if pause > SILENCE_SECONDS:  # It is we who were suspended.
            heard.update({agent: min(now, at + pause) for agent, at in heard.items()})
            for rank in self._cluster.ranks:
                rank.heard_at = min(now, rank.heard_at + pause)
        if deployment.traits.nearby or deployment.phase is not DeploymentPhase.RUNNING:
            return
        for agent in [agent for agent, at in heard.items() if now - at > LOST_SECONDS]:
            if agent not in deployment.lost and agent != control.LOCAL_AGENT:
                deployment.silent.add(agent)
                self._lose(agent, f"has not answered for {LOST_SECONDS} s")

    def _answer(self, sender: str, ask: control.Ask) -> None:
        cluster = self._cluster

        def reply(value: object) -> None:
            cluster.post(events.ToHost(sender, control.Reply(ask.ticket, value)))

        match ask.question:
            case control.GetTime():
                reply(cluster.clock.time())
            case control.Meet(key, size):
                cluster.store.meet(key, size, sender, reply)
            case control.StoreCall() as call:
                cluster.store.serve(call, reply)

    def _reported(self, rank: RankState, report: Report) -> None:
        if report.serial > rank.report.serial:
            if report.turns > rank.report.turns:
                rank.trained_at = self._cluster.trained_at = self._cluster.clock.time()
            rank.report, rank.probe = report, report.probe
            self._cluster.revision += 1
            if rank.busy and (phase := rank.phase_at_work()) is not RankPhase.BUSY:
                self._cluster.move_rank(rank, phase, f"task {report.task} ended: {report.ending}")

    def _from_rank(self, rank: RankState, message: object, frames: Frames) -> None:
        cluster, task = self._cluster, self._cluster.task
        match message:
            case control.Hello(pid):
                rank.pid = pid
            case tasks.Pong():
                rank.connected = True
                if rank.phase is RankPhase.STARTING:
                    cluster.move_rank(rank, RankPhase.IDLE, "it takes tasks")
            case tasks.Finished(report):
                self._reported(rank, report)
                if task is not None and task.id == report.task:
                    task.finished[rank.rank], task.frames[rank.rank] = message, frames
                    task.prompts.pop(rank.rank, None)
            case control.Frozen(order) if more := cluster.abort_rounds.hear(rank.engine, message):
                if order.only_nccl or order.generation != cluster.generation:
                    cluster.order_abort(control.Abort(order.generation, more, only_nccl=True))
                elif not cluster.all_aborted:
                    cluster.abort("its calls stood behind an aborted one", more)
            case control.AskMembers("abort", generation, group):
                cluster.order_abort(control.Abort(generation, [group], only_nccl=True))
            case control.AskMembers("connect"):
                cluster.tell(message)
            case control.Position() | control.Arrived() if task and task.halt:
                task.halt.hear(rank.rank, message)
            case tasks.Prompt(number) if task is not None and task.id == number:
                task.prompts.setdefault(rank.rank, []).append(message)

    def _from_agent(self, agent: str, message: object) -> None:
        cluster, deployment = self._cluster, self._cluster.deployment
        match message:
            case control.Heartbeat():
                deployment.heard_at[agent] = cluster.clock.monotonic()
                cluster.post(events.ToHost(agent, message))
                if agent in deployment.silent:
                    self._welcome_back(agent)
            case control.Leaving():
                self._lose(agent, "ended its ranks on a signal")
            case control.HostReady():
                deployment.hosts[agent] = message
                cluster.post(events.HostsReady(dict(deployment.hosts)))
            case control.Exited(engine) if rank := cluster.rank_of(engine):
                if rank.phase is not RankPhase.DEAD:
                    rank.exit = message
                    cluster.move_rank(rank, RankPhase.DEAD, f"it {wording.death(message.code)}")
                    self._inquire()
            case control.HostFailed(log):
                name = deployment.traits.host_names.get(agent)
                died = f"The process that starts ranks{f' on {name}' if name else ''} has died."
                deployment.failure = deployment.failure or f"{died}\n{log}"
                self._inquire()

    def _inquire(self) -> None:
        deployment = self._cluster.deployment
        if deployment.traits.remote:
            deployment.inquiries += 1
            self._cluster.post(events.Inquire(deployment.inquiries))

    def _lose(self, agent: str, what: str) -> None:
        cluster, deployment = self._cluster, self._cluster.deployment
        host = deployment.hosts.get(agent)
        name = deployment.traits.host_names.get(agent) or (host and host.hostname)
        why = deployment.lost[agent] = f"The host {name} {what}." if name else f"A host {what}."
        for rank in cluster.ranks:
            if rank.place.agent == agent and rank.exit is None:
                rank.exit = control.Exited(rank.engine, _UNKNOWN_CODE, "", lost=why)
                cluster.move_rank(rank, RankPhase.LOST, why)
        self._inquire()

    def _welcome_back(self, agent: str) -> None:
        """Take back a host's ranks. They have their variables, and the next job re-forms groups."""
        cluster = self._cluster
        cluster.deployment.silent.remove(agent)
        del cluster.deployment.lost[agent]
        for rank in cluster.ranks:
            if rank.place.agent == agent and rank.phase is RankPhase.LOST:
                rank.exit, rank.death_reported = None, False
                rank.heard_at = cluster.clock.monotonic()
                phase = rank.phase_at_work() if rank.connected else RankPhase.STARTING
                cluster.move_rank(rank, phase, "its host answers again")
