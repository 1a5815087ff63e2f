"""Leads the ranks in sealing a snapshot and writing it to a folder, beside whatever job runs."""

from collections.abc import Callable, Mapping, Sequence

from nbdist import ranksets
from nbdist.coordinator import events
from nbdist.coordinator.cluster.checkpoint_state import CheckpointRecord, Write
from nbdist.coordinator.cluster.records import RankState
from nbdist.coordinator.cluster.state import ClusterState, Steps
from nbdist.coordinator.jobs.job import Job
from nbdist.protocol import checkpoints
from nbdist.protocol.checkpoints import PieceKey
from nbdist.protocol.requests import TakeSnapshot
from nbdist.protocol.work import Answer, Work

_MAX_SECONDS = 100.0  # Less than a client waits for a stop.
_FROZEN_SECONDS = 5.0
_NOTICE_SECONDS = 0.5


class _Failed(Exception):
    pass


def begin_seal(
    cluster: ClusterState,
    record: CheckpointRecord,
    order: checkpoints.Seal,
    finish: Callable[[Sequence[checkpoints.Sealed] | str], None],
) -> None:
    """Ask every rank, and give `finish` their answers or the error, which is "" after a death."""

    def steps(ranks: list[RankState]) -> Steps[None]:
        began = cluster.clock.monotonic()
        answers: Sequence[checkpoints.Sealed] | str
        try:
            answers = yield from _ask(cluster, write, dict.fromkeys(ranks, order))
        except _Failed as failure:
            answers = str(failure)
        finally:
            cluster.checkpoints.note_cost(cluster.clock.monotonic() - began)
            cluster.checkpoints.end_seal()
        finish("" if any(_is_gone(cluster, rank) for rank in ranks) else answers)

    cluster.checkpoints.begin_write(write := Write(record))
    cluster.side_steps.append(steps(list(cluster.ranks)))


def begin(
    cluster: ClusterState, record: CheckpointRecord, folder: str, plan: TakeSnapshot, obstacle: str
) -> None:
    cluster.checkpoints.begin_write(write := Write(record, folder))
    if obstacle:
        cluster.checkpoints.end_write(f"{_not_written(folder)}. {obstacle}")
    else:
        cluster.side_steps.append(_write(cluster, list(cluster.ranks), write, plan))


def bequeath(cluster: ClusterState) -> None:
    state = cluster.checkpoints
    cluster.post(events.Bequeath(state.memory, cluster.deployment.traits.nearby, state.bequest()))


def wait_for_seal(job: Job) -> Steps[None]:
    """Wait until no snapshot may yet become the last."""
    state = job.cluster.checkpoints
    yield from _wait(job, lambda: state.writing is None or bool(state.writing.folder))


def wait(job: Job) -> Steps[None]:
    """Wait until no snapshot is being read for a write."""
    yield from _wait(job, lambda: job.cluster.checkpoints.writing is None)


def wait_before_restart(job: Job) -> Steps[None]:
    """Wait for a write while it can still end, and else say which ranks have held it up."""
    cluster, began = job.cluster, job.cluster.clock.monotonic()
    yield from _wait(job, lambda: is_over_or_stuck(cluster, began))
    if (write := cluster.checkpoints.writing) is not None:
        job.audience.say(
            f"{_not_written(write.folder)}: "
            f"{ranksets.named(_awaited(cluster), 'does', 'do')} not answer."
        )


def is_over_or_stuck(cluster: ClusterState, since: float) -> bool:
    """Say whether the ranks may be ended, for someone who has waited for a write `since` then."""
    if cluster.checkpoints.writing is None or cluster.clock.monotonic() - since > _MAX_SECONDS:
        return True
    return any(cluster.silence(cluster.ranks[r]) > _FROZEN_SECONDS for r in _awaited(cluster))


def _awaited(cluster: ClusterState) -> list[int]:
    write, ranks = cluster.checkpoints.writing, range(len(cluster.ranks))
    tickets = write.awaited.items() if write else ()
    return [rank for rank, ticket in tickets if cluster.replies[ticket] is None and rank in ranks]


def _wait(job: Job, done: Callable[[], bool]) -> Steps[None]:
    cluster = job.cluster
    since = cluster.clock.monotonic()
    while not done():
        if job.take_cancel():
            raise KeyboardInterrupt("Stopped while a snapshot was being written. That goes on.")
        if cluster.clock.monotonic() - since > _NOTICE_SECONDS and (ranks := _awaited(cluster)):
            job.audience.notice(f"Waiting for {ranksets.named(ranks)} to write a snapshot…")
        yield
    job.audience.notice("")


def _write(
    cluster: ClusterState, ranks: list[RankState], write: Write, plan: TakeSnapshot
) -> Steps[None]:
    record, folder, buffer = write.record, write.folder, write.record.buffer
    part, began = f"snapshot-{cluster.checkpoints.token}-{buffer.serial}", cluster.clock.monotonic()
    error: str | None = f"{_not_written(folder)}."
    try:
        manifest = {
            "run": record.run,
            "ranks": buffer.size,
            "time": record.time,
            "names": list(record.names),
            "every": plan.every,
            "suspect": record.suspect,
            "job": record.cell and record.cell._asdict() | {"steps": record.steps},
            "setup": [cell._asdict() for cell in record.setup],
        }
        listed = yield from _ask(
            cluster, write, dict.fromkeys(ranks, checkpoints.ListPieces(buffer))
        )
        shares = zip(ranks, *_share_out(listed), strict=True)
        orders = {r: checkpoints.WritePieces(buffer, folder, part, a, b) for r, a, b in shares}
        accounts = yield from _ask(cluster, write, orders)
        logged = cluster.metrics.dumps(record.bookmark)
        publish = checkpoints.Publish(folder, part, accounts, manifest, plan.keep, logged)
        yield from _ask(cluster, write, {ranks[0]: publish})
    except _Failed as failure:
        cluster.record("snapshot", "not written", f"number {buffer.serial}")
        # A death or a restart is reported by itself.
        error = "" if any(_is_gone(cluster, rank) for rank in ranks) else f"{error} {failure}"
    else:
        cluster.record("snapshot", "written", f"number {buffer.serial}", routine=True)
        error = None
    finally:
        cluster.checkpoints.note_cost(cluster.clock.monotonic() - began)
        cluster.checkpoints.end_write(error)
        bequeath(cluster)


def _not_written(folder: str) -> str:
    if not folder:
        return "A snapshot was not finished, and the last one stands"
    return f"A snapshot was not written to {folder}, which keeps what it had"


def _share_out(
    listed: list[Mapping[PieceKey, tuple[bytes, int]]],
) -> tuple[list[list[PieceKey]], list[list[PieceKey]]]:
    """Give each rank its pieces. Replicas are written once, by the rank with least to write."""
    plain: list[list[PieceKey]] = [[] for _ in listed]
    own: list[list[PieceKey]] = [[] for _ in listed]
    load = [0] * len(listed)
    holders: dict[PieceKey, list[int]] = {}
    for rank, pieces in enumerate(listed):
        for key in pieces:
            holders.setdefault(key, []).append(rank)
    for key, ranks in holders.items():
        first = listed[ranks[0]][key]
        writer = min((r for r in ranks if listed[r][key] == first), key=load.__getitem__)
        plain[writer].append(key)
        load[writer] += first[1]
        for rank in (r for r in ranks if listed[r][key] != first):
            own[rank].append(key)
    return plain, own


def _ask(
    cluster: ClusterState, write: Write, stages: Mapping[RankState, Work[Answer]]
) -> Steps[list[Answer]]:
    """Run one stage. It returns only when no living rank is at work, so memory can be reused."""
    tickets = {rank: cluster.ask(rank.engine, stage) for rank, stage in stages.items()}
    write.awaited.update({rank.rank: ticket for rank, ticket in tickets.items()})
    while any(cluster.replies[t] is None and not _is_gone(cluster, r) for r, t in tickets.items()):
        yield
    write.awaited.clear()
    answers = {rank.rank: cluster.replies.pop(ticket) for rank, ticket in tickets.items()}
    for rank, answer in answers.items():
        if answer is None or isinstance(answer, checkpoints.Refusal):
            raise _Failed(f"On {ranksets.named([rank])}: {answer.text if answer else 'It ended.'}")
    return list(answers.values())


def _is_gone(cluster: ClusterState, rank: RankState) -> bool:
    return rank.exit is not None or cluster.rank_of(rank.engine) is None
