"""Puts a snapshot back. All that can be checked is, on every rank, before anything changes."""

from dataclasses import replace

from nbdist import ranksets
from nbdist.coordinator.checkpoints import snapshots, writing
from nbdist.coordinator.cluster.phases import JobPhase
from nbdist.coordinator.cluster.setup_cells import SetupCell
from nbdist.coordinator.cluster.state import SILENCE_SECONDS, ClusterState, Steps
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
    if job.visited is not None:
        lines.append(_IN_A_VISIT)
        job.visited.progress.take_visits()
    job.audience.say("\n".join(lines))


def restart(job: Job, spec: requests.Restart) -> Steps[None]:
    yield from writing.wait_before_restart(job)
    if spec.restore is not None:
        yield from _check_restart(job, spec, spec.restore)
    yield from procedures.start(job, spec.options, spec.environment)
    if spec.restore is not None:
        job.audience.notice("Restoring…")
        yield from restore_for_user(job, spec.restore)


def restore(job: Job, spec: requests.Restore) -> Steps[list[str]]:
    """Put a snapshot back, and give what to tell the user."""
    cluster, state = job.cluster, job.cluster.checkpoints
    if spec.folder is None and state.last is None and state.written is None:
        raise BadOption(_NONE)
    yield from _replace_the_dead(job)
    source, located = yield from _locate(job, spec.folder)
    found, size = located[0], len(cluster.ranks)
    setup = cluster.setup
    if not setup.cells and any(each.lacking for each in located.values()):
        setup.adopt([_as_cell(cluster, stored) for stored in found.setup])
    lines = []
    if job.visited is None and not setup.have_run_on(cluster.ranks):
        yield from _replay(job, spec, found)
        cell = "cell" if len(setup.cells) == 1 else "cells"
        lines.append(f"Replayed set-up {cell} {setup.numbers}.")
    snapshots.accepted((yield from cells.on_all(job, checkpoints.Check())))
    losses = yield from cells.on_all(job, checkpoints.Apply())
    state.note_restore(found.run, cluster.engines)
    yield from recovery.compare_again(job)

    age = wording.duration(max(0, cluster.clock.time() - found.time))
    cluster.metrics.mark("restore", f"restored the snapshot of {age} before")
    cluster.metrics.begin_run()
    cluster.record("snapshot", "restored", f"it was {age} old")
    where = f"in {source}" if isinstance(source, str) else "in memory"
    lines.append(f"Restored {', '.join(found.names)} from the snapshot of {age} ago, {where}.")
    if found.size != size:
        lines.append(f"It was resharded from {wording.counted(found.size, 'rank')} to {size}.")
    return [*lines, *dict.fromkeys(line for each in losses.values() for line in each)]


def _replace_the_dead(job: Job) -> Steps[None]:
    """Replace dead ranks, without the error that other jobs give for a new, empty one."""
    cluster = job.cluster
    if job.visited is None and any(r.exit for r in cluster.ranks) and not cluster.cannot_replace():
        dead = ranksets.named([rank.rank for rank in cluster.ranks if rank.exit])
        job.move(JobPhase.PREPARING, f"{dead} ended")
        yield from recovery.heal(job, cluster.failed_task or 0, cluster.failure)
    if any(rank.exit for rank in cluster.ranks) and (obstacle := cluster.cannot_replace()):
        raise BadOption(f"{obstacle} Use `%dist restart --restore`.")


def _locate(
    job: Job, folder: str | None
) -> Steps[tuple[checkpoints.Buffer | str, dict[int, checkpoints.Found]]]:
    state = job.cluster.checkpoints
    if folder is None and state.last is not None:
        answers = yield from cells.on_all(job, checkpoints.Locate(state.last.buffer))
        whole = all(isinstance(answer, checkpoints.Found) for answer in answers.values())
        if whole or state.written is None:
            return state.last.buffer, snapshots.accepted(answers)
    yield from writing.wait(job)
    source = folder or (state.written.folder if state.written else "")
    return source, snapshots.accepted((yield from cells.on_all(job, checkpoints.Locate(source))))


def _as_cell(cluster: ClusterState, stored: checkpoints.StoredCell) -> SetupCell:
    work = tasks.RunCell(stored.code, cluster.number_cell(0), setup=True)
    return SetupCell(work, stored.ranks, stored.names)


def _replay(job: Job, spec: requests.Restore, found: checkpoints.Found) -> Steps[None]:
    """Run the set-up cells again, on every rank, since they may hold collectives."""
    cluster, setup, size = job.cluster, job.cluster.setup, len(job.cluster.ranks)
    made = {name for cell in setup.cells for name in cell.names}
    setup.forget_runs(groups_too=False)
    yield from cells.on_all(job, checkpoints.MakeWay(made & set(found.names), setup.groups))
    setup.forget_runs()
    for cell in setup.cells:
        if ranks := cell.ranks_among(size):
            job.audience.notice(f"Replaying set-up cell {cell.work.number}…")
            work = dict.fromkeys(ranks, replace(cell.work, trace=False))
            flows = yield from cells.run(job, requests.Run(work, size, spec.directory, spec.path))
            setup.note_run(cell, {cluster.ranks[rank]: flow for rank, flow in flows.items()})
    job.audience.notice("")


def _check_restart(job: Job, spec: requests.Restart, wanted: requests.Restore) -> Steps[None]:
    """Refuse a restart unless there is something to put in the place of the old variables."""
    cluster, state = job.cluster, job.cluster.checkpoints
    old, new, kept = cluster.options, spec.options, state.last
    if wanted.folder is not None:
        well = all(r.free and cluster.silence(r) < SILENCE_SECONDS for r in cluster.ranks)
        if well and cluster.failure is None and state.writing is None:
            yield from _locate(job, wanted.folder)
        return
    if kept is None and state.written is None:
        raise BadOption(_NONE)
    stays = cluster.deployment.traits.nearby and (old.launcher, old.hosts) == (
        new.launcher,
        new.hosts,
    )
    if not (stays or state.written or lifecycle.suits(cluster, new, spec.environment)):
        raise BadOption(
            "The snapshot is in the memory of hosts that this restart gives up. Write it to a "
            "folder first, with `%dist snapshot NAME… --dir PATH`, or leave out --restore."
        )
    if kept is not None and kept.built and not cluster.setup.cells:
        raise BadOption(
            f"New ranks could not make {wording.quoted(sorted(kept.built))}. Run the cells that "
            "do as `%%distributed --setup`, and then this again. The snapshot stays as it is."
        )
