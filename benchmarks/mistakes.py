"""What the training warnings cost a short step: python -m benchmarks.mistakes

A difference of 0.5% between two runs is lost in their noise. So this times the watcher's own
hooks, as they run in a real loop with cold caches, and divides by the rest of the same run.
"""

import statistics

import nbdist

RANKS, STEPS, REPEATS, STEP_SECONDS = 2, 1000, 7, 0.002
SETUP = """
import gc, time
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, DistributedSampler
from nbdist.rank.integrations import passes
from nbdist.rank.mistakes.watcher import Watcher

(watcher,) = [each for each in gc.get_objects() if type(each) is Watcher]
spent, depth, clock = [0.0], [0], time.perf_counter

def timed(function):
    def call(*arguments):
        depth[0] += 1
        began = clock()
        function(*arguments)
        ended = clock()
        depth[0] -= 1
        if not depth[0]:
            spent[0] += ended - began
    return call

for name in "_before_step _after_step _on_forward _on_backward _on_call _on_epoch _tell".split():
    setattr(watcher, name, timed(getattr(watcher, name)))
passes.on_forward = watcher._on_forward

def build(wrap, *more):
    torch.manual_seed(0)
    model = wrap(nn.Sequential(nn.Linear(64, 256), nn.GELU(), *more, nn.Linear(256, 256),
                               nn.GELU(), nn.Linear(256, 10)))
    torch.manual_seed(rank)
    return model, torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)

data = torch.randn(3200, 64)
sampler = DistributedSampler(data)
"""
LOOP = f"""
spent[0], began = 0.0, time.thread_time()
for epoch in range({STEPS} // 100):
    sampler.set_epoch(epoch)
    for x in DataLoader(data, 16, sampler=sampler):
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()
seconds = time.thread_time() - began
"""
MODELS = {
    "DDP": "nn.parallel.DistributedDataParallel",
    "DDP, with dropout": "nn.parallel.DistributedDataParallel, nn.Dropout()",
    "FSDP2": "fully_shard",
}


def main() -> None:
    with nbdist.start(n=RANKS, device="cpu") as cluster:
        cluster.run(SETUP)
        for name, arguments in MODELS.items():
            runs = []
            for _ in range(REPEATS):
                cluster.run(f"model, optimizer = build({arguments})")
                cluster.run(LOOP)
                runs.append(cluster.pull("spent[0], seconds", rank=0))
            spent, seconds = (statistics.median(each) / STEPS for each in zip(*runs, strict=True))
            print(
                f"{name}: {1e6 * spent:.1f} µs a step, which is {spent / STEP_SECONDS:.2%} of 2 ms "
                f"and {spent / seconds:.2%} of this step's {1e3 * seconds:.1f} ms"
            )


if __name__ == "__main__":
    main()
