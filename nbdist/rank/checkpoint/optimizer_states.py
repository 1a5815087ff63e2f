"""Fits a kept optimiser's state to a live optimiser, whose groups or share may be others."""

import copy
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch.nn import Module
from torch.optim import Optimizer

from nbdist.rank.checkpoint import state
from nbdist.rank.checkpoint.index import Refused, Source
from nbdist.rank.state import names


def load(wrapper: Optimizer, own: dict[str, Any]) -> None:
    """Loads an optimiser's state, and undoes torch's new groups and its casts of the state."""
    optimizer = names.unwrapped(wrapper)
    if "param_groups" not in own:
        optimizer.load_state_dict(own)
        return
    groups, parameters = list(optimizer.param_groups), state.parameters_of(optimizer, own)
    optimizer.load_state_dict(own)
    for number, (old, kept) in enumerate(zip(groups, own["param_groups"], strict=True)):
        new = optimizer.param_groups[number] | {k: v for k, v in kept.items() if torch.is_tensor(v)}
        old.clear()
        old.update(new)
        optimizer.param_groups[number] = old
    for key, parameter in parameters.items():
        for name, kept in own["state"].get(key, {}).items():
            if torch.is_tensor(kept) and torch.is_tensor(
                loaded := optimizer.state[parameter].get(name)
            ):
                optimizer.state[parameter][name] = kept.to(loaded.device)
    if optimizer is not wrapper:  # It hands its own settings down at each step.
        for outer, inner in zip(wrapper.param_groups, optimizer.param_groups, strict=False):
            outer.update({key: value for key, value in inner.items() if key != "params"})


def regroup(
    optimizer: Optimizer, kept: Mapping[str, Any], built: Iterable[Any], undo: ExitStack
) -> None:
    """Gives an optimiser the groups that it had, if `add_param_group` makes the difference."""
    groups, wanted = optimizer.param_groups, kept.get("param_groups")
    if wanted is None or len(groups) == len(wanted) or is_partitioned(optimizer):
        return
    undo.callback(groups.__setitem__, slice(None), list(groups))
    del groups[len(wanted) :]
    missing = [key for group in wanted[len(groups) :] for key in group["params"]]
    for module in (each for each in built if isinstance(each, Module)):
        weights = state.of_variables({"": module})[""]
        if weights.keys() >= set(missing):
            groups += [
                g | {"params": [weights[k] for k in g["params"]]} for g in wanted[len(groups) :]
            ]


def is_partitioned(optimizer: Any) -> bool:
    return isinstance(optimizer, Optimizer) and names.unwrapped(optimizer) is not optimizer


def share_of(source: Source, name: str, live: Mapping[str, Any]) -> dict[str, Any]:
    """Gives the state of the parameters that this rank steps now, from whichever ranks had them."""
    keys = [key for group in live["param_groups"] for key in group["params"]]
    if not all(isinstance(key, str) for key in keys):
        raise Refused(
            f"`{name}` can move to another number of ranks only together with its model. "
            f"Restore on {source.size}, and name both in a new snapshot."
        )
    states: dict[str, Any] = {}
    for rank in range(source.size):
        skeleton = source.index(rank).variables[name].skeleton
        theirs = state.rebuild(skeleton, partial(source.piece, rank))
        states |= {key: own for key, own in theirs["state"].items() if key in keys}
    pairs = zip(theirs["param_groups"], live["param_groups"], strict=True)
    groups = [kept | {"params": own["params"]} for kept, own in pairs]
    return copy.deepcopy({"state": states, "param_groups": groups})
