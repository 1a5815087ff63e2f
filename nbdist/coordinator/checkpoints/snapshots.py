"""Takes snapshots. One counts when every rank has committed it; until then the last stands."""

from collections.abc import Mapping

from nbdist import ranksets
from nbdist.coordinator.checkpoints import writing
from nbdist.coordinator.cluster.checkpoint_state import CheckpointRecord
from nbdist.coordinator.cluster.phases import JobPhase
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
_STOPPED = (
    "--restarts could not resume this cell after a death, so it was stopped at its first "
    "snapshot. The ranks keep their variables."
)
_HALT_SECONDS = 0.02  # What a halt costs beyond its task, which the coordinator cannot time.
_FIRST_SHARE = 0.1  # Most of a job's first snapshot is imports and allocation, which do not recur.
_MAX_PUT_OFF = 100


class _Refused(BadOption):
    """A rank has refused, and `later` says that it may not at the next safe point."""

    later = False


def take_for_user(job: Job, spec: requests.TakeSnapshot) -> Steps[None]:
    cluster, state = job.cluster, job.cluster.checkpoints
    if spec.off:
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
    visited, state, now = job.visited, job.cluster.checkpoints, job.cluster.clock.monotonic
    assert visited is not None
    progress, began, put_off = visited.progress, now(), False
    if state.plan is None and not progress.may_restart:
        raise KeyboardInterrupt("A visit has turned snapshots off.")
    first = progress.may_restart and not progress.snapshots
    try:
        yield from take(job, state.plan_for_restarts)
        progress.note_snapshot()
    except Exception as error:
        put_off = isinstance(error, _Refused) and error.later and progress.put_off < _MAX_PUT_OFF
        if put_off:
            return
        if first and isinstance(error, _Refused):
            visited.refuse(BadOption(f"{_STOPPED} {error}"))
        else:
            missed(visited, str(error))
        raise
    finally:
        progress.note_try(put_off)
        state.note_cost((now() - began) * (_FIRST_SHARE if first else 1) + _HALT_SECONDS)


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
    if not by_user and (nan := next((each.nan for each in saved if each.nan), "")):
        raise BadOption(f"`{nan}` holds NaN.{_stands(last)}")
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
    if progress.may_restart and job.visited is not None and record.cell is None:
        progress.note_try(put_off=True)  # A user's has replaced that which a restart needs.
    why = next((each.unresumable for each in saved if each.unresumable), "")
    if why and progress.is_news("unresumable"):
        (job.visited or job).audience.say(f"The cell could not go on from its snapshot. {why}")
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
    refusals: dict[checkpoints.Refusal, list[int]] = {}
    for rank, answer in answers.items():
        if isinstance(answer, checkpoints.Refusal):
            refusals.setdefault(answer, []).append(rank)
        else:
            values[rank] = answer
    if not refusals:
        return values
    refusal = min(refusals, key=lambda each: each.later)
    ranks = refusals[refusal]
    where = "" if len(ranks) == len(answers) else f"On {ranksets.named(ranks)}: "
    error = _Refused(f"{where}{refusal.text}{_stands(last)}")
    error.later = refusal.later
    raise error


def is_due(job: Job) -> bool:
    """Say whether a cell should be halted for a snapshot. One that may restart is at once."""
    progress, state = job.progress, job.cluster.checkpoints
    tried = job.phase is JobPhase.HALTED and progress.has_tried_here
    if job.cancelled or progress.began_at is None or tried:
        return False
    if progress.wants_snapshot:
        return state.writing is None
    return bool(progress.steps) and state.is_due(progress.began_at, progress.may_restart)


def missed(job: Job, why: str) -> None:
    """Say, once, that a snapshot was due in this job and was not taken."""
    job.progress.note_try()
    if job.cluster.checkpoints.note_miss("" if job.progress.lost_a_member else why):
        job.cluster.record("snapshot", "missed", f"during {job.label}")
        job.audience.say(f"A snapshot that was due was not taken. {why}")


def describe(cluster: ClusterState) -> str:
    setup = f"Set-up cells: {cluster.setup.numbers or 'none'}."
    return "\n".join([*cluster.checkpoints.describe(), setup])


def _stands(last: CheckpointRecord | None) -> str:
    return "" if last is None else " The last snapshot stands."
