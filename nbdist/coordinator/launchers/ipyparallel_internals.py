"""ipyparallel's MPI launcher, without its event loop: every private name of it that we touch."""

import logging
import os
import tempfile
from collections.abc import Mapping, Sequence

from ipyparallel.cluster.launcher import MPILauncher

from nbdist.coordinator.launchers.process import Process

# Its own log would show the environment, which holds the key, at the debugging level.
_QUIET = logging.Logger("nbdist.launchers", logging.CRITICAL)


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
