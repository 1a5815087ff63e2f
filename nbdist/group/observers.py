"""Shows a reconfigurable group's calls to torch's profiler and dispatch modes, while one is on.

torch's own groups make each call through an operator, such as `c10d::allreduce_`, and their
backend adds an event, such as `gloo:all_reduce`. A group written in Python does neither. So an
observed call is sent through its operator, whose kernel here makes the real call.
"""

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from torch import Tensor
from torch.distributed import Work

from nbdist.group import operator_internals as internals
from nbdist.group import torch_internals
from nbdist.group.operator_internals import count_dispatch_modes, hidden, is_profiling
from nbdist.group.transports import nccl_backend
from nbdist.group.transports.base import Completion, TransportThread
from nbdist.group.works import COMPLETED, AllOf, CallWork

F = TypeVar("F", bound=Callable[..., Any])

# For each of a group's methods, the event of gloo's backend and that of NCCL's.
_EVENTS = {
    "allreduce": ("all_reduce", "all_reduce"),
    "allreduce_coalesced": ("all_reduce", "allreduce_coalesced"),
    "broadcast": ("broadcast", "broadcast"),
    "reduce": ("reduce", "reduce"),
    "allgather": ("all_gather", "all_gather"),
    "allgather_coalesced": ("all_gather", "all_gather"),
    "all_gather_single": ("all_gather", "_all_gather_base"),
    "all_gather_single_coalesced": ("all_gather", "all_gather_into_tensor_coalesced"),
    "gather": ("gather", "gather"),
    "gather_single": ("gather", "gather"),
    "scatter": ("scatter", "scatter"),
    "reduce_scatter": ("all_reduce", "reduce_scatter"),
    "reduce_scatter_single": ("all_reduce", "_reduce_scatter_base"),
    "reduce_scatter_single_coalesced": ("all_reduce", "reduce_scatter_tensor_coalesced"),
    "alltoall": ("all_to_all", "all_to_all"),
    "all_to_all_single": ("all_to_all", "all_to_all"),
    "barrier": ("barrier", "all_reduce_barrier"),
    "send": ("send", "send {rank}->{peer}"),
    "recv": ("recv", "recv {rank}<-{peer}"),
    "recv_anysource": ("recvAnySource", "recvAnySource"),
}
# Where the newer backend for NCCL differs. It also has an event for each tensor that is coalesced.
_NEW_NCCL_EVENTS = {
    "allreduce_coalesced": "all_reduce",
    "all_gather_single_coalesced": "_all_gather_base",
    "reduce_scatter_single_coalesced": "_reduce_scatter_base",
    "barrier": "barrier",
    "send": "send",
    "recv": "recv",
}


class _Thread(threading.local):
    kernel: Callable[..., Any] | None = None  # What the next of c10d's operators does.


_thread = _Thread()
_open_events: dict["_Event", bool] = {}


def observable(name: str) -> Callable[[F], F]:
    """For a group's method. `name` is that of torch's own, which takes the same arguments."""

    def decorate(method: F) -> F:
        @functools.wraps(method)
        @torch_internals.not_compiled
        def wrapper(group: Any, *args: Any, **kwargs: Any) -> Any:
            if is_profiling() or count_dispatch_modes():
                return _show(group, name, method, args, kwargs)
            return method(group, *args, **kwargs)

        return wrapper  # type: ignore[return-value]

    return decorate


def _show(group: Any, name: str, method: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    _install()
    made: list[Any] = []

    def make_call(operator: Any, arguments: Any) -> Work:
        tensors = internals.tensors_of(operator, arguments)
        run = functools.partial(method, group, *args, **kwargs)
        made.append(_with_event(group, name, run, tensors, arguments))
        return made[0] or COMPLETED

    operator, arguments = _translate(name, args, kwargs)
    with _as_kernel(make_call):
        stand_in = internals.call(operator, arguments, group)
    return made[0] if made else stand_in  # A mode may make no real call, as on fake tensors.


def _translate(name: str, args: Any, kwargs: Any) -> tuple[Any, Any]:
    """The operator and the arguments that torch's own method would call it with."""
    seen = []

    def note(operator: Any, arguments: Any) -> Work:
        seen.append((operator, arguments))
        return COMPLETED

    with hidden(), _as_kernel(note):
        internals.call_method_of_stock_group(name, args, kwargs)
    return seen[0]


@contextmanager
def _as_kernel(kernel: Callable[..., Any]) -> Iterator[None]:
    outer, _thread.kernel = _thread.kernel, kernel
    try:
        yield
    finally:
        _thread.kernel = outer


@functools.cache
def _install() -> None:
    def take_kernel() -> Callable[..., Any] | None:
        kernel, _thread.kernel = _thread.kernel, None
        return kernel

    def end_events() -> None:
        for event in list(_open_events):
            event.end()

    internals.intercept_operators(take_kernel)
    internals.before_profiler_stops(end_events)  # It frees what an open event would write to.


def _with_event(
    group: Any, name: str, run: Callable[[], Any], tensors: list[list[Tensor]], arguments: Any
) -> Any:
    if not is_profiling() or name not in _EVENTS:
        with hidden():
            return run()
    everything = [tensor for side in tensors for tensor in side]
    on_gpu = any(tensor.is_cuda for tensor in everything) or name == "barrier"
    as_nccl = on_gpu and group.spec.backend == "nccl"
    if as_nccl and group.dispatcher.transports[-1].is_profiled(name, everything):
        return run()
    as_new = as_nccl and nccl_backend.is_new()
    title = (as_new and _NEW_NCCL_EVENTS.get(name)) or _EVENTS[name][as_nccl]
    if name in ("send", "recv"):
        title = title.format(rank=group.rank(), peer=arguments[2])
    elif not as_nccl and name == "allreduce" and everything[0].is_sparse:
        title = "sparse_all_reduce"
    shown = tensors[-1]
    if name == "barrier" and (as_new or not as_nccl):
        shown = []
    elif as_nccl and name == "scatter":
        shown = tensors[0]
    elif as_nccl and not as_new and name == "reduce_scatter" and len({t.shape for t in shown}) == 1:
        shown = [shown[0].expand(len(shown), *shown[0].shape)]  # torch stacks them.
    one_each = not as_nccl and name.startswith("reduce_scatter")  # As gloo reduces them.
    one_each |= as_new and name in _NEW_NCCL_EVENTS and name.endswith("_coalesced")
    title = f"{'nccl' if as_nccl else 'gloo'}:{title}"
    events = [_Event(title, part) for part in ([[t] for t in shown] if one_each else [shown])]
    work = None
    try:
        with hidden():
            work = run()
        return work
    finally:
        for event in events:
            event.end_with(None if as_nccl else work)


class _Event:
    """An asynchronous event of the profiler's. Any thread may end it, and more than once."""

    def __init__(self, title: str, tensors: list[Tensor]) -> None:
        self._ended = internals.begin_event(title, tensors)
        _open_events[self] = True

    def end_with(self, work: Work | None) -> None:
        if isinstance(work, AllOf) and work.works:
            self.end_with(work.works[-1])
        elif not isinstance(work, CallWork):
            self.end()
        elif hasattr(work, "pending"):
            self._follow(work.pending)
        else:
            work.on_attach = self._follow

    def end(self) -> None:
        if _open_events.pop(self, False):
            # From Python, only an end on another thread marks an event as asynchronous.
            thread = TransportThread(self._ended.set_result, "nbdist-profiler", None)
            thread.start()
            thread.join()

    def _follow(self, pending: Any) -> None:
        if isinstance(pending, Completion):
            pending.before_done(self.end)
        else:
            self.end()
