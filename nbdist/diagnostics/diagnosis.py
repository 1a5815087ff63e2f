"""From the ranks' reports to a verdict, by logic alone. A slow rank is never a fault.

A rank is live if it runs, or if all that it waits for can come from live ranks. Any other
waiting rank is stuck. The cost is linear in the number of ranks.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from nbdist.protocol.reports import Entry, GroupReport, Report, Tally

Reports = Mapping[int, Report]

_NO_CALLS = GroupReport(())
_NO_TRANSFERS = Tally()
_MAX_COMPARISONS = 4


@dataclass(frozen=True)
class Verdict:
    """Why some ranks can never go on, and which are at fault."""

    # differ: two calls met and do not match. missing: a call will never come. cycle: a deadlock.
    kind: Literal["differ", "missing", "cycle"]
    ranks: Sequence[int]  # At fault.
    calls: Mapping[int, Entry]  # What each rank concerned called, or waits in.
    needs: Mapping[int, Sequence[int]] = field(default_factory=dict)  # Whom it waits for.
    exact: bool = True  # False if the calls that differ came before `calls`, and are forgotten.
    exchange: tuple[int, int] | None = None  # A sender and a receiver whose split sizes differ.

    @property
    def groups(self) -> set[str]:
        return {entry.group for entry in self.calls.values()}

    @property
    def is_final(self) -> bool:
        """Whether it holds even if the reports were taken at different moments."""
        return self.kind == "differ" and all(entry.seq for entry in self.calls.values())


@dataclass(eq=False)
class Need:
    """The ranks that have yet to do their part in a call."""

    ranks: Sequence[int]
    any_one: bool = False


class Needs:
    """Gives the Need of a rank's call. Ranks in the same call share one."""

    def __init__(self, reports: Reports) -> None:
        self._reports = reports
        self._shared: dict[tuple[str, int, int], Need] = {}

    def __call__(self, rank: int, entry: Entry) -> Need:
        reports = self._reports
        members = group_of(reports, rank, entry.group).ranks
        if not entry.seq:
            find = _transfer_need if entry.checked else _launch_need
            need = find(reports, rank, entry, members)
        elif (key := (entry.group, entry.seq, members[0] if members else rank)) in self._shared:
            need = self._shared[key]
        else:
            late = [m for m in members if group_of(reports, m, entry.group).reached < entry.seq]
            need = self._shared[key] = Need(late)
        if entry.thread:  # Its peer's thread may have yet to make a first call.
            late = [peer for peer in need.ranks if not reports[peer].threads_running]
            if len(late) < len(need.ranks):
                return Need(() if need.any_one else late)
        return need


def diagnose(reports: Reports) -> Verdict | None:
    return _differing_collectives(reports) or _differing_transfers(reports) or _stuck(reports)


def waits(reports: Reports, need: Needs | None = None) -> dict[int, tuple[Entry, Need]]:
    """Each waiting rank's call."""
    need = need or Needs(reports)
    found = {}
    for rank, report in reports.items():
        if report.ending in ("raised", "interrupted"):
            continue
        if report.wait is not None:
            found[rank] = report.wait, need(rank, report.wait)
        elif report.ending is None and (entry := report.in_flight) is not None:
            # It may be running or blocked. That makes no difference once the cell has failed.
            unmet = need(rank, entry)
            hopeless = ("raised", "ok") if entry.by_model else ("raised",)
            if any(reports[peer].ending in hopeless for peer in unmet.ranks):
                found[rank] = entry, unmet
        elif report.ending is not None:
            for entry in _completed_alone(reports, rank):
                unmet, retired = need(rank, entry), report.groups[entry.group].retired
                if unmet.ranks and (not retired or entry.group in reports[unmet.ranks[0]].groups):
                    found[rank] = entry, unmet
                    break
    return found


def group_of(reports: Reports, rank: int, name: str) -> GroupReport:
    return reports[rank].groups.get(name, _NO_CALLS)


def _completed_alone(reports: Reports, rank: int) -> Iterator[Entry]:
    """NCCL can complete a broadcast or a send that no peer has matched."""
    for name, group in reports[rank].groups.items():
        if (last := group.entries.get(group.awaited)) and not last.checked:
            yield last
        for peer, sent in group.sent.items():
            received = group_of(reports, peer, name).received.get(rank, _NO_TRANSFERS)
            if sent.last is not None and sent.awaited > received.number:
                yield sent.last


def _transfer_need(reports: Reports, rank: int, entry: Entry, members: Sequence[int]) -> Need:
    own = group_of(reports, rank, entry.group)
    sending = entry.signature.name == "send"
    peers = [m for m in members if m != rank] if entry.peer is None else [entry.peer]
    for peer in peers:
        theirs = group_of(reports, peer, entry.group)
        done_here = (own.sent if sending else own.received).get(peer, _NO_TRANSFERS)
        done_there = (theirs.received if sending else theirs.sent).get(rank, _NO_TRANSFERS)
        if done_there.number > done_here.number or _counterpart(theirs, rank, entry):
            return Need(())
    return Need(peers or [rank], any_one=entry.peer is None)


def _launch_need(reports: Reports, rank: int, entry: Entry, members: Sequence[int]) -> Need:
    """NCCL matches transfers by their order alone, and a batch completes only as a whole."""
    own = group_of(reports, rank, entry.group)
    together = [e for e in own.transfers if e.batch == entry.batch] if entry.batch else [entry]
    lacking = set()
    for (name, peer), count in Counter((e.signature.name, e.peer) for e in together).items():
        assert peer is not None
        theirs, sending = group_of(reports, peer, entry.group), name == "send"
        here = (own.sent if sending else own.received).get(peer, _NO_TRANSFERS).number
        there = (theirs.received if sending else theirs.sent).get(rank, _NO_TRANSFERS).number
        there += sum(e.peer == rank and e.signature.name != name for e in theirs.transfers)
        if there < here + (count if entry in own.transfers else 0):
            lacking.add(peer)
    return Need(sorted(lacking))


def _counterpart(theirs: GroupReport, rank: int, entry: Entry) -> Entry | None:
    """A peer's first open transfer that this one of `rank`'s could match."""
    for other in theirs.transfers:
        opposite = other.signature.name != entry.signature.name
        if opposite and other.tag == entry.tag and other.peer in (rank, None):
            return other
    return None


class _Caller(NamedTuple):
    """A rank's cell, or else its threads. A cell that is live may set threads to work."""

    rank: int
    is_cell: bool


def _caller(reports: Reports, rank: int, entry: Entry) -> _Caller:
    """Who on `rank` can match this call.

    A thread may be stuck, unseen, behind the very kernel that it would match. So only one that
    is known to make such calls counts for a cell's call on NCCL.
    """
    threads_may = entry.checked or entry.thread or group_of(reports, rank, entry.group).gpu_threads
    return _Caller(rank, not threads_may)


def _stuck(reports: Reports) -> Verdict | None:
    need_of = Needs(reports)
    waiting = waits(reports, need_of)
    waiters: dict[Need, list[int]] = {}
    entries: dict[Need, Entry] = {}
    for rank, (entry, need) in waiting.items():
        waiters.setdefault(need, []).append(rank)
        entries[need] = entry
    # A thread that gets out of its call may make another, whatever its rank's cell is doing.
    revives: dict[Need, list[int]] = {}
    for rank, report in reports.items():
        for entry in report.thread_waits:
            revives.setdefault(need := need_of(rank, entry), []).append(rank)
            waiters.setdefault(need, [])
            entries.setdefault(need, entry)
    lacking = {need: 1 if need.any_one and need.ranks else len(need.ranks) for need in waiters}
    callers = {need: [_caller(reports, r, entries[need]) for r in need.ranks] for need in waiters}
    needed_by: dict[_Caller, list[Need]] = {}
    for need in waiters:
        for caller in callers[need]:
            needed_by.setdefault(caller, []).append(need)
    live: set[_Caller] = set()
    queue: list[_Caller] = []

    def wake(cells: Iterable[int], threads: Iterable[int]) -> None:
        # A released rank would have gone on, had its call been able to complete.
        going = [rank for rank in cells if reports[rank].ending in (None, "released")]
        woken = {_Caller(r, True) for r in going} | {_Caller(r, False) for r in (*going, *threads)}
        queue.extend(woken - live)
        live.update(woken)

    wake(reports.keys() - waiting.keys(), [r for r in reports if reports[r].threads_calling])
    for need in waiters:
        if not lacking[need]:
            wake(waiters[need], revives.get(need, ()))
    while queue:
        for need in needed_by.get(queue.pop(), ()):
            lacking[need] -= 1
            if lacking[need] == 0:
                wake(waiters[need], revives.get(need, ()))
    hopeless = [need for need in waiters if lacking[need] > 0 and waiters[need]]
    stuck = {rank for need in hopeless for rank in waiters[need]}
    if not stuck:
        return None
    unmet = {need: [each.rank for each in callers[need] if each not in live] for need in hopeless}
    calls = {rank: waiting[rank][0] for rank in sorted(stuck)}
    needs = {rank: unmet[waiting[rank][1]] for rank in calls}
    absent = {rank for ranks in unmet.values() for rank in ranks if rank not in stuck}
    if absent:
        return Verdict("missing", sorted(absent), calls, needs)
    return Verdict("cycle", _cycle(needs), calls, needs)


def _cycle(needs: Mapping[int, Sequence[int]]) -> list[int]:
    """Each rank in it waits for the next."""
    visited: dict[int, int] = {}
    rank = min(needs)
    while rank not in visited:
        visited[rank] = len(visited)
        rank = needs[rank][0]
    return list(visited)[visited[rank] :]


def _differing_collectives(reports: Reports) -> Verdict | None:
    by_group: dict[tuple[str, int], dict[int, GroupReport]] = {}
    for rank, report in reports.items():
        for name, group in report.groups.items():
            by_group.setdefault((name, group.ranks[0]), {})[rank] = group
    for members in by_group.values():
        # Digests are cumulative, so a few late comparisons cover all the calls before them.
        newest = sorted({group.issued for group in members.values()})[:_MAX_COMPARISONS]
        oldest = sorted({min(group.entries, default=0) for group in members.values()})
        for seq in sorted({*newest, *oldest[-_MAX_COMPARISONS:], *_refused(reports, members)}):
            if _digests_differ(members, seq):
                while _digests_differ(members, seq - 1):
                    seq -= 1
                return _blame(_calls_at(members, seq))
        if verdict := _differing_splits(members):
            return verdict
    return None


def _refused(reports: Reports, members: Mapping[int, GroupReport]) -> Iterator[int]:
    for rank in members:
        if (wait := reports[rank].wait) is not None and wait.refused:
            yield wait.seq


def _calls_at(members: Mapping[int, GroupReport], seq: int) -> dict[int, Entry]:
    return {rank: group.entries[seq] for rank, group in members.items() if seq in group.entries}


def _digests_differ(members: Mapping[int, GroupReport], seq: int) -> bool:
    return len({entry.digest for entry in _calls_at(members, seq).values()}) > 1


def _blame(calls: Mapping[int, Entry]) -> Verdict:
    """The odd ones out, or everyone where no call has a majority."""
    (usual, count), *_ = Counter(entry.digest for entry in calls.values()).most_common(1)
    odd = [
        rank for rank, entry in calls.items() if entry.digest != usual or 2 * count <= len(calls)
    ]
    exact = len({entry.signature.compared() for entry in calls.values()}) > 1
    return Verdict("differ", sorted(odd), calls, exact=exact)


def _differing_splits(members: Mapping[int, GroupReport]) -> Verdict | None:
    first = next(iter(members.values()))
    for seq in [seq for seq, entry in first.entries.items() if entry.splits]:
        calls = _calls_at(members, seq)
        splits = {
            index: calls[rank].splits for index, rank in enumerate(first.ranks) if rank in calls
        }
        unequal = (
            (first.ranks[sender], first.ranks[receiver])
            for sender, its in splits.items()
            for receiver, theirs in splits.items()
            if its and theirs and its[0][receiver] != theirs[1][sender]
        )
        # A rank may differ with itself. That is told only if no two ranks' calls will show it.
        exchange = min(unequal, key=lambda pair: pair[0] == pair[1], default=None)
        all_came = all(r in members and members[r].issued >= seq for r in first.ranks)
        if exchange and (exchange[0] != exchange[1] or all_came):
            pair = sorted(set(exchange))
            return Verdict("differ", pair, {rank: calls[rank] for rank in pair}, exchange=exchange)
    return None


def _differing_transfers(reports: Reports) -> Verdict | None:
    for rank, report in reports.items():
        for name, group in report.groups.items():
            if not (group.sent or group.transfers):
                continue
            for peer in {*group.sent, *(entry.peer for entry in group.transfers)}:
                if peer is None:
                    continue
                if pair := _differing_pair(group, group_of(reports, peer, name), rank, peer):
                    exact = pair[0].digest != pair[1].digest
                    calls = dict(sorted({rank: pair[0], peer: pair[1]}.items()))
                    return Verdict("differ", list(calls), calls, exact=exact)
    return None


def _differing_pair(
    sender: GroupReport, receiver: GroupReport, source: int, target: int
) -> tuple[Entry, Entry] | None:
    sends = [e for e in sender.transfers if e.signature.name == "send" and e.peer == target]
    receives = [
        e for e in receiver.transfers if e.signature.name == "recv" and e.peer in (source, None)
    ]
    for send in filter(lambda entry: entry.refused, sends):
        for receive in receives:
            if receive.refused and receive.tag == send.tag:
                return send, receive
    # The rest is for transports that do not compare calls.
    sent, got = sender.sent.get(target, _NO_TRANSFERS), receiver.received.get(source, _NO_TRANSFERS)
    if sent.number == got.number and sends and receives and receives[0].peer is not None:
        if sends[0].tag == receives[0].tag and sends[0].digest != receives[0].digest:
            return sends[0], receives[0]
    elif sent.number == got.number and sent.digest != got.digest and not (sends or receives):
        assert sent.last is not None and got.last is not None
        return sent.last, got.last
    elif sent.number == got.number + 1 and sent.last and receives and not sends:
        only = len(receives) == 1 and receives[0].tag == sent.last.tag
        if only and (sent.digest - got.digest) % 2**63 != receives[0].digest:
            return (sent.last, receives[0]) if receives[0].peer is not None else None
    return None
