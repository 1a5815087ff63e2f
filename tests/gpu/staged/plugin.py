"""Inside pytest: orders a stage's tests, and tells the runner how they go, in lines of JSON."""

import json
import os
from collections import defaultdict
from pathlib import Path

import pytest

from tests.gpu.staged import stacks

_SECONDS = 60  # For a test with no `timeout` marker. One marked `slow` has twice that.


def pytest_addoption(parser):
    parser.addoption("--staged-events", type=Path)


@pytest.hookimpl(trylast=True)
def pytest_configure(config):
    stacks.enable("pytest")
    config.pluginmanager.register(Events(config.getoption("--staged-events")))


def most_telling_first(items, paths):
    """One case of each test on NCCL and one off it, before any second case: time may run out."""

    def on_nccl(item):
        return "nccl" in item.nodeid.lower()

    cases = defaultdict(list)
    for item in items:
        cases[item.nodeid.partition("[")[0], on_nccl(item)].append(item)
    samples = {each[(len(each) - 1) // 2] for each in cases.values()}  # The first is often trivial.

    def order(item):
        place = next(n for n, path in enumerate(paths) if item.path.is_relative_to(path))
        return bool(item.get_closest_marker("huge")), item not in samples, place, not on_nccl(item)

    return sorted(items, key=order)


class Events:
    def __init__(self, file):
        self._file = file
        self._seconds = {}

    def _tell(self, event, **fields):
        with self._file.open("a") as file:
            print(json.dumps({"event": event, **fields}), file=file)

    @pytest.hookimpl(wrapper=True)
    def pytest_collection_modifyitems(self, config, items):
        yield
        # After a hang or a crash, a new pytest goes on from there.
        earlier = map(json.loads, self._file.read_text().splitlines())
        begun = {event["name"] for event in earlier if event["event"] == "begin"}
        ordered = most_telling_first(items, [Path(path).absolute() for path in config.args])
        items[:] = [item for item in ordered if item.nodeid not in begun]
        for item in items:
            own = item.get_closest_marker("timeout", pytest.mark.timeout(0).mark)
            usual = _SECONDS * (2 if item.get_closest_marker("slow") else 1)
            self._seconds[item.nodeid] = own.kwargs.get("timeout", *own.args[:1]) or usual
            # The runner keeps the deadline, since it can end a pytest that is stuck in C.
            item.add_marker(pytest.mark.timeout(0), append=False)
        self._tell("plan", names=[item.nodeid for item in items])

    def pytest_collectreport(self, report):
        if not report.passed:
            self._tell_result(report)

    def pytest_runtest_logstart(self, nodeid):
        self._tell("begin", name=nodeid, seconds=self._seconds[nodeid], offset=os.fstat(1).st_size)

    def pytest_runtest_logreport(self, report):
        if report.when == "call" or not report.passed:
            self._tell_result(report)

    def pytest_runtest_logfinish(self, nodeid):
        self._tell("end", name=nodeid, offset=os.fstat(1).st_size)

    def _tell_result(self, report):
        """A test that passes shows what it gave to `record_property("report", text)`."""
        if report.passed:
            text = dict(report.user_properties).get("report", "")
        elif isinstance(report.longrepr, tuple):
            text = report.longrepr[2].removeprefix("Skipped: ")
        else:
            text = report.longreprtext
        self._tell("result", name=report.nodeid, outcome=report.outcome, text=text)
