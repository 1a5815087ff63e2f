"""Tells whether a large part of a data set is the same in a loader's worker as in its rank.

A fingerprint covers every byte, but keeps none. Parts that are equal may yet get different ones,
which only costs a copy.
"""

import ctypes
import pickle
from collections.abc import Iterator
from itertools import islice
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nbdist.rank.resume import objects, recipes
from nbdist.rank.resume.recipes import Recipe
from nbdist.rank.state import digests, tensors
from nbdist.serialization import references

_LONG, _LARGE_BYTES = 256, 2**16
_CHUNK = 2**14  # Items that share a memo. A larger one is slow, and takes memory.
_PROTOCOL = 5
_TABLES = ("pandas", "pyarrow", "datasets.table")


def is_large(value: Any) -> bool:
    """Say whether a new worker had better inherit a value than be given a copy of it."""
    kind = type(value)
    if kind is Tensor and value.is_cpu and value.layout is torch.strided:
        return bool(value.is_shared() or value.nbytes >= _LARGE_BYTES)
    if issubclass(kind, np.ndarray):
        return bool(value.nbytes >= _LARGE_BYTES)
    if kind in (list, tuple, dict):
        return len(value) >= _LONG
    return str(kind.__module__).startswith(("multiprocessing.", *_TABLES))


def of(value: Any) -> int | None:
    """Digest all of a value, or give None if some of its state cannot be read.

    Memory that the processes share goes by its layout, since another worker may be writing to it.
    """
    sink = _Sink()
    pickler = _Pickler(sink, _PROTOCOL)
    try:
        for piece in _pieces(value):
            pickler.dump(piece)
            pickler.clear_memo()
    except Exception:
        return None
    return sink.digest


def _pieces(value: Any) -> Iterator[Any]:
    if type(value) is Tensor and value.is_shared():
        yield value.dtype, tuple(value.shape), value.stride(), value.storage_offset()
    elif type(value) in (list, tuple, dict):
        yield type(value)
        for items in (iter(value), iter(value.values() if type(value) is dict else ())):
            while chunk := list(islice(items, _CHUNK)):
                yield chunk
    else:
        yield value


class _Sink:
    """A file that keeps only a digest of what is written to it."""

    def __init__(self) -> None:
        self.digest = 0

    def write(self, data: Any) -> None:
        raw = np.frombuffer(pickle.PickleBuffer(data).raw(), np.uint8)
        self.digest = hash((self.digest, len(raw), *digests.sums_on_host(raw)))


class _Pickler(pickle.Pickler):
    """Writes objects' state as a snapshot would see it, in pickles that are never read."""

    def reducer_override(self, value: Any) -> Recipe:
        kind: Any = type(value)
        if value is tuple or value is str:
            return NotImplemented
        if issubclass(kind, type | ModuleType):
            return str, (getattr(value, "__qualname__", value.__name__),)
        if kind is FunctionType:
            return _described(value.__qualname__, references.closure(value), value.__defaults__)
        if kind is Tensor and value.is_cpu and value.layout is torch.strided:
            return _described(value.dtype, tuple(value.shape), _bytes_of(value))
        if kind in (np.ndarray, np.memmap):
            place = _place_in_file(value)
            return _described(*place) if place else np.asarray(value).__reduce_ex__(_PROTOCOL)
        if str(kind.__module__).startswith("multiprocessing."):
            return _described(kind)
        reduce = objects.choose(kind)
        if reduce is objects.instance:
            return _described(kind, *objects.attributes(value))
        try:
            return value.__reduce_ex__(_PROTOCOL)
        except Exception:
            if recipes.reducer_for(kind):  # Such as a generator, whose place a snapshot keeps.
                raise
            return _described(kind)  # A handle, which a new worker would inherit in any case.


def _described(*state: Any) -> Recipe:
    """Give a recipe whose `state` may lead back to its object."""
    return tuple, (), state


def _bytes_of(tensor: Tensor) -> Any:
    if tensor.nbytes >= _LARGE_BYTES or tensor.is_quantized:
        return digests.Hasher().of_tensor(tensors.dense(tensor.detach()))
    row = tensors.flat(tensor.detach())
    return ctypes.string_at(row.data_ptr(), row.nbytes) if row.nbytes else b""


def _place_in_file(array: Any) -> tuple[Any, ...]:
    """Describe a view of a file, which then need not be read. For other arrays, give nothing."""
    root = array
    while isinstance(root.base, np.ndarray):
        root = root.base
    if type(root) is not np.memmap or root.mode in (None, "c"):  # Its changes are its own.
        return ()
    start = root.offset + array.ctypes.data - root.ctypes.data
    return root.filename, start, array.shape, array.strides, array.dtype
