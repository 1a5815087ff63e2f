"""The job of `nbdist run`: a script is read, run or resumed as a cell is, and then exits."""

from contextlib import suppress
from dataclasses import replace

from nbdist import ranksets
from nbdist.coordinator.checkpoints import last, restoring, resuming, snapshots
from nbdist.coordinator.cluster.state import Steps
from nbdist.coordinator.jobs import cells
from nbdist.coordinator.jobs.job import Job
from nbdist.errors import DistributedError
from nbdist.protocol import control, requests, tasks
from nbdist.protocol.scripts import Script
from nbdist.ranksets import BadOption


def run(job: Job, spec: requests.Run, work: tasks.RunCell, script: Script) -> Steps[None]:
    """Run the script that the ranks were started for, or go on with it from its folder."""
    job.cluster.was_signalled = False
    if spec.resume is None:
        found = yield from _read(job)
        if found.finished is not None:
            return _note_finished(job, script, found.finished)
        if script.folder is not None:
            plan = requests.TakeSnapshot(every=script.every, folder=script.folder)
            job.cluster.checkpoints.schedule(plan)
        if found.has_snapshot:
            spec = replace(spec, resume=requests.Restore(script.folder))
        work = replace(work, code=found.source)
    try:
        yield from resuming.run(job, replace(spec, work=dict.fromkeys(spec.work, work)), work)
    except (DistributedError, KeyboardInterrupt, BadOption) as error:
        job.progress.leave()
        stopped = isinstance(error, KeyboardInterrupt) and not job.refusal
        job.audience.tell(requests.Failing(requests.JobError.of(job.refusal or error)))
        if stopped and script.folder is not None:
            yield from last.after_stop(job)
        stays = script.stays_open and (stopped or script.attempt == script.max_attempt)
        with suppress(DistributedError, KeyboardInterrupt, TimeoutError):
            yield from _end(job, tasks.EndScript(exits=not stays), control.GRACE_SECONDS)
        raise
    # After a signal, a script's own handler may have ended it early.
    finished = job.progress.steps > 0 and not job.cluster.was_signalled
    yield from _end(job, tasks.EndScript(succeeded=True, finished=finished))


def _read(job: Job) -> Steps[tasks.ScriptRead]:
    answers = snapshots.accepted((yield from cells.on_all(job, tasks.ReadScript())))
    first = answers[0]
    if others := [rank for rank, each in answers.items() if each.source != first.source]:
        raise BadOption(
            f"The script of {ranksets.named(others)} differs from that of rank 0. Give every host "
            "the same file."
        )
    return first


def _note_finished(job: Job, script: Script, command: str) -> None:
    if command != script.command:
        raise restoring.other_run(script.folder, command)
    job.audience.say(
        f"The run in {script.folder} has finished already, so nothing was run. To train again, "
        "remove that folder or name another."
    )


def _end(job: Job, order: tasks.EndScript, timeout: float | None = None) -> Steps[None]:
    ranks = job.cluster.ranks
    if work := {rank.rank: order for rank in ranks if rank.free}:
        spec = requests.Run(work, len(ranks), timeout=timeout, debuggable=False)
        yield from cells.run(job, spec)
