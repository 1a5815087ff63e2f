"""Finds which part of which of the reference's weights each rank's weight is, by name and value."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain
from math import prod

import numpy as np

from nbdist.checking import fitting, rehearsal, sketches
from nbdist.checking.errors import CannotCheck
from nbdist.checking.fitting import Spot
from nbdist.checking.recording import Recording, Weight
from nbdist.checking.reference import CLOSE, Key, Reference, Source
from nbdist.checking.regions import Region, Shape, length
from nbdist.checking.renaming import Renaming

Options = dict[Source, list[Region]]
_SAME = 1e-5  # Two sketches of the same numbers differ by less, on any two devices.
_MAX_FAILED_SEARCHES = 8
_MAX_STACKED = 64
_LOAD = (
    "Make it with `copy.deepcopy` before the model is split, and check before either is trained, "
    "or load the same checkpoint into both."
)


@dataclass(eq=False)
class Held:
    """A rank's weight, with the places in the reference that it could have come from."""

    rank: int
    weight: Weight
    peers: list[Shape]  # The shapes of its namesakes, in rank order.
    options: Options = field(default_factory=dict)
    differs: bool = False  # Only its name says where it is from.

    @property
    def source(self) -> Source:
        return next(iter(self.options))

    @property
    def regions(self) -> list[Region]:
        return self.options[self.source]


@dataclass
class Pairing:
    """The ranks' weights under each of the reference's, and each rank's names for its modules."""

    weights: dict[Source, list[Held]]
    masters: dict[Source, list[Held]]  # Tensors that only an optimiser holds.
    strays: list[Weight]  # Those of the latter that are no part of the reference.
    renamings: list[Renaming]


def pair(reference: Reference, recordings: Sequence[Recording]) -> Pairing:
    helds = list(_helds(recordings))
    named = [each for each in helds if each.weight.name]
    finder = _Finder(reference, len(recordings))
    is_by_name = all(map(finder.by_name, named))
    is_by_name &= len({source for each in named for source in each.options}) == len(finder.singles)
    for each in sorted(helds, key=lambda each: each.weight.is_constant):
        if not (is_by_name and each.weight.name):
            finder.by_value(each)
    if not is_by_name:
        _require_some_match(named)
    if all(each.options for each in named):  # Else the reference may not even run.
        _narrow_by_gradient(reference, [each for each in helds if len(each.options) > 1])
    renamings = [Renaming() for _ in recordings]
    for each in named:
        if len(each.options) == len(next(iter(each.options), ())) == 1:
            renamings[each.rank].learn(each.weight.name, each.source[0])
    taken = {(bool(each.weight.name), each.source) for each in helds if len(each.options) == 1}
    for each in helds:
        name = reference.first_names.get(renamings[each.rank].of(each.weight.name), "")
        if each.weight.name and not (each.options and finder.is_plausible(each, name)):
            finder.by_name_alone(each, name)
        elif len(each.options) > 1:
            free = (one for one in each.options if (bool(each.weight.name), one) not in taken)
            source = (name,) if (name,) in each.options else next(free, each.source)
            each.options = {source: each.options[source]}
            taken.add((bool(each.weight.name), source))
            if each.weight.name and len(source) == 1:
                renamings[each.rank].learn(each.weight.name, source[0])
    masters = [each for each in helds if not each.weight.name]
    strays = [each.weight for each in masters if not each.options]
    return Pairing(_by_source(named), _by_source(masters), strays, renamings)


def _helds(recordings: Sequence[Recording]) -> Iterator[Held]:
    peers: dict[str | int, list[Shape]] = defaultdict(list)
    for recording in recordings:
        for index, weight in enumerate(recording.weights):
            (own := peers[weight.name or index]).append(weight.value.shape)
            if prod(weight.value.shape):
                yield Held(recording.rank, weight, own)


def _by_source(helds: Iterable[Held]) -> dict[Source, list[Held]]:
    found = defaultdict(list)
    for each in helds:
        if each.options:
            found[each.source].append(each)
    return dict(found)


def _require_some_match(named: Sequence[Held]) -> None:
    telling = [each for each in named if not each.weight.is_constant]
    if telling and not any(each.options for each in telling):
        first = telling[0].weight
        raise CannotCheck(
            f"The reference has other weights than the model: `{first.name}`, of shape "
            f"{list(first.value.shape)}, is no part of any of them, and nor is any other. {_LOAD}"
        )


def _narrow_by_gradient(reference: Reference, helds: Sequence[Held]) -> None:
    """Tell apart weights that have the same values, as all norms have at first."""
    gradients = ((each, each.weight.gradient or each.weight.stepped_gradient) for each in helds)
    telling = [(each, piece) for each, piece in gradients if piece and piece.sketch.any()]
    spots: dict[Key, set[Spot]] = defaultdict(set)
    for held, _ in telling:
        for source, regions in held.options.items():
            spots[Key("gradient", source)].update(Spot(0, region) for region in regions)
    found = reference.run(spots).sketches if spots else {}
    for held, piece in telling:
        places = [(source, each) for source, regions in held.options.items() for each in regions]
        wanted = np.stack([found[Key("gradient", s)][Spot(0, region)] for s, region in places])
        residuals = fitting.residuals(piece, wanted)
        if (best := residuals.min()) < CLOSE:
            close = np.flatnonzero(residuals <= 2 * best + _SAME)
            held.options = {places[at][0]: held.options[places[at][0]] for at in close}


class _Finder:
    """Searches the reference's weights for a rank's values, the cheapest places first."""

    def __init__(self, reference: Reference, world: int) -> None:
        self._reference, self._world = reference, world
        self.singles: list[Source] = [(name,) for name in reference.weights]
        self._shapes = {source: reference.shape(source) for source in self.singles}
        self._indexes: dict[object, tuple[list[tuple[Source, Region]], np.ndarray, np.ndarray]] = {}
        self._failed_searches = 0

    def by_name(self, held: Held) -> bool:
        name = self._reference.first_names.get(held.weight.name)
        held.options = self._within((name,), held) if name else {}
        return bool(held.options)

    def by_value(self, held: Held) -> None:
        """Find every place that has its values."""
        named, held.options = held.options, self._among_usual(held)
        held.options |= named
        if held.weight.is_constant:  # It would match any region, so it takes those of the others.
            for source, regions in held.options.items():
                held.options[source] = self._within(source, held).get(source, regions)
        if held.options or self._failed_searches >= _MAX_FAILED_SEARCHES:
            return
        parts = held.weight.name.split(".")[-2:]
        singles = sorted(self.singles, key=lambda source: source[0].split(".")[-2:] != parts)
        sources = chain(self._joined(), singles) if len(held.weight.value.shape) == 1 else singles
        for source in chain(sources, self._siblings()):
            if found := self._within(source, held):
                held.options = found
                return
        self._failed_searches += 1

    def is_plausible(self, held: Held, name: str) -> bool:
        """Say whether to trust its values, which a constant shares with strangers by chance."""
        if not (held.weight.is_constant and name) or (name,) in held.options:
            return True
        return held.weight.gradient is not None and len(held.options) == 1

    def by_name_alone(self, held: Held, name: str) -> None:
        """Pair a weight whose values are not in the reference, to say how far off they are."""
        value, own = held.weight.value, f"Rank {held.rank}'s `{held.weight.name}`"
        if not name:
            raise CannotCheck(
                f"{own}, of shape {list(value.shape)}, has no counterpart in the reference, by "
                "name or by value. Give as `reference=` the whole model that this one is a part of."
            )
        whole = self._shapes[name,]
        regions = next(filter(None, self._usual(whole, held)), None)
        if not regions:
            raise CannotCheck(
                f"{own} has the shape {list(value.shape)}, which is no part of the reference's "
                f"{list(whole)}. Give as `reference=` the whole model that this one is a part of."
            )
        held.options, held.differs = {(name,): regions}, True

    def _usual(self, whole: Shape, held: Held) -> Iterator[list[Region]]:
        shape, runs = held.weight.value.shape, held.weight.value.runs
        if runs and len(runs) == len(whole) and tuple(map(length, runs)) == shape:
            is_inside = all(own[-1][1] <= side for own, side in zip(runs, whole, strict=True))
            yield [Region(shape, whole, runs)] * is_inside
        most = self._world * (_MAX_STACKED if whole[1:] == shape and len(shape) > 1 else 1)
        yield self._reference.search.usual(whole, shape, held.peers, most)

    def _within(self, source: Source, held: Held) -> Options:
        """Find its values in one source. A constant is given every family of regions known."""
        search, weight = self._reference.search, held.weight
        whole = self._shapes.get(source) or self._reference.shape(source)
        families = self._usual(whole, held)
        if weight.is_constant and not weight.value.runs:
            families = iter([[*chain(*families), *search.learnt(whole, weight.value.shape)]])
        if len(source) <= 3:
            unusual = search.unusual(whole, weight.value.shape, held.peers, self._world)
            families = chain(families, unusual)
        for regions in filter(None, families):
            values = np.stack(self._reference.values(source, regions))
            if (found := np.flatnonzero(_are_same(weight, values, self._epsilon(source)))).size:
                if not weight.is_constant:
                    search.learn(regions)
                return {source: list(dict.fromkeys(regions[at] for at in found))}
        return {}

    def _among_usual(self, held: Held) -> Options:
        shape, search = held.weight.value.shape, self._reference.search
        if (key := (shape, tuple(held.peers), search.lessons)) not in self._indexes:
            places, values = [], [sketches.empty()]
            for source, whole in self._shapes.items():
                if len(whole) == len(shape) or not held.weight.is_constant:
                    regions = search.usual(whole, shape, held.peers, self._world)
                    regions += search.learnt(whole, shape)
                    places += [(source, region) for region in regions]
                    values += self._reference.values(source, regions)
            epsilons = np.array([self._epsilon(source) for source, _ in places])
            self._indexes[key] = places, np.stack(values)[1:], epsilons
        places, stacked, epsilons = self._indexes[key]
        found: Options = defaultdict(list)
        for at in np.flatnonzero(_are_same(held.weight, stacked, epsilons)):
            found[places[at][0]].append(places[at][1])
        return dict(found)

    def _joined(self) -> Iterator[Source]:
        """Yield the weights that a flat buffer could hold: all a module's, or its trained ones."""
        weights = self._reference.weights
        for module in self._reference.modules:
            own = tuple(name for name in weights if not module or name.startswith(module + "."))
            trained = tuple(name for name in own if weights[name].requires_grad)
            yield from (each for each in dict.fromkeys([own, trained]) if len(each) > 1)

    def _siblings(self) -> Iterator[Source]:
        """Yield neighbours that a model could have fused, as queries, keys and values often are."""
        families = defaultdict(list)
        for (name,), shape in self._shapes.items():
            *parents, last = name.split(".")
            families[*parents[:-1], last, shape[1:]].append(name)
        for names in families.values():
            for count in (3, 2):
                yield from (tuple(names[at : at + count]) for at in range(len(names) - count + 1))

    def _epsilon(self, source: Source) -> float:
        return rehearsal.epsilon_of(self._reference.weights[source[0]].dtype)


def _are_same(weight: Weight, values: np.ndarray, epsilon: float | np.ndarray) -> np.ndarray:
    """Say which sketches are of this weight's values, or of those in another precision."""
    rounding = np.where(epsilon == weight.epsilon, 0, np.maximum(epsilon, weight.epsilon))
    distances = np.linalg.norm(values - weight.value.sketch, axis=1)
    return distances <= np.maximum(rounding, _SAME) * sketches.norm(weight.value.sketch)
