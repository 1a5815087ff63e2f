"""Makes and ends torch's NCCL backend, which is one class up to torch 2.15 and another since."""

import copy
import ctypes
import functools
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from nbdist.group.transports.base import FOREVER, TransportContext

# Only the coordinator decides who is alive. Left alone, torch's watchdog would kill the rank.
WITHOUT_WATCHDOG = {
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0",
    "TORCH_NCCL_BLOCKING_WAIT": "0",
    "TORCH_NCCL_ENABLE_MONITORING": "0",
    "TORCH_NCCL_RETHROW_CUDA_ERRORS": "0",
    "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",
    "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "1",
}

_ONLY_ERRORS = 2  # A level of c10's log.

_builders = 0  # The threads that are making a backend.
_counting = threading.Lock()


def is_new() -> bool:
    """Whether this torch has the rewritten backend."""
    return dist.ProcessGroupNCCL.__name__ == "ProcessGroupNCCL2"  # type: ignore[attr-defined]


def options_of(context: TransportContext) -> Any:
    """The user's `pg_options`, or else torch's defaults."""
    kind = dist.ProcessGroupNCCL.Options  # type: ignore[attr-defined]
    return context.options if isinstance(context.options, kind) else kind()


def connect(context: TransportContext) -> Any:
    """Make a backend and its communicator. It blocks until every member has called it."""
    kind: Any = dist.ProcessGroupNCCL  # type: ignore[attr-defined]
    options = copy.copy(options_of(context))
    # A nonblocking one starts a thread for every call, and torch polls it under the abort's lock.
    options.config.blocking = 1
    limit = context.timeout if has_watchdog(context) else None
    options._timeout = timedelta(seconds=limit) if limit else FOREVER
    device = [context.device] if is_new() else []
    with nullcontext() if limit else _without_watchdog():
        backend = kind(context.store, context.rank, context.size, options, *device)
    backend.eager_connect_single_device(context.device)
    return backend


def has_watchdog(context: TransportContext) -> bool:
    """Whether torch enforces the group's timeout, as it must where no coordinator watches."""
    return context.ask_members is None and context.timeout is not None


def can_revoke() -> bool:
    """Whether NCCL can release a thread that is inside it, as it can since 2.28."""
    return _revoke() is not None


def revoke(backend: Any) -> None:
    """End a communicator's kernels and its waits on the host, and free nothing."""
    if (function := _revoke()) is not None:
        function(ctypes.c_void_p(backend._comm_ptr()), 0)


@contextmanager
def without_warnings() -> Iterator[None]:
    """The newer backend warns of a leak when it is freed after an abort, though there is none."""
    level = ctypes.c_int()
    with suppress(OSError, ValueError):  # The warning shows then.
        level = ctypes.c_int.in_dll(ctypes.CDLL("libc10.so"), "FLAGS_caffe2_log_level")
    usual, level.value = level.value, max(level.value, _ONLY_ERRORS)
    try:
        yield
    finally:
        level.value = usual


@functools.cache
def _revoke() -> Callable[..., int] | None:
    """Looked up as torch's own calls are, so that a preloaded NCCL is the one that is found."""
    with suppress(OSError):  # It may be linked into torch.
        ctypes.CDLL("libnccl.so.2", os.RTLD_GLOBAL | os.RTLD_NOLOAD)
    return getattr(ctypes.CDLL(None), "ncclCommRevoke", None)


@contextmanager
def _without_watchdog() -> Iterator[None]:
    """A backend reads these as it is made. The user's values stay, for torch's own groups."""
    global _builders
    with _counting:
        _builders += 1
        for name, value in WITHOUT_WATCHDOG.items():
            os.putenv(name, value)
    try:
        yield
    finally:
        with _counting:
            _builders -= 1
            if not _builders:
                _restore_users_settings()


def _restore_users_settings() -> None:
    """Make the C environment agree with `os.environ` again, which `putenv` leaves alone."""
    for name in WITHOUT_WATCHDOG:
        if name in os.environ:
            os.putenv(name, os.environ[name])
        else:
            os.unsetenv(name)
