"""Stops a cluster without losing its trained state in silence."""

from typing import Protocol

from nbdist.client.observer import Observer
from nbdist.errors import DistributedError
from nbdist.protocol import requests
from nbdist.protocol.status import ClusterStatus
from nbdist.ranksets import BadOption

_ALIVE = ("ready", "degraded", "broken")


class Stoppable(Protocol):
    """What this needs of a Session."""

    def cluster_status(self) -> ClusterStatus: ...

    def submit(self, spec: requests.JobSpec, observer: Observer) -> object: ...

    def stop(self) -> None: ...


def save_and_stop(session: Stoppable, observer: Observer, force: bool = False) -> None:
    """Write the latest state to the snapshots' folder, if there is one, and stop.

    If it cannot be written this raises, and the ranks go on. `force` stops without trying.
    """
    status = session.cluster_status()
    lost = status.unwritten if status.state in _ALIVE else ""
    if lost and status.folder and not force:
        lost = ""
        try:
            session.submit(requests.LastSnapshot(), observer)
        except (DistributedError, BadOption) as error:
            if (status := session.cluster_status()).state in _ALIVE and status.unwritten:
                raise BadOption(
                    f"The ranks were not stopped, since that would lose {status.unwritten}. {error}"
                    "\nStop them anyway with `%dist stop --force`."
                ) from None
    session.stop()
    if lost:
        remedy = "" if status.folder else " `%dist snapshot --dir PATH` would have written it."
        observer.say(f"With the ranks goes {lost}.{remedy}")
