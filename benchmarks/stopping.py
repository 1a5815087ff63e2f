"""What safe points cost, and how soon a stop comes: python -m benchmarks.stopping"""

import os
import signal
import statistics
import threading
import time
from collections.abc import Iterator

import nbdist
from benchmarks import spmd

SETUP = """
import statistics, time, tracemalloc
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.optim import optimizer as hooks

layers = [torch.nn.Linear(192, 192) for _ in range(4)]
model, inputs = DDP(torch.nn.Sequential(*layers)), torch.randn(32, 192)
optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)

def train(pause=0):
    optimizer.zero_grad()
    model(inputs).square().mean().backward()
    if pause: time.sleep(pause)
    optimizer.step()

def timed(action, count):
    began = time.perf_counter()
    for _ in range(count):
        action()
    return (time.perf_counter() - began) / count

saved = {}
def safe_points(on):
    "Takes out nbdist's hooks on optimisers, or puts them back."
    for table in (hooks._global_optimizer_pre_hooks, hooks._global_optimizer_post_hooks):
        own = saved.setdefault(id(table), dict(table))
        table.update(own) if on else table.clear()

def passes(on):
    "The same for those that tell a heal which model was in the middle of a pass."
    for name in ("_pre_forward", "_post_forward"):
        own = saved.setdefault(name, getattr(DDP, name))
        setattr(DDP, name, own if on else own.__wrapped__)

pairs = {}
for watch in (safe_points, passes):
    pairs[watch.__name__] = found = []
    for turn in range(600):
        times = {}
        for on in (turn % 2 == 0, turn % 2 == 1):
            watch(on)
            times[on] = timed(train, 4)
        found.append((times[False], times[True] - times[False]))
    watch(True)

tracemalloc.start()
timed(train, 500)
before = tracemalloc.take_snapshot()
timed(train, 3000)
changes = tracemalloc.take_snapshot().compare_to(before, "filename")
grown = sum(c.size_diff for c in changes if "nbdist/engine" in c.traceback[0].filename)
tracemalloc.stop()
"""


def cost(cluster: nbdist.Cluster) -> Iterator[list[str]]:
    cluster.run(SETUP)
    works = "Safe points, in a DDP step", "Following its passes, for a heal"
    for work, pairs in zip(works, cluster.pull("pairs", rank=0).values(), strict=True):
        steps, extras = zip(*pairs, strict=True)
        step, extra = statistics.median(steps), statistics.median(extras)
        # The median of 600 lies between these two with 95% confidence.
        low, high = (sorted(extras)[index] / step for index in (276, 324))
        yield [
            work,
            f"{extra * 1e6:+.1f} µs",
            f"without {spmd.time_text(step)}",
            f"{extra / step:+.2%} ({low:+.2%} to {high:+.2%})",
            "< 1%",
            spmd.met(extra < 0.01 * step),
        ]
    grown = cluster.pull("grown", rank=0)
    yield ["Memory grown over 3,000 steps", f"{grown} B", "", "", "none", spmd.met(grown < 3000)]


def stop(cluster: nbdist.Cluster, pause: float, delay: float) -> float:
    pressed = []

    def press() -> None:
        pressed.append(time.perf_counter())
        os.kill(os.getpid(), signal.SIGINT)

    threading.Timer(delay, press).start()
    try:
        cluster.run(f"while True: train({pause})")
    except KeyboardInterrupt as error:
        if "at a safe point" not in str(error):
            raise
    return time.perf_counter() - pressed[0]


def rows() -> Iterator[list[str]]:
    with nbdist.start(2, device="cpu") as cluster:
        yield from cost(cluster)
        for pause in (0, 0.2):
            cluster.run(f"step = timed(lambda: train({pause}), 3)")
            step = cluster.pull("step", rank=0)
            worst = max(stop(cluster, pause, 0.3 + 0.023 * turn) for turn in range(10))
            most = 2 * step + 0.3
            work = (
                f"From a press to its message, with steps of {spmd.time_text(step)} (worst of 10)"
            )
            target = f"≤ {spmd.time_text(most)}"
            yield [work, spmd.time_text(worst), "", "", target, spmd.met(worst <= most)]


if __name__ == "__main__":
    spmd.print_table(rows())
