"""What crosses between the notebook and the ranks. Plain data: no torch, no IPython."""

from nbdist.messages.reports import Signature

__all__ = ["Signature"]
