"""Says in one sentence how a tensor differs, and what that pattern usually means."""

from collections.abc import Sequence
from itertools import combinations
from math import hypot, isfinite

from torch import nn

from nbdist import ranksets
from nbdist.checking import fitting
from nbdist.checking.comparing import Comparison, Plan
from nbdist.checking.fitting import Combination, Fit
from nbdist.checking.sketches import norm
from nbdist.diagnostics.wording import counted

_BATCH_NORMS = nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d


def agreement(comparisons: Sequence[Comparison], world: int) -> str:
    def count(stage: str) -> int:
        return len({e.key for e in comparisons if e.key.stage == stage and not e.differs})

    parts = [counted(count("output"), "output"), *["the loss"] * count("loss")]
    parts += [
        counted(count("gradient"), "gradient"),
        *["the optimiser's step"] * (count("update") > 0),
    ]
    ranks = f"The {world} ranks compute" if world > 1 else "The model computes"
    return f"{ranks} what one process would: {', '.join(parts[:-1])} and {parts[-1]} agree."


def explain(first: Comparison, comparisons: Sequence[Comparison], plan: Plan) -> str:
    name, stage = f"`{first.name}`" if first.name else "the model", first.key.stage
    subject = {
        "weight": f"Before any step, {name}",
        "output": f"The output of {name}",
        "loss": "The loss",
        "gradient": f"The gradient of {name}",
        "update": f"The optimiser's change to {name}",
        "second": f"In a second pass, the gradient of {name}",
    }[stage]
    if not isfinite(first.fit.error):
        ranks = ranksets.named(_ranks(first))
        return f"{subject} is not finite on {ranks}: a division by zero, or memory never written."
    alike = [each for each in comparisons if each.key.stage == stage and each.is_decisive]
    if stage == "gradient":
        meaning = _gradient(first, alike, plan)
    elif stage == "output":
        meaning = _output(first, plan)
    elif stage == "loss":
        meaning = _loss(first, comparisons, plan)
    else:
        meaning = f"{_amount(first)}: {_otherwise(first)}"
    return f"{subject} {meaning}."


def _output(first: Comparison, plan: Plan) -> str:
    if first.fit.combination and not first.differs:
        return (
            "is on each rank only a partial sum, and what follows takes it for the whole: an "
            "all_reduce is missing"
        )
    cause = "the outputs before it agree, so the mistake is in it, or in how its input was made"
    if type(plan.reference.modules[first.name]) in _BATCH_NORMS:
        cause = "each rank normalises by its own rows' statistics, which SyncBatchNorm would share"
    elif (ratio := _ratio(first.fit, first)) and (scale := _scale(ratio, len(plan.recordings))):
        cause = scale
    elif len(_ranks(first)) < len({piece.rank for piece in first.pieces}):
        cause = "the other ranks agree, so look for an offset, position or mask of each rank's own"
    elif first.fit.combination or _copies_disagree(first):
        cause = "each rank has another value, as when an all_reduce is missing"
    return f"{_amount(first)}: {cause}"


def _loss(first: Comparison, comparisons: Sequence[Comparison], plan: Plan) -> str:
    losses = [value for each in plan.recordings for value in each.losses]
    got, wanted = sum(losses) / len(losses), first.fit.parts[0].wanted[0]
    digits = next((n for n in range(4, 9) if f"{got:.{n}g}" != f"{wanted:.{n}g}"), 9)
    amount = f"is {got:.{digits}g} on average, and the reference's {wanted:.{digits}g}"
    if not any(each.differs for each in comparisons if each.key.stage == "gradient"):
        return f"{amount}: the gradients agree, so only the number that is returned is wrong"
    return (
        f"{amount}: no output differs, so look at how its terms are reduced and what it is divided "
        "by, as when parts of unequal size are averaged as if equal"
    )


def _gradient(first: Comparison, alike: Sequence[Comparison], plan: Plan) -> str:
    fit, world = first.fit, len(plan.recordings)
    if empty := [part.ranks[0] for part in fit.parts if part.wanted.any() and not part.got.any()]:
        is_frozen = any(held.weight.is_frozen for held in first.helds)
        cause = "it is frozen there" if is_frozen else "the graph is cut, as by a plain collective"
        return f"is missing on {ranksets.named(set(empty))}: {cause}"
    if not fit.norm:
        return "is zero or missing in the reference, and not on the ranks: one of them is frozen"
    if ratio := _ratio(fit, first):
        others = [_ratio(each.fit, each) for each in alike if each.differs]
        is_common = len(others) > len(alike) / 2 and all(
            abs(each / ratio - 1) < 0.05 for each in others if each
        )
        cause = _scale(ratio, world) or (
            "the loss has another divisor, or the gradients were clipped by another norm"
            if is_common
            else "its part of the model was scaled apart from the rest, as when a stage clips alone"
        )
        return f"{_amount(first)}{', as all are' if is_common else ''}: {cause}"
    if combined := _combined(first):
        combination, ratio = combined
        is_tied = len({held.weight.name for held in first.helds}) > 1
        scaled = "" if ratio == 1 else f" {_figure(ratio)} times"
        cause = "an all_reduce is missing, of this gradient or of one that flows into it"
        cause = "its uses are tied in the reference, and not added up here" if is_tied else cause
        together = f"the {combination} of its copies is{scaled} the reference's"
        return f"{_amount(first)}, and {together}: {cause}"
    ratios = [(_ratio(Fit([part]), first) or 0, part.ranks[0]) for part in fit.parts]
    if all(ratio for ratio, _ in ratios):
        each = ", ".join(f"{_figure(ratio)} on rank {rank}" for ratio, rank in ratios[:4])
        return f"is the reference's times {each}: each rank has a divisor or a norm of its own"
    if _copies_disagree(first):
        return f"{_amount(first)}, and its copies disagree: part of it was never reduced"
    if first is alike[0]:
        return (
            f"{_amount(first)}: the backward pass begins here, so look at the loss's collectives, "
            "and at how the ranks' or microbatches' shares are weighed, added up or clipped"
        )
    return (
        f"{_amount(first)}: the later layers' gradients agree, so look at the backward pass of "
        "the next collective, and at which ranks reduce this one"
    )


def _otherwise(first: Comparison) -> str:
    if first.key.stage == "weight":
        return "the ranks were not given the same weights, or have drifted apart"
    if first.key.stage == "second":
        return "the first pass agreed, so something is left over from it, or is done only once"
    if not first.fit.got.any():
        return "the gradients agree, but the update never reaches the model"
    return "the gradients agree, so look at which rank updates which part, and how that is shared"


def _amount(first: Comparison) -> str:
    ranks = _ranks(first)
    is_on_all = len(ranks) == len({piece.rank for piece in first.pieces})
    where = "" if is_on_all else f" on {ranksets.named(ranks)}"
    if ratio := _ratio(first.fit, first):
        return f"is {_figure(ratio)} times the reference{where}"
    if not first.fit.norm:
        return f"is not zero{where}, as the reference's is"
    percent = 100 * first.relative
    return f"is {f'{percent:.0f}' if percent >= 10 else f'{percent:.2g}'}% off{where}"


def _figure(ratio: float) -> str:
    return f"{ratio:#.{3 if abs(ratio - 1) > 0.01 else 6}g}".rstrip(".")


def _ranks(first: Comparison) -> list[int]:
    """Give the ranks whose parts are off."""
    parts = first.fit.parts
    limit = max(first.tolerance / len(parts) ** 0.5, 1e-4 * max(part.error for part in parts))
    return sorted({rank for part in parts if not part.error < limit for rank in part.ranks})


def _ratio(fit: Fit, within: Comparison) -> float | None:
    """Give the multiple of the reference that these parts are, if they are one."""
    if fit.size < 2 or not (fit.norm and fit.got.any() and isfinite(fit.error)):
        return None
    rest = norm(fit.got - fit.ratio * fit.wanted) / abs(fit.ratio or 1e-30)
    return fit.ratio if rest <= max(within.tolerance, 1e-3 * fit.norm) else None


def _scale(ratio: float, world: int) -> str:
    """Name the mistake that multiplies by a whole number, or divides by one."""
    factor = max(ratio, 1 / ratio)
    if (count := round(factor)) < 2 or abs(factor / count - 1) > 0.02:
        return ""
    if ratio > 1:
        over = "" if world % count == 0 else f", over {count} microbatches or tokens"
        return f"summed where it should be averaged, or reduced twice{over}"
    return f"averaged where it should be summed, or divided by {count} twice"


def _combined(first: Comparison) -> tuple[Combination, float] | None:
    """Find whether the copies are right, or a multiple of that, once they are added up."""
    kinds: tuple[Combination, ...] = ("mean", "sum")
    fits = [fitting.fit(first.pieces, first.candidates or {}, [kind]) for kind in kinds]
    found = [(fit.combination, r) for fit in fits if fit and (r := _ratio(fit, first))]
    exact = [(combination, 1.0) for combination, ratio in found if abs(ratio - 1) < 0.02]
    return next(iter(exact + found), None)


def _copies_disagree(first: Comparison) -> bool:
    pairs = combinations(first.fit.parts[:16], 2)
    apart = (norm(one.got - other.got) for one, other in pairs if one.spot == other.spot)
    return hypot(*apart) > first.tolerance
