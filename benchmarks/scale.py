"""The coordinator's state and the diagnosis, fed simulated ranks: python -m benchmarks.scale"""

import gc
import pickle
import statistics
import time
from collections.abc import Iterator
from dataclasses import replace

from benchmarks import spmd
from nbdist import gc_pause
from nbdist.coordinator.placement import Place
from nbdist.coordinator.state import ClusterState
from nbdist.diagnostics import diagnosis
from nbdist.diagnostics.explain import Explainer
from nbdist.diagnostics.outcome import Outcome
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


def seconds_to_verdict(fault: str, size: int) -> float:
    """From a round of reports, as bytes, to the message."""
    cluster, times = ClusterState(time), []
    places = [Place(rank, "agent", "host", 0, "cpu", 1, {}) for rank in range(size)]
    engines = [rank.engine for rank in cluster.add_ranks(places, "a benchmark")]
    for serial in range(1, ROUNDS + 1):
        wire = [pickle.dumps(replace(report(fault, r, size), serial=serial)) for r in range(size)]
        began = time.perf_counter()
        with gc_pause.paused():  # As in the coordinator's loop. What that puts off is timed too.
            for engine, data in zip(engines, wire, strict=True):
                cluster.receive(engine, pickle.loads(data))
            reports = {rank.rank: rank.report for rank in cluster.ranks}
            verdict = diagnosis.diagnose(reports)
            assert verdict is not None and verdict.kind == fault
            Explainer().error(Outcome(0, range(size), {}, {}, reports, verdict))
        gc.collect(0)
        times.append(time.perf_counter() - began)
    return statistics.median(times)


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
