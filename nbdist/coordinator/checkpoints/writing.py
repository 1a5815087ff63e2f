"""Leads the ranks in writing a snapshot to a folder, beside whatever job runs."""

from collections.abc import Mapping
from typing import Any

from nbdist import ranksets
from nbdist.coordinator.cluster.checkpoint_state import CheckpointRecord
from nbdist.coordinator.cluster.records import RankState
from nbdist.coordinator.cluster.state import ClusterState, Steps
from nbdist.coordinator.jobs.job import Job
from nbdist.protocol import checkpoints
from nbdist.protocol.checkpoints import PieceKey

_STOP_SECONDS = 100.0  # Less than a client waits for a stop.
_NOTICE_SECONDS = 0.5


class _Failed(Exception):
    pass


def begin(cluster: ClusterState, kept: CheckpointRecord, folder: str) -> None:
    cluster.checkpoints.writing = True
    cluster.side_steps.append(_write(cluster, list(cluster.ranks), kept, folder))


def wait(job: Job) -> Steps[None]:
    """Until no slot is being read."""
    cluster = job.cluster
    since = cluster.clock.monotonic()
    while cluster.checkpoints.writing:
        if job.take_cancel():
            raise KeyboardInterrupt("Stopped while a snapshot was being written. That goes on.")
        if cluster.clock.monotonic() - since > _NOTICE_SECONDS:
            job.notice("Waiting for a snapshot to be written…")
        yield
    job.notice("")


def finish(cluster: ClusterState) -> Steps[None]:
    """Before the ranks end."""
    deadline = cluster.clock.monotonic() + _STOP_SECONDS
    while cluster.checkpoints.writing and cluster.clock.monotonic() < deadline:
        yield


def _write(
    cluster: ClusterState, ranks: list[RankState], kept: CheckpointRecord, folder: str
) -> Steps[None]:
    keeping, slot = cluster.checkpoints, kept.slot
    part = f"snapshot-{keeping.run}-{slot.serial}"
    manifest = {
        "run": keeping.run,
        "ranks": slot.size,
        "time": kept.time,
        "names": list(kept.names),
        "setup": [
            {"code": cell.work.code, "ranks": cell.ranks, "names": sorted(cell.names)}
            for cell in keeping.setup
        ],
    }
    try:
        listed = yield from _ask(cluster, dict.fromkeys(ranks, checkpoints.ListPieces(slot)))
        shares = zip(ranks, *_share_out(listed), strict=True)
        orders = {r: checkpoints.WritePieces(slot, folder, part, a, b) for r, a, b in shares}
        accounts = yield from _ask(cluster, orders)
        yield from _ask(cluster, {ranks[0]: checkpoints.Publish(folder, part, accounts, manifest)})
    except _Failed as failure:
        text = f"A snapshot was not written to {folder}, which keeps what it had. {failure}"
        cluster.record("snapshot", "not written", f"number {slot.serial}")
        if not any(rank.exit for rank in ranks):  # A death is reported by itself.
            if text != keeping.write_error:
                keeping.unreported = text
            keeping.write_error = text
    else:
        cluster.record("snapshot", "written", f"number {slot.serial}", routine=True)
        keeping.written, keeping.write_error = (folder, kept), ""
    finally:
        keeping.writing = False


def _share_out(
    listed: list[Mapping[PieceKey, tuple[bytes, int]]],
) -> tuple[list[list[PieceKey]], list[list[PieceKey]]]:
    """Replicas are written once, by the rank with the least to write."""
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


def _ask(cluster: ClusterState, stages: Mapping[RankState, Any]) -> Steps[list[Any]]:
    """It returns only when no living rank is at work, since a slot may then be reused."""
    tickets = {rank: cluster.ask(rank.engine, "disk", (stage,)) for rank, stage in stages.items()}

    def is_gone(rank: RankState) -> bool:
        return rank.exit is not None or cluster.rank_of(rank.engine) is None

    while any(cluster.replies[t] is None and not is_gone(rank) for rank, t in tickets.items()):
        yield
    answers = {rank.rank: cluster.replies.pop(ticket) for rank, ticket in tickets.items()}
    for rank, answer in answers.items():
        if answer is None or isinstance(answer, checkpoints.Refusal):
            raise _Failed(f"On {ranksets.named([rank])}: {answer.text if answer else 'It ended.'}")
    return list(answers.values())
