"""This host's way to the coordinator."""

import errno
import os
import selectors
import socket
import time
from collections.abc import Sequence
from typing import cast
from urllib.parse import urlsplit

from nbdist import interfaces

_CONNECT_SECONDS = 8.0
_LATECOMER_SECONDS = 0.3


def reachable(urls: Sequence[str], seconds: float = _CONNECT_SECONDS) -> list[str]:
    """Those of the coordinator's addresses that answer, in their order."""
    probes = {socket.socket(): url for url in urls}
    answered, deadline = set(), time.monotonic() + seconds
    with selectors.DefaultSelector() as selector:
        for probe, url in probes.items():
            probe.setblocking(False)
            if probe.connect_ex(_address(url)) in (0, errno.EINPROGRESS):
                selector.register(probe, selectors.EVENT_WRITE, url)
        while selector.get_map() and (left := deadline - time.monotonic()) > 0:
            for key, _ in selector.select(left):
                selector.unregister(key.fileobj)
                probe = cast(socket.socket, key.fileobj)
                if not probe.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
                    answered.add(key.data)
                    deadline = min(deadline, time.monotonic() + _LATECOMER_SECONDS)
    for probe in probes:
        probe.close()
    return [url for url in urls if url in answered]


def refuses(url: str) -> bool:
    """Whether the host answers that nothing listens there."""
    return _knock(url, _LATECOMER_SECONDS) == errno.ECONNREFUSED


def answers(url: str, seconds: float) -> bool:
    """Whether the host answers at all."""
    return _knock(url, seconds) in (0, errno.ECONNREFUSED)


def routes(urls: Sequence[str]) -> dict[str, tuple[str, str]]:
    """This host's address and interface towards each of `urls`, and then on each of its networks.

    The likeliest network comes first: the one that the user names, or by which ssh came in.
    """
    found = {host: interfaces.route_to(host) for host, _ in map(_address, urls)}
    named = os.environ.get("GLOO_SOCKET_IFNAME", "").split(",")[0]
    came_to = os.environ.get("SSH_CONNECTION", "").split()[2:3]
    own = [each for each in interfaces.networks() if not interfaces.is_loopback(each.address)]
    own = [each for each in own if each.interface == named] or [
        each for each in own if each.address in came_to or not interfaces.is_bridge(each.interface)
    ]
    for each in sorted(own, key=lambda each: each.address not in came_to):
        found.setdefault(each.network, (each.address, each.interface))
    return found or {interfaces.LOOPBACK: interfaces.route_to(interfaces.LOOPBACK)}


def reserve_port(address: str) -> socket.socket:
    """A bound socket that keeps others off its port, though a server may still listen there."""
    holder = socket.socket()
    holder.bind((address, 0))
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    return holder


def _knock(url: str, seconds: float) -> int:
    with socket.socket() as probe:
        probe.settimeout(seconds)
        return probe.connect_ex(_address(url))


def _address(url: str) -> tuple[str, int]:
    parts = urlsplit(url)
    return parts.hostname or "", parts.port or 0
