"""A job: one client's request that needs the ranks to itself."""

from collections.abc import Mapping
from typing import Protocol

from nbdist import ranksets
from nbdist.coordinator.cluster.phases import JOB_TRANSITIONS, JobPhase
from nbdist.coordinator.cluster.state import ClusterState
from nbdist.coordinator.jobs.audience import Audience, Follower
from nbdist.coordinator.jobs.progress import Progress
from nbdist.diagnostics.mistakes import Judge
from nbdist.protocol import requests
from nbdist.protocol.mistakes import Observed, Replica
from nbdist.protocol.status import JobStatus
from nbdist.protocol.tasks import is_scripts
from nbdist.protocol.work import Frames, Work

ON_ANOTHER_NODE = "Ctrl-C on another node"
_SAME_PRESS_SECONDS = 1.0
_ENDS = (JobPhase.SUCCEEDED, JobPhase.FAILED, JobPhase.CANCELLED)


class Visitors(Protocol):
    """The jobs that want a running cell halted."""

    def are_waiting(self, job: "Job", since: float) -> bool:
        """Say whether there are any. The cell has been able to reach a safe point `since` then."""

    def turn_away(self, job: "Job", obstacle: str) -> None:
        """Refuse them all, since the cell cannot be halted."""


class Job:
    """A job's request and phase. Only its own methods change it, on the coordinator's thread.

    It ends exactly once, and each follower then gets one `Done`.
    """

    def __init__(
        self,
        cluster: ClusterState,
        visitors: Visitors,
        number: int,
        submit: requests.Submit,
        submitter: Follower | None = None,
        frames: Frames = (),
    ) -> None:
        self.cluster, self.visitors, self.submitter = cluster, visitors, submitter
        self.spec = spec = submit.spec
        self.work: Work[object] | None = None  # What its first rank does, if the client chose it.
        if isinstance(spec, requests.Run | requests.Query):
            self.work = next(iter(spec.work.values()), None)
        self.background = isinstance(spec, requests.Run) and spec.background
        # It is the job of `nbdist run`, or a notebook's `resume` of that.
        resumed = cluster.trained.cell if isinstance(spec, requests.Run) and spec.resume else None
        self.is_script = bool(
            (resumed and resumed.command) or (self.work and is_scripts(self.work))
        )
        self.transaction = None
        if submitter and submit.transaction:
            self.transaction = submitter[0], submit.transaction
        self.label = f"job {number} ({type(self.work or spec).__name__})"
        self.phase = JobPhase.QUEUED
        self.queued_at = self.ended_at = cluster.clock.monotonic()
        self.cell: int | None = None
        self.visited: Job | None = None  # The job at whose safe point it runs.
        self.error: requests.JobError | None = None
        self.refusal: Exception | None = None  # Why the coordinator itself has stopped it.
        self.audience = Audience(cluster.post, submitter, self.background)
        self.progress = Progress()
        self._judge = Judge()
        self._frames = frames
        self._results: Mapping[int, Frames] = {}
        self._cancels = self._cancels_taken = 0
        self._cancelled_elsewhere_at = float("-inf")
        self._record("new", "submitted" if submitter else "the coordinator's own")

    @property
    def ended(self) -> bool:
        return self.phase in _ENDS

    @property
    def is_program(self) -> bool:
        """Whether it runs a cell or a function of the user's."""
        return self.work is not None and self.work.traits.program

    @property
    def noun(self) -> str:
        return "script" if self.is_script else "cell"

    @property
    def resumable(self) -> int | None:
        """The task in which its cell began, while it would resume that after a halt."""
        task = self.progress.task
        return task.cell if task and self.phase in (JobPhase.RUNNING, JobPhase.HALTED) else None

    @property
    def cancelled(self) -> bool:
        """Whether it has ever been asked to stop."""
        return self._cancels > 0

    @property
    def has_cancel(self) -> bool:
        return self._cancels > self._cancels_taken

    def cancel(self, cause: str) -> None:
        now = self.cluster.clock.monotonic()
        if now - self._cancelled_elsewhere_at < _SAME_PRESS_SECONDS:  # srun passes it to each node.
            return
        if cause == ON_ANOTHER_NODE:
            self._cancelled_elsewhere_at = now
        self._cancels += 1
        self.cluster.record(self.label, "asked to stop", cause)

    def refuse(self, error: Exception) -> None:
        """Stop it as a cancel would, and have it end with this error."""
        self.refusal = error
        self.cancel("it could not be resumed")

    def take_cancel(self) -> bool:
        """Say whether it was asked to stop since this was last called."""
        asked, self._cancels_taken = self.has_cancel, self._cancels
        return asked

    def move(self, phase: JobPhase, cause: str) -> None:
        if phase is not self.phase:
            assert (self.phase, phase) in JOB_TRANSITIONS, (self.phase, phase)
            old, self.phase = self.phase, phase
            self._record(old, cause)

    def visit(self, other: "Job") -> None:
        self.visited = other

    def name_cell(self, number: int) -> None:
        self.cell, self.label = number, "the script" if self.is_script else f"cell {number}"

    def begin_cell(self) -> None:
        """Note that its cell starts from the top, which lets a background job's client go on."""
        if self.background and self.progress.began_at is None:
            self.audience.tell(requests.Accepted(self.cell or 0))
        members = [rank for rank in self.cluster.ranks if rank.exit is None]
        self.progress.begin(members, self.cluster.clock.monotonic())

    def judge(self, rank: int, observed: Observed) -> None:
        """Warn of what an observation shows. Recovery names the replicas that a fault parted."""
        if self.cluster.disagreement is not None and isinstance(observed.observation, Replica):
            return
        for text, site, action in self._judge.add(rank, observed):
            if action != "ignore":
                self.audience.keep(requests.Warned(text, site, action == "error"))

    def take_frames(self) -> Frames:
        """Give the bulk data that came with the request, once."""
        frames, self._frames = self._frames, ()
        return frames

    def keep_results(self, frames: Mapping[int, Frames]) -> None:
        """Hold each rank's bulk data, for the submitter."""
        self._results = frames

    def end(self, value: object, error: BaseException | None = None, last: bool = False) -> None:
        """Tell every follower how it ended. `last` says that the cluster ends with it."""
        audience = self.audience
        audience.notice("")
        self.ended_at = self.cluster.clock.monotonic()
        if error is None:
            self.move(JobPhase.SUCCEEDED, "it has ended")
        else:
            self.error = requests.JobError.of(error)
            at_fault = f" at {ranksets.named(self.error.ranks)}" if self.error.ranks else ""
            phase = JobPhase.CANCELLED if isinstance(error, KeyboardInterrupt) else JobPhase.FAILED
            self.move(phase, self.error.kind + at_fault)
        counts = {rank: len(frames) for rank, frames in self._results.items()}
        frames = [frame for own in self._results.values() for frame in own]
        for whom in list(audience.followers):
            if whom == self.submitter:
                audience.dismiss(whom, requests.Done(value, self.error, counts, last), frames)
            else:
                audience.dismiss(whom, requests.Done(self.status(), self.error))
        self.progress.end()
        self._judge = Judge()
        self.visited, self._frames, self._results = None, (), {}  # It may be kept for its output.

    def break_off(self, error: BaseException) -> None:
        """End it with as little code as can be, after a bug that `end` might meet again."""
        self.phase, self.error = JobPhase.FAILED, requests.JobError.of(error)
        for whom in list(self.audience.followers):
            self.audience.dismiss(whom, requests.Done(error=self.error))

    def status(self) -> JobStatus:
        progress = self.progress
        running = progress.task is not None and progress.task is self.cluster.task
        prompts = progress.task.prompts if progress.task and running else {}
        return JobStatus(
            self.label,
            self.phase.value,
            self.cell,
            self.error.kind if self.error else "",
            [(rank, own[0].text) for rank, own in sorted(prompts.items())],
            self.background,
            progress.steps,
            progress.restarts,
        )

    def _record(self, old: str, cause: str) -> None:
        small = self.submitter is None or (self.work is not None and not self.is_program)
        uneventful = self.phase in (JobPhase.RUNNING, JobPhase.SUCCEEDED)
        halting = JobPhase.HALTED in (old, self.phase) and not self.ended
        routine = self.phase is JobPhase.QUEUED or halting or (small and uneventful)
        self.cluster.record(self.label, f"{old} → {self.phase}", cause, routine)
