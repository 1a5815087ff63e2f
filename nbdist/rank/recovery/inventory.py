"""Describes this rank's models and optimisers, for the coordinator to compare with its peers'."""

import gc
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any, TypeVar

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader

from nbdist.protocol import models as described
from nbdist.rank import tracebacks
from nbdist.rank.integrations import deepspeed_internals, models, optimizers, refusals
from nbdist.rank.integrations.passes import Passes
from nbdist.rank.state import leaves, walk

T = TypeVar("T")


def take(namespace: Mapping[str, Any], checksums: bool) -> described.Inventory:
    """Describes every model, optimiser and scheduler. With `checksums` it reads every weight."""
    found = walk.find(namespace, (torch.nn.Module, Optimizer, LRScheduler, DataLoader), nearby=True)
    names = defaultdict(str, {id(each.value): each.path for each in found})
    if checksums and not all(names[id(model)] for model, _ in models.everyone()):
        gc.collect()  # A model that the user has dropped may linger in a cycle.

    def of_type(kind: type) -> list[Any]:
        return [value for value, _ in found if issubclass(type(value), kind)]

    def scheduler(each: Any) -> described.Scheduler:
        return described.Scheduler(names[id(each)], names[id(each.optimizer)], int(each.last_epoch))

    def plain_name(module: Any) -> str:
        own = set(map(id, module.parameters()))
        return names[id(module)] if own and own.isdisjoint(distributed) else ""

    def each(objects: Iterable[Any], describe: Callable[[Any], T]) -> list[T]:
        """Describes each object. One that cannot be read is named, and the rank heals anyway."""
        results = []
        for one in objects:
            try:
                results.append(describe(one))
            except Exception as error:
                why = f"{type(error).__name__}: {error}"
                if any(one is model for model in [*passes, *engines]):
                    refusals.refuse_unchecked(one, why)
                elif checksums:
                    unchecked.append(described.Unchecked(name_of(one), why, refuses=False))
        return results

    def name_of(value: Any) -> str:
        return f"`{names[id(value)]}`" if names[id(value)] else f"A {type(value).__name__}"

    for model, why in models.unwatched():
        refusals.refuse_unchecked(model, why)
    unchecked: list[described.Unchecked] = []
    passes = dict(models.everyone())
    owners = {id(p): model for model in passes for p in model.parameters()}
    sharded = {id(p) for module in models.sharded_modules() for p in module.parameters()}
    engines = deepspeed_internals.engines()
    distributed = owners.keys() | sharded
    every = {id(each): each for each in [*of_type(Optimizer), *optimizers.histories]}.values()
    modules = [one for one in of_type(torch.nn.Module) if names[id(one)].isidentifier()]
    inventory = described.Inventory(
        each(passes, lambda model: _model(model, passes[model], names[id(model)], checksums)),
        each(every, lambda one: _optimizer(one, names[id(one)], owners, passes, checksums)),
        each(of_type(LRScheduler), scheduler),
        list(filter(None, each(modules, plain_name))),
        bool(sharded),
        engines=each(engines, lambda one: deepspeed_internals.describe(one, names[id(one)])),
        unchecked=unchecked,
        loaders=_lengths(of_type(DataLoader), names),
    )
    for model, why in refusals.take_unchecked():
        unchecked.append(described.Unchecked(name_of(model), why, refuses=True))
    return inventory


def _model(model: Any, passes: Passes, name: str, checksums: bool) -> described.Model:
    passes.name, replica = name, not models.is_sharded(model)
    exposed, passes.exposed = passes.exposed, False
    damage, passes.in_forward = models.damage(model), False
    return described.Model(
        passes.key,
        name,
        not replica,
        damage,
        passes.unfinished_count,
        passes.awaits_backward,
        _checksum(_weights(model)) if replica and checksums else None,
        exposed,
        passes.evaluating,
        models.is_unreduced(model) and not passes.in_backward,
        models.hook_state(model),
        model.process_group.spec.ranks if replica else (),
        models.arguments(model) if replica else "",
        passes.forwards_in(optimizers.task),
    )


def _lengths(loaders: Iterable[Any], names: Mapping[int, str]) -> dict[str, int]:
    """Counts each loader's batches. A sampler of the user's is not asked, as it may draw."""
    lengths = {}
    for loader in loaders:
        with suppress(Exception):  # Over an iterable data set it has no length.
            batches = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
            samplers = batches, getattr(batches, "sampler", batches)
            if all(type(each).__module__.startswith("torch.utils.data.") for each in samplers):
                lengths[names[id(loader)]] = len(batches)
    return lengths


def _weights(model: Any) -> list[torch.Tensor]:
    """Gives a replica's parameters without their gradients, which a fault leaves unalike."""
    return [parameter.detach() for parameter in models.replicated_parameters(model)]


def _optimizer(
    optimizer: Optimizer,
    name: str,
    owners: Mapping[int, Any],
    passes: Mapping[Any, Passes],
    checksums: bool,
) -> described.Optimizer:
    optimizers.restart_count_on_load(optimizer)
    history = optimizers.history_of(optimizer)
    torn, history.stepping = history.stepping, False
    groups = getattr(optimizer, "param_groups", ())
    own = {id(parameter) for group in groups for parameter in group["params"]}
    model = next((owners[key] for key in own if key in owners), None)
    share, state = 0, None
    if model is not None and own <= owners.keys():
        parameters = [(i, p) for i, p in enumerate(model.parameters()) if id(p) in own]
        share = hash(tuple(index for index, _ in parameters))
        if checksums and not models.is_sharded(model):
            values = [optimizer.state.get(p) or None for _, p in parameters]
            state = _checksum([*values, *(group.get("lr") for group in groups)])
    key = passes[model].key if model is not None else None
    undone, history.undone = history.undone, False
    return described.Optimizer(
        name,
        key,
        share,
        history.steps,
        history.steps_before,
        torn,
        state,
        undone,
        history.spoiled,
        undone and history.leaked,
    )


def _checksum(values: list[Any]) -> int | None:
    """Digests the values, or gives None if the GPU is lost, as after a device-side assert."""
    try:
        return leaves.checksum(values)
    except RuntimeError as error:
        if not tracebacks.failure(error).fatal:
            raise
        return None
