"""When a rank printed something, as far as the order of all the ranks' output needs to know."""

from dataclasses import dataclass


@dataclass(eq=False, slots=True)
class Timestamp:
    """Counts and `elapsed` run from the start of the cell."""

    collectives: int = 0  # On the world group. These order output even where clocks disagree.
    time: float = 0.0  # By the host's clock.
    elapsed: float = 0.0
    calls: int = 0  # Of any kind.
    relayed: bool = False  # It lies between transfers, so another rank's output may be its effect.


UNKNOWN = Timestamp()
