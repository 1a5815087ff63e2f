"""What torch's profiler and dispatch modes see of our group, beside what they see of torch's."""

import warnings
from datetime import timedelta
from pprint import pformat

import pytest
import torch
import torch.distributed as dist

from nbdist import MismatchError
from nbdist.group import torch_internals
from tests.faults.conftest import NCCL, options
from tests.faults.healthy import fails

TRANSPORTS = ["native", "gloo", NCCL]


def stock_twin(device):
    store = dist.PrefixStore("twin", dist.new_group().get_group_store())
    rank, size = dist.get_rank(), dist.get_world_size()
    if device.type == "cuda":
        return torch_internals.stock_group(
            store, dist.ProcessGroupNCCL(store, rank, size), "nccl", "cuda"
        )
    interface = dist.ProcessGroupGloo.create_device(hostname="127.0.0.1")
    backend = torch_internals.gloo_backend(store, rank, size, interface, timedelta(seconds=60))
    return torch_internals.stock_group(store, backend, "gloo", "cpu")


def calls(group, device, async_op):
    """Each gives a Work or None. Two ranks make them."""
    first, how = group.rank() == 0, {"group": group, "async_op": async_op}
    one, two = (lambda: torch.ones(2, 3, device=device)), (lambda: torch.ones(4, 3, device=device))
    pair = lambda: [one(), one()]  # noqa: E731
    return {
        "all_reduce": lambda: dist.all_reduce(one(), **how),
        "strided": lambda: dist.all_reduce(one().T if device.type == "cpu" else one(), **how),
        "broadcast": lambda: dist.broadcast(one(), group_src=0, **how),
        "reduce": lambda: dist.reduce(one(), group_dst=0, **how),
        "all_gather": lambda: dist.all_gather(pair(), one(), **how),
        "all_gather_single": lambda: dist.all_gather_into_tensor(two(), one(), **how),
        "gather": lambda: dist.gather(one(), pair() if first else None, group_dst=0, **how),
        "scatter": lambda: dist.scatter(one(), pair() if first else None, group_src=0, **how),
        "reduce_scatter_single": lambda: dist.reduce_scatter_tensor(one(), two(), **how),
        "reduce_scatter": lambda: dist.reduce_scatter(one(), pair(), **how),
        "all_to_all": lambda: dist.all_to_all(pair(), pair(), **how),
        "all_to_all_single": lambda: dist.all_to_all_single(two(), two(), **how),
        "all_reduce_coalesced": lambda: group.allreduce_coalesced([one(), two()]),
        "all_gather_coalesced": lambda: group.allgather_into_tensor_coalesced([two()], [one()]),
        "reduce_scatter_coalesced": lambda: group.reduce_scatter_tensor_coalesced([one()], [two()]),
        "transfer": lambda: group.send([one()], 1, 0) if first else group.recv([one()], 0, 0),
        "barrier": lambda: dist.barrier(**how),
    }


def finish(work):
    if work is not None:
        work.wait()


def differences(observe):
    """Where what `observe(call)` gives on our group is not what it gives on torch's."""
    warnings.simplefilter("ignore")
    ours = dist.group.WORLD
    device = ours.dispatcher.world.device
    stock, found = stock_twin(device), {}
    for async_op in (False, True):
        for name in calls(ours, device, async_op):
            if (name, device.type) == ("all_to_all", "cpu") and torch.__version__ < "2.13":
                continue  # gloo lacks it.
            seen = [observe(calls(group, device, async_op)[name]) for group in (ours, stock)]
            if seen[0] != seen[1] or not seen[1]:
                found[name, async_op] = seen
    torch.get_device_module(device).synchronize()
    stock.shutdown()
    return found


def profiled(call):
    with torch.autograd.profiler.profile(record_shapes=True) as profile:
        finish(call())
    shown = [e for e in profile.function_events if e.name.startswith(("c10d:", "gloo:", "nccl:"))]
    return sorted((e.name, e.input_shapes, e.is_async) for e in shown)


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_the_profiler_shows_each_call_as_it_does_for_torchs_group(ranks, transport):
    found = ranks(2, **options(transport, 2)).call(differences, profiled)
    assert found == [{}, {}], pformat(found)


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_a_dispatch_mode_sees_each_call_once(ranks, transport):
    def operators(call):
        from torch.utils._python_dispatch import TorchDispatchMode

        class Notes(TorchDispatchMode):
            def __torch_dispatch__(self, func, types, args=(), kwargs=None):
                seen.extend([str(func)] if func.namespace == "c10d" else [])
                return func(*args, **(kwargs or {}))

        seen = []
        with Notes():
            finish(call())
        return seen

    assert ranks(2, **options(transport, 2)).call(differences, operators) == [{}, {}]


@pytest.mark.parametrize("transport", ["native", NCCL])
def test_comm_debug_mode_counts_plain_functional_and_planned_calls(run, transport):
    cell = """
import nbdist
from torch.distributed.tensor import Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode
mesh = dist.device_mesh.init_device_mesh(device.type, (2,))
sharded = distribute_tensor(torch.arange(4.0), mesh, [Shard(0)])
x = torch.ones(2, device=device)
for _ in range(3): nbdist.all_reduce(x)
with CommDebugMode() as mode, torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
    nbdist.all_reduce(x)
    dist.all_reduce(x)
    whole = sharded.full_tensor().tolist()
counts = {str(operator): count for operator, count in mode.get_comm_counts().items()}
events = [e.name[5:] for e in profile.events() if e.name.startswith(dist.get_backend() + ":")]
found = counts, events.count("all_reduce"), len(events), x.tolist(), whole"""  # noqa: E501
    counts = {"c10d.allreduce_": 2, "c10d_functional.all_gather_into_tensor": 1}
    assert (
        run(cell, backend=transport).pull("found") == [(counts, 2, 3, [32, 32], [0, 1, 2, 3])] * 2
    )


def test_fake_tensors_make_no_call(ranks):
    def body():
        from torch._subclasses import FakeTensorMode

        ledger = dist.group.WORLD.dispatcher.ledger
        before = ledger.calls
        with FakeTensorMode():
            dist.all_reduce(torch.ones(3))
        return ledger.calls - before

    assert ranks(2).call(body) == [0, 0]


def test_an_event_lasts_until_its_call_ends_or_the_profiler_does(ranks):
    def body():
        store, x = dist.new_group().get_group_store(), torch.ones(1)
        if dist.get_rank() == 1:
            store.wait(["stopped"])
        with torch.profiler.profile() as profile:
            work = dist.all_reduce(x, async_op=True)
            with torch.profiler.record_function("meanwhile"):
                pass
        store.set("stopped", "")
        work.wait()
        ends = {event.name: event.time_range.end for event in profile.events()}
        return ends["gloo:all_reduce"] >= ends["meanwhile"], x.item()

    assert ranks(2).call(body)[0] == (True, 2)


def test_a_fault_under_the_profiler_is_diagnosed_and_healed(ranks):
    cluster = ranks(2)
    cell = "with torch.profiler.profile():\n    if rank == 0: dist.all_reduce(torch.ones(1))"
    assert "line 2" in fails(MismatchError, cluster, cell, [1])
    names = cluster.call(lambda: [name for name, *_ in profiled(dist.barrier)])
    assert names == [["c10d::barrier", "gloo:barrier"]] * 2
