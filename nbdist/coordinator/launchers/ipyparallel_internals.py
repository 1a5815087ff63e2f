"""ipyparallel's launchers, without their event loop: every private name of theirs that we touch."""

import logging
import os
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ipyparallel.cluster.launcher import MPILauncher, SlurmLauncher

from nbdist.coordinator.launchers import slurm_queue
from nbdist.coordinator.launchers.process import Process

# Their own log would show the job script, which holds the key, at the debugging level.
_QUIET = logging.Logger("nbdist.launchers", logging.CRITICAL)
_JOB_SCRIPT = "#!/bin/sh\nexec {program_and_args} <<'END'\n{briefing}\nEND\n"


def start_mpiexec(
    mpiexec: Sequence[str],
    size: int,
    arguments: Sequence[str],
    command: Sequence[str],
    env: Mapping[str, str],
) -> Process:
    class Mpiexec(MPILauncher):
        def get_env(self) -> dict[str, str]:
            return dict(env)

        def _start_waiting(self) -> None:
            """Process polls it."""

    with tempfile.TemporaryDirectory(prefix="nbdist-") as folder:
        launcher = Mpiexec(
            mpi_cmd=list(mpiexec),
            mpi_args=list(arguments),
            program=list(command),
            output_file=os.path.join(folder, "log"),
            identifier="mpiexec",
            log=_QUIET,
        )
        launcher.start(size)
        return Process(launcher._popen_process, open(launcher.output_file, "rb"))


def submit_job(
    arguments: Sequence[str], command: Sequence[str], briefing: str, folder: Path
) -> str:
    """The job's id, as `7` or `7;cluster`. `command` reads `briefing` on its standard input."""

    class Sbatch(SlurmLauncher):
        def get_env(self) -> dict[str, str]:
            return {}

        def _insert_job_array_in_script(self) -> None:
            """The arguments say how many tasks."""

        def _run_command(self, command: list[str], **settings: Any) -> str:
            """Keeps sbatch's complaint, for the user."""
            return slurm_queue.submit(command)

    launcher = Sbatch(
        work_dir=str(folder),
        submit_command=["sbatch", "--parsable", *arguments],
        batch_template=_JOB_SCRIPT,
        program=list(command),
        namespace={"briefing": briefing},
        output_file="",
        profile_dir=str(folder),
        job_id_regexp=r"(?m)^\d+(?:;\S+)?",
        log=_QUIET,
    )
    try:
        return launcher.start()
    finally:
        Path(launcher.batch_file).unlink(missing_ok=True)
