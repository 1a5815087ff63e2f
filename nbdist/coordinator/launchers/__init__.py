"""Ways to get an agent running on each host."""

from pkgutil import resolve_name

from nbdist.coordinator.launchers.base import Launcher
from nbdist.protocol.options import Options

# Only the one in use is imported, since a start waits for that.
_CLASSES = {
    "local": "LocalLauncher",
    "mpi": "MpiLauncher",
    "ssh": "SshLauncher",
    "slurm": "SlurmLauncher",
    "nodes": "NodesLauncher",
}


def for_options(options: Options) -> Launcher:
    kind: type[Launcher] = resolve_name(
        f"{__name__}.{options.launcher}:{_CLASSES[options.launcher]}"
    )
    return kind(options)
