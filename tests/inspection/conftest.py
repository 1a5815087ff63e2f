import pytest

from nbdist.client import inspection
from nbdist.client.observer import Observer
from nbdist.client.views.show import value
from tests.gpu.support import needs_gpu, on_nccl

PRELUDE = """
%reset -f
import torch, torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel as DDP
torch.manual_seed(0);
"""


class Ranks:
    """Four real ranks with no variables, and what inspecting them gives."""

    def __init__(self, cluster):
        self.cluster, self.session = cluster, cluster._session
        self.run, self.pull = cluster.run, cluster.pull
        self.run(PRELUDE)

    def show(self, expression):
        return value.document(
            inspection.show(self.session, expression, range(4), Observer())
        ).text()

    def memory(self, rank=0):
        return inspection.memory(self.session, [rank], Observer())[rank]

    def free(self):
        return inspection.free(self.session, range(4), Observer())


@pytest.fixture(scope="module", params=["cpu", pytest.param("gpu", marks=needs_gpu)])
def options(request):
    return on_nccl(4) if request.param == "gpu" else {}


@pytest.fixture
def four(ranks, options):
    return Ranks(ranks(4, **options))
