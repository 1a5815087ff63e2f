"""What only a real GPU can show: stream order, and faults under CUDA IPC and NCCL."""

import pytest
import torch
import torch.distributed as dist

import nbdist
from tests.transports.groups import ON_GPU, needs_gpu, run_over, start_on_gpus

pytestmark = needs_gpu
LONG_KERNEL_CYCLES = 200_000_000


@pytest.mark.parametrize("kind", ON_GPU)
@pytest.mark.parametrize("how", ["blocking", "work", "future", "send"])
def test_a_call_follows_the_callers_stream_and_precedes_its_next_kernel(ranks, kind, how):
    def body(group, device):
        with torch.cuda.stream(torch.cuda.Stream()):
            tensor = torch.zeros(2**22, device=device)
            torch.cuda._sleep(LONG_KERNEL_CYCLES)
            tensor += 1
            if how == "blocking":
                dist.all_reduce(tensor, group=group)
            elif how == "work":
                dist.all_reduce(tensor, group=group, async_op=True).wait()
            elif how == "future":
                dist.all_reduce(tensor, group=group, async_op=True).get_future().wait()
            elif group.rank() == 0:
                dist.send(tensor.mul_(2), group=group, group_dst=1)
            else:
                dist.recv(tensor, group=group, group_src=0)
            return tensor.unique().tolist()

    assert run_over(ranks, kind, 2, body) == [[2], [2]]


def test_reports_do_not_spoil_the_capture_of_a_cuda_graph(ranks):
    cluster = start_on_gpus(ranks, 2, "nccl")
    cluster.run("""import time
x, graph = torch.ones(4, device=device), torch.cuda.CUDAGraph()
dist.all_reduce(x)
with torch.cuda.graph(graph):
    time.sleep(0.3)  # Long enough for a report, which polls the call above.
    dist.all_reduce(x)
graph.replay()
total = x.tolist()
del graph""")
    assert cluster.pull("total") == [[4] * 4] * 2


FAULTS = {
    "raise": ("assert rank == 0\ndist.all_reduce(x)\nx.sum().item()", nbdist.RankError),
    "skip": ("if rank == 0: dist.all_reduce(x)", nbdist.MismatchError),
    "dtype": ("dist.all_reduce(x.int() if rank else x)", nbdist.MismatchError),
    "cycle": ("dist.recv(x, 1 - rank)\nx.sum().item()", nbdist.MismatchError),
    "kill": (
        "import os\nif rank: os.kill(os.getpid(), 9)\ndist.all_reduce(x)",
        nbdist.RankDiedError,
    ),
}


@pytest.mark.parametrize("backend", ["native", "nccl"])
@pytest.mark.parametrize(("cell", "error"), FAULTS.values(), ids=FAULTS)
def test_a_fault_is_diagnosed_and_the_group_heals(ranks, backend, cell, error):
    cluster = start_on_gpus(ranks, 2, backend)
    cluster.run("keep = 41\nx = torch.ones(8, device=device)\ndist.all_reduce(x)")
    with pytest.raises(error):
        cluster.run(cell)
    cluster.run("x = torch.ones(8, device=device)\ndist.all_reduce(x)\ntotal = x.sum().item()")
    assert cluster.pull("total") == [16, 16]
    assert cluster.pull("keep", rank=0) == 41
