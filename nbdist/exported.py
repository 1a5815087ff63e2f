"""What the scripts that `nbdist export` writes import. They must run on every later release."""

from nbdist.collectives.exported import Notebook

__all__ = ["Notebook"]
