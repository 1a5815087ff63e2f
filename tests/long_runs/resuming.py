"""Runs a program undisturbed, and again with deaths, to compare all that it leaves."""

import textwrap

from tests.support.leaks import wait_until

PRELUDE = """\
import copy, hashlib, itertools, os, random, time
import numpy as np
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset
torch.manual_seed(0)
def digest(*parts):
    text = hashlib.sha1()
    for part in parts:
        if isinstance(part, nn.Module):
            text.update(digest(*part.parameters(), *part.buffers()).encode())
        elif isinstance(part, torch.Tensor):
            part = part.to_local() if hasattr(part, "to_local") else part
            text.update(repr(part.detach().cpu().tolist()).encode())
        else:
            text.update(repr(part).encode())
    return text.hexdigest()
def network():
    layers = nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Tanh(), nn.Dropout(0.2), nn.Linear(6, 1)
    return nn.Sequential(*layers).to(device)
def learn(model, opt, x, y):
    loss = (model(x.to(device)) - y.to(device)).square().mean()
    opt.zero_grad()
    loss.backward()
    opt.step()
    tick()
    return loss.item()
ticks = 0
def tick():
    global ticks
    ticks += 1
    time.sleep(0.004)
    if rank == VICTIM and ticks in DEATHS and not os.path.exists(mark := f"{FOLDER}/died{ticks}"):
        open(mark, "w").close()
        os.kill(os.getpid(), 9)
def draw(n):
    dice = torch.Generator().manual_seed(0)
    return TensorDataset(torch.randn(n, 4, generator=dice), torch.randn(n, 1, generator=dice))
"""
RESULT = "torch.rand(()).item(), random.random(), np.random.rand(), ticks, digest(*result)"


def prepare(ranks, folder, before, deaths=(), victim=1):
    folder.mkdir(exist_ok=True)
    ranks.run("%reset -f")
    ranks.run(f"FOLDER, DEATHS, VICTIM = {str(folder)!r}, {deaths}, {victim}\n{PRELUDE}")
    ranks.run(textwrap.dedent(before))
    ranks.run("random.seed(rank), np.random.seed(rank), torch.manual_seed(rank);")


def undisturbed(ranks, folder, before, job):
    prepare(ranks, folder / "undisturbed", before)
    ranks.run(textwrap.dedent(job))
    return ranks.value(RESULT)


def check(ranks, folder, before, job, deaths=(9, 22), every=0.02):
    """`job` calls `tick` at each step, and leaves what is to be compared in `result`."""
    expected = undisturbed(ranks, folder, before, job)
    prepare(ranks, folder / "disturbed", before, deaths)
    ranks.snapshot([], every=every)
    told = ranks.run(textwrap.dedent(job), restarts=len(deaths)).text
    assert f"Restart {len(deaths)} of" in told and "goes on after step" in told, told
    assert "differs" not in told and "not taken" not in told, told
    assert ranks.value(RESULT) == expected, told
    return told


def stop_at(ranks, folder, before, job, ticks, **flags):
    prepare(ranks, folder, before)
    pause = f"""
quick = tick
def tick():
    quick()
    if {"plan" in flags} and ticks == {ticks // 2}:  # For the coordinator to hear that it trains.
        time.sleep(0.5)
    if ticks == {ticks} and not os.path.exists(mark := f"{{FOLDER}}/paused{{rank}}"):
        open(mark, "w").close()
        time.sleep(0.5)"""
    ranks.run(pause)
    if plan := flags.pop("plan", None):
        ranks.snapshot([], **plan)
        ranks.until_written()  # The next one waits for that, and this job is short.
    running = ranks.background(textwrap.dedent(job), **flags)
    wait_until(lambda: (folder / "paused0").exists() or running.done(), 100, "the pause")
    running.cancel()
    assert ticks <= ranks.pull("ticks")[0] <= ticks + 2


def check_stopped(ranks, folder, before, job):
    expected = undisturbed(ranks, folder, before, job)
    stop_at(ranks, folder / "stopped", before, job, 10)
    ranks.run("torch.rand(3), random.random();")
    ranks.cluster.resume()
    assert (got := ranks.value(RESULT)) == expected, (got, expected)


def check_from_folder(start, folder, before, job, stopped=False):
    """From a snapshot that was taken while it ran, or else from one after it was `stopped`."""
    ranks = start()
    expected = undisturbed(ranks, folder, before, job)
    plan = {"every": 0.02, "folder": folder / "run"}
    stop_at(ranks, folder / "stopped", before, job, 14, plan=None if stopped else plan)
    if stopped:
        ranks.snapshot([], folder=folder / "run")
    ranks.session.stop()
    ranks = start()
    ranks.cluster.resume(folder / "run")
    assert ranks.value(RESULT) == expected
