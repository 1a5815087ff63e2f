"""Tensors, and how their copies differ, in words."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from nbdist import ranksets
from nbdist.client.inspection import MAX_COPIES
from nbdist.diagnostics.comparison import Compared, Copy
from nbdist.diagnostics.wording import counted
from nbdist.protocol.summaries import Plain, Runs, Statistics, TensorSummary

_MAX_LABEL = 32
_MAX_RUNS = 3


def named(ranks: Iterable[int], one: str = "", many: str = "") -> str:
    ranks = list(ranks)
    if len(ranksets.label(ranks)) <= _MAX_LABEL:
        return ranksets.named(ranks, one, many)
    return f"{len(ranks)} ranks ({label(ranks)}) {many or one}".strip()


def label(ranks: Iterable[int]) -> str:
    text = ranksets.label(ranks)
    return text if len(text) <= _MAX_LABEL else text[: text.rindex(",", 0, _MAX_LABEL)] + ",…"


def ranks_of(copies: Iterable[Copy]) -> list[int]:
    return sorted(rank for copy in copies for rank in copy.ranks)


def number(value: Any) -> str:
    return f"{value:.4g}" if isinstance(value, float | complex) else str(value)


def span(statistics: Statistics) -> str:
    if statistics.low is None:
        return ""
    low, high = _apart(statistics.low, statistics.high)
    return f"all {low}" if low == high and not flaws(statistics) else f"{low} to {high}"


def norm(statistics: Statistics) -> str:
    return "" if statistics.low is None else number(statistics.norm)


def flaws(statistics: Statistics) -> str:
    """Counts what is not finite: `3 NaNs and 1 infinity`."""
    words = []
    if statistics.nans:
        words.append(counted(statistics.nans, "NaN"))
    if count := statistics.infinities:
        words.append("1 infinity" if count == 1 else f"{count:,} infinities")
    return " and ".join(words)


def form(value: TensorSummary | Plain) -> str:
    """Gives a dtype and a shape, that of the whole if it is sharded: `float32[4, 4]`."""
    if isinstance(value, Plain):
        return value.text
    return f"{value.dtype}{list(value.sharding.shape if value.sharding else value.shape)}"


def devices(values: Iterable[TensorSummary]) -> str:
    names = {value.device for value in values}
    gpus = {int(name[5:]) for name in names if name.startswith("cuda:")}
    others = sorted(name for name in names if not name.startswith("cuda:"))
    return " and ".join([*others, f"cuda:{ranksets.label(gpus)}"] if gpus else others)


def piece(value: TensorSummary) -> str:
    """Says which shard a rank holds: `[0:3, :]`."""
    sharding = value.sharding
    if sharding is None:
        return ""
    if not sharding.inside:
        return "nothing: it is not in the mesh"
    if sharding.runs is None:
        return f"a shard of {list(value.shape)}"
    if 0 in value.shape:
        return "an empty shard"
    return f"[{', '.join(map(_runs, sharding.runs, sharding.shape))}]"


def _runs(runs: Runs, length: int) -> str:
    words = [f"{start}:{stop}" for start, stop in runs[:_MAX_RUNS]]
    if runs[_MAX_RUNS:]:
        words.append("…")
    return ":" if runs == ((0, length),) else " + ".join(words)


def index(value: TensorSummary, flat: int) -> str:
    """Writes an index, which is that in the whole tensor if this is a shard."""
    local = [int(each) for each in np.unravel_index(flat, value.shape)]
    if value.sharding is None:
        return str(local)
    if value.sharding.runs is None:
        return f"{local} of the shard"
    return str(list(map(_global, value.sharding.runs, local)))


def _global(runs: Runs, local: int) -> int:
    for start, stop in runs:
        if local < stop - start:
            break
        local -= stop - start
    return start + local


def not_finite(part: Compared) -> Iterator[str]:
    """Says who has what: `rank 2 has 3 NaNs, the first at [1, 5]`."""
    alike: dict[str, list[int]] = {}
    for copy in part.not_finite:
        alike.setdefault(_flaws_and_places(copy.value), []).extend(copy.ranks)
    for words, ranks in list(alike.items())[:MAX_COPIES]:
        yield f"{named(ranks, 'has', 'have')} {words}"
    if rest := [rank for ranks in list(alike.values())[MAX_COPIES:] for rank in ranks]:
        yield f"{named(rest, 'has', 'have')} values that are not finite too"


def _flaws_and_places(value: TensorSummary | Plain) -> str:
    if isinstance(value, Plain):
        return value.text
    found, words = value.statistics, []
    for own, first in (
        (Statistics(nans=found.nans), found.first_nan),
        (Statistics(infinities=found.infinities), found.first_infinity),
    ):
        if first is not None:
            at = " at" if own.nans + own.infinities == 1 else ", the first at"
            words.append(f"{flaws(own)}{at} {index(value, first)}" if value.shape else flaws(own))
    return ", and ".join(words)


def differences(part: Compared, most: int = MAX_COPIES) -> Iterator[str]:
    """Words each: `rank 2 differs from ranks 0-1,3 by 0.5, only at [1, 5]: 2 against 1.5`."""
    for copy in part.odd[:most]:
        assert copy.unlike is not None
        who = named(copy.ranks, "differs", "differ")
        yield f"{who} from {named(copy.unlike.ranks)}{_how(copy)}"
    if rest := part.odd[most:]:
        yield f"{named(ranks_of(rest), 'differs', 'differ')} too"


def _how(copy: Copy) -> str:
    assert copy.unlike is not None
    own, other, found = copy.value, copy.unlike.value, copy.difference
    if not copy.comparable:
        words = _in_full(own), _in_full(other)
        return (
            " where the text is cut" if words[0] == words[1] else ": {} against {}".format(*words)
        )
    if found is None:
        return ""
    whole = found.compared == found.chunks
    if found.first is None:
        return " only in the sign of a zero or the bits of a NaN" if whole else ""
    place, *values = found.first
    both = "{} against {}".format(*_apart(*values))
    if found.count == 1 and whole:
        by = "" if found.largest is None else f" by {number(found.largest)}"
        return f"{by}, only at {index(own, place)}: {both}" if own.shape else f"{by}: {both}"
    extent = counted(found.count, "value")
    if found.largest is not None:
        extent += f", by up to {number(found.largest)}"
    if not whole:
        seen = f"{found.compared:,} of {found.chunks:,}"
        extent = f"at least {extent} in the {seen} differing chunks compared"
    return f" in {extent}; first at {index(own, place)}: {both}"


def _in_full(value: TensorSummary | Plain) -> str:
    if isinstance(value, Plain):
        return value.text
    words = [form(value), value.unread and f"that {value.unread}"]
    if (sharding := value.sharding) is not None:
        words.append(
            f"as {sharding.placements} on a mesh of {sharding.mesh}, holding {piece(value)}"
        )
    return " ".join(filter(None, words))


def _apart(*values: Any) -> Sequence[str]:
    """Writes numbers with as many digits as it takes to tell them apart."""
    if not isinstance(values[0], float | complex):
        return list(map(str, values))
    for digits in range(4, 18):
        words = [f"{value:.{digits}g}" for value in values]
        if words[0] != words[1] or values[0] == values[1]:
            break
    return words
