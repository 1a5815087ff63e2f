"""What a rank says of its models and optimisers after a fault, and what it is told to mend."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, NamedTuple

from nbdist.protocol.reports import Entry

ModelKey = tuple[Any, ...]  # Equal on the ranks that share a model.


class Damage(IntEnum):
    """What a model must give up, to train on. Each level includes those before it."""

    NONE = 0
    BOOKKEEPING = 1  # Its forward pass raised. Nothing of the user's is lost.
    PASSES = 2  # Forward passes that await their backward.
    GRADIENTS = 3


class Repair(NamedTuple):
    damage: Damage
    passes: int  # How many backward passes will make up the dropped gradients.


@dataclass(frozen=True)
class Model:
    """A DDP or FSDP2 model. A `name` is an expression that gives the object, or empty."""

    key: ModelKey
    name: str
    sharded: bool
    damage: Damage = Damage.NONE
    passes: int = 0  # Backward passes in its gradients, with one that is unfinished.
    awaits_backward: bool = False
    checksum: int | None = None  # Of a replica's parameters.
    exposed: bool = False  # Its queued work may have read what an aborted call left behind.
    evaluating: bool = False  # Its last forward pass was in eval mode, or without gradients.
    unreduced: bool = False  # Its backward pass ended without reaching every parameter.
    hook_state: str = ""  # The class of its communication hook's state, if that has one.
    ranks: Sequence[int] = ()  # Its replicas'.
    arguments: str = ""  # DDP's, where they are not the defaults: ", static_graph=True".
    forwards: int = 0  # Forward passes to train on that it has begun in the last cell.


@dataclass(frozen=True)
class DeepSpeedEngine:
    key: ModelKey
    name: str
    steps: int
    place: tuple[int, int]  # Within its step. Equal on ranks that have made the same passes.
    unfinished: bool  # A pass or a step began, and did not end.
    torn: bool  # It was a step.
    disabled: bool  # An earlier fault has ended its training.


@dataclass(frozen=True)
class Optimizer:
    name: str
    model: ModelKey | None  # That whose parameters it updates,
    share: int = 0  # and which of them.
    steps: int = 0  # Since it was made, or loaded its state.
    steps_before: int = 0  # When the last cell began.
    torn: bool = False  # Its last step was cut short.
    checksum: int | None = None  # Of its state and settings, if its model is a replica.
    undone: bool = False  # Its last step stood behind an aborted call, and was taken back.
    spoiled: bool = False  # One did, and could not be taken back.
    leaked: bool = False  # Work behind the one that was taken back may have read what it wrote.


@dataclass(frozen=True)
class Scheduler:
    name: str
    optimizer: str
    steps: int


class Unchecked(NamedTuple):
    """Something that a rank could not read."""

    name: str  # As a sentence begins with it.
    why: str
    refuses: bool  # It is a model, and will not train on.


@dataclass(frozen=True)
class Inventory:
    models: Sequence[Model] = ()
    optimizers: Sequence[Optimizer] = ()
    schedulers: Sequence[Scheduler] = ()
    modules: Sequence[str] = ()  # Variables that hold other modules.
    has_shards: bool = False
    defined: Sequence[str] = ()  # Those of the variables asked about that this rank has.
    engines: Sequence[DeepSpeedEngine] = ()
    unchecked: Sequence[Unchecked] = ()
    loaders: Mapping[str, int] = field(default_factory=dict)  # Each data loader's batches, by name.
    # What re-forming has cost since the last inventory:
    cancelled: Sequence[Entry] = ()  # Asynchronous calls, and those of the user's threads.
    cut_threads: Sequence[str] = ()  # Threads that were between two calls.
    graphs: Sequence[str] = ()  # CUDA graphs that held a communicator.
