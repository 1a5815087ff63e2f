"""Encoded objects between ranks: an envelope of fixed size, then whatever did not fit in it."""

import pickle
import struct
from collections.abc import Sequence

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from nbdist.collectives.buckets import transfer
from nbdist.collectives.team import CPU, Move, Team, own_gpu
from nbdist.serialization.blocks import Block, allocate, memory_of
from nbdist.serialization.pickling import Encoded, Manifest

_ENVELOPE_BYTES = 1024
_SIZES = struct.Struct("<QQ")
_ROOM = _ENVELOPE_BYTES - _SIZES.size
_NO_BLOCKS = Manifest([], [])


def broadcast(team: Team, letter: Encoded | None, src: int) -> Encoded:
    """The source's letter. The other ranks pass None."""
    move = team.broadcast_from(src)
    if letter is not None:
        outgoing = _Outgoing(team, letter)
        move(outgoing.envelope)
        outgoing.send_rest(move)
        return letter
    (envelope,) = _blank_envelopes(team, 1)
    move(envelope)
    return _receive_rest(team, envelope, move)


def all_gather(team: Team, letter: Encoded) -> dict[int, Encoded]:
    """The other ranks' letters, by global rank."""
    outgoing = _Outgoing(team, letter)
    envelopes = _blank_envelopes(team, team.size)
    dist.all_gather(envelopes, outgoing.envelope, team.group)
    received = {}
    for rank, envelope in zip(team.ranks, envelopes, strict=True):
        if rank == team.rank:
            outgoing.send_rest(team.broadcast_from(rank))
        else:
            received[rank] = _receive_rest(team, envelope, team.broadcast_from(rank))
    return received


def gather(team: Team, letter: Encoded | None, dst: int) -> dict[int, Encoded]:
    """On `dst`, which passes None, the other ranks' letters."""
    if letter is not None:
        outgoing = _Outgoing(team, letter)
        dist.gather(outgoing.envelope, None, dst, team.group)
        outgoing.send_rest(team.send_to(dst))
        return {}
    own, *envelopes = _blank_envelopes(team, 1 + team.size)
    dist.gather(own, envelopes, dst, team.group)
    return {
        rank: _receive_rest(team, envelope, team.receive_from(rank))
        for rank, envelope in zip(team.ranks, envelopes, strict=True)
        if rank != dst
    }


def scatter(team: Team, letters: dict[int, Encoded], src: int) -> Encoded | None:
    """This rank's letter, or None on `src`, which has one for each of the others."""
    own, unused = _blank_envelopes(team, 2)
    if team.rank != src:
        dist.scatter(own, None, src, team.group)
        return _receive_rest(team, own, team.receive_from(src))
    outgoing = {rank: _Outgoing(team, letter) for rank, letter in letters.items()}
    envelopes = [unused if rank == src else outgoing[rank].envelope for rank in team.ranks]
    dist.scatter(own, envelopes, src, team.group)
    for rank in team.others:
        outgoing[rank].send_rest(team.send_to(rank))
    return None


class _Outgoing:
    def __init__(self, team: Team, letter: Encoded) -> None:
        self._team, self._letter = team, letter
        manifest = letter.manifest.to_bytes() if letter.blocks else b""
        text = _SIZES.pack(len(manifest), len(letter.skeleton))
        self._overflow = []
        if len(manifest) + len(letter.skeleton) <= _ROOM:
            text += manifest + letter.skeleton
        else:
            self._overflow = [np.frombuffer(part, np.uint8) for part in (manifest, letter.skeleton)]
        envelope = bytearray(text.ljust(_ENVELOPE_BYTES, b"\0"))
        self.envelope = torch.frombuffer(envelope, dtype=torch.uint8).to(team.carrier())

    def send_rest(self, move: Move) -> None:
        on_gpu = [spec.on_gpu for spec in self._letter.manifest.specs]
        _transfer(self._team, move, True, self._overflow, [False, False])
        _transfer(self._team, move, True, self._letter.blocks, on_gpu)


def _receive_rest(team: Team, envelope: Tensor, move: Move) -> Encoded:
    text = memory_of(envelope.cpu())
    sizes = _SIZES.unpack_from(text)
    if sum(sizes) <= _ROOM:
        text = text[_SIZES.size :]
        listing, skeleton = text[: sizes[0]], text[sizes[0] : sum(sizes)]
    else:
        overflow = [np.empty(size, np.uint8) for size in sizes]
        _transfer(team, move, False, overflow, [False, False])
        listing, skeleton = (part.data for part in overflow)
    manifest = pickle.loads(listing) if listing else _NO_BLOCKS
    on_gpu = [spec.on_gpu for spec in manifest.specs]
    blocks = allocate(manifest.specs, own_gpu() if any(on_gpu) else None)
    _transfer(team, move, False, blocks, on_gpu)
    return Encoded(skeleton, manifest, blocks)


def _blank_envelopes(team: Team, count: int) -> list[Tensor]:
    device = team.carrier()
    return [torch.zeros(_ENVELOPE_BYTES, dtype=torch.uint8, device=device) for _ in range(count)]


def _transfer(
    team: Team, move: Move, sending: bool, blocks: Sequence[Block], on_gpu: list[bool]
) -> None:
    if blocks:
        tensors = [_as_tensor(b) if isinstance(b, np.ndarray) else b for b in blocks]
        transfer(team, move, sending, tensors, on_gpu)


def _as_tensor(array: np.ndarray) -> Tensor:
    if not array.size:
        return torch.empty(0, dtype=torch.uint8, device=CPU)
    return torch.frombuffer(memory_of(array), dtype=torch.uint8)
