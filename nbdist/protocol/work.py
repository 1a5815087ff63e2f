"""What all work for a rank has in common: its kind, and the type of its answer."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum
from typing import ClassVar, Generic, Literal, TypeVar

Answer = TypeVar("Answer", covariant=True)
Frames = Sequence[bytes | memoryview]  # Bulk data, which travels beside a message.


@dataclass(frozen=True)
class Traits:
    """How the coordinator and a rank treat one kind of work."""

    # It may run the user's code, so it can be interrupted, and its calls are diagnosed.
    users: bool = False
    # The user wrote it, so its output is kept, and so is its error, for `%dist debug`.
    program: bool = False
    # When models, loaders and random state are shielded from what it does in passing.
    isolated: Literal["never", "as a visit", "always"] = "never"
    # It runs only the user's pickling code, so as a visit only the random state is shielded.
    pickles: bool = False
    # It needs memory, so what an out-of-memory error still holds is freed first.
    allocates: bool = False
    # It runs on a thread of its own, beside whatever the main thread does.
    concurrent: bool = False


class Kind(Enum):
    """The one table of the kinds of work."""

    PROGRAM = Traits(users=True, program=True, isolated="as a visit", allocates=True)
    EXPRESSION = Traits(users=True, isolated="always")
    SENDING = Traits(users=True, pickles=True)
    RECEIVING = Traits(users=True, pickles=True, allocates=True)
    ON_VARIABLES = Traits(users=True)
    INTERNAL = Traits()
    CONCURRENT = Traits(concurrent=True)


class Work(Generic[Answer]):
    """Something for a rank to do. A subclass names its answer's type, and its `kind`."""

    traits: ClassVar[Traits]

    def __init_subclass__(cls, kind: Kind = Kind.INTERNAL) -> None:
        cls.traits = kind.value
