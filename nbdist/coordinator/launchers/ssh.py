"""One agent on each host, over the user's own ssh.

ipyparallel's SSHLauncher logs in several times per host, blocking each time, passes the Python's
path unquoted, leaves a profile and a log there, and needs a new login to see an exit or to stop.
"""

import json
import os
import re
import shlex
import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import asdict

from nbdist import spawn
from nbdist.coordinator import placement
from nbdist.coordinator.launchers import remote, tunnel
from nbdist.coordinator.launchers.base import Contact
from nbdist.coordinator.launchers.process import Process
from nbdist.coordinator.placement import Offer
from nbdist.logs import log
from nbdist.protocol.control import HostReady
from nbdist.protocol.options import Options
from nbdist.protocol.tunnel import REQUEST

# ssh keeps the first value that it meets: the user's arguments come between these two.
_REQUIRED = ("-T", "-oBatchMode=yes", "-oRemoteCommand=none")
# A port that the configuration forwards is often taken, by the user's own login.
_DEFAULTS = ("-oConnectTimeout=20", "-oExitOnForwardFailure=no")
_MAX_LOGINS = 8  # A jump host's sshd drops connections once ten have yet to log in.
_OURS_OR_PYTHON3 = 'if [ -x "$0" ]; then exec "$0" "$@"; else exec python3 "$@"; fi'
# A tunnel's ssh is ended when it stalls, so no other session may rest on it.
_FOR_TUNNELS = ("-oControlMaster=no", "-oClearAllForwardings=yes")
_REQUEST = re.compile(rf"{re.escape(REQUEST)} ([\w-]+)\.")
_NO_WAY_BACK = (
    "{host} cannot reach the notebook, so nbdist logged in a second time to carry the connections "
    "over ssh. {ending}\nEach login must lead to the same machine. Or let it connect: name an "
    "interface with --env NBDIST_INTERFACE=NAME, or open ports with --env NBDIST_PORTS=FIRST-LAST."
)


class SshLauncher(remote.RemoteLauncher):
    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self._ssh = remote.program("ssh", "Install the OpenSSH client.")
        self.host_names = {f"host{index}": host for index, (host, _) in enumerate(options.hosts)}
        self._sessions: dict[str, Process] = {}
        self._tunnels: dict[str, Process] = {}
        self._awaited = list(self.host_names)

    def launch(self, contact: Contact) -> None:
        self._contact = contact
        self._env = os.environ | {"SSH_ASKPASS_REQUIRE": "never"}  # A jump host ignores BatchMode.
        self.offers({})

    def offers(self, hosts: Mapping[str, HostReady]) -> list[Offer] | None:
        self._awaited = [agent for agent in self.host_names if agent not in hosts]
        for agent in self._awaited[:_MAX_LOGINS]:
            if agent not in self._sessions:
                line = self._login(agent, self.agent_command())
                briefing = self.briefing(self._contact, agent)
                self._sessions[agent] = Process.start(line, briefing, self._env)
            elif agent not in self._tunnels and (
                request := _REQUEST.search(self._sessions[agent].said())
            ):
                self._tunnels[agent] = self._open_tunnel(agent, request[1])
        if self._awaited:
            return None
        counts = placement.counts([count for _, count in self.options.hosts], self.options.n)
        return [Offer(a, hosts[a], count) for a, count in zip(self.host_names, counts, strict=True)]

    def progress(self) -> str:
        return f"waiting for {', '.join(self.host_names[agent] for agent in self._awaited)}"

    def failure(self) -> str | None:
        """Once an agent is ready it needs ssh no more, and its heartbeat speaks for it."""
        for agent in self._awaited:
            host, session = self.host_names[agent], self._sessions.get(agent)
            if session is not None and (ending := session.ending(f"ssh to {host}")):
                hint = f"\nCheck that `ssh {shlex.quote(host)} true` works without a prompt."
                return ending + hint if session.code == 255 else ending
            if agent in self._tunnels and (ending := self._tunnels[agent].ending("That login")):
                return _NO_WAY_BACK.format(host=host, ending=ending)
        return super().failure()

    def stop(self) -> None:
        deadline = time.monotonic() + remote.PATIENCE_SECONDS
        for agent, session in self._sessions.items():
            grace = max(0.0, deadline - time.monotonic()) if agent in self.told else 0.0
            if agent in self._tunnels:  # It ends with the agent, whose own session may be dead.
                self._tunnels[agent].stop(grace, tunnel.STOP_SIGNAL)
                grace = 0.0
            session.stop(grace)
        super().stop()

    def _login(self, agent: str, command: Sequence[str], settings: Sequence[str] = ()) -> list[str]:
        """Give the ssh that runs a command of Python's on an agent's host."""
        python, *arguments = command
        # The command starts in the home folder, and quoting would hide a ~ from the shell.
        command = [f"./{python[2:]}" if python.startswith("~/") else python, *arguments]
        if python == sys.executable:
            command = ["sh", "-c", _OURS_OR_PYTHON3, *command]
        ssh = [self._ssh, *_REQUIRED, *settings, *self.options.launcher_args, *_DEFAULTS, "--"]
        return [*ssh, self.host_names[agent], f"exec {shlex.join(command)}"]

    def _open_tunnel(self, agent: str, door: str) -> Process:
        contact = self._contact
        log.info("%s cannot connect to this host, so it gets a tunnel.", self.host_names[agent])
        config = tunnel.TunnelConfig(
            self._login(agent, [self.python, "-c", tunnel.BRIDGE, door], _FOR_TUNNELS),
            self.own_address,
            [contact.port, *contact.engine_ports],
            os.getpid(),
            contact.orphan_seconds,
        )
        command = spawn.command("nbdist.coordinator.launchers", "tunnel")
        return Process.start(command, json.dumps(asdict(config)), self._env)
