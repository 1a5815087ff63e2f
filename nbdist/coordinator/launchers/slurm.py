"""Agents as the tasks of a Slurm step: in the notebook's allocation, or else in a new job."""

import os
import shutil
import tempfile
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from nbdist.coordinator import placement
from nbdist.coordinator.launchers import remote, slurm_queue, slurm_requests
from nbdist.coordinator.launchers.base import Contact, tasks
from nbdist.coordinator.launchers.process import Process, abridged
from nbdist.coordinator.launchers.slurm_queue import Job
from nbdist.coordinator.placement import Offer
from nbdist.errors import StartError
from nbdist.protocol.control import HostReady
from nbdist.protocol.options import Options

_QUICKEST_POLL_SECONDS, _SLOWEST_POLL_SECONDS = 0.5, 15.0
_COMPLETING_SECONDS = 3.0
# Of the step that the notebook is in. srun would take them as requests.
_STALE = ("SLURM_CPU_BIND", "SLURM_MEM_BIND", "SLURM_DISTRIBUTION", "SLURM_PTY_")


class SlurmLauncher(remote.RemoteLauncher):
    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self._job = os.environ.get("SLURM_JOB_ID", "")
        self._in_allocation = bool(self._job)
        for name in ("srun",) if self._job else ("sbatch", "scancel", "sinfo"):
            remote.program(name, "Run the notebook on a host that can submit Slurm jobs.")
        remote.program("squeue", "Run the notebook on a host that can submit Slurm jobs.")
        self._cluster: str | None = None
        self._step: Process | None = None
        self._folder: Path | None = None
        self._known = Job("RUNNING" if self._job else "PENDING")
        self._began = self._asked_at = time.monotonic()
        self._starting = True
        self._ending: str | None = None

    def launch(self, contact: Contact) -> None:
        briefing = self.briefing(contact, "task")
        if self._in_allocation:
            env = {n: v for n, v in slurm_queue.environment().items() if not n.startswith(_STALE)}
            srun = ["srun", *slurm_requests.for_step(self.options, env), *self.agent_command()]
            self._step = Process.start(srun, briefing, env)
        else:
            self._submit(briefing)
            cancel = slurm_queue.cancel_command(self._job, self._cluster)
            self.start_beside(contact, parting=cancel, leftovers=[str(self._folder)])

    def offers(self, hosts: Mapping[str, HostReady]) -> list[Offer] | None:
        if not (agents := tasks(hosts)):
            return None
        self._starting = False
        return arrange(agents, self.options)

    def progress(self) -> str:
        return f"waiting for Slurm job {self._job}, which is {self._known.describe()}"

    def failure(self) -> str | None:
        """Slurm's controller is asked only while the job starts, and after trouble."""
        now = time.monotonic()
        pause = min(max((now - self._began) / 10, _QUICKEST_POLL_SECONDS), _SLOWEST_POLL_SECONDS)
        step_ended = self._step is not None and self._step.code is not None
        if step_ended or (self._starting and now - self._asked_at > pause):
            self.inquire()
        return self._ending or super().failure()

    def inquire(self) -> None:
        if self._ending is not None or not self._job:
            return
        job, deadline = self._look_up(), time.monotonic() + _COMPLETING_SECONDS
        # That state hides the real one until the last process has ended.
        while job.state == "COMPLETING" and not slurm_queue.ending(job, ""):
            if time.monotonic() > deadline:
                break
            time.sleep(0.2)
            job = self._look_up()
        log = self._log()
        if why := slurm_queue.ending(job, log):
            self._ending = f"Slurm job {self._job} {why}."
        elif not job.live:
            self._ending = f"Slurm job {self._job} has ended: {job.describe()}.\n{log}".strip()
        elif self._step is not None:
            self._ending = self._step.ending("srun")

    def stop(self) -> None:
        if self._step is not None:
            self._step.stop(remote.PATIENCE_SECONDS if self.all_told else 0.0)
        if self._job and not self._in_allocation:
            slurm_queue.run(slurm_queue.cancel_command(self._job, self._cluster))
            deadline = time.monotonic() + remote.PATIENCE_SECONDS
            while self._look_up().state == "COMPLETING" and time.monotonic() < deadline:
                time.sleep(0.1)
        super().stop()
        if self._folder is not None:
            shutil.rmtree(self._folder, ignore_errors=True)

    def _submit(self, briefing: str) -> None:
        options = slurm_requests.with_users_defaults(self.options, os.environ)
        gpus = options.demands_gpus is not None or (
            options.device == "auto"
            and slurm_queue.has_gpus(
                slurm_requests.partition(options, os.environ),
                slurm_requests.clusters(options, os.environ),
            )
        )
        # A node writes the job's log, and home is what nodes are surest to share.
        cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        try:
            cache.mkdir(parents=True, exist_ok=True)
            self._folder = Path(tempfile.mkdtemp(prefix="nbdist-job-", dir=cache))
        except OSError as error:
            raise StartError(
                f"Cannot make a folder for the job's log in {cache}: {error.strerror}. "
                "Set XDG_CACHE_HOME to a folder that the nodes share."
            ) from None
        log = str(self._folder / "log").replace("%", "%%")
        job = [f"--output={log}", *slurm_requests.for_job(options, gpus)]
        step = [*slurm_requests.job_command(options), *self.agent_command()]
        self._job, _, self._cluster = slurm_queue.submit(job, step, briefing).partition(";")

    def _look_up(self) -> Job:
        self._known = slurm_queue.look_up(self._job, self._cluster) or self._known
        self._asked_at = time.monotonic()
        return self._known

    def _log(self) -> str:
        if self._step is not None:
            return self._step.said()
        with suppress(OSError), open(f"{self._folder}/log", "rb") as file:
            return abridged(file.fileno())
        return f"It left no log in {self._folder}. Do the nodes share that folder?"


def arrange(agents: Mapping[str, HostReady], options: Options) -> list[Offer]:
    """Host by host, however Slurm dealt out the tasks."""
    wanted = dict(options.hosts)
    nodes = {agent: host.task.node if host.task else "" for agent, host in agents.items()}
    order = {node: index for index, node in enumerate(dict.fromkeys([*wanted, *nodes.values()]))}
    names = sorted(agents, key=lambda agent: order[nodes[agent]])
    counts = placement.counts([wanted.get(nodes[agent]) for agent in names], options.n)
    # A task that has a node's GPUs to itself gets a rank for each. Any other is one rank.
    alone = len(set(nodes.values())) == len(agents)
    on_gpus = options.device != "cpu" and all(host.gpus for host in agents.values())
    default = None if alone and (on_gpus or len(agents) == 1) else 1
    return [
        Offer(agent, agents[agent], default if count is None else count)
        for agent, count in zip(names, counts, strict=True)
        if count != 0
    ]
