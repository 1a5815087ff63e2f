"""What `nbdist list`, `status` and `stacks` give other programs.

Keys may be added. Any other change needs a new VERSION.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

from nbdist.client import overview
from nbdist.protocol import requests, results
from nbdist.protocol.status import ClusterStatus, JobStatus

VERSION = 1
_OF_A_CLUSTER = ("name", "state", "age", "idle", "idle_timeout", "clients", "queued", "failure")
_OF_A_JOB = ("label", "state", "cell", "error", "background", "steps", "restarts")


def clusters() -> str:
    running = [
        {"pid": record.pid}
        | (_cluster(status) if status else {"name": record.name, "state": "unknown"})
        for record, status in overview.statuses()
    ]
    return _dumped({"clusters": running, "ended": [asdict(each) for each in results.listed(None)]})


def status(of: ClusterStatus) -> str:
    return _dumped(_cluster(of))


def stacks(name: str, size: int, found: requests.Stacks) -> str:
    ranks = [{"rank": rank, "stack": found.main.get(rank)} for rank in range(size)]
    return _dumped({"name": name, "ranks": ranks, "text": found.text})


def _cluster(status: ClusterStatus) -> dict[str, Any]:
    script = status.options.script
    return _picked(status, _OF_A_CLUSTER) | {
        "script": script and script.command,
        "job": _job(status.job),
        "last_job": _job(status.last_cell),
        "snapshot_dir": status.folder,
        "ranks": [asdict(rank) for rank in status.ranks],
    }


def _job(job: JobStatus | None) -> dict[str, Any] | None:
    return None if job is None else _picked(job, _OF_A_JOB)


def _picked(source: object, names: Sequence[str]) -> dict[str, Any]:
    return {name: getattr(source, name) for name in names}


def _dumped(fields: Mapping[str, Any]) -> str:
    return json.dumps({"version": VERSION, **fields}, indent=2, default=list)
