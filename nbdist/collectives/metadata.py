"""A tensor described, so that a rank which has not seen it can make room for it."""

from typing import NamedTuple

import torch
from torch import Tensor

from nbdist.serialization.tensors import join_sparse, split_sparse

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


class DenseMeta(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    on_gpu: bool
    channels_last: bool

    @classmethod
    def of(cls, tensor: Tensor) -> "DenseMeta":
        order = _CHANNELS_LAST.get(tensor.dim())
        last = order is not None and tensor.is_contiguous(memory_format=order)
        return cls(tuple(tensor.shape), tensor.dtype, tensor.is_cuda, last)

    @property
    def order(self) -> torch.memory_format:
        return _CHANNELS_LAST[len(self.shape)] if self.channels_last else torch.contiguous_format

    def empty(self, device: torch.device) -> Tensor:
        return torch.empty(self.shape, dtype=self.dtype, device=device, memory_format=self.order)

    def memory(self, tensor: Tensor) -> Tensor:
        """The values in this memory format, contiguous: a view if they already lie so."""
        if tensor.is_conj() or tensor.is_neg():
            tensor = tensor.resolve_conj().resolve_neg()
        if self.channels_last:
            tensor = tensor.movedim(1, -1)
        return tensor.contiguous()


class TensorMeta(NamedTuple):
    """`parts` is the tensor itself if it is dense, and otherwise its indices and values."""

    layout: torch.layout
    shape: tuple[int, ...]
    parts: tuple[DenseMeta, ...]
    coalesced: bool = False

    def join(self, parts: list[Tensor]) -> Tensor:
        if self.layout is torch.strided:
            return parts[0]
        return join_sparse(parts, self.layout, self.shape, self.coalesced)


def take_apart(tensor: Tensor) -> tuple[TensorMeta, list[Tensor]]:
    """A tensor's metadata, and the memory of each of its parts."""
    if tensor.requires_grad:
        tensor = tensor.detach()
    if tensor.layout is torch.strided:
        dense = DenseMeta.of(tensor)
        return TensorMeta(torch.strided, dense.shape, (dense,)), [dense.memory(tensor)]
    parts, layout, shape, coalesced = split_sparse(tensor)
    meta = TensorMeta(layout, shape, tuple(map(DenseMeta.of, parts)), coalesced)
    return meta, [dense.memory(part) for dense, part in zip(meta.parts, parts, strict=True)]
