"""Describes a rank's variables in a snapshot's index."""

import pickle
from collections.abc import Container, Mapping
from contextlib import suppress
from functools import cache, lru_cache
from typing import Any

import torch
from torch import Tensor

from nbdist import probes
from nbdist.rank.checkpoint import attributes, memory, state
from nbdist.rank.checkpoint.index import Index, Path, Piece, Refused, Variable
from nbdist.rank.state import shards
from nbdist.rank.state.names import unwrapped
from nbdist.serialization.references import SCALARS
from nbdist.serialization.sharded import is_dtensor

_require_shards = cache(probes.SHARDS.require)


def describe(
    index: Index, variables: Mapping[str, Any], spent: Container[int], with_plain: bool
) -> dict[str, Tensor]:
    """Fills in `index` for the named variables, and gives their tensors by key."""
    tensors: dict[str, Tensor] = {}

    def add_with_gradient(path: Path, tensor: Tensor) -> str:
        gradient = ""
        if tensor.requires_grad and tensor.is_leaf and (grad := tensor.grad) is not None:
            gradient = "spent"
            if id(tensor) not in spent and grad.layout is torch.strided:
                gradient = add(index, tensors, (f"nbdist.gradient.{state.key_of(path)}",), grad)
        return add(index, tensors, path, tensor, gradient)

    states = state.of_variables(variables)
    parts = {name: state.take_apart(name, own) for name, own in states.items()}
    known = {id(each) for _, found in parts.values() for _, each in found.values()}
    known.update(id(unwrapped(each)) for each in variables.values() if type(each) not in SCALARS)
    for name, (skeleton, found) in parts.items():
        value, rest = variables[name], b""
        if (kind := state.kind_of(value)) != "value":
            with suppress(Refused):  # Its state alone is kept then.
                table = attributes.collect(value, known)
                rest, more = state.take_apart(f"nbdist.rest.{name}", (table,))
                found = found | more
        keys = [add_with_gradient(*each) for each in found.values()]
        index.variables[name] = Variable(kind, skeleton, keys, layout(value, states[name]), rest)
        for path, leaf in state.entries(states[name], (name,)) if with_plain else ():
            if state.is_plain(leaf):
                index.plain[state.key_of(path)] = path, leaf
    return tensors


def add(
    index: Index, tensors: dict[str, Tensor], path: Path, tensor: Tensor, gradient: str = ""
) -> str:
    """Makes a tensor a piece of a snapshot, and gives its key."""
    key = state.key_of(path)
    index.pieces[key], tensors[key] = _piece(path, tensor, gradient, size_of(index)), tensor
    return key


def size_of(index: Index) -> int:
    """Gives the bytes that its pieces take in a buffer."""
    last = next(reversed(index.pieces.values()), None)
    return last.at + -(-last.nbytes // memory.ALIGNMENT) * memory.ALIGNMENT if last else 0


def layout(value: Any, own: Any) -> Any:
    """Gives the names and shapes that loading a state does not change."""

    def shape(tensor: Any) -> str:
        known = isinstance(tensor, Tensor) and not torch.nn.parameter.is_lazy(tensor)
        return f"{list(tensor.shape)} {str(tensor.dtype).removeprefix('torch.')}" if known else ""

    match state.kind_of(value):
        case "module":
            return {key: shape(each) for key, each in own.items()}
        case "optimizer" if "param_groups" in own:
            parameters = state.parameters_of(value, own)
            return {"its class": type(value).__name__} | {
                f"parameter {key} of group {number}": shape(parameters[key])
                for number, group in enumerate(own["param_groups"])
                for key in group["params"]
            }
        case "stateful" | "optimizer":
            return {"its class": type(value).__name__}
    return None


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
