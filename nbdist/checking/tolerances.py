"""Measures how far rounding alone can move each of the reference's tensors.

The reference runs again with the operands of its products moved in their last bits. That stands
for the other order in which a parallel model adds, and is magnified by the model as rounding is.
The runs come in pairs, moved one way and the other, so that a ReLU or a router that is on the edge
tips over in one of them. So does the sign of a gradient near zero, which Adam makes a whole step.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from math import hypot, isfinite

from nbdist.checking.comparing import Comparison, Plan
from nbdist.checking.fitting import FEW, Spot
from nbdist.checking.reference import Key, Reading
from nbdist.checking.rehearsal import Jitter
from nbdist.checking.sketches import Sketch, norm

_FLOAT32 = 2.0**-23
_LONG_SUMS = 32  # In float32 every addition rounds. In 16 bits only a sum's result does.
_JITTER, _MARGIN = 2, 2  # Operands move by so many roundings, and so many times that is allowed.
_NUDGE = 4  # Before a step, a gradient moves by so many times its distance from the ranks'.
_MAX_RUNS = 4
_PLAINLY = 8  # So many tolerances away, another run is unlikely to bring a tensor within it.
_AFTER_A_STEP = 1e-3


def measure(plan: Plan, reading: Reading, comparisons: Sequence[Comparison]) -> bool:
    """Set each tolerance. Say whether they had to allow for random numbers as well."""
    epsilon = max(reading.epsilon, *(each.epsilon for each in plan.recordings))
    unit = max(epsilon, _LONG_SUMS * _FLOAT32)
    measured = [each for each in comparisons if each.key.stage != "weight"]
    for each in measured:
        each.tolerance = _floor(each, unit, plan)
    gradients = [each for each in measured if each.key.stage == "gradient" and each.is_decisive]
    is_random = any(each.draws is None or each.draws != reading.draws for each in plan.recordings)
    for run in range(_MAX_RUNS):
        if not (doubtful := _doubtful(measured, unit, run)):
            return is_random and run > 0
        stages = {"output", "loss", "gradient"} | {each.key.stage for each in doubtful}
        spots: dict[Key, set[Spot]] = defaultdict(set)
        for each in measured:
            if each.key.stage in stages and each.differs:
                spots[each.key].update(part.spot for part in each.fit.parts)
        sign = (-1) ** run
        nudges = {
            name: sign * _NUDGE * _rounding(each) for each in gradients for name in each.key.source
        }
        jitter = Jitter(sign * _JITTER * unit, run // 2, nudges)
        moved = plan.reference.run(
            spots, rules=plan.rules, jitter=jitter, seed=is_random * (run + 1)
        )
        for each in measured:
            each.tolerance = max(each.tolerance, _spread(each, moved.sketches.get(each.key, {})))
    return is_random


def _floor(comparison: Comparison, unit: float, plan: Plan) -> float:
    """Give the distance that needs no measuring: one rounding of the numbers compared."""
    fit, stage = comparison.fit, comparison.key.stage
    if not isfinite(fit.magnitude):
        return 0.0
    if stage == "update":
        stored = max(held.weight.epsilon for held in comparison.helds)
        return max(stored / 2, 4 * _FLOAT32) * fit.magnitude + unit * fit.norm
    if stage == "second" and plan.is_stepped:
        unit = max(unit, _AFTER_A_STEP)
    return unit * min(fit.magnitude, 8 * fit.norm)


def _rounding(gradient: Comparison) -> float:
    """Give as much of a gradient's relative distance as rounding is known to account for."""
    fit = gradient.fit
    return min(fit.error, gradient.tolerance, fit.norm) / (fit.norm or 1)


def _doubtful(comparisons: Sequence[Comparison], unit: float, runs: int) -> list[Comparison]:
    """Give those that another run could clear, up to the first that plainly differs."""
    found = []
    for each in (each for each in comparisons if each.differs):
        fit = each.fit
        is_far = fit.error > _PLAINLY * each.tolerance and each.relative > min(
            32 * unit + 0.03, 0.25
        )
        # No rounding scales a whole tensor. But in 16 bits, one that reroutes a token is common.
        is_scaled = fit.size >= FEW and fit.residual < min(each.relative, 1) / _PLAINLY
        needed = 1 if is_scaled else _MAX_RUNS if unit > _AFTER_A_STEP / 2 else 2
        if not is_far or (each.is_decisive and runs < needed and isfinite(fit.error)):
            found.append(each)
        if is_far and each.is_decisive and (is_scaled or runs >= needed):
            break
    return found


def _spread(comparison: Comparison, moved: Mapping[Spot, Sketch]) -> float:
    fit = comparison.fit
    distance = hypot(*(norm(moved[p.spot] - p.wanted) for p in fit.parts if p.spot in moved))
    # The fewer the numbers, the likelier that one run moves them less than another. And a tensor
    # that is nothing but rounding does not grow with the jitter.
    is_rounding = distance > fit.norm / 2 and comparison.key.stage != "update"
    margin = _MARGIN * (1 + 2 / fit.size + is_rounding)
    return margin * distance if isfinite(distance) else 0.0
