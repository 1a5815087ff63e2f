import pytest
import torch

import nbdist
from nbdist import comm
from tests.library.support import same

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
]


@pytest.fixture
def gpu_ranks(ranks):
    return ranks(backend="auto", device="cuda")


def test_tensor_collectives(gpu_ranks):
    def run():
        env = nbdist.init_distributed_env()
        own = torch.tensor([[4, 5, 6], [1, 2, 3]][env.rank], device=env.device)
        assert env.device.type == "cuda"
        assert nbdist.all_gather(own)[1].tolist() == [1, 2, 3]
        assert nbdist.broadcast(own.clone(), 1).tolist() == [1, 2, 3]
        return nbdist.all_reduce(own).tolist()

    assert gpu_ranks.call(run) == [[5, 7, 9]] * 2


def test_an_objects_tensors_land_on_the_receivers_own_gpu(gpu_ranks):
    def run():
        def value(n):
            small = [torch.full((3,), n, device="cuda") for _ in range(9)]
            return [*small, torch.full((500, 500), n, device="cuda").T, torch.tensor(n)]

        same(nbdist.all_gather_object(value(nbdist.get_rank())), [value(0), value(1)])
        same(nbdist.scatter_object([value(0), value(1)]), value(nbdist.get_rank()))
        used = [n for n in range(torch.cuda.device_count()) if torch._C._cuda_hasPrimaryContext(n)]
        assert used == [torch.cuda.current_device()]

    gpu_ranks.call(run)


def test_comm_with_a_stream_and_landing_on_the_cpu(gpu_ranks):
    def run():
        first = nbdist.get_rank() == 0
        whole = torch.arange(12.0, device="cuda").view(3, 4)
        stream = torch.cuda.Stream()
        chunk = comm.scatter(whole if first else None, dim=-1, stream=stream)
        torch.cuda.current_stream().wait_stream(stream)
        same(comm.gather(chunk, dim=-1, device="cpu"), whole.cpu() if first else None)
        tensors = [whole, whole.half(), whole.to_sparse().coalesce(), whole + 1]
        same(comm.broadcast_coalesced(tensors if first else None), tensors)
        same(comm.reduce_add_coalesced(tensors), [t * 2 for t in tensors] if first else None)

    gpu_ranks.call(run)
