"""What the dashboard and the timeline cost, in a real kernel and a real browser.

Run `python -m benchmarks.display`, or name parts: dashboard, tracing, timeline, ranks.
"""

import itertools
import json
import math
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import psutil

import nbdist
from benchmarks.spmd import met, print_table, time_text
from nbdist.client.observer import Observer
from nbdist.client.views.dashboard import page
from nbdist.client.views.dashboard.scene import Watch
from nbdist.coordinator.cluster import status
from tests.display import samples
from tests.support.kernel import Kernel

Rows = Iterator[list[str]]
TRACING_ROUNDS = 100

# A small model, so that a step is short and any overhead shows.
TRAINING = """%%distributed
import time
from torch import nn
layers = nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 10)
model = nn.parallel.DistributedDataParallel(nn.Sequential(*layers))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
inputs, labels = torch.randn(64, 64), torch.randint(10, (64,))
def train(steps):
    dist.barrier()
    began = time.perf_counter()
    for _ in range(steps):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(inputs), labels).backward()
        optimizer.step()
    return (time.perf_counter() - began) / steps
train(200);
"""
# The same ranks serve both sides, since two sets of processes differ by more than 1%.
DASHBOARD_OFF = "dashboard._feed._lock.acquire(); dashboard.strip._AFTER_SECONDS = 1e9"
DASHBOARD_ON = "dashboard._feed._lock.release(); dashboard.strip._AFTER_SECONDS = 1.0"

# Each step waits for the frame that it asked for to be painted.
FRAMES = """async canvas => {
    const box = canvas.getBoundingClientRect(), times = [];
    for (let step = 0; step < 60; step++) {
        const at = { clientX: box.left + 100 + 9 * step, clientY: box.top + 34, cancelable: true };
        const zoom = { ...at, ctrlKey: true, deltaY: 30 * (step < 30 ? -1 : 1) };
        const began = performance.now();
        canvas.dispatchEvent(new WheelEvent("wheel", zoom));
        canvas.dispatchEvent(new PointerEvent("pointermove", at));
        await new Promise(done => requestAnimationFrame(() => setTimeout(done)));
        times.push((performance.now() - began) / 1000);
    }
    return times;
}"""


def step_time(kernel: Kernel, steps: int) -> float:
    cell = kernel.ok(f"%%distributed\nspent = train({steps})\nif rank == 0: print(spent)")
    return float(cell.text.split()[1])


def trainer(folder: Path) -> Kernel:
    kernel = Kernel(folder)
    kernel.ok("%dist start -n 2\nfrom nbdist.notebook.display import dashboard")
    kernel.ok(TRAINING)
    return kernel


def slowdown(
    work: str, on: Callable[[], float], off: Callable[[], float], turns: int, most: float
) -> list[str]:
    """The median of paired turns, whose order alternates."""
    pairs = [(on(), off()) if turn % 2 else (off(), on())[::-1] for turn in range(turns)]
    low, ratio, high = statistics.quantiles([ours / peer for ours, peer in pairs])
    ours, peer = (f"{statistics.median(side) * 1e6:.0f} µs" for side in zip(*pairs, strict=True))
    spread = f"{ratio - 1:+.1%} (quartiles {low - 1:+.1%}, {high - 1:+.1%})"
    return [work, ours, f"without {peer}", spread, f"< {most:.0%}", met(ratio < 1 + most)]


def dashboard(folder: Path) -> Rows:
    with trainer(folder) as kernel:
        steps = round(2.2 / step_time(kernel, 300))  # Long enough for the strip and the stacks.
        process, cpu = psutil.Process(kernel.pid), {True: [], False: []}

        def measured(on: bool, action: Callable[[], float]) -> float:
            kernel.ok("" if on else DASHBOARD_OFF)
            used, began = sum(process.cpu_times()[:2]), time.monotonic()
            result = action()
            cpu[on].append((sum(process.cpu_times()[:2]) - used) / (time.monotonic() - began))
            kernel.ok("" if on else DASHBOARD_ON)
            return result

        def cpu_row(work: str, most: float) -> list[str]:
            on, off = (statistics.mean(cpu[side]) for side in (True, False))
            cpu.update({True: [], False: []})
            sides = f"{on:.1%} of a core", f"without {off:.1%}", f"{on - off:+.1%}"
            return [work, *sides, f"< {most:.0%}", met(on - off < most)]

        yield slowdown(
            "DDP step, dashboard on",
            lambda: measured(True, lambda: step_time(kernel, steps)),
            lambda: measured(False, lambda: step_time(kernel, steps)),
            60,
            0.01,
        )
        yield cpu_row("Kernel's CPU meanwhile", 0.01)
        for on in (True, False):
            measured(on, lambda: time.sleep(3) or 0)
        yield cpu_row("Kernel's CPU, ranks idle", 0.01)


def tracing(folder: Path) -> Rows:
    """A machine's speed drifts over seconds, so the turns are short and many."""
    with nbdist.start(2, device="cpu") as cluster:
        cluster.run(TRAINING.partition("\n")[2] + "times = []")
        orders = list(itertools.permutations(range(3))) * TRACING_ROUNDS
        for side in itertools.chain(*orders):  # Traced, untraced, and untraced again as a control.
            code = f"train(10); times.append(({side}, train(10)))"
            cluster._session.run_cell(code, range(2), Observer(), trace=side == 0)
        times = cluster.pull("times", rank=0)
    traced, plain, control = ([t for each, t in times if each == side] for side in range(3))
    for work, own in (("DDP step, --trace", traced), ("The same untraced, as a control", control)):
        ratios = sorted(ours / peer - 1 for ours, peer in zip(own, plain, strict=True))
        middle, reach = len(ratios) // 2, math.ceil(0.98 * len(ratios) ** 0.5)  # The sign test's.
        low, high = ratios[middle - reach], ratios[middle + reach]
        ours, peer = (f"{statistics.median(side) * 1e6:.0f} µs" for side in (own, plain))
        spread = f"{ratios[middle]:+.1%} (95%: {low:+.1%} to {high:+.1%})"
        verdict = ["< 5%", met(high < 0.05)] if own is traced else ["", ""]
        yield [work, ours, f"without {peer}", spread, *verdict]


def timeline(folder: Path) -> Rows:
    from tests.display.lab import Lab

    found = []
    with Lab(folder) as lab:
        lab.create("timeline.ipynb")
        lab.run("%load_ext nbdist\n%dist start -n 2")
        for calls in (1000, 100_000):
            loop = f"x = torch.ones(64)\nfor _ in range({calls}): dist.broadcast(x, 0)"
            lab.run(f"%%distributed --trace\n{loop}").locator("canvas[aria-label]").wait_for()
            began = time.perf_counter()
            canvas = lab.begin("%dist timeline").locator("canvas[aria-label]")
            canvas.wait_for()
            drawn = time.perf_counter() - began
            frame = statistics.quantiles(canvas.evaluate(FRAMES), n=20)[-1]
            lab.save()
            cells = json.loads((folder / "timeline.ipynb").read_text())["cells"]
            found.append((frame, drawn, len(json.dumps(cells[-1]["outputs"]))))
    for work, show, most, few, many in zip(
        ("zoom and hover, 95th percentile", "from asking to drawn", "saved in the notebook"),
        (time_text, lambda seconds: f"{seconds:.2f} s", lambda size: f"{size / 1000:.0f} kB"),
        (0.1, 5, 100_000),
        *found,
        strict=True,
    ):
        sides = show(many), f"1,000 calls {show(few)}", f"{many / few:.1f}x"
        yield [f"Timeline of 100,000 calls: {work}", *sides, f"< {show(most)}", met(many < most)]


def ranks(folder: Path) -> Rows:
    """Half of the ranks wait for the other half, which is where a quadratic cost would hide."""

    def refresh(size: int) -> float:
        cluster, watch, times = samples.cluster(size, range(0, size, 2)), Watch(), []
        for _ in range(15):
            began = time.perf_counter()
            scene = watch.sample(status.of(cluster))
            page.document(scene, "now").text()
            times.append(time.perf_counter() - began)
        return statistics.median(times)

    few, many = refresh(256), refresh(1024)
    sides = time_text(many), f"256 ranks {time_text(few)}", f"{many / few:.1f}x"
    yield ["Dashboard refresh, 1,024 simulated ranks", *sides, "≤ 4x", met(many <= 4 * few)]


if __name__ == "__main__":
    parts = {part.__name__: part for part in (dashboard, tracing, timeline, ranks)}
    if unknown := set(sys.argv[1:]) - parts.keys():
        sys.exit(f"There is no part {min(unknown)!r}. Choose from {', '.join(parts)}.")
    with tempfile.TemporaryDirectory() as folder:
        print_table(row for name in sys.argv[1:] or parts for row in parts[name](Path(folder)))
