"""Ways to get an agent running on each host."""

from nbdist.cluster.launchers.base import Launcher
from nbdist.cluster.launchers.local import LocalLauncher
from nbdist.cluster.options import Options


def for_options(options: Options) -> Launcher:
    return {"local": LocalLauncher}[options.launcher](options)
