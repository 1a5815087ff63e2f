"""Training with random visits and cancels, against the same run undisturbed."""

import contextlib
import io
import random
import time

import nbdist
from tests.long_runs.restless import PROBE, SET_UP

FSDP = "lambda m: fully_shard(nn.Sequential(nn.Linear(6, 6), m.layers[1]).to(device), mesh=mesh)"
# It can be run again after a cancel, and its gradients add up over two steps.
LOOP = """\
def train():
    global step
    while step < limit:
        x = next(iter(loader)).to(device)
        model(x * random.random()).square().mean().backward()
        opt.step()
        step += 1
        if step % 2:
            opt.zero_grad()
        time.sleep(pause * rank)
train()"""
READS = [
    "torch.rand(3), random.random(), np.random.rand()",
    "next(iter(loader))",
    f"model({PROBE})",
    f"model.eval(); model({PROBE})",
    f"model({PROBE}).sum().backward()",
    "assert len(set(nbdist.all_gather_object(step))) == 1",
]
FAULTS = ["typo", "if rank: typo", "if rank: dist.barrier()", f"if rank: model({PROBE}); typo"]
STATE = "bits(*model.state_dict().values()), step"


def visit(cluster, dice):
    """Make one visit, and give what it was."""
    kind = dice.choice(["read", "read", "pull", "fault", "impatient", "snapshot"])
    if kind == "read":
        cluster.run(code := dice.choice(READS))
        return code
    if kind == "pull":
        cluster.pull(f"y=model({PROBE})")
    elif kind == "snapshot":
        cluster.snapshot("model", "opt", every=0.02)
    else:
        code, timeout = (dice.choice(FAULTS), None) if kind == "fault" else ("pass", 0.002)
        with contextlib.suppress(nbdist.DistributedError, TimeoutError):
            cluster.run(code, timeout=timeout)
        return f"{kind}: {code}"
    return kind


def play(cluster, dice):
    wrap = dice.choice(["DDP", FSDP])
    start = f"model, opt, loader = build({wrap}, shuffle=True); step = 0"
    cluster.run(f"{start}; limit, pause = 10**9, {dice.choice([0, 0.02])}")
    story = [wrap]
    for _ in range(dice.randint(1, 2)):
        job = cluster.submit(LOOP)
        cluster.run("pass")  # So that it is training.
        story += [visit(cluster, dice) for _ in range(dice.randint(0, 4))]
        time.sleep(dice.random() * 0.03)
        job.cancel()
        story.append("cancel")
        try:
            job.wait()
        except nbdist.DistributedError as error:
            assert "Stopped at a safe point" in str(error), f"{story}: {error}"
    cluster.snapshot(off=True)
    cluster.run(f"limit = step + 2\n{LOOP}")
    disturbed = cluster.pull(f"state={STATE}")
    cluster.run(f"{start}; pause = 0\n{LOOP}")
    assert cluster.pull(f"state={STATE}") == disturbed, story


def run(cluster, count, seed=0):
    """Play so many runs. Each must end with the bits of the same run undisturbed."""
    dice = random.Random(seed)
    with contextlib.redirect_stderr(io.StringIO()), contextlib.redirect_stdout(io.StringIO()):
        cluster.run(f"{SET_UP}\nmesh = init_device_mesh(device.type, (world_size,))")
        for _ in range(count):
            play(cluster, dice)
