"""Takes snapshots. One counts when every rank has sealed it; until then the last stands."""

import secrets
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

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
    "`%dist restore`, or give it up with `%dist snapshot --off`."
)
_STOPPED = {
    "cell": "--restarts could not resume this cell after a death, so it was stopped at its first "
    "snapshot. The ranks keep their variables.",
    "script": "This script could not be resumed, so it was stopped at its first snapshot.",
}
_UNSTEADY = "Tensors kept changing while it was taken. Stop the threads that write to them."
_HALT_SECONDS = 0.02  # What a halt costs beyond its task, which the coordinator cannot time.
_FIRST_SHARE = 0.1  # Most of a job's first snapshot is imports and allocation, which do not recur.
_MAX_PUT_OFF = 100
_ATTEMPTS = 3


class _Refused(BadOption):
    """A rank has refused, and `later` says that it may not at the next safe point."""

    later = False


@dataclass
class _Draft:
    """A snapshot that the ranks have copied. Once it is sealed it has a `result`, or is void."""

    record: CheckpointRecord
    plan: requests.TakeSnapshot
    owner: Job  # That which it halted, if any.
    by_user: bool
    visits: Sequence[int]
    steps: int  # Its owner's.
    result: CheckpointRecord | BadOption | None = None


def take_for_user(job: Job, spec: requests.TakeSnapshot) -> Steps[None]:
    cluster, state = job.cluster, job.cluster.checkpoints
    if spec.off:
        yield from writing.wait(job)
        yield from cells.on_all(job, checkpoints.Discard())
        state.discard()
        writing.bequeath(cluster)
        job.audience.say("No snapshot is kept in memory now, and no more are taken.")
        return
    now, plan = _merged(job, spec)
    record = yield from take(job, now, by_user=True)
    state.schedule(plan)
    lines = [f"Kept {record.describe()}.", *state.describe_plan()]
    if now.folder != plan.folder:
        lines.insert(1, f"This one is written to {now.folder}.")
    for back, other in enumerate(state.kept):
        if other.run != record.run and other.trained > record.trained:
            lines.append(
                f"These variables do not carry on from an earlier snapshot, which has "
                f"{wording.counted(other.trained, 'step')} of training and is kept too. "
                f"`%dist restore --back {back}` puts it back."
            )
    if record.built and not cluster.setup.cells:
        lines.append(
            "A new rank could not be restored, since no cell is marked `%%distributed --setup`. "
            f"Mark those that make {wording.quoted(sorted(record.built))}."
        )
    job.audience.say("\n".join(lines))
    cluster.record("snapshot", "taken", f"number {record.buffer.serial}")


def _merged(
    job: Job, spec: requests.TakeSnapshot
) -> tuple[requests.TakeSnapshot, requests.TakeSnapshot]:
    """Give what to take now, and the plan from now on. A plan that repeats is never ended."""
    old, last = job.cluster.checkpoints.plan, job.cluster.checkpoints.last
    restarts = job.visited is not None and job.visited.progress.may_restart
    if old is None and restarts:
        old = requests.TakeSnapshot()
    if old is None or not (old.every or restarts):
        return spec, spec
    folder, keep = spec.folder or old.folder, spec.keep or old.keep
    if spec.every is not None:
        plan = requests.TakeSnapshot(spec.names or old.names, spec.every, folder, keep)
        return plan, plan
    usual = old.names or (last.names if last and spec.names else ())
    now = requests.TakeSnapshot([*dict.fromkeys([*usual, *spec.names])], old.every, folder, keep)
    return now, replace(old, folder=old.folder or folder, keep=keep)


def take_due(job: Job) -> Steps[None]:
    """Take the snapshot for which another job has been halted. That goes on before the seal."""
    visited, state, now = job.visited, job.cluster.checkpoints, job.cluster.clock.monotonic
    assert visited is not None
    progress, began, put_off = visited.progress, now(), False
    if state.plan is None and not progress.may_restart:
        raise KeyboardInterrupt("A visit has turned snapshots off.")
    first = progress.may_restart and not progress.snapshots
    try:
        if first:  # So that a death in the very next step finds it.
            yield from take(job, state.plan_for_restarts)
        else:
            draft = yield from _copy(job, state.plan_for_restarts, by_user=False)
            _seal(draft, then=lambda: _report(draft))
        progress.note_snapshot()
    except Exception as error:
        put_off = isinstance(error, _Refused) and error.later and progress.put_off < _MAX_PUT_OFF
        if put_off:
            return
        if first and isinstance(error, _Refused):
            visited.refuse(BadOption(f"{_STOPPED[visited.noun]} {error}"))
        else:
            missed(visited, str(error))
        raise
    finally:
        progress.note_try(put_off)
        state.note_cost((now() - began) * (_FIRST_SHARE if first else 1) + _HALT_SECONDS)


def take_after_cell(job: Job) -> Steps[None]:
    """Take a snapshot that is due after a cell that has trained, but was too short to halt."""
    state, progress = job.cluster.checkpoints, job.progress
    if state.plan and progress.steps and not job.cancelled and state.is_due(0.0, False):
        try:
            yield from take(job, state.plan)
        except BadOption as error:
            missed(job, str(error))


def take(job: Job, plan: requests.TakeSnapshot, by_user: bool = False) -> Steps[CheckpointRecord]:
    """Take and seal a snapshot on every rank. An automatic one is refused if a weight is NaN."""
    for _ in range(_ATTEMPTS):
        draft = yield from _copy(job, plan, by_user)
        _seal(draft)
        yield from writing.wait_for_seal(job)
        if isinstance(draft.result, BadOption):
            raise draft.result
        if draft.result is not None:
            return draft.result
    raise BadOption(f"{_UNSTEADY}{_stands(job.cluster.checkpoints.last)}")


def _copy(job: Job, plan: requests.TakeSnapshot, by_user: bool) -> Steps[_Draft]:
    yield from writing.wait(job)
    cluster, state, owner = job.cluster, job.cluster.checkpoints, job.visited or job
    progress, last = owner.progress, state.last
    # After a restart of every rank the user may mean to begin again.
    if state.would_lose(cluster.engines) and (cluster.newcomers or not (by_user or progress.cell)):
        raise BadOption(_NEW_RANKS)
    buffer, cell = state.begin(len(cluster.ranks)), progress.cell
    stopped = cluster.trained.cell if cell is None and not cluster.trained.finished else None
    if last is None:  # So that a stop frees even half of one, if this coordinator is killed.
        writing.bequeath(cluster)
    order = checkpoints.Save(
        plan.names,
        buffer,
        by_user,
        plan.folder,
        cell=cell or stopped,
        stopped=stopped is not None,
        must_resume=(progress.may_restart or cluster.options.script is not None) and not by_user,
        halted=job.visited is not None,
        kept=[each.buffer for each in state.kept],
        continues=state.run_under_way,
        new_run=secrets.token_hex(8),
    )
    saved = accepted((yield from cells.on_all(job, order)), last).values()
    if unknown := [name for name in plan.names if all(name in each.absent for each in saved)]:
        raise BadOption(
            f"The ranks have no variable {wording.quoted(unknown, 'or')}. Run the cell that makes "
            f"it, or leave it out.{_stands(last)}"
        )
    run = next((each.run for each in saved if each.run not in ("", order.new_run)), order.new_run)
    step = cluster.metrics.step
    if last is not None and last.run != run and not state.has_trained(progress.steps):
        step = None  # That which was logged is another run's.
    why = next((each.unresumable for each in saved if each.unresumable), "")
    record = CheckpointRecord(
        buffer,
        plan.names or [*dict.fromkeys(name for each in saved for name in each.names)],
        {name for each in saved for name in each.built},
        sum(each.nbytes for each in saved),
        cluster.clock.time(),
        step,
        cluster.trained.steps if stopped and not why else progress.steps,
        None if why else cell or stopped,
        run,
        [
            checkpoints.StoredCell(c.work.code, c.ranks, sorted(c.names))
            for c in cluster.setup.cells
        ],
        bookmark=cluster.metrics.runs.bookmark(len(cluster.ranks)),
    )
    if job.visited is not None:
        state.carry_on(run)
        if why and progress.may_restart:
            progress.note_try(put_off=True)  # A user's replaces that which a restart needs.
    if why and cell and progress.is_news("unresumable"):
        owner.audience.say(f"The cell could not go on from its snapshot. {why}")
    return _Draft(record, plan, owner, by_user, list(progress.visits), progress.steps)


def _seal(draft: _Draft, then: Callable[[], None] = lambda: None) -> None:
    """Have the ranks seal a snapshot, beside whatever job runs. Then commit it, and write it."""
    cluster, state, plan = draft.owner.cluster, draft.owner.cluster.checkpoints, draft.plan
    order = checkpoints.Seal(plan.folder, state.replaceable_by(draft.record.run))

    def finish(sealed: Sequence[checkpoints.Sealed] | str) -> None:
        if isinstance(sealed, str):
            draft.result = BadOption(f"{sealed}{_stands(state.last)}") if sealed else None
        elif not any(each.void for each in sealed):
            draft.result = _commit(draft, sealed)
        then()

    writing.begin_seal(cluster, draft.record, order, finish)


def _commit(draft: _Draft, sealed: Sequence[checkpoints.Sealed]) -> CheckpointRecord | BadOption:
    cluster, plan = draft.owner.cluster, draft.plan
    state = cluster.checkpoints
    obstacle = next((each.obstacle for each in sealed if each.obstacle), "")
    if draft.by_user and obstacle:
        return BadOption(f"{obstacle}{_stands(state.last)}")
    if not draft.by_user and (nan := next((each.nan for each in sealed if each.nan), "")):
        return BadOption(f"`{nan}` holds NaN.{_stands(state.last)}")
    peak, nans = max(each.health.peak for each in sealed), sum(each.health.nans for each in sealed)
    record = replace(draft.record, health=checkpoints.Health(peak, nans))
    steps = state.take_steps(0 if draft.owner.ended else draft.steps)
    if not (plan.names or peak or draft.steps):
        steps = 0  # They have trained nothing that this holds.
    steps = steps or any(each.has_gradients for each in sealed)
    record = state.commit(record, cluster.engines, steps)
    draft.owner.progress.forget_visits(draft.visits)
    cluster.metrics.mark("snapshot", f"snapshot {record.buffer.serial}")
    cluster.record("snapshot", "sealed", f"number {record.buffer.serial}", routine=True)
    writing.bequeath(cluster)
    if plan.folder is not None:
        writing.begin(cluster, record, plan.folder, plan, obstacle)
    return record


def _report(draft: _Draft) -> None:
    """Act on a seal that nobody has waited for. A void snapshot is taken again at once."""
    if isinstance(draft.result, BadOption):
        missed(draft.owner, str(draft.result))
    elif draft.result is None:
        draft.owner.progress.note_try(put_off=True)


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
    if progress.wants_snapshot:  # The first is worth waiting for a write.
        return state.writing is None or not progress.snapshots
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
