"""Failures held back until every rank can raise them, so that the ranks stay in step."""

import pickle
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from nbdist.collectives import object_transport
from nbdist.collectives.group_view import GroupView, own_gpu
from nbdist.collectives.object_transport import Payload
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

    def decode(self, payload: Payload) -> Any:
        if isinstance(payload, bytes):
            return pickle.loads(payload)
        return self.attempt(lambda: decode(payload.skeleton, payload.manifest, payload.blocks))

    def agree(self, view: GroupView) -> None:
        """Raise on every rank if any has failed."""
        flag = bytearray([bool(self.failure)])
        failed = torch.frombuffer(flag, dtype=torch.uint8)
        if not view.carries_cpu:
            failed = failed.to(own_gpu())
        dist.all_reduce(failed, dist.ReduceOp.MAX, view.group)
        if flag[0] if view.carries_cpu else failed.item():
            self.all_gather(view, None)

    def all_gather(self, view: GroupView, value: T) -> list[T]:
        """Every rank's value, which must be plain data. Raises on every rank if any has failed."""
        reports = {view.rank: (self.failure, value)}
        if view.others:
            own = reports[view.rank]
            payloads = object_transport.all_gather(view, pickle.dumps(own, protocol=5))
            reports = {
                rank: own if rank == view.rank else self.decode(payload)
                for rank, payload in zip(view.ranks, payloads, strict=True)
            }
        raise_first({rank: failure for rank, (failure, _) in reports.items()})
        return [value for _, value in reports.values()]


def raise_first(failures: dict[int, Failure | None]) -> None:
    """Raise the first of the ranks' failures, naming all the ranks that had it."""
    if first := next(filter(None, failures.values()), None):
        ranks = [str(rank) for rank, failure in failures.items() if failure == first]
        noun = "ranks" if len(ranks) > 1 else "rank"
        where = f"On {noun} {', '.join(ranks)}: " if len(failures) > 1 else ""
        raise first[0](where + first[1])
