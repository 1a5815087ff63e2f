"""Taking snapshots. One counts when every rank has committed it; until then the last stands."""

from collections.abc import Mapping
from typing import Any

from nbdist import ranksets
from nbdist.coordinator.checkpoints import writing
from nbdist.coordinator.cluster.checkpoint_state import CheckpointRecord
from nbdist.coordinator.cluster.state import ClusterState, Steps
from nbdist.coordinator.jobs import cells
from nbdist.coordinator.jobs.job import Job
from nbdist.diagnostics import wording
from nbdist.protocol import checkpoints, requests
from nbdist.ranksets import BadOption

_NEW_RANKS = (
    "Ranks are new since the last snapshot, which theirs would replace. Go back to it with "
    "`%dist restore`, or give it up by naming the variables to `%dist snapshot` again."
)


def take_for_user(job: Job, spec: requests.TakeSnapshot) -> Steps[None]:
    cluster, keeping = job.cluster, job.cluster.checkpoints
    yield from writing.wait(job)
    if not spec.names:
        yield from cells.on_all(job, checkpoints.Discard())
        keeping.plan = keeping.last = None
        job.say("No snapshot is kept in memory now, and no more are taken.")
        return
    kept = yield from take(job, spec, by_user=True)
    keeping.plan = spec
    lines = [f"Kept {_contents(kept)}.", *_schedule(spec)]
    if kept.built and not keeping.setup:
        lines.append(
            "A new rank could not be restored, since no cell is marked `%%distributed --setup`. "
            f"Mark those that make {wording.quoted(sorted(kept.built))}."
        )
    job.say("\n".join(lines))
    cluster.record("snapshot", "taken", f"number {kept.slot.serial}")


def take_periodic(job: Job) -> Steps[None]:
    host, plan = job.visiting, job.cluster.checkpoints.plan
    assert host is not None
    try:
        if plan is None:  # A visit has turned them off.
            raise KeyboardInterrupt
        yield from writing.wait(job)
        yield from take(job, plan)
    except Exception as error:
        missed(host, str(error))
        raise


def take(job: Job, plan: requests.TakeSnapshot, by_user: bool = False) -> Steps[CheckpointRecord]:
    """No folder may be being written. One that the user did not ask for must be no worse."""
    cluster, keeping = job.cluster, job.cluster.checkpoints
    host, last = job.visiting or job, keeping.last
    keeping.tried_at = cluster.clock.monotonic()
    if (
        not by_user
        and last is not None
        and not keeping.holders >= {r.engine for r in cluster.ranks}
    ):
        raise BadOption(_NEW_RANKS)
    keeping.serial += 1
    slot = checkpoints.Slot(1 - last.slot.number if last else 0, keeping.serial, len(cluster.ranks))
    runs = {keeping.run, *keeping.adopted}
    order = checkpoints.Save(plan.names, slot, by_user, plan.folder, runs)
    saved: dict[int, checkpoints.Saved] = accepted((yield from cells.on_all(job, order)), last)
    if unknown := [name for name in plan.names if all(name in s.absent for s in saved.values())]:
        raise BadOption(
            f"The ranks have no variable {wording.quoted(unknown, 'or')}. Run the cell that makes "
            f"it, or leave it out.{_stands(last)}"
        )
    kept = keeping.last = CheckpointRecord(
        slot,
        plan.names,
        {name for each in saved.values() for name in each.built},
        sum(each.nbytes for each in saved.values()),
        cluster.clock.time(),
        cluster.metrics.step,
        host.steps,
    )
    keeping.holders, keeping.missed = {rank.engine for rank in cluster.ranks}, ""
    keeping.tried_at = cluster.clock.monotonic()
    host.visits.clear()
    cluster.metrics.mark("snapshot", f"snapshot {slot.serial}")
    if plan.folder is not None:
        writing.begin(cluster, kept, plan.folder)
    return kept


def accepted(answers: Mapping[int, Any], last: CheckpointRecord | None = None) -> dict[int, Any]:
    """Raises any rank's refusal."""
    refusals: dict[str, list[int]] = {}
    for rank, answer in answers.items():
        if isinstance(answer, checkpoints.Refusal):
            refusals.setdefault(answer.text, []).append(rank)
    for text, ranks in refusals.items():
        where = "" if len(ranks) == len(answers) else f"On {ranksets.named(ranks)}: "
        raise BadOption(f"{where}{text}{_stands(last)}")
    return dict(answers)


def is_due(job: Job) -> bool:
    keeping = job.cluster.checkpoints
    if keeping.plan is None or keeping.plan.every is None or keeping.writing or job.cancelled:
        return False
    since = max(keeping.tried_at, job.began_at)
    return job.steps > 0 and job.cluster.clock.monotonic() - since >= keeping.plan.every


def missed(host: Job, why: str) -> None:
    """Said once, however often it happens."""
    keeping = host.cluster.checkpoints
    keeping.tried_at = host.cluster.clock.monotonic()
    if not keeping.missed and not any(rank.exit for rank in host.members):
        keeping.missed = why
        host.cluster.record("snapshot", "missed", f"during {host.label}")
        host.say(f"A snapshot that was due was not taken. {why}")


def describe(cluster: ClusterState) -> str:
    keeping, now = cluster.checkpoints, cluster.clock.time()
    lines = ["No snapshot is kept. Take one with `%dist snapshot NAME…`."]
    if (kept := keeping.last) is not None:
        lines = [f"Kept {wording.duration(now - kept.time)} ago: {_contents(kept)}."]
    lines += _schedule(keeping.plan) if keeping.plan else []
    if keeping.written is not None:
        folder, written = keeping.written
        lines.append(f"{folder} holds that of {wording.duration(now - written.time)} ago.")
    lines += ["A folder is being written."] * keeping.writing
    lines += [f"The last that was due was not taken. {keeping.missed}"] * bool(keeping.missed)
    lines += [keeping.write_error] * bool(keeping.write_error)
    numbers = ", ".join(str(cell.work.number) for cell in keeping.setup)
    return "\n".join([*lines, f"Set-up cells: {numbers or 'none'}."])


def _contents(kept: CheckpointRecord) -> str:
    step = "" if kept.step is None else f", after step {kept.step:,}"
    size = f"{wording.size(kept.nbytes)} on {wording.counted(kept.slot.size, 'rank')}"
    return f"{', '.join(kept.names)} and the random state{step} ({size})"


def _schedule(plan: requests.TakeSnapshot) -> list[str]:
    lines = []
    if plan.every is not None:
        lines.append(f"Another is taken every {wording.duration(plan.every)} while a cell trains.")
    if plan.folder is not None:
        lines.append(f"{'Each' if plan.every else 'It'} is written to {plan.folder} as well.")
    return lines


def _stands(last: CheckpointRecord | None) -> str:
    return "" if last is None else " The last snapshot stands."
