"""Sets each tensor of the ranks' beside the reference's, in the layout that brings them closest."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from math import inf, isfinite, prod

import numpy as np

from nbdist.checking import fitting, renaming, sketches
from nbdist.checking.errors import CannotCheck
from nbdist.checking.fitting import Combination, Fit, Part, Piece, Spot
from nbdist.checking.optimizing import Rule
from nbdist.checking.pairing import Held, Pairing
from nbdist.checking.recording import Recording, Weight
from nbdist.checking.reference import CLOSE, LOSS, NUMBER, Key, Reading, Reference, Source
from nbdist.checking.sketches import Sketch


@dataclass(eq=False)
class Comparison:
    """One tensor's distance from the reference's, and the distance that rounding accounts for."""

    key: Key
    fit: Fit
    pieces: Sequence[Piece] = ()
    candidates: Mapping[Spot, Sketch] | None = None
    helds: Sequence[Held] = ()
    is_decisive: bool = True  # Else it only tells where a difference begins.
    is_sure: bool = True  # Else the ranks' module may do another job than its namesake.
    tolerance: float = 0.0

    @property
    def differs(self) -> bool:
        return self.fit.error > self.tolerance

    @property
    def relative(self) -> float:
        return self.fit.error / self.fit.norm if self.fit.norm else inf if self.fit.error else 0.0

    @property
    def name(self) -> str:
        source = self.key.source or ("loss",)
        return source[0] if len(source) == 1 else f"{source[0]} … {source[-1]}"


class Plan:
    """What there is to compare, and so what the reference's run must read."""

    def __init__(
        self, reference: Reference, recordings: Sequence[Recording], pairing: Pairing
    ) -> None:
        self.reference, self.recordings, self.pairing = reference, recordings, pairing
        self.is_stepped = any(w.stepped_value for each in recordings for w in each.weights)
        # Such an optimiser may reduce the gradients itself, so those that it passes on decide.
        self.is_wrapped = any(each.wraps_optimizer for each in recordings)
        self.rules = self._rules() if self.is_stepped else {}
        self.outputs: dict[Key, list[Piece]] = defaultdict(list)
        self._unsure: set[Key] = set()
        for recording in recordings:
            self._pair_outputs(recording)
        self.spots: dict[Key, set[Spot]] = defaultdict(set)
        again = self.is_stepped or any(each.changes_by_itself() for each in recordings)
        for source, helds in pairing.weights.items():
            spots = {Spot(0, region) for held in helds for region in held.regions}
            self.spots[Key("gradient", source)] = spots
            if self.is_stepped:
                self.spots[Key("update", source)] = spots
            if again:
                self.spots[Key("second", source)] = spots
        for source, helds in pairing.masters.items():
            spots = {Spot(0, region) for held in helds for region in held.regions}
            self.spots[Key("gradient", source)] = self.spots[Key("gradient", source)] | spots

    def compare(self, reading: Reading) -> list[Comparison]:
        """Give every comparison, in the order in which a difference would spread."""
        found = reading.sketches
        order = reading.backward_order

        def backward(sources: Mapping[Source, list[Held]]) -> list[tuple[Source, list[Held]]]:
            return sorted(sources.items(), key=lambda each: order.get(each[0][-1], len(order)))

        made: list[Comparison | None] = [*map(self._weight, self.pairing.weights)]
        made += (self._output(key, found[key]) for key in found if key.stage == "output")
        made.append(self._loss(found.get(LOSS)))
        weights = backward(self.pairing.weights)
        stepped = [
            _of_weights(Key("gradient", source), helds, found, lambda w: w.stepped_gradient)
            for source, helds in (*weights, *backward(self.pairing.masters))
            if self.is_wrapped
        ]
        decided = {name for each in stepped if each for name in each.key.source}
        for source, helds in weights:
            if gradient := self._gradient(Key("gradient", source), helds, found):
                gradient.is_decisive = not decided.issuperset(source)
                made.append(gradient)
        made += stepped
        made += (_of_weights(Key("update", s), helds, found, _update) for s, helds in weights)
        made += (self._gradient(Key("second", source), helds, found) for source, helds in weights)
        return [each for each in made if each is not None]

    def _weight(self, source: Source) -> Comparison | None:
        helds = self.pairing.weights[source]
        regions = list({region: None for held in helds for region in held.regions})
        values = zip(regions, self.reference.values(source, regions), strict=True)
        found = {(key := Key("weight", source)): {Spot(0, region): each for region, each in values}}
        if (made := _of_weights(key, helds, found, lambda weight: weight.value)) is not None:
            made.tolerance = 0.0 if any(held.differs for held in helds) else inf
        return made

    def _gradient(
        self, key: Key, helds: list[Held], found: Mapping[Key, Mapping[Spot, Sketch]]
    ) -> Comparison | None:
        def pick(weight: Weight) -> Piece | None:
            piece = weight.gradient if key.stage == "gradient" else weight.second_gradient
            zeros = None if self.is_wrapped else weight.value._replace(sketch=sketches.empty())
            return piece or zeros

        ways: Sequence[Combination] = ("", "mean", "sum") if self.is_wrapped else ("",)
        made = _of_weights(key, helds, found, pick, ways)
        return made if made and (made.fit.norm or made.fit.error) else None

    def _output(self, key: Key, candidates: Mapping[Spot, Sketch]) -> Comparison | None:
        candidates = {spot: each for spot, each in candidates.items() if np.isfinite(each).all()}
        pieces = self.outputs[key]
        best = fitting.fit(pieces, candidates, ("", "sum"))
        # A pipeline's stage first runs on made-up numbers, to learn its shapes.
        if (best is None or best.error > 1e-4 * best.norm) and any(each.call for each in pieces):
            later = [piece for piece in pieces if piece.call]
            other = fitting.fit(later, candidates, ("", "sum"))
            is_closer = other and (best is None or other.error < best.error / 4)
            if other and is_closer and (best is None or other.covered >= best.covered):
                best, pieces = other, later
        if best is None or (key in self._unsure and best.residual > CLOSE):
            return None
        return Comparison(key, best, pieces, candidates, (), False, key not in self._unsure)

    def _loss(self, candidates: Mapping[Spot, Sketch] | None) -> Comparison | None:
        """A rank may return the whole loss, its share of it, or its own part's mean."""
        losses = {each.rank: each.losses for each in self.recordings if each.losses}
        if not (candidates and losses):
            return None
        wanted = candidates[NUMBER]
        values = [value for own in losses.values() for value in own]

        def part(ranks: Sequence[int], got: float) -> Part:
            magnitude = max(abs(wanted[0]), *(abs(value) / len(values) for value in values))
            return Part(tuple(ranks), NUMBER, np.array([got]), wanted, magnitude)

        mean = Fit([part(list(losses), sum(values) / len(values))], "mean")
        fits = [Fit([part([rank], sum(own)) for rank, own in losses.items()]), mean]
        for count in {len(values), sum(value != 0 for value in values)}:
            shares = (share for share in range(1, count + 1) if count % share == 0)
            fits += (Fit([part(list(losses), sum(values) / share)], "sum") for share in shares)
        # Of two readings that are as close, the first is the plainer.
        closest = min(fits, key=lambda each: max(abs(each.got - each.wanted)))
        return Comparison(LOSS, closest if isfinite(mean.error) else mean)

    def _rules(self) -> dict[str, Rule]:
        rules: dict[str, Rule] = {}
        for source, helds in (*self.pairing.weights.items(), *self.pairing.masters.items()):
            for rule in filter(None, (held.weight.rule for held in helds)):
                for name in source:
                    rules.setdefault(name, rule)
        strays = [each.rule for each in self.pairing.strays if each.rule and self.is_wrapped]
        if any(each != strays[0] for each in strays):
            raise CannotCheck(
                "The optimiser keeps its own copies of the weights, in a layout that is not known "
                "and in groups with different options. Leave out `optimizer=`, or use one group."
            )
        return (dict.fromkeys(self.reference.weights, strays[0]) if strays else {}) | rules

    def _pair_outputs(self, recording: Recording) -> None:
        """A module is surely its namesake if it holds the same weights, or gathers their work."""
        reference, names = self.reference, self.pairing.renamings[recording.rank]
        own = {
            held.weight.name: source
            for source, helds in self.pairing.weights.items()
            for held in helds
            if held.rank == recording.rank
        }
        own |= {name: own[first] for name, first in recording.ties.items() if first in own}
        ours = _inside(own)
        theirs = _inside({name: (first,) for name, first in reference.first_names.items()})
        sure: set[str] = set()
        for name in recording.modules:
            held, whole = ours[name], theirs[names.of(name)]
            is_same = held == whole and (held or renaming.parent(name) in sure)
            if is_same or (held and held < whole and name in recording.communicating):
                sure.add(name)
        for (name, position), pieces in recording.outputs.items():
            if (paired := names.of(name)) in reference.modules:
                self.outputs[key := Key("output", (paired,), position)] += pieces
                if name not in sure:
                    self._unsure.add(key)


def _inside(sources: Mapping[str, Source]) -> dict[str, set[str]]:
    """Give the reference's weights that lie inside each module."""
    found: dict[str, set[str]] = defaultdict(set)
    for name, source in sources.items():
        for module in renaming.ancestors(name):
            found[module].update(source)
    return found


def _update(weight: Weight) -> Piece | None:
    if weight.stepped_value is None:
        return None
    change = weight.stepped_value.sketch - weight.value.sketch
    return weight.value._replace(sketch=change, magnitude=sketches.norm(weight.value.sketch))


def _of_weights(
    key: Key,
    helds: Sequence[Held],
    found: Mapping[Key, Mapping[Spot, Sketch]],
    pick: Callable[[Weight], Piece | None],
    combinations: Sequence[Combination] = ("",),
) -> Comparison | None:
    """Compare something that must lie where its weight does."""
    pieces = list(_placed(helds, pick))
    if not pieces or key not in found:
        return None
    best = fitting.fit(pieces, found[key], combinations)
    return Comparison(key, best, pieces, found[key], helds) if best else None


def _placed(helds: Sequence[Held], pick: Callable[[Weight], Piece | None]) -> Iterator[Piece]:
    for held in helds:
        if (piece := pick(held.weight)) is not None:
            if prod(piece.shape) != prod(shape := held.weight.value.shape):
                raise CannotCheck(
                    f"Rank {held.rank}'s `{held.weight.name}` has the shape {list(shape)}, and its "
                    f"gradient {list(piece.shape)}. A gradient must lie where its weight does."
                )
            yield piece._replace(shape=shape, regions=frozenset(held.regions))
