"""What the user may ask of `start`."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from nbdist.cluster.ranksets import BadOption

DEVICES = ("auto", "cuda", "cpu")
BACKENDS = ("auto", "nccl", "gloo", "native", "none")
LAUNCHERS = ("local", "mpi", "ssh", "slurm")
MOST_RANKS = 1024
MOST_RANKS_PER_HOST = 64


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

    def __post_init__(self) -> None:
        for name, allowed in (("device", DEVICES), ("backend", BACKENDS), ("launcher", LAUNCHERS)):
            if getattr(self, name) not in allowed:
                raise BadOption(f"--{name} {getattr(self, name)}: use {', '.join(allowed)}.")
        most = MOST_RANKS_PER_HOST if self.launcher == "local" else MOST_RANKS
        if self.n is not None and (type(self.n) is not int or not 1 <= self.n <= most):
            where = " on one host" if self.launcher == "local" else ""
            raise BadOption(f"-n {self.n}: give a whole number of ranks from 1 to {most}{where}.")
        if self.device == "cpu" and (self.gpus is not None or self.backend == "nccl"):
            other = "--gpus" if self.gpus is not None else "--backend nccl"
            raise BadOption(f"--device cpu and {other} contradict each other. Leave one out.")
        if self.launcher == "local" and (self.hosts or self.launcher_args):
            flag = "--hosts" if self.hosts else "--launcher-arg"
            raise BadOption(f"{flag} needs --launcher ssh, mpi or slurm.")


def read(**given: Any) -> dict[str, Any]:
    """Options' fields from what a user passed, as text or as values. None means not given."""
    readers = {"gpus": _gpus, "env": _env, "hosts": _hosts, "launcher_args": _words}
    return {
        name: readers[name](value) if name in readers else value
        for name, value in given.items()
        if value is not None
    }


def _words(given: str | Iterable[str]) -> tuple[str, ...]:
    return (given,) if isinstance(given, str) else tuple(given)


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
    for entry in given.split(",") if isinstance(given, str) else given:
        host, colon, count = entry.strip().partition(":")
        if not host or host.startswith("-") or (colon and not (count.isdecimal() and int(count))):
            raise BadOption(
                f"--hosts {entry!r}: write each host as NAME or NAME:RANKS, as in a:2,b:2."
            )
        hosts.append((host, int(count) if colon else None))
    return tuple(hosts)
