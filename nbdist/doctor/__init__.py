"""`nbdist doctor` and `%dist doctor`: what is wrong, and what to do about it."""

import json
import subprocess
import sys
import textwrap
from collections.abc import Iterator, Mapping
from typing import Any

from nbdist import spawn
from nbdist.client.session import Session
from nbdist.doctor import drill, machine, trial
from nbdist.doctor.findings import Finding
from nbdist.protocol.options import Options, read
from nbdist.ranksets import BadOption

DEADLINE_SECONDS = 60.0
_TOPIC_WIDTH = 13
_DRILL = (
    "import json, sys; sys.path.append(sys.argv.pop()); "
    f"from {__name__} import run_drill; sys.exit(run_drill(json.load(sys.stdin)))"
)


def main() -> int:
    """The exit code is 1 only if ranks cannot run here."""
    found: list[Finding] = []
    try:
        for title, some in _sections(None, DEADLINE_SECONDS):
            print(_render(title, some), flush=True)
            found += some
    except KeyboardInterrupt:
        return 130
    print(_verdict(found))
    return int(any(finding.fatal for finding in found))


def examine(session: Session | None, seconds: float = DEADLINE_SECONDS) -> str:
    """With no ranks running, some are started for the check. `seconds` limits each step."""
    sections = list(_sections(session, seconds))
    verdict = _verdict([finding for _, some in sections for finding in some])
    return "\n".join([*(_render(*section) for section in sections), verdict])


def run_drill(options: Mapping[str, Any], seconds: float = DEADLINE_SECONDS) -> int:
    """Prints each step as it ends, and gives the exit code. `options` are `nbdist.start`'s."""
    try:
        if Options(**read(**options)).n == 1:
            raise BadOption("-n 1: a drill needs at least 2 ranks.")
        found = machine.for_bug_report(DEADLINE_SECONDS, read(**options).get("env", {}))
        print(_render("This host", found), flush=True)
        if not any(finding.fatal for finding in found):
            print("The drill", flush=True)
            for finding in drill.run(options, seconds):
                print(_row(finding), flush=True)
                found.append(finding)
    except BadOption as error:
        print(f"nbdist doctor: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    failed = any(finding.fatal for finding in found)
    print(f"\nThe drill {'failed. Put this table in a bug report' if failed else 'passed'}.")
    return int(failed)


def run_drill_in_child(options: Mapping[str, Any]) -> None:
    """For a kernel, whose own ranks and stop button the drill must leave alone."""
    with (
        spawn.undebugged(),
        subprocess.Popen(
            [sys.executable, "-P", "-c", _DRILL, spawn.PACKAGE_PARENT],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        ) as child,
    ):
        assert child.stdin is not None and child.stdout is not None
        try:
            with child.stdin:
                json.dump(options, child.stdin)
            for line in child.stdout:
                print(line, end="", flush=True)
        except BaseException:
            child.terminate()  # Its ranks end with it.
            child.wait()
            raise


def _sections(session: Session | None, seconds: float) -> Iterator[trial.Section]:
    yield (here := machine.examine(seconds))
    if session is not None and session.running:
        yield from trial.with_running_ranks(session, seconds)
    elif not any(finding.fatal for finding in here[1]):
        yield trial.with_new_ranks(seconds)


def _render(title: str, found: list[Finding]) -> str:
    return "\n".join([title, *map(_row, found)]) + "\n"


def _row(finding: Finding) -> str:
    mark = "FAIL" if finding.fatal else "warn" if finding.remedy else "ok"
    head = f"  {mark:<5}{finding.topic:<{_TOPIC_WIDTH}}"
    body = finding.text + (f"\nRemedy: {finding.remedy}" if finding.remedy else "")
    return head + textwrap.indent(body, " " * len(head))[len(head) :]


def _verdict(found: list[Finding]) -> str:
    count = sum(finding.remedy is not None for finding in found)
    return f"{count} problem{'s' if count > 1 else ''} found." if count else "No problems found."
