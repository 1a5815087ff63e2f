"""Finds the CPU tensors that are as the last snapshot has them, so that they need no copy.

A tensor's version does not tell: `.data`, NumPy and collectives write without it. So bytes are
compared. A large tensor that was once found unchanged in full is from then on only sampled in the
pause. That is a guess, which is checked in full while training goes on.
"""

import ctypes
import mmap
import os
from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from torch import Tensor

from nbdist.rank.checkpoint.memory import Extent, Segment, memfd
from nbdist.rank.state.tensors import memcmp

_MIN_BYTES = 2**12  # A smaller one is copied.
_MIN_GUESSED = 2**20
_SAMPLE = 509  # Words. A prime, so as not to fall on one column.
_CHUNK = 2**23


class Span(NamedTuple):
    """A tensor's bytes. Neither its key nor its object need last from snapshot to snapshot."""

    address: int
    nbytes: int


class Unchanged:
    """Remembers where each span was copied to. One thread uses it at a time."""

    def __init__(self, segments: Mapping[str, Segment]) -> None:
        self._segments = segments
        self._copies: dict[Span, Extent] = {}
        self._steady: set[Span] = set()  # Found unchanged at the last snapshot.
        self._changing: set[Span] = set()  # A guess was wrong, so none is made again.
        self._guesses: dict[Span, Extent] = {}

    def find(
        self, tensors: Mapping[str, Tensor], last: Mapping[str, Extent], kept: set[Extent]
    ) -> dict[str, Extent]:
        """Give the `kept` extents that hold these tensors. `last` has the last snapshot's."""
        found, steady, self._guesses = {}, set(), {}
        for key, span in _spans(tensors).items():
            extent = self._copies.get(span)
            known = extent in kept
            extent = extent if known else last.get(key)
            if extent not in kept or extent is None or extent.nbytes != span.nbytes:
                continue
            copy = self._address(extent)
            guess = known and span.nbytes >= _MIN_GUESSED and span in self._steady
            if _samples_agree(span, copy) if guess else not memcmp(span[0], copy, span[1]):
                found[key] = extent
                steady.add(span)
                if guess:
                    self._guesses[span] = extent
        self._steady = steady - self._changing
        return found

    def note(self, tensors: Mapping[str, Tensor], extents: Mapping[str, Extent]) -> None:
        self._copies = {span: extents[key] for key, span in _spans(tensors).items()}
        self._changing &= self._copies.keys()

    def verify(self) -> bool:
        """Say whether every guess was right. It may run beside the training."""
        guesses, self._guesses = self._guesses, {}
        wrong = set(guesses)
        with suppress(OSError), open(memfd("nbdist-scratch"), "r+b") as file:
            file.truncate(_CHUNK)
            with mmap.mmap(file.fileno(), _CHUNK) as scratch:
                through = file.fileno(), ctypes.addressof(ctypes.c_char.from_buffer(scratch))
                wrong = {s for s, at in guesses.items() if _differ(s, self._address(at), *through)}
        self._changing |= wrong
        self._steady -= wrong
        return not wrong

    def _address(self, extent: Extent) -> int:
        return self._segments[extent.segment].address + extent.at


def _spans(tensors: Mapping[str, Tensor]) -> dict[str, Span]:
    return {
        key: Span(tensor.data_ptr(), tensor.nbytes)
        for key, tensor in tensors.items()
        if tensor.is_cpu
        and tensor.nbytes >= _MIN_BYTES
        and tensor.data_ptr()
        and tensor.is_contiguous()
        and not (tensor.is_conj() or tensor.is_neg())
    }


def _at(address: int, nbytes: int) -> memoryview:
    return memoryview((ctypes.c_char * nbytes).from_address(address))


def _samples_agree(span: Span, copy: int) -> bool:
    words = span.nbytes // 8
    ours, theirs = (np.frombuffer(_at(a, 8 * words), np.int64) for a in (span.address, copy))
    return np.array_equal(ours[:: words // _SAMPLE], theirs[:: words // _SAMPLE])


def _differ(span: Span, copy: int, file: int, mapped: int) -> bool:
    """Compare in full. The job may free a storage meanwhile, so the kernel reads it into a file."""
    for at in range(0, span.nbytes, _CHUNK):
        count = min(_CHUNK, span.nbytes - at)
        try:
            read = os.pwrite(file, _at(span.address + at, count), 0)
        except OSError:
            return True
        if read != count or memcmp(mapped, copy + at, count):
            return True
    return False
