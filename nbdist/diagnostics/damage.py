"""Which groups a fault has broken. The others are left alone, with their calls."""

from collections.abc import Collection, Mapping
from dataclasses import replace

from nbdist.diagnostics import diagnosis
from nbdist.diagnostics.diagnosis import Needs, Reports, group_of
from nbdist.protocol.reports import Entry, Report
from nbdist.protocol.tasks import StateReply


def after_abort(reports: Reports, groups: Collection[str]) -> dict[int, Report]:
    """As they will be once the waits on these groups have ended, to see who is stuck even so."""

    def kept(entry: Entry | None) -> Entry | None:
        return None if entry is None or entry.group in groups else entry

    return {
        rank: replace(
            report,
            ending="raised" if report.ending == "released" else report.ending,
            groups={name: each for name, each in report.groups.items() if name not in groups},
            wait=kept(report.wait),
            in_flight=kept(report.in_flight),
            thread_waits=tuple(filter(kept, report.thread_waits)),
        )
        for rank, report in reports.items()
    }


def down_groups(reports: Reports) -> set[str]:
    return {name for each in reports.values() for name, group in each.groups.items() if group.down}


def groups_with(reports: Reports, ranks: Collection[int]) -> set[str]:
    members = {n: g.ranks for r in reports.values() for n, g in r.groups.items() if not g.retired}
    return {name for name, own in members.items() if any(rank in own for rank in ranks)}


def broken_groups(
    reports: Reports, replies: Mapping[int, StateReply], known: Collection[str]
) -> set[str]:
    """Once the failed task has ended everywhere. Calls from earlier cells may stay open."""
    need = Needs(reports)
    broken = {*known, *down_groups(reports)}
    for rank, reply in replies.items():
        broken.update(e.group for e in reply.own_calls if _is_unmatched(reports, need, rank, e))
    # On a GPU a rank can end its task with calls that differ, or that wait for each other.
    waiting = {r: replace(each, ending=None if each.wait else "ok") for r, each in reports.items()}
    while (verdict := diagnosis.diagnose(after_abort(waiting, broken))) and verdict.groups - broken:
        broken |= verdict.groups
    if broken:  # NCCL cannot free a communicator while another's kernel is stuck.
        for rank, reply in replies.items():
            broken.update(e.group for e in reply.gpu_calls if _is_unmatched(reports, need, rank, e))
    return broken


def matched_calls(reports: Reports, groups: Collection[str]) -> dict[str, int]:
    """For each group, the last collective that all its members are known to have made alike."""
    matched = {}
    for name in groups:
        logs = [report.groups[name] for report in reports.values() if name in report.groups]
        seq = min((log.issued for log in logs), default=0)
        while len({log.entries[seq].digest for log in logs if seq in log.entries}) > 1:
            seq -= 1
        matched[name] = seq
    return matched


def _threads_go_on(reports: Reports, need: Needs, rank: int) -> bool:
    """One of them runs, or is in a call that its peers have made too."""
    report = reports[rank]
    return report.threads_running or any(not need(rank, e).ranks for e in report.thread_waits)


def _is_unmatched(reports: Reports, need: Needs, rank: int, entry: Entry) -> bool:
    own = group_of(reports, rank, entry.group)
    if entry.seq:
        peers = [m for m in own.ranks if group_of(reports, m, entry.group).issued < entry.seq]
        return any(not (entry.thread and _threads_go_on(reports, need, peer)) for peer in peers)
    if entry in own.transfers and (peers := list(need(rank, entry).ranks)):
        return not (entry.thread and any(_threads_go_on(reports, need, peer) for peer in peers))
    if entry.peer is None or entry.thread:
        return False
    # One open receive is the counterpart of several sends, but will match only one.
    name, theirs = entry.signature.name, group_of(reports, entry.peer, entry.group)
    mine = (own.sent if name == "send" else own.received).get(entry.peer)
    other = (theirs.received if name == "send" else theirs.sent).get(rank)
    made = sum(e.peer == entry.peer and e.signature.name == name for e in own.transfers)
    met = sum(e.peer in (rank, None) and e.signature.name != name for e in theirs.transfers)
    return made + (mine.number if mine else 0) > met + (other.number if other else 0)
