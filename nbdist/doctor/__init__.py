"""`nbdist doctor` and `%dist doctor`: what is wrong, and what to do about it."""

import textwrap
from collections.abc import Iterator

from nbdist.client.session import Session
from nbdist.doctor import machine, trial
from nbdist.doctor.findings import Finding

DEADLINE_SECONDS = 60.0
_TOPIC_WIDTH = 13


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


def _sections(session: Session | None, seconds: float) -> Iterator[trial.Section]:
    yield (here := machine.examine(seconds))
    if session is not None and session.running:
        yield from trial.with_running_ranks(session, seconds)
    elif not any(finding.fatal for finding in here[1]):
        yield trial.with_new_ranks(seconds)


def _render(title: str, found: list[Finding]) -> str:
    lines = [title]
    for finding in found:
        mark = "FAIL" if finding.fatal else "warn" if finding.remedy else "ok"
        head = f"  {mark:<5}{finding.topic:<{_TOPIC_WIDTH}}"
        body = finding.text + (f"\nRemedy: {finding.remedy}" if finding.remedy else "")
        lines.append(head + textwrap.indent(body, " " * len(head)).lstrip())
    return "\n".join(lines) + "\n"


def _verdict(found: list[Finding]) -> str:
    count = sum(finding.remedy is not None for finding in found)
    return f"{count} problem{'s' * (count > 1)} found." if count else "No problems found."
