"""Notes what a call changes in some objects, so that it can be undone later."""

import operator
import threading
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from copy import copy
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

_DICTS, _COLLECTIONS = (dict, OrderedDict, defaultdict), (list, deque, set)
_TENSORS = (Tensor, torch.nn.Parameter)
_ABSENT = object()
_WHOLE = object()  # The key for all of a tensor's, an array's or a collection's contents.


class _Change(NamedTuple):
    holder: Any
    key: object
    before: Any
    after: Any
    moved: bool = False  # A tensor was given other memory, which may be another tensor's too.


class Journal:
    """Changes that were made in passing. One that the user has since overwritten is not undone."""

    def __init__(self) -> None:
        self._changes: dict[tuple[int, object], _Change] = {}
        # Each with a copy of its contents, and their address.
        self._watched: dict[int, tuple[Any, Any, int]] | None = None
        self._thread = threading.get_ident()

    @property
    def can_watch(self) -> bool:
        """Whether a `call` may begin: none is under way, and reading tensors does no harm."""
        if self._watched is not None or threading.get_ident() != self._thread:
            return False
        capturing = torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
        return not (capturing or torch.jit.is_tracing() or torch.compiler.is_compiling())

    @contextmanager
    def call(self, holders: Iterable[object], undone: bool = False) -> Iterator[None]:
        """Note what the block changes in these dicts, collections, tensors and arrays.

        If it is to be `undone` as soon as it ends, tensors are put back without a second copy.
        """
        watched = self._watched = {}
        try:
            for holder in holders:
                self.watch(holder)
            yield
        finally:
            self._watched = None
            for holder, before, address in watched.values():
                if undone and isinstance(holder, Tensor) and is_readable(holder):
                    _fill(holder, before, _address(holder) != address)
                else:
                    self._compare(holder, before, address)
            if undone:
                self.undo()

    def watch(self, holder: object) -> None:
        """Add to those of the call under way, before it changes this one."""
        if self._watched is not None and id(holder) not in self._watched and is_readable(holder):
            with suppress(NotImplementedError):  # torch cannot copy a type such as uint4.
                self._watched[id(holder)] = holder, _contents(holder), _address(holder)

    def undo(self) -> None:
        for holder, key, before, after, moved in reversed(self._changes.values()):
            if key is _WHOLE:
                if _holds(holder, after):
                    _fill(holder, before, moved)
            elif holder.get(key, _ABSENT) is after:
                if before is _ABSENT:
                    del holder[key]
                else:
                    holder[key] = before
        self._changes.clear()

    def _compare(self, holder: Any, before: Any, address: int) -> None:
        if type(holder) not in _DICTS:
            if is_readable(holder) and not _holds(holder, before):
                earlier = self._changes.get((id(holder), _WHOLE))
                moved = _address(holder) != address
                if earlier is not None and _holds(before, earlier.after):
                    before, moved = earlier.before, moved or earlier.moved
                self._changes[id(holder), _WHOLE] = _Change(
                    holder, _WHOLE, before, _contents(holder), moved
                )
        elif not _holds(holder.values(), before.values()):
            for key in {*holder, *before}:
                old, new = before.get(key, _ABSENT), holder.get(key, _ABSENT)
                # FSDP swaps its shards for whole tensors and back, and keeps track of which.
                if old is not new and not (_is_shard(old) or _is_shard(new)):
                    earlier = self._changes.get((id(holder), key))
                    old = earlier.before if earlier and earlier.after is old else old
                    self._changes[id(holder), key] = _Change(holder, key, old, new)


def _is_shard(value: object) -> bool:
    return isinstance(value, Tensor) and hasattr(type(value), "placements")


def is_readable(holder: object) -> bool:
    """Say whether its contents can be copied and compared."""
    if not isinstance(holder, Tensor):
        return type(holder) in (*_DICTS, *_COLLECTIONS, np.ndarray)
    if type(holder) not in _TENSORS or holder.is_meta or holder.is_quantized or holder.is_nested:
        return False
    try:
        return holder.untyped_storage().nbytes() > 0  # FSDP frees some beneath their tensors.
    except RuntimeError:  # It is sparse, or inside a transform such as vmap.
        return False


def _address(holder: object) -> int:
    return holder.data_ptr() if isinstance(holder, Tensor) else 0


def _contents(holder: Any) -> Any:
    if isinstance(holder, Tensor):
        return holder.detach().clone().requires_grad_(holder.requires_grad)
    return copy(holder)


def _holds(holder: Any, contents: Any) -> bool:
    """Say whether these are its contents: the same bits, or the same objects."""
    if isinstance(holder, Tensor):
        alike = is_readable(holder) and _form(holder) == _form(contents)
        return alike and torch.equal(_bits(holder), _bits(contents))
    if isinstance(holder, np.ndarray):
        return holder.tobytes() == contents.tobytes()
    if isinstance(holder, set):
        return holder == contents
    return len(holder) == len(contents) and all(map(operator.is_, holder, contents))


def _fill(holder: Any, contents: Any, moved: bool) -> None:
    if isinstance(holder, Tensor):
        with torch.inference_mode(holder.is_inference()):
            if not moved and _form(holder)[:3] == _form(contents)[:3]:
                holder.data.copy_(contents.data)  # Through `data`, which leaves its version.
            else:
                holder.data = contents.data
            if holder.is_leaf:
                holder.requires_grad_(contents.requires_grad)
    elif isinstance(holder, np.ndarray):
        holder[...] = contents
    else:
        holder.clear()
        (holder.update if isinstance(holder, set) else holder.extend)(contents)


def _form(tensor: Tensor) -> tuple[object, ...]:
    return tensor.shape, tensor.dtype, tensor.device, tensor.requires_grad


def _bits(tensor: Tensor) -> Tensor:
    flat = tensor.detach().resolve_conj().contiguous().view(-1)
    return flat.as_strided(flat.shape, (1,)).view(torch.uint8)
