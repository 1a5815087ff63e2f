"""Ranks on the notebook's own host."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

import nbdist
from nbdist.cluster.launchers.base import Launcher
from nbdist.cluster.placement import Offer
from nbdist.messages.control import AgentConfig, HostReady

AGENT = "local"
_STOP_SECONDS = 10
# The kernel may have found nbdist through a path that a new Python would not search.
_BOOT = "import sys; sys.path.append(sys.argv.pop()); import nbdist.host.__main__"
# Left by whatever launched the notebook's server. Frameworks would trust them over ours.
_STALE = ("TORCHELASTIC_", "ROLE_", "PMI_", "PMIX_", "OMPI_COMM_WORLD_", "MPI_LOCAL")
_STALE_SLURM = ("SLURM_PROCID", "SLURM_LOCALID", "SLURM_NTASKS", "SLURM_NPROCS", "SLURM_NODEID")


class LocalAgent:
    def __init__(self, config: AgentConfig) -> None:
        env = {k: v for k, v in os.environ.items() if not k.startswith(_STALE + _STALE_SLURM)}
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-c", _BOOT, str(Path(nbdist.__file__).parent.parent)],
            stdin=subprocess.PIPE,
            stdout=self._log,
            stderr=self._log,
            env=env | dict(config.env),
            start_new_session=True,  # The stop button signals the kernel's whole process group.
        )
        assert self._process.stdin is not None
        with suppress(BrokenPipeError), self._process.stdin as stdin:
            stdin.write(json.dumps(asdict(config)).encode() + b"\n")

    def failure(self) -> str | None:
        code = self._process.poll()
        if code is None:
            return None
        said = os.pread(self._log.fileno(), 8000, 0).decode(errors="replace")
        return f"The process that supervises the ranks ended with code {code}.\n{said}".strip()

    def stop(self) -> None:
        self._process.terminate()
        try:
            self._process.wait(_STOP_SECONDS)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()
        self._log.close()


class LocalLauncher(Launcher):
    _agent: LocalAgent | None = None

    def launch(self, port: int, key: str) -> None:
        url, env = f"tcp://{self.listen_on}:{port}", dict(self.options.env)
        config = AgentConfig([url], key, AGENT, env, self.listen_on, parent=os.getpid())
        self._agent = LocalAgent(config)

    def offers(self, hosts: Mapping[str, HostReady]) -> list[Offer] | None:
        return [Offer(AGENT, hosts[AGENT])] if AGENT in hosts else None

    def failure(self) -> str | None:
        return self._agent.failure() if self._agent else None

    def stop(self) -> None:
        if self._agent is not None:
            self._agent.stop()

    def beside_notebook(self, agent: str) -> bool:
        return True
