"""Pickled objects between ranks: a header of fixed size, then whatever did not fit in it."""

import pickle
import struct
import threading
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from nbdist.collectives.buckets import transfer
from nbdist.collectives.group_view import CPU, GroupView, Move, own_gpu
from nbdist.serialization.blocks import Block, Spec, allocate, memory_of
from nbdist.serialization.pickling import Encoded, Manifest

Payload = bytes | Encoded
"""Bytes are a pickle that is sure to load, so no rank need confirm that it has."""

_HEADER_BYTES = 1024
_SIZES = struct.Struct("<qq")  # Of the manifest and of the pickle.
_START = _SIZES.size
_BARE = -1  # The size of the manifest, where the payload is bytes.
_MAX_SIMPLE_BYTES = 64 * 1024  # This much may be pickled in vain.
_NO_BLOCKS = Manifest([], [])


class _NotSimple(Exception):
    pass


class _SimplePickler(pickle.Pickler):
    def __init__(self) -> None:
        self.written: bytes | None = None
        super().__init__(self, protocol=5)

    def reducer_override(self, obj: Any) -> NoReturn:
        raise _NotSimple

    def write(self, data: Any) -> None:
        """Take the whole pickle. It comes in parts only if it is longer than the limit."""
        if self.written is not None or len(data) >= _MAX_SIMPLE_BYTES:
            raise _NotSimple
        self.written = data


class _Headers:
    """Room for a rank's own header, and for `count` more. Each has a tensor and its text."""

    def __init__(self, count: int) -> None:
        memory = memoryview(bytearray((1 + count) * _HEADER_BYTES))
        texts = [memory[at : at + _HEADER_BYTES] for at in range(0, len(memory), _HEADER_BYTES)]
        with torch.inference_mode(False):
            self._whole = torch.frombuffer(memory, dtype=torch.uint8)
            self._own, *self._each = (torch.frombuffer(t, dtype=torch.uint8) for t in texts)
        self.own, *self.each = texts

    def move(self, view: GroupView, call: Callable[[Tensor, list[Tensor]], Any]) -> None:
        """Give `call` the tensors, on a device that the group can carry."""
        if view.carries_cpu:
            call(self._own, self._each)
        else:
            staged = self._whole.to(own_gpu())
            own, *each = staged.split(_HEADER_BYTES)
            call(own, each)
            self._whole.copy_(staged)


class _Thread(threading.local):
    """What a thread reuses from call to call. None of the user's code runs while it is in use."""

    def __init__(self) -> None:
        self.pickler = _SimplePickler()
        self._headers: dict[int, _Headers] = {}

    def headers(self, count: int) -> _Headers:
        return self._headers.get(count) or self._headers.setdefault(count, _Headers(count))


_thread = _Thread()


def pickle_if_simple(obj: Any) -> bytes | None:
    """Pickle a small object of built-in values. Gives None for any other."""
    pickler = _thread.pickler
    try:
        pickler.dump(obj)
        return pickler.written
    except (_NotSimple, pickle.PicklingError, RecursionError):
        return None
    finally:
        pickler.written = None
        pickler.clear_memo()


def broadcast(view: GroupView, payload: Payload | None, src: int) -> Payload:
    """The payload of `src`. The others pass None."""
    headers = _thread.headers(0)
    rest = None if payload is None else _write(view, headers.own, payload)
    headers.move(view, lambda own, _: dist.broadcast(own, src, view.group))
    if rest:
        rest(view.broadcast_from(src))
    return payload or _read(view, headers.own, view.broadcast_from, src)


def all_gather(view: GroupView, payload: Payload) -> list[Payload]:
    """Every rank's payload, in the group's order."""
    headers = _thread.headers(view.size)
    rest = _write(view, headers.own, payload)
    headers.move(view, lambda own, each: dist.all_gather(each, own, view.group))
    payloads = []
    for index, rank in enumerate(view.ranks):
        if rank != view.rank:
            payloads.append(_read(view, headers.each[index], view.broadcast_from, rank))
            continue
        if rest:
            rest(view.broadcast_from(rank))
        payloads.append(payload)
    return payloads


def gather(view: GroupView, payload: Payload | None, dst: int) -> dict[int, Payload]:
    """On `dst`, which passes None, the other ranks' payloads, by global rank."""
    headers = _thread.headers(view.size if payload is None else 0)
    rest = None if payload is None else _write(view, headers.own, payload)
    headers.move(view, lambda own, each: dist.gather(own, each or None, dst, view.group))
    if rest:
        rest(view.send_to(dst))
    return {
        rank: _read(view, text, view.receive_from, rank)
        for rank, text in zip(view.ranks, headers.each, strict=False)
        if rank != dst
    }


def scatter(view: GroupView, payloads: dict[int, Payload], src: int) -> Payload:
    """This rank's payload. `src` has one for each of the others, and gets one of those back."""
    headers = _thread.headers(view.size if view.rank == src else 0)
    rests = [
        (rank, _write(view, text, payloads[rank]))
        for rank, text in zip(view.ranks, headers.each, strict=False)
        if rank != src
    ]
    headers.move(view, lambda own, each: dist.scatter(own, each or None, src, view.group))
    for rank, rest in rests:
        if rest:
            rest(view.send_to(rank))
    return payloads[view.others[0]] if rests else _read(view, headers.own, view.receive_from, src)


def _write(view: GroupView, text: memoryview, payload: Payload) -> Callable[[Move], None] | None:
    """Fill a header. The result, if any, sends what did not fit."""
    if isinstance(payload, bytes):
        _SIZES.pack_into(text, 0, _BARE, len(payload))
        if (end := _START + len(payload)) > _HEADER_BYTES:
            return lambda move: _transfer(view, move, True, [np.frombuffer(payload, np.uint8)])
        text[_START:end] = payload
        return None
    listing, specs = payload.manifest.to_bytes() if payload.blocks else b"", payload.manifest.specs
    _SIZES.pack_into(text, 0, len(listing), len(payload.skeleton))
    parts: list[Any] = [listing, payload.skeleton]
    end = _START + len(listing) + len(payload.skeleton)
    if is_whole := _blocks_fit(specs, end):
        parts += [memory_of(block) for block in payload.blocks if block.nbytes]
    if end <= _HEADER_BYTES:
        joined = b"".join(parts)
        text[_START : _START + len(joined)] = joined

    def send_rest(move: Move) -> None:
        if end > _HEADER_BYTES:
            _transfer(view, move, True, [np.frombuffer(part, np.uint8) for part in parts])
        _transfer(view, move, True, payload.blocks, specs)

    return None if is_whole else send_rest


def _read(view: GroupView, text: memoryview, reach: Callable[[int], Move], rank: int) -> Payload:
    """Read the header that `rank` wrote, and receive what did not fit."""
    listed, pickled = _SIZES.unpack_from(text)
    end = _START + max(listed, 0) + pickled
    listing: Any
    if end > _HEADER_BYTES:
        parts = [np.empty(size, np.uint8) for size in (max(listed, 0), pickled)]
        _transfer(view, reach(rank), False, parts)
        listing, skeleton = (part.data for part in parts)
    else:
        listing, skeleton = text[_START : end - pickled], text[end - pickled : end]
    if listed == _BARE:
        return skeleton.tobytes()
    if end <= _HEADER_BYTES:
        skeleton = memoryview(skeleton.tobytes())
    manifest = pickle.loads(listing) if listing else _NO_BLOCKS
    specs = manifest.specs
    blocks = allocate(specs, own_gpu() if any(spec.on_gpu for spec in specs) else None)
    if not _blocks_fit(specs, end):
        _transfer(view, reach(rank), False, blocks, specs)
        return Encoded(skeleton, manifest, blocks)
    for block in blocks:
        if block.nbytes:
            memory_of(block)[:] = text[end : (end := end + block.nbytes)]
    return Encoded(skeleton, manifest, blocks)


def _blocks_fit(specs: list[Spec], used: int) -> bool:
    """Whether these blocks travel in a header, of which `used` bytes are taken."""
    fit = used + sum(spec.nbytes for spec in specs) <= _HEADER_BYTES
    return fit and not any(spec.on_gpu for spec in specs)


def _transfer(
    view: GroupView, move: Move, sending: bool, blocks: Sequence[Block], specs: Sequence[Spec] = ()
) -> None:
    if blocks:
        tensors = [_as_tensor(b) if isinstance(b, np.ndarray) else b for b in blocks]
        on_gpu = [spec.on_gpu for spec in specs] or [False] * len(blocks)
        transfer(view, move, sending, tensors, on_gpu)


def _as_tensor(array: np.ndarray) -> Tensor:
    if not array.size:
        return torch.empty(0, dtype=torch.uint8, device=CPU)
    return torch.frombuffer(memory_of(array), dtype=torch.uint8)
