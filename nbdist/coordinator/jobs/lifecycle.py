"""The processes behind a cluster: starting them, replacing them, and ending them."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from nbdist import ranksets
from nbdist.coordinator import events, placement
from nbdist.coordinator.cluster.phases import DeploymentPhase
from nbdist.coordinator.cluster.records import Deployment
from nbdist.coordinator.cluster.state import ClusterState, Steps
from nbdist.coordinator.jobs.job import Job
from nbdist.errors import StartError
from nbdist.protocol import control, tasks
from nbdist.protocol.options import MAX_ORPHAN_SECONDS, Options
from nbdist.protocol.requests import Environment, Farewell, JobError

_PING_SECONDS = 0.01
_PER_KERNEL = "JPY_"  # Variables that differ between kernels, and mean nothing to ranks.


def same_hosts(running: Options, wanted: Options) -> bool:
    """Whether the agents that run now have what these options would be given."""
    if wanted.launcher == running.launcher == "local":
        return wanted.env == running.env
    return wanted == replace(
        running, backend=wanted.backend, sync=wanted.sync, script=wanted.script
    )


def keeps_memory(cluster: ClusterState, wanted: Options) -> bool:
    """Whether ranks with these options would find the snapshots that the hosts hold now."""
    running = cluster.options
    lasting = cluster.deployment.traits.nearby or running.launcher in ("ssh", "nodes")
    return lasting and (running.launcher, running.hosts) == (wanted.launcher, wanted.hosts)


def suits(cluster: ClusterState, options: Options, environment: Environment) -> bool:
    """Whether ranks forked from what runs now would be as good as a cold start's."""

    def essence(of: Environment) -> object:
        return {k: v for k, v in of.environ.items() if not k.startswith(_PER_KERNEL)}, of.packages

    return (
        cluster.cannot_replace() is None
        and cluster.failure is None
        and same_hosts(cluster.options, options)
        and essence(environment) == essence(cluster.deployment.environment)
    )


def prepare(
    cluster: ClusterState, options: Options, environment: Environment
) -> Steps[events.LauncherTraits]:
    """Raises what is wrong with these options. Nothing that runs is touched."""
    # A named cluster's coordinator may be on a laptop, which sleeps for longer than a minute.
    outlast = min(max(control.ORPHAN_SECONDS, int(cluster.idle_timeout or 0)), MAX_ORPHAN_SECONDS)
    cluster.post(events.PrepareLauncher(options, environment, outlast))
    while not cluster.prepared:
        yield
    result = cluster.prepared.pop()
    if isinstance(result, JobError):
        raise result.exception()
    return result


def launch(job: Job, traits: events.LauncherTraits, environment: Environment) -> Steps[None]:
    """Returns when every agent is ready to fork ranks."""
    deployment = job.cluster.deployment = Deployment(traits, environment, DeploymentPhase.RUNNING)
    job.cluster.post(events.Launch(traits))
    yield from _until(job, lambda: deployment.status.offers, lambda: deployment.status.progress)
    yield from _check_paths(job.cluster)


def place(cluster: ClusterState, options: Options) -> list[placement.Place]:
    assert cluster.deployment.status.offers is not None
    return placement.place(cluster.deployment.status.offers, options)


def spawn(job: Job, places: Sequence[placement.Place]) -> Steps[None]:
    """Give each place a new process. Returns when all take tasks, or one has ended."""
    cluster, deployment = job.cluster, job.cluster.deployment
    for rank in cluster.add_ranks(places, f"for {job.label}"):
        own = rank.place
        order = control.Spawn(
            rank.engine,
            own.rank,
            len(cluster.ranks),
            own.local_rank,
            own.device,
            cluster.options.backend,
            own.threads,
            own.env,
            deployment.ports,
            deployment.traits.nearby,
            cluster.checkpoints.memory,
            cluster.options.gpus or (),
            cluster.options.script,
        )
        cluster.post(events.ToHost(own.agent, order))
    yield from connect(job)


def connect(job: Job) -> Steps[None]:
    cluster = job.cluster
    first: dict[str, float] = {}
    due: dict[str, float] = {}

    def connected() -> bool:
        waiting, now = [r for r in cluster.ranks if not r.connected], cluster.clock.monotonic()
        # ZeroMQ drops what is sent before a route is complete, and says nothing when it is.
        for engine in (r.engine for r in waiting if r.pid and due.get(r.engine, now) <= now):
            # Ever more rarely: at a fixed rate, answers pile up faster than they are read.
            due[engine] = now + max(_PING_SECONDS, (now - first.setdefault(engine, now)) / 4)
            cluster.post(events.ToHost(engine, tasks.Task(0, tasks.Ping())))
        return not waiting or any(rank.exit for rank in waiting)

    def stage() -> str:
        ready = sum(rank.connected for rank in cluster.ranks)
        return f"starting the ranks ({ready} of {len(cluster.ranks)} ready)"

    yield from _until(job, connected, stage)


def kill(job: Job, ranks: Iterable[int]) -> Steps[None]:
    cluster = job.cluster
    doomed = [cluster.ranks[rank] for rank in ranks]
    cluster.commands += [events.ToHost(r.place.agent, control.Kill(r.engine)) for r in doomed]
    yield from _until(job, lambda: all(r.exit for r in doomed), lambda: "ending the old ranks")


def shut_down(
    cluster: ClusterState, cause: str, keep_snapshots: bool = False, last: Farewell | None = None
) -> Steps[None]:
    """Returns when all that the launcher started has ended. It may be begun again meanwhile."""
    deployment = cluster.deployment
    cluster.forget_ranks(cause)
    if deployment.phase is DeploymentPhase.RUNNING:
        deployment.phase = DeploymentPhase.STOPPING
        order = control.Shutdown(keep_snapshots or cluster.checkpoints.spared)
        cluster.commands += [events.ToHost(agent, order) for agent in deployment.heard_at]
        cluster.post(events.StopLauncher(deployment.heard_at.keys() - deployment.lost, last))
    while deployment.phase is not DeploymentPhase.STOPPED:
        yield


def _check_paths(cluster: ClusterState) -> Steps[None]:
    """Raise if hosts behind tunnels cannot reach each other, which gloo takes minutes to find."""
    pairs = placement.doubtful_paths(cluster.deployment.status.offers or ())
    tickets = [
        cluster.ask(offer.agent, control.GetReach(f"tcp://{far.address}:{far.free_port}"))
        for offer, far in pairs
    ]
    answers = yield from cluster.answers(tickets, 2 * control.REACH_SECONDS)
    for (offer, far), reached in zip(pairs, answers, strict=True):
        if reached is False:
            raise StartError(
                f"{offer.host.hostname} cannot reach {far.hostname} at {far.address} "
                f"({far.interface}). ssh carries only the notebook's connections, so the hosts "
                "need a network between them, with open ports. Name its interface with --env "
                "GLOO_SOCKET_IFNAME=NAME, or use one host."
            )


def _until(job: Job, done: Callable[[], object], stage: Callable[[], str]) -> Steps[None]:
    cluster = job.cluster
    while not done() or cluster.awaits_launcher:
        text, deployment = stage(), cluster.deployment
        if deployment.status.error is not None:
            raise deployment.status.error.exception()
        failure = cluster.failure or next(iter(deployment.lost.values()), None)
        if failure and not cluster.awaits_launcher:
            raise StartError(f"The ranks could not be started. {failure}")
        if job.take_cancel():
            late = [rank.rank for rank in cluster.ranks if not rank.connected]
            who = f": {ranksets.named(late, 'was', 'were')} not ready yet" if late else ""
            raise KeyboardInterrupt(f"Stopped while {text}{who}.")
        job.audience.notice(f"{text[0].upper()}{text[1:]}…")
        yield
