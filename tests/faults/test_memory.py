"""A rank runs out of memory."""

import pytest

from nbdist import RankError
from tests.faults.conftest import NCCL
from tests.faults.healthy import fails, when
from tests.support.leaks import wait_until

TOO_MUCH = "torch.empty(2**50, dtype=torch.uint8, device=device)"
FUNCTIONS = f"""import weakref
def hoard(then):
    global held
    big = torch.empty(2**20, device=device)
    held = weakref.ref(big)
    then()
def run_out():
    {TOO_MUCH}
def run_out_in_a_cycle():
    try: run_out()
    except RuntimeError as error:
        kept = error
        raise ValueError("a library's own error") from kept"""
# Takes what torch has cached and all that the device has left, down to the last small block.
FILL = """def fill():
    blocks, size = [], torch.cuda.mem_get_info()[1]
    while size >= 512:
        try: blocks.append(torch.empty(size, dtype=torch.uint8, device=device))
        except torch.OutOfMemoryError: size //= 2
    return blocks"""


@pytest.fixture(scope="module", params=["native", NCCL])
def transport(request):
    return request.param


@pytest.mark.parametrize("how", ["run_out", "run_out_in_a_cycle"])
def test_the_failed_frames_tensors_are_free_by_the_next_cell(cluster, how):
    cluster.run(f"{FUNCTIONS}\nimport gc; gc.disable()")
    fails(RankError, cluster, f"hoard({how} if rank else dist.barrier)", [1])
    cluster.run("freed = held() is None; gc.enable()")
    assert cluster.pull("freed") == [True, True]


@pytest.mark.parametrize("transport", [NCCL], indirect=True)
def test_a_retry_with_less_fits(cluster):
    cluster.run("""torch.cuda.empty_cache(); dist.barrier()
share = torch.cuda.mem_get_info()[0] // 3 * 2
def work(parts):
    return len([torch.empty(share, dtype=torch.uint8, device=device) for _ in range(parts)])""")
    assert "OutOfMemoryError" in fails(RankError, cluster, "work(2)", [1], ranks=1)
    cluster.run("work(1); torch.cuda.empty_cache()", ranks=1)


@pytest.mark.simulator  # On hardware, other processes take and give back memory meanwhile.
@pytest.mark.parametrize("transport", [NCCL], indirect=True)
@pytest.mark.parametrize(
    "wrap",
    [
        "model = DDP(model)",
        "model = DDP(model, gradient_as_bucket_view=True)",
        "from torch.distributed.fsdp import fully_shard; fully_shard(model)",
    ],
)
@pytest.mark.parametrize("where", ["after the step", "in backward"])
def test_healing_needs_no_spare_memory(cluster, wrap, where):
    cluster.run(f"""{FILL}
from torch.nn.parallel import DistributedDataParallel as DDP
torch.manual_seed(0)
model = torch.nn.Sequential(*(torch.nn.Linear(600, 600) for _ in range(3))).to(device)
{wrap}
def step(hook=lambda _: None):
    out = model(torch.full((1, 600), rank + 1.0, device=device))
    out.register_hook(hook)
    out.sum().backward()
def run_out(*_):
    global blocks
    blocks = fill()
    assert rank == 0
step(); step(); model.zero_grad(); step()
expected = [getattr(p.grad, "full_tensor", p.grad.clone)().cpu() for p in model.parameters()]""")
    code = "step(); run_out(); dist.all_reduce(x)"
    if where == "in backward":
        code = "step(run_out if rank else lambda _: None)"
    message = fails(RankError, cluster, code, [1])
    assert "could not" not in message and "differ" not in message
    cluster.run("""blocks = None; model.zero_grad(); step()
for p, gradient in zip(model.parameters(), expected):
    assert getattr(p.grad, "full_tensor", p.grad.clone)().cpu().equal(gradient)
del model, p; import gc; gc.collect(); torch.cuda.empty_cache()""")


@pytest.mark.simulator
@pytest.mark.parametrize("transport", [NCCL], indirect=True)
def test_replicas_are_compared_on_a_full_gpu(cluster):
    cluster.run(f"""{FILL}
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(600, 600).to(device))
model.module.weight.data[7, 7] += rank""")
    code = "if rank: blocks = fill()\nassert rank == 0\ndist.barrier()"
    assert "The replicas of `model` now differ" in fails(RankError, cluster, code, [1])
    cluster.run("blocks = model = None; import gc; gc.collect(); torch.cuda.empty_cache()")


@pytest.mark.parametrize("transport", [NCCL], indirect=True)
def test_gpu_memory_is_shown_while_a_cell_runs(cluster, tmp_path):
    gate = tmp_path / "gate"
    code = f"""big = torch.empty(2**27, dtype=torch.uint8, device=device)
while not os.path.exists({str(gate)!r}): time.sleep(0.01)
del big"""
    with when(lambda: (cluster.status()[0].gpu_memory or 0) >= 2**27, gate.touch):
        cluster.run(code)
    wait_until(lambda: cluster.status()[0].gpu_memory < 2**27)


@pytest.mark.parametrize("transport", [NCCL], indirect=True)
@pytest.mark.parametrize(
    "allocate",
    [
        "torch.empty(nearly_all, dtype=torch.uint8, device=device)",
        "torch.empty(0, device=device).untyped_storage().resize_(nearly_all)",  # As FSDP does.
    ],
)
def test_a_rank_whose_allocator_frees_its_cache_to_retry(cluster, allocate):
    code = f"""torch.cuda.empty_cache()
nearly_all = torch.cuda.mem_get_info()[0] * 3 // 4
assert rank == 0
torch.empty(nearly_all // 2, dtype=torch.uint8, device=device)
dist.all_reduce(x, async_op=True)
{allocate};"""
    fails(RankError, cluster, code, [1])
    cluster.run("torch.cuda.empty_cache()")
