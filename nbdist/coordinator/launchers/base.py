"""What the coordinator asks of a launcher."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from nbdist import interfaces
from nbdist.coordinator.placement import Offer
from nbdist.protocol.control import HostReady
from nbdist.protocol.options import Options
from nbdist.protocol.requests import Farewell


@dataclass(frozen=True)
class Contact:
    """How agents reach the coordinator, where they log, and for how long they outlast it."""

    port: int
    key: str = field(repr=False)
    logs: str
    orphan_seconds: int
    engine_ports: tuple[int, int]


class Launcher(ABC):
    """Gets an agent running on each host. The launcher's thread owns it, so its calls may block."""

    can_replace = True
    nearby = False  # Whether its ranks are on this host.
    listen_on = interfaces.LOOPBACK

    def __init__(self, options: Options) -> None:
        """Checks what it can, and starts nothing."""
        self.options = options
        self.host_names: Mapping[str, str] = {}  # What the user calls each agent's host.
        # At the end: the agents that were told to go, and whether that is all of them.
        self.told: Collection[str] = ()
        self.all_told = False
        self.farewell: Farewell | None = None  # At the end too, unless that is for a restart.

    @property
    def own_address(self) -> str:
        """The address at which a process on this host reaches the coordinator."""
        return interfaces.LOOPBACK if self.listen_on == interfaces.EVERY else self.listen_on

    @abstractmethod
    def launch(self, contact: Contact) -> None:
        """Start the agents, without waiting for them."""

    @abstractmethod
    def offers(self, hosts: Mapping[str, HostReady]) -> list[Offer] | None:
        """Give the agents that run ranks, in rank order, once all are among `hosts`."""

    @abstractmethod
    def failure(self) -> str | None:
        """Why the launcher's own processes have ended, if they have."""

    @abstractmethod
    def stop(self) -> None:
        """Returns once everything that it started has ended."""

    def check(self, hosts: Sequence[HostReady]) -> None:  # noqa: B027
        """Raise StartError if ranks on these hosts cannot work together."""

    def progress(self) -> str:
        """What the start is doing while there are no offers."""
        return "importing torch"

    def inquire(self) -> None:  # noqa: B027
        """Something has ended. Find out now whether `failure` has more to say."""


def tasks(hosts: Mapping[str, HostReady]) -> dict[str, HostReady] | None:
    """The agents that mpiexec or srun started, in its order, once all of them are ready."""
    found = [(host.task, agent, host) for agent, host in list(hosts.items()) if host.task]
    if not found or len(found) < found[0][0].size:
        return None
    return {agent: host for _, agent, host in sorted(found, key=lambda one: one[0].rank)}
