"""A user's job from first to last: set-up cells, visits, and running again after a death."""

from dataclasses import replace
from typing import Any

from nbdist import ranksets
from nbdist.coordinator.checkpoints import restoring, snapshots, writing
from nbdist.coordinator.cluster.checkpoint_state import SetupCell
from nbdist.coordinator.cluster.state import Steps
from nbdist.coordinator.jobs import cells
from nbdist.coordinator.jobs.job import Job
from nbdist.diagnostics import wording
from nbdist.errors import DistributedError, RankDiedError
from nbdist.protocol import checkpoints, requests, tasks
from nbdist.ranksets import BadOption

FIRST_STEP_SECONDS = 10.0  # For how long a visit waits for a job that has taken no step,
_STEP_SECONDS = 60.0  # and at the least for one that has.
_MARK_ONE = (
    "A loop with an optimiser has one at its top; in any other, call `nbdist.safe_point()` on "
    "every rank."
)


def run(job: Job, spec: requests.Run) -> Steps[dict[int, Any]]:
    cluster, host = job.cluster, job.visiting
    if spec.size != len(cluster.ranks):
        raise DistributedError(
            f"This was not run: meanwhile another client restarted the cluster with "
            f"{wording.counted(len(cluster.ranks), 'rank')} instead of {spec.size}."
        )
    if job.cell is None:
        return (yield from cells.run(job, spec))
    cell = replace(next(iter(spec.work.values())), number=job.cell)
    spec, cluster.cell_ranks = replace(spec, work=dict.fromkeys(spec.work, cell)), [*spec.work]
    if host is not None:
        host.visits.append(job.cell)
        cluster.metrics.mark("visit", job.label)
        return (yield from cells.run(job, spec))
    if cell.setup:
        return (yield from _set_up(job, spec, cell))
    if spec.restarts:
        yield from _prepare_for_restarts(job, cell)
    cluster.metrics.begin_run()
    while True:
        try:
            values = yield from cells.run(job, spec)
            break
        except RankDiedError as death:
            yield from _restart(job, spec, death)
    yield from _keep_the_result(job)
    return values


def refusal(
    host: Job, visitor: Job, waited: float = 0.0, obstacle: str | None = None
) -> Exception | None:
    """Why it will not run at one of the host's safe points."""
    spec, label = visitor.spec, host.label
    if isinstance(spec, requests.Run):
        flags = {
            "--background": spec.background,
            "--restarts": spec.restarts,
            "--setup": any(getattr(work, "setup", False) for work in spec.work.values()),
        }
        for flag in (flag for flag, given in flags.items() if given):
            return BadOption(
                f"This was not run: {label} is running in the background, and no {flag} cell can "
                "run beside it. End that one first, with `%dist wait` or `%dist cancel`."
            )
    steps = host.steps - host.steps_before
    pace = (host.cluster.clock.monotonic() - host.began_at) / max(steps, 1)
    patience = max(_STEP_SECONDS, 3 * pace) if steps else FIRST_STEP_SECONDS
    patience = getattr(spec, "timeout", None) or getattr(spec, "seconds", patience)
    if obstacle is not None:
        why = f"{label} could not be paused, since {obstacle}. Call `nbdist.safe_point()` on "
        why += "every rank, where none is owed a message."
    elif waited <= patience:
        return None
    elif host.status().prompts:
        why = f"{label} waits for input. Answer it under `%dist wait`."
    else:
        why = f"{label} has reached no safe point in {wording.duration(waited)}. {_MARK_ONE} "
        why += "If its next is only far off, `%%distributed --timeout S` waits for that long."
    if visitor.submitter is None:
        return DistributedError(why[0].upper() + why[1:])
    return DistributedError(
        f"This was not run: {why}\nThe job goes on. `%dist stacks` shows where it is, and "
        "`%dist cancel` stops it."
    )


def unseen_failure(job: Job) -> str:
    kind = job.error.kind if job.error else "an error"
    return f"The background job, {job.label}, has ended with {kind}. `%dist wait` shows it."


def _set_up(job: Job, spec: requests.Run, work: tasks.RunCell) -> Steps[dict[int, Any]]:
    cluster = job.cluster
    flows: dict[int, checkpoints.Flow] = yield from cells.run(job, spec)
    flow = replace(flows[min(flows)], groups={g for each in flows.values() for g in each.groups})
    ranks = None if len(flows) == spec.size else list(flows)
    old = cluster.checkpoints.remember(SetupCell(work, ranks, flow.binds, spec.cell_id), flow)
    for rank in flows:
        cluster.ranks[rank].set_up.add(work.number)
    if old is not None and old.work.code != work.code:
        job.say(f"This replaces set-up cell {old.work.number}.")
    return dict.fromkeys(flows)


def _prepare_for_restarts(job: Job, cell: tasks.RunCell) -> Steps[None]:
    """A restart must come back to this cell's own past, and to no earlier one."""
    cluster, keeping = job.cluster, job.cluster.checkpoints
    if keeping.plan is None:
        raise BadOption(
            "--restarts needs a snapshot to go back to. First name what to keep, as in "
            "`%dist snapshot model opt step --every 60`."
        )
    if obstacle := cluster.cannot_replace():
        raise BadOption(
            f"{obstacle} Leave out --restarts. After a death, `%dist restart --restore` goes "
            "back to a snapshot that was written with --dir."
        )
    yield from writing.wait(job)
    kept = yield from snapshots.take(job, keeping.plan)
    if kept.built and not keeping.setup:
        raise BadOption(
            f"--restarts could not make {wording.quoted(sorted(kept.built))} on a new rank. Run "
            "the cells that do as `%%distributed --setup`."
        )
    flow = (yield from cells.on_all(job, checkpoints.Examine(cell.code)))[0]
    if reset := [name for name in kept.names if name in flow.binds - flow.needs]:
        job.say(
            f"This cell sets {wording.quoted(reset)} before reading, so a restart would not go on "
            f"from what is restored. Begin a count in a set-up cell, and loop over "
            f"`range({reset[0]}, …)`."
        )


def _restart(job: Job, spec: requests.Run, death: RankDiedError) -> Steps[None]:
    """Returns when the cell can be run again. Raises the death if it cannot."""
    cluster, keeping = job.cluster, job.cluster.checkpoints
    while True:
        healed = cluster.failed_task is None and cluster.failure is None
        if not (spec.restarts and job.accepted and healed) or job.cancelled:
            raise death
        if job.restarts == spec.restarts:
            text = f"{death}\nIt was restarted {wording.counted(job.restarts, 'time')} already."
            raise RankDiedError(text, death.ranks)
        job.restarts += 1
        count, headline = f"{job.restarts} of {spec.restarts}", str(death).partition("\n")[0]
        cluster.record(job.label, f"restart {count}", f"{ranksets.named(death.ranks)} died")
        try:
            lines = yield from restoring.restore(
                job, requests.Restore(None, spec.directory, spec.path)
            )
            break
        except RankDiedError as another:
            job.say(f"{headline} Restart {count} was cut short.")
            death = another
        except (DistributedError, BadOption) as error:
            text = f"{death}\nThe cell could not be restarted. {error}"
            raise RankDiedError(text, death.ranks) from None
    lost = job.steps - (keeping.last.steps if keeping.last else 0)
    job.steps -= lost
    lines.append(f"The cell runs again, and repeats {wording.counted(lost, 'step')}.")
    if job.visits:
        cells_since = ", ".join(map(str, job.visits))
        lines.append(f"What visits have changed since that snapshot is undone: cell {cells_since}.")
        job.visits.clear()
    job.say("\n".join([f"{headline} Restart {count}:", *(f"  {line}" for line in lines)]))


def _keep_the_result(job: Job) -> Steps[None]:
    """An idle cluster ends by itself, so a run that is being written ends with its last state."""
    keeping = job.cluster.checkpoints
    plan = keeping.plan
    if plan is None or plan.every is None or plan.folder is None or not job.steps:
        return
    if job.background or job.cluster.clock.monotonic() - job.began_at >= plan.every:
        yield from writing.wait(job)
        try:
            yield from snapshots.take(job, plan)
        except BadOption as error:
            snapshots.missed(job, str(error))
        yield from writing.wait(job)
        if keeping.unreported:
            job.say(keeping.unreported)
            keeping.unreported = ""
