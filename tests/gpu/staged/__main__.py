"""Begins in any Python that has torch, and goes on in an environment that has the rest."""

import argparse
import signal
import sys
import time
from dataclasses import replace
from pathlib import Path

from tests.gpu.staged import ROOT, offline
from tests.gpu.staged.stages import STAGES


def main():
    parser = argparse.ArgumentParser(prog="make test-gpu")
    names = [stage.name for stage in STAGES]
    parser.add_argument("stages", nargs="*", help=f"some of {', '.join(names)}; by default all")
    parser.add_argument("--report", type=Path, default=ROOT / "build" / "gpu-report")
    parser.add_argument("--minutes", type=float, help="for each stage, in place of its own limit")
    parser.add_argument("-k", default="", help="only these tests, as for pytest")
    parser.add_argument("--together", action="store_true", help="run the stages side by side")
    parser.add_argument("--began", type=float, default=time.monotonic(), help=argparse.SUPPRESS)
    given = parser.parse_args()
    for name in set(given.stages) - set(names):
        parser.error(f"there is no stage {name!r}. Use {', '.join(names)}.")
    if given.minutes is not None and not given.minutes > 0:
        parser.error(f"MINUTES={given.minutes:g}: give a number above 0.")
    if not offline.entered():
        offline.enter(["-m", __package__, *sys.argv[1:], f"--began={given.began}"])

    from tests.gpu.staged import runner

    stages = [
        replace(stage, minutes=given.minutes or stage.minutes)
        for stage in STAGES
        if stage.name in (given.stages or names) and (stage.paths or not given.k)
    ]
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    return runner.run_stages(stages, given.report.resolve(), given.began, given.k, given.together)


sys.exit(main())
