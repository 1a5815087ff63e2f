"""Compares the ranks' recordings with the reference, and finds the first place that differs."""

from collections.abc import Iterator, Sequence
from math import isfinite, prod
from statistics import median

from nbdist.checking import explaining, layouts, pairing, renaming, tolerances
from nbdist.checking.comparing import Comparison, Plan
from nbdist.checking.errors import CannotCheck
from nbdist.checking.recording import Recording
from nbdist.checking.reference import LOSS, NUMBER, Reading, Reference
from nbdist.client.views.check import Report, report
from nbdist.diagnostics.wording import counted

_COARSE = 0.15
_SAME_BATCH = "Every rank was given the same batch, so nothing shows how they would share one."
_JOINED = (
    "The ranks' batches were joined along their first dimension. If they are split along another, "
    "give `whole_batch=`."
)
_RANDOM = (
    "The step draws random numbers that no two layouts can share, so the tolerance allows for "
    "them too, and a mistake smaller than their effect is not seen."
)


def judge(
    reference: Reference, recordings: Sequence[Recording], joined: int, is_data_parallel: bool
) -> Report:
    """Make the report. The whole batch was `joined` from so many, or from 0 if it was given."""
    plan = Plan(reference, recordings, pairing.pair(reference, recordings))
    reading = reference.run(plan.spots, outputs=plan.outputs, rules=plan.rules)
    _require_a_pass(reading)
    gap = _gap(plan, reading)
    comparisons = plan.compare(reading)
    is_random = tolerances.measure(plan, reading, comparisons)
    comparisons = _with_verdicts(comparisons, recordings)
    first = _first_difference(comparisons)
    notes = [_SAME_BATCH] * (is_data_parallel and joined == 1 < len(recordings))
    if gap and not (first and first.key.stage == "weight"):
        place, sentence = gap
    elif first:
        place, sentence = first.name, explaining.explain(first, comparisons, plan)
        notes += [_JOINED] * (joined > 1 and first.key.stage == "output")
    else:
        place, sentence = None, explaining.agreement(comparisons, len(recordings))
        notes += _unseen(plan, reading, comparisons, is_random)
    rows = layouts.rows(reference, comparisons, len(recordings), is_right=place is None)
    return report(sentence, place, notes, list(rows))


def _require_a_pass(reading: Reading) -> None:
    if not reading.backward_order:
        raise CannotCheck(
            "No gradient reached the reference. The step must run the model that it is given, and "
            "call `backward()` on its loss."
        )
    for key, found in reading.sketches.items():
        is_checked = key.stage in ("loss", "gradient")
        if is_checked and not all(isfinite(each.sum()) for each in found.values()):
            what = "loss" if key == LOSS else f"gradient of `{key.source[0]}`"
            raise CannotCheck(
                f"The reference's own {what} is not finite, so nothing can be compared with it. "
                "Mend that in one process first. With a GradScaler, lower its `init_scale`."
            )


def _gap(plan: Plan, reading: Reading) -> tuple[str, str] | None:
    """Find a weight that the reference trains, and that the ranks do not hold all of."""
    held = plan.pairing.weights
    names = {name for source in held for name in source}
    trained = (name for name in plan.reference.weights if name in reading.backward_order)
    if absent := [name for name in trained if name not in names]:
        lack = f"No rank holds the reference's {_and_more(absent)}"
        if all(len({each.rank for each in own}) == len(plan.recordings) for own in held.values()):
            raise CannotCheck(
                f"{lack}. Give as `reference=` the model that this one was made from."
            )
        return absent[0], f"{lack}: a layer was left out when the model was shared among the ranks."
    for source, helds in held.items():
        regions = {region for each in helds for region in each.regions}
        share = sum(each.size for each in regions) / prod(plan.reference.shape(source))
        if share < 1 and source[0] in reading.backward_order:
            return source[0], (
                f"The ranks hold only {share:.0%} of `{source[0]}` between them: several took the "
                "same shard, or a division left a remainder."
            )
    return None


def _with_verdicts(comparisons: list[Comparison], ranks: Sequence[Recording]) -> list[Comparison]:
    """Leave out the comparisons that turn out to say nothing."""
    wrong = [each for each in comparisons if each.differs and each.key.stage == "gradient"]
    gradients = [each for each in comparisons if each.key.stage == "gradient" and each.is_decisive]
    is_widespread = 2 * sum(each.differs for each in gradients) > len(gradients)
    sources = {each.key.source for each in wrong}
    losses = [value for each in ranks for value in each.losses]
    earlier = (each for each in comparisons if each.key.stage in ("weight", "gradient", "update"))
    began_earlier = any(each.differs and each.is_decisive for each in earlier)

    def says_nothing(each: Comparison) -> bool:
        if not each.differs:
            return each.key.stage == "second"
        match each.key.stage:
            case "loss" if not is_widespread:
                # It is a mean with weights that only the step knows, as of tokens among padding.
                return min(losses) < each.fit.parts[0].wanted[0] < max(losses)
            case "update":  # Its tolerance is measured only while the gradients agree.
                return any(one.is_decisive for one in wrong) and each.key.source not in sources
            case "second":
                return began_earlier or each.key.source in sources
        return not (each.is_decisive if each.key.stage == "gradient" else each.is_sure)

    return [each for each in comparisons if not says_nothing(each)]


def _first_difference(comparisons: Sequence[Comparison]) -> Comparison | None:
    """Outputs do not decide, since a module may rightly give its rows in an order of its own."""
    decisive = next((each for each in comparisons if each.differs and each.is_decisive), None)
    outputs = [each for each in comparisons if each.key.stage == "output"]
    if decisive is None or decisive.key.stage not in ("loss", "gradient") or not outputs:
        return decisive
    differing = {each.name for each in outputs if each.differs}
    agreeing = {each.name for each in outputs if each.fit.norm} - differing
    for at, each in enumerate(outputs if outputs[-1].differs else ()):
        if each.differs and agreeing.isdisjoint(renaming.ancestors(each.name)):
            while at and outputs[at - 1].fit.combination and not outputs[at - 1].differs:
                at -= 1  # Partial sums were taken for the whole.
            return outputs[at]
    return decisive


def _unseen(
    plan: Plan, reading: Reading, comparisons: Sequence[Comparison], is_random: bool
) -> Iterator[str]:
    """Say what an agreement does not show."""
    if not any(each.key == LOSS for each in comparisons):
        has_none = NUMBER not in reading.sketches[LOSS] or not any(
            r.losses for r in plan.recordings
        )
        yield "The loss was not compared: " + (
            "the step returns none." if has_none else "the reference's lies between the ranks' own."
        )
    gradients = (each for each in comparisons if each.key.stage == "gradient" and each.fit.norm)
    usual = median([each.tolerance / each.fit.norm for each in gradients] or [0])
    if is_random:
        yield _RANDOM
    elif usual > _COARSE:
        yield (
            f"Rounding alone moves this model's gradients so far that {usual:.0%} was allowed for "
            "most. Check it in float32 to see smaller mistakes."
        )
    if plan.is_stepped:
        if idle := [name for name in reading.backward_order if name not in plan.rules]:
            yield f"The optimiser does not hold {_and_more(idle)}."
        if not any(each.fit.norm for each in comparisons if each.key.stage == "update"):
            yield "The optimiser's step changes no weight, as when its learning rate is 0."


def _and_more(names: Sequence[str]) -> str:
    return f"`{names[0]}`" + f", nor {counted(len(names) - 1, 'other')}" * (len(names) > 1)
