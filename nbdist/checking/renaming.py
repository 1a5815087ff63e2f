"""Translates a rank's names for its modules into the reference's, from its paired weights."""

from collections import Counter, defaultdict


class Renaming:
    """A stage's `layers.0` may be the reference's `layers.6`, and so then is all inside it."""

    def __init__(self) -> None:
        self._votes: dict[tuple[str, ...], Counter[tuple[str, ...]]] = defaultdict(Counter)

    def learn(self, own: str, theirs: str) -> None:
        """Note that two weights are one, and so their modules, and those around them."""
        first, second = tuple(own.split(".")), tuple(theirs.split("."))
        for cut in range(1, min(len(first), len(second) + 1)):
            self._votes[first[:-cut]][second[:-cut]] += 1

    def of(self, name: str) -> str:
        parts = tuple(name.split("."))
        for cut in range(len(parts), 0, -1):
            if votes := self._votes.get(parts[:cut]):
                best = max(votes, key=lambda each: (votes[each], each == parts[:cut]))
                return ".".join(best + parts[cut:])
        return name


def parent(name: str) -> str:
    return name.rpartition(".")[0]


def ancestors(name: str) -> list[str]:
    """Give the modules around a module or weight, the nearest first. The last is the model, ``."""
    return [parent(name), *ancestors(parent(name))] if name else []
