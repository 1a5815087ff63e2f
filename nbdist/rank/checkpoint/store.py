"""Takes a snapshot's bytes into memory in two stages: a copy in the pause, and then its seal."""

import math
from collections.abc import Iterator, Mapping
from contextlib import nullcontext

import numpy as np
import torch
from torch import Tensor

from nbdist.protocol.checkpoints import Buffer, Health, Save, Seal, Sealed
from nbdist.protocol.control import Spawn
from nbdist.rank.checkpoint import folder, memory, runs
from nbdist.rank.checkpoint.gpu_copies import GpuCopies
from nbdist.rank.checkpoint.index import Index, Piece, Refused
from nbdist.rank.checkpoint.memory import Extent
from nbdist.rank.checkpoint.unchanged import Unchanged
from nbdist.rank.state.tensors import local

_SCANNED = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


class Store:
    """A rank's snapshots. `seal` runs on a thread of its own, between two calls of `keep`."""

    def __init__(self, order: Spawn, device: torch.device) -> None:
        self.runs = runs.Runs()
        self._address, self._rank = order.memory, order.rank
        self._arena = memory.Arena(order.memory, order.rank)
        self._unchanged = Unchanged(self._arena.segments)
        self._device = device
        self._gpu = GpuCopies(order, device, self._arena) if device.type == "cuda" else None
        self._pieces: dict[int, Mapping[str, Piece]] = {}  # By serial.
        self._to_scan: dict[str, Piece] = {}
        self._peaks: dict[Extent, float] = {}

    def keep(self, order: Save, index: Index, tensors: Mapping[str, Tensor]) -> None:
        """Copy the tensors, and note their places and the run in `index`.

        With too little memory this raises NoRoom, and may be called again with less.
        """
        values = {key: local(each) for key, each in tensors.items() if index.pieces[key].nbytes}
        stepped, named = runs.stepped_weights(values), runs.weights_in(tensors.values())
        trained = [weight for weight, _ in stepped.values()]
        weights = (trained or named) if order.halted else named or ([] if order.names else trained)
        names = [name for name, each in index.variables.items() if order.names or each.keys]
        index.run = order.continues or self.runs.find(names, weights) or order.new_run
        try:
            self._copy(order, index, values)
            self._arena.post("index", order.buffer.serial, index.dumps())
        except OSError as error:
            why = error.strerror or error
            raise Refused(f"This host's memory cannot hold a snapshot: {why}.") from None
        self.runs.mark(index.run, names, [*named, *weights])
        self._pieces[order.buffer.serial] = index.pieces
        self._to_scan = {
            name: piece
            for name, piece in _worth_scanning(index, values, stepped)
            if piece.segment in self._arena.segments and piece.torch_dtype in _SCANNED
        }

    def seal(self, order: Seal) -> Sealed:
        """Check what the pause has only guessed, and read the snapshot's health."""
        if not all([self._unchanged.verify(), self._gpu is None or self._gpu.verify()]):
            return Sealed(void=True)
        peaks = {key: self._peak(piece) for key, piece in self._to_scan.items()}
        weights = {key: peak for key, peak in peaks.items() if self._to_scan[key].role}
        nans = [key for key, peak in weights.items() if math.isnan(peak)]
        peak = math.inf if nans else max(weights.values(), default=0.0)
        health = Health(peak, sum(map(math.isnan, peaks.values())))
        obstacle = folder.obstacle(order.folder, order.runs) if order.folder else ""
        has_gradients = any(piece.gradient for piece in self._to_scan.values())
        return Sealed(health, next(iter(nans), ""), obstacle, has_gradients)

    def source(self, buffer: Buffer) -> memory.MemorySource:
        return memory.MemorySource(self._address, buffer)

    def discard(self) -> None:
        if self._gpu:
            self._gpu.forget()
        self._arena.discard()
        self._pieces, self._to_scan, self._peaks = {}, {}, {}

    def _copy(self, order: Save, index: Index, values: Mapping[str, Tensor]) -> None:
        arena, gpu = self._arena, self._gpu
        if gpu:
            gpu.settle()
        arena.tidy(order.buffer, order.kept)
        self._pieces = {each.serial: self._pieces_of(each) for each in order.kept}
        kept = [
            {key: memory.extent_of(p) for key, p in pieces.items() if p.segment in arena.segments}
            for pieces in self._pieces.values()
        ]
        used = {extent for each in kept for extent in each.values()}
        self._peaks = {extent: peak for extent, peak in self._peaks.items() if extent in used}
        extents: dict[str, Extent] = {}
        with gpu.sharing(order, extents) if gpu else nullcontext():
            shared = self._unchanged.find(values, kept[0] if kept else {}, used)
            shared |= gpu.find(order, values, used) if gpu else {}
            sizes = {key: index.pieces[key].nbytes for key in values if key not in shared}
            extents |= shared | arena.allocate(sizes, used, order.folder)
        for key, (segment, at, _) in extents.items():
            index.pieces[key] = index.pieces[key]._replace(segment=segment, at=at)
        from_gpu = {}
        for key in sizes:
            piece = index.pieces[key]
            source = values[key].view(piece.sizes)
            target = memory.view(arena.segments[piece.segment], piece)
            if gpu and source.device == self._device:
                from_gpu[key] = source, target, piece.segment
            else:
                target.copy_(source)
        if gpu and from_gpu:
            gpu.copy(from_gpu)
        self._unchanged.note(values, extents)

    def _pieces_of(self, buffer: Buffer) -> Mapping[str, Piece]:
        if buffer.serial in self._pieces:
            return self._pieces[buffer.serial]
        data = memory.read(self._address, self._rank, "index", buffer.serial)
        return Index.loads(data).pieces if data else {}

    def _peak(self, piece: Piece) -> float:
        """Give a piece's largest magnitude, or NaN. NumPy starts no threads beside the job's.

        A float's bits are ordered as its magnitude is. So read as signed they give the largest
        positive value, and as unsigned the largest negative one.
        """
        extent = memory.extent_of(piece)
        if extent not in self._peaks:
            data, size = self._arena.segments[piece.segment].data, piece.torch_dtype.itemsize
            bits = np.frombuffer(data, f"i{size}", piece.nbytes // size, piece.at)
            ends = np.array([bits.max(), bits.view(f"u{size}").max().view(bits.dtype)])
            self._peaks[extent] = torch.from_numpy(ends).view(piece.torch_dtype).abs().max().item()
        return self._peaks[extent]


def _worth_scanning(
    index: Index, values: Mapping[str, Tensor], stepped: Mapping[str, tuple[Tensor, str]]
) -> Iterator[tuple[str, Piece]]:
    """Give the named variables' pieces, and the weights that lie among an image's bytes."""
    named = {key for each in index.variables.values() for key in each.keys}
    yield from ((key, piece) for key, piece in index.pieces.items() if key in named)
    for name, (weight, key) in stepped.items():
        data, piece = local(weight), index.pieces[key]
        start = data.data_ptr() - values[key].data_ptr()
        if key not in named and 0 < data.nbytes <= piece.nbytes - start:
            dtype, at = str(data.dtype).removeprefix("torch."), piece.at + start
            yield name, piece._replace(dtype=dtype, sizes=(data.numel(),), at=at, role="parameter")
