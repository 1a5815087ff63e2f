"""The stacks of every rank below a process, whoever started it and whatever it is stuck in.

`python -m tests.gpu.staged.stacks MODULE` runs a module so that it and its forks give theirs too.
"""

import faulthandler
import os
import runpy
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

from nbdist.agent import dumps

FOLDER = "NBDIST_TEST_STACKS"
_DUMP_SECONDS = 0.2  # A dump has no closing mark.
_MAX_SECONDS = 5


def enable(name):
    dumps.enable(Path(os.environ[FOLDER], f"{name}.stack"))
    faulthandler.enable(2)  # A crash goes with the rest of its output.


def of(processes):
    """One at a time, since forks share a file."""
    found, deadline = [], time.monotonic() + _MAX_SECONDS
    for process in processes:
        with suppress(psutil.Error, OSError):
            # A process has that file open for as long as it will answer the signal.
            files = [f for f in process.open_files() if f.path.endswith(".stack") and f.mode == "a"]
            for file in (Path(opened.path) for opened in files[:1]):
                before = file.stat().st_size
                process.send_signal(dumps.SIGNAL)
                time.sleep(_DUMP_SECONDS if time.monotonic() < deadline else _DUMP_SECONDS / 10)
                text = file.read_bytes()[before:].decode(errors="replace")
                title = f"== {file.stem.partition('-')[0]}, process {process.pid}"
                found.append(f"{title}\n{text or f'No answer: it is {process.status()}.'}")
    return "\n".join(found)


if __name__ == "__main__":
    sys.argv.pop(0)
    enable(sys.argv[0])
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
