"""Ranks on the coordinator's own host."""

import json
import os
from collections.abc import Mapping
from dataclasses import asdict

from nbdist import spawn
from nbdist.coordinator.launchers.base import Contact, Launcher
from nbdist.coordinator.launchers.process import Process
from nbdist.coordinator.placement import Offer
from nbdist.protocol.control import LOCAL_AGENT, AgentConfig, HostReady

NAME = "The process that supervises the ranks"


def start_agent(config: AgentConfig) -> Process:
    command = spawn.command("nbdist.agent")
    return Process.start(command, json.dumps(asdict(config)), os.environ | config.env)


class LocalLauncher(Launcher):
    nearby = True
    _agent: Process | None = None

    def launch(self, contact: Contact) -> None:
        url, env = f"tcp://{self.own_address}:{contact.port}", dict(self.options.env)
        config = AgentConfig([url], contact.key, LOCAL_AGENT, env, contact.logs, parent=os.getpid())
        self._agent = start_agent(config)

    def offers(self, hosts: Mapping[str, HostReady]) -> list[Offer] | None:
        return [Offer(LOCAL_AGENT, hosts[LOCAL_AGENT])] if LOCAL_AGENT in hosts else None

    def failure(self) -> str | None:
        return self._agent.ending(NAME) if self._agent else None

    def stop(self) -> None:
        if self._agent is not None:
            self._agent.stop()
