"""Checks of arguments. Each error gives the value that came, and what is allowed."""

import operator
import reprlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

# Those that every backend can reduce.
REDUCIBLE = (
    torch.bool, torch.uint8, torch.int8, torch.int32, torch.int64, torch.float16, torch.bfloat16,
    torch.float32, torch.float64, torch.complex64, torch.complex128,
)  # fmt: skip


def _show(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"a tensor of shape {list(value.shape)}"
    return f"{reprlib.repr(value)} ({type(value).__name__})"


def integer(name: str, value: Any) -> int:
    try:
        if not isinstance(value, bool):
            return operator.index(value)
    except TypeError:
        pass
    raise TypeError(f"{name} is {_show(value)}. It must be an integer.")


def positive(name: str, value: Any) -> int:
    number = integer(name, value)
    if number < 1:
        raise ValueError(f"{name} is {number}. It must be 1 or more.")
    return number


def tensor(name: str, value: Any, sparse: bool = False) -> Tensor:
    if not isinstance(value, Tensor):
        raise TypeError(
            f"{name} is {_show(value)}. It must be a torch.Tensor. For other values there are "
            "broadcast_object, all_gather_object, gather_object and scatter_object."
        )
    if type(value).__name__ == "AsyncCollectiveTensor":
        value = value.wait()  # type: ignore[attr-defined]
    if type(value).__name__ == "DTensor":
        raise TypeError(f"{name} is a DTensor. Pass its to_local() or its full_tensor().")
    if not (value.is_cpu or value.is_cuda):
        raise ValueError(f"{name} is on {value.device}. It must be on the CPU or a CUDA device.")
    if value.is_quantized or value.is_nested or value.is_mkldnn:
        raise ValueError(f"{name} is quantized, nested or MKL-DNN. Send it as an object instead.")
    if value.layout is not torch.strided and not sparse:
        raise ValueError(f"{name} has layout {value.layout}. It must be dense: use to_dense().")
    return value


def sequence(name: str, value: Any) -> Sequence[Any]:
    if not isinstance(value, Sequence) or isinstance(value, str | bytes):
        raise TypeError(f"{name} is {_show(value)}. It must be a list or a tuple.")
    return value


def one_per_rank(name: str, value: Any, size: int) -> Sequence[Any]:
    if len(sequence(name, value)) != size:
        raise ValueError(f"{name} has {len(value)} items. It must have {size}, one per rank.")
    return value


def reducible(name: str, value: Tensor) -> None:
    if value.dtype not in REDUCIBLE:
        allowed = ", ".join(str(dtype).removeprefix("torch.") for dtype in REDUCIBLE)
        raise TypeError(f"{name} has dtype {value.dtype}. A reduction takes {allowed}.")


def dimension(dim: Any, value: Tensor) -> int:
    """`dim`, counted from the front."""
    index, count = integer("dim", dim), value.dim()
    if not count:
        raise ValueError("The tensor has no dimensions. Give it one with unsqueeze(0).")
    if not -count <= index < count:
        raise ValueError(
            f"dim is {index}. For shape {list(value.shape)} it must be from {-count} to "
            f"{count - 1}."
        )
    return index % count
