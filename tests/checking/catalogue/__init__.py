"""Silent mistakes in parallel training, each planted in a small model beside its right twin."""

from tests.checking.catalogue import (  # noqa: F401 (each registers its bugs)
    accumulation,
    clipping,
    context_parallel,
    data_parallel,
    expert_parallel,
    losses,
    meshes,
    pipeline_parallel,
    sequence_parallel,
    sharding,
    tensor_parallel,
    tied_weights,
)
from tests.checking.catalogue.registry import BUGS, Bug, Outcome, outcome

__all__ = ["BUGS", "Bug", "Outcome", "outcome"]
