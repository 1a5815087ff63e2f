"""Takes snapshots. One counts when every rank has committed it; until then the last stands."""

from collections.abc import Mapping

from nbdist import ranksets
from nbdist.coordinator.checkpoints import writing
from nbdist.coordinator.cluster.checkpoint_state import CheckpointRecord
from nbdist.coordinator.cluster.state import ClusterState, Steps
from nbdist.coordinator.jobs import cells
from nbdist.coordinator.jobs.job import Job
from nbdist.diagnostics import wording
from nbdist.protocol import checkpoints, requests
from nbdist.protocol.work import Answer
from nbdist.ranksets import BadOption

_NEW_RANKS = (
    "Ranks are new since the last snapshot, which theirs would replace. Go back to it with "
    "`%dist restore`, or give it up by naming the variables to `%dist snapshot` again."
)


def take_for_user(job: Job, spec: requests.TakeSnapshot) -> Steps[None]:
    cluster, state = job.cluster, job.cluster.checkpoints
    if not spec.names:
        yield from writing.wait(job)
        yield from cells.on_all(job, checkpoints.Discard())
        state.discard()
        job.audience.say("No snapshot is kept in memory now, and no more are taken.")
        return
    record = yield from take(job, spec, by_user=True)
    state.schedule(spec)
    lines = [f"Kept {record.describe()}.", *state.describe_plan()]
    if record.built and not cluster.setup.cells:
        lines.append(
            "A new rank could not be restored, since no cell is marked `%%distributed --setup`. "
            f"Mark those that make {wording.quoted(sorted(record.built))}."
        )
    job.audience.say("\n".join(lines))
    cluster.record("snapshot", "taken", f"number {record.buffer.serial}")


def take_due(job: Job) -> Steps[None]:
    """Take the snapshot for which another job has been halted."""
    visited, plan = job.visited, job.cluster.checkpoints.plan
    assert visited is not None
    if plan is None:
        raise KeyboardInterrupt("A visit has turned snapshots off.")
    try:
        yield from take(job, plan)
    except Exception as error:
        missed(visited, str(error))
        raise


def take(job: Job, plan: requests.TakeSnapshot, by_user: bool = False) -> Steps[CheckpointRecord]:
    """Take a snapshot on every rank. An automatic one is refused if it is worse than the last."""
    yield from writing.wait(job)
    cluster, state = job.cluster, job.cluster.checkpoints
    progress, last = (job.visited or job).progress, state.last
    if not by_user and state.would_lose(cluster.engines):
        raise BadOption(_NEW_RANKS)
    buffer = state.begin(len(cluster.ranks))
    cell, strict = progress.cell, progress.may_restart and not by_user
    order = checkpoints.Save(plan.names, buffer, by_user, plan.folder, state.runs, cell, strict)
    saved = accepted((yield from cells.on_all(job, order)), last).values()
    if unknown := [name for name in plan.names if all(name in each.absent for each in saved)]:
        raise BadOption(
            f"The ranks have no variable {wording.quoted(unknown, 'or')}. Run the cell that makes "
            f"it, or leave it out.{_stands(last)}"
        )
    record = CheckpointRecord(
        buffer,
        plan.names or [*dict.fromkeys(name for each in saved for name in each.names)],
        {name for each in saved for name in each.built},
        sum(each.nbytes for each in saved),
        cluster.clock.time(),
        cluster.metrics.step,
        progress.steps,
        None if any(each.unresumable for each in saved) else cell,
    )
    state.commit(record, cluster.engines)
    progress.take_visits()
    cluster.metrics.mark("snapshot", f"snapshot {buffer.serial}")
    if plan.folder is not None:
        writing.begin(cluster, record, plan.folder)
    return record


def accepted(
    answers: Mapping[int, Answer | checkpoints.Refusal], last: CheckpointRecord | None = None
) -> dict[int, Answer]:
    """Give the ranks' answers, or raise the first refusal among them."""
    values: dict[int, Answer] = {}
    refusals: dict[str, list[int]] = {}
    for rank, answer in answers.items():
        if isinstance(answer, checkpoints.Refusal):
            refusals.setdefault(answer.text, []).append(rank)
        else:
            values[rank] = answer
    for text, ranks in refusals.items():
        where = "" if len(ranks) == len(answers) else f"On {ranksets.named(ranks)}: "
        raise BadOption(f"{where}{text}{_stands(last)}")
    return values


def is_due(job: Job) -> bool:
    progress = job.progress
    if job.cancelled or not progress.steps or progress.began_at is None:
        return False
    return job.cluster.checkpoints.is_due(progress.began_at)


def missed(job: Job, why: str) -> None:
    """Say, once, that a snapshot was due in this job and was not taken."""
    if job.cluster.checkpoints.note_miss("" if job.progress.lost_a_member else why):
        job.cluster.record("snapshot", "missed", f"during {job.label}")
        job.audience.say(f"A snapshot that was due was not taken. {why}")


def describe(cluster: ClusterState) -> str:
    setup = f"Set-up cells: {cluster.setup.numbers or 'none'}."
    return "\n".join([*cluster.checkpoints.describe(), setup])


def _stands(last: CheckpointRecord | None) -> str:
    return "" if last is None else " The last snapshot stands."
