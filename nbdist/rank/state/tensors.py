"""Gets at the data of any kind of tensor, a chunk at a time, and never gathers a shard."""

import ctypes
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from nbdist.serialization.sharded import is_dtensor
from nbdist.serialization.tensors import split_sparse

_SPARSE_PARTS = {
    torch.sparse_coo: ("indices", "values"),
    torch.sparse_csr: ("crow_indices", "col_indices", "values"),
    torch.sparse_bsr: ("crow_indices", "col_indices", "values"),
    torch.sparse_csc: ("ccol_indices", "row_indices", "values"),
    torch.sparse_bsc: ("ccol_indices", "row_indices", "values"),
}

memcmp = ctypes.CDLL(None).memcmp
memcmp.argtypes = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t


def wrapped(tensor: Any) -> dict[str, Any]:
    """Gives what holds a sparse tensor's or a wrapper's data, by the step to it. It copies none."""
    if type(tensor) is not Tensor and hasattr(tensor, "__tensor_flatten__"):
        return {f".{name}": getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]}
    if (names := _SPARSE_PARTS.get(tensor.layout)) is None:
        return {}
    parts = split_sparse(tensor.detach())[0]
    return {f".{name}()": part for name, part in zip(names, parts, strict=True)}


def local(tensor: Any) -> Tensor:
    """Gives this rank's part of a DTensor, or else the tensor, outside any graph."""
    if is_dtensor(tensor):
        tensor = tensor._local_tensor
    return arrived(tensor).detach()


def arrived(tensor: Any) -> Tensor:
    """Waits for a functional collective's result, if that is what the tensor is."""
    return tensor.trigger_wait() if type(tensor).__name__ == "AsyncCollectiveTensor" else tensor


def why_empty(tensor: Tensor) -> str:
    """Says why a local tensor has no values to read, if it has none."""
    if tensor.is_meta:
        return "has no data"
    # FSDP and its like free a storage and keep its tensor. Reading that could crash.
    if tensor.numel() and not tensor.is_mkldnn and not tensor.untyped_storage().nbytes():
        return "has had its storage freed"
    return ""


def dense(tensor: Tensor) -> Tensor:
    """Gives a local tensor's values as an ordinary tensor, which is a view where it can be."""
    if type(tensor) is not Tensor:
        tensor = tensor.as_subclass(Tensor)
    if tensor.is_quantized:
        return tensor.dequantize()
    return tensor.to_dense() if tensor.is_mkldnn else tensor


def as_array(values: Tensor) -> NDArray[Any]:
    """Views a CPU tensor as an array. `numpy()` would stop FSDP2 from resizing its storage."""
    return np.from_dlpack(values)


def chunks(tensor: Tensor, size: int) -> Iterator[tuple[int, Tensor]]:
    """Yields views of up to `size` values, each with its first index, whatever the strides."""
    start = 0
    for chunk in _split(tensor, size):
        yield start, chunk
        start += chunk.numel()


def _split(tensor: Tensor, size: int) -> Iterator[Tensor]:
    if tensor.numel() <= size:
        if tensor.numel():
            yield tensor
    elif rows := size // (tensor.numel() // len(tensor)):
        yield from (tensor[at : at + rows] for at in range(0, len(tensor), rows))
    else:
        for at in range(len(tensor)):
            yield from _split(tensor[at], size)


def flat(chunk: Tensor) -> Tensor:
    """Gives a chunk's values in one contiguous row."""
    row = chunk.resolve_conj().resolve_neg().contiguous()
    return row.as_strided((row.numel(),), (1,))  # One element is contiguous with any stride.
