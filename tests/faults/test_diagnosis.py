"""The diagnosis against a model, on random programs both right and wrong."""

import random

from hypothesis import event, given, settings
from hypothesis import strategies as st

from nbdist.diagnostics.damage import broken_groups
from nbdist.diagnostics.diagnosis import diagnose
from nbdist.protocol.reports import Entry, GroupReport, Report, Signature, Tally
from nbdist.protocol.tasks import StateReply
from tests.faults.ledger_model import LedgerModel, Op


def right_programs(dice, any_source):
    """Each rank's part of one global order of events, which cannot deadlock."""
    size = dice.randint(2, 6)
    groups = {"0": tuple(range(size))}
    for name in "12":
        groups[name] = tuple(sorted(dice.sample(range(size), dice.randint(2, size))))
    programs = [[] for _ in range(size)]
    for number in range(dice.randint(1, 10)):
        name = dice.choice(list(groups))
        if dice.random() < 0.5:
            length = dice.randint(1, 2)
            ops = dict.fromkeys(groups[name], Op("all_reduce", name, length))
        else:
            sender, receiver = dice.sample(groups[name], 2)
            anyone = any_source and dice.random() < 0.3
            tag = 2 + number if anyone else dice.randrange(2)
            ops = {
                sender: Op("send", name, peer=receiver, tag=tag),
                receiver: Op("recv", name, peer=None if anyone else sender, tag=tag),
            }
        for rank, op in ops.items():
            programs[rank].append(op._replace(blocking=dice.random() < 0.7))
            programs[rank] += [Op("wait")] * (dice.random() < 0.2)
    return groups, [program + [Op("wait")] * len(program) for program in programs]


def spoil(dice, programs):
    program = dice.choice(programs)
    calls = [index for index, op in enumerate(program) if op.name != "wait"]
    if not calls:
        return
    at, other = dice.choice(calls), dice.choice(calls)
    match dice.choice(["skip", "swap", "swap", "raise", "differ", "repeat"]):
        case "skip":
            del program[at]
        case "swap":
            program[at], program[other] = program[other], program[at]
        case "raise":
            program.insert(at, Op("raise"))
        case "repeat":
            program.insert(at, program[other])
        case "differ":
            program[at] = program[at]._replace(size=3, tag=1)


def broken(reports):
    def calls(report):
        return [
            e for own in report.groups.values() for e in (*own.entries.values(), *own.transfers)
        ]

    return broken_groups(reports, {r: StateReply([], 1, calls(v)) for r, v in reports.items()}, ())


@settings(max_examples=150)
@given(st.integers())
def test_a_right_program_never_gets_a_verdict(seed):
    dice = random.Random(seed)
    model = LedgerModel(*right_programs(dice, any_source=True))
    while model.step(dice):
        assert diagnose(model.reports()) is None
    assert not model.waiting()
    assert not broken(model.reports())


@settings(max_examples=600)
@given(st.integers(), st.integers(1, 3))
def test_no_false_alarm_and_no_missed_deadlock(seed, faults):
    dice = random.Random(seed)
    groups, programs = right_programs(dice, any_source=True)
    for _ in range(faults):
        spoil(dice, programs)
    model, alarmed = LedgerModel(groups, programs), False
    while model.step(dice):
        verdict = diagnose(model.reports())
        if verdict is not None and verdict.kind == "differ":
            assert model.calls_differ()
        elif verdict is not None and not alarmed:
            alarmed, future = True, model.outcome(dice)
            for rank in verdict.calls:
                assert future.ranks[rank].waits_for == model.ranks[rank].waits_for
    verdict = diagnose(model.reports())
    event(verdict.kind if verdict else "harmless")
    assert (verdict is not None) == bool(model.waiting() or model.calls_differ())
    if verdict is not None and verdict.kind == "missing":
        assert all(model.ranks[rank].ending for rank in verdict.ranks)
    if verdict is not None and verdict.kind == "cycle":
        ring = list(verdict.ranks)
        assert all(b in verdict.needs[a] for a, b in zip(ring, ring[1:] + ring[:1], strict=True))


def entry(group, seq, name="all_reduce", **rest):
    return Entry(group, seq, 7, Signature(name), checked=False, **rest)


def test_calls_that_all_have_issued_are_slow_unless_streams_make_a_cycle():
    def rank(number, first, second, second_reached):
        groups = {
            first: GroupReport((0, 1), 1, 1, 1, {1: entry(first, 1)}),
            second: GroupReport((0, 1), 1, second_reached, 1, {1: entry(second, 1)}),
        }
        return Report(number, groups=groups, wait=entry(first, 1))

    assert diagnose({0: rank(0, "a", "b", 0), 1: rank(1, "a", "b", 0)}) is None
    assert diagnose({0: rank(0, "a", "b", 1), 1: rank(1, "b", "a", 1)}) is None
    assert diagnose({0: rank(0, "a", "b", 0), 1: rank(1, "b", "a", 0)}).kind == "cycle"


def test_calls_that_completed_with_no_peer_do_not_pass_for_success():
    silent = Report(1, ending="ok", groups={"0": GroupReport((0, 1))})
    broadcast = GroupReport((0, 1), 1, 1, 1, {1: entry("0", 1, "broadcast")})
    send = GroupReport((0, 1), sent={1: Tally(1, 7, entry("0", 0, "send", peer=1), awaited=1)})
    for group in (broadcast, send):
        verdict = diagnose({0: Report(0, ending="ok", groups={"0": group}), 1: silent})
        assert (verdict.kind, verdict.ranks) == ("missing", [1])
