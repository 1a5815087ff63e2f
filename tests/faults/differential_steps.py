"""Faults under a host that runs ahead of its GPU: `python -m tests.faults.differential_steps`.

Three ranks train on NCCL. One raises, skips a call, makes a different one or dies, and another
hears of the abort late. Whatever step each survivor has then reached, its weights and its
optimiser's state must have the bits that an undisturbed run had there.
"""

import argparse
import contextlib
import io
import random
from collections import Counter

import nbdist
from tests.gpu.support import on_nccl

SIZE, STEPS = 3, 6
FAULTS = {
    "raises": "1 / 0",
    "skips": "return",
    "differs": "dist.all_reduce(torch.ones(7, device=device))",
    "dies": "os._exit(1)",
}
OPTIMIZERS = (
    "AdamW(p)",
    "AdamW(p, fused=True)",
    "Adam(p, fused=True)",
    "Unknown(p, 0.1, 0.9)",
)
PLACES = ("step", "backward")  # Before which the fault comes.
LATENESS = (0, 0.3, 0.3, 2.6)  # The last is beyond the coordinator's usual patience.
SETUP = """
import gc, hashlib, os, time
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.optim import SGD, Adam, AdamW
from nbdist.rank.recovery.healing import Recovery
from nbdist.protocol.control import Abort

def obey_late(recovery, order, obey=vars(Recovery.obey).get("original", Recovery.obey)):
    global late
    if isinstance(order, Abort):
        seconds, late = late, 0
        time.sleep(seconds)
    obey(recovery, order)
obey_late.original, Recovery.obey, late = obey_late.__defaults__[0], obey_late, 0

class Unknown(SGD):
    def step(self):
        return super().step()

def build(kind, make):
    global net, model, optimizer, history
    torch.manual_seed(0)
    model = net = nn.Sequential(nn.Linear(6, 12), nn.Tanh(), nn.Linear(12, 3)).to(device)
    if kind == "fsdp":
        mesh = dist.device_mesh.DeviceMesh.from_group(dist.group.WORLD, "cuda")
        for module in (net[0], net[2], net):
            fully_shard(module, mesh=mesh)
    else:
        model = nn.parallel.DistributedDataParallel(net)
        for _ in range(11):  # DDP times its first ten passes, for which it waits for the GPU.
            model(torch.ones(1, 6, device=device)).sum().backward()
        model.zero_grad()
    optimizer, history = make(list(net.parameters())), []

def bits():
    tensors = [*net.parameters(), *(v for s in optimizer.state.values() for v in s.values())]
    own = [t.to_local() if hasattr(t, "to_local") else t for t in tensors]
    return hashlib.sha256(b"".join(t.detach().cpu().numpy().tobytes() for t in own)).hexdigest()
"""
# The kernel keeps every GPU well behind its host.
TRAIN = """
def train():
    batches = torch.randn({steps}, 4, 6, generator=torch.Generator().manual_seed(rank)).to(device)
    for step, x in enumerate(batches):
        loss = model(x).square().mean()
        torch.cuda._sleep({cycles})
        if (rank, step, "backward") == {moment}: {fault}
        loss.backward()
        if (rank, step, "step") == {moment}: {fault}
        optimizer.step()
        optimizer.zero_grad()
        {then}
train()"""


def run(cluster, count, number=0):
    """Gives how many cases ended each way."""
    dice, endings = random.Random(number), Counter()
    for case in range(count):
        kind, optimizer = dice.choice(["ddp", "fsdp"]), OPTIMIZERS[case // 4 % 4]
        fault, (culprit, laggard) = list(FAULTS)[case % 4], dice.sample(range(SIZE), 2)
        # Most deaths come while the last step's calls, which all have launched, have yet to run.
        place = "backward" if fault == "dies" and case % 64 < 48 else dice.choice(PLACES)
        moment = culprit, dice.randrange(2, STEPS - 1), place
        seconds = dice.choice(LATENESS)
        story = f"{kind}, {optimizer}: {fault} at {moment}, rank {laggard} {seconds} s late"
        build = f"{SETUP}\nbuild({kind!r}, lambda p: {optimizer}); gc.collect(1)\n"
        undisturbed = {
            "cycles": 0,
            "moment": None,
            "fault": "pass",
            "then": "history.append(bits())",
        }
        cluster.run(build + "history.append(bits())" + TRAIN.format(steps=STEPS, **undisturbed))
        oracles = cluster.pull("history")
        cluster.run(f"{build}late = {seconds} * (rank == {laggard})")
        cell = TRAIN.format(
            steps=STEPS, cycles=3 * 10**8, moment=moment, fault=FAULTS[fault], then=""
        )
        try:
            cluster.run(cell)
        except nbdist.DistributedError as error:
            message = str(error)
        else:
            raise AssertionError(f"The cell succeeded: {story}")
        survivors = [rank for rank in range(SIZE) if fault != "dies" or rank != culprit]
        cluster.run("result = bits()", ranks=survivors)
        wrong = [r for r in survivors if cluster.pull("result", rank=r) not in oracles[r]]
        assert not wrong, f"Garbage on {wrong}: {story}\n{message}"
        endings["undone" if "was undone" in message else "kept"] += 1
    return endings


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, default=160)
    parser.add_argument("--seed", type=int, default=0)
    chosen = parser.parse_args()
    quiet = contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO())
    with nbdist.start(SIZE, **on_nccl(SIZE)) as running, quiet[0], quiet[1]:
        ended = run(running, chosen.cases, chosen.seed)
    print(dict(ended))
