"""What all ranks show alike is shown once. What differs is shown by rank, as it happened."""

from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

from nbdist import ranksets
from nbdist.client.output import bars, order
from nbdist.client.output.transcript import Item
from nbdist.protocol.timestamps import UNKNOWN, Timestamp


class Row(NamedTuple):
    ranks: Sequence[int]
    item: Item


def merge(outputs: Mapping[int, Sequence[Item]]) -> list[Row]:
    """Merge the ranks' items. Those that all have in one order anchor the runs between them."""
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
        timed = [
            [
                _timed({rank: items[rank][starts[rank] + offset] for rank in ranks})
                for offset in range(len(run))
            ]
            for run, ranks in runs.items()
        ]
        for some in order.interleave(timed):
            rows += some
        if anchor is not None:
            rows += _rows({rank: items[rank][at] for rank, at in anchor.items()})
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


def _text(item: Item) -> str | None:
    return item if isinstance(item, str) else item.text if item.is_text else None


def _key(item: Item) -> Hashable:
    text = _text(item)
    return item.key if text is None else bars.key(text)  # type: ignore[union-attr]


def _timed(alike: Mapping[int, Item]) -> tuple[Timestamp, list[Row]]:
    return getattr(next(iter(alike.values())), "timestamp", UNKNOWN), _rows(alike)


def _rows(alike: Mapping[int, Item]) -> list[Row]:
    """Make rows that each name only the ranks for which they are true."""
    ranks = list(alike)
    first = alike[ranks[0]]
    if len(ranks) > 1 and bars.is_bar(_text(first) or ""):
        return [Row(*bars.slowest({rank: _text(item) or "" for rank, item in alike.items()}))]
    if len(ranks) == 1 or not (digest := getattr(first, "digest", "")):
        return [Row(ranks, first)]
    versions: dict[str, list[int]] = {}
    for rank, item in alike.items():
        versions.setdefault(getattr(item, "digest", "") or digest, []).append(rank)
    same = max(versions.values(), key=len)
    first = alike[same[0]]
    if len(versions) == 1:
        return [Row(ranks, first)]
    words = f"≠ Reads the same as on {ranksets.named(same)}, but differs in what is cut or rounded."
    others = sorted(set(ranks) - set(same))
    return [Row(same, first), Row(others, f"{words} `%dist show EXPR` says where.")]
