"""What all ranks show alike is shown once. What differs is shown by rank, in rank order."""

import re
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

from nbdist import ranksets
from nbdist.client.output.transcript import WIDGET, Item, Rich

# tqdm's two forms: with a total, and without.
_BAR = re.compile(r"(.*?) *(\d+)%\|.*?\| *\S+/(\S+) \[[^,\]]*,[^,\]]*(.*?)\] *$")
_COUNTER = re.compile(r"(.*?)(\d[\d.]*\w*) \[\d[\d:]*, [^,\]]*(.*?)\] *$")


class Row(NamedTuple):
    ranks: Sequence[int]
    item: Item


def merge(outputs: Mapping[int, Sequence[Item]]) -> list[Row]:
    """Items that every rank has, in the same order, are anchors. Between them each has a run."""
    items = {rank: own for rank, own in sorted(outputs.items()) if own}
    keys = {rank: [_key(item) for item in own] for rank, own in items.items()}
    rows: list[Row] = []
    starts = dict.fromkeys(items, 0)
    for anchor in (*_anchors(keys), None):
        ends = anchor or {rank: len(own) for rank, own in items.items()}
        runs: dict[tuple[Hashable, ...], list[int]] = {}
        for rank, start in starts.items():
            if ends[rank] > start:
                runs.setdefault(tuple(keys[rank][start : ends[rank]]), []).append(rank)
        for run, ranks in runs.items():
            for offset in range(len(run)):
                rows.append(Row(ranks, _slowest([items[r][starts[r] + offset] for r in ranks])))
        if anchor is not None:
            rows.append(Row(list(items), _slowest([items[r][at] for r, at in anchor.items()])))
            starts = {rank: at + 1 for rank, at in anchor.items()}
    return rows


def by_rank(outputs: Mapping[int, Sequence[Item]]) -> list[Row]:
    return [Row([rank], item) for rank, own in sorted(outputs.items()) for item in own]


def labelled(ranks: Sequence[int], text: str) -> str:
    if not text:  # A blank line is only for spacing.
        return ""
    prefix = f"[{ranksets.label(ranks)}] "
    return (prefix + text.replace("\n", "\n" + " " * len(prefix))).rstrip(" ")


def _anchors(keys: Mapping[int, Sequence[Hashable]]) -> Iterator[dict[int, int]]:
    positions = {rank: _positions(own) for rank, own in keys.items()}
    last = dict.fromkeys(keys, -1)
    for occurrence in next(iter(positions.values()), ()):
        found = {rank: own.get(occurrence, -1) for rank, own in positions.items()}
        if all(found[rank] > last[rank] for rank in found):
            yield (last := found)


def _positions(keys: Sequence[Hashable]) -> dict[tuple[Hashable, int], int]:
    seen: Counter[Hashable] = Counter()
    positions = {}
    for index, key in enumerate(keys):
        positions[key, seen[key]] = index
        seen[key] += 1
    return positions


def _key(item: Item) -> Hashable:
    """Progress bars are alike whatever their timing, and while under way whatever their count."""
    text = item if isinstance(item, str) else item.text
    plain = isinstance(item, str) or item.is_text
    if (plain or WIDGET in item.data) and len(text) < 500 and "]" in text:  # type: ignore[union-attr]
        if bar := _BAR.match(text):
            return "bar", bar[1], bar[3], bar[4] if bar[2] == "100" else ""
        if counter := _COUNTER.match(text):
            return "counter", *counter.groups()
    return text if plain else item.key  # type: ignore[union-attr]


def _slowest(alike: Sequence[Item]) -> Item:
    first = alike[0]
    if isinstance(first, Rich) or "%|" not in first:
        return first
    return min(alike, key=lambda bar: int(match[2]) if (match := _BAR.match(str(bar))) else 0)
