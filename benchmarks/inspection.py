"""What `%dist show` and `%dist memory` cost, from the request to the finished picture.

Run `python -m benchmarks.inspection`, or name parts: show, memory, and growth, which needs 11 GiB.
"""

import json
import os
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import nbdist
from benchmarks.spmd import met, print_table, time_text
from nbdist.client import inspection
from nbdist.client.cluster import Cluster
from nbdist.client.observer import Observer
from nbdist.client.views.show import memory as memory_picture
from nbdist.client.views.show import value

Rows = Iterator[list[str]]
TURNS = 5
LINEAR = 12  # Times as long, at ten times the size.

# 64 layers make 1 GiB.
MODEL = """model = None
torch.manual_seed(0)
model = torch.nn.Sequential(*(torch.nn.Linear(2048, 2048, device="meta") for _ in range({})))
model.to_empty(device="cpu").requires_grad_(False)
values = torch.randn(2048 * 2048)
for each in model.parameters():
    each.view(-1).copy_(values[: each.numel()])"""
CLONE = "len([each.clone() for each in model.parameters()]);"
TENSORS = (
    "hoard = None\nhoard = [{{'x': torch.ones(4), 'y': torch.ones(4)}} for _ in range({} // 2)]"
)
PEAKS = """import gc, timeit
from nbdist.rank.inspect.peaks import Peaks
(peaks,) = [each for each in gc.get_objects() if type(each) is Peaks]
def measure():
    with peaks.cell(0):
        pass
cost = lambda: sorted(timeit.repeat(measure, number=1, repeat=51))[25]"""


def peak_rise(cluster: Cluster, action: Callable[[], object]) -> int:
    """Give how far an action raises a rank's resident memory. A cell would reset the peak."""

    def peak(folder: Path) -> int:
        lines = (folder / "status").read_text().splitlines()
        return next(int(line.split()[1]) * 1024 for line in lines if line.startswith("VmHWM"))

    folders = [Path(f"/proc/{pid}") for pid in cluster.call(os.getpid)]
    for folder in folders:
        (folder / "clear_refs").write_text("5")  # The peak starts again from what is resident now.
    before = list(map(peak, folders))
    action()
    return max(peak(folder) - earlier for folder, earlier in zip(folders, before, strict=True))


def shown(cluster: Cluster) -> str:
    session = cluster._session
    page = value.document(inspection.show(session, "model", range(session.size), Observer()))
    return json.dumps([page.html(), page.text()])


def listed(cluster: Cluster) -> str:
    session = cluster._session
    return memory_picture.document(
        inspection.memory(session, range(session.size), Observer())
    ).html()


def medians(*actions: Callable[[], object], turns: int = TURNS) -> list[float]:
    def timed(action: Callable[[], object]) -> float:
        began = time.perf_counter()
        action()
        return time.perf_counter() - began

    rounds = [[timed(action) for action in actions] for _ in range(turns)]
    return [statistics.median(times) for times in zip(*rounds, strict=True)]


def show() -> Rows:
    with nbdist.start(2, device="cpu") as cluster:
        cluster.run(MODEL.format(64))
        for work, change in (("alike", ""), ("all different", "each.add_(rank)")):
            cluster.run(f"for each in model.parameters(): {change or 'pass'}")
            extra = peak_rise(cluster, lambda: shown(cluster)) / 2**30
            size = len(shown(cluster))
            ours, peer = medians(lambda: shown(cluster), lambda: cluster.run(CLONE))
            sides = time_text(ours), f"clone {time_text(peer)}", f"{ours / peer:.2f}x"
            yield [f"`show` of 1 GiB a rank, {work}", *sides, "≤ 3x", met(ours <= 3 * peer)]
            sides = f"{extra * 1024:.1f} MiB", "the model 1 GiB", f"{extra:.1%}"
            yield ["Its peak memory on a rank", *sides, "< 5%", met(extra < 0.05)]
            yield ["Its output", f"{size / 1000:.1f} kB", "", "", "< 100 kB", met(size < 100_000)]


def memory() -> Rows:
    with nbdist.start(2, device="cpu") as cluster:
        cluster.run(TENSORS.format(100_000))
        (few,) = medians(lambda: listed(cluster))
        yield ["`memory`, 100,000 tensors a rank", time_text(few), "", "", "< 1 s", met(few < 1)]
        cluster.run(TENSORS.format(1_000_000))
        (many,) = medians(lambda: listed(cluster), turns=3)
        yield _growth("`memory`, a million", many, "100,000", few)


def peaks() -> Rows:
    """Time what a cell pays for its peak, on the rank, in turns with whole empty cells."""
    with nbdist.start(2) as cluster:
        cluster.run(PEAKS)
        rounds = []
        for _ in range(TURNS):
            (cell,) = medians(lambda: cluster.run("pass"), turns=50)
            rounds.append((cell, max(cluster.pull("t=cost()"))))
    cell, ours = map(statistics.median, zip(*rounds, strict=True))
    sides = time_text(ours), f"an empty cell {time_text(cell)}", f"{ours / cell:.1%}"
    yield ["Measuring a cell's peak", *sides, "< 5%", met(ours < 0.05 * cell)]


def growth() -> Rows:
    with nbdist.start(1, device="cpu", env={"OMP_NUM_THREADS": "1"}) as cluster:
        times = []
        for layers in (64, 640):
            cluster.run(MODEL.format(layers))
            times += medians(lambda: shown(cluster), turns=3)
    yield _growth("`show` of 10 GiB, one rank", times[1], "1 GiB", times[0])


def _growth(work: str, large: float, peer: str, small: float) -> list[str]:
    sides = time_text(large), f"{peer} {time_text(small)}", f"{large / small:.1f}x"
    return [work, *sides, f"≤ {LINEAR}x", met(large <= LINEAR * small)]


if __name__ == "__main__":
    parts = {part.__name__: part for part in (show, memory, peaks, growth)}
    if unknown := set(sys.argv[1:]) - parts.keys():
        sys.exit(f"There is no part {min(unknown)!r}. Choose from {', '.join(parts)}.")
    print_table(
        row for name in sys.argv[1:] or ["show", "memory", "peaks"] for row in parts[name]()
    )
