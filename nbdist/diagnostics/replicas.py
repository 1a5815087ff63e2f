"""Compares the ranks' models and optimisers: what to reset, what differs, and how to mend it.

Lines that begin with two spaces are code, which works when pasted into a distributed cell.
"""

from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping
from typing import TypeVar

from nbdist.diagnostics.comparison import sides
from nbdist.protocol.models import (
    Damage,
    DeepSpeedEngine,
    Inventory,
    Model,
    ModelKey,
    Optimizer,
    Repair,
    Scheduler,
)
from nbdist.ranksets import named

T = TypeVar("T")
Inventories = Mapping[int, Inventory]


def models(inventories: Inventories) -> dict[Hashable, dict[int, Model]]:
    return _gather(inventories, lambda own: own.models, lambda model: model.key)


def engines(inventories: Inventories) -> dict[Hashable, dict[int, DeepSpeedEngine]]:
    return _gather(inventories, lambda own: own.engines, lambda engine: engine.key)


def repairs(inventories: Inventories) -> dict[ModelKey, Repair]:
    """Decides each model's repair. All give up as much as the worst hit, so as to go on alike."""
    found = {}
    for copies in models(inventories).values():
        if damage := max(model.damage for model in copies.values()):
            passes = max(model.passes for model in copies.values())
            if damage is Damage.PASSES and passes and not first(copies).sharded:
                damage = Damage.GRADIENTS  # A new reducer would not know what they have touched.
            found[first(copies).key] = Repair(damage, passes)
    for parts in engines(inventories).values():  # Their only repair is to refuse to train.
        apart = len({(each.steps, each.place) for each in parts.values()}) > 1
        if not first(parts).disabled and (apart or any(e.unfinished for e in parts.values())):
            found[first(parts).key] = Repair(Damage.GRADIENTS, 0)
    return found


def parted(inventories: Inventories) -> frozenset[str]:
    """Names the optimisers that were at one step when the cell began, and are not now."""
    return frozenset(
        str(identity)
        for identity, copies in _optimizers(inventories).items()
        if len({each.steps_before for each in copies.values()}) == 1 < len(sides(copies, _steps))
    )


def disagreements(inventories: Inventories, suspects: Collection[str]) -> Iterator[str]:
    every = _optimizers(inventories)
    schedulers = _gather(inventories, lambda own: own.schedulers, lambda each: each.name)
    replicated = set()
    for copies in models(inventories).values():
        if not first(copies).sharded:
            replicated.add(key := first(copies).key)
            own = [{r: o for r, o in each.items() if o.model == key} for each in every.values()]
            own = [each for each in own if each and first(each).checksum is not None]
            followers = [s for each in own for s in _schedulers_of(each, schedulers.values())]
            yield from _replicas(copies, own, followers, len(inventories))
    for identity, optimizers in every.items():
        one, followers = first(optimizers), _schedulers_of(optimizers, schedulers.values())
        if one.model in replicated and one.checksum is not None:
            continue
        if str(identity) in suspects and len(sides(optimizers, _steps)) > 1:
            yield from _at_different_steps(optimizers, followers, inventories)
        elif str(identity) in suspects or one.model is not None:
            yield from (line for each in followers for line in _lagging_scheduler(each))


def first(copies: Mapping[int, T]) -> T:
    return copies[min(copies)]


def name_of(model: Model) -> str:
    return f"`{model.name}`" if model.name else "an FSDP2 model" if model.sharded else "a DDP model"


def _replicas(
    copies: Mapping[int, Model],
    optimizers: list[dict[int, Optimizer]],
    schedulers: list[dict[int, Scheduler]],
    size: int,
) -> Iterator[str]:
    model = first(copies)
    weights = sides({r: m for r, m in copies.items() if m.checksum is not None}, _checksum)
    states = [(first(each).name, sides(each, _checksum)) for each in optimizers]
    states += [(first(each).name, sides(each, _steps)) for each in schedulers]
    apart = [(name, ranks) for name, ranks in states if len(ranks) > 1]
    if len(weights) <= 1 and not apart:
        return
    who = " against ".join(map(named, (weights if len(weights) > 1 else apart[0][1]).values()))
    others = " and ".join(f"`{name}`" if name else "its optimiser" for name, _ in apart)
    if len(weights) > 1:
        yield f"The replicas of {name_of(model)} now differ ({who})" + (
            f", and so do those of {others}." if apart else "."
        )
    else:
        yield f"The replicas of {name_of(model)} agree, but those of {others} differ ({who})."
    if not (model.name and all(name for name, _ in apart)) or len(copies) < len(model.ranks):
        return

    def progress(rank: int) -> tuple[bool, bool, int, int]:
        spoiled = any(each[rank].spoiled for each in optimizers if rank in each)
        steps = sum(each[rank].steps for each in optimizers if rank in each)
        steps += sum(each[rank].steps for each in schedulers if rank in each)
        return not spoiled, not copies[rank].exposed, steps, -rank

    route = f"src={max(copies, key=progress)}, group={model.name}.process_group"
    code = []
    if len(weights) > 1:
        code.append(f"for p in {model.name}.parameters(): dist.broadcast(p.data, {route})")
    for name, _ in apart:
        state = f"nbdist.broadcast_object({name}.state_dict(), {route})"
        code.append(f"{name}.load_state_dict({state})")
    code.append(f"{model.name}.zero_grad()")
    yield "Bring them together with:"
    if len(copies) < size:
        code = [f"if rank in {sorted(copies)}:", *(f"    {line}" for line in code)]
    yield from (f"  {line}" for line in code)


def _at_different_steps(
    optimizers: Mapping[int, Optimizer],
    schedulers: list[dict[int, Scheduler]],
    inventories: Inventories,
) -> Iterator[str]:
    one, steps = first(optimizers), sides(optimizers, _steps)
    owners = {r: m for r, own in inventories.items() for m in own.models if m.key == one.model}
    counts = ", ".join(f"{count:,} on {named(ranks)}" for count, ranks in steps.items())
    subject = f"`{one.name}`" if one.name else "an optimiser"
    sharded = bool(owners) and first(owners).sharded
    shards = f", so the shards of {name_of(first(owners))} are not one model" if sharded else ""
    yield f"The ranks have taken different numbers of steps with {subject} ({counts}){shards}."
    behind = steps[min(steps)]
    holds_gradients = all(r in owners and owners[r].passes and not owners[r].damage for r in behind)
    intact = not any(m.damage is Damage.GRADIENTS for m in owners.values())
    if one.name and max(steps) - min(steps) == 1 and holds_gradients and intact:
        yield f"If nothing stands between backward and the step, let {named(behind)} catch up:"
        yield f"  if rank in {behind}: {one.name}.step()"
        yield from (line for each in schedulers for line in list(_lagging_scheduler(each))[1:])
        yield f"  {one.name}.zero_grad()"
    elif sharded:
        yield "Load a checkpoint into the model and the optimiser, or build both again."


def _lagging_scheduler(copies: Mapping[int, Scheduler]) -> Iterator[str]:
    name, steps = first(copies).name, sides(copies, _steps)
    if len(steps) > 1:
        counts = ", ".join(f"{count:,} on {named(ranks)}" for count, ranks in steps.items())
        yield f"The scheduler `{name}` is at different steps ({counts})."
        if max(steps) - min(steps) == 1:
            yield f"  if rank in {steps[min(steps)]}: {name}.step()"


def _optimizers(inventories: Inventories) -> dict[Hashable, dict[int, Optimizer]]:
    def identity(each: Optimizer) -> Hashable:
        return each.name or (each.model and (each.model, each.share))

    return _gather(inventories, lambda own: filter(identity, own.optimizers), identity)


def _schedulers_of(
    optimizers: Mapping[int, Optimizer], schedulers: Iterable[dict[int, Scheduler]]
) -> list[dict[int, Scheduler]]:
    name = first(optimizers).name
    own = ({r: s for r, s in each.items() if r in optimizers} for each in schedulers)
    return [each for each in own if name and each and first(each).optimizer == name]


def _gather(
    inventories: Inventories,
    items: Callable[[Inventory], Iterable[T]],
    identity: Callable[[T], Hashable],
) -> dict[Hashable, dict[int, T]]:
    found: dict[Hashable, dict[int, T]] = {}
    for rank, inventory in sorted(inventories.items()):
        for item in items(inventory):
            found.setdefault(identity(item), {})[rank] = item
    return found


def _steps(each: Optimizer | Scheduler) -> int:
    return each.steps


def _checksum(each: Optimizer | Model) -> int:
    return each.checksum or 0
