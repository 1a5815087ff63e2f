"""One agent on each host, over the user's own ssh.

ipyparallel's SSHLauncher logs in several times per host, blocking each time, passes the Python's
path unquoted, leaves a profile and a log there, and needs a new login to see an exit or to stop.
"""

import os
import shlex
import sys
import time
from collections.abc import Mapping

from nbdist.coordinator import placement
from nbdist.coordinator.launchers import remote
from nbdist.coordinator.launchers.base import Contact
from nbdist.coordinator.launchers.process import Process
from nbdist.coordinator.placement import Offer
from nbdist.protocol.control import HostReady
from nbdist.protocol.options import Options

# ssh keeps the first value that it meets: the user's arguments come between these two.
_REQUIRED = ("-T", "-oBatchMode=yes", "-oRemoteCommand=none")
# A port that the configuration forwards is often taken, by the user's own login.
_DEFAULTS = ("-oConnectTimeout=20", "-oExitOnForwardFailure=no")
_MAX_LOGINS = 8  # A jump host's sshd drops connections once ten have yet to log in.
_OURS_OR_PYTHON3 = 'if [ -x "$0" ]; then exec "$0" "$@"; else exec python3 "$@"; fi'


class SshLauncher(remote.RemoteLauncher):
    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self._ssh = remote.program("ssh", "Install the OpenSSH client.")
        self.host_names = {f"host{index}": host for index, (host, _) in enumerate(options.hosts)}
        self._sessions: dict[str, Process] = {}
        self._awaited = list(self.host_names)

    def launch(self, contact: Contact) -> None:
        python, *arguments = self.agent_command()
        # The command starts in the home folder, and quoting would hide a ~ from the shell.
        command = [f"./{python[2:]}" if python.startswith("~/") else python, *arguments]
        if python == sys.executable:
            command = ["sh", "-c", _OURS_OR_PYTHON3, *command]
        ssh = [self._ssh, *_REQUIRED, *self.options.launcher_args, *_DEFAULTS, "--"]
        env = os.environ | {"SSH_ASKPASS_REQUIRE": "never"}  # A jump host ignores BatchMode.

        def log_in(agent: str) -> Process:
            line = [*ssh, self.host_names[agent], f"exec {shlex.join(command)}"]
            return Process.start(line, self.briefing(contact, agent), env)

        self._log_in = log_in
        self.offers({})

    def offers(self, hosts: Mapping[str, HostReady]) -> list[Offer] | None:
        self._awaited = [agent for agent in self.host_names if agent not in hosts]
        for agent in self._awaited[:_MAX_LOGINS]:
            if agent not in self._sessions:
                self._sessions[agent] = self._log_in(agent)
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
        return super().failure()

    def stop(self) -> None:
        deadline = time.monotonic() + remote.PATIENCE_SECONDS
        for agent, session in self._sessions.items():
            session.stop(max(0.0, deadline - time.monotonic()) if agent in self.told else 0.0)
        super().stop()
