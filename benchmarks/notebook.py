"""From a real kernel, beside stock ipyparallel with gloo: python -m benchmarks.notebook"""

import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import psutil

from benchmarks import spmd
from tests.support.kernel import Kernel

ALL_REDUCE = "dist.all_reduce(torch.ones(1))"
FLOOD = "for n in range(200_000): print(n, {rank})"
STEP = "w = torch.ones(1, requires_grad=True); w.sum().backward(); torch.optim.Adam([w]).step()"
IDLE_SECONDS = 10
SETTLE_SECONDS = 5  # For the fork server to load torch's compiler.


class Ours:
    cell, rank = "%%distributed\n", "rank"

    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel

    def start(self, n: int) -> None:
        self.kernel.ok(f"%load_ext nbdist\n%dist start -n {n} --device cpu")
        self.kernel.ok(self.cell + ALL_REDUCE)

    def restart(self, n: int) -> None:
        self.kernel.ok(f"%dist restart -n {n}")
        self.kernel.ok(self.cell + ALL_REDUCE)

    def stop(self) -> None:
        self.kernel.ok("%dist stop")


class Stock(Ours):
    cell, rank = "%%px\n", "dist.get_rank()"

    def start(self, n: int) -> None:
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            address = f"tcp://127.0.0.1:{probe.getsockname()[1]}"
        self.kernel.ok(
            f"import ipyparallel; cluster = ipyparallel.Cluster(n={n})\n"
            "client = cluster.start_and_connect_sync(activate=True)\n"
            "client[:].scatter('rank', client.ids, flatten=True, block=True)"
        )
        self.kernel.ok(
            f"{self.cell}import torch, torch.distributed as dist\n"
            f"dist.init_process_group('gloo', {address!r}, rank=rank, world_size={n})\n{ALL_REDUCE}"
        )

    def restart(self, n: int) -> None:
        self.stop()
        self.start(n)

    def stop(self) -> None:
        self.kernel.ok("client.close(); cluster.stop_cluster_sync()")


def timed(action: Callable[[], object]) -> float:
    began = time.perf_counter()
    action()
    return time.perf_counter() - began


def median(action: Callable[[], object], times: int) -> float:
    found = [timed(action) for _ in range(times)]
    return spmd.Timing.of(found) if times > 1 else found[0]


def print_delay(tool: Ours) -> float:
    code = "import time; time.sleep(0.2); print('at', time.time(), 'end'); time.sleep(0.4)"
    cell = tool.kernel.begin(tool.cell + code)
    tool.kernel.until(lambda: " end" in cell.text)
    delay = time.time() - min(map(float, (t.split()[0] for t in cell.text.split("at ")[1:])))
    tool.kernel.finish(cell)
    return delay


def measure(kind: type[Ours]) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        env = {"IPYTHONDIR": folder, "GLOO_SOCKET_IFNAME": "lo"}
        with Kernel(Path(folder), env, load=False) as kernel:
            tool = kind(kernel)
            found = {"start": timed(lambda: tool.start(2))}
            time.sleep(SETTLE_SECONDS)
            found["first memory"] = memory(kernel)
            found["empty"] = median(lambda: kernel.ok(tool.cell + "pass"), 200)
            times = 7 if kind is Ours else 1
            found["restart"] = median(lambda: tool.restart(2), times)
            found["step"] = median(lambda: (tool.restart(2), kernel.ok(tool.cell + STEP)), times)
            found["trained memory"] = memory(kernel)
            tool.restart(2)
            found["plain"] = median(lambda: kernel.ok("pass"), 200)
            found["print"] = statistics.median(print_delay(tool) for _ in range(9))
            found["flood"] = median(lambda: kernel.ok(tool.cell + FLOOD.format(rank=tool.rank)), 3)
            tool.restart(4)
            time.sleep(3)
            whole = psutil.Process(kernel.pid)
            cluster = whole.children(recursive=True)
            found["memory"] = memory(kernel)
            before = cpu_seconds([whole, *cluster])
            time.sleep(IDLE_SECONDS)
            found["idle"] = (cpu_seconds([whole, *cluster]) - before) / IDLE_SECONDS
            tool.stop()
    return found


def memory(kernel: Kernel) -> int:
    cluster = psutil.Process(kernel.pid).children(recursive=True)
    return sum(process.memory_full_info().pss for process in cluster)


def cpu_seconds(processes: list[psutil.Process]) -> float:
    return sum(sum(process.cpu_times()[:2]) for process in processes)


def import_seconds() -> float:
    code = "import time; t = time.perf_counter(); import torch; print(time.perf_counter() - t)"
    command = [sys.executable, "-c", code]
    return statistics.median(float(subprocess.check_output(command)) for _ in range(3))


def rows() -> Iterator[list[str]]:
    importing = import_seconds()
    ours, stock = measure(Ours), measure(Stock)

    def versus(work: str, name: str, target: float | None) -> list[str]:
        return spmd.compared(work, ours[name], "ipyparallel", stock[name], target)

    yield versus("Cold start to the first all_reduce", "start", 2.3)
    yield versus("Restart to the first all_reduce", "restart", None)
    yield spmd.compared("The same", ours["restart"], "`import torch`", importing, 2)
    step = versus("Restart to the first optimiser step", "step", None)[:4]
    yield [*step, "< 1 s", spmd.met(ours["step"] < 1)]
    yield versus("Empty cell, dashboard on", "empty", 1)
    yield spmd.compared("The same", ours["empty"], "plain cell", ours["plain"], None)
    delay = versus("A print reaches the notebook", "print", None)[:4]
    yield [*delay, "< 100 ms", spmd.met(ours["print"] < 0.1)]
    yield versus("200,000 lines from each rank", "flood", 1)
    for name, what, target in (
        ("first memory", "the first 2 ranks, idle,", None),
        ("trained memory", "2 restarted ranks that have stepped,", None),
        ("memory", "4 restarted ranks, idle,", 2),
    ):
        sizes = [f"{found[name] / 2**20:.0f} MiB" for found in (ours, stock)]
        ratio = stock[name] / ours[name]
        verdict = [f"≥ {target}x", spmd.met(ratio >= target)] if target else ["", ""]
        work = f"Memory (PSS) of {what} and their supporting processes"
        yield [work, sizes[0], f"ipyparallel {sizes[1]}", f"{ratio:.2f}x", *verdict]
    loads = f"{ours['idle']:.1%}", f"ipyparallel {stock['idle']:.1%}"
    yield ["CPU of 4 idle ranks and the kernel", *loads, "", "< 5%", spmd.met(ours["idle"] < 0.05)]


if __name__ == "__main__":
    os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    spmd.print_table(rows())
