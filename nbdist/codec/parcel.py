"""Objects on their way between the notebook and the ranks: push, pull and call."""

import contextlib
import os
import pickle
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from nbdist.codec.blocks import Block, allocate, in_host_memory, memory_of
from nbdist.codec.channels import (
    THREADS,
    Address,
    FrameReader,
    FrameWriter,
    Job,
    SegmentReader,
    SegmentWriter,
)
from nbdist.codec.pickling import decode, encode, shards_in

Progress = Callable[[int, int], None]
"""Called with the bytes done so far, and the bytes in all."""

SHARE_FROM_BYTES = 256 * 1024
_PIECE_BYTES = 16 * 2**20
_THREAD_FROM_BYTES = 2**20


@dataclass(frozen=True)
class Parcel:
    """Describes a run of bytes: a manifest, a skeleton, then the blocks."""

    nbytes: int
    manifest_bytes: int
    skeleton_bytes: int
    name: str
    address: Address | None


class Packed:
    """Send `parcel` and `frames`, and close this once every receiver has unpacked them."""

    def __init__(
        self, parcel: Parcel, frames: list[Any], sharded: bool, segment: SegmentWriter | None
    ) -> None:
        self.parcel = parcel
        self.frames = frames
        self.sharded = sharded
        self._segment = segment

    def close(self) -> None:
        self.frames = []
        if self._segment is not None:
            self._segment.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def pack(
    obj: Any,
    *,
    shared: bool,
    whole: bool = False,
    progress: Progress | None = None,
    name: str = "obj",
) -> Packed:
    """Make `obj` ready to send. `shared` promises that the receivers are on this host.

    `whole` is for the notebook: tensors arrive on the CPU, models lose their parallel wrappers,
    and DTensors are gathered, so every rank must call this or `gather_only`.

    Errors call the object `name`. With an empty name it is a dict of variables, named by its keys.
    """
    encoded = encode(obj, whole=whole, name=name)
    manifest = encoded.manifest.to_bytes()
    head = [np.frombuffer(part, np.uint8) for part in (manifest, encoded.skeleton)]
    blocks = head + encoded.blocks
    nbytes = sum(block.nbytes for block in blocks)

    def finish(frames: list[Any], segment: SegmentWriter | None) -> Packed:
        address = segment.address if segment else None
        parcel = Parcel(nbytes, len(manifest), len(encoded.skeleton), name, address)
        return Packed(parcel, frames, encoded.sharded, segment)

    if shared and nbytes >= SHARE_FROM_BYTES and hasattr(os, "memfd_create"):
        with contextlib.suppress(OSError), contextlib.ExitStack() as on_failure:
            segment = SegmentWriter()
            on_failure.callback(segment.close)
            _copy(blocks, segment.claim, _Meter(nbytes, progress), reading=False)
            on_failure.pop_all()
            return finish([], segment)
    writer = FrameWriter()
    _copy(blocks, writer.claim, _Meter(nbytes, progress), reading=False)
    return finish(writer.frames, None)


def unpack(
    parcel: Parcel,
    frames: Iterable[Any],
    *,
    device: Any = None,
    progress: Progress | None = None,
    namespace: dict[str, Any] | None = None,
) -> Any:
    """The object, in memory of its own. CUDA tensors land on `device`, or else on the CPU.

    Functions from `__main__` take `namespace` as their globals, and add to it what it lacks.
    """
    meter = _Meter(parcel.nbytes, progress)
    reader = SegmentReader(parcel.address) if parcel.address else FrameReader(frames)
    with contextlib.closing(reader):
        head = [np.empty(size, np.uint8) for size in (parcel.manifest_bytes, parcel.skeleton_bytes)]
        _copy(head, reader.claim, meter, reading=True)
        manifest = pickle.loads(head[0].data)
        blocks = allocate(manifest.specs, device)
        _copy(blocks, reader.claim, meter, reading=True)
    return decode(head[1], manifest, blocks, namespace=namespace, name=parcel.name)


def is_sharded(obj: Any) -> bool:
    """Whether `pack(obj, whole=True)` would gather anything. Makes no collective call."""
    return bool(shards_in(obj))


def gather_only(obj: Any) -> None:
    """Take part in the gathers of other ranks' `pack(obj, whole=True)`."""
    for dtensor in shards_in(obj):
        from nbdist.codec.sharded import gather

        gather(dtensor)


class _Meter:
    """Reports progress once per piece's worth of bytes, and at the end."""

    def __init__(self, total: int, progress: Progress | None) -> None:
        self._total = total
        self._progress = progress
        self._done = self._reported = 0

    def add(self, count: int) -> None:
        self._done += count
        due = self._done - self._reported >= _PIECE_BYTES or self._done == self._total
        if self._progress is not None and due:
            self._reported = self._done
            self._progress(self._done, self._total)


def _pieces(blocks: list[Block]) -> Iterator[Any]:
    """Memory views of host blocks, and flat byte tensors of the others."""
    for block in blocks:
        if not block.nbytes:
            continue
        if in_host_memory(block):
            data = memory_of(block)
        else:
            from nbdist.codec.storages import bytes_of

            data = bytes_of(block)  # type: ignore[assignment]
        for start in range(0, len(data), _PIECE_BYTES):
            yield data[start : start + _PIECE_BYTES]


def _copy(
    blocks: list[Block], claim: Callable[[memoryview], Job], meter: _Meter, *, reading: bool
) -> None:
    threads = ThreadPoolExecutor(THREADS, "nbdist-parcel")
    try:
        running = []
        for piece in _pieces(blocks):
            if not isinstance(piece, memoryview):
                staged = piece.new_empty(len(piece), device="cpu") if reading else piece.cpu()
                claim(memory_of(staged))()
                if reading:
                    piece.copy_(staged)
            elif len(piece) < _THREAD_FROM_BYTES:
                claim(piece)()
            else:
                running.append((threads.submit(claim(piece)), len(piece)))
                continue
            meter.add(len(piece))
        for job, count in running:
            job.result()
            meter.add(count)
    finally:
        threads.shutdown(cancel_futures=True)
