"""Transports whose ranks are threads of this process, for tests that must see all sides at once."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import torch
import torch.distributed as dist

from nbdist.group.calls import Call, describe
from nbdist.group.transports import native
from nbdist.group.transports.base import TransportContext

CPU = torch.device("cpu")
SMALL_SLOT = 4096


def _emulated(context, **options):
    from nbdist import _native

    return native.open_shared_gpu(context, _native.emulated_runtime(), **options)


OPENERS = {
    "native": native.open_host,
    "small-buffers": lambda context: native.open_host(context, (SMALL_SLOT,)),
    "emulated-gpu": lambda context: _emulated(context, slot_bytes=SMALL_SLOT),
    # The buffers cannot be divided, so CUDA IPC is given up, with or without a GPU.
    "staged": lambda context: native.open_shared_gpu(context, slot_bytes=1),
    "ipc": native.open_shared_gpu,
    "small-ipc": lambda context: native.open_shared_gpu(context, slot_bytes=SMALL_SLOT),
}


def together(size, action):
    """Gives what `action(rank)` returned or raised, by rank."""
    with ThreadPoolExecutor(size) as pool:
        futures = [pool.submit(action, rank) for rank in range(size)]
    return [future.exception() or future.result() for future in futures]


@contextmanager
def members(size, opener=native.open_host, timeout=30):
    store = dist.HashStore()
    transports = together(
        size, lambda rank: opener(TransportContext(store, rank, size, CPU, timeout))
    )
    for transport in transports:
        if isinstance(transport, BaseException):
            raise transport
    try:
        yield transports
    finally:
        for transport in transports:
            transport.abort()
            transport.close()


def issue(transport, name, inputs=(), outputs=None, op="", root=None, blocking=False, **fields):
    """With no `outputs`, the call is in place."""
    inputs = list(inputs)
    call = Call(name, inputs, inputs if outputs is None else outputs, op, root)
    for field, value in fields.items():
        setattr(call, field, value)
    context = transport.context
    described = describe(call, context.rank, range(context.size))
    call.signature, call.digest, call.nbytes, call.on_gpu = described
    return transport.issue(call, blocking)


def run(transport, *args, **options):
    if pending := issue(transport, *args, blocking=True, **options):
        pending.wait()


def send(transport, tensor, peer, tag=0):
    return issue(transport, "send", [tensor], [], root=peer, tag=tag)


def recv(transport, tensor, peer, tag=0):
    return issue(transport, "recv", [], [tensor], root=peer, tag=tag)
