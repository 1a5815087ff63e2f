"""Where the coordinator listens for other hosts."""

from nbdist import interfaces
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
