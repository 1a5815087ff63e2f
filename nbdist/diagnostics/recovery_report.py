"""An error's closing lines: what healing did, and what to know before going on."""

from collections.abc import Iterator, Mapping

from nbdist.diagnostics import replicas, wording
from nbdist.diagnostics.outcome import Healing, Outcome
from nbdist.diagnostics.replicas import first, name_of
from nbdist.protocol.models import Damage, DeepSpeedEngine, Inventory, Model
from nbdist.ranksets import label, named

_MAX_CALLS = 6


def describe(outcome: Outcome, healing: Healing, managed: bool, way_back: str) -> Iterator[str]:
    yield from _in_flight(outcome, healing.reformed)
    if healing.problem is not None:
        if healing.problem != outcome.broken:
            yield f"The ranks could not be brought back together. {healing.problem}"
        yield "Run `%dist restart` for fresh ranks."
        if way_back:
            yield "With `--restore` they get the last snapshot."
        return
    if healing.busy:
        yield still_busy(list(healing.busy))
        return
    yield from losses(healing)
    if healing.reformed and not managed:
        yield "Any process group was destroyed to release the ranks: call init_process_group again."
    survivors = [rank for rank in outcome.reports if rank not in healing.replaced]
    if never_had := list(_never_had(outcome, healing)):
        yield from never_had
    elif not healing.replaced:
        yield "The ranks are ready again and keep their variables."
    else:
        yield from replaced(healing, survivors, way_back)


def _never_had(outcome: Outcome, healing: Healing) -> Iterator[str]:
    for name, lacking in {}.items() if healing.replaced else outcome.missing_names.items():
        having = [rank for rank, own in sorted(healing.inventories.items()) if name in own.defined]
        if not (having and set(lacking) <= healing.newcomers):
            continue
        new = named(lacking, "is a new process, which has", "are new processes, which have")
        yield f"{new} replaced an earlier one. `{name}` is only on {named(having)}."
        kept = healing.inventories[having[0]]
        if name in _variables(kept) - set(kept.modules):
            yield from _restore(healing.inventories, lacking)
        else:
            sent = f"{name} if rank == {having[0]} else None"
            yield "To copy it, run:"
            yield f"  _sent = nbdist.broadcast_object({sent}, src={having[0]})"
            yield f"  if rank in {lacking}: {name} = _sent"


def still_busy(ranks: list[int]) -> str:
    return (
        f"{named(ranks, 'has', 'have')} not stopped, and nothing was killed. Wait, look with "
        f"`%dist stacks`, or give up {'its' if len(ranks) == 1 else 'their'} variables with "
        f"`%dist restart --ranks {label(ranks)}`."
    )


def replaced(healing: Healing, survivors: list[int], way_back: str) -> Iterator[str]:
    new = named(sorted(healing.replaced), "is a new, empty process", "are new, empty processes")
    yield f"{new} in the same groups."
    if survivors:
        yield f"{named(survivors, 'keeps its', 'keep their')} variables."
    if way_back:
        yield way_back
    elif survivors:
        yield from _restore(healing.inventories, sorted(healing.replaced))


def _restore(inventories: Mapping[int, Inventory], new: list[int]) -> Iterator[str]:
    kept = {rank: own for rank, own in inventories.items() if rank not in new}
    if any(own.engines for own in kept.values()):
        # It also keeps groups of its own, which a new rank would try to make again, alone.
        yield (
            f"The DeepSpeed shards of {named(new)} are lost. Run `%dist restart`, build the model "
            "and its engine again, and load a checkpoint."
        )
        return
    if any(own.has_shards for own in kept.values()):
        yield (
            f"The FSDP2 shards of {named(new)} are lost. Build the model and its optimiser again "
            "on every rank, and load a checkpoint."
        )
    if kept and (code := list(_hand_over(kept, new))):
        yield f"To give {named(new)} a copy of what rank {min(kept)} has, run:"
        yield from (f"  {line}" for line in code)


def _hand_over(kept: Mapping[int, Inventory], new: list[int]) -> Iterator[str]:
    """In one object, so that optimisers still refer to their models' parameters."""
    source, size = first(kept), len(kept) + len(new)
    common = set.intersection(*map(_variables, kept.values()))
    whole = [m for m in source.models if len(m.ranks) == size and m.name in common]
    keys = {model.key for model in whole} | (set() if source.has_shards else {None})
    modules = [name for name in source.modules if name in common]
    optimizers = [o.name for o in source.optimizers if o.model in keys and o.name in common]
    schedulers = [
        s.name for s in source.schedulers if s.optimizer in optimizers and s.name in common
    ]
    if whole or modules:
        names = [*modules, *optimizers, *schedulers]
        targets = ", ".join([*(model.name for model in whole), *names])
        values = ", ".join([*(f"{model.name}.module" for model in whole), *names])
        own = f"({values})" if "," in values else values
        sent = f"{own} if rank == {min(kept)} else None"
        yield f"_sent = nbdist.broadcast_object({sent}, src={min(kept)})"
        yield f"{targets} = _sent if rank in {new} else {own}; del _sent"
    for model in whole:
        wrapper = "torch.nn.parallel.DistributedDataParallel"
        yield f"{model.name} = {wrapper}({model.name}{model.arguments})"


def _variables(own: Inventory) -> set[str]:
    names = [m.name for m in own.models] + [o.name for o in own.optimizers]
    names += [*own.modules, *(scheduler.name for scheduler in own.schedulers)]
    return set(filter(str.isidentifier, names))


def losses(healing: Healing) -> Iterator[str]:
    """All that was dropped or may be half done, and what now differs between the ranks."""
    yield from _cancelled(healing.inventories)
    for name in dict.fromkeys(name for own in healing.inventories.values() for name in own.graphs):
        graph = f"The CUDA graph `{name}`" if name else "A CUDA graph"
        yield f"{graph} held calls of the old group, and was reset. Capture it again."
    doubtful = []
    for copies in replicas.models(healing.inventories).values():
        yield from _model(copies, healing)
        # One that equals a replica that no aborted call came near is sound.
        exposed, checksums = zip(*((m.exposed, m.checksum) for m in copies.values()), strict=True)
        if any(exposed) and (all(exposed) or None in checksums or len(set(checksums)) > 1):
            doubtful.append(first(copies))
    for parts in replicas.engines(healing.inventories).values():
        if first(parts).key in healing.repairs and not healing.replaced:
            yield _engine(parts, healing)
    alike: dict[tuple[str, str], list[int]] = {}
    for rank, own in sorted(healing.inventories.items()):
        for halves in _doubts(own):
            alike.setdefault(halves, []).append(rank)
    for (before, after), ranks in alike.items():
        yield f"{before} on {named(list(dict.fromkeys(ranks)))}{after}"
    yield from healing.disagreements
    if doubtful:
        yield (
            "An aborted NCCL call leaves garbage. No optimiser's step keeps any, but if "
            f"the cell changed {_any_of(doubtful)} in any other way, check the weights."
        )


def _doubts(own: Inventory) -> Iterator[tuple[str, str]]:
    """Sentences on a rank's steps, and on what it could not read, each in two around its ranks."""
    for each in own.optimizers:
        step = f"step of `{each.name}`" if each.name else "step of an optimiser"
        if each.spoiled:
            remedy = "Load a checkpoint into it and its model, or build both again."
            yield f"A {step} may have run on an aborted call's garbage", f". {remedy}"
        elif each.undone:
            moved = "Your schedulers and counters have moved past it."
            if each.leaked:
                moved += (
                    " What was computed from the weights after it may hold garbage: check any"
                    " average of them, running statistics and saved copies."
                )
            yield f"The last {step} was undone", f", since a call before it failed. {moved}"
        elif each.torn:
            yield f"A {step} was cut short", ", and may be half applied."
    for name, why, refuses in own.unchecked:
        then = "it refuses to train on. Build it again" if refuses else "its copies may differ"
        yield f"{name} could not be checked", f" ({why}), so {then}."


def _any_of(models: list[Model]) -> str:
    names = [name_of(model) for model in models if model.name]
    unnamed = [name_of(model) for model in models if not model.name]
    names += unnamed if len(unnamed) < 2 else [f"{len(unnamed)} models without a name"]
    return " or ".join(names)


def _model(copies: Mapping[int, Model], healing: Healing) -> Iterator[str]:
    model, name = first(copies), name_of(first(copies))
    damage, passes = healing.repairs.get(model.key, (Damage.NONE, 0))
    if problem := healing.unrepaired.get(model.key):
        yield f"{name} could not be repaired, and refuses to train on. Build it again. {problem}"
        return
    if damage is Damage.GRADIENTS:
        noun = "passes" if passes > 2 else "pass"
        earlier = f", with those of {passes - 1} earlier {noun}" if passes > 1 else ""
        yield f"The gradients of {name} were dropped{earlier}. Run the step again from its start."
    elif damage is Damage.PASSES and any(each.awaits_backward for each in copies.values()):
        yield f"A forward pass of {name} that awaited its backward was dropped. Run it again."
    if damage >= Damage.PASSES and model.hook_state == "PowerSGDState":
        yield f"The PowerSGDState of {name} was dropped, and warms up again."
    elif damage >= Damage.PASSES and model.hook_state:
        yield f"The state of the hook on {name} ({model.hook_state}) is as the fault left it."
    counts: dict[int, list[int]] = {}
    for rank, each in copies.items():
        counts.setdefault(each.passes, []).append(rank)
    if damage is not Damage.GRADIENTS and len(counts) > 1:
        held = ", ".join(f"{count} on {named(ranks)}" for count, ranks in counts.items())
        yield f"The gradients of {name} now hold different numbers of backward passes ({held})."


def _engine(parts: Mapping[int, DeepSpeedEngine], healing: Healing) -> str:
    one = first(parts)
    name = f"The DeepSpeed engine `{one.name}`" if one.name else "A DeepSpeed engine"
    caught = f"{name} was caught in the middle of a step, and cannot train on."
    go_back = "Build a new model and engine, and load an earlier checkpoint."
    if any(each.torn or each.steps != one.steps for each in parts.values()):
        return f"{caught} Its weights may be half updated. {go_back}"
    if problem := healing.unrepaired.get(one.key):
        return f"{caught} Nor could it be made ready to save ({problem}). {go_back}"
    return (
        f"{caught} Its weights and its optimiser are still those of step {one.steps:,}. Call its "
        "save_checkpoint(), build a new model and engine, and load that."
    )


def _cancelled(inventories: Mapping[int, Inventory]) -> Iterator[str]:
    lines: dict[tuple[str, str], dict[int, None]] = {}
    for rank, own in sorted(inventories.items()):
        for entry in own.cancelled:
            call = wording.name_of(entry.signature)
            place = f" ({wording.place(entry.site)})" if entry.site else ""
            if entry.thread:
                line = (
                    f"The {call} of thread {entry.thread!r}{place} was ended",
                    "The thread got an error.",
                )
            else:
                line = f"An asynchronous {call}{place} was cancelled", "Make the call again."
            lines.setdefault(line, {})[rank] = None
        for thread in own.cut_threads:
            line = f"The group of thread {thread!r} was re-formed", "Its next call will raise."
            lines.setdefault(line, {})[rank] = None
    for (what, then), ranks in list(lines.items())[:_MAX_CALLS]:
        yield f"{what} on {named(ranks)}. {then}"
    if len(lines) > _MAX_CALLS:
        yield f"So were {len(lines) - _MAX_CALLS} more."


def _in_flight(outcome: Outcome, reformed: bool) -> Iterator[str]:
    """Calls are compared before data moves, so only one that all had reached can be half done."""
    spoiled: dict[str, list[int]] = {}
    for rank, report in outcome.reports.items():
        entry = report.wait or (report.in_flight if reformed else None)
        if entry is None or not entry.writes or entry.refused or rank in outcome.deaths:
            continue
        members = report.groups[entry.group].ranks if entry.group in report.groups else ()
        peers = [(m, outcome.reports[m].groups.get(entry.group)) for m in members if m != rank]
        if entry.seq:
            met = all(m in outcome.deaths or (g and g.issued >= entry.seq) for m, g in peers)
        else:
            met = any(
                m in outcome.deaths or (g and any(t.signature.name == "send" for t in g.transfers))
                for m, g in peers
                if entry.peer in (m, None)
            )
        if not entry.checked or (met and outcome.verdict is None):
            spoiled.setdefault(wording.name_of(entry.signature), []).append(rank)
    verdict = outcome.verdict
    if verdict is not None and verdict.kind == "differ":
        for rank, entry in verdict.calls.items():
            ranks = spoiled.get(wording.name_of(entry.signature), [])
            if not entry.checked and rank not in ranks:
                spoiled[wording.name_of(entry.signature)] = [*ranks, rank]
    for name, ranks in spoiled.items():
        yield f"The tensor in {name} on {named(ranks)} may be partly written."
