"""A user's job from first to last: set-up cells, visits, and running again after a death."""

from dataclasses import replace

from nbdist import ranksets
from nbdist.coordinator.checkpoints import checking, restoring, snapshots, writing
from nbdist.coordinator.cluster.setup_cells import SetupCell
from nbdist.coordinator.cluster.state import Steps
from nbdist.coordinator.jobs import cells
from nbdist.coordinator.jobs.job import Job
from nbdist.diagnostics import wording
from nbdist.errors import DistributedError, RankDiedError
from nbdist.protocol import checkpoints, requests, tasks
from nbdist.ranksets import BadOption


def run(job: Job, spec: requests.Run) -> Steps[dict[int, object]]:
    """Run a client's work, and give each rank's answer."""
    cluster = job.cluster
    if spec.size != len(cluster.ranks):
        raise DistributedError(
            f"This was not run: meanwhile another client restarted the cluster with "
            f"{wording.counted(len(cluster.ranks), 'rank')} instead of {spec.size}."
        )
    if job.cell is None or not isinstance(job.work, tasks.RunCell):
        return (yield from cells.run(job, spec))
    cell = replace(job.work, number=job.cell)
    spec, cluster.cell_ranks = replace(spec, work=dict.fromkeys(spec.work, cell)), [*spec.work]
    if job.visited is not None:
        job.visited.progress.note_visit(job.cell)
        cluster.metrics.mark("visit", job.label)
        try:
            return (yield from cells.run(job, spec))
        finally:
            if not cell.trace and isinstance(job.visited.spec, requests.Run):
                cluster.cell_ranks = [*job.visited.spec.work]  # The timeline stays the job's.
    if cell.setup:
        return (yield from _set_up(job, spec, cell))
    ranks = None if len(spec.work) == spec.size else list(spec.work)
    job.progress.enter(checkpoints.JobCell(cell.code, cell.first_line, ranks), spec.restarts > 0)
    if spec.restarts:
        yield from _prepare_for_restarts(job, cell)
    cluster.metrics.begin_run()
    while True:
        try:
            values = yield from cells.run(job, spec)
            break
        except RankDiedError as death:
            yield from _restart(job, spec, death)
            spec = replace(spec, work=dict.fromkeys(spec.work, replace(cell, resumes=True)))
    job.progress.leave()
    yield from _keep_the_result(job)
    return values


def _set_up(job: Job, spec: requests.Run, work: tasks.RunCell) -> Steps[dict[int, object]]:
    cluster = job.cluster
    flows: dict[int, checkpoints.Flow] = yield from cells.run(job, spec)
    flow, ranks = flows[min(flows)], None if len(flows) == spec.size else list(flows)
    cell = SetupCell(work, ranks, flow.binds, spec.cell_id)
    old = cluster.setup.remember(cell, flow)
    cluster.setup.note_run(cell, {cluster.ranks[rank]: each for rank, each in flows.items()})
    if old is not None and old.work.code != work.code:
        job.audience.say(f"This replaces set-up cell {old.work.number}.")
    return dict.fromkeys(flows)


def _prepare_for_restarts(job: Job, cell: tasks.RunCell) -> Steps[None]:
    """Take a snapshot, so that a restart comes back to this cell's own past."""
    cluster, plan = job.cluster, job.cluster.checkpoints.plan_for_restarts
    if obstacle := cluster.cannot_replace():
        raise BadOption(
            f"{obstacle} Leave out --restarts. After a death, `%dist restart --restore` goes "
            "back to a snapshot that was written with --dir."
        )
    record = yield from snapshots.take(job, plan)
    if record.built and not cluster.setup.cells:
        raise BadOption(
            f"--restarts could not make {wording.quoted(sorted(record.built))} on a new rank. Run "
            "the cells that do as `%%distributed --setup`."
        )
    flow = (yield from cells.on_all(job, checkpoints.Examine(cell.code)))[0]
    if reset := [name for name in record.names if name in flow.binds - flow.needs]:
        job.audience.say(
            f"This cell sets {wording.quoted(reset)} before reading, so a restart would not go on "
            f"from what is restored. Begin a count in a set-up cell, and loop over "
            f"`range({reset[0]}, …)`."
        )


def _restart(job: Job, spec: requests.Run, death: RankDiedError) -> Steps[None]:
    """Restore the last snapshot, so that the cell can run again. Raise the death if it cannot."""
    cluster, progress = job.cluster, job.progress
    while True:
        healed = cluster.failed_task is None and cluster.failure is None
        if not (spec.restarts and healed) or progress.began_at is None or job.cancelled:
            raise death
        if progress.restarts == spec.restarts:
            text = f"{death}\nIt was restarted {wording.counted(spec.restarts, 'time')} already."
            raise RankDiedError(text, death.ranks)
        progress.note_restart()
        count, headline = f"{progress.restarts} of {spec.restarts}", str(death).partition("\n")[0]
        cluster.record(job.label, f"restart {count}", f"{ranksets.named(death.ranks)} died")
        try:
            restore = requests.Restore(None, spec.directory, spec.path)
            lines = yield from restoring.restore(job, restore)
            repeated = yield from checking.begin(job, cluster.checkpoints.last)
            break
        except RankDiedError as another:
            job.audience.say(f"{headline} Restart {count} was cut short.")
            death = another
        except (DistributedError, BadOption) as error:
            text = f"{death}\nThe cell could not be restarted. {error}"
            raise RankDiedError(text, death.ranks) from None
    last = cluster.checkpoints.last
    lost = progress.rewind(last.steps if last else 0)
    lost = lost if repeated is None else repeated
    lines.append(f"The cell runs again, and repeats {wording.counted(lost, 'step')}.")
    if visits := ", ".join(map(str, progress.take_visits())):
        lines.append(f"What visits have changed since that snapshot is undone: cell {visits}.")
    job.audience.say("\n".join([f"{headline} Restart {count}:", *(f"  {line}" for line in lines)]))


def _keep_the_result(job: Job) -> Steps[None]:
    """Write the last state of a run that is being written, since an idle cluster ends by itself."""
    state, progress = job.cluster.checkpoints, job.progress
    plan = state.plan
    if plan is None or plan.every is None or plan.folder is None or not progress.steps:
        return
    if job.background or job.cluster.clock.monotonic() - (progress.began_at or 0) >= plan.every:
        try:
            yield from snapshots.take(job, plan)
        except BadOption as error:
            snapshots.missed(job, str(error))
        yield from writing.wait(job)
        if failure := state.take_unreported():
            job.audience.say(failure)
