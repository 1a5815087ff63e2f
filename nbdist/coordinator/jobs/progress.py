"""How far a job's cell has got, through its halts and restarts."""

from collections import deque
from collections.abc import Iterator, Sequence

from nbdist.coordinator.cluster.records import RankState, TaskState
from nbdist.protocol.checkpoints import JobCell

_MAX_VISITS = 20


class Progress:
    """A job's tasks, steps, restarts and visits. Only its own methods change it."""

    def __init__(self) -> None:
        self.tasks: set[int] = set()  # Those whose output is the job's.
        self.task: TaskState | None = None  # That which runs the user's work now.
        self.members: Sequence[RankState] = ()  # The processes that its cell began on,
        self.began_at: float | None = None  # and when. A restart begins it again.
        self.steps = self.restarts = 0
        self.visits: deque[int] = deque(maxlen=_MAX_VISITS)  # Cells since the last snapshot.
        self.cell: JobCell | None = None  # While it has yet to end.
        self.may_restart = False
        self.snapshots = 0  # Those that were due at its safe points, and were taken.
        self.put_off = 0  # How many safe points in a row a due snapshot has passed over.
        self._steps_before = 0
        self._tried_in: TaskState | None = None
        self._said: set[str] = set()
        self._check: Iterator[None] = iter(())

    @property
    def recent_steps(self) -> int:
        """Those since the cell last began."""
        return self.steps - self._steps_before

    @property
    def lost_a_member(self) -> bool:
        return any(rank.exit for rank in self.members)

    @property
    def wants_snapshot(self) -> bool:
        """Whether one is owed at the next safe point, whatever the time."""
        first = self.may_restart and not self.snapshots and self._tried_in is None
        return first or self.put_off > 0

    @property
    def has_tried_here(self) -> bool:
        """Whether a snapshot has been tried since its cell last went on."""
        return self._tried_in is self.task

    def note_try(self, put_off: bool = False) -> None:
        self._tried_in, self.put_off = self.task, self.put_off + 1 if put_off else 0

    def note_snapshot(self) -> None:
        self.snapshots += 1

    def is_news(self, topic: str) -> bool:
        """Say whether this job has yet to be told of a topic, and note that now it has."""
        news = topic not in self._said
        self._said.add(topic)
        return news

    def enter(self, cell: JobCell, may_restart: bool) -> None:
        """Note the cell that snapshots are to go on with, from now until `leave`."""
        self.cell, self.may_restart = cell, may_restart

    def leave(self) -> None:
        self.cell, self.may_restart = None, False

    def begin(self, members: Sequence[RankState], now: float) -> None:
        self.members, self.began_at, self._steps_before = members, now, self.steps
        self._tried_in = None

    def discount(self, seconds: float) -> None:
        """Take time out of the cell's age."""
        if self.began_at is not None:
            self.began_at += seconds

    def note_task(self, task: TaskState) -> None:
        self.task = task
        self.tasks.add(task.cell)

    def note_steps(self, steps: int) -> None:
        self.steps = max(self.steps, steps)

    def begin_check(self, check: Iterator[None]) -> None:
        """Keep the steps that check a restart, in place of any others, for `advance_check`."""
        self._check = check

    def advance_check(self) -> None:
        next(self._check, None)

    def note_visit(self, cell: int) -> None:
        self.visits.append(cell)

    def forget_visits(self, kept: Sequence[int]) -> None:
        """Drop the visits that a snapshot now holds."""
        self.visits = deque((cell for cell in self.visits if cell not in kept), _MAX_VISITS)

    def take_visits(self) -> list[int]:
        """Give the visits so far, which a restore has undone."""
        visits = list(self.visits)
        self.visits.clear()
        return visits

    def note_restart(self) -> None:
        self.restarts += 1

    def rewind(self, steps: int) -> int:
        """Go back to a snapshot's step, and give how many that loses."""
        lost, self.steps = self.steps - steps, steps
        return lost

    def end(self) -> None:
        self.task, self.members, self._check = None, (), iter(())
