"""The running cluster, of which a process has at most one that `start` and the magics see."""

from collections.abc import Mapping, Sequence
from dataclasses import fields
from typing import Any

from nbdist.client.cluster import Cluster
from nbdist.client.observer import Observer
from nbdist.client.session import Session
from nbdist.protocol.options import Options, read
from nbdist.ranksets import BadOption

_cluster: Cluster | None = None


def start(
    n: int | None = None,
    *,
    device: str = "auto",
    gpus: Sequence[int] | str | None = None,
    backend: str = "auto",
    env: Mapping[str, str] | None = None,
    launcher: str = "local",
    hosts: Mapping[str, int] | Sequence[str] | str | None = None,
    launcher_args: Sequence[str] | None = None,
) -> Cluster:
    """Start one rank per GPU, or two CPU ranks where there is none. As `%dist start`.

    If ranks run already with the same options, they and their variables are kept.

    >>> import nbdist, os
    >>> with nbdist.start(n=2) as cluster:
    ...     cluster.call(os.getenv, "RANK")
    ['0', '1']
    """
    given = read(gpus=gpus, env=env, hosts=hosts, launcher_args=launcher_args)
    ensure(Options(n, device, backend=backend, launcher=launcher, **given), Observer())
    assert _cluster is not None
    return _cluster


def current() -> Cluster | None:
    """The running cluster, or None.

    >>> import nbdist
    >>> nbdist.current() is None
    True
    """
    return _cluster if _cluster is not None and _cluster._session.running else None


def session() -> Session | None:
    return cluster._session if (cluster := current()) else None


def ensure(options: Options, observer: Observer) -> Session:
    global _cluster
    running = session()
    if running is None:
        _cluster = Cluster(Session(options, observer))
        return _cluster._session
    if changed := _differences(options, running):
        raise BadOption(
            f"Ranks are running already ({running.summary()}), with another "
            f"{' and '.join(changed)}. `%dist restart` takes the same options, and discards the "
            "ranks' variables."
        )
    return running


def _differences(wanted: Options, running: Session) -> list[str]:
    """Spelling out what was chosen automatically is no difference."""
    first = running.status()[0]
    actual: dict[str, Any] = {
        "n": running.size,
        "device": first.device.partition(":")[0],
        "backend": first.transport,
    }
    return [
        "-n" if name == "n" else "--" + name.replace("_args", "-arg")
        for name in (field.name for field in fields(Options))
        if getattr(wanted, name) != getattr(running.options, name)
        and (name not in actual or getattr(wanted, name) != actual[name])
    ]
