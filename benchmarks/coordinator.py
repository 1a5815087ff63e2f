"""The coordinator's costs: python -m benchmarks.coordinator [--peer PYTHON]

PYTHON has another version of nbdist installed. The two take turns, each in a real kernel.
"""

import argparse
import io
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, redirect_stdout, suppress
from pathlib import Path

import psutil

import nbdist
from benchmarks import notebook, spmd
from benchmarks.notebook import Ours, timed
from nbdist.protocol import registry
from tests.support.kernel import Kernel

SLACK = 1.05  # No worse, within the noise of a shared machine.
CELLS, WARM_UP_CELLS = 10_000, 2000
FAULTS = {
    "a rank raises": "raise ValueError",
    "a rank skips a call": "pass",
    "a rank is killed": "os.kill(os.getpid(), 9)",
}
# The ranks report on the clock's beat, so each turn puts the fault at another point of it.
FAULT_CELL = """%%distributed
import os, time
if rank:
    time.sleep(0.2 + ({phase} - time.time()) % 0.1)
    with open("fault", "w") as file: file.write(str(time.time()))
    {fault}
else:
    dist.barrier()"""

JOB = """%%distributed --background
import time
model = torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(20)))
model = torch.nn.parallel.DistributedDataParallel(model)
opt = torch.optim.SGD(model.parameters(), 0.01)
while True:
    model(torch.ones(8)).sum().backward()
    time.sleep(0.01)
    opt.step()"""


def in_turns(subjects: list, turns: int, measure: Callable[..., float]) -> list[float]:
    """Each one's median. `measure` takes the subject and the turn's number."""
    found: list[list[float]] = [[] for _ in subjects]
    for turn in range(turns):
        for index in (0, 1) if turn % 2 else (1, 0):
            found[index].append(measure(subjects[index], turn))
    return [statistics.median(own) for own in found]


def beside(peer: str, folder: Path) -> Iterator[list[str]]:
    def row(work: str, ours: float, theirs: float, show: Callable = spmd.time_text) -> list[str]:
        holds = spmd.met(ours <= SLACK * theirs)
        return [work, show(ours), show(theirs), f"{ours / theirs:.2f}x", f"≤ {SLACK}x", holds]

    def cold_start(python: str | None, turn: int) -> float:
        with Kernel(folder, load=False, python=python) as kernel:
            seconds = timed(lambda: Ours(kernel).start(2))
            Ours(kernel).stop()
        return seconds

    def to_message(tool: Ours, turn: int) -> float:
        cell = tool.kernel.run(FAULT_CELL.format(fault=fault, phase=turn / 100))
        assert cell.status == "error"
        return time.time() - float((folder / "fault").read_text())

    def memory(tool: Ours, turn: int) -> float:
        kernel = psutil.Process(tool.kernel.pid)
        return sum(p.memory_full_info().pss for p in (kernel, *kernel.children(recursive=True)))

    yield row("Cold start to the first all_reduce", *in_turns([None, peer], 5, cold_start))
    with ExitStack() as stack:
        kernels = [Kernel(folder, load=False, python=python) for python in (None, peer)]
        tools = [Ours(stack.enter_context(kernel)) for kernel in kernels]
        for tool in tools:
            tool.start(2)
        yield row("Restart", *in_turns(tools, 30, lambda t, _: timed(lambda: t.restart(2))))
        empty = in_turns(tools, 300, lambda t, _: timed(lambda: t.kernel.ok(t.cell + "pass")))
        yield row("Empty cell", *empty)
        yield row("A print's delay", *in_turns(tools, 15, lambda t, _: notebook.print_delay(t)))
        for name, fault in FAULTS.items():  # noqa: B007
            yield row(f"Fault to message: {name}", *in_turns(tools, 40, to_message))
        for tool in tools:
            tool.kernel.ok(JOB)
        yield row(
            "A visit",
            *in_turns(tools, 100, lambda t, _: timed(lambda: t.kernel.ok(t.cell + "pass"))),
        )
        for tool in tools:
            tool.kernel.ok("%dist cancel")
            tool.restart(4)
        time.sleep(3)
        work = "Memory (PSS) of the kernel and 4 idle ranks, in all"
        yield row(work, *in_turns(tools, 3, memory), lambda size: f"{size / 2**20:.0f} MiB")
        for tool in tools:
            tool.stop()


def alone(folder: Path) -> Iterator[list[str]]:
    def attach(_: int) -> float:
        with Kernel(folder) as kernel:
            return timed(lambda: kernel.ok(f"%dist attach {name}"))

    def resident() -> int:
        return psutil.Process(record.pid).memory_info().rss

    name = f"benchmark-{folder.name}"
    cluster = nbdist.start(2, device="cpu", name=name)
    try:
        seconds = statistics.median(map(attach, range(5)))
        work = "`%dist attach` in a new kernel, with its dashboard"
        yield [work, spmd.time_text(seconds), "", "", "< 500 ms", spmd.met(seconds < 0.5)]
        record = registry.read(registry.folder_of(name))
        assert record is not None
        run_cells(cluster, WARM_UP_CELLS)  # Until the history and the kept output are full.
        before = resident()
        run_cells(cluster, CELLS)
        sizes = [f"{size / 2**20:.1f} MiB" for size in (resident(), before)]
        flat = spmd.met(resident() - before < 2**20)
        work = f"The coordinator's memory after {CELLS:,} more cells"
        yield [work, sizes[0], f"before, {sizes[1]}", "", "flat (< 1 MiB more)", flat]
    finally:
        cluster.stop()


def run_cells(cluster: nbdist.Cluster, count: int) -> None:
    """Each prints, and one in a hundred fails."""
    with redirect_stdout(io.StringIO()):
        for number in range(count):
            with suppress(nbdist.RankError):
                cluster.run(f"print(rank, {number}); assert {number} % 100; dist.barrier();")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer", metavar="PYTHON", help="compare with it, instead of the rest")
    peer = parser.parse_args().peer
    with tempfile.TemporaryDirectory() as scratch:
        spmd.print_table(beside(peer, Path(scratch)) if peer else alone(Path(scratch)))
