"""What came of a task, and of the recovery after it. The coordinator fills these in."""

from collections.abc import Sequence, Set
from dataclasses import dataclass, field

from nbdist.diagnostics.diagnosis import Verdict
from nbdist.protocol import control, tasks
from nbdist.protocol.models import Inventory, ModelKey, Repair
from nbdist.protocol.reports import Report
from nbdist.protocol.work import Frames


@dataclass
class Outcome:
    """How a task ended on each rank that was asked, and what went wrong, if anything."""

    task: int
    asked: Sequence[int]
    finished: dict[int, tasks.Finished]
    frames: dict[int, Frames]
    reports: dict[int, Report] = field(default_factory=dict)
    verdict: Verdict | None = None
    deaths: dict[int, control.Exited] = field(default_factory=dict)
    busy: Sequence[int] = ()  # Still at it.
    interrupted: bool = False
    timeout: float | None = None  # Set if it ran out.
    torn: bool = False  # It was stopped in a training loop, and not at a safe point.
    broken: str | None = None

    def ended(self, *endings: str) -> list[int]:
        return sorted(r for r, done in list(self.finished.items()) if done.report.ending in endings)

    @property
    def ended_alike(self) -> bool:
        """Whether every rank raised at the same line, or stopped at a safe point."""
        ends = [self.finished.get(rank) for rank in self.reports]
        if all(done and done.report.safe_point for done in ends):
            return True
        places = {done.where if done and done.report.ending == "raised" else None for done in ends}
        return len(places) == 1 and None not in places

    @property
    def missing_names(self) -> dict[str, list[int]]:
        """The ranks that raised a NameError, by name."""
        missing: dict[str, list[int]] = {}
        for rank, done in sorted(self.finished.items()):
            if done.failure is not None and done.failure.missing_name is not None:
                missing.setdefault(done.failure.missing_name, []).append(rank)
        return missing

    @property
    def failed(self) -> bool:
        trouble = self.verdict or self.deaths or self.interrupted or self.timeout or self.broken
        return bool(trouble or self.ended("raised", "released", "interrupted"))


@dataclass
class Healing:
    """What a recovery changed, and what kept it from finishing, if anything."""

    replaced: dict[int, control.Exited] = field(default_factory=dict)
    newcomers: Set[int] = frozenset()  # Every rank that has been replaced since the start.
    busy: Sequence[int] = ()  # Healing has to wait for these.
    reformed: bool = False
    inventories: dict[int, Inventory] = field(default_factory=dict)  # From before the repairs.
    repairs: dict[ModelKey, Repair] = field(default_factory=dict)
    unrepaired: dict[ModelKey, str] = field(default_factory=dict)  # Why.
    disagreements: Sequence[str] = ()  # What differs between the ranks, and how to mend it.
    problem: str | None = None  # Why it cannot be done.
    interrupted: bool = False

    @property
    def done(self) -> bool:
        return not self.busy and self.problem is None
