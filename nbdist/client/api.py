"""Keeps the clusters that this process uses. The last one started or attached is current."""

import os
import sys
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from nbdist.client import discovery, overview, spelling
from nbdist.client.cluster import Cluster
from nbdist.client.observer import Observer
from nbdist.client.session import Session
from nbdist.protocol import registry
from nbdist.protocol.options import Options, read

if TYPE_CHECKING:
    from nbdist.client.views.document import Document

_clusters: dict[str | None, Cluster] = {}  # By name. At most one has none.
_current: Cluster | None = None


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
    name: str | None = None,
    idle_timeout: float | None = None,
    sync: str | os.PathLike[str] | None = None,
) -> Cluster:
    """Start one rank per GPU, or two CPU ranks where there is none. As `%dist start`.

    If ranks run already with the same options, they and their variables are kept.

    With a `name` they outlive this process, until they are stopped or have had no client and no
    job for `idle_timeout` seconds, an hour by default.

    >>> import nbdist, os
    >>> with nbdist.start(n=2) as cluster:
    ...     cluster.call(os.getenv, "RANK")
    ['0', '1']
    """
    with spelling.errors_in_python():
        given = read(gpus=gpus, env=env, hosts=hosts, launcher_args=launcher_args, sync=sync)
        options = Options(n, device, backend=backend, launcher=launcher, **given)
        return _announced(ensure(options, _Warnings(), name, idle_timeout))


def attach(name: str) -> Cluster:
    """Use a named cluster that runs on this host, whichever process started it.

    >>> import nbdist
    >>> with nbdist.start(n=2, name="example") as cluster:
    ...     cluster.run("y = 10 + rank")
    >>> cluster = nbdist.attach("example")
    >>> cluster.pull("y")
    [10, 11]
    >>> cluster.stop()
    """
    with spelling.errors_in_python():
        return _announced(make_current(named(name)))


def current() -> Cluster | None:
    """Give the cluster last started or attached, or None once it is stopped or detached.

    >>> import nbdist
    >>> nbdist.current() is None
    True
    """
    return _current if _current is not None and _current._session.running else None


def clusters() -> "Document":
    """List your clusters on this host, as `%dist list` does. That does not count as using one."""
    running = session()
    return overview.clusters(running.cluster_status().name if running else None)


def session() -> Session | None:
    return cluster._session if (cluster := current()) else None


def last_session() -> Session | None:
    """Give the current cluster's session, even if that has been stopped or detached."""
    return _current._session if _current is not None else None


def usable(name: str | None) -> Session | None:
    """Give this process's client of that cluster, if it has one and the cluster lives."""
    cluster = _clusters.get(name)
    alive = cluster is not None and cluster._session.running and not cluster._session.lost
    return cluster._session if cluster and alive else None


def named(name: str) -> Session:
    """Give a named cluster's session, attaching if need be. The current cluster stays so."""
    name = registry.checked(name)
    return usable(name) or _keep(Session(None, Observer(), name))


def ensure(
    options: Options, observer: Observer, name: str | None = None, idle_timeout: float | None = None
) -> Session:
    name = None if name is None else registry.checked(name)
    running = usable(name)
    if running is None or (name is None and idle_timeout is not None):  # Which Session refuses.
        return make_current(_keep(Session(options, observer, name, idle_timeout)))
    running.check(options, idle_timeout, observer)
    return make_current(running)


def make_current(chosen: Session) -> Session:
    global _current
    _current = _clusters[chosen.name]
    return chosen


def _keep(new: Session) -> Session:
    if old := _clusters.get(new.name):
        old._session.stop()  # Its cluster has ended, so this only frees what it holds.
    _clusters[new.name] = Cluster(new)
    return new


class _Warnings(Observer):
    """Shows only what a start has to warn of."""

    def say(self, text: str) -> None:
        print(text, file=sys.stderr)


def _announced(chosen: Session) -> Cluster:
    if chosen.name is not None and not chosen.started:
        status = chosen.cluster_status()
        if news := overview.unfinished_business(status.last_cell):
            print(spelling.commands(news), file=sys.stderr)
        if status.reprieve:
            print(spelling.commands(status.reprieve), file=sys.stderr)
    elif chosen.name is not None and (earlier := discovery.left_by(chosen.name)):
        print(spelling.commands(earlier), file=sys.stderr)
    return _clusters[chosen.name]
