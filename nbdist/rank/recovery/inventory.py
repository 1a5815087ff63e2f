"""Describes this rank's models and optimisers, for the coordinator to compare with its peers'."""

import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import islice
from typing import Any, TypeVar

import numpy
import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils._pytree import tree_leaves

from nbdist.protocol import models as described
from nbdist.rank import tracebacks
from nbdist.rank.integrations import deepspeed_internals, models, optimizers, refusals
from nbdist.rank.integrations.passes import Passes

T = TypeVar("T")

_INTEGERS = {1: torch.uint8, 2: torch.int16}
_CHECKSUM_ELEMENTS = 3 * 2**22
_MAX_ITEMS = 64


def take(namespace: Mapping[str, Any], checksums: bool) -> described.Inventory:
    found = variables(namespace)
    names = defaultdict(str, {key: name for key, (name, _) in found.items()})

    def of_type(kind: type) -> list[Any]:
        return [value for _, value in found.values() if issubclass(type(value), kind)]

    def scheduler(each: Any) -> described.Scheduler:
        return described.Scheduler(names[id(each)], names[id(each.optimizer)], int(each.last_epoch))

    def plain_name(module: Any) -> str:
        own = set(map(id, module.parameters()))
        return names[id(module)] if own and own.isdisjoint(distributed) else ""

    def each(objects: Iterable[Any], describe: Callable[[Any], T]) -> list[T]:
        """One that cannot be read is named, and must not keep the rank from healing."""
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
    inventory = described.Inventory(
        each(passes, lambda model: _model(model, passes[model], names[id(model)], checksums)),
        each(every, lambda one: _optimizer(one, names[id(one)], owners, passes, checksums)),
        each(of_type(LRScheduler), scheduler),
        list(filter(str.isidentifier, each(of_type(torch.nn.Module), plain_name))),
        bool(sharded),
        engines=each(engines, lambda one: deepspeed_internals.describe(one, names[id(one)])),
        unchecked=unchecked,
    )
    for model, why in refusals.take_unchecked():
        unchecked.append(described.Unchecked(name_of(model), why, refuses=True))
    return inventory


def variables(namespace: Mapping[str, Any]) -> dict[int, tuple[str, Any]]:
    """By id, the shortest way to each value that is a variable, or one step from one."""
    top = [(name, v) for name, v in list(namespace.items()) if name[:1] != "_" and name != "Out"]
    found: dict[int, tuple[str, Any]] = {}
    for name, value in [*top, *(part for each in top for part in _parts(*each))]:
        found.setdefault(id(value), (name, value))
    return found


def _parts(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """Without running any of the value's own code."""
    kind = type(value)
    if kind in (list, tuple):
        yield from ((f"{name}[{i}]", part) for i, part in enumerate(value[:_MAX_ITEMS]))
    elif kind is dict:
        items = list(islice(value.items(), _MAX_ITEMS))
        yield from ((f"{name}[{key!r}]", part) for key, part in items if type(key) in (str, int))
    elif not issubclass(kind, type | type(torch)):
        with suppress(Exception):
            own = object.__getattribute__(value, "__dict__")
            if (compiled := own.get("_modules", {}).get("_orig_mod")) is not None:
                yield name, compiled  # The wrapper passes everything on.
            yield from ((f"{name}.{key}", part) for key, part in [*own.items()] if key[:1] != "_")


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
        checksum(models.replicated_parameters(model)) if replica and checksums else None,
        exposed,
        passes.evaluating,
        models.is_unreduced(model) and not passes.in_backward,
        models.hook_state(model),
        model.process_group.spec.ranks if replica else (),
        models.arguments(model) if replica else "",
    )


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
            values = tree_leaves([optimizer.state.get(p) for _, p in parameters])
            state = checksum([*values, *(group.get("lr") for group in groups)])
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


def checksum(values: Iterable[Any]) -> int | None:
    """Of the bits, so that NaN equals itself. It needs no spare GPU memory.

    None if they cannot be read, as after a device-side assert. Raises for a value of an unknown
    kind, which must not pass for equal.
    """
    sums: list[Any] = []
    on_host = False
    try:
        for value in values:
            if isinstance(value, numpy.ndarray | numpy.generic):
                sums.append(zlib.crc32(value.tobytes()))
            elif isinstance(value, int | float | str | torch.dtype | torch.device | None):
                sums.append(zlib.crc32(repr(value).encode()))
            elif not isinstance(value, torch.Tensor):
                raise TypeError(f"it holds a {type(value).__name__}")
            for part in _replicated_parts(value):
                # In memory's order, so that channels-last weights need no copy.
                data = part.detach().permute(part.dim_order()).reshape(-1)
                bits = data.view(_INTEGERS.get(data.element_size(), torch.int32))
                for chunk in bits.split(_CHECKSUM_ELEMENTS):
                    try:
                        sums += _sums(chunk.cpu() if on_host else chunk)
                    except torch.OutOfMemoryError:
                        sums, on_host = sums + _sums(chunk.cpu()), True
    except RuntimeError as error:
        if not tracebacks.failure(error).fatal:
            raise
        return None
    return hash(tuple(sums))


def _replicated_parts(value: Any) -> list[torch.Tensor]:
    """The plain tensors that hold a tensor's values. A DTensor's differ by design."""
    if not isinstance(value, torch.Tensor) or hasattr(value, "to_local"):
        return []
    if hasattr(value, "__tensor_flatten__"):  # Such as a quantised state.
        inner = (getattr(value, name) for name in value.__tensor_flatten__()[0])
        return [part for each in inner for part in _replicated_parts(each)]
    if value.is_sparse:
        value = value.coalesce()
        return [value.indices(), value.values()]
    return [value.as_subclass(torch.Tensor)]


def _sums(bits: torch.Tensor) -> list[int]:
    return [int(part.sum(dtype=torch.int32)) for part in (bits, bits[::3])]  # They wrap round.
