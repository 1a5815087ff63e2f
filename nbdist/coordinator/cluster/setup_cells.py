"""The cells that are replayed on a new rank, before a snapshot is restored."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from nbdist.coordinator.cluster.records import RankState
from nbdist.protocol import tasks
from nbdist.protocol.checkpoints import Flow


@dataclass(frozen=True)
class SetupCell:
    """One cell that was marked `--setup`, and the variables that it makes."""

    work: tasks.RunCell
    ranks: Sequence[int] | None  # None means all, however many there are.
    names: Collection[str]
    cell_id: str | None = None

    def ranks_among(self, size: int) -> list[int]:
        return [rank for rank in range(size) if self.ranks is None or rank in self.ranks]


class SetupCells:
    """The set-up cells in order, and which processes have run them. The cells outlive a restart."""

    def __init__(self) -> None:
        self.cells: Sequence[SetupCell] = ()
        self.groups: frozenset[str] = frozenset()  # Those that the cells made on these ranks.
        self._runs: set[tuple[str, int]] = set()  # An engine, and a cell's number.
        self._before: tuple[set[tuple[str, int]], frozenset[str]] | None = None  # A replay.

    @property
    def numbers(self) -> str:
        return ", ".join(str(cell.work.number) for cell in self.cells)

    def remember(self, cell: SetupCell, flow: Flow) -> SetupCell | None:
        """Add a cell, in the place of any of which it is an edit. Gives that one."""
        tests = (_is_same, _is_edit)
        old = next((o for test in tests for o in self.cells if test(o, cell, flow)), None)
        if old is None:
            self.cells = [*self.cells, cell]
        else:
            self.cells = [cell if each is old else each for each in self.cells]
        return old

    def adopt(self, cells: Sequence[SetupCell]) -> None:
        """Take the cells that a folder holds."""
        self.cells = cells

    def note_run(self, cell: SetupCell, flows: Mapping[RankState, Flow]) -> None:
        self.groups = self.groups.union(*(flow.groups for flow in flows.values()))
        self._runs |= {(rank.engine, cell.work.number) for rank in flows}

    def forget_runs(self) -> None:
        self._runs, self.groups, self._before = set(), frozenset(), None

    def begin_replay(self) -> None:
        self._before, self._runs = (self._runs, self.groups), set()

    def commit_replay(self, destroyed: Collection[str]) -> None:
        self.groups, self._before = self.groups.difference(destroyed), None

    def abandon_replay(self) -> frozenset[str]:
        """Go back to before any replay that has begun, and give the groups that it has made."""
        groups = self.groups
        if self._before is not None:
            (self._runs, self.groups), self._before = self._before, None
        return groups - self.groups

    def have_run_on(self, ranks: Sequence[RankState]) -> bool:
        return all(
            (ranks[rank].engine, cell.work.number) in self._runs
            for cell in self.cells
            for rank in cell.ranks_among(len(ranks))
        )


def _is_same(old: SetupCell, new: SetupCell, flow: Flow) -> bool:
    same_id = new.cell_id is not None and old.cell_id == new.cell_id
    return same_id or (old.work.code.strip(), old.ranks) == (new.work.code.strip(), new.ranks)


def _is_edit(old: SetupCell, new: SetupCell, flow: Flow) -> bool:
    """Without cell ids, take a cell for an edit of one whose variables it mostly makes anew."""
    shared = flow.binds & set(old.names)
    named = old.cell_id is not None and new.cell_id is not None
    alike = 2 * len(shared) > len(old.names) and old.ranks == new.ranks
    return alike and not named and not shared & flow.needs
