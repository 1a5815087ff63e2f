"""Finds the snapshot that a restore means, and has every rank check that it is whole."""

import shlex
from dataclasses import replace

from nbdist.coordinator.checkpoints import snapshots, writing
from nbdist.coordinator.cluster.state import Steps
from nbdist.coordinator.jobs import cells
from nbdist.coordinator.jobs.job import Job
from nbdist.protocol import checkpoints
from nbdist.ranksets import BadOption


def locate(
    job: Job, folder: str | None, back: int = 0
) -> Steps[tuple[checkpoints.Buffer | str, dict[int, checkpoints.Found]]]:
    """Open the snapshot `back` before the last, in a folder or else in memory.

    If memory has lost the last, the folder that its own run has written serves, and that is said.
    """
    state = job.cluster.checkpoints
    if folder is None:
        yield from writing.wait_for_seal(job)
        record = state.record(back)
        answers = yield from cells.on_all(job, checkpoints.Locate(record.buffer))
        try:
            found = snapshots.accepted(answers).items()
        except BadOption as error:
            yield from writing.wait(job)
            written = state.written
            if written is None:
                raise
            if back or written.record.run != record.run:
                command = f"%dist restore --dir {shlex.quote(written.folder)}"
                raise BadOption(f"{error} For another snapshot, there is `{command}`.") from None
            folder = written.folder
            if written.record.buffer != record.buffer:
                job.audience.say(f"The last snapshot has gone from memory, and {folder} is older.")
        else:
            own = {rank: replace(each, run=record.run, setup=record.setup) for rank, each in found}
            return record.buffer, own
    yield from writing.wait(job)
    answers = yield from cells.on_all(job, checkpoints.Locate(folder, back))
    return folder, snapshots.accepted(answers)
