"""Measures how far rounding alone can move each of the reference's tensors.

The reference runs again with the operands of its products moved in their last bits. That stands
for the other order in which a parallel model adds, and is magnified by the model as rounding is.
The runs come in pairs, moved one way and the other, so a ReLU or a router that is on the edge tips
over in one of them.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from math import hypot, isfinite

from nbdist.checking.comparing import Comparison, Plan
from nbdist.checking.fitting import Spot
from nbdist.checking.reference import Key, Reading
from nbdist.checking.rehearsal import Jitter
from nbdist.checking.sketches import Sketch, norm

_FLOAT32 = 2.0**-23
_LONG_SUMS = 32  # In float32 every addition rounds. In 16 bits only a sum's result does.
_MARGIN = 3
_MAX_RUNS = 4
_PLAINLY = 8  # So many tolerances away, no further run would bring a tensor within it.
_AFTER_A_STEP = 1e-3  # Adam turns the rounding of a gradient near zero into a whole step.


def measure(plan: Plan, reading: Reading, comparisons: Sequence[Comparison]) -> bool:
    """Set each tolerance. Say whether they had to allow for random numbers as well."""
    epsilon = max(reading.epsilon, *(each.epsilon for each in plan.recordings))
    unit = max(epsilon, _LONG_SUMS * _FLOAT32)
    measured = [each for each in comparisons if each.key.stage != "weight"]
    for each in measured:
        each.tolerance = _floor(each, unit, plan)
    is_random = any(each.draws is None or each.draws != reading.draws for each in plan.recordings)
    for run in range(_MAX_RUNS):
        if not (doubtful := _doubtful(measured, unit, run)):
            return is_random and run > 0
        stages = {"output", "loss", "gradient"} | {each.key.stage for each in doubtful}
        spots: dict[Key, set[Spot]] = defaultdict(set)
        for each in measured:
            if each.key.stage in stages and each.differs:
                spots[each.key].update(part.spot for part in each.fit.parts)
        jitter = Jitter(unit * (-1) ** run, run // 2)
        seed = run + 1 if is_random else 0
        moved = plan.reference.run(spots, rules=plan.rules, jitter=jitter, seed=seed)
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
        return max(stored / 4, 4 * _FLOAT32) * fit.magnitude + unit * fit.norm
    if stage == "second" and plan.is_stepped:
        unit = max(unit, _AFTER_A_STEP)
    return unit * min(fit.magnitude, 8 * fit.norm)


def _doubtful(comparisons: Sequence[Comparison], unit: float, runs: int) -> list[Comparison]:
    """Give those that another run could clear, up to the first that plainly differs."""
    found = []
    for each in comparisons:
        if each.differs:
            is_far = each.fit.error > _PLAINLY * each.tolerance
            is_far &= each.relative > min(max(0.03, 32 * unit), 0.25)
            if not is_far or (each.is_decisive and not runs and isfinite(each.fit.error)):
                found.append(each)
            elif each.is_decisive:
                break
    return found


def _spread(comparison: Comparison, moved: Mapping[Spot, Sketch]) -> float:
    parts, fit = comparison.fit.parts, comparison.fit
    distances = (norm(moved[p.spot] - p.wanted) for p in parts if p.spot in moved)
    # The fewer the numbers, the likelier that one run moves them less than another.
    margin = _MARGIN * (1 + 2 / fit.size)
    return margin * distance if isfinite(distance := hypot(*distances)) else 0.0
