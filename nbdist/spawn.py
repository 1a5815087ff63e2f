"""Starts nbdist's own processes and threads, out of the reach of a notebook's debugger."""

import sys
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

# The kernel may have found nbdist through a path that a new Python would not search.
PACKAGE_PARENT = str(Path(__file__).parent.parent)


def command(package: str, entry: str = "__main__") -> list[str]:
    """As `python -m package`. With `entry`, it calls that module's `main` instead."""
    boot = f"import sys; sys.path.append(sys.argv.pop()); import {package}.{entry}"
    if entry != "__main__":
        boot += f"; {package}.{entry}.main()"
    return [sys.executable, "-P", "-c", boot, PACKAGE_PARENT]


def undebugged() -> AbstractContextManager[None]:
    """Keep debugpy out of the block's subprocesses, which would wait for a front end to attach."""
    pydevd = sys.modules.get("pydevd")
    return pydevd.skip_subprocess_arg_patch() if pydevd else nullcontext()


def thread(target: Callable[[], object], name: str) -> threading.Thread:
    """Start a daemon thread that goes on while debugpy holds the others at a breakpoint."""
    started = threading.Thread(target=target, name=name, daemon=True)
    vars(started).update(pydev_do_not_trace=True, is_pydev_daemon_thread=True)
    started.start()
    return started
