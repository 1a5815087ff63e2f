"""Copies a rank's variables into a buffer."""

import pickle
from collections.abc import Container, Mapping
from functools import cache, lru_cache
from typing import Any

import torch
from torch import Tensor

from nbdist import probes
from nbdist.protocol.checkpoints import Save
from nbdist.rank.checkpoint import memory, state
from nbdist.rank.checkpoint.index import Index, Path, Piece, Refused, Variable
from nbdist.rank.state import shards
from nbdist.rank.state.tensors import local
from nbdist.serialization.sharded import is_dtensor

_SAMPLE = 1024  # A NaN spreads to every weight in a step or two, so a few will show it.
_require_shards = cache(probes.SHARDS.require)


def describe(
    index: Index, variables: Mapping[str, Any], spent: Container[int], with_plain: bool
) -> tuple[dict[str, Tensor], int]:
    """Fills in `index`. Gives the tensors by key, and the bytes that they take in a buffer."""
    tensors: dict[str, Tensor] = {}
    end = 0

    def add(path: Path, tensor: Tensor) -> str:
        nonlocal end
        key, gradient = state.key_of(path), ""
        if tensor.requires_grad and tensor.is_leaf and (grad := tensor.grad) is not None:
            unused = id(tensor) not in spent and grad.layout is torch.strided
            gradient = add((f"nbdist.gradient.{key}",), grad) if unused else "spent"
        piece = index.pieces[key] = _piece(path, tensor, gradient, end)
        tensors[key], end = tensor, end + -(-piece.nbytes // memory.ALIGNMENT) * memory.ALIGNMENT
        return key

    for name, own in state.of_variables(variables).items():
        skeleton, found = state.take_apart(name, own)
        kind, keys = state.kind_of(variables[name]), [add(*each) for each in found.values()]
        index.variables[name] = Variable(kind, skeleton, keys, layout(variables[name], own))
        for path, leaf in state.entries(own, (name,)) if with_plain else ():
            if state.is_plain(leaf):
                index.plain[state.key_of(path)] = path, leaf
    return tensors, end


def layout(value: Any, own: Any) -> Any:
    """Gives the names and shapes that loading a state does not change."""

    def shape(tensor: Any) -> str:
        known = isinstance(tensor, Tensor) and not torch.nn.parameter.is_lazy(tensor)
        return f"{list(tensor.shape)} {str(tensor.dtype).removeprefix('torch.')}" if known else ""

    match state.kind_of(value):
        case "module":
            return {key: shape(each) for key, each in own.items()}
        case "optimizer":
            parameters = state.parameters_of(value, own)
            return {"its class": type(value).__name__} | {
                f"parameter {key} of group {number}": shape(parameters[key])
                for number, group in enumerate(own["param_groups"])
                for key in group["params"]
            }
        case "stateful":
            return {"its class": type(value).__name__}
    return None


def copy(order: Save, index: Index, tensors: Mapping[str, Tensor], buffers: memory.Buffers) -> str:
    """Copies the tensors and their index into a buffer. Gives the key of a weight that is NaN."""
    end = max((piece.at + piece.nbytes for piece in index.pieces.values()), default=0)
    nan = ""
    try:
        data = buffers.open(order.buffer, end)
        for key, tensor in tensors.items():
            piece = index.pieces[key]
            target = memory.view(data, piece)
            target.copy_(local(tensor).view(piece.sizes))
            if not nan and piece.role and target.view(-1)[:_SAMPLE].isnan().any():
                nan = key
        buffers.commit(order.buffer, index)
    except OSError as error:
        raise Refused(f"{buffers.folder} cannot hold it: {error.strerror}.") from None
    return nan


def _piece(path: Path, tensor: Any, gradient: str, at: int) -> Piece:
    placements, mesh_size, region = b"", 0, shards.region_of(tensor)
    if is_dtensor(tensor):
        _require_shards()
        if any(placement.is_partial() for placement in tensor.placements):
            raise Refused(
                f"`{state.key_of(path)}` is a DTensor whose sum is pending (Partial). "
                "Redistribute it first, or leave it out."
            )
        placements, mesh_size = _pickled(tensor.placements), tensor.device_mesh.size()
    role = ""
    if tensor.requires_grad and tensor.is_leaf:
        role = "parameter" if isinstance(tensor, torch.nn.Parameter) else "leaf"
    dtype, on_gpu = str(tensor.dtype).removeprefix("torch."), not tensor.is_cpu
    return Piece(
        path, dtype, tuple(tensor.shape), *region, on_gpu, role, gradient, placements, mesh_size, at
    )


@lru_cache(maxsize=64)
def _pickled(placements: tuple[Any, ...]) -> bytes:
    return pickle.dumps(placements)
