"""How each rank stands, for `status` and the dashboard."""

from collections.abc import Sequence
from dataclasses import dataclass

from nbdist.coordinator.monitor import Member
from nbdist.diagnostics import diagnosis, wording


@dataclass(frozen=True)
class RankStatus:
    """One rank at one moment.

    `state` is starting, idle, running, waiting, failed, unresponsive or dead. A rank is failed
    from when it raises until the cell ends. Sizes are bytes, and times seconds.
    """

    rank: int
    state: str
    host: str
    pid: int | None
    device: str
    transport: str
    note: str = ""
    elapsed: float = 0.0  # In the current cell, or the last.
    line: str = ""  # Such as "cell 3, line 2".
    source: str = ""
    call: str = ""  # The one that it waits in.
    waiting_for: Sequence[int] = ()
    waited: float = 0.0
    calls: int = 0
    bytes_moved: int = 0
    memory: int = 0
    gpu_memory: int | None = None
    gpu_utilization: int | None = None  # Percent.


def of(members: Sequence[Member], task: int | None) -> list[RankStatus]:
    """`task` is the one that the notebook is waiting for, if any."""
    waits = diagnosis.waits({member.rank: member.report for member in members})
    return [_one(member, task, waits.get(member.rank)) for member in members]


def _one(member: Member, task: int | None, wait: tuple | None) -> RankStatus:
    report, formed = member.report, member.formed
    state = _state(member, task, wait is not None and bool(wait[1].ranks))
    active = state in ("running", "waiting", "unresponsive")
    entry = report.wait if active else None
    site = report.site if active else None
    call = entry and f"{wording.name_of(entry.signature)} {wording.arguments(entry.signature)}"
    return RankStatus(
        rank=member.rank,
        state=state,
        host=member.place.host,
        pid=member.pid,
        device=member.place.device,
        transport=formed.transport if formed else "",
        note=wording.fate(member.exit) if member.exit else formed.note if formed else "",
        elapsed=report.elapsed,
        line=wording.place(site),
        source=wording.source(site),
        call=(call or "").strip(),
        waiting_for=wait[1].ranks if wait and state == "waiting" else (),
        waited=report.waited if entry else 0.0,
        **vars(report.usage),
    )


def _state(member: Member, task: int | None, waits_for_peers: bool) -> str:
    if member.exit is not None:
        return "dead"
    if member.connected and not member.responsive:
        return "unresponsive"
    if member.formed is None:
        return "starting"
    if member.busy:
        return "waiting" if waits_for_peers else "running"
    return "failed" if member.report.task == task and member.report.ending == "raised" else "idle"
