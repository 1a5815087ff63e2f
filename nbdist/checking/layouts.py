"""Turns comparisons into a report's rows: each layer's layout, and how far off it is."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from math import prod

from nbdist import ranksets
from nbdist.checking import renaming
from nbdist.checking.comparing import Comparison
from nbdist.checking.fitting import Fit
from nbdist.checking.reference import Reference
from nbdist.checking.regions import Region, length
from nbdist.client.views.check import Mark, Row, Tile

_MAX_TILES = 64


def rows(
    reference: Reference, comparisons: Sequence[Comparison], world: int, is_right: bool
) -> Iterator[Row]:
    """Yield each module with its own weights after it, and last the loss."""
    found: dict[tuple[str, str], list[Comparison]] = defaultdict(list)
    weights: dict[str, list[str]] = defaultdict(list)
    for each in comparisons:
        found[each.key.stage, each.name].append(each)
        if each.key.stage != "output" and each.key.source:
            own = weights[renaming.parent(each.key.source[0])]
            own += [each.name] * (each.name not in own)

    def mark(name: str, *stages: str) -> Mark | None:
        own = [each for stage in stages for each in found.get((stage, name), ())]
        if not own:
            return None
        worst = max(own, key=lambda each: (each.differs, each.relative))
        scale = worst.fit.norm or 1.0
        is_wrong = worst.differs and not is_right
        state = "wrong" if is_wrong else "apart" if worst.differs else "right"
        return Mark(worst.fit.error / scale, worst.tolerance / scale, state)  # type: ignore[arg-type]

    for name, module in reference.modules.items():
        outputs = found.get(("output", name))
        layout = _layout(outputs[0].fit, world) if outputs else ("", ())
        yield Row(name, type(module).__name__, *layout, mark(name, "output"))
        for weight in weights[name]:
            placed = [*found["gradient", weight], *found["weight", weight]]
            # Only its gradient can tell which part of a constant a rank has.
            known = next((each for each in placed if not each.differs), placed[-1])
            layout = _layout(known.fit, world)
            marks = mark(weight, "gradient", "second"), mark(weight, "update")
            start = mark(weight, "weight") if placed[-1].differs else None
            yield Row(weight, "", *layout, start, *marks)
    if losses := found.get(("loss", "loss")):
        how = {"": "the same on each rank", "mean": "the ranks' mean", "sum": "the ranks' sum"}
        yield Row("loss", "", how[losses[0].fit.combination], (), mark("loss", "loss"))


def _layout(fit: Fit, world: int) -> tuple[str, tuple[Tile, ...]]:
    owners: dict[Region, set[int]] = defaultdict(set)
    for part in fit.parts:
        owners[part.spot.region].update(part.ranks)
    regions = sorted(owners, key=lambda region: region.runs)
    ranks = set().union(*owners.values())
    cuts = sorted({dim for region in regions for dim in region.cuts})
    view, copies = regions[0].view, max(map(len, owners.values()))
    words = [{"flat": "flattened", "transposed": "transposed"}[view]] if view and cuts else []
    words += (_split(regions, dim, view == "flat") for dim in cuts)
    if fit.combination:
        words.append("partial sums" if fit.combination == "sum" else "yet to be averaged")
    elif copies > 1 and fit.covered <= fit.size:  # Else they only have the same values.
        words.append(f"{copies} copies" if cuts else "replicated")
    where = f" on {ranksets.named(ranks)}" if len(ranks) < world else ""
    text = f"{list(regions[0].whole)} {', '.join(words) or 'whole'}{where}"
    tiles = [tile for each in regions for tile in _tiles(each, cuts, tuple(sorted(owners[each])))]
    return text, tuple(tiles) if len(tiles) <= _MAX_TILES else ()


def _split(regions: Sequence[Region], dim: int, is_flat: bool) -> str:
    runs = sorted({each.runs[dim] for each in regions if dim < len(each.runs)})
    sizes = [length(each) for each in runs]
    is_even = len(set(sizes)) == 1 or len(sizes) > 4
    shares = (
        f"in {max(len(sizes), regions[0].whole[dim] // sizes[0])}"
        if is_even
        else f"as {'+'.join(map(str, sizes))}"
    )
    stripes = " by stripes" if any(len(each) > 1 for each in runs) else ""
    return f"{'' if is_flat else f'dim {dim} '}split {shares}{stripes}"


def _tiles(region: Region, cuts: Sequence[int], ranks: tuple[int, ...]) -> Iterator[Tile]:
    """Draw the first dimension that is cut downwards if it is the first, and the last across."""

    def spans(dims: Sequence[int]) -> list[tuple[float, float]]:
        if not dims or dims[0] >= len(region.runs):
            return [(0, 1)]
        side = region.whole[dims[0]]
        return [(start / side, stop / side) for start, stop in region.runs[dims[0]]]

    is_down = len(cuts) > 1 or (list(cuts) == [0] and len(region.whole) > 1)
    down, across = spans(cuts[:is_down]), spans(cuts[is_down:][-1:])
    if prod(map(len, (down, across))) <= _MAX_TILES:
        yield from (Tile(*columns, *lines, ranks) for lines in down for columns in across)
