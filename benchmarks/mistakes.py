"""What the training warnings cost a short step: python -m benchmarks.mistakes

A difference of 0.5% between two runs is lost in their noise. So this takes the CPU time of the
watcher's work as it runs in a real loop, and divides it by the rest of the same run's.
"""

import statistics

import nbdist

RANKS, STEPS, REPEATS, STEP_SECONDS = 2, 1000, 5, 0.002
SETUP = """
import gc, statistics, time, timeit
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, DistributedSampler
from nbdist.rank.mistakes.watcher import Watcher

(watcher,) = [each for each in gc.get_objects() if type(each) is Watcher]
tell, spent = watcher._tell, [0.0]

def timed(*arguments):
    began = time.thread_time()
    tell(*arguments)
    spent[0] += time.thread_time() - began

watcher._tell = timed

def build(wrap, *more):
    torch.manual_seed(0)
    layers = nn.Linear(64, 512), nn.GELU(), *more, nn.Linear(512, 512), nn.GELU()
    model = wrap(nn.Sequential(*layers, nn.Linear(512, 10)))
    torch.manual_seed(rank)
    return model, torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)

data = torch.randn(9600, 64)
sampler = DistributedSampler(data)
"""
LOOP = f"""
spent[0], ends = 0.0, []
for epoch in range({STEPS} // 100):
    sampler.set_epoch(epoch)
    for x in DataLoader(data, 48, sampler=sampler):
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()
        ends.append((time.thread_time(), spent[0]))
"""
# Steps 2 and 3 also take the slow path, and may be profiled. Every step passes one wrapper.
READ = """
steps = [b[0] - a[0] - (b[1] - a[1]) for a, b in zip(ends, ends[1:])]
slower = max(0, sum(steps[:2]) - 2 * statistics.median(steps[2:8]))
wrapper = watcher._wrap_backward(lambda *args, **kwargs: None)
passing = min(timeit.repeat(lambda: wrapper(1, 2, 3, 4, 5, a=1, b=2), number=len(ends)))
costs = spent[0] + slower + passing, sum(steps)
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
            cluster.run(f"model, optimizer = build({arguments})\n{LOOP}")
            for _ in range(REPEATS):
                cluster.run(LOOP)
                cluster.run(READ)
                runs.append(cluster.pull("costs", rank=0))
            spent, seconds = (statistics.median(each) / STEPS for each in zip(*runs, strict=True))
            print(
                f"{name}: {1e6 * spent:.1f} µs a step, which is {spent / seconds:.2%} of this "
                f"step's {1e3 * seconds:.1f} ms, or {spent / STEP_SECONDS:.2%} of 2 ms"
            )


if __name__ == "__main__":
    main()
