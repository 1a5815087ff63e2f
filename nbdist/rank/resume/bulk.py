"""Pickles a large container apart from its image, and again only once it has changed.

A data set is often a list of a million small objects. Comparing what those refer to is many times
quicker than pickling them, and as exact. The rest of the image refers to them by their numbers.
"""

import ctypes
import datetime
import decimal
import enum
import gc
import io
import operator
import pathlib
import pickle
from collections.abc import Iterator, Mapping
from itertools import accumulate, chain, compress, pairwise, repeat
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, UntypedStorage

from nbdist import cgroups
from nbdist.rank.resume import objects, slots, streams
from nbdist.rank.resume.recipes import Unkeepable, rebuilder
from nbdist.rank.resume.streams import Call, Reader, Writer
from nbdist.rank.state.tensors import memcmp
from nbdist.serialization import references

_PACKED_BYTES = 2**16  # A larger tensor or array is a blob of the image's own.
_LONG = 64  # A list that is compared where it lies, since listing its items would touch each.
_POINTER = ctypes.sizeof(ctypes.c_void_p)
_CHUNK = 4096  # Objects whose referents are listed at once.
_SHARE_OF_FREE_MEMORY = 0.25
_BYTES_PER_REFERENT = 32
_VALUES = (
    *(pathlib.PurePath, enum.Enum, decimal.Decimal, range, torch.dtype, np.number, np.bool_),
    *(np.str_, datetime.date, datetime.time, datetime.timedelta),
)  # These never change.


class Member(NamedTuple):
    bulk: "Bulk"
    number: int


class Bulks:
    """Holds the large containers of a rank's last image, and so keeps them alive."""

    def __init__(self) -> None:
        self.members: dict[int, Member] = {}  # By id.
        self._all: set[Bulk] = set()
        self._calls: dict[Bulk, Call | None] = {}  # For the writer at hand. None if it has changed.
        self._new: set[Bulk] = set()  # Pickled for the image at hand.

    def begin_image(self) -> None:
        self._new = set()

    def attach(self, writer: Writer) -> None:
        """Serve a writer. An image may take several, which each begin it again."""
        self._calls = {}
        writer.bulk_ids, writer.as_bulk = self.members, self._stand_in

    def were_late(self, writer: Writer) -> bool:
        """Say whether a writer met a member before its container, and so must begin again."""
        ids = [id(each) for bulk in self._new for each in bulk.members[1:]]
        return bool(ids) and not writer.memo.copy().keys().isdisjoint(ids)  # type: ignore[attr-defined]

    def keep_used(self) -> None:
        """Let go of those that the last writer had no use for, or of all if memory is short."""
        used = {bulk for bulk, call in self._calls.items() if call is not None}
        fits = _can_spare(sum(bulk.nbytes for bulk in used))
        for bulk in self._all - used if fits else set(self._all):
            self._drop(bulk)
        self._calls, self._new = {}, set()

    def clear(self) -> None:
        self._calls = {}
        self.keep_used()

    def member(self, writer: Writer, key: int) -> Member | None:
        """Give the place of the object with this id, if that is in an unchanged container."""
        member = self.members.get(key)
        return member if member and self._is_current(writer, member.bulk) else None

    def _stand_in(self, writer: Writer, value: Any) -> Call | None:
        member = self.member(writer, id(value))
        if member is None and streams.is_large(value):
            try:
                bulk = Bulk(value, _Contents(value, writer, self))
            except Exception:  # The writer takes it in hand, and says what is amiss if anything is.
                return None
            self._all.add(bulk)
            self._new.add(bulk)
            self._calls[bulk] = self._call_for(writer, bulk)
            self.members.update({id(v): Member(bulk, n) for n, v in enumerate(bulk.members)})
            member = Member(bulk, 0)
        return member and Call(operator.getitem, (self._calls[member.bulk], member.number))

    def _is_current(self, writer: Writer, bulk: "Bulk") -> bool:
        if bulk not in self._calls:
            if (
                bulk in self._all
                and all(self._is_current(writer, each) for each in bulk.others)
                and (bulk in self._new or bulk.is_unchanged())
            ):
                self._calls[bulk] = self._call_for(writer, bulk)
            else:
                self._calls[bulk] = None
                self._drop(bulk)
        return self._calls[bulk] is not None

    def _call_for(self, writer: Writer, bulk: "Bulk") -> Call:
        blobs = [writer.blob(b.data_ptr(), b.nbytes, lambda b=b: b) for b in bulk.blobs]  # type: ignore[misc]
        given = [*(self._calls[each] for each in bulk.others), *bulk.outside]
        return Call(members_of, (bulk.count, writer.plainly(given), *blobs))

    def _drop(self, bulk: "Bulk") -> None:
        if bulk in self._all:
            self._all.remove(bulk)
            for each in bulk.members:
                del self.members[id(each)]


class _Contents:
    """All that a container leads to. Raises Unkeepable if some of that is more than data."""

    def __init__(self, root: Any, writer: Writer, bulks: Bulks) -> None:
        self.members: dict[type, list[Any]] = {}  # Whatever can change, or be shared, by kind.
        self.outside: dict[int, Any] = {}  # What the image holds: classes, and large data.
        self.borrowed: dict[int, Member] = {}  # From other containers.
        seen: set[int] = set()
        level = [root]
        while level:
            below: list[Any] = []
            for kind in dict.fromkeys(map(type, level)):
                if kind in references.SCALARS:
                    continue
                own = [*compress(level, map(operator.is_, map(type, level), repeat(kind)))]
                found = dict(zip(map(id, own), own, strict=True))
                for key in found.keys() & bulks.members.keys():
                    if member := bulks.member(writer, key):
                        self.borrowed[key] = member
                        del found[key]
                for key in found.keys() & seen:
                    del found[key]
                if kind not in (tuple, frozenset) and writer.stands_in_for_any(found):
                    raise Unkeepable
                seen.update(found)
                below += self._add(kind, list(found.values()))
            level = below

    def _add(self, kind: type, values: list[Any]) -> Iterator[Any]:
        """Take in objects of one class, and give those that they hold."""
        if kind.__module__ != "builtins":
            self.outside[id(kind)] = kind
        if issubclass(kind, _VALUES):
            return iter(())
        if issubclass(kind, tuple | frozenset) and not kind.__dictoffset__:
            return chain.from_iterable(values)
        inside: Iterator[Any]
        if kind in (list, set):
            inside = chain.from_iterable(values)
        elif kind is dict:
            inside = chain.from_iterable((*values, *map(dict.values, values)))
        elif kind is Tensor and None not in map(_tensor_outline, values):
            inside = map(Tensor.untyped_storage, values)
        elif kind is UntypedStorage:
            values, inside = self._small(values, map(UntypedStorage.nbytes, values)), iter(())
        elif kind is np.ndarray and None not in map(_array_outline, values):
            values = self._small(values, (0 if _is_view(a) else a.nbytes for a in values))
            inside = (a.base for a in values if isinstance(a.base, np.ndarray | Tensor))
        elif not hasattr(kind, "__del__") and objects.choose(kind) is objects.instance:  # type: ignore[arg-type]
            parts = map(objects.attributes, values)
            inside = chain.from_iterable((own, *slotted.values()) for own, slotted in parts)
        else:
            raise Unkeepable
        self.members.setdefault(kind, []).extend(values)
        return inside

    def _small(self, values: list[Any], sizes: Iterator[int]) -> list[Any]:
        small = [size < _PACKED_BYTES for size in sizes]
        self.outside |= {id(v): v for v in compress(values, map(operator.not_, small))}
        return list(compress(values, small))


class Bulk:
    """One container's pickle, and what shows whether that still holds."""

    def __init__(self, root: Any, contents: _Contents) -> None:
        kinds = contents.members
        self.members = [root, *(v for each in kinds.values() for v in each if v is not root)]
        self.others = list(dict.fromkeys(each.bulk for each in contents.borrowed.values()))
        self.outside = list(contents.outside.values())
        self._tensors, self._arrays = kinds.pop(Tensor, []), kinds.pop(np.ndarray, [])
        self._storages = kinds.pop(UntypedStorage, [])
        self._containers = [v for kind in (list, set, dict) for v in kinds.get(kind, ())]
        self._dicts = kinds.pop(dict, [])
        lists = kinds.pop(list, [])
        self._long = [each for each in lists if len(each) >= _LONG]
        self._holders = [*(each for each in lists if len(each) < _LONG), *chain(*kinds.values())]
        self._addresses: list[int] = []  # Of its small tensors and arrays,
        self._copies: list[int] = []  # and of their copies, which are packed into one blob.
        self._sizes: list[int] = []
        if self.outside or self.others:
            self._write(contents.borrowed)
        else:  # It has only built-in types, for which this is much quicker.
            pickle.dump(Call(streams.result, ("members", self.members)), file := io.BytesIO(), 5)
            self.count, self.blobs = 1, [torch.frombuffer(file.getbuffer(), dtype=torch.uint8)]
        self._lengths, self._outlines = list(map(len, self._containers)), list(self._outline())
        # These are held, so that no other object gets their ids.
        self._referents, self._items = list(self._refer()), list(chain.from_iterable(self._long))
        self.nbytes = sum(each.nbytes for each in self.blobs)
        self.nbytes += _BYTES_PER_REFERENT * sum(map(len, [self._items, *self._referents]))

    def is_unchanged(self) -> bool:
        sizes = [_POINTER * len(each) for each in self._long]
        items = accumulate(sizes, initial=slots.items_address(self._items))
        return (
            self._lengths == list(map(len, self._containers))
            and not any(map(memcmp, map(slots.items_address, self._long), items, sizes))
            and all(map(_are_same, self._referents, self._refer()))
            and self._outlines == list(self._outline())  # So the addresses below still hold.
            and not any(map(memcmp, self._addresses, self._copies, self._sizes))
        )

    def _write(self, borrowed: Mapping[int, Member]) -> None:
        given = {each: Call(streams.outside, (n,)) for n, each in enumerate(self.others)}
        stand_ins = {k: Call(operator.getitem, (given[b], n)) for k, (b, n) in borrowed.items()}
        for number, each in enumerate(self.outside, len(given)):
            stand_ins[id(each)] = Call(streams.outside, (number,))
        writer = Writer(objects.choose, stand_ins)
        writer.inline_bytes = 0
        writer.write(streams.result, "members", self.members)
        self.count = writer.count
        self.blobs = [torch.frombuffer(writer.file.getbuffer(), dtype=torch.uint8)]
        if writer.blobs:
            self._addresses += (each.data_ptr() for each in writer.blobs)
            self._sizes += (each.nbytes for each in writer.blobs)
            if not _can_spare(sum(self._sizes)):
                raise Unkeepable
            packed, sizes = torch.cat(writer.blobs), torch.tensor(self._sizes, device="cpu")
            self.blobs += packed, sizes.view(torch.uint8)
            self._copies += accumulate(self._sizes, initial=packed.data_ptr())

    def _refer(self) -> Iterator[list[Any]]:
        yield list(chain.from_iterable(self._dicts))  # The collector is not shown all of a dict.
        yield list(chain.from_iterable(map(dict.values, self._dicts)))
        for at in range(0, len(self._holders), _CHUNK):
            yield gc.get_referents(*self._holders[at : at + _CHUNK])

    def _outline(self) -> Iterator[int]:
        yield from map(hash, map(_tensor_outline, self._tensors))
        yield from map(hash, map(_array_outline, self._arrays))
        yield from map(UntypedStorage.data_ptr, self._storages)
        yield from map(UntypedStorage.nbytes, self._storages)


def _can_spare(nbytes: int) -> bool:
    return not nbytes or nbytes < _SHARE_OF_FREE_MEMORY * cgroups.free_memory()


def _are_same(one: list[Any], other: list[Any]) -> bool:
    nbytes = _POINTER * len(one)
    return len(one) == len(other) and not memcmp(*map(slots.items_address, (one, other)), nbytes)


def _tensor_outline(tensor: Tensor) -> tuple[Any, ...] | None:
    """Give all of a tensor but its data, or None unless it is plain data on the CPU."""
    if tensor.requires_grad or not tensor.is_cpu or tensor.layout is not torch.strided:
        return None
    if tensor.is_quantized or tensor.is_nested or tensor.grad is not None:
        return None
    view = tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype
    return None if object.__getstate__(tensor) else view


def _array_outline(array: Any) -> tuple[Any, ...] | None:
    flags = array.flags
    if array.dtype.hasobject or not (flags.forc or _is_view(array)):
        return None
    return array.ctypes.data, array.shape, array.strides, array.dtype, flags.writeable


def _is_view(array: Any) -> bool:
    return isinstance(array.base, np.ndarray)


@rebuilder
def members_of(
    reader: Reader, count: int, given: list[Any], stream: Tensor, *packed: Tensor
) -> Any:
    own = Reader(stream.numpy().data, reader.namespace, reader.device)
    own.is_trial, own.outside = reader.is_trial, given.__getitem__
    if packed:
        data, sizes = packed
        spans = list(pairwise(accumulate(sizes.view(torch.int64).tolist(), initial=0)))
        own.blob = lambda number, on_gpu: data[slice(*spans[number])].clone()
    own.read(count)
    members = own.results["members"]
    own.close()
    return members
