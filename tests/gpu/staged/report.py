"""A stage's results. Its file is whole and true at every moment, since the run may be cut off."""

import re
import time
from collections import Counter
from dataclasses import dataclass

PASSED, SKIPPED, FAILED, HUNG = "passed", "skipped", "failed", "hung"
RUNNING, CUT_SHORT, NOT_REACHED = "running", "cut short", "not reached"


@dataclass
class Result:
    outcome: str
    seconds: float = 0.0
    text: str = ""


class Report:
    def __init__(self, file, setting_up):
        """`setting_up` holds the results that all of a run's stages share."""
        self.file = file
        self.results = {}
        self.state = "Not started"
        self._setting_up = setting_up
        self._date = time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime())
        self.write()

    @property
    def well(self):
        outcomes = {result.outcome for result in (self._setting_up | self.results).values()}
        return self.state.startswith("Ended") and outcomes <= {PASSED, SKIPPED}

    def summary(self):
        counts = Counter(result.outcome for result in self.results.values())
        tally = ", ".join(f"{count} {outcome}" for outcome, count in counts.items())
        wrong = [
            f"{name} {r.outcome}" for name, r in self._setting_up.items() if r.outcome != PASSED
        ]
        return f"{self.state}: {tally or 'no tests'}." + "".join(f" {each}." for each in wrong)

    def write(self):
        results = self._setting_up | self.results
        lines = [f"# {self.file.stem}, {self._date}", "", self.summary(), ""]
        lines += ["| Result | Seconds | What |", "| --- | --- | --- |"]
        for name, result in results.items():
            why = f": {result.text}" if result.outcome == SKIPPED else ""
            what = " ".join(f"`{name}`{why}".replace("|", "\\|").split())
            lines.append(f"| {result.outcome} | {result.seconds:.1f} | {what} |")
        for name, result in results.items():
            if result.text.strip() and result.outcome != SKIPPED:
                fence = "```" + max(re.findall("`{3,}", result.text), default="")
                lines += ["", f"## `{name}`: {result.outcome}", ""]
                lines += [fence, result.text.strip("\n"), fence]
        draft = self.file.with_suffix(".draft")
        draft.write_text("\n".join(lines) + "\n", encoding="utf-8", errors="backslashreplace")
        draft.replace(self.file)
