"""What --restarts costs, beside torchrun --max-restarts with torch.distributed.checkpoint.

python -m benchmarks.resuming [following | pauses | data | deaths | gpu]
"""

import contextlib
import io
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import nbdist
from benchmarks.long_runs import pause_for, spread
from nbdist.protocol import keeping
from tests.long_runs.support import bytes_held
from tests.support.leaks import wait_until

RANKS, REPEATS, BATCHES = 2, 9, 10_000
LAYERS = (9, 86)  # With Adam's two moments, about a tenth of a GiB and a whole one.
GPU_LAYERS, GPU_PLACES = 344, (100, 300, 500)  # Four GiB.
PLACES = (100, 5_000, 9_500)  # In the epoch, where a rank is killed.
PLAIN_LOADER = "torch.utils.data import DataLoader"
PAUSE_TARGET, DEATH_TARGET, PEER_TARGET, STEP_TARGET = 1.5, 2.0, 3.0, 1.01

# A step of the large model would take a second here. So a small head trains, and each step changes
# every one of the large tensors a little, which a snapshot must then copy whole.
SETUP = """
import os, time
began = time.time()
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DistributedSampler, TensorDataset
from {loaders} as DataLoader
layers = [torch.nn.Linear(1024, 1024, bias=False, device="{device}") for _ in range({layers})]
model = fully_shard(torch.nn.Sequential(*layers))
opt = torch.optim.Adam(model.parameters())
head = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 1, device="{device}"))
head_opt = torch.optim.SGD(head.parameters(), 0.01)
data = TensorDataset(torch.randn({batches} * 4 * dist.get_world_size(), 8))
loader = DataLoader(data, 4, sampler=(sampler := DistributedSampler(data)))
for parameter in model.parameters():
    parameter.grad = torch.ones_like(parameter)
opt.step(); opt.zero_grad()
def state():
    moments = (each for own in opt.state.values() for each in own.values() if each.dim())
    return [each.detach().to_local() for each in (*model.parameters(), *moments)]
firsts, pid, gaps, last = [each.view(-1)[:1] for each in state()], None, [], time.perf_counter()
def step(x, number):
    global pid, last
    head(x.to("{device}")).square().mean().backward()
    head_opt.step(); head_opt.zero_grad()
    torch._foreach_add_(firsts, 1)
    gaps.append(time.perf_counter() - last); last = time.perf_counter()
    if pid != os.getpid() or number % 20 == 0:
        with open("{folder}/rank" + os.environ["RANK"], "a") as file:
            print(pid := os.getpid(), number, time.time(), file=file)
with open("{folder}/set-up" + os.environ["RANK"], "w") as file:
    print(time.time() - began, file=file)
"""
OURS = """
for epoch in range(10**6):
    sampler.set_epoch(epoch)
    for number, (x,) in enumerate(loader):
        step(x, number)
"""
THEIRS = """
import torch, torch.distributed as dist, torch.distributed.checkpoint as dcp, os, pickle
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
attempt = os.environ["TORCHELASTIC_RESTART_COUNT"]
store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
dist.init_process_group("gloo", store=dist.PrefixStore(attempt, store), rank=rank, world_size=size)
{setup}
def kept(number):
    names = "model", "opt", "head", "head_opt"
    states = *get_state_dict(model, opt), *get_state_dict(head, head_opt)
    return dict(zip(names, states), number=number, loader=pickle.dumps(loader.state_dict()))
first, beside = 0, dist.new_group()
if os.path.exists("{folder}/kept/.metadata"):
    dcp.load(loaded := kept(0), checkpoint_id="{folder}/kept")
    set_state_dict(model, opt, model_state_dict=loaded["model"], optim_state_dict=loaded["opt"])
    head.module.load_state_dict(loaded["head"])
    loader.load_state_dict(pickle.loads(loaded["loader"]))
    first = loaded["number"] + 1
for number, (x,) in enumerate(loader, first):
    step(x, number)
    if number + 60 in {places}:
        began = time.perf_counter()
        future = dcp.async_save(kept(number), checkpoint_id="{folder}/kept", process_group=beside)
        paused = time.perf_counter() - began
        future.result()
        with open(f"{folder}/pauses{{rank}}", "a") as file:
            print(paused, time.perf_counter() - began, file=file)
"""
CLONE = """
dist.barrier(); firsts[0].item(); began = time.perf_counter()
copies = [each.clone() for each in state()]
firsts[0].item()  # Waits for a GPU.
clone_seconds, nbytes = time.perf_counter() - began, sum(each.nbytes for each in copies)
del copies
"""
STEPS = """
import time
net = torch.nn.Sequential(*(torch.nn.Linear(300, 300) for _ in range(4)))
adam = torch.optim.AdamW(net.parameters(), 1e-6)
rows, ends = torch.utils.data.DataLoader(torch.randn(32 * 50, 300), 32), []
for epoch in range(21):
    for x in rows:
        net(x).square().mean().backward()
        adam.step(); adam.zero_grad()
    ends.append(time.perf_counter())
seconds = min(later - earlier for earlier, later in zip(ends, ends[1:])) / 50
"""
DATA_SETS = {
    "1,280,000 paths with labels": "[(f'train/{n}.jpg', n % 1000) for n in range(1_280_000)]",
    "100,000 dicts of 128 tokens": "[{'ids': torch.randint(50_000, [128]).tolist()} "
    "for _ in range(100_000)]",
    "60,000 tensors of 28 by 28": "[(torch.randn(28, 28), n % 10) for n in range(60_000)]",
}
PICKLE = """
import pickle
began = time.perf_counter(); pickle.dumps(rows); seconds = time.perf_counter() - began
"""


def verdict(figure: float, target: float, at_least: bool = False) -> str:
    met = figure >= target if at_least else figure <= target
    return f"{figure:.3g}, target {'≥' if at_least else '≤'} {target:g}{'' if met else ': MISSED'}"


def set_up(layers: int, folder: str, device: str = "cpu", loaders: str = PLAIN_LOADER) -> str:
    return SETUP.format(
        layers=layers, folder=folder, batches=BATCHES, loaders=loaders, device=device
    )


def following() -> None:
    """Time the quickest epoch of cells with and without --restarts, in pairs."""
    with nbdist.start(n=1, device="cpu") as cluster:
        times: dict[int, list[float]] = {0: [], 1: []}
        for restarts in [0, 1, 1, 0] * 5:
            cluster.run(STEPS, restarts=restarts)
            times[restarts] += cluster.pull("seconds")
    ratio = statistics.median(b / a for a, b in zip(*times.values(), strict=True))
    print(f"A step: {spread(times[0])}. With --restarts, times {verdict(ratio, STEP_TARGET)}")


def pauses(layers: int, device: str = "cpu") -> float:
    with tempfile.TemporaryDirectory() as folder, nbdist.start(n=RANKS, device=device) as cluster:
        cluster.run(set_up(layers, folder, device), setup=True)
        job, ours, clones = cluster.submit(OURS, restarts=1), [], []
        for _ in range(REPEATS + 3):  # The first ones allocate.
            with contextlib.redirect_stdout(io.StringIO()):
                ours.append(pause_for(cluster, lambda: cluster.snapshot(every=3600)))
            cluster.run(CLONE)
            clones.append(max(cluster.pull("clone_seconds")))
        with contextlib.redirect_stdout(io.StringIO()):
            cluster.snapshot(every=1)
        cluster.run("gaps.clear()")
        time.sleep(1.3 * REPEATS + 1)
        cluster.run(f"longest = sorted(gaps[1:])[-{REPEATS}:]")
        due = cluster.pull("longest", 0)
        nbytes = sum(cluster.pull("nbytes"))
        held = bytes_held(keeping.read_note(cluster._session._found.folder)[0])
        job.cancel()
    print(f"{nbytes / 2**20:.0f} MiB of state, held {held / nbytes:.2f} times")
    print(f"  a clone takes {spread(clones)}")
    for what, own in (("that is due", due), ("that you ask for", ours[3:])):
        ratio = verdict(statistics.median(own) / min(clones), PAUSE_TARGET)
        print(f"  one {what} pauses {spread(own)}; over the quickest clone: {ratio}")
    return statistics.median(due)


def data_sets() -> None:
    """Time the pause of a small job that also holds a data set of Python's objects."""
    for name, code in DATA_SETS.items():
        with tempfile.TemporaryDirectory() as folder, nbdist.start(n=1, device="cpu") as cluster:
            cluster.run(f"{set_up(1, folder)}\nrows = {code}\n{PICKLE}")
            job = cluster.submit(OURS, restarts=1)
            with contextlib.redirect_stdout(io.StringIO()):
                snapshot = partial(cluster.snapshot, every=3600)
                ours = [pause_for(cluster, snapshot) for _ in range(REPEATS + 3)][3:]
            job.cancel()
            ratio = statistics.median(ours) / cluster.pull("seconds", 0)
        print(f"With {name}, a pause takes {spread(ours)}: {ratio:.2f} times its pickling")


def lines(folder: str, name: str) -> list[list[float]]:
    file = Path(folder, name)
    text = file.read_text() if file.exists() else ""
    return [[*map(float, line.split())] for line in text.split("\n")[:-1]]


def kill_at_each_place(folder: str, places: tuple[int, ...] = PLACES) -> list[float]:
    """Give the seconds from each kill to the new rank's first step, less the set-up's own."""
    seconds = []
    for place in places:
        wait_until(lambda at=place: any(n >= at for _, n, _ in lines(folder, "rank1")), 600)
        pid, killed = lines(folder, "rank1")[-1][0], time.time()
        os.kill(int(pid), signal.SIGKILL)
        wait_until(lambda old=pid: lines(folder, "rank1")[-1][0] != old, 600)
        stepped = next(at for new, _, at in lines(folder, "rank1") if at > killed and new != pid)
        seconds.append(stepped - killed - lines(folder, "set-up1")[0][0])
    return seconds


def our_deaths(layers: int, device: str = "cpu", places: tuple[int, ...] = PLACES) -> list[float]:
    with tempfile.TemporaryDirectory() as folder, nbdist.start(n=RANKS, device=device) as cluster:
        cluster.run(set_up(layers, folder, device), setup=True)
        with contextlib.redirect_stdout(io.StringIO()):
            cluster.snapshot(every=2)
            job = cluster.submit(OURS, restarts=len(places))
            seconds = kill_at_each_place(folder, places)
            job.cancel()
    return seconds


def deaths(layers: int, pause: float | None = None) -> None:
    ours = our_deaths(layers)
    with tempfile.TemporaryDirectory() as folder:
        stateful = "torchdata.stateful_dataloader import StatefulDataLoader"
        code = set_up(layers, folder, loaders=stateful)
        (script := Path(folder, "train.py")).write_text(
            THEIRS.format(setup=code, folder=folder, places=PLACES)
        )
        torchrun = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={RANKS}"]
        alone = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
        command = [*torchrun, *alone, f"--max-restarts={len(PLACES)}", script]
        with subprocess.Popen(command, stderr=subprocess.DEVNULL) as peer:
            try:
                theirs = kill_at_each_place(folder)
            finally:
                peer.terminate()
        blocked, whole = zip(*lines(folder, "pauses0"), strict=True)
    print(f"From kill -9 to the next step with {layers} layers, at batches {PLACES}")
    print(f"  nbdist   {spread(ours)}; the slowest, in seconds: {verdict(max(ours), DEATH_TARGET)}")
    ratio = statistics.median(theirs) / statistics.median(ours)
    print(f"  torchrun {spread(theirs)}; over ours: {verdict(ratio, PEER_TARGET, True)}")
    print(f"  dcp.async_save pauses {spread([*blocked])}, and is done in {spread([*whole])}")
    if pause is not None:
        ratio = statistics.median(blocked) / pause
        print(f"  its pause over ours: {verdict(ratio, PEER_TARGET, True)}")


def on_gpus() -> None:
    pauses(GPU_LAYERS, "cuda")
    seconds = our_deaths(GPU_LAYERS, "cuda", GPU_PLACES)
    print(f"From kill -9 to the next step: {', '.join(f'{each:.2f} s' for each in seconds)}")


if __name__ == "__main__":
    parts = sys.argv[1:] or ["following", "pauses", "data", "deaths"]
    if "following" in parts:
        following()
    if "data" in parts:
        data_sets()
    if "gpu" in parts:
        on_gpus()
    for layers in LAYERS:
        pause = pauses(layers) if "pauses" in parts else None
        if "deaths" in parts:
            deaths(layers, pause)
