"""Words each training warning: the evidence, the line, the effect on the result, and a remedy."""

from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

from nbdist import ranksets
from nbdist.diagnostics import wording
from nbdist.diagnostics.comparison import sides
from nbdist.protocol import mistakes
from nbdist.protocol.mistakes import Batches, Finding, Replica
from nbdist.protocol.reports import Site

Cause = Literal[
    "bypassed", "no_sync", "unhooked", "added", "thawed", "outside", "steps", "rates", "start",
    "other",
]  # fmt: skip

_MAX_NAMES, _MAX_PASTED = 3, 8
_RESEED = "torch.manual_seed(torch.initial_seed() + dist.get_rank())"
_DIFFERENTIABLE = {
    "all_gather": "gathered = list(torch.distributed.nn.all_gather(x))",
    "all_gather_single": "gathered = torch.cat(torch.distributed.nn.all_gather(x))",
    "all_to_all": "output = torch.distributed.nn.all_to_all(output, x)",
    "all_to_all_single": "output = torch.distributed.nn.all_to_all_single(output, x)",
    "reduce_scatter": "output = torch.distributed.nn.reduce_scatter(output, x)",
    "reduce_scatter_single": (
        "output = torch.distributed.nn.reduce_scatter(output, x.chunk(dist.get_world_size()))"
    ),
    "gather": "gathered = torch.distributed.nn.gather(x, dst)",
    "scatter": "output = torch.distributed.nn.scatter(x, src)",
}


class Drift(NamedTuple):
    """Replicas that differ, and why."""

    cause: Cause
    culprit: Replica
    replicas: Mapping[int, Replica]
    names: Sequence[str]  # The parameters that differ,
    worst: str  # the one that differs most,
    gap: float
    sides: Sequence[Sequence[int]]  # and the ranks that agree on that one.
    agreed: int | None  # After how many steps they were last seen to agree.


def drift(found: Drift) -> str:
    seen = found.culprit
    steps = max(each.steps for each in found.replicas.values())
    when = f"after {wording.counted(steps, 'step')}" if steps else "before the first step"
    more = f" In all, {len(found.names)} parameters do." if found.names[1:] else ""
    by = f", by at least {found.gap:.2g}" if found.gap else ""
    smallest = min(found.sides, key=len)
    where = f"on {ranksets.named(smallest)}"
    if len(found.sides) > 2 or 2 * len(smallest) == len(found.replicas):
        where = f"among {ranksets.named(found.replicas)}"
    cause, remedy, *code = _cause(found)
    return _text(
        f"The replicas of `{seen.name}` differ {when}: `{found.worst}` differs {where}{by}.{more}",
        cause,
        seen.site,
        "So the ranks train different models, and a checkpoint has only one rank's.",
        f"{remedy} Then train again from the start.",
        *code,
    )


def _cause(found: Drift) -> list[str]:
    """Give the likely cause, the remedy, and the remedy's lines of code."""
    seen = found.culprit
    model, optimizer = seen.name, seen.optimizer
    wrap = f"{model} = torch.nn.parallel.DistributedDataParallel({model}.module)"
    root = min(found.replicas)
    group = "" if seen.on_world else f", group={model}.process_group"
    match found.cause:
        case "bypassed":
            return [
                "The forward pass goes round DDP, to the module inside it, so no gradient is "
                "averaged.",
                "Call the wrapper itself.",
                seen.mended or f"output = {model}(inputs)",
            ]
        case "no_sync":
            return [
                "The last forward pass before a step is under `no_sync`, so its gradients are "
                "not averaged.",
                "Leave a step's last forward and backward pass outside it.",
                f"with contextlib.nullcontext() if is_last else {model}.no_sync():",
            ]
        case "unhooked":
            return [
                "DDP's hooks on the parameters no longer run, as when a model is moved to another "
                "device or dtype after it is wrapped.",
                "Move it first, or wrap it again afterwards.",
                wrap,
            ]
        case "added" | "thawed":
            change = "added or replaced" if found.cause == "added" else "unfrozen"
            return [
                f"It was {change} after the model was wrapped, so DDP does not average its "
                "gradient.",
                "Do that first, or wrap the model again afterwards.",
                wrap,
            ]
        case "outside":
            move = "Call `fully_shard` on the whole model too" if seen.sharded else "Move it inside"
            group = group if not seen.sharded or not group else ", group=data_parallel_group"
            names = [name for name, weight in seen.weights.items() if weight.role == "outside"]
            rest = "  # And the others." if names[_MAX_PASTED:] else ""
            return [
                f"`{optimizer}` trains it, but it is outside `{model}`, so nothing averages its "
                "gradient. If each rank is meant to have its own, give it another optimiser.",
                f"{move}, or run this once before the loop.",
                f"for p in [{', '.join(names[:_MAX_PASTED])}]:{rest}",
                f"    dist.broadcast(p.data, src={root}{group})",
                "    p.register_post_accumulate_grad_hook(",
                f"        lambda p: dist.all_reduce(p.grad, op=dist.ReduceOp.AVG{group}))",
            ]
        case "steps":
            counts = _by_rank({r: str(each.steps) for r, each in found.replicas.items()})
            return [
                f"The ranks have taken different numbers of steps: {counts}.",
                "Take each step on every rank.",
                f"{optimizer}.step()",
            ]
        case "rates":
            rates = {r: "/".join(f"{v:g}" for v in e.rates) for r, e in found.replicas.items()}
            return [
                f"Their learning rates differ: {_by_rank(rates)}.",
                "Change a rate on every rank alike, or run this after each change.",
                f"for group in {optimizer}.param_groups:",
                '    group["lr"] = nbdist.broadcast_object(group["lr"])',
            ]
    cause = "They differed when this cell began, as when one rank alone loads a checkpoint."
    if found.cause == "other":
        cause = (
            f"They agreed after {wording.counted(found.agreed or 0, 'step')}. Since then a rank "
            "has changed its weights, gradients or optimiser alone, or skipped DDP for a step."
        )
    return [
        cause,
        "Make that change on every rank alike, or run this after it.",
        f"for p in {model}.parameters():",
        f"    dist.broadcast(p.data, src={root}{group})",
    ]


def same_batch(ranks: Sequence[int], seen: Batches) -> str:
    steps = f"in each of the {len(seen.passes)} steps that were compared"
    evidence = f"Their gradients were equal before they were averaged, {steps}."
    if seen.name:
        evidence = f"`{seen.name}` was called with the same inputs {steps}."
    remedy = [
        "Give each rank its own share, and call `sampler.set_epoch(epoch)` in each epoch.",
        "sampler = torch.utils.data.DistributedSampler(dataset)",
        "loader = torch.utils.data.DataLoader(dataset, batch_size, sampler=sampler)",
    ]
    if all(one.drew_before for one in seen.passes[1:]) and seen.name:
        remedy = ["Their random generators are equal. Seed each apart, before the loop.", _RESEED]
    return _text(
        f"The same batch goes to {ranksets.named(ranks)}, which average their gradients.",
        evidence,
        seen.site,
        f"So {len(ranks)} ranks learn no more in a step than one would.",
        *remedy,
    )


def same_noise(ranks: Sequence[int], seen: Batches, noise: Site | str) -> str:
    evidence = f"So is {noise} of `{seen.name}`, which is new in each step."
    return _text(
        f"The same noise is drawn on {ranksets.named(ranks)}, which average their gradients.",
        "Their random generators are equal. "
        + (evidence if isinstance(noise, str) else "This line draws from them."),
        seen.site if isinstance(noise, str) else noise,
        f"So a step has each sample of noise {len(ranks)} times, and a noisier gradient for it.",
        "Seed each rank apart, after the model is built and the data is shared out.",
        _RESEED,
    )


def finding(seen: Finding) -> str:
    match seen:
        case mistakes.SameOrder(sampler, epoch, site):
            return _text(
                "The sampler gives each epoch the same order.",
                f"`{sampler}` has shuffled twice with its epoch at {epoch}.",
                site,
                "So each rank sees only its own share of the data, in the same batches every time.",
                "Begin each epoch with this.",
                f"{sampler}.set_epoch(epoch)",
            )
        case mistakes.PaddedEvaluation(samples, padded, site):
            return _text(
                f"This evaluation counts {wording.counted(padded - samples, 'sample')} twice.",
                f"DistributedSampler pads {samples:,} samples to {padded:,}, to give each rank as "
                "many, and the ranks' results are then summed.",
                site,
                "So the metric is a little off, and changes with the number of ranks.",
                "Share the samples out with no padding, and sum over the ranks after the loop.",
                "sampler = range(dist.get_rank(), len(dataset), dist.get_world_size())",
            )
        case mistakes.StaleOptimizer():
            return _stale(seen)
        case mistakes.CutGraph():
            return _cut(seen)
    return _early(seen)


def _stale(seen: mistakes.StaleOptimizer) -> str:
    share = "All" if seen.stale == seen.held else f"{seen.stale} of"
    change = "`fully_shard` replaced them" if seen.sharded else "the model or a layer was replaced"
    kind = seen.kind or f"type({seen.optimizer})"
    return _text(
        f"`{seen.optimizer}` holds parameters that the model no longer uses.",
        f"{share} its {wording.counted(seen.held, 'parameter')} get no gradient, and no optimiser "
        f"has {_some(seen.orphans, 'those that do')}. It was probably built before {change}.",
        seen.site,
        "So those weights never change.",
        "Build it again, with its other settings, once the model is final.",
        f'{seen.optimizer} = {kind}({seen.model}.parameters(), lr={seen.optimizer}.defaults["lr"])',
    )


def _cut(seen: mistakes.CutGraph) -> str:
    evidence = "Its input has a graph, and the loss uses its result as a constant."
    effect = "So the gradient lacks every term that passes through this call."
    if seen.starved:
        evidence = f"No gradient reaches {_some(seen.starved, 'the parameters before it')}."
        effect = "So those weights never change."
    remedy = [
        "Have the receiver send its input's gradient back, and go on from it.",
        "gradient = torch.empty_like(x)",
        "dist.recv(gradient, src=dst)",
        "x.backward(gradient)",
    ]
    if seen.call != "send":
        remedy = [
            "Use the differentiable call, or else say that no gradient is wanted, with "
            "`x.detach()`.",
            "import torch.distributed.nn",
            _DIFFERENTIABLE.get(seen.call, _DIFFERENTIABLE["all_gather"]),
        ]
    headline = f"{seen.call} cuts the autograd graph on the way to the loss."
    return _text(headline, evidence, seen.site, effect, *remedy)


def _early(seen: mistakes.EarlyRead) -> str:
    started = f" at {wording.place(seen.started)}" if seen.started else ""
    what = f"This line uses `{seen.result}`" if seen.result else "This step uses a gradient"
    remedy = ["Wait for it before that line.", f"{seen.handle}.wait()"]
    if not seen.handle:
        remedy = ["Keep each call's handle, and wait for them before that line."]
        remedy += ["for handle in handles:", "    handle.wait()"]
    return _text(
        f"The result of an asynchronous {seen.call} is used before its wait.",
        f"{what}, which the call{started} may still be writing.",
        seen.site,
        "So it gets the old values, the new ones or a mixture, as the timing falls.",
        *remedy,
    )


def _text(
    headline: str, evidence: str, site: Site | None, effect: str, remedy: str, *code: str
) -> str:
    line = [f"  {wording.place(site)}   {wording.source(site)}"] if site else []
    return "\n".join([headline, evidence, *line, effect, remedy, *(f"    {c}" for c in code)])


def _some(names: Sequence[str], otherwise: str) -> str:
    names = list(filter(None, names))
    if names[_MAX_NAMES:]:
        return f"`{'`, `'.join(names[: _MAX_NAMES - 1])}` or {len(names) - _MAX_NAMES + 1} others"
    return wording.quoted(names, "or") if names else otherwise


def _by_rank(values: Mapping[int, str]) -> str:
    parts = [f"{value} on {ranksets.named(ranks)}" for value, ranks in sides(values, str).items()]
    return ", ".join([*parts[:_MAX_NAMES], "…"] if parts[_MAX_NAMES:] else parts)
