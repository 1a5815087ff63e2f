"""Objects on their way between the notebook and the ranks: push, pull and call."""

import contextlib
import pickle
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from nbdist.protocol.tasks import Payload
from nbdist.serialization import pipes
from nbdist.serialization.blocks import Block, allocate, fault_in, in_host_memory, memory_of
from nbdist.serialization.pickling import decode, encode, shards_in

Progress = Callable[[int, int], None]
"""Called with the bytes done so far, and the bytes in all."""

_PIPE_FROM_BYTES = 256 * 1024
_OWN_FRAME_BYTES = 64 * 1024
_PIECE_BYTES = _CHUNK_BYTES = 16 * 2**20


@dataclass
class Packed:
    """Send each receiver its payload and the `frames`. Close this once all have unpacked them.

    Until then the object must not change, since its data is read from where it lies.
    """

    payload: Payload
    frames: list[Any]
    feeder: pipes.Feeder | None = None

    def payload_for(self, receiver: int) -> Payload:
        if self.feeder is None:
            return self.payload
        return replace(self.payload, address=self.feeder.addresses[receiver])

    def take_chunk(self) -> list[Any]:
        """The next few frames. A relay then holds little at a time, and progress can be seen."""
        count = nbytes = 0
        while count < len(self.frames) and nbytes < _CHUNK_BYTES:
            count, nbytes = count + 1, nbytes + len(self.frames[count])
        taken, self.frames = self.frames[:count], self.frames[count:]
        return taken

    def close(self) -> None:
        self.frames = []
        if self.feeder is not None:
            self.feeder.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def pack(
    obj: Any,
    *,
    nearby: int = 0,
    whole: bool = False,
    progress: Progress | None = None,
    name: str = "obj",
) -> Packed:
    """Make `obj` ready to send. `nearby` is the number of receivers, if all are on this host.

    `whole` is for the notebook: tensors arrive on the CPU, models lose their parallel wrappers,
    and DTensors are gathered, so every rank must call this or `gather_only`.

    Errors call the object `name`. With an empty name it is a dict of variables, named by its keys.
    """
    encoded = encode(obj, whole=whole, name=name)
    manifest = encoded.manifest.to_bytes()
    head = [np.frombuffer(part, np.uint8) for part in (manifest, encoded.skeleton)]
    frames = _frames(head + encoded.blocks)
    payload = Payload(sum(map(len, frames)), len(manifest), len(encoded.skeleton), name)
    meter = _Meter(payload.nbytes, progress)
    if nearby and payload.nbytes >= _PIPE_FROM_BYTES and sys.platform == "linux":
        with contextlib.suppress(OSError):
            feeder = pipes.Feeder([memoryview(frame) for frame in frames], nearby, meter.reach)
            return Packed(replace(payload, address=feeder.addresses[0]), [], feeder)
    return Packed(payload, frames)


def unpack(
    payload: Payload,
    frames: Iterable[Any],
    *,
    device: Any = None,
    progress: Progress | None = None,
    namespace: dict[str, Any] | None = None,
    brought: dict[str, Any] | None = None,
) -> Any:
    """Gives the object, in memory of its own. CUDA tensors land on `device`, or else on the CPU.

    Functions from `__main__` take `namespace` as their globals, and add to it what it lacks.
    `brought` gets the sender's values of all the globals that they use.
    """
    meter = _Meter(payload.nbytes, progress)
    reader = pipes.Reader(payload.address) if payload.address else _FrameReader(frames)

    def fill(blocks: list[Block]) -> None:
        for piece in _pieces(blocks):
            if isinstance(piece, memoryview):
                fault_in(piece)
                reader.fill(piece)
            else:
                staged = piece.new_empty(len(piece), device="cpu")
                reader.fill(memory_of(staged))
                piece.copy_(staged)
            meter.reach(meter.done + len(piece))

    with contextlib.closing(reader):
        head = [
            np.empty(size, np.uint8) for size in (payload.manifest_bytes, payload.skeleton_bytes)
        ]
        fill(head)
        manifest = pickle.loads(head[0].data)
        blocks = allocate(manifest.specs, device)
        fill(blocks)
    return decode(
        head[1], manifest, blocks, namespace=namespace, brought=brought, name=payload.name
    )


def is_sharded(obj: Any) -> bool:
    """Whether `pack(obj, whole=True)` would gather anything. Makes no collective call."""
    return bool(shards_in(obj))


def gather_only(obj: Any) -> None:
    """Take part in the gathers of other ranks' `pack(obj, whole=True)`."""
    for dtensor in shards_in(obj):
        from nbdist.serialization.sharded import gather

        gather(dtensor)


class _Meter:
    """Reports progress at the start, once per piece's worth of bytes, and at the end."""

    def __init__(self, total: int, progress: Progress | None) -> None:
        self.done = self._reported = 0
        self._total = total
        self._progress = progress or (lambda done, total: None)
        self._progress(0, total)

    def reach(self, done: int) -> None:
        self.done = done
        if done - self._reported >= _PIECE_BYTES or self._reported < done == self._total:
            self._reported = done
            self._progress(done, self._total)


def _pieces(blocks: list[Block]) -> Iterator[Any]:
    """Memory views of host blocks, and flat byte tensors of the others."""
    for block in blocks:
        if not block.nbytes:
            continue
        if in_host_memory(block):
            data = memory_of(block)
        else:
            from nbdist.serialization.storages import bytes_of

            data = bytes_of(block)  # type: ignore[assignment]
        for start in range(0, len(data), _PIECE_BYTES):
            yield data[start : start + _PIECE_BYTES]


def _frames(blocks: list[Block]) -> list[Any]:
    """Small pieces are joined. Large ones are not copied, unless they are on a GPU."""
    frames: list[Any] = []
    for piece in _pieces(blocks):
        data = piece if isinstance(piece, memoryview) else memory_of(piece.cpu())
        if len(data) >= _OWN_FRAME_BYTES:
            frames.append(data)
        elif frames and isinstance(frames[-1], bytearray) and len(frames[-1]) < _PIECE_BYTES:
            frames[-1] += data
        else:
            frames.append(bytearray(data))
    return frames


class _FrameReader:
    def __init__(self, frames: Iterable[Any]) -> None:
        self._frames = iter(frames)
        self._rest = memoryview(b"")

    def fill(self, target: memoryview) -> None:
        while target:
            if not self._rest:
                if (frame := next(self._frames, None)) is None:
                    raise EOFError("The payload's frames ended before its data did.")
                self._rest = memoryview(frame).cast("B")
            count = min(len(target), len(self._rest))
            target[:count] = self._rest[:count]
            target, self._rest = target[count:], self._rest[count:]

    def close(self) -> None:
        self._rest = memoryview(b"")
