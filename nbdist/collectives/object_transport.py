"""Encoded objects between ranks: a header of fixed size, then whatever did not fit in it."""

import pickle
import struct
import threading
from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from nbdist.collectives.buckets import transfer
from nbdist.collectives.group_view import CPU, GroupView, Move, own_gpu
from nbdist.serialization.blocks import Block, allocate, memory_of
from nbdist.serialization.pickling import Encoded, Manifest

_HEADER_BYTES = 1024
_SIZES = struct.Struct("<QQ")
_ROOM = _HEADER_BYTES - _SIZES.size
_SIMPLE = 2**64 - 1  # In place of the first size.
_NO_BLOCKS = Manifest([], [])


class _NotSimple(Exception):
    pass


class _SimplePickler(pickle.Pickler):
    """Writes built-in values into a header. They always load, so no rank need confirm it."""

    def __init__(self) -> None:
        self.text = memoryview(bytearray(_HEADER_BYTES))
        with torch.inference_mode(False):
            self.header = torch.frombuffer(self.text, dtype=torch.uint8)
        self.room = self.text[_SIZES.size :]
        super().__init__(self, protocol=5)

    def reducer_override(self, obj: Any) -> NoReturn:
        raise _NotSimple

    def write(self, data: Any) -> None:
        """All at once, since pickle holds back far more than fits."""
        self.room[: len(data)] = data  # A ValueError if it does not fit.
        _SIZES.pack_into(self.text, 0, _SIMPLE, 0)


class _Thread(threading.local):
    def __init__(self) -> None:
        self.pickler = _SimplePickler()


_thread = _Thread()


def broadcast_if_simple(view: GroupView, obj: Any, src: int) -> bool:
    """On `src`: send a small object of built-in values in one call, or else do nothing."""
    pickler = _thread.pickler
    try:
        pickler.dump(obj)
    except (_NotSimple, ValueError, RecursionError):
        return False
    finally:
        pickler.clear_memo()
    header = pickler.header if view.carries_cpu else pickler.header.to(own_gpu())
    dist.broadcast(header, src, view.group)
    return True


def broadcast(view: GroupView, payload: Encoded, src: int) -> None:
    """On `src`."""
    move, outgoing = view.broadcast_from(src), _Outgoing(view, payload)
    move(outgoing.header)
    outgoing.send_rest(move)


def receive_broadcast(view: GroupView, src: int) -> Any:
    """On the other ranks: a simple object itself, or else an Encoded."""
    own = _thread.pickler
    header = own.header if view.carries_cpu else own.header.to(own_gpu())
    dist.broadcast(header, src, view.group)
    if header is not own.header:
        own.header.copy_(header)
    if _SIZES.unpack_from(own.text)[0] == _SIMPLE:
        return pickle.loads(own.room)
    return _receive_rest(view, own.header.clone(), view.broadcast_from(src))


def all_gather(view: GroupView, payload: Encoded) -> dict[int, Encoded]:
    """The other ranks' payloads, by global rank."""
    outgoing = _Outgoing(view, payload)
    headers = _blank_headers(view, view.size)
    dist.all_gather(headers, outgoing.header, view.group)
    received = {}
    for rank, header in zip(view.ranks, headers, strict=True):
        if rank == view.rank:
            outgoing.send_rest(view.broadcast_from(rank))
        else:
            received[rank] = _receive_rest(view, header, view.broadcast_from(rank))
    return received


def gather(view: GroupView, payload: Encoded | None, dst: int) -> dict[int, Encoded]:
    """On `dst`, which passes None, the other ranks' payloads."""
    if payload is not None:
        outgoing = _Outgoing(view, payload)
        dist.gather(outgoing.header, None, dst, view.group)
        outgoing.send_rest(view.send_to(dst))
        return {}
    own, *headers = _blank_headers(view, 1 + view.size)
    dist.gather(own, headers, dst, view.group)
    return {
        rank: _receive_rest(view, header, view.receive_from(rank))
        for rank, header in zip(view.ranks, headers, strict=True)
        if rank != dst
    }


def scatter(view: GroupView, payloads: dict[int, Encoded], src: int) -> Encoded | None:
    """This rank's payload, or None on `src`, which has one for each of the others."""
    own, unused = _blank_headers(view, 2)
    if view.rank != src:
        dist.scatter(own, None, src, view.group)
        return _receive_rest(view, own, view.receive_from(src))
    outgoing = {rank: _Outgoing(view, payload) for rank, payload in payloads.items()}
    headers = [unused if rank == src else outgoing[rank].header for rank in view.ranks]
    dist.scatter(own, headers, src, view.group)
    for rank in view.others:
        outgoing[rank].send_rest(view.send_to(rank))
    return None


class _Outgoing:
    def __init__(self, view: GroupView, payload: Encoded) -> None:
        self._view, self._payload = view, payload
        manifest = payload.manifest.to_bytes() if payload.blocks else b""
        text = _SIZES.pack(len(manifest), len(payload.skeleton))
        self._overflow = []
        if len(manifest) + len(payload.skeleton) <= _ROOM:
            text += manifest + payload.skeleton
        else:
            self._overflow = [
                np.frombuffer(part, np.uint8) for part in (manifest, payload.skeleton)
            ]
        header = bytearray(text.ljust(_HEADER_BYTES, b"\0"))
        self.header = torch.frombuffer(header, dtype=torch.uint8).to(view.transfer_device())

    def send_rest(self, move: Move) -> None:
        on_gpu = [spec.on_gpu for spec in self._payload.manifest.specs]
        _transfer(self._view, move, True, self._overflow, [False, False])
        _transfer(self._view, move, True, self._payload.blocks, on_gpu)


def _receive_rest(view: GroupView, header: Tensor, move: Move) -> Encoded:
    text = memory_of(header.cpu())
    sizes = _SIZES.unpack_from(text)
    if sum(sizes) <= _ROOM:
        text = text[_SIZES.size :]
        listing, skeleton = text[: sizes[0]], text[sizes[0] : sum(sizes)]
    else:
        overflow = [np.empty(size, np.uint8) for size in sizes]
        _transfer(view, move, False, overflow, [False, False])
        listing, skeleton = (part.data for part in overflow)
    manifest = pickle.loads(listing) if listing else _NO_BLOCKS
    on_gpu = [spec.on_gpu for spec in manifest.specs]
    blocks = allocate(manifest.specs, own_gpu() if any(on_gpu) else None)
    _transfer(view, move, False, blocks, on_gpu)
    return Encoded(skeleton, manifest, blocks)


def _blank_headers(view: GroupView, count: int) -> list[Tensor]:
    device = view.transfer_device()
    return [torch.zeros(_HEADER_BYTES, dtype=torch.uint8, device=device) for _ in range(count)]


def _transfer(
    view: GroupView, move: Move, sending: bool, blocks: Sequence[Block], on_gpu: list[bool]
) -> None:
    if blocks:
        tensors = [_as_tensor(b) if isinstance(b, np.ndarray) else b for b in blocks]
        transfer(view, move, sending, tensors, on_gpu)


def _as_tensor(array: np.ndarray) -> Tensor:
    if not array.size:
        return torch.empty(0, dtype=torch.uint8, device=CPU)
    return torch.frombuffer(memory_of(array), dtype=torch.uint8)
