"""Puts a snapshot back. All that can be checked is, on every rank, before anything changes."""

from dataclasses import replace

from nbdist import ranksets
from nbdist.coordinator.checkpoints import snapshots, writing
from nbdist.coordinator.cluster.checkpoint_state import SetupCell
from nbdist.coordinator.cluster.phases import JobPhase
from nbdist.coordinator.cluster.state import ClusterState, Steps
from nbdist.coordinator.jobs import cells, lifecycle, procedures, recovery
from nbdist.coordinator.jobs.job import Job
from nbdist.diagnostics import wording
from nbdist.protocol import checkpoints, requests, tasks
from nbdist.ranksets import BadOption

_NONE = (
    "There is no snapshot. Take one with `%dist snapshot NAME…`, or read a folder with "
    "`%dist restore --dir PATH`."
)
_IN_A_VISIT = (
    "The job goes on from these values. A `for` loop keeps its place: to rewind that too, "
    "`%dist cancel`, restore, and run its cell again."
)


def restore_for_user(job: Job, spec: requests.Restore) -> Steps[None]:
    lines = yield from restore(job, spec)
    if (host := job.visiting) is not None:
        lines.append(_IN_A_VISIT)
        host.visits.clear()
    job.say("\n".join(lines))


def restart(job: Job, spec: requests.Restart) -> Steps[None]:
    yield from writing.wait(job)
    if spec.restore is not None:
        yield from _check_restart(job, spec, spec.restore)
    yield from procedures.start(job, spec.options, spec.environment)
    if spec.restore is not None:
        job.notice("Restoring…")
        yield from restore_for_user(job, spec.restore)


def restore(job: Job, spec: requests.Restore) -> Steps[list[str]]:
    """Gives what to tell the user."""
    cluster, keeping = job.cluster, job.cluster.checkpoints
    if spec.folder is None and keeping.last is None and keeping.written is None:
        raise BadOption(_NONE)
    yield from _replace_the_dead(job)
    source, located = yield from _locate(job, spec.folder)
    found, size = located[0], len(cluster.ranks)
    if not keeping.setup and any(each.lacking for each in located.values()):
        keeping.setup = [_as_cell(cluster, stored) for stored in found.setup]
    replayed = job.visiting is None and not all(
        cell.work.number in cluster.ranks[rank].set_up
        for cell in keeping.setup
        for rank in cell.ranks_among(size)
    )
    if replayed:
        yield from _replay(job, spec, found)
    snapshots.accepted((yield from cells.on_all(job, checkpoints.Check())))
    losses = yield from cells.on_all(job, checkpoints.Apply())
    keeping.holders = {rank.engine for rank in cluster.ranks}
    keeping.tried_at = cluster.clock.monotonic()
    keeping.adopted.add(found.run)
    yield from recovery.compare_again(job)

    age = wording.duration(max(0, cluster.clock.time() - found.time))
    cluster.metrics.mark("restore", f"restored the snapshot of {age} before")
    cluster.metrics.begin_run()
    cluster.record("snapshot", "restored", f"it was {age} old")
    where = f"in {source}" if isinstance(source, str) else "in memory"
    numbers = ", ".join(str(cell.work.number) for cell in keeping.setup)
    return [
        *[f"Replayed set-up cell{'s' * (len(keeping.setup) > 1)} {numbers}."] * replayed,
        f"Restored {', '.join(found.names)} from the snapshot of {age} ago, {where}.",
        *[f"It was resharded from {wording.counted(found.size, 'rank')} to {size}."]
        * (found.size != size),
        *dict.fromkeys(line for lines in losses.values() for line in lines),
    ]


def _replace_the_dead(job: Job) -> Steps[None]:
    """Any other job would fail for finding a new, empty rank. This one is here to fill it."""
    cluster = job.cluster
    if job.visiting is None and any(r.exit for r in cluster.ranks) and not cluster.cannot_replace():
        dead = ranksets.named([rank.rank for rank in cluster.ranks if rank.exit])
        job.move(JobPhase.PREPARING, f"{dead} ended")
        yield from recovery.heal(job, cluster.failed_task or 0, cluster.failure)
    if any(rank.exit for rank in cluster.ranks) and (obstacle := cluster.cannot_replace()):
        raise BadOption(f"{obstacle} Use `%dist restart --restore`.")


def _locate(
    job: Job, folder: str | None
) -> Steps[tuple[checkpoints.Slot | str, dict[int, checkpoints.Found]]]:
    keeping = job.cluster.checkpoints
    if folder is None and keeping.last is not None:
        answers = yield from cells.on_all(job, checkpoints.Locate(keeping.last.slot))
        whole = all(isinstance(answer, checkpoints.Found) for answer in answers.values())
        if whole or keeping.written is None:
            return keeping.last.slot, snapshots.accepted(answers)
    yield from writing.wait(job)
    source = folder or (keeping.written[0] if keeping.written else "")
    return source, snapshots.accepted((yield from cells.on_all(job, checkpoints.Locate(source))))


def _as_cell(cluster: ClusterState, stored: checkpoints.StoredCell) -> SetupCell:
    work = tasks.RunCell(stored.code, cluster.number_cell(0), setup=True)
    return SetupCell(work, stored.ranks, stored.names)


def _replay(job: Job, spec: requests.Restore, found: checkpoints.Found) -> Steps[None]:
    """On every rank, since the cells may hold collectives."""
    cluster, keeping, size = job.cluster, job.cluster.checkpoints, len(job.cluster.ranks)
    made = {name for cell in keeping.setup for name in cell.names}
    for rank in cluster.ranks:
        rank.set_up.clear()
    yield from cells.on_all(job, checkpoints.MakeWay(made & set(found.names), set(keeping.groups)))
    keeping.groups.clear()
    for cell in keeping.setup:
        if ranks := cell.ranks_among(size):
            job.notice(f"Replaying set-up cell {cell.work.number}…")
            work = dict.fromkeys(ranks, replace(cell.work, trace=False))
            flows = yield from cells.run(job, requests.Run(work, size, spec.directory, spec.path))
            for number, flow in flows.items():
                keeping.groups |= flow.groups
                cluster.ranks[number].set_up.add(cell.work.number)
    job.notice("")


def _check_restart(job: Job, spec: requests.Restart, wanted: requests.Restore) -> Steps[None]:
    """The old ranks' variables go only if there is something to put in their place."""
    cluster, keeping = job.cluster, job.cluster.checkpoints
    old, new, kept = cluster.options, spec.options, keeping.last
    if wanted.folder is not None:
        if cluster.failure is None and not any(rank.exit or rank.busy for rank in cluster.ranks):
            yield from _locate(job, wanted.folder)
        return
    if kept is None and keeping.written is None:
        raise BadOption(_NONE)
    stays = cluster.deployment.traits.nearby and (old.launcher, old.hosts) == (
        new.launcher,
        new.hosts,
    )
    if not (stays or keeping.written or lifecycle.suits(cluster, new, spec.environment)):
        raise BadOption(
            "The snapshot is in the memory of hosts that this restart gives up. Write it to a "
            "folder first, with `%dist snapshot NAME… --dir PATH`, or leave out --restore."
        )
    if kept is not None and kept.built and not keeping.setup:
        raise BadOption(
            f"New ranks could not make {wording.quoted(sorted(kept.built))}. Run the cells that "
            "do as `%%distributed --setup`, and then this again. The snapshot stays as it is."
        )
