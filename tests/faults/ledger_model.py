"""Runs small programs of collectives, sends and receives, one random move at a time.

It knows nothing of the diagnosis. It writes reports, and by running on tells what was true.
"""

import copy
from dataclasses import dataclass, field
from typing import NamedTuple

from nbdist.protocol.reports import Entry, GroupReport, Report, Signature, Tally


class Op(NamedTuple):
    name: str  # all_reduce, send, recv, wait (for the oldest asynchronous call) or raise.
    group: str = "0"
    size: int = 1
    peer: int | None = None
    tag: int = 0
    blocking: bool = True


@dataclass
class Rank:
    program: list
    calls: list = field(default_factory=list)
    done: dict = field(default_factory=dict)  # Index into `calls`, to the peer of a transfer.
    matched: dict = field(default_factory=dict)  # Complete, though this rank has yet to notice.
    unawaited: list = field(default_factory=list)
    waits_for: int | None = None
    ending: str | None = None


class LedgerModel:
    def __init__(self, groups, programs):
        self.groups = groups
        self.ranks = [Rank(list(program)) for program in programs]

    def moves(self):
        for rank, state in enumerate(self.ranks):
            if state.ending is None and state.waits_for is None:
                yield self._advance, rank
            for index in state.matched:
                yield self._notice, rank, index
        for name, members in self.groups.items():
            heads = [(m, next(self._open(m, name, "all_reduce"), None)) for m in members]
            sizes = {None if head is None else self.ranks[m].calls[head].size for m, head in heads}
            if len(sizes) == 1 and None not in sizes:
                yield self._match, [(m, head, None) for m, head in heads]
            for sender in members:
                yield from self._deliveries(name, sender)

    def step(self, dice):
        moves = list(self.moves())
        if moves:
            action, *arguments = dice.choice(moves)
            action(*arguments)
        return bool(moves)

    def outcome(self, dice):
        """The model as it stands once nothing more can happen."""
        future = copy.deepcopy(self)
        while future.step(dice):
            continue
        return future

    def waiting(self):
        return {rank for rank, state in enumerate(self.ranks) if state.waits_for is not None}

    def calls_differ(self):
        for name, members in self.groups.items():
            sizes = [[op.size for op in self._collectives(m, name)] for m in members]
            if any(
                a != b for one in sizes for other in sizes for a, b in zip(one, other, strict=False)
            ):
                return True
        return False

    def reports(self):
        return {rank: self._report(rank) for rank in range(len(self.ranks))}

    def _collectives(self, rank, group):
        return [op for op in self.ranks[rank].calls if (op.name, op.group) == ("all_reduce", group)]

    def _open(self, rank, group, name):
        state = self.ranks[rank]
        for index, op in enumerate(state.calls):
            if (op.group, op.name) == (group, name) and index not in state.done | state.matched:
                yield index

    def _deliveries(self, group, sender):
        seen = set()
        for index in self._open(sender, group, "send"):
            send = self.ranks[sender].calls[index]
            if (send.peer, send.tag) not in seen:
                seen.add((send.peer, send.tag))
                for other in self._open(send.peer, group, "recv"):
                    receive = self.ranks[send.peer].calls[other]
                    if receive.tag == send.tag and receive.peer in (sender, None):
                        yield self._match, [(sender, index, send.peer), (send.peer, other, sender)]
                        break

    def _match(self, parties):
        for rank, index, peer in parties:
            self.ranks[rank].matched[index] = peer

    def _notice(self, rank, index):
        state = self.ranks[rank]
        state.done[index] = state.matched.pop(index)
        if state.waits_for == index:
            state.waits_for = None

    def _advance(self, rank):
        state = self.ranks[rank]
        op = state.program.pop(0) if state.program else None
        if op is None or op.name == "raise":
            state.ending = "ok" if op is None else "raised"
        elif op.name == "wait":
            if state.unawaited and (index := state.unawaited.pop(0)) not in state.done:
                state.waits_for = index
        else:
            state.calls.append(op)
            if op.blocking:
                state.waits_for = len(state.calls) - 1
            else:
                state.unawaited.append(len(state.calls) - 1)

    def _report(self, rank):
        state, groups, wait = self.ranks[rank], {}, None
        for name, members in self.groups.items():
            if rank not in members:
                continue
            entries, transfers, digest = {}, [], 0
            tallies = {"send": {}, "recv": {}}
            for index, op in enumerate(state.calls):
                if op.group != name:
                    continue
                signature = Signature(op.name, "float32", ((op.size,),))
                if op.name == "all_reduce":
                    digest, seq = digest * 31 + op.size, len(entries) + 1
                    entry = entries[seq] = Entry(name, seq, digest, signature)
                else:
                    entry = Entry(name, 0, 1, signature, peer=op.peer, tag=op.tag)
                    if index in state.done:
                        number = tallies[op.name].get(state.done[index], Tally()).number + 1
                        tallies[op.name][state.done[index]] = Tally(number, number, entry)
                    else:
                        transfers.append(entry)
                wait = entry if index == state.waits_for else wait
            issued = len(entries)
            groups[name] = GroupReport(
                members, issued, issued, 0, entries, tuple(transfers), *tallies.values()
            )
        return Report(rank, ending=state.ending, groups=groups, wait=wait)
