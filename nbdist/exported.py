"""What the scripts that `nbdist export` writes import. They must run on every later release."""

from nbdist.export.flags import parameters
from nbdist.export.runtime import Notebook

__all__ = ["Notebook", "parameters"]
