"""Runs the user's work once: recovery before it, halts during it, and recovery after."""

from dataclasses import replace
from typing import Any

from nbdist import ranksets
from nbdist.coordinator import events
from nbdist.coordinator.cluster.phases import JobPhase
from nbdist.coordinator.cluster.state import Steps
from nbdist.coordinator.jobs import recovery, syncing
from nbdist.coordinator.jobs.job import Job
from nbdist.coordinator.jobs.supervision import CellSupervisor
from nbdist.diagnostics import recovery_report, wording
from nbdist.diagnostics.explain import Explainer
from nbdist.diagnostics.outcome import Outcome
from nbdist.errors import DistributedError
from nbdist.protocol import requests, tasks
from nbdist.protocol.reports import cell_file
from nbdist.protocol.work import Answer, Work

_STUCK_SECONDS = 1.0


def run(job: Job, spec: requests.Run) -> Steps[dict[int, Any]]:
    """Run the work and give each rank's answer. A fault is recovered from, and then raised."""
    cluster, work = job.cluster, next(iter(spec.work.values()))
    cell, haltable = None, False
    if isinstance(work, tasks.RunCell):
        cell, haltable = work.number, not work.setup and job.visited is None
        if haltable and (spec.restarts or cluster.checkpoints.plan_for_restarts.every):
            spec = replace(spec, work=dict.fromkeys(spec.work, replace(work, kept=True)))
        source = "\n" * (work.first_line - 1) + work.code
        cluster.post(events.RememberSource(cell_file(work.number), source))
    explainer = Explainer(
        cell if cell == job.cell else None,
        spec.notebook_names,
        cluster.options.backend != "none",
        cluster.checkpoints.advice,
        haltable,
        job.is_script,
    )
    yield from syncing.bring_up_to_date(job)
    yield from _prepare(job, list(spec.work), explainer)
    job.move(JobPhase.RUNNING, f"on {ranksets.named(spec.work)}")
    if haltable:
        job.begin_cell()
    outcome = yield from CellSupervisor(job, spec, explainer.notice, haltable).supervise()
    outcome = yield from _through_halts(job, spec, explainer, outcome)
    if rebound := sorted({name for done in outcome.finished.values() for name in done.rebound}):
        job.audience.say(
            f"This visit rebound {wording.quoted(rebound)}, which the job uses. "
            "It goes on with what was assigned."
        )
    if work.traits.program and spec.debuggable:
        cluster.raised = outcome.ended("raised")
    damaged = cluster.aborted or any(report.damaged for report in outcome.reports.values())
    if outcome.failed or (damaged and not any(rank.death_reported for rank in cluster.ranks)):
        job.move(JobPhase.RECOVERING, _trouble(outcome))
        healing = yield from recovery.heal(job, outcome.task, outcome.broken, outcome)
        healing.replaced = outcome.deaths | healing.replaced  # A visit may have replaced them.
        if outcome.failed or healing.replaced:
            raise explainer.error(outcome, healing)
        if messages := list(recovery_report.losses(healing)):
            job.audience.say("\n".join(messages))
    elif work.traits.program:
        yield from recovery.compare_again(job)
    job.keep_results(outcome.frames)
    return {rank: done.value for rank, done in sorted(outcome.finished.items())}


def on_all(job: Job, work: Work[Answer]) -> Steps[dict[int, Answer]]:
    size = len(job.cluster.ranks)
    return run(job, requests.Run(dict.fromkeys(range(size), work), size))


def _through_halts(
    job: Job, spec: requests.Run, explainer: Explainer, outcome: Outcome
) -> Steps[Outcome]:
    """Resume the cell after each halt, and give how it ended in all."""
    cluster, members, cell = job.cluster, job.progress.members, outcome.task
    while any(isinstance(done.value, tasks.Halted) for done in outcome.finished.values()):
        if not outcome.failed:
            yield from _stand(job)
            outcome.deaths = {rank.rank: rank.exit for rank in members if rank.exit}
            outcome.broken = cluster.failure
            if cluster.failed_task is not None or any(rank.busy for rank in members):
                outcome.interrupted = job.take_cancel()
        halted = [r.rank for r in members if r.report.halted == cell and r.exit is None]
        resume = tasks.Resume(abandon=outcome.failed or cluster.failed_task is not None)
        rest = replace(spec, work=dict.fromkeys(halted, resume), directory=None, path=None)
        supervisor = CellSupervisor(job, rest, explainer.notice, haltable=True, cell=cell)
        outcome = _joined(outcome, (yield from supervisor.supervise()))
    return outcome


def _stand(job: Job) -> Steps[None]:
    """Stay halted while there are visitors. The scheduler resumes this only between them."""
    cluster, progress, now = job.cluster, job.progress, job.cluster.clock.monotonic
    job.move(JobPhase.HALTED, f"after {progress.steps} steps")
    since = now()
    yield
    while not (job.has_cancel or cluster.failure or progress.lost_a_member):
        busy = [rank.rank for rank in progress.members if rank.busy]
        if not (job.visitors.are_waiting(job, now()) or busy):
            break
        if not busy:
            since = now()
        elif now() - since > _STUCK_SECONDS:
            stuck = recovery_report.still_busy(busy)
            job.audience.notice(f"The job waits for a visit to end. {stuck}")
        yield
    job.audience.notice("")
    job.move(JobPhase.RUNNING, "its visits are over")
    if cluster.failed_task is not None and not any(r.busy or r.exit for r in progress.members):
        yield from recovery.heal(job, cluster.failed_task, cluster.failure)


def _joined(earlier: Outcome, later: Outcome) -> Outcome:
    ended = {r: f for r, f in earlier.finished.items() if not isinstance(f.value, tasks.Halted)}
    return replace(
        later,
        asked=earlier.asked,
        finished=ended | later.finished,
        verdict=earlier.verdict or later.verdict,
        deaths=earlier.deaths | later.deaths,
        busy=[*earlier.busy, *later.busy],
        interrupted=earlier.interrupted or later.interrupted,
        timeout=earlier.timeout or later.timeout,
    )


def _prepare(job: Job, asked: list[int], explainer: Explainer) -> Steps[None]:
    """Deal with what happened between jobs. A new, empty rank must not pass unnoticed."""
    cluster = job.cluster
    while cluster.awaits_launcher:
        yield
    broken, dead = cluster.failure, [rank for rank in cluster.ranks if rank.exit]
    if not (broken or dead or cluster.failed_task is not None):
        return
    free = all(cluster.ranks[rank].free for rank in asked)
    if dead and free and not broken and all(rank.death_reported for rank in dead):
        return  # The survivors can still work alone.
    job.move(JobPhase.PREPARING, f"the cluster is {cluster.phase}")
    healing = yield from recovery.heal(job, cluster.failed_task or 0, broken)
    reports = {rank.rank: rank.report for rank in cluster.ranks}
    absent = any(not cluster.ranks[rank].connected for rank in asked)
    broken = broken or (healing.problem if absent else None)
    if broken or healing.replaced or healing.interrupted:
        between = Outcome(0, (), {}, {}, reports, broken=broken, interrupted=healing.interrupted)
        error = explainer.error(between, healing)
        error.args = (f"{error}\nThis cell was not run.",)
        raise error
    # The others can still work alone, which lets the user save what they hold.
    if stuck := [rank for rank in healing.busy if rank in asked]:
        sites = {rank: reports[rank].site for rank in stuck}
        rows = [(r, [wording.place(s), wording.source(s)]) for r, s in sites.items() if s]
        lines = ["This cell was not run: an earlier one is still running.", *wording.table(rows)]
        raise DistributedError("\n".join([*lines, recovery_report.still_busy(stuck)]), stuck)
    if messages := list(recovery_report.losses(healing)):
        job.audience.say("\n".join(messages))


def _trouble(outcome: Outcome) -> str:
    if outcome.deaths:
        return f"{ranksets.named(outcome.deaths)} died"
    if outcome.interrupted or outcome.timeout:
        return "it was interrupted"
    if raised := outcome.ended("raised"):
        return f"{ranksets.named(raised)} raised"
    return "the verdict" if outcome.verdict else "a process or a transport has failed"
