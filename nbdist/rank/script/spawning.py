"""Refuses a script that starts its own ranks. One that has its group may have other children."""

import sys
from multiprocessing.process import BaseProcess
from types import FunctionType
from typing import Any

import torch

from nbdist.errors import DistributedError
from nbdist.frames import is_users

_ADVICE = (
    "This script starts its own ranks, with {0}, and nbdist could not watch those. Have it call "
    'its worker once, with the rank in os.environ["RANK"] and the count in "WORLD_SIZE", and run '
    "`nbdist run --nproc-per-node N {1}`. Or run it as it is, with `python {1}`."
)


def refuse(command: str) -> None:
    module: Any = sys.modules["torch.multiprocessing.spawn"]
    start_all, start_one = module.start_processes, BaseProcess.start

    def start_processes(*args: Any, **kwargs: Any) -> Any:
        if not torch.distributed.is_initialized():
            raise DistributedError(_ADVICE.format("mp.spawn", command))
        return start_all(*args, **kwargs)

    def start(process: Any) -> None:
        if not torch.distributed.is_initialized() and _makes_a_group(process._target, set()):
            raise DistributedError(_ADVICE.format("multiprocessing", command))
        start_one(process)

    module.start_processes = torch.multiprocessing.start_processes = start_processes  # type: ignore[attr-defined]
    BaseProcess.start = start  # type: ignore[method-assign,assignment]


def _makes_a_group(function: object, seen: set[object]) -> bool:
    """Say whether a function of the user's names `init_process_group`, or one that it calls."""
    if type(function) is not FunctionType or function in seen:
        return False
    seen.add(function)
    names = function.__code__.co_names if is_users(function.__code__.co_filename) else ()
    called = (function.__globals__.get(name) for name in names)
    return "init_process_group" in names or any(_makes_a_group(each, seen) for each in called)
