"""Ranks on the notebook's own host."""

import json
import os
import sys
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path

import nbdist
from nbdist.coordinator.launchers.base import Launcher
from nbdist.coordinator.launchers.process import Process
from nbdist.coordinator.placement import Offer
from nbdist.protocol.control import AgentConfig, HostReady

AGENT = "local"
NAME = "The process that supervises the ranks"
# The kernel may have found nbdist through a path that a new Python would not search.
PACKAGE_PARENT = str(Path(nbdist.__file__).parent.parent)
_BOOT = "import sys; sys.path.append(sys.argv.pop()); import nbdist.agent.__main__"


def start_agent(config: AgentConfig) -> Process:
    command = [sys.executable, "-P", "-c", _BOOT, PACKAGE_PARENT]
    return Process.start(command, json.dumps(asdict(config)), os.environ | config.env)


class LocalLauncher(Launcher):
    _agent: Process | None = None

    def launch(self, port: int, key: str) -> None:
        url, env = f"tcp://{self.listen_on}:{port}", dict(self.options.env)
        config = AgentConfig([url], key, AGENT, env, self.listen_on, parent=os.getpid())
        self._agent = start_agent(config)

    def offers(self, hosts: Mapping[str, HostReady]) -> list[Offer] | None:
        return [Offer(AGENT, hosts[AGENT])] if AGENT in hosts else None

    def failure(self) -> str | None:
        return self._agent.ending(NAME) if self._agent else None

    def stop(self) -> None:
        if self._agent is not None:
            self._agent.stop()

    def beside_notebook(self, agent: str) -> bool:
        return True
