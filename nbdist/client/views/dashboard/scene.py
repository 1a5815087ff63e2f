"""Decides what a dashboard shows at one moment, whatever its form."""

import time
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from nbdist import ranksets
from nbdist.client.views.dashboard import straggler
from nbdist.diagnostics import wording
from nbdist.protocol.status import ClusterStatus, RankStatus

# Each state has a shape as well as a word, so that nothing depends on colour.
SYMBOLS = {
    "starting": "◌",
    "idle": "○",
    "running": "●",
    "waiting": "❚❚",
    "paused": "◆",
    "failed": "✕",
    "unresponsive": "?",
    "dead": "†",
}
BUSY = ("running", "waiting", "paused", "unresponsive")
TROUBLED = ("failed", "unresponsive", "dead")
HISTORY = 30
_HISTORY_SECONDS = 1.0
_MAX_ROWS = 64
_MAX_LABEL = 40

Levels = tuple[int, int]  # CPU memory, GPU memory.


@dataclass(frozen=True)
class Scene:
    title: str
    ranks: Sequence[RankStatus]
    stragglers: frozenset[int] = frozenset()
    history: Mapping[int, Sequence[Levels]] = field(default_factory=dict)
    stacks: Mapping[int, str] = field(default_factory=dict)
    footnote: str = ""

    @property
    def busy(self) -> bool:
        return any(rank.state in BUSY for rank in self.ranks)

    def by_state(self) -> dict[str, list[int]]:
        found: dict[str, list[int]] = {}
        for rank in self.ranks:
            found.setdefault(rank.state, []).append(rank.rank)
        return found

    def rows(self) -> list[RankStatus]:
        """Choose every rank; or of very many, those that matter most."""

        def ordinary(rank: RankStatus) -> tuple[bool, bool]:
            return rank.state not in TROUBLED, rank.rank not in self.stragglers

        return sorted(sorted(self.ranks, key=ordinary)[:_MAX_ROWS], key=lambda rank: rank.rank)

    def alert(self) -> str:
        """Name the stragglers: `rank 3 is the straggler: ranks 0-2 have waited 4.2 s for it`."""
        if not self.stragglers:
            return ""
        one = len(self.stragglers) == 1
        who = f"{named(self.stragglers)} {'is the straggler' if one else 'are the stragglers'}"
        them = "it" if one else "them"
        lists = {id(rank.waiting_for): rank.waiting_for for rank in self.ranks}
        held = {key for key, some in lists.items() if not self.stragglers.isdisjoint(some)}
        waits = {r.rank: r.waited for r in self.ranks if id(r.waiting_for) in held}
        if not waits or max(waits.values()) < 1:
            return f"{who}: the others keep waiting for {them}"
        verb = "has" if len(waits) == 1 else "have"
        shortest, longest = min(waits.values()), max(waits.values())
        long = wording.duration(longest)
        if shortest < 0.9 * longest:
            long = f"up to {long}"
        return f"{who}: {named(list(waits))} {verb} waited {long} for {them}"

    def notes(self) -> list[str]:
        alike: dict[str, list[int]] = {}
        for rank in self.ranks:
            if rank.note:
                alike.setdefault(rank.note, []).append(rank.rank)
        notes = [
            note if len(some) == len(self.ranks) else f"{named(some)}: {note}"
            for note, some in alike.items()
        ]
        return [*notes, self.footnote] if self.footnote else notes


def title_of(status: ClusterStatus) -> str:
    if not status.ranks:
        return "Starting the ranks…"
    title = wording.summary(status.ranks)
    if status.idle_timeout is not None:
        title = f"{status.name}: {title}"
    if status.job and status.job.background:
        title += f". {status.job.label.capitalize()} runs in the background"
        if status.job.restarts:
            title += f", after {wording.counted(status.job.restarts, 'restart')}"
    return title


def named(ranks: Sequence[int] | frozenset[int]) -> str:
    name = ranksets.named(ranks)
    return name if len(name) <= _MAX_LABEL else f"{len(ranks)} ranks"


def wait_of(rank: RankStatus) -> str:
    """Say what a rank waits for: `for rank 3 in all_reduce float32[4]`."""
    whom = f"for {named(rank.waiting_for)} " if rank.waiting_for else ""
    return f"{whom}in {rank.call}" if rank.call else ""


class Watch:
    """Makes scenes from statuses, and remembers what takes more than one sample."""

    def __init__(self) -> None:
        self._awaited: deque[frozenset[int]] = deque(maxlen=straggler.SAMPLES)
        self._history: dict[tuple[int, int | None], deque[Levels]] = {}
        self._sampled_at = float("-inf")

    def sample(self, ranks: Sequence[RankStatus], title: str = "") -> Scene:
        if any(rank.state in BUSY for rank in ranks):
            self._awaited.append(straggler.awaited(ranks))
        else:
            self._awaited.clear()
        if time.monotonic() - self._sampled_at >= _HISTORY_SECONDS:
            self._sampled_at = time.monotonic()
            self._history = {(r.rank, r.pid): self._extended(r) for r in ranks}
        history = {r.rank: self._history.get((r.rank, r.pid), ()) for r in ranks}
        return Scene(title, ranks, straggler.choose(ranks, self._awaited), history)

    def _extended(self, rank: RankStatus) -> deque[Levels]:
        """Add to a rank's history. An idle one's stands still, so that nothing need be sent."""
        past = self._history.get((rank.rank, rank.pid)) or deque(maxlen=HISTORY)
        now = rank.memory, rank.gpu_memory or 0
        if rank.memory and (rank.state in BUSY or not past or _shown(past[-1]) != _shown(now)):
            past.append(now)
        return past


def _shown(levels: Levels) -> list[str]:
    return [wording.size(level) for level in levels]
