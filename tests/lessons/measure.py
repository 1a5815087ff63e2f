"""Each lesson's time and peak memory: `python -m tests.lessons.measure [NUMBER...]`."""

import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress

import psutil

from tests.lessons.course import LESSONS
from tests.support.leaks import descendants

SECONDS, BYTES = 60, 2e9
HEAVY = 10


def measure(lesson):
    """The memory is the PSS of the kernel and all that it starts, sampled twice a second."""
    peak, start = 0, time.perf_counter()
    with tempfile.TemporaryDirectory() as plots:
        command = [sys.executable, lesson.with_name("run.py"), lesson, "--plots", plots]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL) as runner:
            while runner.returncode is None:
                peak = max(peak, sum(map(_pss, descendants(os.getpid()))))
                with suppress(subprocess.TimeoutExpired):
                    runner.wait(0.5)
    if runner.returncode:
        sys.exit(f"{lesson.name} failed.")
    return time.perf_counter() - start, peak


def _pss(process):
    try:
        return process.memory_full_info().pss
    except psutil.NoSuchProcess:
        return 0


if __name__ == "__main__":
    print("| Lesson | Time | Peak memory | Within a minute and 2 GB |\n| --- | --- | --- | --- |")
    for number in map(int, sys.argv[1:] or LESSONS):
        seconds, peak = measure(LESSONS[number])
        met = seconds < SECONDS and peak < BYTES
        verdict = "met" if met else "exempt" if number == HEAVY else "missed"
        print(f"| {number} | {seconds:.0f} s | {peak / 1e9:.2f} GB | {verdict} |", flush=True)
