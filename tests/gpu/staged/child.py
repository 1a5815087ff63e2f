"""A command that may hang, with everything that it starts."""

import os
import subprocess
import tempfile
import threading
from contextlib import suppress

import psutil

from tests.gpu.staged import ROOT, stacks

_MAX_OUTPUT_BYTES = 12_000
_TIDYING_SECONDS = 4
_stopped = threading.Event()


def stop_all():
    """Interrupt each thread that waits for a child, as a signal does the main thread."""
    _stopped.set()


class Child:
    """Leaving its `with` block ends it and its descendants."""

    def __init__(self, command, env):
        self._folder = tempfile.TemporaryDirectory(prefix="gpu-staged-")
        self._log = open(f"{self._folder.name}/log", "ab+")  # noqa: SIM115
        self._process = psutil.Popen(
            command,
            cwd=ROOT,
            env=os.environ | env | {stacks.FOLDER: self._folder.name, "PYTHONUNBUFFERED": "1"},
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=self._log,
        )

    def wait(self, seconds):
        """Its exit code, or None if it still runs."""
        if _stopped.is_set():
            raise KeyboardInterrupt
        with suppress(psutil.TimeoutExpired):
            return self._process.wait(seconds)

    def output(self, start=0, end=None):
        end = os.fstat(self._log.fileno()).st_size if end is None else end
        start = max(start, end - _MAX_OUTPUT_BYTES)
        return os.pread(self._log.fileno(), end - start, start).decode(errors="replace")

    def stacks(self):
        return stacks.of([*self._descendants(), self._process])

    def _descendants(self):
        with suppress(psutil.NoSuchProcess):
            return self._process.children(recursive=True)
        return []

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        # A host agent ends its ranks and removes their shared memory when its parent has gone.
        others = self._descendants()
        with suppress(psutil.NoSuchProcess):
            self._process.kill()
        for process in psutil.wait_procs([self._process, *others], _TIDYING_SECONDS)[1]:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self._log.close()
        self._folder.cleanup()
