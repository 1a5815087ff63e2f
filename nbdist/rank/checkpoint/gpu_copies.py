"""Copies a snapshot's tensors from the GPU, with as little of that as can be in the pause.

Large tensors are digested where they are. One that the last snapshot holds, or that a lower rank
of this host is about to hold, is not copied. Those of an optimiser go on a side stream, which only
the next step waits for. Something else may write to one first, so its copy is digested again.
"""

import ctypes
import os
import pickle
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import Any

import psutil
import torch
from torch import Tensor

from nbdist.group.transports.base import TransportThread
from nbdist.protocol import keeping
from nbdist.protocol.checkpoints import Save
from nbdist.protocol.control import Spawn
from nbdist.rank.checkpoint import memory
from nbdist.rank.checkpoint.index import Refused
from nbdist.rank.checkpoint.memory import Arena, Extent, Segment
from nbdist.rank.integrations import optimizers
from nbdist.rank.state import digests
from nbdist.rank.state.tensors import local

_MIN_BYTES = 2**16  # A smaller one is not worth its digest.
_POLL_SECONDS = 0.001
_NEIGHBOUR_SECONDS = 5.0  # For one that may have refused the snapshot.
_MAX_SECONDS = 300.0
_RELAXED = 2  # cudaStreamCaptureModeRelaxed


class GpuCopies:
    """One rank's copies from its GPU. Only `verify` runs off the main thread, and calls no CUDA."""

    def __init__(self, order: Spawn, device: torch.device, arena: Arena) -> None:
        self._address, self._rank, self._device = order.memory, order.rank, device
        self._neighbours = range(order.rank - order.local_rank, order.rank)
        self._awaited: set[int] = set()
        self._arena = arena
        self._digests: dict[str, int] = {}
        self._pinned: dict[str, bool] = {}  # Each segment that has been tried, and how it went.
        self._pinning: TransportThread | None = None
        self._copied: torch.cuda.Event | None = None
        self._deferred: list[tuple[int, Tensor, int]] = []  # An address, its copy, and its digest.
        self._written_early: set[int] = set()

    @cached_property
    def _side(self) -> Any:
        return torch.cuda.Stream(self._device)

    @cached_property
    def _flag(self) -> Tensor:
        """A byte on the host, which the side stream sets when all has arrived."""
        return torch.ones(1, dtype=torch.uint8, device="cpu", pin_memory=True)

    def settle(self) -> None:
        """Wait until nothing writes to the segments, or pins one."""
        if self._pinning is not None:
            self._pinning.join()
        if self._copied is not None:
            self._copied.synchronize()
        self._pinning, self._copied, self._deferred = None, None, []
        self._pinned = {n: done for n, done in self._pinned.items() if n in self._arena.segments}

    @contextmanager
    def sharing(self, order: Save, extents: Mapping[str, Extent]) -> Iterator[None]:
        """Have the higher ranks wait for the `extents`, which this block fills in."""
        self._digests = {}
        self._arena.post("begun", order.buffer.serial, pickle.dumps((order.new_run, os.getpid())))
        try:
            yield
        finally:
            held = {digest: extents[k] for k, digest in self._digests.items() if k in extents}
            self._arena.post("held", order.buffer.serial, pickle.dumps((order.new_run, held)))

    def find(
        self, order: Save, values: Mapping[str, Tensor], kept: Collection[Extent]
    ) -> dict[str, Extent]:
        """Give the extents that hold these tensors, among those `kept` or a lower rank's."""
        hasher = digests.Hasher()
        self._digests = {
            key: hasher.of_tensor(each)
            for key, each in values.items()
            if each.device == self._device and each.nbytes >= _MIN_BYTES
        }
        held: dict[int, Extent] = {}
        for last in order.kept[:1]:
            own = memory.read(self._address, self._rank, "held", last.serial)
            held |= {d: at for d, at in (pickle.loads(own)[1] if own else {}).items() if at in kept}
        # One that has never posted here may be on another host, and is waited for only once.
        present = {name.partition(".")[0] for name in keeping.names(self._address)}
        deadline = time.monotonic() + _NEIGHBOUR_SECONDS
        for rank in self._neighbours if self._digests else ():
            if str(rank) in present or rank not in self._awaited:
                self._awaited.add(rank)
                held |= self._held_by(rank, order, deadline - time.monotonic())
        return {key: held[digest] for key, digest in self._digests.items() if digest in held}

    def copy(self, copies: Mapping[str, tuple[Tensor, Tensor, str]]) -> None:
        """Begin each copy, given as its source, its target and that one's segment."""
        steady = _of_optimizers() - self._written_early
        later = []
        for key, (source, target, segment) in copies.items():
            pinned, address = self._pinned.get(segment, False), source.untyped_storage().data_ptr()
            if pinned and key in self._digests and address in steady:
                later.append((source, target))
                self._deferred.append((address, target, self._digests[key]))
            else:
                target.copy_(source, non_blocking=pinned)
        self._flag.zero_()
        self._side.wait_stream(torch.cuda.current_stream(self._device))
        with torch.cuda.stream(self._side):
            for source, target in later:
                target.copy_(source, non_blocking=True)
                source.record_stream(self._side)
            self._flag.copy_(torch.ones_like(self._flag, device=self._device), non_blocking=True)
            self._copied = self._side.record_event()
        optimizers.before_next_step = self._wait_on_gpu
        if new := {name for _, _, name in copies.values()} - self._pinned.keys():
            self._pinning = TransportThread(self._pin, "nbdist-pinning", new)
            self._pinning.start()

    def forget(self) -> None:
        """Note that the keeper has been emptied, which hides who the neighbours are."""
        self.settle()
        self._awaited.clear()

    def verify(self) -> bool:
        """Wait for the copies, and say whether each is of the tensor as it was in the pause."""
        if self._copied is not None and not _wait(self._flag.numpy().any, _MAX_SECONDS):
            raise Refused(f"The GPU has not finished its copies in {_MAX_SECONDS:g} s")
        digest_of = digests.Hasher().of_tensor
        wrong = {at for at, copy, digest in self._deferred if digest_of(copy) != digest}
        self._written_early |= wrong
        return not wrong

    def _wait_on_gpu(self) -> None:
        if self._copied is not None and not torch.cuda.is_current_stream_capturing():
            torch.cuda.current_stream(self._device).wait_event(self._copied)

    def _held_by(self, rank: int, order: Save, seconds: float) -> dict[int, Extent]:
        """Wait until a neighbour has found room. If it does not, this rank copies for itself."""

        def posted(topic: str) -> Any:
            data = memory.read(self._address, rank, topic, order.buffer.serial)
            token, value = pickle.loads(data) if data else ("", None)
            return value if token == order.new_run else None  # A killed cluster's may be there.

        if pid := _wait(lambda: posted("begun"), seconds):
            _wait(lambda: posted("held") is not None or not psutil.pid_exists(pid), _MAX_SECONDS)
        return posted("held") or {}

    def _pin(self, names: Collection[str]) -> None:
        """Pin these segments for later snapshots. One that cannot be is copied to in the pause."""
        with suppress(AttributeError):  # Or a capture on the main thread would be spoiled.
            mode = ctypes.c_int(_RELAXED)
            ctypes.CDLL(None).cudaThreadExchangeStreamCaptureMode(ctypes.byref(mode))
        torch.cuda.set_device(self._device)
        for name in names:
            segment = self._arena.segments[name]
            self._pinned[name] = segment.in_memory and _register(segment)


def _register(segment: Segment) -> bool:
    runtime, address = torch.cuda.cudart(), segment.address
    if int(runtime.cudaHostRegister(address, len(segment.data), 0)):
        return False
    segment.on_release = lambda: runtime.cudaHostUnregister(address)
    return True


def _of_optimizers() -> set[int]:
    """Give the storages that only a step is expected to write to."""
    tensors: list[Any] = []
    for optimizer in list(optimizers.histories):
        tensors += [each for group in optimizer.param_groups for each in group["params"]]
        states = (own for own in optimizer.state.values() if isinstance(own, Mapping))
        tensors += [each for own in states for each in own.values() if isinstance(each, Tensor)]
    dense = (t for t in map(local, tensors) if type(t) is Tensor and t.layout is torch.strided)
    return {each.untyped_storage().data_ptr() for each in dense}


def _wait(condition: Callable[[], Any], seconds: float) -> Any:
    deadline = time.monotonic() + seconds
    while not (value := condition()) and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
    return value
