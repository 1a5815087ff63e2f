"""Reads a tensor a chunk at a time, on its own device, in a few megabytes of working memory."""

import math
from collections.abc import Container, Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from nbdist.protocol.summaries import CHUNK, Chunk, Statistics
from nbdist.rank.state import digests, tensors
from nbdist.rank.state.tensors import flat

_ORDERED = (
    torch.float32, torch.float64, torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8,
)  # fmt: skip
_SQUARES_UNDERFLOW = 1e-12


def chunks(tensor: Tensor) -> Iterator[tuple[int, Tensor]]:
    """Yields the chunks that ranks compare, each with its first index."""
    return tensors.chunks(tensor, CHUNK)


def numbers(values: Tensor) -> Tensor:
    """Gives values in a type that every operator takes. Complex ones count by their magnitudes."""
    if values.dtype in _ORDERED:
        return values
    if values.is_complex():
        return values.to(torch.complex128).abs()
    if values.dtype == torch.bool:
        return values.to(torch.uint8)
    return values.float() if values.is_floating_point() else values.double()


def on_host(chunk: Tensor) -> NDArray[Any]:
    """Gives a chunk's numbers as one row."""
    return tensors.as_array(numbers(flat(chunk.cpu())))


class Scanner:
    """Reads tensors' statistics and digests. Its working memory lasts as long as it does."""

    def __init__(self) -> None:
        self._hasher = digests.Hasher()
        self._scratch: dict[torch.device, Tensor] = {}

    def scan(self, tensor: Tensor) -> tuple[Statistics, tuple[int, ...]]:
        """Gives a tensor's statistics, and a digest of each chunk."""
        try:
            return self._scan(tensor, tensor.device)
        except torch.OutOfMemoryError:  # A full GPU is a good reason to inspect one.
            return self._scan(tensor, torch.device("cpu"))

    def fetch(self, tensor: Tensor, wanted: Container[int]) -> Iterator[tuple[int, Chunk]]:
        """Yields these chunks, each with its number."""
        for number, (start, chunk) in enumerate(chunks(tensor)):
            if number in wanted:
                values = flat(chunk.cpu()).clone()
                (digest,) = digests.finish([self._hasher.begin(values)])
                if values.is_complex():
                    values = values.to(torch.complex128)
                elif values.is_floating_point():
                    values = numbers(values)
                yield number, Chunk(start, digest, values.numpy())

    def _scan(self, tensor: Tensor, device: torch.device) -> tuple[Statistics, tuple[int, ...]]:
        pieces = list(chunks(tensor))
        if not pieces:
            return Statistics(), ()
        if device not in self._scratch:
            self._scratch[device] = torch.empty(CHUNK, dtype=torch.int64, device=device)
        scratch, begun = self._scratch[device], []
        found = []
        for _, chunk in pieces:
            values = flat(chunk.to(device))
            begun.append(self._hasher.begin(values))
            values = numbers(values)
            real = values if values.is_floating_point() else values.double()
            squares = torch.mul(real, real, out=scratch.view(real.dtype)[: real.numel()])
            found.append((*torch.aminmax(values), squares.sum()))
        each = []
        # The host waits for a GPU only here, once all the work is queued.
        for (start, chunk), own in zip(pieces, found, strict=True):
            low, high, total = map(Tensor.item, own)
            if math.isfinite(total) and not 0 < max(-low, high) < _SQUARES_UNDERFLOW:
                each.append(Statistics(low, high, math.sqrt(total)))
            else:
                each.append(_carefully(on_host(chunk), start))
        return Statistics.of_all(each), digests.finish(begun)


def _carefully(values: NDArray[Any], start: int) -> Statistics:
    """Works out statistics where a value is not finite, or its square is out of range."""
    nans, infinities = np.isnan(values), np.isinf(values)
    counts = [int(np.count_nonzero(mask)) for mask in (nans, infinities)]
    firsts = [start + int(mask.argmax()) if mask.any() else None for mask in (nans, infinities)]
    finite = values[~(nans | infinities)].astype(np.float64)
    low, high, norm = None, None, 0.0
    if finite.size:
        low, high = float(finite.min()), float(finite.max())
        scale = max(-low, high) or 1.0
        norm = scale * math.sqrt(np.square(finite / scale).sum())
    return Statistics(low, high, norm, counts[0], counts[1], firsts[0], firsts[1])
