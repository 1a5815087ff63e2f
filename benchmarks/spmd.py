"""Ranks, with or without a cluster, and timing that they agree on."""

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
    _require_native(world.join(store, rank, size, "native", device).transports())


def in_cells(cluster: Any, function: Callable[..., Any], *args: Any) -> Any:
    """Run it on real ranks, each with one thread, over the extension. Gives rank 0's result."""

    def run() -> Any:
        _require_native(dist.group.WORLD.dispatcher.transports)
        torch.set_num_threads(1)
        return function(*args)

    return cluster.call(run)[0]


def _require_native(transports: Iterable[Any]) -> None:
    for transport in transports:
        if transport.name != "native" or transport.note:
            raise SystemExit(f"The extension is not in use: {transport.note or native.missing()}")


def stock_gloo(store: dist.Store, rank: int, size: int, device: str = "cpu") -> Any:
    """torch's own gloo group, with nothing of ours in its path."""
    store = dist.PrefixStore("stock", store)
    backend = dist.ProcessGroupGloo(store, rank, size, timedelta(seconds=60))
    return torch_internals.stock_group(store, backend, "gloo", device)


class Timing(float):
    """The median of some times. `spread` is half the distance between their quartiles, over it."""

    spread: float

    def __new__(cls, median: float, spread: float) -> "Timing":
        timing = super().__new__(cls, median)
        timing.spread = spread
        return timing

    @staticmethod
    def of(times: Iterable[float]) -> "Timing":
        low, middle, high = statistics.quantiles(times, method="inclusive")
        return Timing(middle, (high - low) / 2 / middle)


def race(
    contenders: dict[str, Callable[[], Any]], seconds: float = 0.03, turns: int = 5
) -> dict[str, Timing]:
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
        repeats[name] = 2
        for share in (0.1, 1):  # Twice, since two calls say little of the quickest.
            repeats[name] = max(1, round(share * seconds / timed(action, repeats[name])))
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(turns):
        for name, action in contenders.items():
            times[name].append(timed(action, repeats[name]))
    return {name: Timing.of(each) for name, each in times.items()}


def size_text(nbytes: int) -> str:
    for unit, shift in (("MiB", 20), ("KiB", 10)):
        if nbytes >= 1 << shift:
            return f"{nbytes / (1 << shift):.3g} {unit}"
    return f"{nbytes} B"


def time_text(seconds: float) -> str:
    digits = 2 if seconds < 1e-5 else 1
    text = f"{seconds * 1e3:.1f} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.{digits}f} µs"
    return f"{text} ±{seconds.spread:.0%}" if isinstance(seconds, Timing) else text


def compared(work: str, ours: float, name: str, theirs: float, target: float | None) -> list[str]:
    """A row for `print_table`. The ratio is our speed over the peer's."""
    ratio = theirs / ours
    verdict = ["", ""] if target is None else [f"≥ {target:g}x", met(ratio >= target)]
    return [work, time_text(ours), f"{name} {time_text(theirs)}", f"{ratio:.2f}x", *verdict]


def at_most(work: str, ours: float, name: str, theirs: float, target: float | None) -> list[str]:
    """As `compared`, but the ratio is our time over the peer's."""
    ratio = ours / theirs
    verdict = ["", ""] if target is None else [f"≤ {target:g}x", met(ratio <= target)]
    times = time_text(ours), f"{name} {time_text(theirs)}"
    return [work, *times, f"{ratio:.2f}x its time", *verdict]


def met(holds: bool) -> str:
    return "met" if holds else "missed"


def print_table(rows: Iterable[Sequence[str]]) -> None:
    print("| Work | Ours | Peer | Ratio | Target | Result |\n" + "| --- " * 6 + "|")
    for row in rows:
        print(f"| {' | '.join(row)} |", flush=True)
