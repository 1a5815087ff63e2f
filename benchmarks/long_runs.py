"""What snapshots, restarts, logging and visits cost: python -m benchmarks.long_runs [chart]"""

import os
import signal
import statistics
import sys
import tempfile
import time
from pathlib import Path

import nbdist
from nbdist.client import jobs
from nbdist.client.observer import Observer
from nbdist.protocol import keeping
from tests.long_runs.support import bytes_held

RANKS, REPEATS = 2, 9
# Weights and Adam's two moments make up the state. The loop's own steps take almost no time.
SETUP = """
import time
began = time.time()
from torch.distributed.fsdp import fully_shard
layers = [torch.nn.Linear(1024, 1024, bias=False) for _ in range({layers})]
model = fully_shard(torch.nn.Sequential(*layers))
opt, step = torch.optim.Adam(model.parameters()), 0
set_up_seconds = time.time() - began
"""
FILL = """
for parameter in model.parameters():
    parameter.grad = torch.ones_like(parameter)
opt.step(); opt.zero_grad()
"""
LOOP = """
begun, gaps, last = time.time(), [], time.perf_counter()
while True:
    time.sleep(0.001)
    step += 1
    nbdist.safe_point()
    now = time.perf_counter()
    gaps.append(now - last); last = now
"""
CLONE = """
tensors = [*model.parameters(), *(t for s in opt.state.values() for t in s.values() if t.dim())]
local = [each.detach().to_local() for each in tensors]
nbytes = sum(each.nbytes for each in local)
dist.barrier(); began = time.perf_counter()
copies = [each.clone() for each in local]
clone_seconds = time.perf_counter() - began
del copies, local, tensors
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


def snapshots(layers: int) -> None:
    with nbdist.start(n=RANKS, device="cpu") as cluster:
        session, quiet = cluster._session, Observer()
        session.run_cell(SETUP.format(layers=layers), range(RANKS), quiet, setup=True)
        cluster.run(FILL)

        def snapshot() -> None:
            jobs.snapshot(session, ["model", "opt", "step"], None, None, False, quiet)

        began = time.perf_counter()
        snapshot()
        first = time.perf_counter() - began
        loop = session.cell(LOOP, range(RANKS), background=True, restarts=REPEATS)
        job = jobs.start(session, loop, quiet, lambda error: None)
        pauses, clones = [], []
        for _ in range(REPEATS):
            pauses.append(pause_for(cluster, snapshot))
            cluster.run(CLONE)
            clones.append(max(cluster.pull("clone_seconds")))
        visits = [pause_for(cluster, lambda: cluster.run("pass")) for _ in range(REPEATS)]
        nbytes = sum(cluster.pull("nbytes"))
        held = bytes_held(keeping.read_note(session._found.folder)[0])

        recoveries = []
        for repeat in range(REPEATS):
            killed = time.time()
            os.kill(cluster.status()[repeat % RANKS].pid, signal.SIGKILL)
            while session.cluster_status().background.restarts <= repeat:
                time.sleep(0.01)
            begun, own = (max(cluster.pull(name)) for name in ("begun", "set_up_seconds"))
            recoveries.append(begun - killed - own)
        job.cancel()

    ratio = statistics.median(pauses) / statistics.median(clones)
    print(f"{nbytes / 2**20:.0f} MiB of state on {RANKS} ranks")
    print(f"  a snapshot's pause   {spread(pauses)}, {ratio:.2f} times a clone's {spread(clones)}")
    print(f"  the first snapshot   {1e3 * first:.0f} ms, which allocates")
    print(f"  memory held          {held / nbytes:.3f} copies")
    print(f"  an empty visit       {spread(visits)}")
    print(f"  kill -9 to the loop  {spread(recoveries)} beyond the set-up's own time")


def logging() -> None:
    with nbdist.start(n=1, device="cpu") as cluster:
        cluster.run(LOG)
        for what, (median, mean) in zip(
            ("a float", "a tensor"), cluster.pull("costs", 0), strict=True
        ):
            print(f"nbdist.log of {what}: {1e6 * median:.1f} µs, or {1e6 * mean:.1f} with sending")


def chart() -> None:
    from playwright.sync_api import expect

    from tests.display.lab import Lab

    toggle = """box => { const began = performance.now(); box.click();
        return new Promise(go => requestAnimationFrame(() => go(performance.now() - began))) }"""
    for points in (10**5, 10**6):
        with tempfile.TemporaryDirectory() as folder, Lab(Path(folder)) as lab:
            lab.create("chart.ipynb")
            lab.run(f"%load_ext nbdist\n%dist start -n {RANKS} --device cpu")
            steps = points // RANKS
            cell = lab.run(
                f"%%distributed\nfor i in range({steps}): nbdist.log(i, x=i * 7919 % 1009)"
            )
            expect(cell.locator(".js-plotly-plot")).to_be_visible()
            expect(cell).to_contain_text(f"at step {steps - 1:,}")
            box = cell.get_by_label("a line per rank")
            redraws = [box.evaluate(toggle) / 1e3 for _ in range(REPEATS)]
            print(f"The chart of {points:,} points, from a click to its frame: {spread(redraws)}")


if __name__ == "__main__":
    if sys.argv[1:] == ["chart"]:
        chart()
    else:
        for layers in (9, 86):
            snapshots(layers)
        logging()
