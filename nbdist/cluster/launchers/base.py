"""What the fleet asks of a launcher."""

from abc import ABC, abstractmethod
from collections.abc import Mapping

from nbdist.cluster.options import Options
from nbdist.cluster.placement import Offer
from nbdist.messages.control import HostReady


class Launcher(ABC):
    can_replace = True
    listen_on = "127.0.0.1"

    def __init__(self, options: Options) -> None:
        self.options = options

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

    def beside_notebook(self, agent: str) -> bool:
        return False
