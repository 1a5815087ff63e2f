"""The coordinator's state machine, fed made-up reports: python -m benchmarks.scale"""

import gc
import pickle
import statistics
import time
from collections.abc import Iterator
from dataclasses import replace

from benchmarks import spmd
from nbdist import gc_pause
from nbdist.coordinator import events
from nbdist.coordinator.cluster.phases import ClusterPhase
from nbdist.coordinator.machine import StateMachine
from nbdist.coordinator.placement import Place
from nbdist.diagnostics import diagnosis
from nbdist.diagnostics.explain import Explainer
from nbdist.diagnostics.outcome import Outcome
from nbdist.protocol import control, requests, tasks
from nbdist.protocol.reports import WORLD, Entry, GroupReport, Report, Signature, Site, cell_file

SMALL, LARGE = 128, 1024
ROUNDS, GROWTH_SLACK = 15, 2
SITE = Site(cell_file(1), 3, "<module>", "dist.all_reduce(x)")


def group(name: str, ranks: range, issued: int, digest: int = 0) -> GroupReport:
    """As the ledger reports it for the extension or gloo."""
    signature = Signature("all_reduce", "float32", ((4 + digest,),))
    entries = {issued: Entry(name, issued, issued + digest, signature, SITE)}
    return GroupReport(ranks, issued, issued, issued, entries)


def report(fault: str, rank: int, size: int) -> Report:
    """A rank in the world group and in two groups of a mesh that is eight wide."""
    odd, row = rank == size - 1, rank // 8 * 8
    issued = 99 if fault == "cycle" or (odd and fault == "missing") else 100
    groups = {
        WORLD: group(WORLD, range(size), issued, odd and fault == "differ"),
        f"row{row}": group(f"row{row}", range(row, row + 8), 50),
        f"column{rank % 8}": group(f"column{rank % 8}", range(rank % 8, size, 8), 50),
    }
    if odd and fault == "missing":
        return Report(rank, 1, ending="ok", groups=groups)
    wait = groups[WORLD].entries[issued]
    if fault == "cycle":
        wait = Entry(WORLD, 0, 1, Signature("recv"), SITE, peer=(rank + 1) % size)
        groups[WORLD] = GroupReport(range(size), transfers=(wait,))
    return Report(rank, 1, groups=groups, wait=wait)


def running_a_cell(size: int) -> StateMachine:
    machine = StateMachine("benchmark", False, time)
    cluster = machine.cluster
    cluster.phase = ClusterPhase.READY
    places = [Place(rank, "agent", "host", 0, "cpu", 1, {}) for rank in range(size)]
    for rank in cluster.add_ranks(places, "a benchmark"):
        machine.handle(events.FromHost(rank.engine, tasks.Pong()))
    run = requests.Run(dict.fromkeys(range(size), tasks.RunCell("", 1)), size)
    machine.handle(events.FromClient("client", 1, requests.Submit(run)))
    return machine


def whole_verdict(fault: str, size: int) -> float:
    """From the first round of reports as bytes, through the probe's answers, to the message."""
    machine = running_a_cell(size)
    cluster = machine.cluster
    first = [replace(report(fault, rank, size), task=1) for rank in range(size)]
    rounds = [first, [control.Unchanged(probe=1, serial=1)] * size]
    wires = [[pickle.dumps(message) for message in each] for each in rounds]
    engines = [rank.engine for rank in cluster.ranks]
    expected = diagnosis.diagnose(dict(enumerate(first)))
    del first, rounds
    gc.collect()
    began = time.perf_counter()
    for wire in wires:
        with gc_pause.paused():  # As in the coordinator's loop. What that puts off is timed too.
            arrived = map(events.FromHost, engines, map(pickle.loads, wire))
            for command in machine.handle(*arrived):
                pickle.dumps(command.message if isinstance(command, events.ToHost) else None)
    reports = {rank.rank: rank.report for rank in cluster.ranks}
    Explainer().error(Outcome(1, range(size), {}, {}, reports, expected))
    seconds = time.perf_counter() - began
    assert f"verdict: {fault}" in [event.change for event in cluster.history.events(False)]
    return seconds


def seconds_to_verdict(fault: str, size: int) -> float:
    return statistics.median(whole_verdict(fault, size) for _ in range(ROUNDS))


def rows() -> Iterator[list[str]]:
    for fault in ("missing", "differ", "cycle"):
        small, large = (seconds_to_verdict(fault, size) for size in (SMALL, LARGE))
        holds = large < 0.1 and large / small < GROWTH_SLACK * LARGE / SMALL
        times = spmd.time_text(large), f"{SMALL} ranks {spmd.time_text(small)}"
        target = f"< 100 ms, about {LARGE // SMALL}x"
        yield [
            f"{LARGE:,} ranks, {fault}",
            *times,
            f"{large / small:.1f}x",
            target,
            spmd.met(holds),
        ]


if __name__ == "__main__":
    spmd.print_table(rows())
