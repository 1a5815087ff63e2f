"""Brings every rank of a cell to the same safe point, to stop there or to serve other tasks."""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import replace
from enum import StrEnum

from nbdist import ranksets
from nbdist.diagnostics import diagnosis
from nbdist.protocol import control
from nbdist.protocol.reports import Report

POSITION_SECONDS = 1.0  # A rank that holds the GIL cannot say where it is.
_BLOCKED_SECONDS = 1.0


class HaltPhase(StrEnum):
    HOLDING = "holding"  # The ranks say how far they have got.
    APPROACHING = "running to a safe point"
    SERVING = "serving"
    INTERRUPTING = "stopping at once"
    WITHDRAWN = "withdrawn"


class Halt:
    """One attempt to halt a cell. It has a number, and hears only the answers that bear it.

    A later halt of the same cell takes its place on the ranks, so nothing carries over.
    """

    def __init__(
        self,
        order: control.Hold,
        ranks: Collection[int],
        tell: Callable[[control.ToRank, Iterable[int]], None],
        now: Callable[[], float],
    ) -> None:
        self.phase = HaltPhase.HOLDING
        self.positions: dict[int, control.Position] = {}
        self._number, self._ranks, self._tell, self._now = order.halt, ranks, tell, now
        self._arrived: dict[int, Report] = {}
        self._since = now()
        tell(order, ranks)

    def hear(self, rank: int, message: control.Position | control.Arrived) -> None:
        if message.halt != self._number:
            return
        if isinstance(message, control.Position):
            self.positions[rank] = message
        else:
            self._arrived[rank] = message.report

    def aim(self) -> int:
        """Send the ranks on to the first safe point that all can reach, and give its step."""
        steps = max(position.reachable for position in self.positions.values())
        self.phase = HaltPhase.APPROACHING
        self._tell(control.HaltAt(self._number, steps), self._ranks)
        return steps

    def interrupt(self, order: control.Interrupt, busy: Iterable[int]) -> None:
        """Give up on the safe point, and stop the ranks where they are."""
        self.phase = HaltPhase.INTERRUPTING
        self._tell(order, busy)

    def withdraw(self) -> None:
        """Let the cell run on, as if nothing had been asked."""
        self.phase = HaltPhase.WITHDRAWN
        self._tell(control.Decision(self._number, serve=False), self._ranks)

    def try_to_serve(
        self, busy: Collection[int], reports: Callable[[], Mapping[int, Report]]
    ) -> str | None:
        """Take the next step towards serving. Gives an obstacle, if it has withdrawn for one."""
        obstacle = None
        if self.phase is HaltPhase.HOLDING:
            if len(self.positions) == len(self._ranks):
                self.aim()
            elif self._now() - self._since > POSITION_SECONDS:
                self.withdraw()
        elif self.phase is HaltPhase.APPROACHING:
            everyone = all(rank in self._arrived for rank in busy)
            obstacle = self._unmatched(reports()) if everyone else self._blocked(reports)
            if obstacle is not None:
                self.withdraw()
            elif everyone:
                self.phase = HaltPhase.SERVING
                self._tell(control.Decision(self._number, serve=True), self._arrived)
        return obstacle

    def _unmatched(self, reports: Mapping[int, Report]) -> str | None:
        """Check that no call is left open. A halted cell looks like one that has ended."""
        ended = {rank: replace(report, ending="ok") for rank, report in self._arrived.items()}
        if _counts_differ(self._arrived) or diagnosis.diagnose({**reports, **ended}) is not None:
            return "at its safe point a call still waits for its match"
        return None

    def _blocked(self, reports: Callable[[], Mapping[int, Report]]) -> str | None:
        """Check that no rank has long been waiting for one that stands at the safe point."""
        arrived = self._arrived
        waits = diagnosis.waits({**reports(), **arrived}) if arrived else {}
        blocked = [r for r, w in waits.items() if r not in arrived and arrived.keys() & w[1].ranks]
        if not blocked:
            self._since = self._now()
        if self._now() - self._since <= _BLOCKED_SECONDS:
            return None
        return (
            f"its ranks do not reach a safe point together: while {ranksets.named(arrived)} "
            f"stood at one, {ranksets.named(blocked)} waited in a call"
        )


def _counts_differ(arrived: Mapping[int, Report]) -> bool:
    """Say whether a visit's collective would meet one of the job's. Threads keep their own pace."""
    counts: dict[str, set[int]] = {}
    threaded = set()
    for report in arrived.values():
        for name, group in report.groups.items():
            counts.setdefault(name, set()).add(group.issued)
            if group.retired or any(entry.thread for entry in group.entries.values()):
                threaded.add(name)
    return any(len(seen) > 1 for name, seen in counts.items() if name not in threaded)
