"""What the fleet asks of a launcher."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping

from nbdist.coordinator.placement import Offer
from nbdist.protocol.control import HostReady
from nbdist.protocol.options import Options


class Launcher(ABC):
    can_replace = True
    listen_on = "127.0.0.1"

    def __init__(self, options: Options) -> None:
        """Checks what it can, and starts nothing."""
        self.options = options
        # At the end: the agents that were told to go, and whether that is all of them.
        self.told: Collection[str] = ()
        self.all_told = False

    @abstractmethod
    def launch(self, port: int, key: str) -> None:
        """Start the agents, one of them with the controller. Returns at once."""

    @abstractmethod
    def offers(self, hosts: Mapping[str, HostReady]) -> list[Offer] | None:
        """In rank order, once all the agents that run ranks are among `hosts`."""

    @abstractmethod
    def failure(self) -> str | None:
        """Why the launcher's own processes have ended, if they have."""

    @abstractmethod
    def stop(self) -> None:
        """Returns once everything that it started has ended."""

    def progress(self) -> str:
        """What the start is doing while there are no offers."""
        return "importing torch"

    def inquire(self) -> None:  # noqa: B027
        """Something has ended. Find out now whether `failure` has more to say."""

    def name_of(self, agent: str) -> str | None:
        """What the user calls its host."""
        return None

    def beside_notebook(self, agent: str) -> bool:
        return False
