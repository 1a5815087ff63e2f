"""Runs the stages, each thing in a child process, and keeps every deadline from outside."""

import json
import re
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from tests.gpu.staged import ROOT, offline, stages
from tests.gpu.staged.child import Child, stop_all
from tests.gpu.staged.report import (
    CUT_SHORT,
    FAILED,
    HUNG,
    NOT_REACHED,
    PASSED,
    RUNNING,
    Report,
    Result,
)

_POLL_SECONDS = 0.1
_ENDING_SECONDS = 15  # Kept back from a stage's time, to take stacks and end its processes.
_COLLECTING_SECONDS = 120
_NCCL_SECONDS = 60
_NO_TESTS = 5  # pytest's exit code.


def run_stages(chosen, folder, began, only="", together=False):
    """Gives the exit code: 0 only if everything was reached, and nothing failed."""
    folder.mkdir(parents=True, exist_ok=True)
    setting_up = {"Installing": Result(PASSED, time.monotonic() - began)}
    reports = {stage: Report(folder / f"{stage.name}.md", setting_up) for stage in chosen}
    env, saved = None, 0.0
    with ThreadPoolExecutor(len(chosen) or 1) as pool:
        try:
            for turn in stages.in_turns(chosen, together):
                longest = max(turn, key=lambda stage: stage.minutes)
                seconds = stages.seconds_for(longest, saved)
                names = ", ".join(stage.name for stage in turn)
                print(f"== {names}, for at most {seconds:.0f} s", flush=True)
                for stage in turn:
                    reports[stage].state = "Unfinished"
                if env is None:
                    until, needs_nccl = began + seconds, any(each.paths for each in chosen)
                    env = _set_up(reports[turn[0]], setting_up, until - _ENDING_SECONDS, needs_nccl)
                if env is None:
                    break
                run = partial(_run_stage, began=began, seconds=seconds, env=env, only=only)
                for running in [pool.submit(run, stage, reports[stage]) for stage in turn]:
                    running.result()
                took = time.monotonic() - began
                began, saved = began + took, saved + 60 * longest.minutes - took
        except KeyboardInterrupt:
            print("Stopped.")
            stop_all()
    for report in reports.values():
        print(f"{report.file}: {report.summary()}")
    well = all(report.well for report in reports.values())
    return int(not (well and any(report.results for report in reports.values())))


def _run_stage(stage, report, began, seconds, env, only):
    until = began + seconds - _ENDING_SECONDS
    if stage.paths:
        run_tests(stages.selection(stage, only), report, until, env)
    else:
        for name in stages.BENCHMARKS:
            _step(name, _module(*name.split()), report, report.results, until)
    report.state = f"Ended after {time.monotonic() - began:.0f} s of {seconds:.0f}"
    report.write()


def _set_up(report, results, until, needs_nccl):
    """The tests' environment, or None with no GPU. After other failures, much can still run."""

    def step(name, command, until=until, env=None, quiet=False):
        return _step(name, command, report, results, until, env, quiet)

    found = step("Versions", _probe("versions"))
    if found.outcome != PASSED:
        return None
    env = {}
    if needs_nccl:
        nccl = step("NCCL alone", _probe("nccl"), min(until, time.monotonic() + _NCCL_SECONDS))
        if nccl.outcome != PASSED:
            env["NBDIST_TEST_NO_SHARED_NCCL"] = "see `NCCL alone` in the report"
    # For these GPUs alone, which is several times quicker.
    architectures = {"CUDAARCHS": ";".join(set(re.findall(r", sm_(\d+)$", found.text, re.M)))}
    make = ["make", "extension", f"PYTHON={sys.executable}"]
    make += [f"EXTENSION_BUILD={offline.BUILD.relative_to(ROOT)}/extension"]
    step("Building", make, env=architectures, quiet=True)
    step("Loading the extension", _probe("extension"))
    return env


def _module(*words):
    return [sys.executable, "-m", "tests.gpu.staged.stacks", *words]


def _probe(question):
    return _module("tests.gpu.staged.probe", question)


def _step(name, command, report, results, until, env=None, quiet=False):
    result = results[name] = Result(RUNNING)
    began = time.monotonic()
    with Child(command, env or {}) as child:
        while (code := child.wait(_POLL_SECONDS)) is None and time.monotonic() < until:
            result.seconds, result.text = time.monotonic() - began, child.output()
            report.write()
        result.seconds, result.text = time.monotonic() - began, child.output()
        if code is None:
            result.outcome, result.text = CUT_SHORT, f"{result.text}\n{child.stacks()}"
        elif code:
            result.outcome = FAILED
        else:
            result.outcome, result.text = PASSED, "" if quiet else result.text
    _announce(name, result, report)
    print(result.text, end="", flush=True)
    return result


def _announce(name, result, report):
    report.write()
    print(f"{result.outcome:<9} {result.seconds:5.1f} s  {name}", flush=True)


def run_tests(arguments, report, until, env):
    """A test that hangs or crashes takes its pytest and ranks with it, and new ones go on."""
    with tempfile.NamedTemporaryFile("r") as events:
        command = [sys.executable, "-m", "pytest", "-c", "pyproject.toml", *arguments]
        command += ["-p", "pytest_timeout", "-p", "tests.gpu.staged.plugin"]
        command += [f"--staged-events={events.name}", "--continue-on-collection-errors"]
        command += ["-qq", "--capture=no", "--tb=short", "-p", "no:cacheprovider"]
        while True:
            # The machine's own plugins are none of our business.
            with Child(command, env | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}) as child:
                if not _Pytest(child, Path(events.name), report).follow(until):
                    return


class _Pytest:
    """Turns one pytest's events into results."""

    def __init__(self, child, events, report):
        self._child, self._events, self._report = child, events, report
        self._read, self._planned = events.stat().st_size, False
        self._expect(None, _COLLECTING_SECONDS)

    def follow(self, until):
        """True if another pytest should go on from here."""
        while True:
            code = self._child.wait(_POLL_SECONDS)
            self._take_events()
            if code is not None or time.monotonic() > min(until, self._deadline):
                break
        results = self._report.results
        waiting = any(result.outcome == NOT_REACHED for result in results.values())
        if code in (0, 1, _NO_TESTS) and self._test is None and not waiting and self._planned:
            return False
        outcome = FAILED if code is not None else HUNG if self._deadline < until else CUT_SHORT
        name = self._test or "pytest"
        result = results.setdefault(name, Result(outcome))
        result.outcome = FAILED if result.outcome == FAILED and outcome == CUT_SHORT else outcome
        ending = self._child.stacks() if code is None else f"pytest ended with code {code}."
        self._conclude(name, None, ending)
        return self._test is not None and waiting and time.monotonic() < until

    def _expect(self, test, seconds, offset=0):
        self._test, self._offset, self._began = test, offset, time.monotonic()
        self._deadline = self._began + seconds

    def _take_events(self):
        lines = self._events.read_bytes()[self._read :].rpartition(b"\n")[0].splitlines()
        self._read += sum(len(line) + 1 for line in lines)
        results = self._report.results
        for event in map(json.loads, lines):
            match event:
                case {"event": "plan", "names": names}:
                    results |= {name: Result(NOT_REACHED) for name in names}
                    self._planned = True
                case {"event": "begin", "name": name, "seconds": seconds, "offset": offset}:
                    results[name] = Result(RUNNING)
                    self._expect(name, seconds, offset)
                case {"event": "result", "name": name, "outcome": outcome, "text": text}:
                    result = results.setdefault(name, Result(outcome))
                    result.outcome, result.text = outcome, f"{result.text}\n{text}".lstrip("\n")
                    if name != self._test:  # A file that could not be collected.
                        _announce(name, result, self._report)
                case {"event": "end", "name": name, "offset": offset}:
                    self._conclude(name, offset)
                    self._expect(None, _COLLECTING_SECONDS, offset)
        if lines:
            self._report.write()

    def _conclude(self, name, offset, ending=""):
        result = self._report.results[name]
        result.seconds = time.monotonic() - self._began
        if result.outcome in (FAILED, HUNG, CUT_SHORT):
            parts = result.text, self._child.output(self._offset, offset), ending
            result.text = "\n\n".join(part for part in parts if part.strip())
        _announce(name, result, self._report)
