"""Counts the steps that a resumed cell repeats, and says whether they match their first run."""

from collections.abc import Mapping, Sequence

from nbdist import ranksets
from nbdist.coordinator.cluster.checkpoint_state import CheckpointRecord
from nbdist.coordinator.cluster.records import RankState
from nbdist.coordinator.cluster.state import Steps
from nbdist.coordinator.jobs import cells
from nbdist.coordinator.jobs.job import Job
from nbdist.diagnostics import wording
from nbdist.protocol import checkpoints
from nbdist.protocol.reports import Repeats


def begin(job: Job, restored: CheckpointRecord | None) -> Steps[int | None]:
    """Give how many steps the cell will repeat, after a restore and before it goes on.

    They are those that any earlier run has taken since that snapshot. None means that no host
    knows, as for a snapshot of another cluster's, which has no record here. The verdict follows
    while the cell runs.
    """
    cluster = job.cluster
    serial, steps = (restored.buffer.serial, restored.steps) if restored else (-1, 0)
    order = checkpoints.Recall(serial, steps, ticket=cluster.last_task)
    answers = yield from cells.on_all(job, order)
    counts = {rank: a.repeated for rank, a in answers.items() if a.repeated is not None}
    repeated = max(counts.values(), default=None)
    ranks = [cluster.ranks[rank] for rank, count in counts.items() if count]
    job.progress.begin_check(_check(job, ranks, order.ticket, repeated or 0))
    return repeated


def _check(job: Job, ranks: Sequence[RankState], ticket: int, repeated: int) -> Steps[None]:
    found: dict[int, Repeats] = {}
    while True:
        for rank in ranks:
            if (repeats := rank.report.repeats) is not None and repeats.ticket == ticket:
                found[rank.rank] = repeats
        if all(rank.rank in found or rank.exit for rank in ranks):
            break
        yield
    differs = any(each.difference for each in found.values())
    if differs or (found and len(found) == len(ranks) and all(e.whole for e in found.values())):
        job.cluster.record(
            job.label, "repeats compared", "they differ" if differs else "they match"
        )
        job.audience.say(verdict(found, repeated))


def verdict(found: Mapping[int, Repeats], repeated: int) -> str:
    """Word what the ranks have found of so many repeated steps."""
    if differing := {rank: each for rank, each in found.items() if each.difference}:
        visits = [each.visit for each in found.values() if each.visit is not None]
        return _difference(differing, min(visits, default=None))
    steps = "The repeated step" if repeated == 1 else f"The {repeated:,} repeated steps"
    its = "its" if repeated == 1 else "their"
    compared = max(each.compared for each in found.values())
    noise = max(each.noise for each in found.values())
    if not any(each.losses for each in found.values()):
        return f"{steps} matched {its} first run in batches and rates. No loss was seen to compare."
    text = f"{steps} matched {its} first run: the same batches and rates, and "
    if noise:
        text += f"losses within the hardware's noise ({noise:.0e} of their size, as they parted)."
    else:
        text += "losses bit for bit."
    if compared < repeated:
        text += f" A sample of {compared:,} was compared."
    return text


def _difference(differing: Mapping[int, Repeats], visit: int | None) -> str:
    step = min(each.step for each in differing.values())
    hows: dict[str, list[int]] = {}
    for rank, each in sorted(differing.items()):
        if each.step == step:
            hows.setdefault(each.difference, []).append(rank)
    how, ranks = next(iter(hows.items()))
    others = [rank for rest in list(hows.values())[1:] for rank in rest]
    text = f"Step {step:,} differs from its first run on {ranksets.named(ranks)}: {how}."
    if others:
        text += f" It differs on {ranksets.named(others)} too."
    if 0 < (matched := differing[ranks[0]].matched) < step - 1:
        text += f" Quick steps are only sampled, and the last that matched was {matched:,}."
    if visit is not None and step > visit:
        return f"{text} A visit after {wording.counted(visit, 'step')} may be why."
    return (
        f"{text}\nThe job goes on, but not as it would have without the death. Does it depend on "
        "the time, a file, a thread, or a generator that has no seed?"
    )
