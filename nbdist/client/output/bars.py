"""Reads tqdm's and rich's progress bars, so that one line can tell the truth about every rank's."""

import re
from collections.abc import Hashable, Mapping
from typing import NamedTuple

from nbdist import ranksets

# tqdm's two forms, with a total and without, and rich's.
_BAR = re.compile(r"(.*?) *(\d+)%\|.*?\| *(\S+)/(\S+) \[([^,\]]*,[^,\]]*)(.*)\] *$")
_COUNTER = re.compile(r"(.*?)(\d[\d.]*\w*) \[(\d[\d:]*, [^,\]]*)(.*?)\] *$")
_RICH = re.compile(
    r"[\u2800-\u28ff ]*+([^━╸╺\n]*+)[━╸╺]++ +(\d+)(?:%|/(\d+))"  # A spinner may come first.
    r"((?: +(?:[\d-]+:[\d-]+(?::[\d-]+)?|•|[\d.]+ ?(?:it/s|s/it)))*)(.*?) *$"
)
_COLOURS = re.compile(r"\x1b\[[\d;]*m")
_CLOCK = re.compile(r"\d+(?::\d+)+")
_RATE = re.compile(r"(\d+\.?\d*)(?:(s/)|([kMGT]?)[^\d/]*/s)")
_PREFIXES = {"": 1, "k": 1e3, "M": 1e6, "G": 1e9, "T": 1e12}
_NOT_FINITE = re.compile(r"\b(nan|inf)\b", re.IGNORECASE)
_LONGEST = 500
_MAX_OTHERS = 3


class _State(NamedTuple):
    percent: int
    digits: int  # So that counts sort as numbers.
    done: str
    total: str  # With what joins it to the count: "/100".
    postfix: str


class _Bar(NamedTuple):
    title: str
    state: _State
    timing: str


def key(text: str) -> Hashable:
    """Give what alike bars share: not their timing, nor while under way their count or notes."""
    if (bar := _read(text)) is None:
        return text
    state = bar.state
    return bar.title, state.total or state.done, state.postfix if state.percent == 100 else ""


def is_bar(text: str) -> bool:
    return _read(text) is not None


def slowest(bars: Mapping[int, str]) -> tuple[list[int], str]:
    """Give the ranks that are furthest behind, and their bar with how the others stand.

    Of those that have come equally far, the bar is that of the one that took longest.
    """
    read = {rank: bar for rank, text in bars.items() if (bar := _read(text))}
    alike: dict[_State, list[int]] = {}
    for rank, bar in read.items():
        alike.setdefault(bar.state, []).append(rank)
    first, *others = sorted(alike, key=lambda state: (state[:3], _is_finite(state)))
    others.sort(key=_is_finite)
    words = [
        f"{ranksets.named(alike[state])} at {state.done}{state.total}"
        + (state.postfix if state.postfix != first.postfix else "")
        for state in others[:_MAX_OTHERS]
    ]
    if rest := sorted(others[_MAX_OTHERS:]):
        counts = " to ".join(dict.fromkeys([rest[0].done, rest[-1].done]))
        words.append(f"{sum(len(alike[state]) for state in rest)} more at {counts}")
    text = bars[max(alike[first], key=lambda rank: _slowness(read[rank].timing))]
    return alike[first], f"{text.rstrip()}\n{'; '.join(words)}" if words else text


def _read(text: str) -> _Bar | None:
    if len(text) < _LONGEST and "]" in text:
        if bar := _BAR.match(text):
            return _Bar(
                bar[1], _State(int(bar[2]), len(bar[3]), bar[3], f"/{bar[4]}", bar[6]), bar[5]
            )
        if bar := _COUNTER.match(text):  # It may have finished at any count.
            return _Bar(bar[1], _State(100, len(bar[2]), bar[2], "", bar[4]), bar[3])
    if len(text) < 2 * _LONGEST and "━" in text and (bar := _RICH.match(_COLOURS.sub("", text))):
        percent = 100 * int(bar[2]) // max(1, int(bar[3] or 100))
        total = f"/{bar[3]}" if bar[3] else "%"
        return _Bar(bar[1].rstrip(), _State(percent, len(bar[2]), bar[2], total, bar[5]), bar[4])
    return None


def _slowness(timing: str) -> tuple[list[tuple[int, str]], float]:
    """Order bars by their first clock, and then by their rate, since that has whole seconds."""
    clocks = [(len(clock), clock) for clock in _CLOCK.findall(timing)[:1]]
    if (rate := _RATE.search(timing)) is None:
        return clocks, 0.0
    number = float(rate[1])
    return clocks, number if rate[2] else 1 / max(number * _PREFIXES[rate[3]], 1e-9)


def _is_finite(state: _State) -> bool:
    return not _NOT_FINITE.search(state.postfix)
