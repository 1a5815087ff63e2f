"""Brings each host's copy of the `--sync` folder up to date, before its ranks work."""

from nbdist.coordinator import events
from nbdist.coordinator.cluster.state import ClusterState, Steps
from nbdist.coordinator.jobs.job import Job
from nbdist.errors import DistributedError
from nbdist.protocol import syncing

_AT_A_TIME = 8  # Each message is a copy, in this process's memory.
_ANSWER_SECONDS = 120.0


def stamps(cluster: ClusterState, folder: str) -> dict[str, syncing.Stamp]:
    return {name: file.stamp for name, file in cluster.synced.get(folder, {}).items()}


def update(cluster: ClusterState, folder: str, changes: syncing.Changes) -> None:
    """The ranks' own folder is kept beside another, whose restart may yet be refused."""
    files = {**cluster.synced.get(folder, {}), **changes}
    cluster.synced = {f: kept for f, kept in cluster.synced.items() if f == cluster.options.sync}
    # A new mapping, since a host's copy is known by the one that it was sent.
    cluster.synced[folder] = {name: file for name, file in files.items() if file is not None}


def bring_up_to_date(job: Job) -> Steps[None]:
    cluster = job.cluster
    if (files := cluster.synced.get(cluster.options.sync or "")) is None:
        return
    agents = dict.fromkeys(rank.place.agent for rank in cluster.ranks if rank.exit is None)
    owed = [agent for agent in agents if cluster.deployment.copies.get(agent) is not files]
    for start in range(0, len(owed), _AT_A_TIME):
        tickets = {agent: _send(cluster, agent, files) for agent in owed[start:][:_AT_A_TIME]}
        try:
            yield from _await_answers(job, tickets)
        finally:
            answers = {agent: cluster.replies.pop(ticket) for agent, ticket in tickets.items()}
        for agent, problem in answers.items():
            if problem == "":
                cluster.deployment.copies[agent] = files
            elif not (cluster.failure or agent in cluster.deployment.lost):  # Those are reported.
                host = cluster.deployment.hosts[agent].hostname
                raise DistributedError(
                    f"Nothing was run, because --sync could not copy the files to {host}: "
                    f"{problem or 'it does not answer'}. The ranks keep their variables."
                )


def _send(cluster: ClusterState, agent: str, files: dict[str, syncing.File]) -> int:
    held = cluster.deployment.copies.pop(agent, None)  # Unknown, until it has answered.
    changes: dict[str, syncing.File | None] = {n: None for n in held or () if n not in files}
    changes |= {name: file for name, file in files.items() if (held or {}).get(name) is not file}
    ticket = cluster.new_ticket()
    cluster.post(events.ToHost(agent, syncing.Write(ticket, changes, held is None)))
    return ticket


def _await_answers(job: Job, tickets: dict[str, int]) -> Steps[None]:
    cluster = job.cluster
    deadline = cluster.clock.monotonic() + _ANSWER_SECONDS
    while cluster.clock.monotonic() < deadline and not cluster.failure:
        awaited = {agent for agent, ticket in tickets.items() if cluster.replies[ticket] is None}
        if awaited <= cluster.deployment.lost.keys():
            return
        if job.take_cancel():
            raise KeyboardInterrupt("Stopped while --sync copied its files. Nothing was run.")
        yield
