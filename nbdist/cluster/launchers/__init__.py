"""Ways to get an agent running on each host."""

from collections.abc import Callable

from nbdist.cluster.launchers.base import Launcher
from nbdist.cluster.launchers.local import LocalLauncher
from nbdist.cluster.launchers.mpi import MpiLauncher
from nbdist.cluster.launchers.slurm import SlurmLauncher
from nbdist.cluster.launchers.ssh import SshLauncher
from nbdist.cluster.options import Options


def for_options(options: Options) -> Launcher:
    kinds: dict[str, Callable[[Options], Launcher]] = {
        "local": LocalLauncher,
        "mpi": MpiLauncher,
        "ssh": SshLauncher,
        "slurm": SlurmLauncher,
    }
    return kinds[options.launcher](options)
