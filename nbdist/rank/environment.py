"""Keeps a rank's directory, import path and given names as its cells expect them."""

import importlib
import os
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

import nbdist
from nbdist.protocol import syncing
from nbdist.protocol.control import Spawn
from nbdist.protocol.tasks import Task

_TORCHRUNS = {
    "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK", "MASTER_ADDR",
    "MASTER_PORT",
}  # fmt: skip


class Environment:
    """Follows the client's directory and import path, and renews what a cell may have removed."""

    def __init__(
        self, order: Spawn, device: torch.device, folder: Path, namespace: dict[str, Any]
    ) -> None:
        self._order, self._namespace = order, namespace
        self._synced = folder / syncing.FOLDER
        self._path: list[str] = []
        self.given = {
            "rank": order.rank,
            "world_size": order.size,
            "local_rank": order.local_rank,
            "device": device,
            "torch": torch,
            "dist": torch.distributed,
            "nbdist": nbdist,
        }
        if order.script is None:
            namespace.update(self.given)
            sys.argv = [""]

    def prepare(self, task: Task) -> None:
        if self._synced.exists() and task.work.traits.users:
            importlib.invalidate_caches()
        if self._order.script is not None:  # All this is the script's, whoever visits it.
            return
        if task.directory is not None:
            with suppress(OSError):  # Another host may not have it.
                os.chdir(task.directory)
        if task.path is not None:
            given = [syncing.located(entry, self._synced) for entry in task.path]
            own = [entry for entry in sys.path if entry not in (*given, *self._path)]
            self._path = given
            sys.path[:] = given + own
        if not task.work.traits.users:
            return
        for name, value in self.given.items():  # So that they come back after %reset.
            self._namespace.setdefault(name, value)
        for name in _TORCHRUNS & self._order.env.keys():  # Lightning, for one, removes some.
            os.environ.setdefault(name, self._order.env[name])
