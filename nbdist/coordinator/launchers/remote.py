"""What the launchers that start agents elsewhere have in common."""

import json
import os
import shutil
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict
from importlib import metadata

import nbdist
from nbdist import interfaces, spawn
from nbdist.coordinator.launchers import addresses, local
from nbdist.coordinator.launchers.base import Contact, Launcher
from nbdist.coordinator.launchers.process import Process
from nbdist.errors import StartError
from nbdist.protocol.control import CONFIG_VARIABLE, LOCAL_AGENT, AgentConfig, HostReady
from nbdist.protocol.options import Options
from nbdist.ranksets import BadOption

PATIENCE_SECONDS = 5.0  # For agents that were told to end.

# Starts Python again with --env applied, as PYTHONPATH and LD_LIBRARY_PATH need. It is one line
# with nothing of the user's in it, so it passes through any login shell.
_RESTART = (
    "import sys; del sys.path[0]; import json, os; "
    f'text = os.environ.get("{CONFIG_VARIABLE}") or sys.stdin.readline(); '
    'given = json.loads(text); config = given["config"]; '
    f'env = dict(os.environ, {CONFIG_VARIABLE}=json.dumps(config)); env.update(config["env"]); '
    'os.execve(sys.executable, [sys.executable, "-c", given["boot"]], env)'
)
# Before any message is unpickled, and in words that an old Python understands.
_BOOT = """\
import sys
sys.path[:] = [entry for entry in sys.path if entry] + {fallback!r}
import platform
def check(name, found, wanted):
    if found != wanted:
        sys.exit({mismatch!r} % (platform.node(), name, found, "the notebook", wanted))
check("Python", "%d.%d" % sys.version_info[:2], {python!r})
try:
    import nbdist
except ImportError as error:
    sys.exit({missing!r} % (sys.executable, platform.node(), error))
check("nbdist", getattr(nbdist, "__version__", "of no version"), {version!r})
import nbdist.agent.__main__
"""
_REMEDY = "or name another Python with --env NBDIST_PYTHON=PATH."
_MISMATCH = f"%s has %s %s, but %s has %s. Install the same version on both, {_REMEDY}"
_MISSING = f"%s on %s cannot import nbdist (%s). Install it there, {_REMEDY}"


class RemoteLauncher(Launcher):
    """A launcher whose agents are not its own children, and so find the coordinator by address."""

    def __init__(self, options: Options, one_host: bool = False) -> None:
        super().__init__(options)
        self.python = options.setting("PYTHON") or sys.executable
        self._addresses = ["127.0.0.1"] if one_host else addresses.own(options.setting("INTERFACE"))
        self.listen_on = self._addresses[0] if len(self._addresses) == 1 else interfaces.EVERY
        self.nearby = one_host
        self._beside: Process | None = None

    def start_beside(
        self,
        contact: Contact,
        surveys: bool = False,
        parting: Sequence[str] = (),
        leftovers: Sequence[str] = (),
    ) -> None:
        """An agent here that runs no ranks: it surveys this host, or tidies up if we are killed."""
        config = AgentConfig(
            [f"tcp://{self.own_address}:{contact.port}"],
            contact.key,
            LOCAL_AGENT,
            dict(self.options.env) if surveys else {},
            contact.logs,
            forks_ranks=surveys,
            parent=os.getpid(),
            parting=parting,
            leftovers=leftovers,
        )
        self._beside = local.start_agent(config)

    def agent_command(self) -> list[str]:
        return [self.python, "-c", _RESTART]

    def briefing(self, contact: Contact, name: str) -> str:
        """Give the line for `agent_command`, on its standard input or in CONFIG_VARIABLE."""
        config = AgentConfig(
            [f"tcp://{address}:{contact.port}" for address in self._addresses],
            contact.key,
            name,
            dict(self.options.env),
            contact.logs,
            launcher=self.options.launcher,
            orphan_seconds=contact.orphan_seconds,
        )
        boot = _BOOT.format(
            fallback=[spawn.PACKAGE_PARENT] if self.python == sys.executable else [],
            python=f"{sys.version_info.major}.{sys.version_info.minor}",
            version=nbdist.__version__,
            mismatch=_MISMATCH,
            missing=_MISSING,
        )
        return json.dumps({"boot": boot, "config": asdict(config)})

    def check(self, hosts: Sequence[HostReady]) -> None:
        holder, wanted = hosts[0].hostname, hosts[0].versions["torch"]
        with suppress(metadata.PackageNotFoundError):
            holder, wanted = "the notebook", metadata.version("torch")
        if host := with_another_torch(hosts, wanted):
            found = host.versions["torch"]
            raise StartError(_MISMATCH % (host.hostname, "torch", found, holder, wanted))

    def failure(self) -> str | None:
        return self._beside.ending(local.NAME) if self._beside else None

    def stop(self) -> None:
        if self._beside is not None:
            self._beside.stop()


def with_another_torch(hosts: Sequence[HostReady], wanted: str) -> HostReady | None:
    """Find a host with another release of torch. Builds may differ, as for a host with no GPU."""
    release = wanted.partition("+")[0]
    return next((h for h in hosts if h.versions["torch"].partition("+")[0] != release), None)


def program(name: str, remedy: str, path: str | None = None) -> str:
    if found := shutil.which(name, path=path):
        return found
    raise BadOption(f"The launcher needs {name}, which was not found. {remedy}")
