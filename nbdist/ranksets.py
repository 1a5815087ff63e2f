"""Sets of ranks, as people write and read them."""

import operator
import re
from collections.abc import Iterable
from itertools import groupby

Ranks = Iterable[int] | int | str | None


class BadOption(ValueError):
    """The user asked for something impossible. The magics show it as a usage error."""


def parse(ranks: Ranks, size: int, what: str = "ranks") -> list[int]:
    """None means all. Text may be `0,2-3`, `[0, 1]` or `0 1`."""
    if ranks is None:
        return list(range(size))
    allowed = (
        f"There are {size} ranks: use 0 to {size - 1}" if size > 1 else "Only rank 0 runs: use 0"
    )
    try:
        spans = _spans(ranks)
    except (TypeError, ValueError):
        spans = []
    if not spans or not all(spans):
        raise BadOption(f"{what} {ranks!r} is not a list of ranks. {allowed}, as in 0,2-3.")
    for span in spans:
        if span[0] < 0 or span[-1] >= size:
            missing = span[0] if span[0] < 0 else span[-1]
            raise BadOption(f"{what}: there is no rank {missing}. {allowed}.")
    return sorted({rank for span in spans for rank in span})


def _spans(ranks: Iterable[int] | int | str) -> list[range]:
    if isinstance(ranks, str):
        spans = []
        text = re.sub(r"\s*-\s*", "-", ranks.strip().strip("[]()"))
        for word in text.replace(",", " ").split():
            first, dash, last = word.partition("-")
            spans.append(range(int(first), int(last if dash else first) + 1))
        return spans
    numbers = map(operator.index, ranks if isinstance(ranks, Iterable) else [ranks])
    return [range(number, number + 1) for number in numbers]


def label(ranks: Iterable[int]) -> str:
    """`0,2-3`"""
    runs = [
        [rank for _, rank in run]
        for _, run in groupby(enumerate(sorted(ranks)), lambda pair: pair[1] - pair[0])
    ]
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)


def named(ranks: Iterable[int], one: str = "", many: str = "") -> str:
    """`rank 1` or `ranks 0-2`, then whichever verb agrees."""
    ranks = list(ranks)
    words = ("rank", label(ranks), one) if len(ranks) == 1 else ("ranks", label(ranks), many or one)
    return " ".join(words).strip()
