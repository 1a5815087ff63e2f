"""Collectives of Python objects. A failure on any rank is raised on all, so they stay in step."""

from collections.abc import Sequence
from typing import Any

import torch.distributed as dist

from nbdist.collectives import checks, letters
from nbdist.collectives.outcome import Outcome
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
        outcome = Outcome()
        if team.rank == src:
            letters.broadcast(team, outcome.encode(obj), src)
        else:
            obj = outcome.decode(letters.broadcast(team, None, src))
        outcome.agree(team)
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
        outcome = Outcome()
        received = letters.all_gather(team, outcome.encode(obj))
        objects = [outcome.decode(received[r]) if r in received else obj for r in team.ranks]
        outcome.agree(team)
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
        outcome = Outcome()
        objects = None
        if team.rank == dst:
            received = letters.gather(team, None, dst)
            objects = [outcome.decode(received[r]) if r in received else obj for r in team.ranks]
        else:
            letters.gather(team, outcome.encode(obj), dst)
        outcome.agree(team)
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
        outcome = Outcome()
        obj, outgoing = None, {}
        if team.rank == src:
            items = outcome.attempt(lambda: checks.one_per_rank("objs", objs, team.size))
            for index, rank in enumerate(team.ranks):
                item = items[index] if items else None
                if rank == src:
                    obj = item
                else:
                    outgoing[rank] = outcome.encode(item, f"objs[{index}]")
        if letter := letters.scatter(team, outgoing, src):
            obj = outcome.decode(letter)
        outcome.agree(team)
    return obj
