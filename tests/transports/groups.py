"""Puts each transport under a real group, on running ranks."""

from contextlib import contextmanager, nullcontext

import pytest
import torch
import torch.distributed as dist

from nbdist.group.transports.base import TransportContext
from nbdist.group.transports.gloo import GlooTransport
from tests.gpu.support import ON_ONE_GPU, needs_gpu, on_nccl
from tests.transports.threads import OPENERS

MAX_RANKS = 5
ON_CPU = ["native", "native-general", "small-buffers", "emulated-gpu", "staged", "gloo"]
ON_GPU = ["cuda-ipc", "cuda-staged", "cuda-gloo", "cuda-nccl", "cuda-nccl-general"]
EVERY_KIND = [
    "native",
    *(pytest.param(kind, marks=pytest.mark.slow) for kind in ON_CPU[1:]),
    *(pytest.param(kind, marks=needs_gpu) for kind in ON_GPU),
]


def _allow(record):
    pass


def close_fast_path():
    """On a rank. No plan runs while the ledger has a guard."""
    open_fast_path()
    dist.group.WORLD.dispatcher.ledger.guards.append(_allow)


def open_fast_path():
    dist.group.WORLD.dispatcher.ledger.remove_guard(_allow)


@contextmanager
def slow_path():
    close_fast_path()
    try:
        yield
    finally:
        open_fast_path()


def start_on_gpus(ranks, size, backend):
    return ranks(size, **(on_nccl(size) if backend == "nccl" else ON_ONE_GPU))


def run_over(ranks, kind, size, function, *args):
    """Gives what `function(group, device, *args)` returns on each member of a new group."""
    if kind in ON_CPU:
        cluster = ranks(MAX_RANKS)
    else:
        cluster = start_on_gpus(ranks, MAX_RANKS, "nccl" if "nccl" in kind else "native")
    return cluster.call(_on_rank, kind, size, function, args)[-size:]


def _on_rank(kind, size, function, args):
    # The last ranks, so that a rank in the group is not the same number as in the world.
    group = dist.new_group(range(MAX_RANKS - size, MAX_RANKS))
    if group is dist.GroupMember.NON_GROUP_MEMBER:
        return None
    on_gpu = kind.startswith("cuda-")
    device = torch.device("cuda", torch.cuda.current_device()) if on_gpu else torch.device("cpu")
    road = slow_path if kind.endswith("-general") else nullcontext
    kind = kind.removesuffix("-general")
    if kind != "cuda-nccl":
        store = dist.PrefixStore("table", group.get_group_store())
        transports = group.dispatcher.transports
        replaced = transports[on_gpu]
        transports[on_gpu] = _open(kind, TransportContext(store, group.rank(), size, device))
        replaced.abort()
        replaced.close()
    with road():
        result = function(group, device, *args)
    dist.destroy_process_group(group)
    return result


def _open(kind, context):
    kind = kind.removeprefix("cuda-")
    transport = GlooTransport(context, one_host=True) if kind == "gloo" else OPENERS[kind](context)
    transport.connect()
    assert ("staged" in transport.note) == (kind == "staged"), transport.note
    return transport
