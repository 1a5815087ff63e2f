"""An optimiser's step on NCCL: no garbage reaches the weights."""

import pytest

from nbdist import MismatchError, RankDiedError, RankError
from tests.faults import differential_steps
from tests.faults.conftest import NCCL
from tests.faults.healthy import fails
from tests.gpu.support import on_nccl

SETUP = """
import copy, gc, io, threading
from torch import nn
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard
from torch.optim import SGD, AdamW, NAdam
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

class Unknown(SGD):
    def step(self, closure=None):
        return super().step(closure)

def wrap(kind, **options):
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2)).to(device)
    if kind == "ddp":
        return nn.parallel.DistributedDataParallel(net, **options)
    mesh = dist.device_mesh.DeviceMesh.from_group(dist.group.WORLD, "cuda")
    for module in (net[0], net[2], net):
        fully_shard(module, mesh=mesh, **options)
    return net

def backward(cycles=0):
    loss = model(batch).float().square().mean()
    torch.cuda._sleep(cycles)
    (scaler.scale(loss) if scaler else loss).backward()

def step(cycles=0):
    optimizer.zero_grad()
    if with_closure:
        optimizer.step(closure=lambda: backward(cycles))
    else:
        backward(cycles)
        (scaler.step(optimizer), scaler.update()) if scaler else optimizer.step()

def state():
    tensors = [*model.parameters(), *(v for s in optimizer.state.values() for v in s.values())]
    return [(t.to_local() if hasattr(t, "to_local") else t).tolist() for t in tensors]

batch, scaler, with_closure, LONG = torch.ones(3, 4, device=device) + rank, None, False, 10**9
"""
OPTIMIZERS = {
    "AdamW": "AdamW(p)",
    "fused": "AdamW(p, fused=True)",
    "capturable": "AdamW(p, capturable=True)",
    "NAdam": "NAdam(p)",
    "closure": "SGD(p, 0.1, 0.9); with_closure = True",
    "scaled": "AdamW(p, fused=True); scaler = torch.amp.GradScaler()",
}
FUSED = ("fused", "scaled")
GRAPH = """graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    for each in model.parameters(): dist.all_reduce(each.grad)
    optimizer.step()
graph.replay(); before = state()"""
# Rank 1 launches its calls behind a long kernel, so they have yet to run when it dies.
DIE_AHEAD = "step(LONG)\nif rank: time.sleep(0.1); os._exit(1)\n"
DIE_WAITING = "if rank: threading.Timer(0.2, os._exit, [1]).start()\nstep(LONG)\n"


@pytest.fixture(scope="module", params=[NCCL])
def transport(request):
    return request.param


@pytest.fixture
def trained(cluster):
    """`trained(kind, optimizer)` takes three steps, and keeps the result in `before`."""

    def train(kind, optimizer):
        build = f"model = wrap({kind!r}); p = model.parameters(); optimizer = {optimizer}\n"
        cluster.run(f"{SETUP}{build}for _ in range(3): step()\nbefore = state()")

    yield train
    cluster.run("import gc; model = optimizer = p = graph = None; keep = 41; gc.collect();")


def is_as_before(cluster):
    cluster.run("same = state() == before", ranks=0)
    return cluster.pull("same", rank=0)


def survives(cluster, optimizer, after):
    """Rank 1 dies with its calls launched, and rank 0 goes on to `after`, if it can."""
    death = DIE_AHEAD if optimizer in FUSED else DIE_WAITING
    message = fails(RankDiedError, cluster, death + after, [1])
    undone = "The last step of `optimizer` was undone on rank 0" in message
    assert undone == (optimizer in FUSED) and "may have run on" not in message, message
    assert is_as_before(cluster)


@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
def test_with_a_fused_optimiser_the_host_runs_one_step_ahead_and_no_more(cluster, trained, kind):
    trained(kind, OPTIMIZERS["fused"])
    cluster.run("""ends = []
for _ in range(2):
    torch.cuda._sleep(LONG); ends.append(torch.cuda.current_stream().record_event())
    step(); ahead = [not end.query() for end in ends]""")
    assert cluster.pull("ahead") == [[False, True]] * 2


@pytest.mark.parametrize(
    ("kind", "optimizer"), [*(("ddp", o) for o in OPTIMIZERS), ("fsdp", "AdamW"), ("fsdp", "fused")]
)
def test_a_step_behind_a_dead_peers_call_changes_nothing(cluster, trained, kind, optimizer):
    trained(kind, OPTIMIZERS[optimizer])
    survives(cluster, optimizer, "batch.tolist()")


@pytest.mark.parametrize("optimizer", ["AdamW", "fused"])
def test_nor_does_it_while_the_host_is_blocked_in_a_full_queue(cluster, trained, optimizer):
    trained("ddp", OPTIMIZERS[optimizer])
    survives(cluster, optimizer, "for _ in range(10**4): x += 1")


def test_work_behind_such_a_step_sees_the_weights_as_they_were(cluster, trained):
    trained("ddp", OPTIMIZERS["fused"])
    cluster.run("average = [each.detach().clone() for each in model.parameters()]")
    later = """for mean, each in zip(average, model.parameters()): mean.lerp_(each.detach(), 0.5)
saved = [each.detach().cpu() for each in model.parameters()]"""
    survives(cluster, "fused", later)
    cluster.run("seen = [each.tolist() for each in average + saved]", ranks=0)
    assert cluster.pull("seen", rank=0) == cluster.pull("before", rank=0)[:4] * 2


def test_a_checkpoint_after_such_a_step_holds_no_garbage(cluster, trained):
    trained("ddp", OPTIMIZERS["fused"])
    save = "saved = [each.tolist() for each in model.state_dict().values()]"
    fails(RankDiedError, cluster, DIE_AHEAD + save, [1])
    assert cluster.pull("saved", rank=0) == cluster.pull("before", rank=0)[:4]


def test_a_step_in_a_cuda_graph_is_undone(cluster, trained):
    trained("ddp", "AdamW(p, capturable=True)")
    cluster.run(GRAPH)
    message = fails(RankError, cluster, "assert rank == 0\ngraph.replay(); batch.tolist()", [1])
    assert "was undone on rank 0" in message and is_as_before(cluster), message


@pytest.mark.parametrize(
    ("error", "slip"),
    [(RankError, "1 / 0"), (MismatchError, "pass"), (MismatchError, "dist.all_reduce(x)")],
)
def test_a_step_whose_peer_never_launches_is_not_taken(cluster, trained, error, slip):
    trained("ddp", OPTIMIZERS["fused"])
    with pytest.raises(error) as caught:
        cluster.run(f"went_on = False\nif rank: {slip}\nelse: step(); went_on = True")
    assert "undone" not in str(caught.value) and not cluster.pull("went_on", rank=0)
    assert is_as_before(cluster)


def test_a_step_that_all_have_launched_outlasts_a_later_fault(cluster, trained):
    trained("ddp", OPTIMIZERS["fused"])
    message = fails(RankError, cluster, "step(LONG); assert rank == 0; step()", [1])
    cluster.run("after = state()")
    assert "undone" not in message
    assert cluster.pull("after")[0] == cluster.pull("after")[1] != cluster.pull("before")[0]


@pytest.mark.parametrize("optimizer", ["Unknown(p, 0.1, fused=True)", "AdamW(p)"])
def test_a_step_that_the_gpu_could_not_skip_waits_for_its_calls(cluster, trained, optimizer):
    trained("ddp", optimizer)
    cluster.run("""torch.cuda._sleep(LONG); end = torch.cuda.current_stream().record_event()
step(); waited = end.query()""")
    assert cluster.pull("waited") == [True, True]


def test_a_step_whose_rescue_fails_is_named_and_is_the_last(cluster, trained):
    trained("ddp", "AdamW(p, capturable=True)")
    cluster.run(f"{GRAPH}\nkept = copy.deepcopy(optimizer.state_dict())")
    fill_the_host = "os.environ['LOCAL_WORLD_SIZE'] = str(10**12)\n"
    message = fails(RankError, cluster, f"assert rank == 0\n{fill_the_host}graph.replay()", [1])
    cluster.run("os.environ['LOCAL_WORLD_SIZE'] = '2'", ranks=0)
    assert "may have run on an aborted call's garbage on rank 0. Load a checkpoint" in message
    with pytest.raises(RankError, match="Load a checkpoint into it"):
        cluster.run("optimizer.zero_grad(); optimizer.step()", ranks=0)
    cluster.run("optimizer.load_state_dict(kept); optimizer.step()", ranks=0)


@pytest.mark.timeout(300)
def test_no_fault_puts_garbage_in_the_weights_of_a_rank_that_hears_late(ranks, transport):
    cluster = ranks(3, fresh=True, **on_nccl(3))
    endings = differential_steps.run(cluster, 12)
    assert endings["undone"] and endings["kept"]
    cluster.restart()


# What real training uses. Each defines `model`, `optimizer` and `train`.

HALF = """model = wrap("ddp"); optimizer = AdamW(model.parameters(), fused={})
scaler = torch.amp.GradScaler(init_scale=2.0**17)  # So that the first steps overflow.
def train():
    with torch.autocast("cuda", torch.float16): loss = model(batch).square().mean()
    optimizer.zero_grad(); scaler.scale(loss).backward(); scaler.step(optimizer); scaler.update()"""
RECIPES = {
    "fp16": HALF.format(None),
    "fused fp16": HALF.format(True),
    "bfloat16 shards": """policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
model = wrap("fsdp", mp_policy=policy); optimizer = AdamW(model.parameters(), fused=True)
train = step""",
    "offloaded shards": """model = wrap("fsdp", offload_policy=CPUOffloadPolicy())
optimizer, train = AdamW(model.parameters()), step""",
    "checkpointed, from pinned memory": """model = wrap("fsdp")
optimizer = AdamW(model.parameters())
model[0].forward = lambda x, f=model[0].forward: checkpoint(f, x, use_reentrant=False)
loader = DataLoader(batch.cpu(), 3, pin_memory=True, num_workers=1)
def train():
    for x in loader:
        assert x.is_pinned()
        optimizer.zero_grad(); model(x.to(device, non_blocking=True)).square().mean().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0); optimizer.step()""",
    "in the backward pass": """model = wrap("fsdp")
optimizers = {p: AdamW([p]) for p in model.parameters()}; optimizer = optimizers[model[0].weight]
def apply(p): optimizers[p].step(); optimizers[p].zero_grad()
for p in optimizers: p.register_post_accumulate_grad_hook(apply)
train = backward""",
}


@pytest.mark.parametrize("recipe", RECIPES)
def test_real_training_has_the_same_bits_after_a_fault(cluster, trained, recipe):
    start = f"{SETUP}{RECIPES[recipe]}\nfirst = state()\nfor _ in range(3): train()\n"
    rest = "for _ in range(3): train()\nlast = state()"
    cluster.run(start + rest)
    undisturbed = cluster.pull("last")
    assert undisturbed[0][:4] != cluster.pull("first", rank=0)[:4]
    fails(RankError, cluster, f"{start}assert rank == 0\ntrain(); batch.tolist()", [1])
    cluster.run(rest)
    assert cluster.pull("last") == undisturbed
