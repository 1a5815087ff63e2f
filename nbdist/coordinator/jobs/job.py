"""A job: one client's request that needs the ranks to itself."""

from collections import deque
from collections.abc import Sequence
from typing import Any

from nbdist import ranksets
from nbdist.coordinator import events
from nbdist.coordinator.cluster.phases import JOB_TRANSITIONS, JobPhase
from nbdist.coordinator.cluster.records import RankState
from nbdist.coordinator.cluster.state import ClusterState
from nbdist.protocol import requests, tasks
from nbdist.protocol.status import JobStatus

Follower = tuple[str, int]  # A client, and the ticket under which it hears of the job.

_MAX_VISITS = 20
_ENDS = (JobPhase.SUCCEEDED, JobPhase.FAILED, JobPhase.CANCELLED)


class Job:
    """A job's phase, and who hears of it. The coordinator's thread owns it.

    It ends exactly once, and each follower then gets one `Done`. It outlives its followers.
    """

    def __init__(
        self,
        cluster: ClusterState,
        number: int,
        submit: requests.Submit,
        submitter: Follower | None,
        frames: Sequence[Any] = (),
    ) -> None:
        self.cluster = cluster
        self.spec: Any = submit.spec
        self.frames = frames
        self.submitter = submitter
        self.followers: list[Follower] = [submitter] if submitter else []
        self.transaction = (
            (submitter[0], submit.transaction) if submitter and submit.transaction else None
        )
        self.work = type(next(iter(getattr(self.spec, "work", {}).values()), self.spec))
        self.label = f"job {number} ({self.work.__name__})"
        self.phase = JobPhase.QUEUED
        self.queued_at = self.ended_at = cluster.clock.monotonic()
        self.cell: int | None = None
        self.background: bool = getattr(self.spec, "background", False)
        self.tasks: set[int] = set()  # Those whose output is its own.
        self.task: int | None = None  # That which runs the user's work now.
        self.accepted = False  # Its cell has begun.
        self.members: list[RankState] = []  # The processes that there were then,
        self.began_at = 0.0  # and when that was. A restart begins it again.
        self.steps = self.steps_before = self.restarts = 0
        self.visiting: Job | None = None
        self.visits: deque[int] = deque(maxlen=_MAX_VISITS)  # Cells since the last snapshot.
        self.charted: requests.Charted | None = None  # Set once it has logged a number.
        self.pausable = False  # What it runs now is a cell that may be paused.
        self.pause_wanted = False
        self.cannot_pause: str | None = None  # What the last attempt found.
        self.waiters: set[Follower] = set()  # Followers whose stop button ends only their waiting.
        self.error: requests.JobError | None = None
        self.results: dict[int, list[Any]] = {}  # Frames for the submitter, by rank.
        self.messages: list[str] = []
        self.asked: tuple[Follower, int] | None = None  # Who has a prompt, and which rank's it is.
        self.answer: requests.Input | None = None
        self.cancelled = False  # It has been asked to stop, at some time.
        self._notice = ""
        self._cancels = 0
        self._record("new", "submitted" if submitter else "the coordinator's own")

    @property
    def ended(self) -> bool:
        return self.phase in _ENDS

    @property
    def runs_users_code(self) -> bool:
        return self.work in (tasks.RunCell, tasks.CallFunction)

    def move(self, phase: JobPhase, cause: str) -> None:
        if phase is not self.phase:
            assert (self.phase, phase) in JOB_TRANSITIONS, (self.phase, phase)
            old, self.phase = self.phase, phase
            self._record(old, cause)

    def begin_cell(self) -> None:
        self.began_at, self.steps_before = self.cluster.clock.monotonic(), self.steps
        if self.background and not self.accepted:
            self.tell(requests.Accepted(self.cell or 0))
        self.accepted = True

    def has_logged(self) -> None:
        if self.charted is None:
            self.charted = requests.Charted(self.cluster.metrics.run_id)
            self.tell(self.charted)

    def cancel(self, cause: str) -> None:
        self.cancelled, self._cancels = True, self._cancels + 1
        self.cluster.record(self.label, "asked to stop", cause)

    @property
    def has_cancel(self) -> bool:
        return self._cancels > 0

    @property
    def prompted(self) -> list[Follower]:
        """Those that can answer a prompt. A background job's submitter has moved on."""
        return [whom for whom in self.followers if not (self.background and whom == self.submitter)]

    def take_cancel(self) -> bool:
        """Whether it was asked to stop since this was last called."""
        cancels, self._cancels = self._cancels, 0
        return cancels > 0

    def tell(self, message: Any) -> None:
        self.cluster.commands += [events.ToClient(*whom, message) for whom in self.followers]

    def notice(self, text: str) -> None:
        if text != self._notice:
            self._notice = text
            self.tell(requests.Notice(text))

    def say(self, text: str) -> None:
        self.messages.append(text)
        self.tell(requests.Message(text))

    def follow(self, follower: Follower) -> None:
        self.followers.append(follower)
        self.cluster.commands.append(events.ToClient(*follower, requests.Notice(self._notice)))
        if self.charted is not None:
            self.cluster.commands.append(events.ToClient(*follower, self.charted))

    def forget(self, client: str) -> None:
        for whom in [whom for whom in self.followers if whom[0] == client]:
            self._unfollow(whom)

    def dismiss(self, whom: Follower) -> None:
        """It has stopped waiting, and the job goes on."""
        self._unfollow(whom)
        self.cluster.commands.append(events.ToClient(*whom, requests.Done(self.status())))

    def _unfollow(self, whom: Follower) -> None:
        self.followers.remove(whom)
        self.waiters.discard(whom)
        if self.asked is not None and self.asked[0] == whom and self.answer is None:
            self.asked = None

    def end(self, value: Any, error: BaseException | None = None, last: bool = False) -> None:
        self.notice("")
        self.ended_at = self.cluster.clock.monotonic()
        if error is None:
            self.move(JobPhase.SUCCEEDED, "it has ended")
        else:
            self.error = requests.JobError.of(error)
            at_fault = f" at {ranksets.named(self.error.ranks)}" if self.error.ranks else ""
            stopped = isinstance(error, KeyboardInterrupt)
            self.move(
                JobPhase.CANCELLED if stopped else JobPhase.FAILED, self.error.kind + at_fault
            )
        counts = {rank: len(frames) for rank, frames in self.results.items()}
        frames = [frame for own in self.results.values() for frame in own]
        for whom in self.followers:
            if whom == self.submitter:
                done = events.ToClient(
                    *whom, requests.Done(value, self.error, counts, last), frames
                )
            else:
                done = events.ToClient(*whom, requests.Done(self.status(), self.error))
            self.cluster.commands.append(done)
        self.members, self.visiting = [], None
        self.spec, self.frames, self.results = None, (), {}  # It may be kept for its output.

    def status(self) -> JobStatus:
        task = self.cluster.task
        prompts = task.prompts.items() if task is not None and task.id == self.task else ()
        waiting = [(rank, own[0].text) for rank, own in sorted(prompts)]
        error = self.error.kind if self.error else ""
        progress = self.background, self.steps, self.restarts
        return JobStatus(self.label, self.phase.value, self.cell, error, waiting, *progress)

    def _record(self, old: str, cause: str) -> None:
        small = isinstance(self.spec, requests.Run | requests.Query) and not self.runs_users_code
        small |= self.submitter is None
        uneventful = self.phase in (JobPhase.RUNNING, JobPhase.SUCCEEDED)
        pausing = JobPhase.PAUSED in (old, self.phase) and not self.ended
        routine = self.phase is JobPhase.QUEUED or pausing or (small and uneventful)
        self.cluster.record(self.label, f"{old} → {self.phase}", cause, routine)
