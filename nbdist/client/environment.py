"""Gathers what ranks take from this process: its environment, working directory and import path."""

import os
import site
import sys

from nbdist.client import syncing
from nbdist.protocol.options import Options
from nbdist.protocol.requests import Environment


def environment() -> Environment:
    folders = [*site.getsitepackages(), site.getusersitepackages()]
    changed = [os.stat(folder).st_mtime_ns for folder in folders if os.path.isdir(folder)]
    return Environment(dict(os.environ), _directory(), changed)


def whereabouts(options: Options) -> tuple[str | None, list[str]]:
    """Give the directory and import path for ranks. Nodes with a command each keep their own."""
    path = [] if options.rendezvous else [str(entry) for entry in sys.path]
    if options.launcher != "local":  # Another Python has its own library and packages.
        installed = (sys.prefix, sys.base_prefix, site.getuserbase())
        path = [e for e in path if not e.startswith(tuple(f"{p}/lib" for p in installed))]
    if options.sync is not None:
        path[:0] = syncing.import_path(options.sync, path, _directory())
    return None if options.rendezvous else _directory(), path


def _directory() -> str | None:
    try:
        return os.getcwd()
    except FileNotFoundError:
        return None
