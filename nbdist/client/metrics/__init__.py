"""What a client does with the logged numbers, other than draw them."""

from collections.abc import Sequence
from typing import Any

from nbdist.client import jobs
from nbdist.client.metrics import tables
from nbdist.client.metrics.mirror import Mirror
from nbdist.client.session import Session
from nbdist.diagnostics import wording
from nbdist.protocol import requests


def rows(session: Session, runs: Sequence[str | int]) -> list[dict[str, Any]]:
    return tables.rows(Mirror.of(session, runs))


def export(
    session: Session,
    runs: Sequence[str | int],
    save: jobs.Path | None,
    tensorboard: jobs.Path | None,
    clear: bool,
) -> str:
    """Write these runs, or all, and only then clear them. Say what was done."""
    mirror, lines = Mirror.of(session, runs), []
    chosen = mirror.runs()
    if save is not None:
        mirror.check_logged()
        lines.append(tables.save(mirror, jobs.path_text("--save", save)))
    if tensorboard is not None:
        from nbdist.client.metrics import events

        lines.append(events.follow(session, runs, jobs.path_text("--tensorboard", tensorboard)))
    if lines and mirror.note:
        lines.append(mirror.note)
    if clear:
        session.ask(requests.ClearMetrics([run.identity for run in chosen] if runs else None))
        lines.append(f"Cleared {wording.counted(len(chosen), 'run')}.")
    return "\n".join(lines)
