"""Describes clusters and their jobs, for `list`, `status`, `attach` and `events`."""

import shlex
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path
from queue import Empty
from typing import TYPE_CHECKING

from nbdist import ranksets
from nbdist.client import discovery
from nbdist.client.connection import Connection
from nbdist.client.session import Session
from nbdist.diagnostics.wording import counted, duration
from nbdist.protocol import registry, requests
from nbdist.protocol.options import START_OPTIONS
from nbdist.protocol.status import ClusterStatus, HistoryEvent, JobStatus, RankStatus

if TYPE_CHECKING:
    from nbdist.client.views.document import Document

_ANSWER_SECONDS = 3.0
_MAX_HOSTS = 4


def clusters(current: str | None = None) -> "Document":
    """List this user's clusters on this host, with a star by the `current` one."""
    from nbdist.client.views.document import Document, Table, Text

    running = statuses()
    ended = [Text(line) for line in discovery.left_by().splitlines()]
    if not running:
        return Document(blocks=[Text("No clusters are running."), *ended])
    rows = []
    for record, status in running:
        name = shlex.quote(record.name)
        if record.name == current:
            name += " *"
        if status is None:
            state = f"runs under {why}" if (why := record.mismatch()) else "does not answer"
            rows.append([name, "?", "?", f"process {record.pid} {state}"])
            continue
        timeout = status.idle_timeout
        ends = f"with process {record.owner}" if timeout is None else f"unused {duration(timeout)}"
        ranks, idle = status.ranks, "-" if status.job else _seconds(status.idle)
        state, age = activity(status), _seconds(status.age)
        rows.append(
            [name, str(len(ranks)), devices(ranks), state, age, idle, str(status.clients), ends]
        )
    columns = ["name", "ranks", "devices", "state", "age", "idle", "clients", "ends"]
    kept = [
        Text(f"{each.name!r}: {each.reprieve}") for _, each in running if each and each.reprieve
    ]
    return Document(blocks=[Table(columns, rows), *kept, *ended])


def statuses() -> list[tuple[registry.Record, ClusterStatus | None]]:
    """Ask each of this user's clusters how it stands."""
    running = registry.running()
    with ThreadPoolExecutor(len(running) or 1) as pool:
        return list(zip(running.values(), pool.map(peek, running, running.values()), strict=True))


def peek(folder: Path, record: registry.Record) -> ClusterStatus | None:
    """Ask for a cluster's status without attaching, or give None if it cannot be asked."""
    if record.mismatch() is None:
        with suppress(Empty, FileNotFoundError), closing(Connection(folder, record.port)) as to:
            reply, _ = to.request(requests.GetStatus())[1].get(timeout=_ANSWER_SECONDS)
            return reply.value if isinstance(reply, requests.Done) else None
    return None


def activity(status: ClusterStatus) -> str:
    """Say what a cluster is doing: `running cell 3, 2 queued`."""
    job = status.job
    if job is None or status.state not in ("ready", "degraded"):
        return "idle" if status.state == "ready" else status.state
    state = "running" if job.background else job.state
    doing = f"{job.label} waits for input" if job.prompts else f"{state} {job.label}"
    if job.background:
        doing += " in the background"
        if job.steps:
            doing += f", {counted(job.steps, 'step')} so far"
        if job.restarts:
            doing += f", {counted(job.restarts, 'restart')}"
    return f"{doing}, {status.queued} queued" if status.queued else doing


def devices(ranks: Sequence[RankStatus]) -> str:
    """Name the devices, as `cuda:0-3`, after each host's name if there are several."""
    hosts: dict[str, set[str]] = {}
    for rank in ranks:
        hosts.setdefault(rank.host, set()).add(rank.device)
    parts = []
    for host, own in list(hosts.items())[:_MAX_HOSTS]:
        gpus = [int(device.partition(":")[2]) for device in own if device != "cpu"]
        text = f"cuda:{ranksets.label(gpus)}" if gpus else "cpu"
        parts.append(f"{host} {text}" if len(hosts) > 1 else text)
    if len(hosts) > _MAX_HOSTS:
        parts.append(f"and {counted(len(hosts) - _MAX_HOSTS, 'more host')}")
    return "; ".join(parts) or "-"


def unfinished_business(job: JobStatus | None) -> str:
    """Say what a client that has just come should know of a job: nothing, if it went well."""
    if job is None or job.state == "succeeded":
        return ""
    label = job.label.capitalize()
    if job.background and job.error:
        return f"{label}, in the background, ended with {job.error}. `%dist wait` shows it."
    if job.background and not job.prompts:
        return f"{label} is running in the background. `%dist wait` follows it."
    if job.error:
        return f"{label} ended with {job.error}. `%dist output` shows it."
    if job.prompts:
        rank, prompt = job.prompts[0]
        asks = f"{label} waits for input on rank {rank}: {prompt!r}"
        return f"{asks}\nAnswer it with `%dist output --follow`."
    return f"{label} is still running. `%dist output --follow` follows it, and can stop it."


def events(history: Sequence[HistoryEvent]) -> "Document":
    from nbdist.client.views.document import Document, Table

    def moment(seconds: float) -> str:
        return time.strftime("%b %d %H:%M:%S", time.localtime(seconds)) + f"{seconds % 1:.6f}"[1:5]

    rows = [[moment(event.time), event.subject, event.change, event.cause] for event in history]
    return Document(blocks=[Table(["time", "what", "change", "cause"], rows)])


def _seconds(seconds: float) -> str:
    return duration(seconds) if seconds >= 60 else f"{int(seconds)} s"


def instead_of(earlier: Session, new: Session) -> str:
    """Say how the ranks that a cell has started by itself differ from the last ones."""
    text = f"These are new, empty ranks: {new.summary()}."
    if earlier.detached and earlier.name is not None:
        return f"{text} `%dist attach {shlex.quote(earlier.name)}` returns to the last ones."
    text += " The last ones were stopped, with their variables."
    if earlier.last_summary() != new.summary():
        text += f" They were {earlier.last_summary()}."
    flags = [
        "--" + name.replace("_args", "-arg")
        for name, value in vars(earlier.options).items()
        if name in START_OPTIONS and name != "n" and value != getattr(new.options, name)
    ]
    return f"{text} They also had their own {' and '.join(flags)}." if flags else text
