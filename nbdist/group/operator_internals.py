"""Every private name of torch's dispatcher and profiler that nbdist touches, and every patch."""

import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey
from torch.autograd import profiler
from torch.distributed import HashStore, ProcessGroup, Work
from torch.utils._pytree import tree_leaves

from nbdist import probes
from nbdist.group import torch_internals

Kernel = Callable[[Any, Sequence[Any]], Work]  # Takes an operator and its arguments.

# None of these runs any Python, since every call asks them. `bool()` is False.
is_profiling: Callable[[], Any] = functools.partial(vars(profiler).get, "_is_profiler_enabled")
count_dispatch_modes: Callable[[], Any] = getattr(torch._C, "_len_torch_dispatch_stack", bool)
has_function_mode: Callable[[], Any] = getattr(torch._C, "_is_torch_function_mode_enabled", bool)
if not probes.OBSERVERS.holds():
    is_profiling = count_dispatch_modes = bool

_library: Any = None
_thread = threading.local()


def intercept_operators(take_kernel: Callable[[], Kernel | None]) -> None:
    """Below every mode, c10d's operators run the kernel that this gives, if it gives one."""
    global _library

    @torch_internals.not_compiled
    def intercept(operator: Any, keys: Any, *arguments: Any) -> Any:
        kernel = None if keys.has(DispatchKey.Meta) else take_kernel()
        if kernel is None:
            return operator.redispatch(keys.remove(DispatchKey.BackendSelect), *arguments)
        work = kernel(operator, arguments).boxed()  # type: ignore[attr-defined]
        return (None, work, (arguments[0], work))[len(operator._schema.returns)]

    _library = torch.library.Library("c10d", "IMPL")
    for name in torch._C._dispatch_get_all_op_names():
        if name.startswith("c10d::"):
            operator = getattr(torch.ops.c10d, name.removeprefix("c10d::")).default
            if _place_of_group(operator) is not None:
                kernel = functools.partial(intercept, operator)
                _library.impl(operator, kernel, "BackendSelect", with_keyset=True)


def call_method_of_stock_group(name: str, args: Any, kwargs: Any) -> None:
    """On a group with no backend, so it gets no further than an intercepted operator."""
    with torch._C._AutoDispatchBelowAutograd():
        torch_internals.stock_method(_empty_group(), name)(*args, **kwargs)


def call(operator: Any, arguments: Sequence[Any], group: ProcessGroup) -> Work | None:
    """Call an operator with `group` in place of the one in its arguments."""
    arguments = list(arguments)
    arguments[_place_of_group(operator) or 0] = group.boxed()
    with torch._C._AutoDispatchBelowAutograd(), torch._C.DisableTorchFunction():
        result = operator(*arguments)
    boxed = result[-1] if isinstance(result, tuple) else result
    return None if boxed is None else Work.unbox(boxed)


def tensors_of(operator: Any, arguments: Sequence[Any]) -> list[list[Tensor]]:
    """Its outputs and then its inputs, or the one list that it has."""
    return [tree_leaves(side) for side in arguments[: _place_of_group(operator)]]


@contextmanager
def hidden() -> Iterator[None]:
    """Keep from observers the operators by which a transport makes a call."""
    if getattr(_thread, "hides", False) or not (is_profiling() or count_dispatch_modes()):
        yield
        return
    _thread.hides = True
    torch._C._autograd._enable_record_function(False)
    try:
        with torch._C._DisableTorchDispatch():
            yield
    finally:
        torch._C._autograd._enable_record_function(True)
        _thread.hides = False


def begin_event(title: str, tensors: list[Tensor]) -> torch.futures.Future[None]:
    """The event ends when the future that this gives is completed."""
    handle = torch._C._autograd._record_function_with_args_enter(title, *tensors)
    ended: torch.futures.Future[None] = torch.futures.Future()
    with hidden(), torch._C.DisableTorchFunction():
        torch.ops.profiler._call_end_callbacks_on_jit_fut._RecordFunction(handle, ended)
    return ended


def before_profiler_stops(action: Callable[[], None]) -> None:
    original = profiler._disable_profiler

    def disable() -> Any:
        action()
        return original()

    profiler._disable_profiler = disable


@functools.cache
def _empty_group() -> ProcessGroup:
    return ProcessGroup(HashStore(), 0, 1)


@functools.cache
def _place_of_group(operator: Any) -> int | None:
    names = [argument.name for argument in operator._schema.arguments]
    return names.index("process_group") if "process_group" in names else None
