"""Digests of bits, which are equal on every rank and device. NaN therefore equals itself."""

import functools
import hashlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from nbdist.rank.state import tensors

_ROW = 2**16  # In words of 64 bits.
_BLOCK = 2**22  # The values of a whole tensor that are read at a time.

Sums = Tensor | list[int]  # One for each row. A GPU may not have worked them out yet.


def of_text(text: str) -> int:
    hashed = hashlib.blake2b(text.encode(errors="backslashreplace"), digest_size=8)
    return int.from_bytes(hashed.digest())


class Hasher:
    """Digests tensors on their own device. What it holds on a GPU goes when it does.

    Each word and each word's upper half is multiplied by a random weight, and the products are
    summed with wrap-around. So values that differ, even only in their order or their signs, agree
    with a chance of at most 2**-32.
    """

    def __init__(self) -> None:
        self._on_gpus: dict[torch.device, Tensor] = {}

    def of_tensor(self, tensor: Tensor) -> int:
        """Digests a dense tensor's shape, dtype and values. It needs no spare GPU memory."""
        blocks = [block for _, block in tensors.chunks(tensor, _BLOCK)]
        try:
            sums = [self.begin(tensors.flat(block)) for block in blocks]
        except torch.OutOfMemoryError:
            sums = [self.begin(tensors.flat(block.cpu())) for block in blocks]
        return of_text(f"{tensor.dtype}{tuple(tensor.shape)}{finish(sums)}")

    def begin(self, values: Tensor) -> Sums:
        """Starts on the digest of one contiguous row of values, and does not wait for a GPU."""
        data = values.view(torch.uint8)
        if values.is_cpu:
            return sums_on_host(tensors.as_array(data))
        if len(data) % 8 or data.storage_offset() % 8:
            data = torch.cat([data, data.new_zeros(-len(data) % 8)])
        if values.device not in self._on_gpus:
            self._on_gpus[values.device] = torch.from_numpy(_weights()).to(values.device)
        words, weights = data.view(torch.int64), self._on_gpus[values.device]
        whole = len(words) // _ROW * _ROW
        parts = [words[:whole].view(-1, _ROW), words[whole:].unsqueeze(0)]
        sums = [_sums_on_gpu(rows, weights[:, : rows.shape[1]]) for rows in parts if rows.numel()]
        return torch.cat(sums) if sums[1:] else sums[0]


def finish(begun: Sequence[Sums]) -> tuple[int, ...]:
    """Gives the digests that `Hasher.begin` started on."""
    return tuple(hash(tuple(s if isinstance(s, list) else s.tolist())) for s in begun)


def _sums_on_gpu(rows: Tensor, weights: Tensor) -> Tensor:
    return (rows >> 32).mul_(weights[1]).add_(rows * weights[0]).sum(1)


def sums_on_host(data: NDArray[Any]) -> list[int]:
    """Digests bytes, row by row. NumPy is quicker at this than torch, and starts no threads."""
    if len(data) % 8:
        data = np.concatenate([data, np.zeros(-len(data) % 8, np.uint8)])
    words, (lower, upper), sums = data.view(np.int64), _weights(), []
    for at in range(0, len(words), _ROW):
        row = words[at : at + _ROW]
        total = int(np.einsum("i,i", row, lower[: len(row)]))
        total += int(np.einsum("i,i", row >> 32, upper[: len(row)]))
        sums.append((total + 2**63) % 2**64 - 2**63)
    return sums


@functools.cache
def _weights() -> NDArray[np.int64]:
    """Give the weights of a digest.

    They are the same on every rank, and come from a generator that is not the user's.
    """
    return np.random.PCG64(0).random_raw(2 * _ROW).view(np.int64).reshape(2, _ROW)
