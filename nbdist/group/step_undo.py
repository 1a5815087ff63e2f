"""Ways to take back an optimiser's step that is queued on the GPU behind a call that has failed.

Each is prepared before the step is queued, at almost no cost. It is `secure`d while the step is
still stuck, and `undo`ne after the abort has let the step run.
"""

import functools
import os
import threading
from typing import Any

import torch
from torch import Tensor
from torch.optim import SGD, Adam, Optimizer

from nbdist import cgroups
from nbdist.group.transports.base import TransportThread

_STAGING_BYTES = 8 * 2**20
_STALL_SECONDS = 3.0
_SHARE_OF_FREE_MEMORY = 0.8
_DEFAULT_CONNECTIONS = 8  # CUDA's. With fewer, a copy may have to queue behind a stuck kernel.


def is_torchs_own(optimizer: Optimizer) -> bool:
    """Whether its step only writes its parameters and its `state`, and those in place."""
    own = type(optimizer).step.__module__.startswith("torch.optim.")
    return own and not isinstance(optimizer, torch.optim.LBFGS | torch.optim.SparseAdam)


def is_fused(optimizer: Optimizer) -> bool:
    """Whether its kernels skip the step when `found_inf` is set, as they do for a GradScaler."""
    fused = all(group.get("fused") for group in optimizer.param_groups)
    return fused and isinstance(optimizer, Adam | SGD)


def _can_copy(optimizer: Optimizer) -> bool:
    """Whether the host has room for every local rank's copy of such an optimiser's tensors."""
    connections = os.environ.get("CUDA_DEVICE_MAX_CONNECTIONS", "")
    if connections.isdecimal() and int(connections) < _DEFAULT_CONNECTIONS:
        return False
    parameters = [_local(p) for group in optimizer.param_groups for p in group["params"]]
    if not all(type(p) in (Tensor, torch.nn.Parameter) and p.is_cuda for p in parameters):
        return False
    needed = sum(map(len, _storages(_trained(optimizer), list(optimizer.state.values()))))
    needed *= int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return needed < _SHARE_OF_FREE_MEMORY * cgroups.free_memory()


class Undo:
    """The host's part of a step: its counters, and the state that a first step creates."""

    has_leaked = False  # Whether later work on the GPU may have read what the step wrote.

    def __init__(self, optimizer: Optimizer) -> None:
        self._states = list(filter(None, optimizer.state.values()))
        values = (value for state in self._states for value in state.values())
        self._counters = [value for value in values if isinstance(value, Tensor) and value.is_cpu]
        self._counts = [counter.tolist() for counter in self._counters]

    def after_step(self, optimizer: Optimizer) -> None:
        """The step has been queued, or has raised."""

    def secure(self, optimizer: Optimizer, after: Any) -> bool:
        """False if that failed. `after` is an event at the end of the optimiser's previous step."""
        raise NotImplementedError

    def undo(self, optimizer: Optimizer) -> bool:
        """False if the step turns out to have run in time, and so stands."""
        for counter, count in zip(self._counters, self._counts, strict=True):
            counter.copy_(torch.tensor(count, dtype=counter.dtype, device="cpu"))
        earlier = set(map(id, self._states))
        for state in optimizer.state.values():
            if id(state) not in earlier:
                state.clear()
        return True


class Skip(Undo):
    """Has a fused optimiser read a flag in pinned memory, at the moment at which its step runs."""

    def __init__(self, optimizer: Any, flag: Tensor, device: torch.device) -> None:
        super().__init__(optimizer)
        self._flag = flag.zero_()
        self._skipped = torch.empty_like(flag, device=device).copy_(flag, non_blocking=True)
        self._scalers = scalers = getattr(optimizer, "found_inf", None)
        self._given = self._skipped if scalers is None else self._skipped.maximum(scalers)
        optimizer.found_inf = self._given

    def after_step(self, optimizer: Any) -> None:
        if getattr(optimizer, "found_inf", None) is not self._given:
            return
        if self._scalers is None:
            del optimizer.found_inf
        else:
            optimizer.found_inf = self._scalers

    def secure(self, optimizer: Optimizer, after: Any) -> bool:
        self._flag.fill_(1)
        return True

    def undo(self, optimizer: Optimizer) -> bool:
        return bool(self._skipped.item()) and super().undo(optimizer)


class Copy(Undo):
    """Copies the weights and the state to the host while a kernel is stuck, and back afterwards.

    A thread that is blocked in a pageable copy, a full launch queue or a kernel's first load holds
    a lock of the driver's, which stalls every other thread's copies. So this works only while the
    thread that steps does nothing but wait for the step's calls.
    """

    has_leaked = True  # It serves CUDA graphs, in which later work follows the step at once.

    def __init__(self, optimizer: Optimizer, device: torch.device) -> None:
        super().__init__(optimizer)
        self._device = device
        self._staging, self._stream = _staging(device)
        self._parameters = _trained(optimizer)
        self._copies: list[tuple[Tensor, Tensor]] = []
        self._is_whole = False

    def secure(self, optimizer: Optimizer, after: Any) -> bool:
        if not _can_copy(optimizer):
            return False
        # On a thread that can be left behind, since one of the user's may hold that lock.
        copier, copied = TransportThread(self._copy_out, "nbdist-rescue", after), -1
        copier.start()
        while copier.is_alive() and copied != len(self._copies):
            copied = len(self._copies)
            copier.join(_STALL_SECONDS)
        return self._is_whole

    def undo(self, optimizer: Optimizer) -> bool:
        for chunk, copy in self._copies:
            chunk.copy_(copy)
        return super().undo(optimizer)

    def _copy_out(self, after: Any) -> None:
        torch.cuda.set_device(self._device)
        after.synchronize()
        with _staging_lock, torch.cuda.stream(self._stream):
            for storage in _storages(self._parameters, self._states):
                whole = torch.empty(0, dtype=torch.uint8, device=self._device).set_(storage)
                for chunk in whole.split(_STAGING_BYTES):
                    staged = self._staging[: len(chunk)].copy_(chunk, non_blocking=True)
                    self._stream.synchronize()
                    self._copies.append((chunk, torch.empty_like(staged, pin_memory=False)))
                    self._copies[-1][1].copy_(staged)
        self._is_whole = True


_staging_lock = threading.Lock()


@functools.cache
def _staging(device: torch.device) -> tuple[Tensor, torch.cuda.Stream]:
    """Made in advance, since pinning memory can wait for the GPU.

    torch hands out its streams in turn, so one of the usual two priorities could be stuck too.
    """
    buffer = torch.empty(_STAGING_BYTES, dtype=torch.uint8, device="cpu", pin_memory=True)
    return buffer, torch.cuda.Stream(device, priority=-3)


def _trained(optimizer: Optimizer) -> list[Tensor]:
    """Give the parameters that it trains, as plain tensors."""
    trained = (p for group in optimizer.param_groups for p in group["params"] if p.requires_grad)
    return [p.data if type(p) is torch.nn.Parameter else p for p in trained]


def _storages(parameters: list[Tensor], states: list[dict[str, Any]]) -> list[torch.UntypedStorage]:
    """The GPU memory that a step writes, each piece once."""
    tensors = [v for state in states for v in list(state.values()) if isinstance(v, Tensor)]
    storages = (_local(t).untyped_storage() for t in (*parameters, *tensors) if t.is_cuda)
    return list({storage.data_ptr(): storage for storage in storages}.values())


def _local(tensor: Any) -> Tensor:
    with torch.no_grad():
        return tensor.to_local() if hasattr(tensor, "to_local") else tensor
