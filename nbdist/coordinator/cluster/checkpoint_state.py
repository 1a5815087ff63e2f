"""What the coordinator knows of snapshots. It outlives a restart."""

import secrets
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field

from nbdist.diagnostics import wording
from nbdist.protocol.checkpoints import Buffer, JobCell
from nbdist.protocol.requests import TakeSnapshot

_SHARE = 0.01  # Of the time, for snapshots that no `every` has timed.


@dataclass(frozen=True)
class CheckpointRecord:
    """A snapshot that every rank has committed."""

    buffer: Buffer
    names: Sequence[str]
    built: Collection[str]
    nbytes: int
    time: float
    step: int | None  # The last that had been logged.
    steps: int  # How many the cell that it halted had taken.
    cell: JobCell | None = None  # That which can go on from it.

    def describe(self) -> str:
        step = "" if self.step is None else f", after step {self.step:,}"
        size = f"{wording.size(self.nbytes)} on {wording.counted(self.buffer.size, 'rank')}"
        names = f"{', '.join(self.names)} and " if self.names else ""
        return f"{names}the random state{step} ({size})"


@dataclass(frozen=True)
class Write:
    """A snapshot's way into a folder."""

    record: CheckpointRecord
    folder: str
    awaited: dict[int, int] = field(default_factory=dict)  # Its stage's tickets, by rank.


class CheckpointState:
    """The plan for snapshots, the last one, and its write. Only its own methods change it."""

    def __init__(self, now: Callable[[], float], time: Callable[[], float]) -> None:
        self.run = secrets.token_hex(8)
        self.runs = frozenset([self.run])  # With those whose folders were restored.
        self.plan: TakeSnapshot | None = None
        self.last: CheckpointRecord | None = None
        self.writing: Write | None = None
        self.written: Write | None = None
        self._now, self._time = now, time
        self._serial = 0
        self._tried_at = 0.0
        self._cost = 0.0  # The last one's seconds, in the pause and beside the training.
        self._holders: Collection[str] = ()  # The engines that carry on from `last`.
        self._missed = ""  # Why the last one that was due was not taken.
        self._write_error = ""
        self._unreported = ""  # That error, until a cell has shown it.

    @property
    def memory(self) -> str:
        return f"/dev/shm/nbdist-snapshots-{self.run}"

    @property
    def plan_for_restarts(self) -> TakeSnapshot:
        """The user's plan, or else that of a job which keeps itself with nothing named."""
        return self.plan or TakeSnapshot()

    def is_due(self, began_at: float, may_restart: bool) -> bool:
        """Say whether a cell that began then should be halted for a snapshot."""
        every = self.plan_for_restarts.every
        if self.writing is not None or not (every or may_restart):
            return False
        return self._now() - max(self._tried_at, began_at) >= (every or self._cost / _SHARE)

    def would_lose(self, engines: Collection[str]) -> bool:
        """Say whether some of these processes are new since the last snapshot, and lack it."""
        return self.last is not None and not set(engines) <= set(self._holders)

    def schedule(self, plan: TakeSnapshot) -> None:
        self.plan = plan

    def discard(self) -> None:
        self.plan = self.last = None

    def begin(self, size: int) -> Buffer:
        """Give the place for a new snapshot, which is not the last one's."""
        self._serial, self._tried_at, self._cost = self._serial + 1, self._now(), 0.0
        return Buffer(1 - self.last.buffer.number if self.last else 0, self._serial, size)

    def commit(self, record: CheckpointRecord, engines: Collection[str]) -> None:
        self.last, self._missed = record, ""
        self._holders, self._tried_at = engines, self._now()

    def note_cost(self, seconds: float) -> None:
        self._cost += seconds

    def note_restore(self, run: str, engines: Collection[str]) -> None:
        self.runs |= {run}
        self._holders, self._tried_at = engines, self._now()

    def note_miss(self, why: str) -> bool:
        """Put off a snapshot that was due, and say whether that is news. `why` may be empty."""
        news = bool(why) and not self._missed
        self._tried_at, self._missed = self._now(), self._missed or why
        return news

    def begin_write(self, write: Write) -> None:
        self.writing = write

    def end_write(self, error: str | None) -> None:
        """Note how the write ended. An empty error is one that something else reports."""
        if error is None:
            self.written, self._write_error = self.writing, ""
        elif error and error != self._write_error:
            self._write_error = self._unreported = error
        self.writing = None

    def take_unreported(self) -> str:
        """Give a write's error, once."""
        error, self._unreported = self._unreported, ""
        return error

    def advice(self) -> str:
        if self.last is None:
            return ""
        return (
            f"`%dist restore` sets every rank back to the snapshot of {self._age(self.last)} ago."
        )

    def describe(self) -> list[str]:
        lines = ["No snapshot is kept. Take one with `%dist snapshot NAME…`."]
        if self.last is not None:
            lines = [f"Kept {self._age(self.last)} ago: {self.last.describe()}."]
        lines += self.describe_plan()
        if (written := self.written) is not None:
            lines.append(f"{written.folder} holds that of {self._age(written.record)} ago.")
        if self.writing is not None:
            lines.append("A folder is being written.")
        if self._missed:
            lines.append(f"The last that was due was not taken. {self._missed}")
        if self._write_error:
            lines.append(self._write_error)
        return lines

    def describe_plan(self) -> list[str]:
        lines, plan = [], self.plan
        if plan is not None and plan.every is not None:
            every = wording.duration(plan.every)
            lines.append(f"Another is taken every {every} while a cell trains.")
        if plan is not None and plan.folder is not None:
            lines.append(f"{'Each' if plan.every else 'It'} is written to {plan.folder} as well.")
        return lines

    def _age(self, record: CheckpointRecord) -> str:
        return wording.duration(self._time() - record.time)
