"""This host's network interfaces."""

import ipaddress
import socket
from contextlib import suppress
from typing import NamedTuple

import psutil

LOOPBACK = "127.0.0.1"
EVERY = "0.0.0.0"

_BRIDGES = ("docker", "br-", "virbr", "veth", "cni", "flannel", "lxc", "lxd")


class Attachment(NamedTuple):
    interface: str
    address: str
    network: str  # As in 10.0.0.0/24.


def networks() -> list[Attachment]:
    """Each IPv4 address that is up. The likeliest to serve is first."""
    states = psutil.net_if_stats()
    found = [
        Attachment(name, entry.address, _network(entry.address, entry.netmask))
        for name, entries in psutil.net_if_addrs().items()
        for entry in entries
        if entry.family == socket.AF_INET and (name not in states or states[name].isup)
    ]
    return sorted(found, key=lambda one: (is_loopback(one.address), is_bridge(one.interface)))


def listed() -> list[tuple[str, str]]:
    """The interface and the address of each of the `networks`."""
    return [(name, address) for name, address, _ in networks()]


def is_bridge(name: str) -> bool:
    """Whether it serves containers or virtual machines, and so has one address on many hosts."""
    return name.startswith(_BRIDGES)


def name_of(address: str) -> str:
    return next((name for name, own in listed() if own == address), "")


def route_to(host: str) -> tuple[str, str]:
    """The address and the interface from which this host reaches another."""
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((host, 9))  # Looks up the route, and sends nothing.
        address = probe.getsockname()[0]
    return address, name_of(address)


def is_this_host(host: str) -> bool:
    """Whether a name or an address means this machine."""
    own = socket.gethostname()
    if host in (own, own.partition(".")[0]):
        return True
    with suppress(OSError):
        found = socket.gethostbyname_ex(host)[2]
        return any(is_loopback(address) or name_of(address) for address in found)
    return False


def is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def _network(address: str, mask: str | None) -> str:
    return str(ipaddress.ip_network(f"{address}/{mask or 32}", strict=False))
