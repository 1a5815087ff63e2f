"""Ways to get an agent running on each host."""

from collections.abc import Callable

from nbdist.coordinator.launchers.base import Launcher
from nbdist.coordinator.launchers.local import LocalLauncher
from nbdist.coordinator.launchers.mpi import MpiLauncher
from nbdist.coordinator.launchers.slurm import SlurmLauncher
from nbdist.coordinator.launchers.ssh import SshLauncher
from nbdist.protocol.options import Options


def for_options(options: Options) -> Launcher:
    kinds: dict[str, Callable[[Options], Launcher]] = {
        "local": LocalLauncher,
        "mpi": MpiLauncher,
        "ssh": SshLauncher,
        "slurm": SlurmLauncher,
    }
    return kinds[options.launcher](options)
