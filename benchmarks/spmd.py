"""Ranks without a notebook, and timing that they agree on, for the transports' benchmarks."""

import json
import os
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable, Iterable, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.multiprocessing

from nbdist.group import torch_internals, world
from nbdist.group.transports import native

CPU = torch.device("cpu")


def launch(function: Callable[..., Any], size: int, *args: Any) -> Any:
    """Run `function(store, rank, size, *args)` in forked ranks. Gives rank 0's result."""
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.start_processes(
            run_rank, (size, folder, function, args), size, start_method="fork"
        )
        return result_in(folder)


def run_rank(rank: int, size: int, folder: str, function: Callable[..., Any], args: Any) -> None:
    warnings.simplefilter("ignore", FutureWarning)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    result = function(dist.FileStore(f"{folder}/store", -1), rank, size, *args)
    if rank == 0:
        Path(folder, "result").write_text(json.dumps(result))


def result_in(folder: str) -> Any:
    return json.loads(Path(folder, "result").read_text())


def join_native(store: dist.Store, rank: int, size: int, device: torch.device = CPU) -> None:
    for transport in world.join(store, rank, size, "native", device).transports():
        if transport.name != "native" or transport.note:
            raise SystemExit(f"The extension is not in use: {transport.note or native.missing()}")


def stock_gloo(store: dist.Store, rank: int, size: int, device: str = "cpu") -> Any:
    """torch's own gloo group, with nothing of ours in its path."""
    store = dist.PrefixStore("stock", store)
    backend = dist.ProcessGroupGloo(store, rank, size, timedelta(seconds=60))
    return torch_internals.stock_group(store, backend, "gloo", device)


def race(
    contenders: dict[str, Callable[[], Any]], seconds: float = 0.03, turns: int = 5
) -> dict[str, float]:
    """Seconds per call, on the slowest rank: the median of turns that the contenders take."""

    def timed(action: Callable[[], Any], repeats: int) -> float:
        settle()
        dist.barrier()
        began = time.perf_counter()
        for _ in range(repeats):
            action()
        settle()
        spent = torch.tensor((time.perf_counter() - began) / repeats)
        dist.all_reduce(spent, dist.ReduceOp.MAX)
        return spent.item()

    def settle() -> None:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()

    repeats = {}
    for name, action in contenders.items():
        action()
        repeats[name] = max(1, round(seconds / timed(action, 2)))
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(turns):
        for name, action in contenders.items():
            times[name].append(timed(action, repeats[name]))
    return {name: statistics.median(each) for name, each in times.items()}


def size_text(nbytes: int) -> str:
    for unit, shift in (("MiB", 20), ("KiB", 10)):
        if nbytes >= 1 << shift:
            return f"{nbytes / (1 << shift):.3g} {unit}"
    return f"{nbytes} B"


def time_text(seconds: float) -> str:
    return f"{seconds * 1e3:.1f} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.1f} µs"


def compared(work: str, ours: float, name: str, theirs: float, target: float | None) -> list[str]:
    """A row for `print_table`. The ratio is our speed over the peer's."""
    ratio = theirs / ours
    verdict = ["", ""] if target is None else [f"≥ {target:g}x", met(ratio >= target)]
    return [work, time_text(ours), f"{name} {time_text(theirs)}", f"{ratio:.2f}x", *verdict]


def met(holds: bool) -> str:
    return "met" if holds else "missed"


def print_table(rows: Iterable[Sequence[str]]) -> None:
    print("| Work | Ours | Peer | Ratio | Target | Result |\n" + "| --- " * 6 + "|")
    for row in rows:
        print(f"| {' | '.join(row)} |", flush=True)
