"""Brings the ranks back into step after a fault, keeping their variables."""

from collections.abc import Collection, Mapping, Sequence

from nbdist import ranksets
from nbdist.coordinator.cluster.state import ClusterState, Steps
from nbdist.coordinator.jobs import lifecycle
from nbdist.coordinator.jobs.job import Job
from nbdist.coordinator.jobs.supervision import Supervisor
from nbdist.diagnostics import damage, replicas, wording
from nbdist.diagnostics.outcome import Healing, Outcome
from nbdist.errors import StartError
from nbdist.protocol import tasks
from nbdist.protocol.models import Inventory
from nbdist.protocol.reports import WORLD, GroupSpec, group_name
from nbdist.protocol.work import Work

_ATTEMPTS = 5


def heal(
    job: Job, failed_task: int, broken: str | None, outcome: Outcome | None = None
) -> Steps[Healing]:
    """Recover from a fault. If that fails the cluster stays degraded, for the next job to try."""
    cluster = job.cluster
    cluster.failed_task = cluster.failed_task or failed_task
    healing = (
        Healing(problem=broken) if broken else (yield from Healer(job, outcome).heal(failed_task))
    )
    if healing.done:
        cluster.failed_task = None
    cluster.record("recovery", "done" if healing.done else "put off", _account(healing))
    job.audience.notice("")
    return healing


def form(
    job: Job,
    groups: Sequence[GroupSpec],
    group_count: int,
    intact: Collection[str] = (),
    matched: Mapping[str, int] | None = None,
) -> Steps[Outcome]:
    cluster = job.cluster
    cluster.next_generation(f"for {job.label}", intact)
    order = tasks.Reconfigure(cluster.generation, groups, group_count, intact, matched or {})
    outcome = yield from _on_all(job, order)
    if len(outcome.ended("ok")) == len(cluster.ranks):  # Even if it was asked to stop meanwhile.
        for rank, finished in outcome.finished.items():
            cluster.ranks[rank].configured = finished.value
    return outcome


def compare_again(job: Job) -> Steps[None]:
    """Report the models that a fault has left in disagreement, until they are mended."""
    cluster = job.cluster
    if cluster.disagreement is None or any(rank.busy or rank.exit for rank in cluster.ranks):
        return
    outcome = yield from _on_all(job, tasks.Inspect())
    if outcome.failed or outcome.busy:
        cluster.failed_task = cluster.failed_task or outcome.task
    elif lines := _compare(cluster, {r: done.value for r, done in outcome.finished.items()}, False):
        job.audience.say("\n".join(lines))


def _compare(
    cluster: ClusterState, inventories: Mapping[int, Inventory], after_fault: bool
) -> list[str]:
    suspects = cluster.disagreement or frozenset()
    if after_fault:
        suspects |= replicas.parted(inventories)
    lines = list(replicas.disagreements(inventories, suspects))
    if bool(lines) != (cluster.disagreement is not None):
        cluster.record("models", "disagree" if lines else "agree", "they were compared")
    cluster.disagreement = suspects if lines else None
    return lines


class Healer:
    """One recovery, as steps of its job on the coordinator's thread. It never kills a rank."""

    def __init__(self, job: Job, outcome: Outcome | None) -> None:
        """Prepare to heal. `outcome` is the failed task's, unless that was an earlier job's."""
        self._job = job
        self._outcome = outcome
        self._cluster = job.cluster
        self._healing = Healing()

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
        last = max(failed_task, cluster.abandoned_task)
        healing.busy = [r.rank for r in cluster.ranks if r.busy and r.submitted <= last]
        if healing.busy:
            return True
        query = yield from _on_all(job, tasks.QueryState(failed_task))
        if not self._went_well(query):
            return bool(healing.busy or query.broken)
        replies: dict[int, tasks.StateReply] = {r: f.value for r, f in query.finished.items()}
        survivors = {r.rank: replies[r.rank] for r in cluster.ranks if r.configured is not None}
        new = [rank for rank in replies if rank not in survivors]
        known = {*cluster.aborted_groups, *damage.groups_with(query.reports, new)}
        broken = damage.broken_groups(query.reports, replies, known)
        groups = common_groups(cluster, survivors)
        counts = {reply.group_count for reply in survivors.values()}
        half_made = {spec for reply in survivors.values() for spec in reply.groups} - set(groups)
        if cluster.aborted or new or broken or half_made or len(counts) > 1:
            healing.reformed = True
            renewed = set(map(group_name, broken))
            # A rank whose own attempt to form failed may lack some.
            whole = [s for s in groups if all(s in replies[rank].groups for rank in s.ranks)]
            intact = [s.name for s in whole if s.name not in renewed and not cluster.all_aborted]
            matched = damage.matched_calls(query.reports, broken)
            forming = yield from form(job, groups, max([1, *counts]), intact, matched)
            if not self._went_well(forming):
                return bool(healing.busy or forming.broken)
            if any(report.damaged for report in forming.reports.values()):
                healing.problem = "Groups keep failing."
                return False
        return (yield from self._mend_models())

    def _mend_models(self) -> Steps[bool]:
        job, healing = self._job, self._healing
        failed, cluster = self._outcome, self._cluster
        alike = failed is not None and failed.ended_alike and not healing.reformed
        order = tasks.Inspect(
            [*failed.missing_names] if failed else (), not alike or cluster.disagreement is not None
        )
        outcome = yield from _on_all(job, order)
        if self._went_well(outcome):
            healing.inventories = {rank: done.value for rank, done in outcome.finished.items()}
            healing.disagreements = _compare(cluster, healing.inventories, True)
            if repairs := replicas.repairs(healing.inventories):
                healing.repairs |= repairs
                outcome = yield from _on_all(job, tasks.RepairModels(repairs))
                for done in outcome.finished.values() if self._went_well(outcome) else ():
                    healing.unrepaired |= done.value
        return healing.done or bool(healing.busy or outcome.broken)

    def _replace_dead(self) -> Steps[bool]:
        cluster, healing = self._cluster, self._healing
        dead = {r.rank: r.exit for r in cluster.ranks if r.exit is not None}
        healing.replaced = dead | healing.replaced
        healing.newcomers = cluster.newcomers = cluster.newcomers | dead.keys()
        if dead:
            reports = {rank.rank: rank.report for rank in cluster.ranks}
            cluster.abort(f"{ranksets.named(dead)} died", damage.groups_with(reports, dead))
        if dead and (obstacle := cluster.cannot_replace()):
            healing.problem = obstacle
            for rank in dead:
                cluster.ranks[rank].death_reported = True
            if len(dead) < len(cluster.ranks):
                healing.problem += (
                    " The others keep their variables, for `%dist pull NAME --rank R`."
                )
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
    """Give the groups that all their surviving members have, and none that is half made."""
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


def _on_all(job: Job, work: Work[object]) -> Steps[Outcome]:
    ranks = range(len(job.cluster.ranks))
    supervisor = Supervisor(job, ranks)
    job.cluster.send(supervisor.task.id, dict.fromkeys(ranks, work))
    return supervisor.wait()


def _account(healing: Healing) -> str:
    if healing.problem is not None:
        return "the ranks could not be brought back together"
    if healing.busy:
        return f"{ranksets.named(healing.busy, 'is', 'are')} still busy"
    done = []
    if healing.replaced:
        done.append(f"replaced {ranksets.named(healing.replaced)}")
    if healing.reformed:
        done.append("re-formed the groups")
    if healing.repairs:
        done.append(f"reset {wording.counted(len(healing.repairs), 'model')}")
    return ", ".join(done) or "nothing needed mending"
