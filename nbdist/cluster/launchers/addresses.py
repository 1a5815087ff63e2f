"""Where the notebook listens for other hosts."""

import ipaddress
import itertools
import socket
from collections.abc import Iterator, Sequence

import psutil

from nbdist.cluster.options import LEAST_PORTS
from nbdist.cluster.ranksets import BadOption
from nbdist.errors import StartError

# Bridges for containers and virtual machines have the same address on many hosts.
_LAST_RESORT = ("docker", "br-", "virbr", "veth", "cni", "flannel", "lxc", "lxd")


def interfaces() -> list[tuple[str, str]]:
    """Each IPv4 address that is up, after its interface's name, the likeliest first."""
    states = psutil.net_if_stats()
    found = [
        (name, entry.address)
        for name, entries in psutil.net_if_addrs().items()
        for entry in entries
        if entry.family == socket.AF_INET and (name not in states or states[name].isup)
    ]
    return sorted(found, key=lambda one: (is_loopback(one[1]), one[0].startswith(_LAST_RESORT)))


def own(named: str | None) -> list[str]:
    """The addresses for other hosts to try. `named` is an interface or one of its addresses."""
    found = interfaces()
    if named is None:
        return [address for _, address in found if not is_loopback(address)] or ["127.0.0.1"]
    if chosen := [address for name, address in found if named in (name, address)]:
        return chosen[:1]
    listed = ", ".join(f"{name} ({address})" for name, address in found)
    raise BadOption(f"NBDIST_INTERFACE={named}: the notebook's host has only {listed}.")


def is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def for_link(ports: Sequence[int], address: str) -> int:
    """0, for any, if the user has named none."""
    return _take(ports, address, LEAST_PORTS)[0] if ports else 0


def for_controller(ports: Sequence[int], address: str) -> list[int]:
    return _take(ports, address, LEAST_PORTS - 1) if ports else []


def _take(ports: Sequence[int], address: str, count: int) -> list[int]:
    free = list(itertools.islice(_free(ports, address), count))
    if len(free) < count:
        raise StartError(
            f"NBDIST_PORTS={ports[0]}-{ports[-1]} has too few free ports. "
            f"Each notebook needs {LEAST_PORTS}, so give a wider range."
        )
    return free


def _free(ports: Sequence[int], address: str) -> Iterator[int]:
    for port in ports:
        try:
            socket.create_server((address, port)).close()
        except OSError:
            continue
        yield port
