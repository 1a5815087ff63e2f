"""This host's way to the coordinator."""

import errno
import selectors
import socket
import time
from collections.abc import Sequence
from typing import cast
from urllib.parse import urlsplit

_CONNECT_SECONDS = 8.0
_LATECOMER_SECONDS = 0.3


def reachable(urls: Sequence[str]) -> list[str]:
    """Those of the coordinator's addresses that answer, in their order."""
    probes = {socket.socket(): url for url in urls}
    answered, deadline = set(), time.monotonic() + _CONNECT_SECONDS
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
    if not answered:
        raise SystemExit(
            f"{socket.gethostname()} cannot reach the notebook at {', '.join(urls)}. Name an "
            "interface that it can reach with --env NBDIST_INTERFACE=NAME, or ports that the "
            "firewall leaves open with --env NBDIST_PORTS=FIRST-LAST."
        )
    return [url for url in urls if url in answered]


def refuses(url: str) -> bool:
    """Whether the host answers that nothing listens there."""
    with socket.socket() as probe:
        probe.settimeout(_LATECOMER_SECONDS)
        return probe.connect_ex(_address(url)) == errno.ECONNREFUSED


def host_of(url: str) -> str:
    return _address(url)[0]


def reserve_port(address: str) -> socket.socket:
    """A bound socket that keeps others off its port, though a server may still listen there."""
    holder = socket.socket()
    holder.bind((address, 0))
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    return holder


def _address(url: str) -> tuple[str, int]:
    parts = urlsplit(url)
    return parts.hostname or "", parts.port or 0
