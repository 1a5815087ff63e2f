"""What a rank observes of a training loop, for `diagnostics/mistakes.py` to judge."""

import re
from collections.abc import Hashable, Mapping, Sequence
from pathlib import PurePath
from typing import Any, Literal, NamedTuple

from nbdist.errors import TrainingWarning
from nbdist.protocol.reports import Site, cell_number

# How DDP dealt with a step's gradients. All but the first leave each rank with its own.
Reduction = Literal["reduced", "bypassed", "no_sync", "unhooked"]
# How a parameter stands to the wrapper. All but the first are unknown to its reducer.
Role = Literal["wrapped", "added", "thawed", "outside"]


class Filter(NamedTuple):
    """One of Python's warning filters, which covers TrainingWarning."""

    action: str
    message: re.Pattern[str] | None
    module: re.Pattern[str] | None
    line: int


def filters_of(filters: Sequence[tuple[Any, ...]]) -> list[Filter]:
    """Give those of `warnings.filters` that cover TrainingWarning."""
    return [
        Filter(action, message, re.compile(module) if module else None, line)
        for action, message, category, module, line in filters
        if issubclass(TrainingWarning, category)
    ]


def action_of(filters: Sequence[Filter], text: str, site: Site | None) -> str:
    """Give what these filters do with a warning, as `warnings.warn` would find it."""
    in_file = site is not None and cell_number(site.file) is None
    name = PurePath(site.file).stem if site and in_file else "__main__"
    for action, message, module, line in filters:
        matches = (not message or message.match(text)) and (not module or module.match(name))
        if matches and line in (0, site and site.line):
            return action
    return "default"


# What means something only beside the same from the other `ranks`, which has the same `key`.


class Weight(NamedTuple):
    """One parameter of a replica."""

    role: Role
    shape: tuple[int, ...]
    checksum: int
    values: Sequence[float]  # A few of its own.


class Replica(NamedTuple):
    """A data-parallel model's weights, before a step or at the end of a cell."""

    key: Hashable
    ranks: Sequence[int]
    on_world: bool  # Those are all the ranks.
    model: Hashable
    name: str
    sharded: bool
    optimizer: str
    steps: int  # That this cell has taken.
    final: bool
    weights: Mapping[str, Weight]
    rates: Sequence[float]
    reduction: Reduction
    may_average: bool  # The code could be local SGD, which has yet to average the weights.
    site: Site | None
    mended: str  # The line of `site`, as it should be, if that is known.


class Input(NamedTuple):
    """One tensor that a model was called with, or one gradient that was averaged by hand."""

    name: str
    shape: tuple[int, ...]
    digest: int
    offset: int  # In its storage.
    varied: bool  # It has values enough not to be another rank's by chance.
    ordered: bool  # As positions are.


class Pass(NamedTuple):
    """One forward pass, as far as its backward pass."""

    inputs: Sequence[Input]
    loss: float | None
    generators: int  # A digest of torch's global random state.
    drew_before: bool  # That state moved between the last step and the model's call,
    drew_inside: bool  # or from there to the backward pass.
    noise: Site | None  # Where it drew Gaussian noise,
    noise_inside: bool  # and whether the model had been called by then.


class Batches(NamedTuple):
    """The first passes of a data-parallel model. One with no `name` is averaged by hand."""

    key: Hashable
    ranks: Sequence[int]
    name: str
    passes: Sequence[Pass]
    site: Site | None


# What one rank can tell alone.


class SameOrder(NamedTuple):
    """A DistributedSampler has shuffled two epochs of training alike."""

    sampler: str
    epoch: int
    site: Site | None


class PaddedEvaluation(NamedTuple):
    """A sum over the ranks includes the samples with which a DistributedSampler evened them."""

    samples: int
    padded: int
    site: Site | None


class StaleOptimizer(NamedTuple):
    """An optimiser holds parameters that get no gradient, while others get one and have none."""

    optimizer: str
    kind: str
    stale: int
    held: int
    orphans: Sequence[str]
    model: str
    sharded: bool
    site: Site | None


class CutGraph(NamedTuple):
    """A call's result has no graph, and the loss depends on it."""

    call: str
    starved: Sequence[str]  # The parameters that get no gradient at all, if there are any.
    site: Site | None


class EarlyRead(NamedTuple):
    """An asynchronous call's result is used before its wait."""

    call: str
    result: str
    handle: str
    started: Site | None
    site: Site | None


Shared = Replica | Batches
Finding = SameOrder | PaddedEvaluation | StaleOptimizer | CutGraph | EarlyRead


class Observed(NamedTuple):
    """One observation, with the warning filters that held where it was made."""

    observation: Shared | Finding
    filters: Sequence[Filter]
