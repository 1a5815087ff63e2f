"""Ranks meet in the store before NCCL connects them.

NCCL connects at first use, on the host, and torch holds a lock meanwhile that an abort needs.
So nobody enters NCCL until all who must take part are about to. This wait can be aborted.
"""

import json
import threading
import time
from collections.abc import Callable, Collection

from nbdist.group.transports.base import Aborted, TransportContext

Link = tuple[int, int]  # A sender and a receiver.

_LEAST_POLL_SECONDS, _MAX_POLL_SECONDS = 0.001, 0.1


class Rendezvous:
    """One communicator's. Each occasion and each link is met once, by its launching thread."""

    def __init__(self, context: TransportContext) -> None:
        self._seat = context
        self._aborted = threading.Event()

    def abort(self) -> None:
        self._aborted.set()

    def of_everyone(self, occasion: str) -> None:
        if not self.arrive(occasion):
            self._wait(lambda: self.arrive(occasion, 0))

    def arrive(self, occasion: str, count: int = 1) -> bool:
        """Say that this rank has come, without waiting. Gives whether all have."""
        total = self._seat.store.add(f"rendezvous/{occasion}", count)
        if total < 0:
            raise Aborted("a member destroyed the group before its first call on the GPU")
        return total >= self._seat.size

    def cancel(self, occasion: str) -> None:
        """Say that this rank will never come."""
        self._seat.store.add(f"rendezvous/{occasion}", -2 * self._seat.size)

    def along(self, links: Collection[Link]) -> None:
        """A peer enters NCCL only when its own peers have come, so wait for those too."""
        store, rank = self._seat.store, self._seat.rank
        for link in links:
            store.set(_key(link, rank), json.dumps(list(links)))
        unseen, seen = set(links), set(links)
        while unseen:
            keys = [_key(link, end) for link in unseen for end in link]
            self._wait(lambda: store.check(keys))  # noqa: B023
            theirs = {(a, b) for text in store.multi_get(keys) for a, b in json.loads(text)}
            unseen = theirs - seen
            seen |= theirs

    def _wait(self, met: Callable[[], bool]) -> None:
        began = time.monotonic()
        while not met():
            waited = time.monotonic() - began
            if self._seat.timeout is not None and waited > self._seat.timeout:
                raise TimeoutError
            if self._aborted.wait(min(max(waited / 10, _LEAST_POLL_SECONDS), _MAX_POLL_SECONDS)):
                raise Aborted


def _key(link: Link, end: int) -> str:
    return f"rendezvous/{link[0]} to {link[1]}/{end}"
