"""Code that makes, destroys and aborts groups, as it would under torchrun."""

import psutil
import pytest

from nbdist import MismatchError
from tests.faults.conftest import NOT_ON_IPC
from tests.faults.healthy import fails

SCRIPT = """from torch.distributed.tensor import Shard, distribute_tensor
dist.init_process_group()
group = dist.new_group()
dist.all_reduce(y := x.clone(), group=group)
mesh = dist.device_mesh.init_device_mesh(device.type, (1, world_size))
assert (distribute_tensor(y, mesh, [Shard(0)] * 2) + 1).full_tensor().tolist() == [3] * 4
dist.destroy_process_group()"""


@pytest.fixture(scope="module", params=NOT_ON_IPC)
def transport(request):
    return request.param


def footprint(cluster):
    process = psutil.Process(cluster.status()[0].pid)
    return process.num_fds(), sum("memfd" in m.path for m in process.memory_maps(grouped=False))


def test_a_script_frees_its_own_groups_and_no_others(cluster):
    cluster.run("earlier = dist.new_group()")
    cluster.run(SCRIPT)
    before = footprint(cluster)
    for _ in range(5):
        cluster.run(SCRIPT)
    cluster.run("import gc; gc.collect();")
    assert all(now <= then for now, then in zip(footprint(cluster), before, strict=True))
    cluster.run("dist.barrier(earlier); dist.destroy_process_group(earlier)")


@pytest.mark.parametrize(
    "code",
    [
        "abort()",
        "dist.group.WORLD.abort()",
        "abort(dist.new_group())",
        "abort(); dist.init_process_group(); dist.all_reduce(x); assert x.tolist() == [2] * 4",
        "dist.distributed_c10d._update_default_pg(None)",
        "for name in ('RANK', 'WORLD_SIZE', 'MASTER_PORT'): del os.environ[name]",
    ],
)
def test_the_next_cell_has_whatever_this_one_tears_down(cluster, code):
    cluster.run(f"abort = dist.distributed_c10d._abort_process_group; dist.barrier()\n{code}")
    cluster.run("""assert (os.environ["RANK"], os.environ["WORLD_SIZE"]) == (str(rank), "2")
assert os.environ["MASTER_PORT"] and dist.get_world_size() == 2""")
    fails(MismatchError, cluster, "if rank: dist.barrier()", [0])


def test_a_group_that_only_one_member_makes_again(cluster):
    make = "group = dist.new_group([0, 1], use_local_synchronization=True)"
    cluster.run(f"{make}; dist.barrier(group); dist.destroy_process_group(group)")
    assert "new_group" in fails(MismatchError, cluster, f"if rank == 0: {make}", [1])
    cluster.run(f"{make}; dist.barrier(group); dist.destroy_process_group(group)")
