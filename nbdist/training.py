"""What a training loop tells nbdist. Outside a distributed cell it has no effect."""

from collections.abc import Callable

on_safe_point: Callable[[], None] = lambda: None  # noqa: E731  (A rank replaces it.)


def safe_point() -> None:
    """Mark where a loop can be stopped with every rank at the same place.

    Every rank must call it equally often. A loop with an optimiser has a safe point at its top
    already; once a cell calls this, only the marked ones count.

    >>> for step in range(3):
    ...     nbdist.safe_point()
    """
    on_safe_point()
