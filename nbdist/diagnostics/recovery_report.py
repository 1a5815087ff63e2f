"""An error's closing lines: what healing did, and what to know before going on."""

from collections.abc import Iterator

from nbdist.diagnostics import wording
from nbdist.diagnostics.outcome import Healing, Outcome
from nbdist.protocol.tasks import LostGraph, Model
from nbdist.ranksets import label, named


def describe(outcome: Outcome, healing: Healing, managed: bool) -> Iterator[str]:
    yield from _in_flight(outcome, healing.reformed)
    if healing.problem is not None:
        if healing.problem != outcome.broken:
            yield f"The ranks could not be brought back together. {healing.problem}"
        yield "Run `%dist restart` for fresh ranks."
        return
    if healing.busy:
        yield still_busy(list(healing.busy))
        return
    yield from models(healing)
    if healing.reformed and not managed:
        yield "Any process group was destroyed to release the ranks: call init_process_group again."
    survivors = [rank for rank in outcome.reports if rank not in healing.replaced]
    if not healing.replaced:
        yield "The ranks are ready again and keep their variables."
    else:
        yield from replaced(list(healing.replaced), survivors)


def still_busy(ranks: list[int]) -> str:
    return (
        f"{named(ranks, 'has', 'have')} not stopped, and nothing was killed. Wait, look with "
        f"`%dist stacks`, or give up {'its' if len(ranks) == 1 else 'their'} variables with "
        f"`%dist restart --ranks {label(ranks)}`."
    )


def replaced(ranks: list[int], survivors: list[int]) -> Iterator[str]:
    new = named(ranks, "is a new, empty process", "are new, empty processes")
    yield f"{new} in the same groups."
    if survivors:
        source = survivors[0]
        yield f"{named(survivors, 'keeps its', 'keep their')} variables. To hand over a model:"
        own = f"model if rank == {source} else None"
        yield f"  model = nbdist.broadcast_object({own}, src={source})"
        yield "For a DDP model send `model.module`, then wrap it again on every rank."


def models(healing: Healing) -> Iterator[str]:
    found = [(rank, each) for rank, own in sorted(healing.models.items()) for each in own]
    everyones = [(rank, each) for rank, each in found if isinstance(each, Model)]
    for name in dict.fromkeys(each.name for _, each in found if isinstance(each, LostGraph)):
        graph = f"The CUDA graph `{name}`" if name else "A CUDA graph"
        yield f"{graph} held calls of the old group, and was reset. Capture it again."
    if healing.dropped_gradients and everyones:
        yield "The unfinished step's gradients were dropped."
    for name, problem in dict.fromkeys((_name(m), m.problem) for _, m in everyones if m.problem):
        yield f"{name} could not be repaired, so build it again. {problem}"
    replicas: dict[tuple, dict[int, Model]] = {}
    for rank, model in everyones:
        if model.key is not None and not model.problem:
            replicas.setdefault(model.key, {})[rank] = model
    vouched_for = set()  # Equal to a replica that no aborted call came near.
    for copies in replicas.values():
        alike: dict[int, list[int]] = {}
        for rank, model in copies.items():
            alike.setdefault(model.checksum, []).append(rank)
        source, model = min(copies.items(), key=lambda copy: copy[1].exposed)
        if len(alike) == 1 and not model.exposed:
            vouched_for.add(model.key)
        if len(alike) > 1 and model.key is not None:
            variable = model.name or "model"
            sides = " against ".join(named(ranks) for ranks in alike.values())
            yield f"The replicas of {_name(model)} now differ ({sides}). Bring them together with:"
            yield (
                f"  for p in {variable}.parameters(): "
                f"dist.broadcast(p.data, src={source}, group={variable}.process_group)"
            )
            yield "and, if the optimiser has state:"
            yield (
                "  optimizer.load_state_dict(nbdist.broadcast_object(optimizer.state_dict(), "
                f"src={source}, group={variable}.process_group))"
            )
    doubtful = (model for _, model in everyones if model.exposed and model.key not in vouched_for)
    if exposed := dict.fromkeys(map(_name, doubtful)):
        yield (
            "An aborted NCCL call leaves garbage. An optimiser's step waits for such calls, but if "
            f"the cell changed {', '.join(exposed)} in any other way, check the weights."
        )


def _name(model: Model) -> str:
    return f"`{model.name}`" if model.name else "a DDP model" if model.key else "an FSDP model"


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
