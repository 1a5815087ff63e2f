"""The jobs that run none of the user's code: starting, restarting and quick questions."""

import shlex
from dataclasses import fields

from nbdist import ranksets
from nbdist.coordinator.cluster import status
from nbdist.coordinator.cluster.phases import ClusterPhase, DeploymentPhase, JobPhase
from nbdist.coordinator.cluster.state import SILENCE_SECONDS, ClusterState, Steps
from nbdist.coordinator.jobs import lifecycle, recovery
from nbdist.coordinator.jobs.job import Job
from nbdist.diagnostics import recovery_report, wording
from nbdist.diagnostics.outcome import Outcome
from nbdist.errors import StartError
from nbdist.protocol import requests
from nbdist.protocol.options import Options
from nbdist.ranksets import BadOption


def query(job: Job, spec: requests.Query) -> Steps[dict[int, object]]:
    """Give the answers of the ranks that are free and quick."""
    cluster = job.cluster
    job.move(JobPhase.RUNNING, "its turn has come")
    free = [
        rank
        for rank in cluster.ranks
        if rank.rank in spec.work and rank.free and cluster.silence(rank) < SILENCE_SECONDS
    ]
    task = cluster.open_task()
    cluster.send(task.id, {r.rank: spec.work[r.rank] for r in free}, (), spec.directory, spec.path)
    deadline = cluster.clock.monotonic() + spec.seconds
    while len(task.finished) < len(free) and cluster.clock.monotonic() < deadline:
        if any(rank.exit for rank in free) or job.take_cancel():
            break
        yield
    cluster.task = None
    return {rank: done.value for rank, done in sorted(task.finished.items())}


def query_beside(cluster: ClusterState, spec: requests.Query) -> Steps[dict[int, object]]:
    """Give the answers to concurrent work, which needs no turn, from the ranks that respond."""
    awake = (r for r in cluster.ranks if not r.exit and cluster.silence(r) < SILENCE_SECONDS)
    tickets = {
        r.rank: cluster.ask(r.engine, spec.work[r.rank]) for r in awake if r.rank in spec.work
    }
    answers = yield from cluster.answers(tickets.values(), spec.seconds)
    return {rank: a for rank, a in zip(tickets, answers, strict=True) if isinstance(a, bytes)}


def start(job: Job, options: Options, environment: requests.Environment) -> Steps[None]:
    """Start fresh ranks. An error leaves the cluster as it was, unless it leaves it STARTING."""
    cluster, places = job.cluster, None
    job.move(JobPhase.RUNNING, "its turn has come")
    # Before anything is ended, so that a bad option costs no variables.
    traits = yield from lifecycle.prepare(cluster, options, environment)
    is_running = cluster.deployment.phase is DeploymentPhase.RUNNING
    if is_running and lifecycle.same_hosts(cluster.options, options):
        places = lifecycle.place(cluster, options)
    cluster.move(ClusterPhase.STARTING, job.label)
    if places is not None and lifecycle.suits(cluster, options, environment):
        yield from lifecycle.kill(job, range(len(cluster.ranks)))
        cluster.forget_ranks("a restart")
        cluster.options = options
    else:
        keeps = cluster.deployment.traits.nearby or lifecycle.keeps_memory(cluster, options)
        yield from lifecycle.shut_down(cluster, "a restart", keeps)
        cluster.options = options
        yield from lifecycle.launch(job, traits, environment)
        places = lifecycle.place(cluster, options)
    yield from lifecycle.spawn(job, places)
    _check_start(cluster, None)
    job.audience.notice("Forming the group…")
    _check_start(cluster, (yield from recovery.form(job, [recovery.world_group(cluster)], 1)))
    cluster.move(ClusterPhase.READY, wording.summary(status.of(cluster)))
    if lines := dict.fromkeys(line for rank in cluster.ranks for line in rank.report.unguarded):
        job.audience.say("\n".join(lines))


def replace_ranks(job: Job, spec: requests.Replace) -> Steps[None]:
    cluster = job.cluster
    ranks = ranksets.parse(spec.ranks, len(cluster.ranks), "--ranks")
    if obstacle := cluster.cannot_replace():
        raise BadOption(f"{obstacle} Use `%dist restart` without --ranks.")
    job.move(JobPhase.RUNNING, f"on {ranksets.named(ranks)}")
    yield from lifecycle.kill(job, ranks)
    job.move(JobPhase.RECOVERING, f"{ranksets.named(ranks)} ended")
    healing = yield from recovery.heal(job, cluster.failed_task or 0, cluster.failure)
    if healing.problem is not None:
        raise StartError(f"{healing.problem}\nRun `%dist restart` for fresh ranks.", ranks)
    survivors = [rank for rank in range(len(cluster.ranks)) if rank not in healing.replaced]
    lines = [
        *recovery_report.replaced(healing, survivors, cluster.checkpoints.advice()),
        *recovery_report.losses(healing),
    ]
    if healing.busy:
        lines.append(recovery_report.still_busy(list(healing.busy)))
    job.audience.say("\n".join(lines))


def refusal(cluster: ClusterState, wanted: requests.Start, name: str | None) -> BadOption | None:
    """Say why the running cluster is not the wanted one. A default, spelt out, is no reason."""
    ranks, idle_timeout = status.of(cluster), cluster.idle_timeout
    actual: dict[str, object] = {
        "n": len(ranks),
        "device": ranks[0].device.partition(":")[0],
        "backend": ranks[0].transport,
    }
    changed = [
        "-n" if option == "n" else "--" + option.replace("_args", "-arg")
        for option in (field.name for field in fields(Options))
        if getattr(wanted.options, option) != getattr(cluster.options, option)
        and (option not in actual or getattr(wanted.options, option) != actual[option])
    ]
    if wanted.idle_timeout not in (None, idle_timeout) and idle_timeout is not None:
        changed.append(f"--idle-timeout ({idle_timeout:g})")
    if not changed:
        return None
    state = f"already ({wording.summary(ranks)}), with another {' and '.join(changed)}."
    restart = "`%dist restart` takes the same options, and discards the ranks' variables."
    if name is None:
        return BadOption(f"Ranks are running {state} {restart}")
    attach = f"`%dist attach {shlex.quote(name)}` takes it as it is."
    return BadOption(f"The cluster {name!r} is running {state} {attach} After that, {restart}")


def _check_start(cluster: ClusterState, forming: Outcome | None) -> None:
    dead = {rank.rank: rank.exit for rank in cluster.ranks if rank.exit}
    if dead:
        rank, death = next(iter(dead.items()))
        text = f"rank {rank} {wording.death(death.code)} while starting.\n{death.log}"
        raise StartError(death.lost or text.strip(), dead)
    if forming is None:
        return
    if forming.interrupted:
        raise KeyboardInterrupt("Stopped while the ranks formed their group.")
    if forming.failed or forming.busy:
        ranks = forming.ended("raised") or forming.busy or forming.ended("released")
        failure = next((done.failure for r in ranks if (done := forming.finished.get(r))), None)
        cause = forming.broken or (failure.traceback if failure else "It does not answer.")
        raise StartError(f"{ranksets.named(ranks)} could not join the group.\n{cause}", ranks)
