"""What the graphical debugger costs on the ranks, beside the same code in a plain cell.

Run `python -m benchmarks.debugger`.
"""

import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.spmd import print_table, time_text
from tests.support.debugger import FrontEnd
from tests.support.kernel import Kernel

TURNS = 7
SET_UP = """import time, torch
torch.set_num_threads(1)
model = torch.nn.TransformerEncoderLayer(64, 4, 256, batch_first=True)
optimizer = torch.optim.AdamW(model.parameters())
def train(steps):
    began = time.perf_counter()
    for step in range(steps):
        optimizer.zero_grad()
        model(torch.randn(8, 32, 64)).square().mean().backward()
        optimizer.step()
        if step < 0:
            print("never")  # stop
    return (time.perf_counter() - began) / steps
"""
ONE_RANK = "%%distributed --ranks 0\n"


def step_seconds(kernel: Kernel, magic: str) -> float:
    return float(kernel.ok(f"{magic}train(100)").text.split()[-1])


def click_seconds(front_end: FrontEnd, magic: str) -> float:
    """Time a click on "next", until the new line's variables have come."""
    kernel, times = front_end.kernel, []
    kernel.debug_events.clear()
    cell = front_end.begin(f"{magic}x = torch.ones(2)  # stop\n" + "x += 1\n" * (TURNS + 1))
    for _ in range(TURNS + 1):
        began = time.perf_counter()
        kernel.until(lambda: any(e["event"] == "stopped" for e in kernel.debug_events))
        stopped = next(e for e in kernel.debug_events if e["event"] == "stopped")
        front_end.thread = stopped["body"]["threadId"]
        front_end.frames = front_end.ask("stackTrace", threadId=front_end.thread)["stackFrames"]
        front_end.select(front_end.frames[0]["name"])
        times.append(time.perf_counter() - began)
        kernel.debug_events.clear()
        front_end.press("next")
    kernel.until(lambda: any(e["event"] == "stopped" for e in kernel.debug_events))
    front_end.go_on(cell)
    return statistics.median(times[1:])


def rows(kernel: Kernel) -> Iterator[list[str]]:
    def row(work: str, ours: float, plain: float) -> list[str]:
        peer = f"a plain cell {time_text(plain)}"
        return [work, time_text(ours), peer, f"{ours / plain:.2f}x the time", "", ""]

    def steps() -> list[float]:
        turns = [[step_seconds(kernel, magic) for magic in (ONE_RANK, "")] for _ in range(TURNS)]
        return [statistics.median(times) for times in zip(*turns, strict=True)]

    front_end = FrontEnd(kernel)
    kernel.ok("%dist start -n 2 --device cpu")
    for magic in ("%%distributed\n", ""):
        kernel.ok(magic + SET_UP)
    yield row("A training step, with the debugger off", *steps())
    front_end.turn_on()
    for magic in ("%%distributed\n", ""):
        kernel.finish(front_end.begin(magic + SET_UP))
    yield row("The same, with a breakpoint in its loop", *steps())
    clicks = [click_seconds(front_end, magic) for magic in ("%%distributed\n", "")]
    yield row("A step of the debugger, on two ranks together", *clicks)
    front_end.turn_off()
    yield row("A training step, with the debugger off again", *steps())
    kernel.ok("%dist stop --force")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, Kernel(Path(folder)) as started:
        print_table(rows(started))
