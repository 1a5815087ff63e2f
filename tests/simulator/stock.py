"""Ranks of torch's own NCCL backend, as threads, each on a GPU of its own."""

import ctypes
import inspect
import os
import subprocess
import sys
import threading
from concurrent.futures import Future, as_completed
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist

from tests.support.leaks import wait_until

IS_NEW_BACKEND = hasattr(dist, "ProcessGroupNCCL2") and torch.__version__ >= "2.16"


def on(rank, action):
    """Starts `action` on a thread of that rank's."""
    result = Future()

    def run():
        try:
            torch.cuda.set_device(rank)
            result.set_result(action())
        except BaseException as error:
            result.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return result


def blocks_in(place, *futures):
    wait_until(lambda: ctypes.CDLL("libcuda.so.1").simulator_blocked(place.encode()), what=place)
    assert not any(future.done() for future in futures)


def ones(rank, count=4):
    return torch.ones(count, device=rank)


class Pair:
    """Two ranks of torch's own NCCL backend."""

    def __init__(self, connected=True, blocking=1, gpus=None):
        store, options = dist.HashStore(), dist.ProcessGroupNCCL.Options()
        options.config.blocking = blocking
        if IS_NEW_BACKEND:
            options.lazy_init = True

        def make(rank):
            device = [torch.device("cuda", rank if gpus is None else gpus[rank])] * IS_NEW_BACKEND
            return dist.ProcessGroupNCCL(store, rank, 2, options, *device)

        self.ranks = self.both(make)
        if connected:
            self.both(self.sum)

    def both(self, action):
        futures = [on(rank, partial(action, rank)) for rank in (0, 1)]
        for future in as_completed(futures):  # One that fails may leave the other waiting.
            future.result()
        return [future.result() for future in futures]

    def start_sum(self, rank, count=4):
        tensor = ones(rank, count)
        self.ranks[rank].allreduce([tensor]).wait()
        return tensor

    def sum(self, rank, count=4):
        return self.start_sum(rank, count)[0].item()

    def transfer(self, rank, count=4):
        tensor = ones(rank, count) * (5 + rank)
        (self.ranks[rank].recv if rank else self.ranks[rank].send)([tensor], 1 - rank, 0).wait()
        return tensor[0].item()

    def transfer_in_batch(self, rank):
        """On the group's own communicator, whichever backend this is."""
        tensor, backend = ones(rank) * (5 + rank), self.ranks[rank]
        backend._start_coalescing()
        (backend.recv if rank else backend.send)([tensor], 1 - rank, 0)
        backend._end_coalescing().wait()
        return tensor[0].item()


def in_new_process(function, *command, **env):
    """Its signal, and the last line that it says, apart from torch's log."""
    module, name = Path(inspect.getfile(function)).stem, function.__name__
    code = f"import os; from tests.simulator.{module} import {name}; {name}(); os._exit(0)"
    ended = subprocess.run(
        [*command, sys.executable, "-u", "-c", code],
        env=os.environ | {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "0", **env},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=100,
    )
    said = [line for line in ended.stdout.splitlines() if not line.startswith(("[W", "[E"))]
    return -ended.returncode, said[-1]
