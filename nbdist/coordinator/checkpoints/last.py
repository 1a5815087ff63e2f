"""Takes and writes the last snapshot before ranks are ended, if they hold what no folder does."""

from dataclasses import replace

from nbdist import ranksets
from nbdist.coordinator.checkpoints import snapshots, writing
from nbdist.coordinator.cluster.phases import RankPhase
from nbdist.coordinator.cluster.state import ClusterState, Steps
from nbdist.coordinator.jobs.job import Job
from nbdist.diagnostics import wording
from nbdist.errors import DistributedError
from nbdist.protocol import requests
from nbdist.ranksets import BadOption

_FROZEN_SECONDS = 5.0


def folder_of(cluster: ClusterState) -> str | None:
    """Give the folder that the user has chosen for snapshots."""
    return cluster.checkpoints.plan_for_restarts.folder


def unwritten(cluster: ClusterState) -> str:
    """Say what trained state the cluster alone holds, or nothing if there is none."""
    written = cluster.checkpoints.written
    since = written.record.time if written else float("-inf")
    living = (rank for rank in cluster.ranks if rank.phase is not RankPhase.DEAD)
    if not (any(rank.trained_at > since for rank in living) or _kept_is_unwritten(cluster)):
        return ""
    if written is None:
        return "all that they have trained"
    age = wording.duration(max(0, cluster.clock.time() - since))
    return f"what they have trained since the snapshot in {written.folder}, of {age} ago"


def is_whole(cluster: ClusterState) -> bool:
    """Say whether every rank has its part of the state, and none is an empty newcomer."""
    if any(rank.exit for rank in cluster.ranks):
        return False
    trained = all(rank.trained_at > float("-inf") for rank in cluster.ranks)
    return trained or not cluster.checkpoints.would_lose(cluster.engines)


def take(job: Job, spec: requests.LastSnapshot, last_cell: Job | None) -> Steps[None]:
    """Take it, and begin to write it. For a stop, wait for that too, with any cell still halted."""
    kept = job.cluster.checkpoints.last
    cut_short = last_cell and last_cell.error and last_cell.cell == spec.during
    if cut_short and kept is not None and kept.cell is not None:
        raise BadOption("The cell has failed before a safe point, so its last snapshot stands.")
    if spec.folder is None:
        yield from _write_now(job)
    else:
        yield from _unless_frozen(job, _take(job, spec.folder, spec.insist))


def before_restart(job: Job) -> Steps[None]:
    """Write what a restart would lose. If that fails it goes on, as the way out of any trouble."""
    cluster = job.cluster
    if folder_of(cluster) is None or not unwritten(cluster) or cluster.options.script:
        return
    try:
        if cluster.failure is None and all(rank.free for rank in cluster.ranks):
            yield from _write_now(job)
    except (BadOption, DistributedError) as error:
        job.audience.say(str(error))
    if lost := unwritten(cluster):
        stays = " The snapshot in memory stays." if cluster.checkpoints.last else ""
        job.audience.say(f"The ranks could not write {lost}.{stays}")


def after_stop(job: Job) -> Steps[None]:
    """Write the place at which a script was stopped, before it exits."""
    try:
        yield from _write_now(job)
    except (BadOption, DistributedError, KeyboardInterrupt) as error:
        job.audience.say(f"No new snapshot was written. {error}")


def write_kept(cluster: ClusterState, folder: str) -> Steps[bool]:
    """Wait for any write, then write the snapshot in memory if need be. Say if it is on disk."""
    state, began = cluster.checkpoints, cluster.clock.monotonic()
    while not writing.is_over_or_stuck(cluster, began):
        yield
    kept, before = state.last, state.written
    # Only a new snapshot finds out whether a folder of the user's holds another run.
    is_its_own = kept and before and (before.folder, before.record.run) == (folder, kept.run)
    may_write = is_its_own or folder != folder_of(cluster)
    if kept and may_write and state.writing is None and _kept_is_unwritten(cluster):
        writing.begin(cluster, kept, folder, state.plan_for_restarts, obstacle="")
        while not writing.is_over_or_stuck(cluster, began):
            yield
    return state.written is not None and state.written.record == state.last


def _write_now(job: Job) -> Steps[None]:
    cluster, folder = job.cluster, folder_of(job.cluster)
    yield from _unless_frozen(job, writing.wait(job))
    if folder is None or not unwritten(cluster):
        return
    job.audience.notice(f"Writing the latest state to {folder}…")
    try:
        yield from _unless_frozen(job, _take(job, folder, insist=False))
    except (BadOption, DistributedError):
        yield from write_kept(cluster, folder)
        if unwritten(cluster):
            raise
    yield from _unless_frozen(job, writing.wait(job))
    if unwritten(cluster):
        raise DistributedError(failure(cluster) or f"A snapshot was not written to {folder}.")
    job.audience.say(f"Wrote the latest state to {folder}.")


def failure(cluster: ClusterState) -> str:
    """Give the reason why the last write failed, if a rank gave one."""
    cluster.checkpoints.take_unreported()
    return next((line for line in cluster.checkpoints.describe() if "not written" in line), "")


def _take(job: Job, folder: str, insist: bool) -> Steps[None]:
    plan = job.cluster.checkpoints.plan_for_restarts
    yield from snapshots.take(job, replace(plan, folder=folder), by_user=insist)


def _unless_frozen(job: Job, steps: Steps[None]) -> Steps[None]:
    """Follow these steps, but give them up for a rank that has stopped answering."""
    cluster = job.cluster
    frozen: list[int] = []
    try:
        for _ in steps:
            silent = [r for r in cluster.ranks if cluster.silence(r) > _FROZEN_SECONDS]
            if not frozen and (frozen := [rank.rank for rank in silent if rank.exit is None]):
                job.cancel("a rank is silent")
            yield
    except KeyboardInterrupt:
        if not frozen:
            raise
        raise DistributedError(f"{ranksets.named(frozen, 'does', 'do')} not answer.") from None


def _kept_is_unwritten(cluster: ClusterState) -> bool:
    kept, written = cluster.checkpoints.last, cluster.checkpoints.written
    if kept is None or (written is not None and written.record == kept):
        return False
    same_run = written is not None and written.record.run == kept.run
    since = written.record.time if written else float("-inf")
    return cluster.trained_at > since or kept.trained > (
        written.record.trained if written and same_run else 0
    )
