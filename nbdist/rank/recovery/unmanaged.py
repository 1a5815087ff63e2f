"""With `--backend none` the groups are torch's own. All we can do is break a wait in one."""

import functools
import os
import socket
from contextlib import suppress
from typing import Any

import torch.distributed as dist

from nbdist.group import torch_internals
from nbdist.group.transports import gloo_sockets


class UnmanagedGroups:
    """torch's own groups, as the main thread makes them. Any thread may abort them."""

    def __init__(self, store: dist.Store) -> None:
        self._store = store
        self._rank = os.environ["RANK"]
        self._generation, self._aborted_through = 0, -1
        self._listeners: set[gloo_sockets.Address] = set()
        torch_internals.around_stock_groups(self._note_listeners)

    @property
    def aborted(self) -> bool:
        return self._aborted_through >= self._generation

    def abort(self, generation: int) -> None:
        was_aborted = self.aborted
        self._aborted_through = max(self._aborted_through, generation)
        if self.aborted and not was_aborted and dist.is_initialized():
            gloo_sockets.cut(self._listeners & gloo_sockets.listeners())
            torch_internals.abort_stock_nccl()

    def discard(self, generation: int) -> None:
        """Let the user call init_process_group again."""
        self.abort(self._generation)
        if dist.is_initialized():
            with suppress(RuntimeError):
                dist.destroy_process_group()
        torch_internals.set_group_count(0)  # An attempt that failed has counted too.
        self._listeners.clear()
        self._generation = generation
        if generation == 1:  # The start, where the port that the user may have chosen stands.
            return
        # The old group's store may live on at the old port, full of addresses that are gone.
        key = f"generation{generation}/port"
        if self._rank == "0":
            with socket.socket() as probe:
                probe.bind(("", 0))
                self._store.set(key, str(probe.getsockname()[1]))
        os.environ["MASTER_PORT"] = self._store.get(key).decode()

    def _note_listeners(self, make_group: Any) -> Any:
        @functools.wraps(make_group)
        def noting(*args: Any, **kwargs: Any) -> Any:
            before = gloo_sockets.listeners()
            made = make_group(*args, **kwargs)
            self._listeners |= gloo_sockets.listeners() - before
            return made

        return noting
