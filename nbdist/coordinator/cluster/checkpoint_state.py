"""What the coordinator knows of snapshots. It outlives a restart."""

import pickle
import secrets
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

from nbdist.coordinator.cluster.runs import Bookmark
from nbdist.diagnostics import wording
from nbdist.protocol.checkpoints import Buffer, Health, JobCell, StoredCell
from nbdist.protocol.requests import TakeSnapshot
from nbdist.ranksets import BadOption

_SHARE = 0.01  # Of the time, for snapshots that no `every` has timed.
_GROWTH = 100  # Weights that grow so many times over, from at least 1, may have diverged.
_SOUND = Health()
_UNLOGGED = Bookmark()


@dataclass(frozen=True)
class CheckpointRecord:
    """A snapshot that every rank has taken."""

    buffer: Buffer
    names: Sequence[str]
    built: Collection[str]
    nbytes: int
    time: float
    step: int | None  # The last that had been logged.
    steps: int  # How many the cell that it halted had taken.
    cell: JobCell | None = None  # That which can go on from it.
    run: str = ""  # Snapshots of one run carry on from each other.
    setup: Sequence[StoredCell] = ()
    trained: int = 0  # Its run's steps, as far as this coordinator has seen.
    health: Health = _SOUND
    best: Health = _SOUND  # The least of each figure in its run.
    bookmark: Bookmark = _UNLOGGED  # Where the metrics stood.

    @property
    def suspect(self) -> bool:
        """Whether its run seems to have gone wrong."""
        peak, nans = self.health
        return not peak < _GROWTH * max(1.0, self.best.peak) or nans > self.best.nans

    def describe(self) -> str:
        step = "" if self.step is None else f", after step {self.step:,}"
        size = f"{wording.size(self.nbytes)} on {wording.counted(self.buffer.size, 'rank')}"
        names = f"{', '.join(self.names)} and " if self.names else ""
        return f"{names}the random state{step} ({size})"


@dataclass(frozen=True)
class Write:
    """A snapshot's way into a folder. With no folder, it is being sealed."""

    record: CheckpointRecord
    folder: str = ""
    awaited: dict[int, int] = field(default_factory=dict)  # Its stage's tickets, by rank.


class CheckpointState:
    """The plan for snapshots, those that are kept, and their write. Only its methods change it."""

    def __init__(self, now: Callable[[], float], time: Callable[[], float]) -> None:
        self.token = secrets.token_hex(8)  # It sets this cluster's parts apart in a folder.
        self.memory = f"nbdist-snapshots-{self.token}"  # Each host's keeper.
        self.plan: TakeSnapshot | None = None
        self.kept: list[CheckpointRecord] = []  # In memory, newest first.
        self.writing: Write | None = None
        self.written: Write | None = None
        self.run_under_way = ""  # That of a job which has been kept or restored, until it ends.
        self.spared = False  # The cluster ends unasked, and leaves its snapshots to the next.
        self._now, self._time = now, time
        self._serial = 0
        self._tried_at = 0.0
        self._cost = 0.0  # The last one's seconds, in the pause and beside the training.
        self._steps = 0  # Those of ended jobs, less those that a snapshot has counted.
        self._trained: dict[str, int] = {}  # Each run's steps.
        self._holders: Collection[str] = ()  # The engines that carry on from `last`.
        self._missed = ""  # Why the last one that was due was not taken.
        self._write_error = ""
        self._unreported = ""  # That error, until a cell has shown it.

    @property
    def last(self) -> CheckpointRecord | None:
        return self.kept[0] if self.kept else None

    @property
    def plan_for_restarts(self) -> TakeSnapshot:
        """The user's plan, or else that of a job which keeps itself with nothing named."""
        return self.plan or TakeSnapshot()

    def record(self, back: int) -> CheckpointRecord:
        """Give the snapshot that many before the last."""
        if back >= len(self.kept):
            raise BadOption(
                f"--back {back}: memory holds {wording.counted(len(self.kept), 'snapshot')}. "
                "`%dist snapshot` lists them, and a folder may have more: add --dir."
            )
        return self.kept[back]

    def replaceable_by(self, run: str) -> set[str]:
        """Give the runs whose snapshot this one's may replace in a folder."""
        return {run, *(each for each, steps in self._trained.items() if not steps)}

    def is_due(self, began_at: float, may_restart: bool) -> bool:
        """Say whether a cell that began then, and has trained, is owed a snapshot."""
        every = self.plan_for_restarts.every
        if self.writing is not None or not (every or may_restart):
            return False
        since = self._tried_at if every else max(self._tried_at, began_at)
        return self._now() - since >= (every or self._cost / _SHARE)

    def has_trained(self, steps: int) -> bool:
        """Say whether any step has been taken since the last snapshot, with the job's `steps`."""
        return self._steps + steps > 0

    def would_lose(self, engines: Collection[str]) -> bool:
        """Say whether some of these processes are new since the last snapshot, and lack it."""
        return self.last is not None and not set(engines) <= set(self._holders)

    def schedule(self, plan: TakeSnapshot) -> None:
        self.plan = plan

    def discard(self) -> None:
        self.plan, self.kept, self.written = None, [], None

    def begin(self, size: int) -> Buffer:
        """Number a new snapshot. It takes the room of all but the last and those that guard it."""
        self._serial, self._tried_at, self._cost = self._serial + 1, self._now(), 0.0
        if self.kept:
            last, *earlier = self.kept
            own = [r for r in earlier if r.run == last.run and last.suspect and not r.suspect]
            others = [r for r in earlier if r.run != last.run and r.trained > last.trained]
            others = [r for r in others if self.written is None or self.written.record != r]
            self.kept = [r for r in self.kept if r in (last, *own[:1], *others[:1])]
        return Buffer(self._serial, size)

    def commit(
        self, record: CheckpointRecord, engines: Collection[str], steps: int
    ) -> CheckpointRecord:
        """Make it the last, `steps` on from the one before. Gives it with its run's figures."""
        before = next((each.best for each in self.kept if each.run == record.run), record.health)
        best = Health(min(before.peak, record.health.peak), min(before.nans, record.health.nans))
        trained = self._trained[record.run] = self._trained.get(record.run, 0) + steps
        self.kept.insert(0, record := replace(record, trained=trained, best=best))
        self._holders, self._tried_at, self._missed = engines, self._now(), ""
        return record

    def take_steps(self, steps: int) -> int:
        """Give the steps since this was last called, with the `steps` of the job that runs."""
        taken, self._steps = max(0, self._steps + steps), -steps
        return taken

    def carry_on(self, run: str) -> None:
        """Have this job's later snapshots belong to a run, whatever models it goes on to build."""
        self.run_under_way = run

    def end_job(self, steps: int) -> None:
        self._steps, self.run_under_way = self._steps + steps, ""

    def note_cost(self, seconds: float) -> None:
        self._cost += seconds

    def note_restore(self, run: str, engines: Collection[str]) -> None:
        self._trained.setdefault(run, 1)  # Another cluster's is never taken for untrained.
        self._holders, self._tried_at, self.run_under_way = engines, self._now(), run

    def note_miss(self, why: str) -> bool:
        """Put off a snapshot that was due, and say whether that is news. `why` may be empty."""
        news = bool(why) and not self._missed
        self._tried_at, self._missed = self._now(), self._missed or why
        return news

    def begin_write(self, write: Write) -> None:
        self.writing = write

    def end_seal(self) -> None:
        self.writing = None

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

    def spare(self) -> None:
        self.spared = bool(self.kept)

    def bequest(self) -> bytes:
        """Give what a successor needs to restore, if this coordinator is killed or cannot go on."""
        return pickle.dumps((self.kept, self.written))

    def inherit(self, memory: str, bequest: bytes) -> None:
        self.memory = memory
        with suppress(Exception):  # Another version of nbdist may have left it.
            self.kept, self.written = pickle.loads(bequest)
        self._serial = max((each.buffer.serial for each in self.kept), default=0)
        self._trained = {each.run: each.trained for each in reversed(self.kept)}

    def advice(self) -> str:
        if self.last is None:
            return ""
        back = f"`%dist restore` sets every rank back to the snapshot of {self._age(self.last)} ago"
        return f"{back}, and `%dist resume` goes on from it." if self.last.cell else f"{back}."

    def describe(self) -> list[str]:
        lines = []
        for back, record in enumerate(self.kept):
            how = f" `%dist restore --back {back}` puts it back." if back else ""
            doubt = " It holds new NaN, or weights that have blown up." if record.suspect else ""
            lines.append(f"Kept {self._age(record)} ago: {record.describe()}.{doubt}{how}")
        lines = lines or ["No snapshot is kept. Take one with `%dist snapshot NAME…`."]
        lines += self.describe_plan()
        if (written := self.written) is not None:
            lines.append(f"{written.folder} holds that of {self._age(written.record)} ago.")
        if self.writing is not None:
            lines.append(f"A {'folder' if self.writing.folder else 'snapshot'} is being written.")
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
