"""Collectives of Python objects. A failure on any rank is raised on all, so they stay in step."""

from collections.abc import Sequence
from typing import Any

import torch.distributed as dist

from nbdist.collectives import checks, letters
from nbdist.collectives.lockstep import Lockstep
from nbdist.collectives.team import Team
from nbdist.group.ledger import label


def broadcast_object(obj: Any, src: int = 0, group: dist.ProcessGroup | None = None) -> Any:
    """The source's object, on every rank. What the others pass is ignored.

    >>> nbdist.broadcast_object({"lr": 0.1} if nbdist.get_rank() == 0 else None)
    {'lr': 0.1}
    """
    team = Team(group)
    src = team.root("src", src)
    if team.size == 1:
        return obj
    with label("broadcast_object"):
        lockstep = Lockstep()
        if team.rank == src:
            letters.broadcast(team, lockstep.encode(obj), src)
        else:
            obj = lockstep.decode(letters.broadcast(team, None, src))
        lockstep.agree(team)
    return obj


def all_gather_object(obj: Any, group: dist.ProcessGroup | None = None) -> list[Any]:
    """Every rank's object, in rank order, on every rank.

    >>> nbdist.all_gather_object("x" * nbdist.get_rank())[0]
    ''
    """
    team = Team(group)
    if team.size == 1:
        return [obj]
    with label("all_gather_object"):
        lockstep = Lockstep()
        received = letters.all_gather(team, lockstep.encode(obj))
        objects = [lockstep.decode(received[r]) if r in received else obj for r in team.ranks]
        lockstep.agree(team)
    return objects


def gather_object(
    obj: Any, dst: int = 0, group: dist.ProcessGroup | None = None
) -> list[Any] | None:
    """Every rank's object, in rank order, on `dst`. None on the others.

    >>> losses = nbdist.gather_object({"loss": 0.5})
    >>> (losses is None) == (nbdist.get_rank() != 0)
    True
    """
    team = Team(group)
    dst = team.root("dst", dst)
    if team.size == 1:
        return [obj]
    with label("gather_object"):
        lockstep = Lockstep()
        objects = None
        if team.rank == dst:
            received = letters.gather(team, None, dst)
            objects = [lockstep.decode(received[r]) if r in received else obj for r in team.ranks]
        else:
            letters.gather(team, lockstep.encode(obj), dst)
        lockstep.agree(team)
    return objects


def scatter_object(
    objs: Sequence[Any] | None, src: int = 0, group: dist.ProcessGroup | None = None
) -> Any:
    """This rank's item of the source's list. What the others pass is ignored.

    >>> shards = [f"part-{n}" for n in range(nbdist.get_world_size())]
    >>> nbdist.scatter_object(shards) == f"part-{nbdist.get_rank()}"
    True
    """
    team = Team(group)
    src = team.root("src", src)
    if team.size == 1:
        return checks.one_per_rank("objs", objs, 1)[0]
    with label("scatter_object"):
        lockstep = Lockstep()
        obj, outgoing = None, {}
        if team.rank == src:
            items = lockstep.attempt(lambda: checks.one_per_rank("objs", objs, team.size))
            for index, rank in enumerate(team.ranks):
                item = items[index] if items else None
                if rank == src:
                    obj = item
                else:
                    outgoing[rank] = lockstep.encode(item, f"objs[{index}]")
        if letter := letters.scatter(team, outgoing, src):
            obj = lockstep.decode(letter)
        lockstep.agree(team)
    return obj
