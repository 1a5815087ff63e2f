"""Moving many contiguous tensors in few calls, with little memory beyond their own."""

from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor

from nbdist.collectives.group_view import GroupView, Move
from nbdist.group import packing
from nbdist.serialization.blocks import fault_in, memory_of
from nbdist.serialization.storages import bytes_of

# From this size on, a call of its own costs less than two more copies.
_ALONE_BYTES = 128 * 1024
_PIECE_BYTES = 16 * 2**20
_LARGEST_BUCKET_BYTES = 8 * 2**20


def fill(sizes: Iterable[int], kinds: Iterable[object], limit: int) -> Iterator[list[int]]:
    """Indexes in buckets, each of one kind, and of at most `limit` bytes unless it holds one."""
    buckets: dict[object, tuple[list[int], int]] = {}
    for index, (size, kind) in enumerate(zip(sizes, kinds, strict=True)):
        if not size:
            continue
        members, used = buckets.get(kind) or ([], 0)
        if members and used + size > limit:
            yield members
            members, used = [], 0
        members.append(index)
        buckets[kind] = members, used + size
    for members, _ in buckets.values():
        yield members


def transfer(
    view: GroupView,
    move: Move,
    sending: bool,
    tensors: Sequence[Tensor],
    on_gpu: Sequence[bool],
    *,
    limit: int | None = None,
    kinds: Iterable[object] | None = None,
) -> None:
    """Send `tensors`, or fill them. `on_gpu` says where each is on the sender."""
    if limit is None:
        limit = min(max(sum(t.nbytes for t in tensors) // 64, _ALONE_BYTES), _LARGEST_BUCKET_BYTES)
        kinds = (index if t.nbytes >= _ALONE_BYTES else None for index, t in enumerate(tensors))
    sizes = (tensor.nbytes for tensor in tensors)
    room = None  # Reused, since a new one for each bucket would fragment the heap.
    for members in fill(sizes, zip(on_gpu, kinds or on_gpu, strict=True), limit):
        first, transfer_device = tensors[members[0]], view.transfer_device(on_gpu[members[0]])
        if len(members) == 1:
            is_bytes = first.dtype is torch.uint8 and first.dim() == 1
            _move_bytes(move, sending, first if is_bytes else bytes_of(first), transfer_device)
            continue
        parts = [tensors[index] for index in members]
        size = sum(part.nbytes for part in parts)
        if room is None or len(room) < size or room.device != first.device:
            room = bucket = None  # Before the next is allocated.
            room = first.new_empty(size, dtype=torch.uint8)
        bucket = room[:size]
        if sending:
            packing.pack(parts, bucket)
        _move_bytes(move, sending, bucket, transfer_device)
        if not sending:
            packing.unpack(bucket, parts)


def _move_bytes(move: Move, sending: bool, data: Tensor, transfer_device: torch.device) -> None:
    # Both sides must cut alike, though only one of them may need to stage.
    for piece in data.split(_PIECE_BYTES) if data.nbytes > _PIECE_BYTES else (data,):
        if not sending and piece.is_cpu and piece.nbytes >= _ALONE_BYTES:
            fault_in(memory_of(piece))
        if piece.device == transfer_device:
            move(piece)
        elif sending:
            move(piece.to(transfer_device))
        else:
            staged = torch.empty_like(piece, device=transfer_device)
            move(staged)
            piece.copy_(staged)
