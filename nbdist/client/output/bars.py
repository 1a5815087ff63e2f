"""Reads tqdm's progress bars, so that one line can tell the truth about every rank's. Pure."""

import re
from collections.abc import Hashable, Mapping
from typing import NamedTuple

from nbdist import ranksets

# Its two forms: with a total, and without.
_BAR = re.compile(r"(.*?) *(\d+)%\|.*?\| *(\S+)/(\S+) \[[^,\]]*,[^,\]]*(.*)\] *$")
_COUNTER = re.compile(r"(.*?)(\d[\d.]*\w*) \[\d[\d:]*, [^,\]]*(.*?)\] *$")
_NOT_FINITE = re.compile(r"\b(nan|inf)\b", re.IGNORECASE)
_LONGEST = 500
_MAX_OTHERS = 3


class _State(NamedTuple):
    percent: int
    digits: int  # So that counts sort as numbers.
    done: str
    total: str
    postfix: str


def key(text: str) -> Hashable:
    """Give what alike bars share: not their timing, nor while under way their count or notes."""
    if len(text) < _LONGEST and "]" in text:
        if bar := _BAR.match(text):
            return "bar", bar[1], bar[4], bar[5] if bar[2] == "100" else ""
        if counter := _COUNTER.match(text):
            return "counter", *counter.groups()
    return text


def is_bar(text: str) -> bool:
    return "%|" in text and len(text) < _LONGEST and bool(_BAR.match(text))


def slowest(bars: Mapping[int, str]) -> tuple[list[int], str]:
    """Give the ranks that are furthest behind, and their bar with how the others stand."""
    alike: dict[_State, list[int]] = {}
    for rank, text in bars.items():
        bar = _BAR.match(text)
        assert bar is not None
        state = _State(int(bar[2]), len(bar[3]), bar[3], bar[4], bar[5])
        alike.setdefault(state, []).append(rank)
    first, *others = sorted(alike, key=lambda state: (state[:3], _is_finite(state)))
    others.sort(key=_is_finite)
    words = [
        f"{ranksets.named(alike[state])} at {state.done}/{state.total}"
        + (state.postfix if state.postfix != first.postfix else "")
        for state in others[:_MAX_OTHERS]
    ]
    if rest := sorted(others[_MAX_OTHERS:]):
        counts = " to ".join(dict.fromkeys([rest[0].done, rest[-1].done]))
        words.append(f"{sum(len(alike[state]) for state in rest)} more at {counts}")
    text = bars[alike[first][0]]
    return alike[first], f"{text.rstrip()}\n{'; '.join(words)}" if words else text


def _is_finite(state: _State) -> bool:
    return not _NOT_FINITE.search(state.postfix)
