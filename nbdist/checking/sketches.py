"""Reduces a tensor of any size to a sketch: a few hundred random sums of all its elements.

A sketch is linear, and keeps a tensor's norm to about a twentieth. So the distance between two
sketches is that between their tensors, and partial sums can be added as sketches. Zeros after the
last element do not change it. This is Charikar, Chen and Farach-Colton's count sketch.
"""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nbdist.rank.state import tensors

Sketch = np.ndarray

# Primes, so that no shape lines up with them.
WIDTH, _ROWS = 251, 263
_BLOCK = WIDTH * _ROWS
_MAX_BLOCKS = 2**17
_CHUNK_ON_CPU, _CHUNK_ON_GPU = 8, 256  # The blocks that are converted from 16 bits at a time.


def local(tensor: Any) -> Tensor:
    """Give the real numbers that this rank holds of a tensor, as a dense one."""
    tensor = tensors.local(tensor)
    tensor = tensor.to_dense() if tensor.is_sparse else tensor
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def queue(tensor: Tensor) -> Tensor:
    """Sketch a tensor on its own device, without waiting for the result."""
    dtype = torch.float64 if tensor.dtype is torch.float64 else torch.float32
    table, weights = _weights(tensor.device, dtype)
    flat = tensor.reshape(-1)
    if (count := len(flat) // _BLOCK) > 0:
        blocks, rest = flat[: count * _BLOCK].view(count, _BLOCK), flat[count * _BLOCK :]
        flat = _padded(rest.to(dtype) * weights[count], _BLOCK)
        chunk = _CHUNK_ON_CPU if tensor.is_cpu else _CHUNK_ON_GPU
        chunk = count if tensor.dtype is dtype else chunk
        for part, factors in zip(blocks.split(chunk), weights[:count].split(chunk), strict=True):
            flat.addmv_(part.to(dtype).T, factors)
    rows = -(-len(flat) // WIDTH)
    return (_padded(flat.to(dtype), rows * WIDTH).view(rows, WIDTH) * table[:rows]).sum(0)


def fetch(queued: Sequence[Tensor]) -> list[Sketch]:
    """Bring sketches to the host, in one copy."""
    if not queued:
        return []
    return list(torch.stack([each.to(queued[0].device) for each in queued]).cpu().double().numpy())


def empty() -> Sketch:
    """Give the sketch of a tensor of zeros."""
    return np.zeros(WIDTH)


def norm(sketch: Sketch) -> float:
    return float(np.sqrt(np.vdot(sketch, sketch)))


def _padded(flat: Tensor, length: int) -> Tensor:
    return torch.nn.functional.pad(flat, (0, length - len(flat)))


@functools.cache
def _weights(device: torch.device, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Give a weight for each element of a block, and one for each block. None is near zero."""
    draw = np.random.RandomState(0).uniform  # This one's stream is the same in every NumPy.
    table = draw(0.5, 1.4, (_ROWS, WIDTH)) * np.sign(draw(-1, 1, (_ROWS, WIDTH)))
    # The first n add up to about √n, so blocks that are all alike neither cancel nor pile up.
    number = np.arange(_MAX_BLOCKS)
    totals = np.sqrt(number + 1) + (-1) ** number * draw(0.35, 0.65, _MAX_BLOCKS)
    totals[:2] = 1, 2
    with torch.inference_mode(False):
        both = (table, np.diff(totals, prepend=0))
        first, second = (torch.from_numpy(each).to(device, dtype) for each in both)
    return first, second
