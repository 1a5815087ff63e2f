"""One agent on each node, started by the command that the user ran there."""

import errno
import json
import os
import time
from collections.abc import Mapping, Sequence
from dataclasses import asdict, astuple, replace
from typing import Any

import zmq

from nbdist import interfaces, ranksets
from nbdist.coordinator.launchers import addresses, local, remote
from nbdist.coordinator.launchers.base import Contact
from nbdist.coordinator.placement import Offer
from nbdist.coordinator.sockets import Authenticator
from nbdist.diagnostics import wording
from nbdist.errors import StartError
from nbdist.protocol import channel, joining
from nbdist.protocol.control import LOCAL_AGENT, AgentConfig, HostReady
from nbdist.protocol.joining import Join
from nbdist.protocol.options import Options

_MISMATCH = "{} has {} {}, but the leading node has {}. Install the same version on both."


class Desk:
    """The socket at the rendezvous, which admits only a holder of the key file."""

    def __init__(self, address: str, port: int, key: str) -> None:
        self._guard = Authenticator()
        self._guard.admit(b"nodes", key)
        self._socket = self._guard.guarded(zmq.ROUTER, b"nodes", key)
        self._socket.router_mandatory = self._socket.router_handover = True
        try:
            self._socket.bind(f"tcp://{address}:{port}")
        except zmq.ZMQError as error:
            self.close()
            raise StartError(
                f"The leading node cannot listen on port {port}: {os.strerror(error.errno or 0)}. "
                "Give this job a port of its own, and node rank 0 to only one command."
            ) from None

    def requests(self) -> list[tuple[bytes, dict[str, Any]]]:
        """Give what has come, each after its sender."""
        self._guard.answer()
        return [(sender, json.loads(text)) for sender, text in channel.arrivals(self._socket)]

    def tell(self, follower: bytes, **answer: object) -> bool:
        """Send an answer, and say whether the follower is still connected."""
        try:
            self._socket.send_multipart([follower, json.dumps(answer).encode()], zmq.NOBLOCK)
        except zmq.ZMQError as error:
            if error.errno != errno.EHOSTUNREACH:
                raise
            return False
        return True

    def close(self) -> None:
        self._guard.context.destroy(linger=200)


class NodesLauncher(local.LocalLauncher):
    """Starts this node's agent, and gives each follower what it needs to start its own."""

    nearby = False

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        assert options.rendezvous is not None
        self._rendezvous = options.rendezvous
        self._key = joining.ensure_key(joining.key_file()) if self._rendezvous.nnodes > 1 else ""
        self._nodes = {LOCAL_AGENT: Join.of(self._rendezvous)}
        self._followers: dict[str, bytes] = {}  # Each one's name at the desk, by its agent's.
        self._refusal = ""  # The last.
        self._starting = True
        self._desk: Desk | None = None
        if named := options.setting("INTERFACE"):
            self.listen_on = addresses.own(named)[0]
        elif self._key:  # As torchrun does: this node may call itself localhost, and others not.
            self.listen_on = interfaces.EVERY

    def launch(self, contact: Contact) -> None:
        self._contact, self._deadline = contact, time.monotonic() + self._rendezvous.timeout
        if self._key:  # First, so that the agent cannot choose this port for MASTER_PORT.
            self._desk = Desk(self.listen_on, self._rendezvous.port, self._key)
        super().launch(contact)

    def offers(self, hosts: Mapping[str, HostReady]) -> list[Offer] | None:
        self._attend()
        if len(self._nodes) < self._rendezvous.nnodes:
            if time.monotonic() > self._deadline:
                raise StartError(self._overdue())
            return None
        if not self._nodes.keys() <= hosts.keys():
            return None
        self._starting = False
        # An agent that reached us by loopback is on this machine, and has the address of that.
        found = [node.address or hosts[agent].address for agent, node in self._nodes.items()]
        outward = next((address for address in found if not interfaces.is_loopback(address)), None)

        def offer(agent: str) -> Offer:
            node, host = self._nodes[agent], hosts[agent]
            address, interface = host.address, host.interface
            if outward and interfaces.is_loopback(address):
                address, interface = interfaces.route_to(outward)
            address, interface = node.address or address, node.interface or interface
            host = replace(host, address=address, interface=interface, routes={})
            return Offer(agent, host, node.ranks, node=agent)

        def order(agent: str) -> tuple[int, str, int]:
            node = self._nodes[agent]
            return node.node_rank or 0, node.hostname, node.pid

        return [offer(agent) for agent in (LOCAL_AGENT, *sorted(self._followers, key=order))]

    def check(self, hosts: Sequence[HostReady]) -> None:
        wanted = hosts[0].versions["torch"]
        if host := remote.with_another_torch(hosts, wanted):
            found = host.versions["torch"]
            raise StartError(_MISMATCH.format(host.hostname, "torch", found, wanted))

    def progress(self) -> str:
        if len(self._nodes) == self._rendezvous.nnodes:
            return super().progress()
        return f"waiting for {self._missing()}{self._refusal and f' ({self._refusal})'}"

    def failure(self) -> str | None:
        """Once the agents are ready, their heartbeats speak for the followers."""
        self._attend()
        for agent, follower in self._followers.items() if self._starting else ():
            if self._desk is not None and not self._desk.tell(follower):
                return f"The command on {self._nodes[agent].hostname} ended after it had joined."
        return super().failure()

    def stop(self) -> None:
        ended = self.farewell and astuple(self.farewell)
        if (desk := self._desk) is not None:
            for agent, follower in self._followers.items():
                desk.tell(follower, ended=ended, told=agent in self.told)
        super().stop()
        if desk is not None:  # A follower disconnects when all that it started has ended.
            deadline = time.monotonic() + remote.PATIENCE_SECONDS
            told = [self._followers[agent] for agent in self.told if agent in self._followers]
            while any(map(desk.tell, told)) and time.monotonic() < deadline:
                time.sleep(0.01)
                desk.requests()  # ZeroMQ notices a departure only as it reads.
            desk.close()

    def _attend(self) -> None:
        """Admit or refuse each follower that has come."""
        if (desk := self._desk) is None:
            return
        for follower, request in desk.requests():
            theirs, hostname = request["versions"], request["hostname"]
            for name, ours in joining.versions().items():
                if theirs[name] != ours:
                    mismatch = _MISMATCH.format(hostname, name, theirs[name], ours)
                    desk.tell(follower, refused=mismatch)
                    if self._starting:
                        raise StartError(mismatch)
                    break
            else:
                self._consider(desk, follower, Join(**request["join"]))

    def _consider(self, desk: Desk, follower: bytes, join: Join) -> None:
        if not self._starting and join.run_id == self._rendezvous.run_id:
            gone = [self._nodes[a] for a, name in self._followers.items() if not desk.tell(name)]
            if any(node.node_rank == join.node_rank for node in gone):
                return  # It waits for a restart, at which it takes the place of that one.
        if objection := self._objection(join):
            self._refusal = f"{join.hostname} was refused: {objection}"
            desk.tell(follower, refused=f"{self._refusal}.")
            return
        agent, contact = f"node{join.node_rank or len(self._nodes)}", self._contact
        self._nodes[agent], self._followers[agent] = join, follower
        config = AgentConfig(
            [],
            contact.key,
            agent,
            logs=contact.logs,
            launcher=self.options.launcher,
            orphan_seconds=contact.orphan_seconds,
        )
        desk.tell(follower, agent=asdict(config), port=contact.port)

    def _objection(self, join: Join) -> str | None:
        own = self._rendezvous
        holders = {node.node_rank: node.hostname for node in self._nodes.values()}
        if join.run_id != own.run_id:
            return (
                f"its --rdzv-id is {join.run_id!r}, and port {own.port} serves {own.run_id!r}. "
                "Give each job a port of its own"
            )
        if join.nnodes != own.nnodes:
            return f"it has --nnodes {join.nnodes}, and the leading node {own.nnodes}"
        if (join.node_rank is None) != (own.node_rank is None):
            return "--node-rank is for every node or for none"
        if join.node_rank is not None and join.node_rank in holders:
            return f"{holders[join.node_rank]} has --node-rank {join.node_rank} already"
        if len(self._nodes) == own.nnodes:
            return f"the job has its {own.nnodes} nodes already"
        return None

    def _missing(self) -> str:
        nnodes = self._rendezvous.nnodes
        if self._rendezvous.node_rank is None:
            return wording.counted(nnodes - len(self._nodes), "more node")
        absent = set(range(nnodes)) - {node.node_rank for node in self._nodes.values()}
        return f"node {ranksets.named(sorted(absent))}"

    def _overdue(self) -> str:
        own = self._rendezvous
        present = ", ".join(node.hostname for node in self._nodes.values())
        advice = (
            f"Run the command on each node. Each must reach {own.host}:{own.port}, and have the "
            f"key in {joining.key_file()}"
        )
        return (
            f"Waited {own.timeout:g} s for {self._missing()}. "
            f"{len(self._nodes)} of {own.nnodes} came: {present}. {self._refusal or advice}."
        )
