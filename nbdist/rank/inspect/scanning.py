"""Reads a tensor a chunk at a time, on its own device, in a few megabytes of working memory."""

import math
from collections.abc import Container, Iterator
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nbdist.protocol.summaries import CHUNK, Chunk, Statistics

_WORDS = {1: torch.uint8, 2: torch.int16}
_ORDERED = (
    torch.float32, torch.float64, torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8,
)  # fmt: skip
_SQUARES_UNDERFLOW = 1e-12


def chunks(tensor: Tensor) -> Iterator[tuple[int, Tensor]]:
    """Views, each with its first index. They depend on the shape alone, whatever the strides."""
    start = 0
    for chunk in _split(tensor):
        yield start, chunk
        start += chunk.numel()


def _split(tensor: Tensor) -> Iterator[Tensor]:
    if tensor.numel() <= CHUNK:
        yield from [tensor] * bool(tensor.numel())
    elif rows := CHUNK // (tensor.numel() // len(tensor)):
        yield from (tensor[at : at + rows] for at in range(0, len(tensor), rows))
    else:
        for at in range(len(tensor)):
            yield from _split(tensor[at])


def flat(chunk: Tensor) -> Tensor:
    row = chunk.resolve_conj().resolve_neg().contiguous()
    return row.as_strided((row.numel(),), (1,))  # One element is contiguous with any stride.


def numbers(values: Tensor) -> Tensor:
    """In a type that every operator takes. Complex ones count by their magnitudes."""
    if values.dtype in _ORDERED:
        return values
    if values.is_complex():
        return values.to(torch.complex128).abs()
    if values.dtype == torch.bool:
        return values.to(torch.uint8)
    return values.float() if values.is_floating_point() else values.double()


class Scanner:
    """Its working memory lasts as long as it does."""

    def __init__(self) -> None:
        self._scratch: dict[torch.device, tuple[Tensor, Tensor]] = {}

    def scan(self, tensor: Tensor) -> tuple[Statistics, tuple[int, ...]]:
        """Its statistics, and a digest of each chunk."""
        try:
            return self._scan(tensor, tensor.device)
        except torch.OutOfMemoryError:  # A full GPU is a good reason to look.
            return self._scan(tensor, torch.device("cpu"))

    def fetch(self, tensor: Tensor, wanted: Container[int]) -> Iterator[tuple[int, Chunk]]:
        """These chunks, each with its number."""
        scratch = self._weights.clone()
        for number, (start, chunk) in enumerate(chunks(tensor)):
            if number in wanted:
                values = flat(chunk.cpu()).clone()
                digest = int(_digest(values, self._weights, scratch))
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
            self._scratch[device] = self._weights.to(device), self._weights.to(device, copy=True)
        weights, scratch = self._scratch[device]
        digests = weights.new_empty(len(pieces))
        found = None
        for number, (_, chunk) in enumerate(pieces):
            values = flat(chunk.to(device))
            digests[number] = _digest(values, weights, scratch)
            values = numbers(values)
            real = values if values.is_floating_point() else values.double()
            if found is None:
                found = values.new_empty(2, len(pieces)), real.new_empty(len(pieces))
            torch.aminmax(values, out=(found[0][0, number], found[0][1, number]))
            squares = torch.mul(real, real, out=scratch.view(real.dtype)[: len(real)])
            found[1][number] = squares.sum()
        assert found is not None
        # The host waits for a GPU only here, and not for every chunk.
        (lows, highs), sums = found[0].tolist(), found[1].tolist()
        each = []
        for (start, chunk), low, high, total in zip(pieces, lows, highs, sums, strict=True):
            if math.isfinite(total) and not 0 < max(-low, high) < _SQUARES_UNDERFLOW:
                each.append(Statistics(low, high, math.sqrt(total)))
            else:
                each.append(_carefully(numbers(flat(chunk.cpu())).numpy(), start))
        return Statistics.of_all(each), tuple(digests.tolist())

    @cached_property
    def _weights(self) -> Tensor:
        """The same on every rank, and from a generator that is not the user's."""
        return torch.from_numpy(np.random.PCG64(0).random_raw(CHUNK).view(np.int64))


def _digest(values: Tensor, weights: Tensor, scratch: Tensor) -> Tensor:
    """Each word of up to 32 bits times a random 64-bit weight, summed with wrap-around.

    Two chunks that differ, even only in order or sign, agree with a chance of at most 2**-32.
    """
    total = None
    for words in values.view(_WORDS.get(values.element_size(), torch.int32)).split(CHUNK):
        part = scratch[: len(words)].copy_(words).mul_(weights[: len(words)]).sum()
        total = part if total is None else total * 0x5851F42D4C957F2D + part
    assert total is not None
    return total


def _carefully(values: Any, start: int) -> Statistics:
    """For values that are not finite, or whose squares leave their type's range."""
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
