"""Puts a snapshot back. All that can be checked is, on every rank, before anything changes."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from typing import NamedTuple

from nbdist import ranksets
from nbdist.coordinator.checkpoints import locating, snapshots, writing
from nbdist.coordinator.cluster.checkpoint_state import CheckpointRecord
from nbdist.coordinator.cluster.phases import JobPhase
from nbdist.coordinator.cluster.runs import Bookmark
from nbdist.coordinator.cluster.setup_cells import SetupCell
from nbdist.coordinator.cluster.state import SILENCE_SECONDS, ClusterState, Steps
from nbdist.coordinator.jobs import cells, lifecycle, procedures, recovery
from nbdist.coordinator.jobs.job import Job
from nbdist.coordinator.jobs.supervision import Supervisor
from nbdist.diagnostics import wording
from nbdist.errors import DistributedError, RankError
from nbdist.protocol import checkpoints, requests, tasks
from nbdist.protocol.reports import WORLD, GroupSpec
from nbdist.ranksets import BadOption

_NONE = (
    "There is no snapshot. Take one with `%dist snapshot NAME…`, or read a folder with "
    "`%dist restore --dir PATH`."
)
_IN_A_VISIT = (
    "The job goes on from these values. A `for` loop keeps its place: to rewind that too, "
    "`%dist cancel`, restore, and `%dist resume`."
)


class Restored(NamedTuple):
    lines: list[str]  # For the user.
    found: checkpoints.Found
    record: CheckpointRecord | None  # None for a folder that this cluster has not written.


def restore_for_user(job: Job, spec: requests.Restore) -> Steps[None]:
    lines = (yield from restore(job, spec)).lines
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


def restore(job: Job, spec: requests.Restore, resumes: bool = False) -> Steps[Restored]:
    """Put a snapshot back on every rank, or else on none. With `resumes`, its cell is to go on."""
    cluster, state = job.cluster, job.cluster.checkpoints
    if spec.folder is None and state.last is None and state.written is None:
        raise BadOption(_NONE)
    yield from _replace_the_dead(job)
    source, located = yield from locating.locate(job, spec.folder, spec.back)
    found, size, record = located[0], len(cluster.ranks), None
    if not isinstance(source, str):
        record = state.record(spec.back)
        found = replace(found, cell=record.cell, steps=record.steps)
    try:
        if resumes:
            _check_is_own(job, found, spec.folder)
            _check_can_resume(found, located.values())
        with cluster.metrics.muted():
            lines, outdated = yield from _prepare(job, spec, located, resumes)
    except (DistributedError, BadOption, KeyboardInterrupt) as error:
        yield from _abandon(job)
        if isinstance(error, KeyboardInterrupt):
            raise KeyboardInterrupt("Stopped. Nothing was restored.") from None
        raise
    try:
        losses = yield from cells.on_all(job, checkpoints.Apply(outdated))
    except KeyboardInterrupt:
        state.note_restore(found.run, cluster.engines)
        raise KeyboardInterrupt("Stopped too late to matter: all of it is restored.") from None
    cluster.setup.commit_replay(outdated)
    if job.visited is None:
        cluster.trained.note(found.cell, found.steps, finished=False)
    state.note_restore(found.run, cluster.engines)
    yield from recovery.compare_again(job)

    age = wording.duration(max(0, cluster.clock.time() - found.time))
    cluster.metrics.mark("restore", f"restored the snapshot of {age} before")
    bookmark = record.bookmark if record else cluster.metrics.load(found.metrics)
    if bookmark is None:
        lines.append("The folder's metrics are in a newer format, and were left. Upgrade nbdist.")
    cluster.metrics.rewind(bookmark or Bookmark(), size, resumes)
    cluster.record("snapshot", "restored", f"it was {age} old")
    where = f"in {source}" if isinstance(source, str) else "in memory"
    what = "the job" if resumes else ", ".join(found.names) or "the variables"
    lines.append(f"Restored {what} from the snapshot of {age} ago, {where}.")
    if found.size != size:
        lines.append(f"It was resharded from {wording.counted(found.size, 'rank')} to {size}.")
    lines += dict.fromkeys(line for each in losses.values() for line in each)
    return Restored(lines, found, record)


def other_run(folder: str | None, command: str) -> BadOption:
    """Give the error for a folder that another script, or else a notebook, has written."""
    whose = f"`nbdist run … {command}`" if command else "a notebook"
    return BadOption(
        f"{folder} holds the run of {whose}, and only that can go on with it. To begin another "
        "run, name another folder or remove that one."
    )


def _check_is_own(job: Job, found: checkpoints.Found, folder: str | None) -> None:
    script, command = job.cluster.options.script, found.cell.command if found.cell else ""
    if (command or job.is_script) and command != (script and script.command):
        raise other_run(folder, command)


def _check_can_resume(found: checkpoints.Found, everyones: Iterable[checkpoints.Found]) -> None:
    why = next((each.obstacle for each in everyones if each.obstacle), "")
    if found.cell is None:
        why = "No cell was running when it was taken, or that one could not be kept."
    if why:
        raise BadOption(
            f"No cell can go on from this snapshot. {why} `%dist restore` puts back its variables."
        )


def _prepare(
    job: Job, spec: requests.Restore, located: Mapping[int, checkpoints.Found], resumes: bool
) -> Steps[tuple[list[str], frozenset[str]]]:
    """Do all that may fail. Give what to tell the user, and the groups that will be outdated."""
    cluster, setup, everyones = job.cluster, job.cluster.setup, located.values()
    lacking = any(each.lacking for each in everyones)
    has_image = job.visited is None and not any(each.obstacle for each in everyones)
    whole = resumes or (lacking and has_image)
    if not setup.cells and (lacking or resumes):
        setup.adopt([_as_cell(cluster, stored) for stored in located[0].setup])
    wanted = {spec for each in everyones for spec in each.groups} if whole else set()
    lines, outdated = [], frozenset[str]()
    if job.visited is None and not setup.have_run_on(cluster.ranks):
        outdated = setup.groups - {spec.name for spec in wanted}
        cell = "cell" if len(setup.cells) == 1 else "cells"
        try:
            yield from _replay(job, spec)
            lines.append(f"Replayed set-up {cell} {setup.numbers}.")
        except RankError as error:
            if not whole or any(each.needs_set_up for each in everyones):
                raise
            cause = str(error).strip().splitlines()[0]
            lines.append(f"Did without the set-up {cell}, whose replay failed: {cause}")
    yield from _form(job, wanted)
    snapshots.accepted((yield from cells.on_all(job, checkpoints.Check(whole, resumes))))
    return lines, outdated


def _form(job: Job, wanted: Collection[GroupSpec]) -> Steps[None]:
    """Make those of an image's groups that the ranks lack, under the names that it knows."""
    if all(spec.name == WORLD for spec in wanted):
        return
    replies = yield from cells.on_all(job, tasks.QueryState(0))
    present = recovery.common_groups(job.cluster, replies)
    known = {(spec.name, tuple(spec.ranks)) for spec in present}
    missing = [spec for spec in wanted if (spec.name, tuple(spec.ranks)) not in known]
    taken = {(name, rank) for name, ranks in known for rank in ranks}
    if any((spec.name, rank) in taken for spec in missing for rank in spec.ranks):
        raise BadOption(
            "These ranks have made other process groups than the snapshot's. Start fresh ones "
            "with `%dist restart`, and try again."
        )
    if missing:
        counts = [reply.group_count for reply in replies.values()]
        counts += [int(spec.name) + 1 for spec in missing if spec.name.isdigit()]
        groups = [*present, *sorted(missing, key=lambda spec: (spec.name, tuple(spec.ranks)))]
        outcome = yield from recovery.form(job, groups, max(counts), [g.name for g in present])
        if outcome.failed:
            job.cluster.failed_task = outcome.task


def _abandon(job: Job) -> Steps[None]:
    """Put back the variables that a replay or a check has replaced, on those ranks that live."""
    cluster = job.cluster
    order = checkpoints.Abandon(cluster.setup.abandon_replay())
    supervisor = Supervisor(job, living := [r.rank for r in cluster.ranks if r.exit is None])
    cluster.send(supervisor.task.id, dict.fromkeys(living, order))
    yield from supervisor.wait()


def _replace_the_dead(job: Job) -> Steps[None]:
    """Replace dead ranks, without the error that other jobs give for a new, empty one."""
    cluster = job.cluster
    if job.visited is None and any(r.exit for r in cluster.ranks) and not cluster.cannot_replace():
        dead = ranksets.named([rank.rank for rank in cluster.ranks if rank.exit])
        job.move(JobPhase.PREPARING, f"{dead} ended")
        yield from recovery.heal(job, cluster.failed_task or 0, cluster.failure)
    if any(rank.exit for rank in cluster.ranks) and (obstacle := cluster.cannot_replace()):
        raise BadOption(f"{obstacle} Use `%dist restart --restore`.")


def _as_cell(cluster: ClusterState, stored: checkpoints.StoredCell) -> SetupCell:
    work = tasks.RunCell(stored.code, cluster.number_cell(0), setup=True)
    return SetupCell(work, stored.ranks, stored.names)


def _replay(job: Job, spec: requests.Restore) -> Steps[None]:
    """Run the set-up cells again, on every rank, since they may hold collectives."""
    cluster, setup, size = job.cluster, job.cluster.setup, len(job.cluster.ranks)
    setup.begin_replay()
    yield from cells.on_all(job, checkpoints.MakeWay({n for c in setup.cells for n in c.names}))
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
    new, kept = spec.options, state.last
    if wanted.folder is not None:
        well = all(r.free and cluster.silence(r) < SILENCE_SECONDS for r in cluster.ranks)
        if well and cluster.failure is None and state.writing is None:
            yield from locating.locate(job, wanted.folder)
        return
    if kept is None and state.written is None:
        raise BadOption(_NONE)
    stays = lifecycle.keeps_memory(cluster, new)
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
