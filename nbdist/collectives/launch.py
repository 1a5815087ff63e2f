"""What a launcher's environment variables say about this process."""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass

import psutil

from nbdist.interfaces import LOOPBACK

# Slurm numbers its batch, interactive and extern steps from here up. None is a launched step.
_FIRST_SPECIAL_STEP = 0xFFFFFFF0
# Below the ports that Linux hands out by itself.
_SLURM_PORTS = range(20000, 32000)


@dataclass(frozen=True)
class Launch:
    """`host` and `port` are where rank 0 is to listen, if the launcher tells."""

    launcher: str
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int | None = None
    host: str | None = None
    port: int | None = None


def read_launch(environ: Mapping[str, str]) -> Launch:
    if "RANK" in environ and "WORLD_SIZE" in environ:
        return _read(environ, "torchrun", "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
    # In an allocation, mpiexec's ranks inherit the Slurm variables of its one helper per node.
    if "OMPI_COMM_WORLD_RANK" in environ:
        names = ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")
        return _read(environ, "mpi", *(f"OMPI_COMM_WORLD_{name}" for name in names))
    step = _number(environ, "SLURM_STEP_ID", _number(environ, "SLURM_STEPID", _FIRST_SPECIAL_STEP))
    if step < _FIRST_SPECIAL_STEP and "MPI_LOCALRANKID" not in environ and not _is_typed(environ):
        return _read_slurm(environ, step)
    if "PMI_RANK" in environ:
        return _read(environ, "mpi", "PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS")
    return Launch("none", local_size=1)


def _is_typed(environ: Mapping[str, str]) -> bool:
    """Whether the step's task is the shell of an `srun --pty bash`, which no peer follows."""
    if "SLURM_PTY_PORT" not in environ:  # A step that is started from that shell inherits it too.
        return False
    with suppress(psutil.Error, KeyError, ValueError):
        program, *arguments = psutil.Process(int(environ["SLURM_TASK_PID"])).cmdline()
        return program.endswith("sh") and set(arguments) <= {"-i", "-l", "-il", "-li", "--login"}
    return False


def first_host(node_list: str) -> str:
    """The first name in a Slurm node list: gpu03 in gpu[03-05,9],cpu1."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", node_list).split(",")[0]


def _read_slurm(environ: Mapping[str, str], step: int) -> Launch:
    nodes = environ.get("SLURM_STEP_NODELIST") or environ.get("SLURM_JOB_NODELIST")
    nodes = nodes or environ.get("SLURM_NODELIST", "")
    size = "SLURM_STEP_NUM_TASKS" if "SLURM_STEP_NUM_TASKS" in environ else "SLURM_NTASKS"
    one_node = bool(nodes) and first_host(nodes) == nodes
    # Jobs and steps that share a node must not share a port.
    port = _SLURM_PORTS[(_number(environ, "SLURM_JOB_ID", 0) * 97 + step) % len(_SLURM_PORTS)]
    defaults = {
        "MASTER_ADDR": LOOPBACK if one_node else first_host(nodes),
        "MASTER_PORT": str(port),
    }
    names = ("SLURM_PROCID", size, "SLURM_LOCALID", size if one_node else "")
    return _read({**defaults, **environ}, "slurm", *names)


def _read(environ: Mapping[str, str], launcher: str, *names: str) -> Launch:
    rank_name, size_name, local_rank_name, local_size_name = names
    rank, size = _number(environ, rank_name), _number(environ, size_name)
    if rank >= size:
        raise ValueError(
            f"{rank_name} is {rank}, but {size_name} is {size}. Ranks count from 0 to one less "
            "than the size."
        )
    return Launch(
        launcher,
        rank,
        size,
        local_rank=_number(environ, local_rank_name, rank),
        local_size=_number(environ, local_size_name, 0) or None,
        host=environ.get("MASTER_ADDR") or None,
        port=_number(environ, "MASTER_PORT", 0) or None,
    )


def _number(environ: Mapping[str, str], name: str, default: int | None = None) -> int:
    text = environ.get(name, "").strip()
    if text.isdecimal():
        return int(text)
    if not text and default is not None:
        return default
    found = repr(environ[name]) if name in environ else "not set"
    raise ValueError(f"The variable {name} is {found}. It must be a whole number, 0 or more.")
