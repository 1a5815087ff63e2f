"""Where the notebook listens for other hosts."""

import itertools
import socket
from collections.abc import Iterator, Sequence

from nbdist import interfaces
from nbdist.errors import StartError
from nbdist.protocol.options import LEAST_PORTS
from nbdist.ranksets import BadOption


def own(named: str | None) -> list[str]:
    """The addresses for other hosts to try. `named` is an interface or one of its addresses."""
    found = interfaces.listed()
    if named is None:
        outward = [address for _, address in found if not interfaces.is_loopback(address)]
        return outward or [interfaces.LOOPBACK]
    if chosen := [address for name, address in found if named in (name, address)]:
        return chosen[:1]
    listed = ", ".join(f"{name} ({address})" for name, address in found)
    raise BadOption(f"NBDIST_INTERFACE={named}: the notebook's host has only {listed}.")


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
