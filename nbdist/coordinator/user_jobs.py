"""A user's job from first to last: set-up cells and visits, and else a cell that may be resumed."""

from dataclasses import replace

from nbdist.coordinator import script_jobs
from nbdist.coordinator.checkpoints import resuming
from nbdist.coordinator.cluster.setup_cells import SetupCell
from nbdist.coordinator.cluster.state import Steps
from nbdist.coordinator.jobs import cells
from nbdist.coordinator.jobs.job import Job
from nbdist.diagnostics import wording
from nbdist.errors import DistributedError
from nbdist.protocol import checkpoints, requests, tasks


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
    if job.is_script and cluster.options.script is not None:
        yield from script_jobs.run(job, spec, cell, cluster.options.script)
        return {}
    if cell.setup:
        return (yield from _set_up(job, spec, cell))
    return (yield from resuming.run(job, spec, cell))


def _set_up(job: Job, spec: requests.Run, work: tasks.RunCell) -> Steps[dict[int, object]]:
    cluster = job.cluster
    cluster.metrics.begin_cell(spec.size)
    flows: dict[int, checkpoints.Flow] = yield from cells.run(job, spec)
    flow, ranks = flows[min(flows)], None if len(flows) == spec.size else list(flows)
    cell = SetupCell(work, ranks, flow.binds, spec.cell_id)
    old = cluster.setup.remember(cell, flow)
    cluster.setup.note_run(cell, {cluster.ranks[rank]: each for rank, each in flows.items()})
    if old is not None and old.work.code != work.code:
        job.audience.say(f"This replaces set-up cell {old.work.number}.")
    return dict.fromkeys(flows)
