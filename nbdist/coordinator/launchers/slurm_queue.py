"""Asking Slurm, and putting its answers into words."""

import os
import re
import shlex
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass

from nbdist.errors import StartError

_ANSWER_SECONDS = 10
_SUBMIT_SECONDS = 120
# A user's defaults for these commands would hide our job from them, or its partition.
_FILTERS = ("SQUEUE_", "SCANCEL_", "SINFO_")
# These would reword its times, keep sbatch from returning, make an array, or divert the log.
_UNWANTED = {
    "SLURM_TIME_FORMAT", "SBATCH_WAIT", "SBATCH_ARRAY_INX", "SBATCH_ERROR", "SRUN_ERROR",
    "SRUN_OUTPUT",
}  # fmt: skip
_LIVE = {
    "PENDING", "CONFIGURING", "RUNNING", "SUSPENDED", "STOPPED", "RESIZING", "SIGNALING",
    "RESV_DEL_HOLD", "REQUEUE_FED",
}  # fmt: skip
_TIME_LIMIT = "reached its time limit. Ask for longer with --launcher-arg --time=HH:MM:SS"
_ENDINGS = {
    "CANCELLED": "was cancelled",
    "NODE_FAIL": "lost a node",
    "OUT_OF_MEMORY": "ran out of memory. Ask for more with --launcher-arg --mem=SIZE",
    "DEADLINE": "missed its deadline",
}


@dataclass(frozen=True)
class Job:
    """A Slurm job, as the queue last described it."""

    state: str
    preempted: bool = False
    start: str = ""
    reason: str = ""

    @property
    def live(self) -> bool:
        return self.state in _LIVE and not self.preempted

    def describe(self) -> str:
        """Give the state as `pending (Resources), expected to start at 2030-01-01T09:00:00`."""
        reason = "" if self.reason in ("", "None") else f" ({self.reason})"
        expected = self.state == "PENDING" and self.start[:1].isdigit()
        start = f", expected to start at {self.start}" if expected else ""
        return f"{self.state.lower()}{reason}{start}"


def on(cluster: str | None) -> list[str]:
    """A job's number means something only on its own cluster."""
    return [f"--clusters={cluster}"] if cluster else []


def cancel_command(number: str, cluster: str | None) -> list[str]:
    unset = [word for name in os.environ if name.startswith(_FILTERS) for word in ("-u", name)]
    return ["env", *unset, "scancel", "--quiet", *on(cluster), number]


def look_up(number: str, cluster: str | None = None) -> Job | None:
    """Give a job's state in the queue. None if Slurm does not answer."""
    columns = "State:40,PreemptTime:40,StartTime:40,Reason:200"
    which = ["--states=all", f"--jobs={number}", *on(cluster)]
    done = run(["squeue", "--noheader", *which, f"--Format={columns}"])
    if done is None or (done.returncode and "Invalid job id" not in done.stderr):
        return None
    if not (line := next(iter(_rows(done.stdout)), "")):
        return Job("FORGOTTEN")
    state, preempted, start, reason = (
        part.strip() for part in (line[:40], line[40:80], line[80:120], line[120:])
    )
    return Job(state, state == "PREEMPTED" or preempted[:1].isdigit(), start, reason)


def ending(job: Job, log: str) -> str | None:
    """What follows `Slurm job 7`, if it is over for a reason of Slurm's."""
    if job.state == "TIMEOUT" or job.reason == "TimeLimit" or "DUE TO TIME LIMIT" in log:
        return _TIME_LIMIT
    if job.preempted or "DUE TO PREEMPTION" in log:
        return "was preempted"
    return _ENDINGS.get(job.state)


def has_gpus(partition: str | None, cluster: str | None = None) -> bool:
    """Whether that partition has any, or else the default one."""
    done = run(["sinfo", "--noheader", "--format=%P %G", *on(cluster)])
    rows = [line.split(maxsplit=1) for line in _rows(done.stdout)] if done else []
    wanted = partition.split(",") if partition else [row[0][:-1] for row in rows if "*" in row[0]]
    return any(row[0].rstrip("*") in wanted and "gpu" in row[-1] for row in rows)


def _rows(text: str) -> list[str]:
    """Run a Slurm command, and give its rows.

    With --clusters, each one's name comes first, whatever is said of headers.
    """
    return [line for line in text.splitlines() if line.strip() and not line.startswith("CLUSTER:")]


def submit(arguments: Sequence[str], command: Sequence[str], briefing: str) -> str:
    """The job's id, as `7` or `7;cluster`. `command` reads `briefing` on its standard input."""
    script = f"#!/bin/sh\nexec {shlex.join(command)} <<'END'\n{briefing}\nEND\n"
    done = run(["sbatch", "--parsable", *arguments], _SUBMIT_SECONDS, script)
    if done is None:
        raise StartError(f"sbatch did not answer in {_SUBMIT_SECONDS} s. Look in `squeue --me`.")
    if done.returncode or not (job := re.search(r"(?m)^\d+(?:;\S+)?$", done.stdout)):
        raise StartError(f"Slurm refused the job.\n{done.stderr}{done.stdout}".strip())
    return job[0]


def environment() -> dict[str, str]:
    kept = (name for name in os.environ if not name.startswith(_FILTERS) and name not in _UNWANTED)
    return {name: os.environ[name] for name in kept}


def run(
    command: Sequence[str], seconds: float = _ANSWER_SECONDS, given: str = ""
) -> subprocess.CompletedProcess[str] | None:
    try:
        return subprocess.run(
            command,
            input=given,
            capture_output=True,
            env=environment(),
            text=True,
            errors="replace",
            timeout=seconds,
            start_new_session=True,  # The stop button must not cut off a job's number.
        )
    except subprocess.TimeoutExpired:
        return None
