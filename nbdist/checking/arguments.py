"""Has the ranks agree that a check can be made, and on which of them runs the reference."""

import sys
from typing import Any, NamedTuple

from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parameter import is_lazy

from nbdist import ranksets
from nbdist.checking import memory, optimizing
from nbdist.checking.errors import CannotCheck
from nbdist.collectives import objects
from nbdist.rank.integrations import data_parallel
from nbdist.serialization.sharded import is_dtensor


class Judge(NamedTuple):
    """The rank that runs the reference."""

    rank: int
    copies: bool  # The reference is a copy of the model.
    has_batch: bool


class _Offer(NamedTuple):
    problem: str
    lack_of_room: str
    has_reference: bool
    has_batch: bool
    has_optimizer: bool


def agree(step: Any, model: Any, reference: Any, whole_batch: Any, optimizer: Any) -> Judge:
    """Choose the first rank that has a reference, or raise the same error on every rank."""
    problem = lack_of_room = ""
    try:
        _require_usable(step, model, reference, optimizer)
    except CannotCheck as error:
        problem = str(error)
    else:
        whole = model if reference is None else reference
        lack_of_room = memory.shortage(whole, reference is None, optimizer is not None)
    given = (each is not None for each in (reference, whole_batch, optimizer))
    offers = objects.all_gather_object(_Offer(problem, lack_of_room, *given))
    if problem := next((each.problem for each in offers if each.problem), ""):
        ranks = [rank for rank, each in enumerate(offers) if each.problem == problem]
        raise ValueError(f"On {ranksets.named(ranks)}: " * (len(ranks) < len(offers)) + problem)
    if 0 < len(ranks := [r for r, o in enumerate(offers) if o.has_optimizer]) < len(offers):
        raise ValueError(f"Only {ranksets.named(ranks)} gave `optimizer=`. Give it on every rank.")
    rank = max(range(len(offers)), key=lambda at: (offers[at].has_reference, offers[at].has_batch))
    if not (own := offers[rank]).has_batch and any(each.has_batch for each in offers):
        raise ValueError(f"Give `whole_batch=` on rank {rank}, which has the `reference=`.")
    if own.lack_of_room:
        raise ValueError(own.lack_of_room)
    return Judge(rank, not own.has_reference, own.has_batch)


def is_data_parallel(model: nn.Module) -> bool:
    is_replicated = any(isinstance(each, DistributedDataParallel) for each in model.modules())
    return is_replicated or bool(data_parallel.sharded_parts(model))


def _require_usable(step: Any, model: Any, reference: Any, optimizer: Any) -> None:
    if isinstance(step, nn.Module) or not callable(step):
        raise CannotCheck(
            f"`step` is a {type(step).__name__}. Give first a function of (model, batch) that "
            "makes the forward and backward passes and returns the loss, and then the model."
        )
    _require_model("model", model)
    if data_parallel.holds_unreduced_gradients(model):
        raise CannotCheck(
            "FSDP2 is holding gradients that it has yet to reduce, which a check would lose. Check "
            "after the backward pass that synchronises them."
        )
    if reference is not None:
        _require_model("reference", reference)
        if any(map(is_dtensor, reference.parameters())) or is_data_parallel(reference):
            raise CannotCheck(
                "`reference` is itself a parallel model. Give a copy that was made before the "
                "model was wrapped or split, or leave it out."
            )
    if optimizer is not None:
        optimizing.innermost(optimizer)


def _require_model(argument: str, model: Any) -> None:
    if not isinstance(model, nn.Module):
        raise CannotCheck(
            f"`{argument}` is a {type(model).__name__}, and must be a torch.nn.Module. Put several "
            "models, or a rank's several stages, in an nn.ModuleList."
        )
    old = getattr(sys.modules.get("torch.distributed.fsdp"), "FullyShardedDataParallel", ())
    if any(isinstance(each, old) for each in model.modules()):
        raise CannotCheck("FullyShardedDataParallel cannot be checked. Use `fully_shard` instead.")
    if not (weights := dict(model.named_parameters())):
        raise CannotCheck(f"`{argument}` has no parameters. Give the model that the step trains.")
    for name, weight in weights.items():
        if is_lazy(weight) or weight.is_meta:
            raise CannotCheck(
                f"The {argument}'s `{name}` has no values yet. Load or initialise its weights, or "
                "run a lazy model once."
            )
