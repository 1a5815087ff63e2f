"""What a test has happen to a script at a step, by variables. Each happens once in a folder."""

import os
import signal
import time
from pathlib import Path


def at_step(step):
    if os.environ["RANK"] == "1" and str(step) == os.environ.get("DIE_AT") and _first("died"):
        os.kill(os.getpid(), signal.SIGKILL)
    if step >= int(os.environ.get("SLOW_FROM", 10**9)) and not Path("hurry").exists():
        Path("slow").touch()
        time.sleep(0.1)


def _first(name):
    is_first = not Path(name).exists()
    Path(name).touch()
    return is_first
