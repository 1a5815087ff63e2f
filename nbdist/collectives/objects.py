"""Collectives of Python objects. A failure on any rank is raised on all, so they stay in step."""

from collections.abc import Sequence
from typing import Any

import torch.distributed as dist

from nbdist.collectives import checks, object_transport
from nbdist.collectives.group_view import GroupView
from nbdist.collectives.lockstep import Lockstep
from nbdist.collectives.object_transport import Payload, pickle_if_simple
from nbdist.group.ledger import label
from nbdist.serialization.pickling import Encoded


def broadcast_object(obj: Any, src: int = 0, group: dist.ProcessGroup | None = None) -> Any:
    """The source's object, on every rank. What the others pass is ignored.

    >>> nbdist.broadcast_object({"lr": 0.1} if nbdist.get_rank() == 0 else None)
    {'lr': 0.1}
    """
    view = GroupView.of(group)
    src = view.root("src", src)
    if view.size == 1:
        return obj
    with label("broadcast_object"):
        lockstep = Lockstep()
        own = pickle_if_simple(obj) or lockstep.encode(obj) if view.rank == src else None
        payload = object_transport.broadcast(view, own, src)
        if own is None:
            obj = lockstep.decode(payload)
        if isinstance(payload, Encoded):
            lockstep.agree(view)
    return obj


def all_gather_object(obj: Any, group: dist.ProcessGroup | None = None) -> list[Any]:
    """Every rank's object, in rank order, on every rank.

    >>> nbdist.all_gather_object("x" * nbdist.get_rank())[0]
    ''
    """
    view = GroupView.of(group)
    if view.size == 1:
        return [obj]
    with label("all_gather_object"):
        lockstep = Lockstep()
        own = pickle_if_simple(obj) or lockstep.encode(obj)
        payloads = object_transport.all_gather(view, own)
        objects = [obj if each is own else lockstep.decode(each) for each in payloads]
        if Encoded in map(type, payloads):
            lockstep.agree(view)
    return objects


def gather_object(
    obj: Any, dst: int = 0, group: dist.ProcessGroup | None = None
) -> list[Any] | None:
    """Every rank's object, in rank order, on `dst`. None on the others.

    >>> losses = nbdist.gather_object({"loss": 0.5})
    >>> (losses is None) == (nbdist.get_rank() != 0)
    True
    """
    view = GroupView.of(group)
    dst = view.root("dst", dst)
    if view.size == 1:
        return [obj]
    with label("gather_object"):
        lockstep = Lockstep()
        objects = None
        if view.rank == dst:
            received = object_transport.gather(view, None, dst)
            objects = [lockstep.decode(received[r]) if r in received else obj for r in view.ranks]
        else:
            object_transport.gather(view, pickle_if_simple(obj) or lockstep.encode(obj), dst)
        lockstep.agree(view)
    return objects


def scatter_object(
    objs: Sequence[Any] | None, src: int = 0, group: dist.ProcessGroup | None = None
) -> Any:
    """This rank's item of the source's list. What the others pass is ignored.

    >>> shards = [f"part-{n}" for n in range(nbdist.get_world_size())]
    >>> nbdist.scatter_object(shards) == f"part-{nbdist.get_rank()}"
    True
    """
    view = GroupView.of(group)
    src = view.root("src", src)
    if view.size == 1:
        return checks.one_per_rank("objs", objs, 1)[0]
    with label("scatter_object"):
        lockstep = Lockstep()
        if view.rank == src:
            items = lockstep.attempt(lambda: checks.one_per_rank("objs", objs, view.size))
            items = items or [None] * view.size
            payload = object_transport.scatter(view, _outgoing(lockstep, view, items), src)
            obj = items[view.ranks.index(src)]
        else:
            payload = object_transport.scatter(view, {}, src)
            obj = lockstep.decode(payload)
        if isinstance(payload, Encoded):
            lockstep.agree(view)
    return obj


def _outgoing(lockstep: Lockstep, view: GroupView, items: Sequence[Any]) -> dict[int, Payload]:
    """Pickle the other ranks' items all in one way, since each tells from its own what follows."""
    places = [(index, rank) for index, rank in enumerate(view.ranks) if rank != view.rank]
    simple: dict[int, Any] = {rank: pickle_if_simple(items[index]) for index, rank in places}
    if all(simple.values()) and not lockstep.failure:
        return simple
    return {rank: lockstep.encode(items[index], f"objs[{index}]") for index, rank in places}
