"""What stands for a process group where there is none, as in the notebook."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class GroupReference:
    """Pushed back to a member, it is the group again."""

    name: str
    ranks: Sequence[int]

    def __reduce__(self) -> tuple[Any, ...]:
        return _resolve, (self.name, self.ranks)

    def __repr__(self) -> str:
        return f"<process group {self.name} of ranks {list(self.ranks)}, which is not here>"


def reduce(group: Any) -> tuple[Any, ...]:
    ranks = sys.modules["torch.distributed"].get_process_group_ranks(group)
    return GroupReference, (group.group_name, ranks)


def _resolve(name: str, ranks: Sequence[int]) -> Any:
    dist = sys.modules.get("torch.distributed")
    for group in list(dist.distributed_c10d._world.pg_names) if dist else ():
        if reduce(group)[1] == (name, ranks):
            return group
    return GroupReference(name, ranks)
