"""Statuses and traces of ranks that do not exist, for sizes and devices that a test cannot run."""

from nbdist.coordinator.cluster import status
from nbdist.coordinator.cluster.phases import RankPhase
from nbdist.coordinator.cluster.records import RankState
from nbdist.coordinator.cluster.state import ClusterState
from nbdist.coordinator.placement import Place
from nbdist.protocol.reports import (
    WORLD,
    Entry,
    GroupReport,
    Report,
    Signature,
    Site,
    Span,
    Trace,
    Usage,
    cell_file,
)
from nbdist.protocol.tasks import Configured
from tests.coordinator.fake_cluster import Clock

ALL_REDUCE = Signature("all_reduce", "float32", ((1024,),), "sum")
SITE = Site(cell_file(2), 7, "<module>", "dist.all_reduce(x)")
SLOW_SITE = Site(cell_file(2), 5, "<module>", "batch = load(step)")


def cluster(size, late, waited=3.0):
    """GPU ranks, eight to a host, of which all but the `late` wait in a collective."""
    everyone, late = list(range(size)), set(late)

    def state(rank):
        calls = 40 + (rank not in late)
        report = Report(
            rank,
            task=1,
            groups={WORLD: GroupReport(everyone, calls, calls)},
            wait=None if rank in late else Entry(WORLD, calls, 0, ALL_REDUCE, SITE),
            waited=waited,
            site=SLOW_SITE if rank in late else SITE,
            elapsed=12 + waited,
            usage=Usage(
                calls, calls * 4096, 2**31, 2**34 + rank * 2**24, 3 if rank in late else 99
            ),
        )
        place = Place(
            rank=rank,
            agent="",
            host=f"node{rank // 8}",
            local_rank=rank % 8,
            device=f"cuda:{rank % 8}",
            threads=1,
            env={},
        )
        return RankState(place, "", report, 0, RankPhase.BUSY, rank, True, Configured("nccl"), 1)

    whole = ClusterState(Clock())
    whole.ranks = [state(rank) for rank in everyone]
    return whole


def statuses(size, late, waited=3.0):
    return status.of(cluster(size, late, waited))


def span(start, end, seq=1, signature=ALL_REDUCE, **changes):
    """A blocking call."""
    return Span(WORLD, seq, signature, SITE, 4096, start, end, (start, end))._replace(**changes)


def traces(lanes, end, **groups):
    groups = {WORLD: range(len(lanes))} | groups
    return [Trace(rank, 0.0, end, spans, groups) for rank, spans in enumerate(lanes)]


def loop(size, calls):
    """Rounds of 1 ms, in which the last rank arrives after 0.8 ms and the rest after 0.2 ms."""
    lanes = [
        [
            span((call + (0.8 if rank == size - 1 else 0.2)) / 1000, (call + 1) / 1000, call + 1)
            for call in range(calls)
        ]
        for rank in range(size)
    ]
    return traces(lanes, calls / 1000)
