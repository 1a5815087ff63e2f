"""A small training run whose every bit depends on its random state, and a client to drive it."""

import os
import signal
from contextlib import suppress
from pathlib import Path

import psutil

from nbdist.agent import keeper
from nbdist.client import inspection, jobs
from nbdist.client.observer import Observer
from nbdist.protocol import keeping, tasks
from tests.support.leaks import wait_until

IMPORTS = """\
import hashlib, os, random, time
import numpy as np
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel as DDP
def whole(tensor):
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach().cpu()
def bits(*tensors):
    return hashlib.sha1(b"".join(whole(each).numpy().tobytes() for each in tensors)).hexdigest()
def moments():
    return [opt.state[p][k] for p in model.parameters() for k in ("exp_avg", "exp_avg_sq", "step")]
"""
WRAPPERS = {
    "plain": "",
    "ddp": "model = DDP(model)",
    "fsdp": """\
mesh = init_device_mesh(device.type, (world_size,))
for part in (model[0], model):
    fully_shard(part, mesh=mesh)""",
    "2d": """\
mesh = init_device_mesh(device.type, (world_size // 2, 2), mesh_dim_names=("dp", "tp"))
parallelize_module(model, mesh["tp"], {"0": ColwiseParallel(), "3": RowwiseParallel()})
fully_shard(model, mesh=mesh["dp"])""",
}
NAMES = ["model", "opt", "schedule", "step"]
STEP = """\
    x = torch.randn(4, 6, device=device) * random.random() + np.random.rand()
    loss = model(x).square().mean()
    opt.zero_grad()
    loss.backward()
    opt.step()
    schedule.step()
    step += 1
    nbdist.log(step=step, loss=loss)
"""
TRAIN = f"while step < limit:\n{STEP}"


def set_up(kind, limit="float('inf')", width=None):
    """Seven rows do not divide evenly among the ranks."""
    width = width or (8 if kind == "2d" else 7)
    seed = "rank // 2" if kind == "2d" else "rank"
    return f"""{IMPORTS}
torch.manual_seed(0)
layers = nn.Linear(6, {width}), nn.Tanh(), nn.Dropout(0.2), nn.Linear({width}, 3)
model = nn.Sequential(*layers).to(device)
{WRAPPERS[kind]}
opt = torch.optim.AdamW(model.parameters(), lr=0.01)
schedule = torch.optim.lr_scheduler.ExponentialLR(opt, 0.999)
step, limit = 0, {limit}
for seed in (torch.manual_seed, random.seed, np.random.seed):
    seed({seed})
"""


def keeper_of(driver):
    """The process that holds this cluster's snapshots, and its address."""
    address = driver.value("get_ipython().before_statement.__self__._server.order.memory")[0]
    with keeping.connect(address):
        lines = Path("/proc/net/unix").read_text().splitlines()
    sockets = {f"socket:[{line.split()[6]}]" for line in lines if line.endswith(f"@{address}")}
    for process in psutil.process_iter(["cmdline"]):
        if keeper.__file__ in (process.info["cmdline"] or ()):
            with suppress(OSError):
                if os.readlink(f"/proc/{process.pid}/fd/{process.info['cmdline'][-2]}") in sockets:
                    return process, address
    raise AssertionError("It has no keeper.")


def bytes_held(address):
    total = 0
    for name in keeping.names(address):
        if file := keeping.get(address, name):  # A job's snapshots come and go.
            with file:
                total += os.fstat(file.fileno()).st_blocks * 512
    return total


class Heard(Observer):
    def __init__(self):
        self.messages, self.printed = [], []

    def say(self, text):
        self.messages.append(text)

    def output(self, rank, message):
        if isinstance(message, tasks.Printed):
            self.printed += message.pieces

    @property
    def text(self):
        return "\n".join(self.messages)


class Driver:
    """The magics' work, without a kernel. Each method gives what the user would be told."""

    def __init__(self, cluster):
        self.cluster, self.session = cluster, cluster._session
        self.pull = cluster.pull

    def run(self, code, ranks=None, **flags):
        self.session.run_cell(code, ranks or range(self.session.size), heard := Heard(), **flags)
        return heard

    def value(self, expression):
        self.run(f"_value = {expression}")
        return self.pull("_value")

    def show(self, expression):
        return inspection.show(self.session, expression, range(self.session.size), Observer())

    def background(self, code, **flags):
        self.heard = Heard()
        cell = self.session.cell(code, range(self.session.size), background=True, **flags)
        return jobs.start(self.session, cell, self.heard, lambda error: None)

    def snapshot(self, names=NAMES, every=None, folder=None, off=False, keep=None):
        folder, heard = folder and str(folder), Heard()
        jobs.snapshot(self.session, names, every, folder, off, heard, keep)
        return heard.text

    def restore(self, folder=None, back=0):
        spec = jobs.restoring(self.session, folder and str(folder), back)
        self.session.submit(spec, heard := Heard())
        return heard.text

    def restart(self, folder=None, **changes):
        restore = jobs.restoring(self.session, folder and str(folder))
        self.session.restart(None, changes, heard := Heard(), restore)
        return heard.text

    def train(self, steps):
        self.run(f"limit = step + {steps}\n{TRAIN}")

    def state(self):
        """On every rank, the whole of what training changes."""
        return self.value("bits(*model.parameters(), *moments()), schedule.get_last_lr(), step")

    def kill(self, rank):
        pid = self.cluster.status()[rank].pid
        os.kill(pid, signal.SIGKILL)

        def noticed():
            now = self.cluster.status()[rank]
            return now.pid != pid or now.state == "dead"

        wait_until(noticed, what="the death to be noticed")

    def until_step(self, steps):
        wait_until(
            lambda: self.session.cluster_status().background.steps >= steps, 100, f"step {steps}"
        )

    def until_written(self):
        wait_until(lambda: "being written" not in self.snapshot([]), 60, "the folder")

    def happened(self, subject, change):
        events = self.session.events(routine=True)
        return sum((event.subject, event.change) == (subject, change) for event in events)
