"""Ends a cluster: on request, for want of use, or on a signal. It saves what it can first."""

import itertools
import signal
from collections.abc import Mapping

from nbdist.coordinator import events
from nbdist.coordinator.checkpoints import last, writing
from nbdist.coordinator.cluster.phases import ClusterPhase, DeploymentPhase, JobPhase
from nbdist.coordinator.cluster.state import ClusterState, Steps
from nbdist.coordinator.jobs import lifecycle
from nbdist.coordinator.scheduler import ENDING, Ending, Scheduler
from nbdist.diagnostics import wording
from nbdist.errors import DistributedError
from nbdist.protocol import control, requests, tasks
from nbdist.protocol.status import Result

COORDINATOR, OWNER = "the coordinator", "its owner"
_UNUSED_SECONDS = 30.0  # For the client that started this process to start the ranks.
_TOGETHER_SECONDS = 0.2  # Signals to every process come within this time of each other.
_SAFE_POINT_SECONDS = control.GRACE_SECONDS / 2  # The rest is for writing an earlier snapshot.
_ORPHANED = "the process that started it has ended"


class Shutdown:
    """Decides when the cluster ends, and leads it there, in steps beside the jobs.

    A process that is sent SIGTERM ends as it would have, but only after a last snapshot and the
    user's own handlers, or else at the end of its grace.
    """

    def __init__(
        self, cluster: ClusterState, scheduler: Scheduler, clients: Mapping[str, float], name: str
    ) -> None:
        self.reprieve = ""  # Why the idle timeout has not ended it.
        self._cluster, self._scheduler = cluster, scheduler
        self._clients, self._name = clients, name
        self._now = cluster.clock.monotonic
        self._attended_at = self._now()
        self._idling_out = False
        self._signalled: set[str] = set()  # Ranks, agents, COORDINATOR or OWNER, during a grace.
        self._during: int | None = None  # The cell that ran when that grace began.
        self._spare: str | OSError = ""  # The folder for a result, or why there is none.
        self._advice = ""  # Where its state is.
        self._signal = signal.SIGTERM  # That which began the grace.

    @property
    def _cause(self) -> str:
        return f"a {self._signal.name}"

    def stop(self, cause: str, failed: Ending | None = None) -> None:
        """End it now, with whatever it holds. A write that has begun is waited for."""
        cluster = self._cluster
        if cluster.phase in ENDING:
            return
        cluster.move(ClusterPhase.STOPPING, cause)
        stopped = DistributedError(f"The ranks were stopped. {self._advice}".strip())
        why = str(failed[1]) if failed else f"The job was stopped: {cause}. {self._advice}".strip()
        cluster.farewell = cluster.farewell or requests.Farewell(1, why)
        ending = [failed] if failed else []
        ending += [(job, stopped) for job in self._scheduler.clear()]
        cluster.side_steps.append(self._shut_down(cause, ending))

    def _shut_down(self, cause: str, jobs: list[Ending]) -> Steps[None]:
        cluster, began = self._cluster, self._now()
        while not writing.is_over_or_stuck(cluster, began):
            yield
        yield from lifecycle.shut_down(cluster, "the cluster stops", last=cluster.farewell)
        cluster.move(ClusterPhase.STOPPED, "its processes have ended")
        cluster.post(events.Exit(cluster.checkpoints.memory))
        for job, error in jobs:
            job.end(None, error, last=True)
        reason = f"{cause}. {self._advice}".rstrip(". ")
        for client in self._clients:
            cluster.post(events.ToClient(client, 0, requests.Ended(reason)))

    # For want of use.

    def note_departure(self) -> None:
        self._attended_at = self._now()

    def end_if_unwanted(self) -> None:
        cluster, scheduler = self._cluster, self._scheduler
        if self._clients or scheduler.busy or self._idling_out or cluster.phase in ENDING:
            return
        limit = cluster.idle_timeout
        unwanted = self._now() - max(scheduler.worked_at, self._attended_at)
        if cluster.phase is ClusterPhase.NEW and unwanted > _UNUSED_SECONDS:
            self.stop("nobody started its ranks")
        elif limit is not None and unwanted > limit:
            self._idling_out = True
            cause = f"it had no client and no job for {wording.duration(limit)}"
            cluster.side_steps.append(self._idle_out(cause))

    def _idle_out(self, cause: str) -> Steps[None]:
        cluster, attended_at = self._cluster, self._attended_at
        try:
            problem = yield from self._save(spare=True, until=float("inf"))
            self.reprieve = ""
            if self._clients or self._attended_at != attended_at:
                return
            if last.unwritten(cluster):
                self.reprieve = f"It could not write its state, so it has not idled out. {problem}"
                cluster.record("cluster", "kept", "its state could not be written")
            else:
                self._note(cause)
                self.stop(cause)
        finally:
            self._idling_out, self._attended_at = False, self._now()

    # On a signal.

    def on_signal(self, who: str, number: int = signal.SIGTERM) -> None:
        """Begin a grace for a process that is to end, or add it to the one that has begun."""
        # A restart signals the old agent, whose name the new one takes.
        by_us = self._cluster.deployment.phase is not DeploymentPhase.RUNNING
        if self._cluster.phase in ENDING or (by_us and who not in (COORDINATOR, OWNER)):
            return self._let_go({who})
        if not self._signalled:
            self._signal, self._cluster.was_signalled = signal.Signals(number), True
            self._cluster.record("cluster", "grace", _ORPHANED if who == OWNER else self._cause)
            self._during = self._scheduler.job.cell if self._scheduler.job else None
            self._cluster.side_steps.append(self._grace())
        self._signalled.add(who)

    def _grace(self) -> Steps[None]:
        cluster, began = self._cluster, self._now()
        try:
            waiting = [self._save_on_signal(began), self._let_handlers_run(began)]
            if cluster.options.script:  # Its snapshot must not hold what a handler has set.
                waiting = [(None for _ in itertools.chain(*waiting))]
            while waiting := [steps for steps in waiting if next(steps, True) is None]:
                if self._now() - began > control.GRACE_SECONDS or cluster.phase in ENDING:
                    break
                yield
        finally:
            signalled, self._signalled, self._during = self._signalled, set(), None
            if signalled & {COORDINATOR, OWNER}:
                self.stop(self._cause if COORDINATOR in signalled else _ORPHANED)
            else:
                self._let_go(signalled)
            if cluster.phase not in ENDING:
                self._advice = ""

    def _save_on_signal(self, began: float) -> Steps[None]:
        cluster, job = self._cluster, self._scheduler.job
        while self._signalled == {OWNER} and job and job.progress.may_restart:
            if self._now() - began > _TOGETHER_SECONDS:
                break
            yield
        wanted = cluster.idle_timeout is not None or bool(job and job.progress.may_restart)
        spare = wanted and self._signalled != {OWNER}
        if not (spare or last.folder_of(cluster)):
            return
        problem = yield from self._save(spare, until=began + _SAFE_POINT_SECONDS)
        self._note(_ORPHANED if self._signalled == {OWNER} else self._cause)
        if job is not None and not job.ended and (problem or self._advice):
            last_one = f"could not be written. {problem}" if problem else "was written."
            text = f"After {self._cause}, the job's last snapshot {last_one} {self._advice}"
            job.audience.say(text.strip())

    def _let_handlers_run(self, began: float) -> Steps[None]:
        """Pass the signal on, as torchrun does, and wait for the ranks that have a handler."""
        cluster, scheduler = self._cluster, self._scheduler

        def handlers() -> list[int]:
            return [
                r.rank for r in cluster.ranks if self._signal in r.report.handles and not r.exit
            ]

        if self._signalled <= {COORDINATOR, OWNER} and not handlers():
            return
        while self._now() - began < _TOGETHER_SECONDS:
            yield
        if not handlers() or not self._signalled & {COORDINATOR, *cluster.deployment.heard_at}:
            return
        cluster.tell(control.PassOn(self._signal), handlers())
        while scheduler.busy:  # A handler may only set a flag, for the loop to see.
            yield
        work = dict.fromkeys(handlers(), tasks.LookUp([]))  # It follows an idle rank's handler.
        query = scheduler.queue.add_first(requests.Query(work, control.GRACE_SECONDS))
        while not query.ended:
            yield

    def _let_go(self, signalled: set[str]) -> None:
        hosts = signalled & self._cluster.deployment.heard_at.keys()
        for who in (hosts or signalled) - {COORDINATOR, OWNER}:  # A host ends its own ranks.
            self._cluster.post(events.ToHost(who, control.Leave()))

    # The last snapshot.

    def _save(self, spare: bool, until: float) -> Steps[str]:
        """Write what only the cluster holds, and give what went wrong, if anything did.

        That goes to the user's folder, or failing that to a `spare` one. A safe point that has not
        come by `until` is not waited for.
        """
        cluster, problem, taken = self._cluster, "", False
        if not last.unwritten(cluster):
            return ""
        for own in (True, False) if spare else (True,):
            folder = last.folder_of(cluster) if own else (yield from self._spare_folder())
            if isinstance(folder, OSError):
                return f"{problem} {folder}.".strip()
            if folder is None:
                continue
            # One that is refused as worse than the last, as for a NaN, may still go beside it.
            for insist in (False,) if own else (False, True):
                if not taken and (not insist or last.is_whole(cluster)):
                    problem = yield from self._take(folder, insist, until)
                    taken = not problem
                if not (yield from last.write_kept(cluster, folder)):
                    problem = last.failure(cluster) or problem or "A rank has ended."
                elif taken:
                    return ""
        return problem

    def _take(self, folder: str, insist: bool, until: float) -> Steps[str]:
        scheduler = self._scheduler
        if self._cluster.phase in ENDING:
            return "The ranks were stopped."
        job = scheduler.queue.add_first(requests.LastSnapshot(folder, insist, self._during))
        while not job.ended and self._cluster.phase not in ENDING:
            if job.phase is JobPhase.QUEUED and self._now() > until and job in scheduler.queue:
                scheduler.queue.withdraw(job, DistributedError("No safe point came in time."))
            yield
        return job.error.text if job.error else ""

    def _spare_folder(self) -> Steps[str | OSError]:
        ticket = self._cluster.new_ticket()
        self._cluster.post(events.PrepareResult(ticket, self._cluster.checkpoints.token))
        (self._spare,) = yield from self._cluster.answers([ticket], float("inf"))
        return self._spare

    def _note(self, cause: str) -> None:
        """Leave word of where the state is, for whoever comes looking for this cluster."""
        state = self._cluster.checkpoints
        if (written := state.written) is not None:
            record, now = written.record, self._cluster.clock.time()
            facts = record.buffer.size, cause, bool(record.cell), written.folder == self._spare
            result = Result(self._name, written.folder, now, *facts)
            self._advice = result.advice()
            self._cluster.post(events.NoteResult(state.token, result))
