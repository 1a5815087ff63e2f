"""Has a cell go on from where it stood: after a death, after a stop, or from a folder."""

from dataclasses import replace

from nbdist import ranksets
from nbdist.coordinator.checkpoints import checking, restoring, snapshots, writing
from nbdist.coordinator.cluster.state import Steps
from nbdist.coordinator.jobs import cells
from nbdist.coordinator.jobs.job import Job
from nbdist.diagnostics import wording
from nbdist.errors import DistributedError, RankDiedError
from nbdist.protocol import checkpoints, requests, tasks
from nbdist.protocol.checkpoints import JobCell
from nbdist.ranksets import BadOption

_NOTHING = (
    "There is nothing to resume: no cell was stopped at a safe point, and no snapshot was taken "
    "while one ran. For a folder, use `%dist resume --dir PATH`."
)
_EDITED = (
    "The script has been edited since this run began, and goes on as it was then. To run the new "
    "one from its start, remove the folder or name another."
)


def run(job: Job, spec: requests.Run, work: tasks.RunCell) -> Steps[dict[int, object]]:
    """Run a cell, or go on with an earlier one, through as many deaths as it may restart after."""
    cluster, progress = job.cluster, job.progress
    ranks = None if len(spec.work) == spec.size else list(spec.work)
    cell = JobCell(work.code, work.first_line, ranks, spec.restarts, work.command)
    if spec.resume is not None:
        cell = yield from _find(job, spec.resume)
        if work.command and cell.code != work.code:
            job.audience.say(_EDITED)
        cell = cell._replace(restarts=spec.restarts or (0 if work.command else cell.restarts))
        fields = {name: getattr(cell, name) for name in ("code", "first_line", "command")}
        work = replace(work, resumes=True, **fields)
        cluster.cell_ranks = list(cell.ranks or range(spec.size))
        cluster.metrics.resume_cell()
    else:
        cluster.metrics.begin_cell(spec.size)
    spec = replace(spec, work=dict.fromkeys(cluster.cell_ranks, work), restarts=cell.restarts)
    must_resume = spec.restarts > 0 or bool(job.is_script and cluster.checkpoints.plan)
    progress.enter(cell, must_resume)
    if spec.restarts:
        yield from _prepare_for_restarts(job, work)
    while True:
        try:
            return (yield from _run_once(job, spec, cell))
        except RankDiedError as death:
            progress.enter(cell, must_resume)
            yield from _restart(job, spec, death)
            spec = replace(spec, work=dict.fromkeys(spec.work, replace(work, resumes=True)))


def _run_once(job: Job, spec: requests.Run, cell: JobCell) -> Steps[dict[int, object]]:
    """Run a cell, and take the snapshots that are due at its end, in which a rank may die too."""
    progress, values = job.progress, None
    try:
        values = yield from cells.run(job, spec)
    finally:
        if progress.steps or spec.restarts:
            job.cluster.trained.note(cell, progress.steps, finished=values is not None)
    progress.leave()
    if behind := job.cluster.metrics.runs.left_behind():
        job.audience.say(
            f"What {ranksets.named(behind)} logged went on in the run before, since only other "
            "ranks began a new one. Call `nbdist.new_run` on every rank that logs."
        )
    if not job.is_script:  # Which has saved its own result.
        yield from _keep_the_result(job)
        yield from snapshots.take_after_cell(job)
    return values


def _find(job: Job, wanted: requests.Restore) -> Steps[JobCell]:
    """Get the ranks ready to go on with a stopped cell, or else with a snapshot's. Give that."""
    cluster, state, why = job.cluster, job.cluster.checkpoints, ""
    if wanted.folder is None:
        cell = cluster.trained.cell
        if cell is not None and not any(rank.exit for rank in cluster.ranks):
            answers = yield from cells.on_all(job, checkpoints.GetOffer())
            offers = [answers[rank] for rank in answers if cell.ranks is None or rank in cell.ranks]
            if offers and all(offer.code == cell.code for offer in offers):
                if not (why := next((each.obstacle for each in offers if each.obstacle), "")):
                    return (yield from _take_offer(job, cell, max(each.steps for each in offers)))
                why = f"The stopped cell cannot go on: {why}. "
        kept = state.last or (state.written.record if state.written else None)
        if kept is None or kept.cell is None:
            raise BadOption(why.strip() or _NOTHING)
        if cluster.trained.finished or kept.cell[:3] != (cell or kept.cell)[:3]:
            raise BadOption(
                f"{why}The last cell that trained is not unfinished in any snapshot, and going "
                "back to one would undo its work. To do that, `%dist restore` first."
            )
    lines, found, record = yield from restoring.restore(job, wanted, resumes=True)
    assert found.cell is not None
    if wanted.folder is not None and state.plan is None and found.every is not None:
        state.schedule(requests.TakeSnapshot(every=found.every, folder=wanted.folder))
        lines += state.describe_plan()
    job.progress.rewind(found.steps)
    repeated = yield from checking.begin(job, record)
    job.audience.say("\n".join([why + lines[0], *lines[1:], _goes_on(job, found.steps, repeated)]))
    return found.cell


def _take_offer(job: Job, cell: JobCell, steps: int) -> Steps[JobCell]:
    size = len(job.cluster.ranks)
    work = dict.fromkeys(cell.ranks or range(size), checkpoints.TakeOffer())
    yield from cells.run(job, requests.Run(work, size))
    job.progress.rewind(steps)
    job.audience.say(_goes_on(job, steps))
    return cell


def _goes_on(job: Job, steps: int, repeated: int | None = None) -> str:
    text = f"The {job.noun} " + (f"goes on after step {steps:,}" if steps else "begins again")
    return (
        f"{text}."
        if repeated is None
        else f"{text}, and repeats {wording.counted(repeated, 'step')}."
    )


def _prepare_for_restarts(job: Job, work: tasks.RunCell) -> Steps[None]:
    """Take a snapshot, so that a restart comes back to this cell's own past."""
    cluster = job.cluster
    if obstacle := cluster.cannot_replace():
        raise BadOption(
            f"{obstacle} Leave out --restarts. After a death, `%dist restart` and `%dist resume` "
            "go on from a snapshot that was written with --dir."
        )
    if not work.resumes:
        yield from cells.on_all(job, checkpoints.Abandon())
    plan = cluster.checkpoints.plan_for_restarts
    # A script that fails before its first step, as for a mistyped flag, must not claim its folder.
    yield from snapshots.take(job, replace(plan, folder=None) if job.is_script else plan)


def _restart(job: Job, spec: requests.Run, death: RankDiedError) -> Steps[None]:
    """Restore the last snapshot, so that the cell can go on. Raise the death if it cannot."""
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
            lines, found, record = yield from restoring.restore(job, restore, resumes=True)
            repeated = yield from checking.begin(job, record)
            break
        except RankDiedError as another:
            job.audience.say(f"{headline} Restart {count} was cut short.")
            death = another
        except (DistributedError, BadOption) as error:
            text = f"{death}\nThe {job.noun} could not be restarted. {error}"
            raise RankDiedError(text, death.ranks) from None
    lost = progress.rewind(found.steps)
    lines.append(_goes_on(job, found.steps, lost if repeated is None else repeated))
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
