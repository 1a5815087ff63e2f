"""How each rank stands and where it is, for `status`, `stacks` and the dashboard."""

from nbdist.coordinator.cluster.records import RankState
from nbdist.coordinator.cluster.state import SILENCE_SECONDS, ClusterState, Steps
from nbdist.diagnostics import diagnosis, stacks, wording
from nbdist.protocol import requests
from nbdist.protocol.control import GetStack, Stack
from nbdist.protocol.status import RankStatus

_ANSWER_SECONDS = 0.5
_GLANCE_SECONDS = 0.2


def of(cluster: ClusterState) -> list[RankStatus]:
    waits = diagnosis.waits({rank.rank: rank.report for rank in cluster.ranks})
    return [_one(cluster, rank, waits.get(rank.rank)) for rank in cluster.ranks]


def fetch_stacks(cluster: ClusterState, request: requests.GetStacks) -> Steps[requests.Stacks]:
    """Give the ranks' stacks. It needs no rank's main thread, so it runs beside any job."""
    wanted = set(request.ranks)
    asked = [rank for rank in cluster.ranks if rank.rank in wanted]
    tickets = {rank: cluster.ask(rank.engine, GetStack()) for rank in asked if rank.exit is None}
    seconds = _ANSWER_SECONDS if request.insist else _GLANCE_SECONDS
    answers = yield from cluster.answers(tickets.values(), seconds)
    found: dict[int, Stack | None] = dict.fromkeys(rank.rank for rank in asked)
    found |= {rank.rank: answer for rank, answer in zip(tickets, answers, strict=True)}
    # A rank whose GIL is held cannot answer, but its agent can make it dump its stack.
    silent: dict[str, list[str]] = {}
    for rank in tickets:
        if found[rank.rank] is None and request.insist:
            silent.setdefault(rank.place.agent, []).append(rank.engine)
    again = [cluster.ask(agent, GetStack(engines)) for agent, engines in silent.items()]
    for dumps in filter(None, (yield from cluster.answers(again, 4 * _ANSWER_SECONDS))):
        found |= {rank.rank: dumps[rank.engine] for rank in tickets if rank.engine in dumps}
    return requests.Stacks(
        stacks.describe(found, {rank.rank: rank.exit for rank in asked if rank.exit}),
        {rank: stacks.frames(stack.threads["main"]) for rank, stack in found.items() if stack},
    )


def _one(cluster: ClusterState, rank: RankState, wait: tuple | None) -> RankStatus:
    report, configured = rank.report, rank.configured
    prompting = rank.busy and cluster.task is not None and rank.rank in cluster.task.prompts
    state = _state(cluster, rank, prompting or (wait is not None and bool(wait[1].ranks)))
    active = state in ("running", "waiting", "paused", "unresponsive")
    entry = report.wait if active else None
    site = report.site if active else None
    call = entry and f"{wording.name_of(entry.signature)} {wording.arguments(entry.signature)}"
    notes = [configured.note if configured else "", *report.unguarded]
    return RankStatus(
        rank=rank.rank,
        state=state,
        host=rank.place.host,
        pid=rank.pid,
        device=rank.place.device,
        transport=configured.transport if configured else "",
        note=wording.fate(rank.exit) if rank.exit else "; ".join(filter(None, notes)),
        elapsed=report.elapsed,
        line=wording.place(site),
        source=wording.source(site),
        call="input()" if prompting else (call or "").strip(),
        waiting_for=wait[1].ranks if wait and state == "waiting" else (),
        waited=report.waited if entry else 0.0,
        **vars(report.usage),
    )


def _state(cluster: ClusterState, rank: RankState, waiting: bool) -> str:
    if rank.exit is not None:
        return "dead"
    if rank.connected and cluster.silence(rank) >= SILENCE_SECONDS:
        return "unresponsive"
    if rank.configured is None:
        return "starting"
    if rank.pause is not None and not waiting:
        return "paused"
    if rank.busy:
        return "waiting" if waiting else "running"
    current = cluster.task is not None and rank.report.task == cluster.task.id
    return "failed" if current and rank.report.ending == "raised" else "idle"
