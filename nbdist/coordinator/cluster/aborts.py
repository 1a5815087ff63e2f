"""Aborts NCCL in two stages: every rank freezes its communicators, and then all release them.

An aborted kernel lets its peers' kernels finish with garbage, which a rank that has yet to hear of
the abort would take for a result.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

from nbdist.coordinator.cluster.records import RankState
from nbdist.protocol import control

# For a silent rank whose weights the release could spoil. A rank that is only late for its next
# step finds that out by itself.
_LONG_PATIENCE_SECONDS = 60.0


class AbortRounds:
    """Numbers the orders to abort, and collects the ranks' answers to the newest."""

    def __init__(
        self, tell_all: Callable[[control.ToRank], None], now: Callable[[], float]
    ) -> None:
        self.is_open = False  # Some order has not been followed by a release.
        self._tell_all, self._now = tell_all, now
        self._round = 0
        self._began = 0.0
        self._answered: set[str] = set()
        self._has_stuck_steps = False  # Or may have, as after a death.

    def begin(self, order: control.Abort) -> None:
        self._round += 1
        self._has_stuck_steps = order.after_death or (self.is_open and self._has_stuck_steps)
        self.is_open, self._began, self._answered = True, self._now(), set()
        self._tell_all(replace(order, round=self._round))

    def hear(self, engine: str, answer: control.Frozen) -> Collection[str]:
        """Gives the groups that the rank had to freeze besides those that it was told to."""
        order = answer.order
        self._has_stuck_steps |= answer.had_stuck_step
        if order.round == self._round:
            self._answered.add(engine)
        return () if order.groups is None else set(answer.groups) - set(order.groups)

    def attend(self, ranks: Sequence[RankState], patience: float) -> None:
        """Release, once every live rank has answered or has been silent for `patience` seconds."""
        if not self.is_open:
            return
        now = self._now()
        late = [r for r in ranks if r.connected and not r.exit and r.engine not in self._answered]
        exposed = [rank.rank for rank in late if rank.busy and self._has_stuck_steps]
        patience = _LONG_PATIENCE_SECONDS if exposed else patience
        if all(now - max(self._began, rank.heard_at) > patience for rank in late):
            self.is_open = False
            self._tell_all(control.Release(self._round, exposed))
