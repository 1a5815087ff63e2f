"""The operations of torch.cuda.comm, with ranks in place of devices. Receivers pass None."""

from nbdist.collectives.chunks import gather, scatter
from nbdist.collectives.coalesced import broadcast, broadcast_coalesced, reduce_add_coalesced

__all__ = ["broadcast", "broadcast_coalesced", "gather", "reduce_add_coalesced", "scatter"]
