"""Watching adds no collective, changes no bit, keeps nothing alive, and waits for no GPU."""

import pytest

from tests.gpu.support import needs_gpu, on_nccl
from tests.mistakes.programs import WRAPPED

ON_BOTH = pytest.mark.parametrize("on_gpus", [False, pytest.param(True, marks=needs_gpu)])
TRAIN = """
ledger = dist.group.WORLD.dispatcher.ledger
def train(wrap):
    torch.manual_seed(0)
    model = wrap(build(nn.BatchNorm1d(16), nn.Dropout()))
    torch.manual_seed(rank)
    optimizer, before = torch.optim.Adam(model.parameters()), ledger.calls
    sampler = DistributedSampler(dataset[:47])
    for epoch in range(2):
        sampler.set_epoch(epoch)
        for x in DataLoader(dataset, 4, sampler=sampler):
            step(optimizer, model(x.to(device) + torch.randn_like(mine[0])))
    calls = [record.signature for record in ledger.since(before)]
    own = [p.to_local() if hasattr(p, "to_local") else p for p in model.state_dict().values()]
    return calls, [each.tolist() for each in (*own, torch.rand(3), torch.rand(3, device=device))]
"""


@ON_BOTH
@pytest.mark.parametrize("wrap", ["DDP", "lambda model: fully_shard(model, mesh=mesh)"])
def test_the_calls_and_the_bits_are_the_same(warned, wrap, on_gpus):
    code = f"""{TRAIN}watched = train({wrap})
with nbdist.training.unwatched():
    assert train({wrap}) == watched and len(watched[0]) > 12"""
    assert warned(code, **(on_nccl(2) if on_gpus else {})) == []


def test_an_ordinary_step_runs_no_operator_and_keeps_the_fast_path(warned):
    warned(f"""{WRAPPED}import sys
from nbdist.rank.mistakes import watcher
ledger, visited = dist.group.WORLD.dispatcher.ledger, set()
def note(frame, event, _):
    if "mistakes" in frame.f_code.co_filename and frame.f_code.co_name != "run_backward":
        visited.add(number)
for number in range(1, 140):
    sys.setprofile(note if number > 3 else None)
    step(optimizer, model(mine[number % 8]))
    assert number < 3 or not ledger.guards
sys.setprofile(None)
assert visited == {{8, 9, 64, 65}}, visited""")


def test_nothing_is_kept_alive(warned):
    warned("""import gc, weakref
def train(steps):
    model = DDP(build(nn.Dropout()))
    optimizer, sampler = sgd(model), DistributedSampler(dataset[:47])
    for rows, _ in zip(DataLoader(dataset, 4, sampler=sampler), range(steps)):
        x = model(rows + torch.randn_like(rows))
        dist.all_gather(parts := [torch.empty_like(x), torch.empty_like(x)], x)
        step(optimizer, x)
    held = model, optimizer, sampler, rows, x, parts[0], *model.parameters()
    return [weakref.ref(each) for each in held]
for steps in (1, 2, 5):
    references = train(steps)
    gc.collect()
    assert [each() for each in references if each() is not None] == []""")
    warned("import sys\nassert not (sys.getprofile() or dist.group.WORLD.dispatcher.ledger.guards)")


@pytest.mark.slow
def test_nothing_is_compiled_again(warned):
    code = """graphs = []
def backend(graph, inputs):
    graphs.append(graph)
    return graph
class Net(nn.Linear):
    def forward(self, x):
        return F.dropout(super().forward(x))
def train():
    torch.compiler.reset()
    model = torch.compile(DDP(Net(8, 8)), backend=backend)
    optimizer, before = sgd(model), len(graphs)
    for x in [*mine, *mine]:
        noise = torch.randn_like(x)
        step(optimizer, model(x + noise))
    return len(graphs) - before
with nbdist.training.unwatched():
    unwatched = train()
assert train() == unwatched > 0"""
    (warning,) = warned(code)
    assert warning.startswith("The same noise")


def test_an_error_in_watching_costs_only_the_warnings(ranks, warned, capsys):
    warned(WRAPPED)
    ranks(2).run("""class Odd(dict):
    def __iter__(self):
        raise OSError("no keys")
model.module.forward = lambda x, extra: model.module[0](x).sum() + model.module[2].weight.sum() \
    + model.module[2].bias.sum()
for x in mine:
    step(optimizer, model(x, Odd(a=1)))
print("trained")""")
    text = capsys.readouterr().out
    assert text.count("could not observe it. OSError: no keys") == 1 and "trained" in text


@pytest.mark.parametrize("n", [pytest.param(2, marks=needs_gpu)])
def test_no_step_waits_for_the_gpu(warned, n):
    """Each step, watched or not, is over on the host before a kernel in front of it has ended."""
    loop = """for number, x in enumerate([*mine, mine[0]], 1):
    torch.cuda.synchronize()
    torch.cuda._sleep(cycles if number in (1, 2, 3, 4, 9) else 0)
    slept = torch.cuda.current_stream().record_event()
    step(optimizer, model(x + torch.randn_like(x)))
    assert not (cycles and number in (1, 2, 3, 4, 9) and slept.query()), number
"""
    make = """model, cycles = DDP(build(nn.Dropout())), 0
optimizer = torch.optim.SGD(model.parameters(), fused=True)
"""
    warned(make + loop, **on_nccl(n))  # Kernels are loaded, and DDP has settled its buckets.
    (warning,) = warned(f"cycles = 2 * 10**9\n{loop}", again=True, **on_nccl(n))
    assert warning.startswith("The same noise")
