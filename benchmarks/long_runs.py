"""What visits and logging cost: python -m benchmarks.long_runs"""

import statistics
import time

import nbdist

RANKS, REPEATS = 2, 9
SETUP = """
import time
from torch.distributed.fsdp import fully_shard
layers = [torch.nn.Linear(1024, 1024, bias=False) for _ in range({layers})]
model = fully_shard(torch.nn.Sequential(*layers))
opt, step = torch.optim.Adam(model.parameters()), 0
for parameter in model.parameters():
    parameter.grad = torch.ones_like(parameter)
opt.step(); opt.zero_grad()
"""
LOOP = """
gaps, last = [], time.perf_counter()
while True:
    time.sleep(0.001)
    nbdist.safe_point()
    now = time.perf_counter()
    gaps.append(now - last); last = now
"""
LOG = """
import statistics, time
def per_call(**values):
    times = []
    for _ in range(20):
        began = time.perf_counter()
        for step in range(2000):
            nbdist.log(step=step, **values)
        times.append((time.perf_counter() - began) / 2000)
    return statistics.median(times), statistics.mean(times)
costs = per_call(loss=0.5), per_call(loss=torch.ones((), requires_grad=True) * 2)
"""


def spread(seconds: list[float]) -> str:
    low, middle, high = (1e3 * pick(seconds) for pick in (min, statistics.median, max))
    return f"{middle:.1f} ms ({low:.1f} to {high:.1f})"


def pause_for(cluster: nbdist.Cluster, action) -> float:
    """The longest that the loop stood still for it."""
    cluster.run("gaps.clear()")
    time.sleep(0.1)
    action()
    time.sleep(0.1)
    cluster.run("longest = max(gaps[1:])")
    return max(cluster.pull("longest"))


def visits(layers: int) -> None:
    with nbdist.start(n=RANKS, device="cpu") as cluster:
        cluster.run(SETUP.format(layers=layers))
        job = cluster.submit(LOOP)
        pauses = [pause_for(cluster, lambda: cluster.run("pass")) for _ in range(REPEATS)]
        job.cancel()
    print(f"An empty visit's pause, with {layers} layers: {spread(pauses)}")


def logging() -> None:
    with nbdist.start(n=1, device="cpu") as cluster:
        cluster.run(LOG)
        for what, (median, mean) in zip(
            ("a float", "a tensor"), cluster.pull("costs", 0), strict=True
        ):
            print(f"nbdist.log of {what}: {1e6 * median:.1f} µs, or {1e6 * mean:.1f} with sending")


if __name__ == "__main__":
    for layers in (9, 86):
        visits(layers)
    logging()
