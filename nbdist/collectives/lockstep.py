"""Failures held back until every rank can raise them, so that the ranks stay in step."""

import pickle
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from nbdist.collectives import letters
from nbdist.collectives.team import Team
from nbdist.serialization.pickling import Encoded, decode, encode

T = TypeVar("T")
Failure = tuple[type[Exception], str]
_FAILURES = (pickle.PicklingError, pickle.UnpicklingError, TypeError, ValueError)


class Lockstep:
    """This rank's first failure in one operation, if any."""

    failure: Failure | None = None

    def attempt(self, step: Callable[[], T]) -> T | None:
        try:
            return step()
        except _FAILURES as error:
            kind = next(kind for kind in _FAILURES if isinstance(error, kind))
            self.failure = self.failure or (kind, str(error))
            return None

    def encode(self, obj: Any, name: str = "obj") -> Encoded:
        return self.attempt(lambda: encode(obj, name=name)) or encode(None)

    def decode(self, letter: Encoded) -> Any:
        return self.attempt(lambda: _open(letter))

    def agree(self, team: Team) -> None:
        """Raise on every rank if any has failed."""
        failed = torch.tensor([bool(self.failure)], dtype=torch.int32, device=team.carrier())
        dist.all_reduce(failed, group=team.group)
        if failed.item():
            self.share(team, None)

    def share(self, team: Team, value: T) -> list[T]:
        """Every rank's value, which must be plain data. Raises on every rank if any has failed."""
        own = self.failure, value
        received = letters.all_gather(team, encode(own)) if team.others else {}
        reports = {rank: _open(received[rank]) if rank in received else own for rank in team.ranks}
        raise_first({rank: failure for rank, (failure, _) in reports.items()})
        return [value for _, value in reports.values()]


def raise_first(failures: dict[int, Failure | None]) -> None:
    """Raise the first of the ranks' failures, naming all the ranks that had it."""
    if first := next(filter(None, failures.values()), None):
        ranks = [str(rank) for rank, failure in failures.items() if failure == first]
        where = f"On rank{'s' * (len(ranks) > 1)} {', '.join(ranks)}: " if len(failures) > 1 else ""
        raise first[0](where + first[1])


def _open(letter: Encoded) -> Any:
    return decode(letter.skeleton, letter.manifest, letter.blocks)
