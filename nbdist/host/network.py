"""This host's way to the notebook."""

import socket
from collections.abc import Sequence
from urllib.parse import urlsplit

import psutil

_CONNECT_SECONDS = 2.0


def reachable(urls: Sequence[str]) -> str:
    """The first of the notebook's addresses that answers."""
    if len(urls) == 1:
        return urls[0]
    for url in urls:
        try:
            socket.create_connection(_address(url), _CONNECT_SECONDS).close()
        except OSError:
            continue
        return url
    raise SystemExit(f"{socket.gethostname()} cannot reach the notebook at {', '.join(urls)}.")


def route_to(url: str) -> tuple[str, str]:
    """The address and the interface from which this host reaches `url`."""
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect(_address(url))  # Looks up the route, and sends nothing.
        address = probe.getsockname()[0]
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address == address for entry in entries):
            return address, name
    return address, ""


def reserve_port(address: str) -> socket.socket:
    """A bound socket that keeps others off its port, though a server may still listen there."""
    holder = socket.socket()
    holder.bind((address, 0))
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    return holder


def _address(url: str) -> tuple[str, int]:
    parts = urlsplit(url)
    return parts.hostname or "", parts.port or 0
