"""Saves and restores what a cell may have set outside its variables."""

import logging
import operator
import os
import signal
import sys
import warnings
from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import suppress
from enum import Enum
from functools import cache, partial
from types import FunctionType, ModuleType
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle

from nbdist.group import torch_internals
from nbdist.protocol.control import PASSED_ON
from nbdist.rank.resume import streams
from nbdist.rank.resume.recipes import loaded, rebuilder
from nbdist.rank.resume.streams import NAMES, Call, Reader

Table = Mapping[str, tuple[Callable[[], Any], Callable[[Any], object]]]

_SHARED_STATES = ("PartialState", "AcceleratorState", "GradientState")
_STATEFUL_MODULES = ("torch.distributed.tensor._random", "deepspeed.comm.comm")
_STATEFUL_MODULES += ("deepspeed.utils.groups", "deepspeed.runtime.zero.partition_parameters")  # type: ignore[assignment]
_SIGNALS = (signal.SIGINT, *PASSED_ON)

exit_handlers: list[tuple[Any, Any, Any]] = []  # A script's own, with their arguments.


def _attribute(root: Any, path: str) -> tuple[Callable[[], Any], Callable[[Any], None]]:
    owner, _, name = path.rpartition(".")
    holder = operator.attrgetter(owner)(root) if owner else root
    return partial(getattr, holder, name), partial(setattr, holder, name)


def _autocast_depth() -> int:
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting()


def _set_autocast_depth(depth: int) -> None:
    for _ in range(depth - _autocast_depth()):
        torch.autocast_increment_nesting()


def _handlers() -> dict[int, Any]:
    own = {number: signal.getsignal(number) for number in _SIGNALS}
    return {n: h for n, h in own.items() if not getattr(h, "__module__", "").startswith("nbdist.")}


# What a `with` block around a loop may have set, and what ends with its cell.
OF_THE_CELL: Table = {
    "gradients": (torch.is_grad_enabled, torch.set_grad_enabled),
    "autocast's depth": (_autocast_depth, _set_autocast_depth),
    "autocast's cache": (torch.is_autocast_cache_enabled, torch.set_autocast_cache_enabled),
    **{
        f"{name} on {kind}": (partial(get, kind), partial(put, kind))
        for kind in ("cpu", "cuda")
        for name, get, put in (
            ("autocast", torch.is_autocast_enabled, torch.set_autocast_enabled),
            ("autocast's dtype", torch.get_autocast_dtype, torch.set_autocast_dtype),
        )
    },
    "directory": (os.getcwd, lambda path: os.chdir(path if os.path.isdir(path) else ".")),
    "stdout": _attribute(sys, "stdout"),
    "stderr": _attribute(sys, "stderr"),
    "default group": (torch.distributed.is_initialized, lambda _: torch_internals.hide_default()),
    "signals": (_handlers, lambda own: [signal.signal(*each) for each in own.items() if each[1]]),
}
OF_THE_PROCESS: Table = {
    "dtype": (torch.get_default_dtype, torch.set_default_dtype),
    "device": (torch.get_default_device, torch.set_default_device),
    "threads": (torch.get_num_threads, torch.set_num_threads),
    "anomalies": (torch.is_anomaly_enabled, torch.set_anomaly_enabled),
    "determinism": (torch.get_deterministic_debug_mode, torch.set_deterministic_debug_mode),
    "matmul": (torch.get_float32_matmul_precision, torch.set_float32_matmul_precision),
    **{
        name: (
            getattr(torch.backends.cuda, f"{name}_enabled"),
            getattr(torch.backends.cuda, f"enable_{name}"),
        )
        for name in ("flash_sdp", "mem_efficient_sdp", "math_sdp", "cudnn_sdp")
    },
    **{
        path: _attribute(torch.backends, path)
        for path in """cudnn.enabled cudnn.benchmark cudnn.deterministic cudnn.allow_tf32
            mkldnn.enabled cuda.matmul.allow_tf32 cuda.matmul.fp32_precision
            cudnn.conv.fp32_precision cuda.matmul.allow_bf16_reduced_precision_reduction
            cuda.matmul.allow_fp16_reduced_precision_reduction""".split()  # noqa: SIM905
    },
    "argv": _attribute(sys, "argv"),
    "exit handlers": (exit_handlers.copy, partial(exit_handlers.__setitem__, slice(None))),
    "hooks": (
        lambda: RemovableHandle.next_id,
        lambda n: setattr(RemovableHandle, "next_id", max(n, RemovableHandle.next_id)),
    ),
}


def capture(table: Table) -> dict[str, Any]:
    values = {}
    for name, (get, _) in table.items():
        # torch has two ways to set TF32, and reads only the one that was used.
        with suppress(RuntimeError, FileNotFoundError):
            values[name] = get()
    return values


def restore(table: Table, values: Mapping[str, Any]) -> None:
    for name, value in values.items():
        if name in table and capture({name: table[name]}).get(name) != value:
            table[name][1](value)


def shared_dictionaries() -> Iterator[tuple[dict[str, Any], Call]]:
    """Give the dicts that are the `__dict__` of all of a class's instances, and their names."""
    for name in _SHARED_STATES:
        if (kind := loaded("accelerate.state", name)) is not None:
            path = f"{name}._shared_state"
            yield kind._shared_state, Call(streams.attribute_of, ("accelerate.state", path))


def of_libraries() -> Iterator[tuple[Any, dict[str, Any]]]:
    """Give the state that libraries keep for a training run, by the module or dict that has it."""
    yield from ((shared, dict(shared)) for shared, _ in shared_dictionaries())
    for name in _STATEFUL_MODULES:
        if (module := sys.modules.get(name)) is not None:
            yield module, {key: getattr(module, key) for key in streams.set_later(name)}


def of_users_module(module: ModuleType) -> Iterator[tuple[Any, dict[str, Any]]]:
    """Give a module's data, and its classes' data: all that importing it may not bring back."""
    own = [
        each
        for each in vars(module).values()
        if isinstance(each, type)
        and each.__module__ == module.__name__
        and not issubclass(each, Enum)
    ]
    for owner in (module, *own):
        yield owner, {name: each for name, each in vars(owner).items() if _is_data(name, each)}


def _is_data(name: str, value: Any) -> bool:
    if isinstance(value, type | FunctionType):
        return value.__module__ == "__main__"  # A cell has patched it in.
    is_made_again = isinstance(value, ModuleType) or hasattr(type(value), "__get__")
    return not (is_made_again or name.startswith(("__", "_abc_")))


@rebuilder
def assign(reader: Reader, owner: Any, values: dict[str, Any]) -> None:
    def put() -> None:
        for name, value in values.items():
            if isinstance(owner, dict):
                owner[name] = value
            else:
                setattr(owner, name, value)

    reader.at_finish(NAMES, put)


@rebuilder
def assign_in(reader: Reader, module: str, name: str, values: dict[str, Any]) -> None:
    """Assign to a module of the user's, or to its class. One that is gone is not in use."""
    with suppress(ImportError, AttributeError):
        owner = streams.module_named(reader, module)
        assign(reader, operator.attrgetter(name)(owner) if name else owner, values)


def of_messages(ours: Container[str]) -> tuple[Any, ...]:
    """Give the filters for warnings, every logger's level, and the handlers of the user's.

    The loggers that are `ours` were there before any cell.
    """
    loggers = {"root": logging.root, **logging.root.manager.loggerDict}
    own: dict[logging.Logger, Any] = {}
    for name, each in loggers.items():
        if not isinstance(each, logging.Logger):
            continue
        if name not in ours and _is_users_logger(name):
            own[each] = each.level, each.handlers, each.propagate
        elif each.level and "." not in name and name != "nbdist":
            own[each] = each.level, None, each.propagate
    return list(warnings.filters), own


@cache
def _is_users_logger(name: str) -> bool:
    top = name.partition(".")[0]
    return top not in sys.modules or top == "__main__" or streams.is_users_module(top)


@rebuilder
def set_messages(reader: Reader, filters: Any, loggers: dict[logging.Logger, Any]) -> None:
    def put() -> None:
        warnings.resetwarnings()
        warnings.filters.extend(filters)  # type: ignore[attr-defined]
        for logger, (level, handlers, propagates) in loggers.items():
            logger.setLevel(level)
            logger.propagate = propagates
            if handlers is not None:
                logger.handlers = handlers

    reader.at_finish(NAMES, put)
