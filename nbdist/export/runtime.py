"""Stands in for the notebook's own process, in a script from `nbdist export`."""

import os
import random
import sys
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np
import torch
import torch.distributed as dist

from nbdist.collectives.env import init_distributed_env
from nbdist.collectives.group_view import GroupView
from nbdist.collectives.lockstep import Lockstep
from nbdist.collectives.objects import broadcast_object, gather_object
from nbdist.group.world import join
from nbdist.rank.isolation import isolated
from nbdist.rank.state import randomness
from nbdist.rank.state.pushes import Pushes
from nbdist.serialization import payload

Environ = dict[str, str | None]  # None removes a variable.
_HOST = torch.device("cpu")  # The notebook draws on no GPU.


class _Environment(NamedTuple):
    environ: dict[str, str]
    directory: str
    path: list[str]

    @classmethod
    def now(cls) -> Self:
        return cls(dict(os.environ), os.getcwd(), list(sys.path))


class Notebook:
    """Joins the ranks, and keeps the notebook's variables on rank 0, apart from that rank's own.

    Inside `with notebook:` the script's globals and random state are the notebook's.
    """

    def __init__(self, script_globals: dict[str, Any]) -> None:
        env = init_distributed_env()
        self.rank, self.world_size = env.rank, env.world_size
        self.local_rank, self.device = env.local_rank, env.device
        if not dist.is_initialized():
            # Cells call torch.distributed directly, so even one process needs a group.
            join(dist.HashStore(), 0, 1, device=env.device)
            os.environ.update(RANK="0", WORLD_SIZE="1", LOCAL_RANK="0", LOCAL_WORLD_SIZE="1")
        self._globals = script_globals
        self._pushes = Pushes(script_globals, self.device)
        self._other_globals = dict(script_globals)
        self._other_random = randomness.capture(_HOST)
        self._inside = self._started = self._moved = False
        self._entered = self._surroundings = _Environment.now()
        self._ranks_environ = dict(os.environ)
        self._own_environ: Environ = {}  # What the notebook has changed, and the ranks do not see.
        _reseed()

    def __enter__(self) -> None:
        self._swap()
        self._ranks_environ = dict(os.environ)
        _update_environ(self._own_environ)
        self._entered = _Environment.now()

    def __exit__(self, *exception: object) -> None:
        self._swap()
        self._moved = self._moved or _Environment.now().directory != self._entered.directory
        if self._started:
            self._own_environ = _changes(self._ranks_environ, os.environ)
            _update_environ(_changes(os.environ, self._ranks_environ))

    def sync(self) -> None:
        """Give the ranks the notebook's directory and `sys.path`, and at first its environment."""
        before, now = self._surroundings, _Environment.now()
        news = _changes(before.environ, now.environ), self._moved and now.directory, now.path
        environ, directory, path = broadcast_object(news)
        if not self._started:
            _update_environ(environ)
        if directory:
            with suppress(OSError):  # Another host may not have it.
                os.chdir(directory)
        sys.path[:] = [*path, *(entry for entry in sys.path if entry not in (*path, *before.path))]
        self._started, self._moved = True, False
        self._surroundings = before._replace(path=path)

    def _swap(self) -> None:
        own = {name: value for name, value in self._globals.items() if value is self}
        leaving, entering = dict(self._globals), self._other_globals | own
        for name in leaving.keys() - entering.keys():
            del self._globals[name]
        self._globals.update(entering)
        state = randomness.capture(_HOST)
        randomness.restore(self._other_random, _HOST)
        self._other_globals, self._other_random = leaving, state
        self._inside = not self._inside

    def show(self, value: Any) -> None:
        """Print a cell's last value."""
        if value is not None:
            prefix = "" if self._inside or self.world_size == 1 else f"[rank {self.rank}] "
            print(f"{prefix}{value!r}\n", end="", flush=True)

    def share(self, *names: str) -> None:
        """Give the notebook these definitions too."""
        self._other_globals.update({name: self._globals[name] for name in names})

    def push(self, *names: str, ranks: list[int] | None = None) -> None:
        """Copy the notebook's variables to every rank, or to `ranks`."""
        lockstep, sent = Lockstep(), None
        if self.rank == 0:
            with self:
                sent = lockstep.attempt(lambda: _pack(self._look_up(names, "the notebook")))
        lockstep.all_gather(GroupView(None), None)
        sent = broadcast_object(sent)
        if ranks is None or self.rank in ranks:
            self._pushes.commit(self._pushes.receive(*sent))

    def pull(self, *names: str, rank: int | None = None) -> None:
        """Copy the ranks' variables to the notebook: a list by rank, one rank's, or the whole."""
        view = GroupView(None)
        source = None if rank is None else view.root("rank", rank)
        for name, _, expression in (each.partition("=") for each in names):
            lockstep = Lockstep()
            needed = source in (None, self.rank)
            value = {name: None if expression else self._globals.get(name)}
            if expression:  # As in a notebook, it may fail on a rank whose value is not wanted.
                work = partial(self._evaluate, expression)
                with suppress(Exception):
                    value[name] = lockstep.attempt(work) if needed else work()
            elif needed:
                lockstep.attempt(partial(self._look_up, [name], "the rank's namespace"))
            sharded = any(lockstep.all_gather(view, needed and payload.is_sharded(value)))
            only = 0 if sharded and source is None else source
            sent = None
            if only in (None, self.rank):
                sent = _pack(value, whole=True)
            elif sharded:
                payload.gather_only(value)
            if gathered := gather_object(sent):
                with self:
                    scope = self._globals
                    values = [
                        payload.unpack(*one, namespace=scope)[name] for one in gathered if one
                    ]
                    scope[name] = values if only is None else values[0]

    def _evaluate(self, expression: str) -> Any:
        """Give an expression's value as `%dist pull` does, changing nothing that training uses."""
        with isolated(self._globals, self.device), torch.no_grad():
            return eval(expression, dict(self._globals))  # A copy, so that `:=` binds nothing.

    def _look_up(self, names: Any, where: str) -> dict[str, Any]:
        if missing := [name for name in names if name not in self._globals]:
            raise ValueError(f"There is no variable {' or '.join(missing)} in {where}.")
        return {name: self._globals[name] for name in names}


def _changes(old: Mapping[str, str], new: Mapping[str, str]) -> Environ:
    return {name: new.get(name) for name in {*old, *new} if old.get(name) != new.get(name)}


def _update_environ(changes: Environ) -> None:
    for name, value in changes.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


def _pack(variables: dict[str, Any], whole: bool = False) -> Any:
    packed = payload.pack(variables, whole=whole, name="")
    return packed.payload, [np.frombuffer(frame, np.uint8) for frame in packed.frames]


def _reseed() -> None:
    """Seed the generators afresh, or rank 0 would draw the same numbers as the notebook."""
    random.seed()
    np.random.seed()
    torch.default_generator.manual_seed(int.from_bytes(os.urandom(7)))
