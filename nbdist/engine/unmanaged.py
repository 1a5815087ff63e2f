"""With `--backend none` the groups are torch's own. All we can do is break a wait in one."""

import functools
from contextlib import suppress
from typing import Any

import torch.distributed as dist

from nbdist.group import torch_internals
from nbdist.group.transports import gloo_sockets


class UnmanagedGroups:
    def __init__(self) -> None:
        self.aborted = False
        self._ports: set[int] = set()
        torch_internals.around_stock_groups(self._note_ports)

    def abort(self) -> None:
        if dist.is_initialized() and not self.aborted:
            self.aborted = True
            gloo_sockets.cut(self._ports & gloo_sockets.listening_ports())
            torch_internals.abort_stock_nccl()

    def discard(self) -> None:
        """Let the user call init_process_group again."""
        self.abort()
        if dist.is_initialized():
            with suppress(RuntimeError):
                dist.destroy_process_group()
        self._ports.clear()
        self.aborted = False

    def _note_ports(self, make_group: Any) -> Any:
        @functools.wraps(make_group)
        def noting(*args: Any, **kwargs: Any) -> Any:
            before = gloo_sockets.listening_ports()
            made = make_group(*args, **kwargs)
            self._ports |= gloo_sockets.listening_ports() - before
            return made

        return noting
