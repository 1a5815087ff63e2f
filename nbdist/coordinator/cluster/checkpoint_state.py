"""What the coordinator knows of snapshots and set-up cells. It outlives a restart."""

import secrets
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from nbdist.diagnostics import wording
from nbdist.protocol import tasks
from nbdist.protocol.checkpoints import Flow, Slot
from nbdist.protocol.requests import TakeSnapshot


@dataclass(frozen=True)
class SetupCell:
    work: tasks.RunCell
    ranks: Sequence[int] | None  # None means all, however many there are.
    names: Collection[str]
    cell_id: str | None = None

    def ranks_among(self, size: int) -> list[int]:
        return [rank for rank in range(size) if self.ranks is None or rank in self.ranks]


@dataclass(frozen=True)
class CheckpointRecord:
    """A snapshot that every rank has committed."""

    slot: Slot
    names: Sequence[str]
    built: Collection[str]
    nbytes: int
    time: float
    step: int | None  # The last that had been logged.
    steps: int  # How many the cell that it paused had taken.


@dataclass
class CheckpointState:
    """The coordinator's thread owns it."""

    run: str = field(default_factory=lambda: secrets.token_hex(8))
    adopted: set[str] = field(default_factory=set)  # Other runs, whose folders were restored.
    setup: list[SetupCell] = field(default_factory=list)
    groups: set[str] = field(default_factory=set)  # Those that set-up cells made on these ranks.
    plan: TakeSnapshot | None = None
    last: CheckpointRecord | None = None
    serial: int = 0
    tried_at: float = 0.0
    missed: str = ""  # Why the last one that was due was not taken.
    holders: set[str] = field(default_factory=set)  # The engines that carry on from `last`.
    writing: bool = False
    written: tuple[str, CheckpointRecord] | None = None
    write_error: str = ""
    unreported: str = ""  # That error, until a cell has shown it.

    @property
    def memory(self) -> str:
        return f"/dev/shm/nbdist-snapshots-{self.run}"

    def advice(self, now: float) -> str:
        if self.last is None:
            return ""
        return (
            f"`%dist restore` sets every rank back to the snapshot of "
            f"{wording.duration(now - self.last.time)} ago."
        )

    def remember(self, cell: SetupCell, flow: Flow) -> SetupCell | None:
        """Gives the one that it replaces, in whose place it stands."""
        self.groups |= flow.groups
        tests = (_is_same, _is_edit)
        old = next((o for test in tests for o in self.setup if test(o, cell, flow)), None)
        self.setup = [cell if each is old else each for each in self.setup] + [cell] * (old is None)
        return old


def _is_same(old: SetupCell, new: SetupCell, flow: Flow) -> bool:
    same_id = new.cell_id is not None and old.cell_id == new.cell_id
    return same_id or (old.work.code.strip(), old.ranks) == (new.work.code.strip(), new.ranks)


def _is_edit(old: SetupCell, new: SetupCell, flow: Flow) -> bool:
    """Where the front end names no cells: it makes most of the same variables from scratch."""
    shared = flow.binds & set(old.names)
    named = old.cell_id is not None and new.cell_id is not None
    alike = 2 * len(shared) > len(old.names) and old.ranks == new.ranks
    return alike and not named and not shared & flow.needs
