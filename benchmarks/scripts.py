"""A script under `nbdist run` and under torchrun with gloo: its first step, its steps, its end.

Run `python -m benchmarks.scripts`. The commands take turns, and a figure is the median of five.
"""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks import spmd

TURNS = 5
SCRIPT = """
import json, statistics, sys, time
import torch, torch.distributed as dist
width, batch, steps = map(int, sys.argv[1:])
dist.init_process_group("gloo")
layers = [torch.nn.Linear(width, width) for _ in range(4)]
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers))
optimizer = torch.optim.AdamW(model.parameters())
times = []
for step in range(steps):
    loss = model(torch.randn(batch, width)).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(step, loss.item())
    times.append(time.time())
if dist.get_rank() == 0:
    later = times[steps // 10 :]
    with open("times", "w") as file:
        json.dump([times[0], (later[-1] - later[0]) / (len(later) - 1), times[-1]], file)
dist.destroy_process_group()
"""
MODELS = {"4 thousand parameters": (32, 8, 1000), "4 million parameters": (1024, 32, 40)}
COMMANDS = {
    "torchrun": ("torch.distributed.run",),
    "nbdist run": ("nbdist", "run", "--device=cpu"),
    "with --name": ("nbdist", "run", "--device=cpu", "--name=benchmark"),
    "with --restarts": ("nbdist", "run", "--device=cpu", "--restarts=1"),
    "with --backend gloo": ("nbdist", "run", "--device=cpu", "--backend=gloo"),
}


def run(command: tuple[str, ...], sizes: tuple[int, ...], folder: str) -> list[float]:
    """Give the seconds to the first step, for a step, and from the last step to the exit."""
    words = [sys.executable, "-m", *command, "--nproc-per-node=2", "train.py", *map(str, sizes)]
    began = time.time()
    subprocess.run(words, cwd=folder, check=True, capture_output=True)
    ended = time.time()
    first, step, last = json.loads(Path(folder, "times").read_text())
    return [first - began, step, ended - last]


def rows(folder: str) -> Iterator[list[str]]:
    for model, sizes in MODELS.items():
        turns = [[run(each, sizes, folder) for each in COMMANDS.values()] for _ in range(TURNS)]
        for part, work in enumerate(
            ("To the first step", "A step", "From the last step to the exit")
        ):
            theirs, *ours = (
                spmd.Timing.of(turn[at][part] for turn in turns) for at in range(len(COMMANDS))
            )
            for name, own in zip(list(COMMANDS)[1:], ours, strict=True):
                target = 1 if part < 2 else None
                yield spmd.at_most(f"{work}, {model}, {name}", own, "torchrun", theirs, target)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "train.py").write_text(SCRIPT)
        spmd.print_table(rows(scratch))
