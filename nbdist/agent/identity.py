"""An agent that is one task of mpiexec's or srun's."""

import os
import re
from contextlib import suppress
from pathlib import Path

from nbdist.agent import folders
from nbdist.protocol.control import AgentConfig, LaunchedTask, Spawn

_VARIABLES = {
    "mpi": (("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"), ("PMI_RANK", "PMI_SIZE")),
    "slurm": (("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),),
}
# Frameworks would trust these over ours.
_TORCHRUNS = ("TORCHELASTIC_", "ROLE_")
_SLURMS = ("SLURM_PROCID", "SLURM_LOCALID", "SLURM_NTASKS", "SLURM_NPROCS", "SLURM_NODEID")
_MPIS = ("PMI_", "PMIX_", "OMPI_COMM_WORLD_", "MPI_LOCAL")


def identify(launcher: str) -> LaunchedTask | None:
    if launcher not in _VARIABLES:
        return None
    for rank, size in _VARIABLES[launcher]:
        if rank in os.environ and size in os.environ:
            node = os.environ.get("SLURMD_NODENAME", "")
            return LaunchedTask(int(os.environ[rank]), int(os.environ[size]), node)
    names = " or ".join(rank for rank, _ in _VARIABLES[launcher])
    raise SystemExit(f"The {launcher} launcher did not number its tasks in {names}.")


def forget_other_launchers(config: AgentConfig) -> None:
    stale = _TORCHRUNS + _SLURMS + (() if config.launcher == "mpi" else _MPIS)
    for name in list(os.environ):
        if name.startswith(stale) and name not in config.env:
            del os.environ[name]


def join_mpi(order: Spawn, folder: Path) -> None:
    """In a new rank, which has inherited the task's variables and its socket to mpiexec.

    MPI_Init waits for every rank, so it cannot be left to a cell that only some may run.
    """
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise SystemExit(
            f"--launcher mpi needs mpi4py, which failed: {error}\nInstall nbdist[mpi]."
        ) from None
    with suppress(OSError):  # MPICH removes these in MPI_Finalize, which a killed rank never calls.
        maps = Path("/proc/self/maps").read_text(errors="replace")
        for stem in set(re.findall(r"/dev/shm/(mpich_\w+_)\d+", maps)):
            folders.adopt_segments(folder, stem)
    world = MPI.COMM_WORLD
    if (world.rank, world.size) != (order.rank, order.size):
        raise SystemExit(
            f"mpiexec made this rank {order.rank} of {order.size}, but to mpi4py it is rank "
            f"{world.rank} of {world.size}: mpi4py uses another library ({MPI.get_vendor()[0]}). "
            "Name that library's mpiexec with --env NBDIST_MPIEXEC=PATH, or mpiexec's library "
            "with --env MPI4PY_LIBMPI=PATH."
        )
