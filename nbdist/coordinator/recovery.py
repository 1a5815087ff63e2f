"""Brings the ranks back into step after a fault, keeping their variables."""

from collections.abc import Mapping, Sequence
from typing import Any

from nbdist import ranksets
from nbdist.coordinator import lifecycle
from nbdist.coordinator.job import Job
from nbdist.coordinator.state import ClusterState, Steps
from nbdist.coordinator.supervision import Supervisor
from nbdist.diagnostics import diagnosis
from nbdist.diagnostics.outcome import Healing, Outcome
from nbdist.errors import StartError
from nbdist.protocol import tasks
from nbdist.protocol.reports import WORLD, GroupSpec

_ATTEMPTS = 5


def heal(job: Job, failed_task: int, broken: str | None) -> Steps[Healing]:
    """Leaves the cluster ready, or else degraded so that the next job tries again."""
    cluster = job.cluster
    cluster.failed_task = cluster.failed_task or failed_task
    healing = Healing(problem=broken) if broken else (yield from Healer(job).heal(failed_task))
    if healing.done:
        cluster.failed_task = None
    cluster.record("recovery", "done" if healing.done else "put off", _account(healing))
    job.notice("")
    return healing


def form(job: Job, groups: Sequence[GroupSpec], group_count: int) -> Steps[Outcome]:
    cluster = job.cluster
    cluster.next_generation(f"for {job.label}")
    outcome = yield from _on_all(job, tasks.Reconfigure(cluster.generation, groups, group_count))
    if not outcome.failed and not outcome.busy:
        for rank, finished in outcome.finished.items():
            cluster.ranks[rank].configured = finished.value
    return outcome


class Healer:
    """One recovery, as steps of its job on the coordinator's thread. It never kills a rank."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._cluster = job.cluster
        self._healing = Healing()
        self._repair = False

    def heal(self, failed_task: int) -> Steps[Healing]:
        """A fault during an attempt leads to another, which starts from whatever is there."""
        healing = self._healing
        for _ in range(_ATTEMPTS):
            healing.problem = None
            try:
                if (yield from self._attempt(failed_task)):
                    break
            except StartError as error:
                healing.problem = str(error)
                break
            except KeyboardInterrupt:
                healing.interrupted = True
                healing.problem = "It was interrupted."
        return healing

    def _attempt(self, failed_task: int) -> Steps[bool]:
        job, cluster, healing = self._job, self._cluster, self._healing
        if not (yield from self._replace_dead()):
            return cluster.cannot_replace() is not None
        # One that is busy with a later task, such as a completion, takes ours next.
        healing.busy = [r.rank for r in cluster.ranks if r.busy and r.submitted <= failed_task]
        if healing.busy:
            return True
        query = yield from _on_all(job, tasks.QueryState(failed_task))
        if not self._went_well(query):
            return bool(healing.busy or query.broken)
        replies: dict[int, tasks.StateReply] = {r: f.value for r, f in query.finished.items()}
        survivors = {r.rank: replies[r.rank] for r in cluster.ranks if r.configured is not None}
        made_calls = any(reply.made_calls for reply in replies.values())
        healing.dropped_gradients |= any(reply.mid_step for reply in replies.values())
        self._repair |= made_calls or healing.dropped_gradients
        counts = {reply.group_count for reply in replies.values()}
        if (
            cluster.aborted
            or len(survivors) < len(replies)
            or len(counts) > 1
            or any(report.damaged for report in query.reports.values())
            or (made_calls and not diagnosis.in_step(query.reports))
        ):
            healing.reformed = self._repair = True
            forming = yield from form(job, common_groups(cluster, survivors), max(1, *counts))
            if not self._went_well(forming):
                return bool(healing.busy or forming.broken)
        if self._repair:
            repair = yield from _on_all(job, tasks.RepairModels(healing.dropped_gradients))
            if not self._went_well(repair):
                return bool(healing.busy or repair.broken)
            healing.models = {rank: done.value for rank, done in repair.finished.items()}
        return True

    def _replace_dead(self) -> Steps[bool]:
        cluster, healing = self._cluster, self._healing
        dead = {r.rank: r.exit for r in cluster.ranks if r.exit is not None}
        healing.replaced = dead | healing.replaced
        if dead:
            cluster.abort(f"{ranksets.named(dead)} died")
        if dead and (obstacle := cluster.cannot_replace()):
            healing.problem = obstacle
            for rank in dead:
                cluster.ranks[rank].death_reported = True
            if len(dead) < len(cluster.ranks):
                healing.problem += " The others keep their variables, for `%dist pull --rank`."
            return False
        yield from lifecycle.spawn(self._job, [cluster.ranks[rank].place for rank in dead])
        stillborn = next((r for r in cluster.ranks if r.exit and not r.connected), None)
        if stillborn is not None and stillborn.exit is not None:
            healing.problem = f"The new rank {stillborn.rank} ended at once.\n{stillborn.exit.log}"
        return stillborn is None

    def _went_well(self, outcome: Outcome) -> bool:
        healing = self._healing
        healing.interrupted |= outcome.interrupted
        healing.busy = outcome.busy
        failures = [done.failure for done in outcome.finished.values() if done.failure]
        if outcome.broken:
            healing.problem = outcome.broken
        elif outcome.deaths:
            healing.problem = "Ranks keep dying."
        elif failures:
            healing.problem = failures[0].summary
        return healing.done


def world_group(cluster: ClusterState) -> GroupSpec:
    on_gpus = cluster.ranks[0].place.device != "cpu"
    backend = "nccl" if on_gpus and cluster.options.backend != "gloo" else "gloo"
    return GroupSpec(WORLD, range(len(cluster.ranks)), backend, "default_pg")


def common_groups(
    cluster: ClusterState, replies: Mapping[int, tasks.StateReply]
) -> list[GroupSpec]:
    """Those that all their surviving members have. The rest were half made or half destroyed."""
    holders: dict[GroupSpec, int] = {}
    for reply in replies.values():
        for spec in reply.groups:
            holders[spec] = holders.get(spec, 0) + 1
    kept = [
        spec
        for spec, count in holders.items()
        if spec.name != WORLD and count == sum(rank in replies for rank in spec.ranks)
    ]
    return [world_group(cluster), *kept]


def _on_all(job: Job, work: Any) -> Steps[Outcome]:
    return Supervisor(job).run(dict.fromkeys(range(len(job.cluster.ranks)), work))


def _account(healing: Healing) -> str:
    if healing.problem is not None:
        return "the ranks could not be brought back together"
    if healing.busy:
        return f"{ranksets.named(healing.busy, 'is', 'are')} still busy"
    done = [f"replaced {ranksets.named(healing.replaced)}"] * bool(healing.replaced)
    done += ["re-formed the groups"] * healing.reformed
    done += ["dropped gradients"] * healing.dropped_gradients
    return ", ".join(done) or "nothing needed mending"
