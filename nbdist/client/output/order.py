"""Puts the ranks' output in the order in which it happened. Pure.

Which of several ranks was a few milliseconds sooner means nothing, so what they print at about the
same time, and after the same calls, comes in rank order.
"""

from collections import deque
from collections.abc import Iterator, Sequence
from typing import Generic, NamedTuple, TypeVar

from nbdist.protocol.timestamps import UNKNOWN, Timestamp

T = TypeVar("T")

_PAUSE_SECONDS = 0.04
_AT_ONCE_SECONDS = 0.25
_AT_ONCE_SHARE = 0.25  # Of the work before it: ranks drift apart in a long computation.


class _Burst(NamedTuple, Generic[T]):
    """Holds what one rank printed with no pause or call between."""

    timestamp: Timestamp
    slack: float
    items: list[T]


def interleave(runs: Sequence[Sequence[tuple[Timestamp, T]]]) -> Iterator[T]:
    """Interleave the ranks' runs, which are given in rank order. Each keeps its own order."""
    queues = [_bursts(run) for run in runs]
    while queues := [queue for queue in queues if queue]:
        first = min(
            queues, key=lambda queue: (queue[0].timestamp.collectives, queue[0].timestamp.time)
        )
        timestamp, slack, _ = first[0]
        until = timestamp.time + slack
        if len(first) > 1 and first[1].timestamp.calls == timestamp.calls:
            until = min(until, first[1].timestamp.time)
        for queue in queues:
            other = queue[0].timestamp
            alike = (other.collectives, other.calls) == (timestamp.collectives, timestamp.calls)
            if queue is first or (alike and other.time <= until and not timestamp.relayed):
                yield from queue.popleft().items


def _bursts(run: Sequence[tuple[Timestamp, T]]) -> deque[_Burst[T]]:
    bursts: deque[_Burst[T]] = deque()
    last = UNKNOWN
    for timestamp, item in run:
        timestamp = last if timestamp is UNKNOWN else timestamp
        pause = timestamp.elapsed - last.elapsed
        if (
            not bursts
            or timestamp.calls != last.calls
            or pause > _PAUSE_SECONDS
            or timestamp.time - bursts[-1].timestamp.time > _AT_ONCE_SECONDS
        ):
            bursts.append(_Burst(timestamp, max(_AT_ONCE_SECONDS, _AT_ONCE_SHARE * pause), []))
        bursts[-1].items.append(item)
        last = timestamp
    return bursts
