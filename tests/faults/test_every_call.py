"""Each kind of call meets each kind of fault on NCCL, which connects a kind at its first use."""

import itertools

import pytest

from nbdist import MismatchError, RankDiedError, RankError
from tests.faults.healthy import fails
from tests.gpu.support import needs_gpu, on_nccl
from tests.transports import table

pytestmark = needs_gpu

CALLS = [call.__name__ for call in table.REDUCTIONS + table.MOVES]
FAULTS = {
    "raises": (RankError, "assert rank != last\nmake()"),
    "skips": (MismatchError, "if rank != last: make()"),
    "differs": (MismatchError, "make(dtype=torch.int32 if rank == last else torch.float32)"),
    "dies": (RankDiedError, "if rank == last: import os; os._exit(1)\nmake()"),
}
# The ranks, the members of the last one's group, and how to make the groups.
PLACES = {
    "world of 2": (2, [0, 1], "group = dist.group.WORLD"),
    "world of 3": (3, [0, 1, 2], "group = dist.group.WORLD"),
    "subgroup": (4, [1, 2, 3], "group = dist.new_group([1, 2, 3])"),
    "mesh": (4, [1, 3], "group = dist.device_mesh.init_device_mesh('cuda', (2, 2)).get_group(0)"),
}
MOMENTS = ["first", "later", "first after a heal", "later after a heal"]
# A new rank can run this alone.
DEFINE = """from tests.transports import table
last = world_size - 1
def make(**options):
    if name is not None:
        group = dist.distributed_c10d._resolve_process_group(name)
        getattr(table, call)(table.Case(group, device, **options))"""


def cases():
    """Every call with every fault, at places and moments in turn. The rest are `exhaustive`."""
    for (p, place), (c, call), (f, fault), (m, moment) in itertools.product(
        *map(enumerate, (PLACES, CALLS, FAULTS, MOMENTS))
    ):
        chosen = p == (c + f) % 4 and m == (c + c // 4 + 3 * f) % 4
        marks = [] if chosen else pytest.mark.exhaustive
        yield pytest.param(call, fault, place, moment, marks=marks)


@pytest.mark.parametrize(("call", "fault", "place", "moment"), list(cases()))
@pytest.mark.long_if(when=lambda place, **_: place in ("world of 3", "subgroup"))
def test_it_is_named_and_the_call_works_afterwards(ranks, call, fault, place, moment):
    (size, members, grouping), (error, cell) = PLACES[place], FAULTS[fault]
    cluster, last = ranks(size, fresh=True, **on_nccl(size)), size - 1
    cluster.push({"call": call, "keep": 41})
    cluster.run(f"{grouping}\nname = getattr(group, 'group_name', None)\n{DEFINE}")
    name = cluster.pull("name", rank=last)
    if "after a heal" in moment:
        fails(MismatchError, cluster, "if rank != last: dist.barrier()", [last])
    if "later" in moment:
        cluster.run("make()")

    with pytest.raises(error) as caught:
        cluster.run(cell)
    assert type(caught.value) is error, caught.value
    if fault == "differs" and call in ("send_and_recv", "exchange_in_a_batch"):
        assert caught.value.ranks in [[peer, last] for peer in members], caught.value
    else:
        undecided = fault == "differs" and len(members) == 2
        assert caught.value.ranks == (members if undecided else [last]), caught.value

    if fault == "dies":
        cluster.push({"call": call, "keep": 41, "name": name}, ranks=last)
        cluster.run(DEFINE, ranks=last)
    cluster.run("make()")
    assert cluster.pull("keep") == [41] * size
