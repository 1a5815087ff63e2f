"""The state that a named object's `state_dict` leaves out: modes, flags, buffers and counters."""

from collections.abc import Container, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Sampler

from nbdist.rank.checkpoint.choosing import is_data
from nbdist.rank.resume.streams import is_users_module
from nbdist.rank.state import names
from nbdist.serialization import references

Table = dict[tuple[str, ...], dict[str, Any]]  # Attributes, by the way to their owner.
_OPTIMIZER, _TRAINED = "<state>", "<requires_grad>"
_NOT_OWN = {"state", "param_groups", "defaults", "_parameters", "_buffers", "_modules", "dataset"}
_NOT_OWN |= {"_non_persistent_buffers_set", "rank", "num_replicas", "next_iter_state"}


def collect(value: Any, known: Container[int]) -> Table:
    """Give the plain attributes of an object and its parts, but for those with `known` ids."""
    table: Table = {}
    for way, owner in _owners(value, (), set(), known):
        own = {n: v for n, v in _attributes(owner).items() if id(v) not in known and is_data(v)}
        if isinstance(owner, Module):
            own[_TRAINED] = [
                n for n, p in owner._parameters.items() if p is not None and p.requires_grad
            ]
        elif isinstance(owner, Optimizer) and way and _is_plain(owner):
            own[_OPTIMIZER] = owner.state_dict()
        table[way] = own
    return table


def put_back(value: Any, table: Table, only_modes: bool) -> None:
    """Set those attributes again, on such parts as are still there, and tensors in place."""
    for way, owner in _owners(value, (), set(), ()):
        live = _attributes(owner)
        for name, kept in table.get(way, {}).items():
            if name == _TRAINED:
                for key, weight in owner._parameters.items():
                    if weight is not None and weight.requires_grad != (key in kept):
                        weight.requires_grad_(key in kept)
            elif only_modes and name != "training":
                continue
            elif name == _OPTIMIZER:
                owner.load_state_dict(kept)
            elif not _overwrite(live.get(name), kept):
                is_buffer = isinstance(owner, Module) and name in owner._buffers
                (owner._buffers if is_buffer else vars(owner))[name] = kept


def _overwrite(live: Any, kept: Any) -> bool:
    if type(live) is torch.Generator and type(kept) is torch.Generator:
        live.set_state(kept.get_state())
    elif isinstance(live, list | tuple) and type(kept) is type(live) and len(live) == len(kept):
        weights = all(isinstance(each, Tensor) and each.requires_grad for each in live)
        return weights and all(map(_overwrite, live, kept))
    elif isinstance(live, Tensor) and isinstance(kept, Tensor) and live.grad_fn is None:
        if (live.shape, live.dtype) != (kept.shape, kept.dtype) or 0 in live.stride():
            return False
        with torch.inference_mode(live.is_inference()), torch.no_grad():
            live.copy_(kept)
    else:
        return False
    return True


def _attributes(owner: Any) -> Mapping[str, Any]:
    own = {n: v for n, v in vars(owner).items() if n not in _NOT_OWN and "_hooks" not in n}
    if isinstance(owner, DataLoader):  # The rest are its settings.
        return {
            n: own[n] for n in ("sampler", "batch_sampler", "generator", "iteration") if n in own
        }
    if isinstance(owner, Module):
        return own | {n: owner._buffers[n] for n in _unsaved(owner)}
    return own


def _unsaved(module: Module) -> list[str]:
    return [name for name in module._non_persistent_buffers_set if name in module._buffers]


def _owners(
    value: Any, way: tuple[str, ...], seen: set[int], known: Container[int]
) -> Iterator[tuple[tuple[str, ...], Any]]:
    value = names.unwrapped(value)
    if id(value) in seen or references.own_dict(value) is None:
        return
    seen.add(id(value))
    yield way, value
    parts = value._modules.items() if isinstance(value, Module) else ()
    for name, part in (*parts, *_attributes(value).items()):
        kind = type(part)
        if kind in references.SCALARS or id(part) in known:
            continue
        if issubclass(kind, Module):
            is_part = isinstance(value, Module)
        else:
            is_users = kind.__module__ == "__main__" or is_users_module(kind.__module__)
            is_part = is_users or issubclass(kind, Optimizer | Sampler)
        if is_part:
            yield from _owners(part, (*way, name), seen, known)


def _is_plain(optimizer: Optimizer) -> bool:
    weights = (each for group in optimizer.param_groups for each in group["params"])
    return all(type(each) in (Tensor, torch.nn.Parameter) for each in weights)
