"""What the user may ask of `start`."""

import math
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from numbers import Real
from typing import Any, Self

from nbdist.protocol.scripts import Script
from nbdist.ranksets import BadOption

DEVICES = ("auto", "cuda", "cpu")
BACKENDS = ("auto", "nccl", "gloo", "native", "none")
LAUNCHERS = ("local", "mpi", "ssh", "slurm")
MAX_RANKS = 1024
MAX_RANKS_PER_HOST = 64
MAX_ORPHAN_SECONDS = 86400
LEAST_PORTS = 3  # For the control channel, tasks and output.
_HOST = r"[\w-]{1,63}(\.[\w-]{1,63})*\.?"


@dataclass(frozen=True)
class Rendezvous:
    """Where the commands of one job meet, when the user starts one on each node."""

    nnodes: int
    host: str
    port: int
    run_id: str
    node_rank: int | None  # With None, the command on `host` leads.
    ranks: int | None  # This node's. None means one per GPU.
    timeout: float  # For all nodes to join.
    local_addr: str | None = None  # At which the other nodes reach this one's ranks.
    is_host: bool | None = None  # Whether `host` is this machine, where that cannot be seen.

    def __post_init__(self) -> None:
        if not 1 <= self.nnodes <= MAX_RANKS:
            raise BadOption(f"--nnodes {self.nnodes}: give a number from 1 to {MAX_RANKS}.")
        if self.node_rank is not None and not 0 <= self.node_rank < self.nnodes:
            raise BadOption(
                f"--node-rank {self.node_rank}: with --nnodes {self.nnodes}, give a number from 0 "
                f"to {self.nnodes - 1}."
            )
        if self.ranks is not None and not 1 <= self.ranks <= MAX_RANKS_PER_HOST:
            raise BadOption(
                f"--nproc-per-node {self.ranks}: give a number from 1 to {MAX_RANKS_PER_HOST}."
            )
        if self.nnodes > 1 and not (re.fullmatch(_HOST, self.host) and 1 <= self.port <= 65535):
            raise BadOption(
                f"The nodes cannot meet at {self.host}:{self.port}. Give the leading node's name "
                "or IPv4 address, and a port from 1 to 65535."
            )
        check_seconds("The rendezvous' timeout", self.timeout)


@dataclass(frozen=True)
class Options:
    n: int | None = None
    device: str = "auto"
    gpus: tuple[int, ...] | None = None
    backend: str = "auto"
    env: Mapping[str, str] = field(default_factory=dict)
    launcher: str = "local"
    hosts: tuple[tuple[str, int | None], ...] = ()
    launcher_args: tuple[str, ...] = ()
    sync: str | None = None  # An absolute path.
    rendezvous: Rendezvous | None = None  # With one, the launcher is "nodes".
    script: Script | None = None  # Only `nbdist run` gives one.

    def __post_init__(self) -> None:
        if self.rendezvous is not None:
            self._check_nodes()
        launchers = LAUNCHERS if self.rendezvous is None else ("nodes",)
        for name, allowed in (("device", DEVICES), ("backend", BACKENDS), ("launcher", launchers)):
            if getattr(self, name) not in allowed:
                raise BadOption(f"--{name} {getattr(self, name)}: use {', '.join(allowed)}.")
        most = MAX_RANKS_PER_HOST if self.launcher == "local" else MAX_RANKS
        if self.n is not None and (type(self.n) is not int or not 1 <= self.n <= most):
            where = " on one host" if self.launcher == "local" else ""
            raise BadOption(f"-n {self.n}: give a whole number of ranks from 1 to {most}{where}.")
        if self.device == "cpu" and (self.gpus is not None or self.backend == "nccl"):
            other = "--gpus" if self.gpus is not None else "--backend nccl"
            raise BadOption(f"--device cpu and {other} contradict each other. Leave one out.")
        remote = {"--hosts": self.hosts, "--launcher-arg": self.launcher_args, "--sync": self.sync}
        if self.launcher == "local" and (flag := next(filter(remote.get, remote), None)):
            raise BadOption(f"{flag} needs --launcher ssh, mpi or slurm.")
        if self.launcher == "ssh" and not self.hosts:
            raise BadOption("--launcher ssh needs --hosts, as in --hosts a:2,b:2.")
        if self.hosts:
            self._check_hosts()
        _ = self.ports, self.orphan_seconds

    def changed(self, changes: Mapping[str, Any]) -> Self:
        """Give the options for a restart, less any that suited only the old launcher or hosts."""
        dropped: dict[str, Any] = {}
        if changes.get("launcher", self.launcher) != self.launcher:
            dropped |= {"hosts": (), "launcher_args": (), "rendezvous": None}
        if changes.get("launcher") == "local":
            dropped["sync"] = None
        if any(count for _, count in changes.get("hosts", ())):
            dropped["n"] = None
        return replace(self, **dropped | dict(changes))

    def setting(self, name: str) -> str | None:
        """NBDIST_`name`, from --env or else the notebook's environment."""
        return self.env.get(f"NBDIST_{name}", os.environ.get(f"NBDIST_{name}")) or None

    @property
    def is_lasting(self) -> bool:
        """Whether a name lets the ranks outlive their starter. A script ends with its command."""
        return self.script is None or self.script.stays_open

    @property
    def demands_gpus(self) -> str | None:
        """The flag that does."""
        demands = {
            "--device cuda": self.device == "cuda",
            "--gpus": self.gpus is not None,
            "--backend nccl": self.backend == "nccl",
        }
        return next((flag for flag, made in demands.items() if made), None)

    @property
    def ports(self) -> range:
        """Give the ports on which the coordinator may listen for other hosts. Empty for any."""
        if self.launcher == "local" or (text := self.setting("PORTS")) is None:
            return range(0)
        match = re.fullmatch(r"([0-9]{1,5})-([0-9]{1,5})", text.strip())
        ports = range(int(match[1]), int(match[2]) + 1) if match else range(0)
        if len(ports) < LEAST_PORTS or ports[0] < 1 or ports[-1] > 65535:
            raise BadOption(
                f"NBDIST_PORTS={text}: give a range of at least {LEAST_PORTS} ports from 1 to "
                "65535, as in 40000-40019."
            )
        return ports

    @property
    def orphan_seconds(self) -> int | None:
        if (text := self.setting("ORPHAN_SECONDS")) is None:
            return None
        if not (re.fullmatch(r"[0-9]{1,5}", text) and 5 <= int(text) <= MAX_ORPHAN_SECONDS):
            raise BadOption(
                f"NBDIST_ORPHAN_SECONDS={text}: give a whole number from 5 to {MAX_ORPHAN_SECONDS}."
            )
        return int(text)

    def _check_nodes(self) -> None:
        rivals = {
            "--launcher": self.launcher not in ("local", "nodes"),
            "-n": self.n,
            "--hosts": self.hosts,
            "--launcher-arg": self.launcher_args,
        }
        if flag := next(filter(rivals.get, rivals), None):
            raise BadOption(f"{flag} is not for a job with a command on each node. Leave it out.")
        object.__setattr__(self, "launcher", "nodes")

    def _check_hosts(self) -> None:
        names = [host for host, _ in self.hosts]
        for host, count in self.hosts:
            if names.count(host) > 1:
                raise BadOption(f"--hosts names {host} twice. Name it once, with all its ranks.")
            if (count or 0) > MAX_RANKS_PER_HOST:
                raise BadOption(
                    f"--hosts {host}:{count}: a host takes at most {MAX_RANKS_PER_HOST} ranks."
                )
        counted = sum(count or 0 for _, count in self.hosts)
        free = sum(count is None for _, count in self.hosts)
        least, most = counted + free, counted + free * MAX_RANKS_PER_HOST
        if least > MAX_RANKS:
            raise BadOption(f"--hosts asks for {least} ranks. The most is {MAX_RANKS}.")
        if self.n is not None and not least <= self.n <= most:
            allowed = f"{least} to {most}" if free else least
            raise BadOption(f"-n {self.n}: these --hosts take {allowed} ranks. Leave -n out.")
        if self.launcher == "mpi" and self.n is None and counted and free:
            raise BadOption("--hosts: for mpiexec, give every host its number of ranks, or add -n.")


# Those that `start` takes. Only `nbdist run` gives the others.
START_OPTIONS = tuple(f.name for f in fields(Options) if f.name not in ("rendezvous", "script"))


def read(**given: Any) -> dict[str, Any]:
    """Options' fields from what a user passed, as text or as values. None means not given."""
    readers: dict[str, Callable[[Any], Any]] = {
        "gpus": _gpus,
        "env": _env,
        "hosts": _hosts,
        "launcher_args": _words,
        "sync": _folder,
    }
    return {
        name: readers[name](value) if name in readers else value
        for name, value in given.items()
        if value is not None
    }


def _words(given: str | Iterable[str]) -> tuple[str, ...]:
    return (given,) if isinstance(given, str) else tuple(given)


def _folder(given: str | os.PathLike[str]) -> str:
    folder = os.path.abspath(os.path.expanduser(given))
    if not os.fspath(given) or folder == "/":
        raise BadOption(f"--sync {given!r}: name the folder of your modules, as in --sync src.")
    return folder


def _gpus(given: str | int | Sequence[int]) -> tuple[int, ...]:
    words = given.strip("[] ").replace(",", " ").split() if isinstance(given, str) else given
    texts = [str(word) for word in ([words] if isinstance(words, int) else words)]
    if not texts or not all(text.isdecimal() for text in texts):
        raise BadOption(f"--gpus {given}: give GPU numbers, as in 0,2.")
    return tuple(map(int, texts))


def _env(given: Mapping[str, Any] | str | Iterable[str]) -> dict[str, str]:
    if isinstance(given, Mapping):
        pairs = [
            (name, "=", os.fspath(v) if isinstance(v, os.PathLike) else str(v))
            for name, v in given.items()
        ]
    else:
        pairs = [text.partition("=") for text in _words(given)]
    for name, equals, value in pairs:
        if not (name and equals) or "=" in name or "\0" in name + value:
            raise BadOption(f"--env {name}{equals}{value}: write it as KEY=VALUE.")
    return {name: value for name, _, value in pairs}


def _hosts(given: str | Mapping[str, int] | Iterable[str]) -> tuple[tuple[str, int | None], ...]:
    if isinstance(given, Mapping):
        given = [f"{host}:{count}" for host, count in given.items()]
    hosts = []
    for entry in re.split(r",(?![^\[]*\])", given) if isinstance(given, str) else given:
        host, colon, count = entry.strip().partition(":")
        named = host and host.isprintable() and not host.startswith("-")
        if not named or (colon and not (count.isdecimal() and int(count))):
            raise BadOption(
                f"--hosts {entry!r}: write each host as NAME or NAME:RANKS, as in a:2,b:2."
            )
        hosts += [(name, int(count) if colon else None) for name in _expanded(host)]
    return tuple(hosts)


def _expanded(host: str) -> list[str]:
    """Slurm's ranges: gpu[01-03,7] is four hosts."""
    if "[" not in host and "]" not in host:
        return [host]
    found = re.fullmatch(r"([^][]*)\[(\d+(?:-\d+)?(?:,\d+(?:-\d+)?)*)\](.*)", host, re.ASCII)
    ends = [part.split("-") for part in found[2].split(",")] if found else []
    sizes = [int(each[-1]) - int(each[0]) + 1 for each in ends]
    if not found or min(sizes) < 1:
        raise BadOption(f"--hosts {host!r}: write a range from low to high, as in gpu[01-04,7].")
    tails = _expanded(found[3])
    if sum(sizes) * len(tails) > MAX_RANKS:
        raise BadOption(f"--hosts {host!r} is more than {MAX_RANKS} hosts, which is the most.")
    return [
        f"{found[1]}{number:0{len(each[0])}}{tail}"
        for each in ends
        for number in range(int(each[0]), int(each[-1]) + 1)
        for tail in tails
    ]


def check_seconds(flag: str, seconds: float) -> None:
    if not (isinstance(seconds, Real) and seconds > 0 and math.isfinite(seconds)):
        raise BadOption(f"{flag} {seconds}: give a number of seconds above 0.")
