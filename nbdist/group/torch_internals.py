"""Every private name of torch.distributed's that our groups touch, apart from the patches."""

import functools
import inspect
import sys
from collections.abc import Callable
from datetime import timedelta
from types import FunctionType
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup, Store
from torch.distributed import distributed_c10d as c10d

from nbdist import probes
from nbdist.frames import OURS
from nbdist.protocol.reports import WORLD, GroupSpec

probes.GROUPS.require()

T = TypeVar("T")

_HOOK_FRAMES = 12  # The most between DDP's own code and a call that its hook makes.

_VARIADIC = inspect.CO_VARARGS | inspect.CO_VARKEYWORDS
_STARTERS = tuple(inspect.unwrap(function).__code__ for function in (c10d.isend, c10d.irecv))
# Those that do no more than check their arguments and call the group. From 2.13 the older names of
# the last two warn, and then call the newer.
_PLAIN_FUNCTIONS = (
    "all_reduce", "broadcast", "reduce", "all_gather", "gather", "scatter", "reduce_scatter",
    "barrier", "all_to_all", "all_to_all_single", "send", "recv",
    "all_gather_single" if torch.__version__ >= "2.13" else "all_gather_into_tensor",
    "reduce_scatter_single" if torch.__version__ >= "2.13" else "reduce_scatter_tensor",
)  # fmt: skip

_CAN_SKIP_FRAMES = probes.SKIPPED_FRAMES.holds()
_registry: Any = c10d._world
stock_wait, stock_then = torch._C.Future.wait, torch._C.Future.then


def register(group: ProcessGroup, spec: GroupSpec, store: Store) -> None:
    tag = f"user:{spec.tag}" if spec.tag else f"ptd:{spec.name}"
    _registry.pg_map[group] = dist.Backend(spec.backend), store
    _registry.pg_names[group] = spec.name
    _registry.pg_backend_config[group] = "cpu:gloo," + f"cuda:{spec.backend}"
    _registry.pg_group_ranks[group] = {rank: index for index, rank in enumerate(spec.ranks)}
    _registry.pg_to_tag[group] = tag
    for key in (tag,) if spec.tag else ("", tag):
        _registry.tags_to_pg.setdefault(key, []).append(group)
    c10d._register_process_group(spec.name, group)  # type: ignore[arg-type]
    if spec.name == WORLD:
        c10d._update_default_pg(group)
        c10d._backend = spec.backend


def default_group() -> ProcessGroup | None:
    return _registry._default_pg


def hide_default() -> None:
    """Leave torch with no default group, as in a script that has yet to make one."""
    c10d._update_default_pg(None)


def make_default(group: Any) -> None:
    """Register our default group again, if it has been hidden or torn down."""
    if _registry.default_pg is not group or group not in _registry.pg_map:
        unregister(group, WORLD)
        register(group, group.spec, group.get_group_store())


def unregister(group: ProcessGroup, name: str) -> None:
    for table in ("pg_map", "pg_names", "pg_backend_config", "pg_group_ranks", "pg_to_tag"):
        getattr(_registry, table).pop(group, None)
    for groups in _registry.tags_to_pg.values():
        if group in groups:
            groups.remove(group)
    c10d._unregister_process_group(name)  # type: ignore[arg-type]


def declare_devices(group: ProcessGroup, device: torch.device) -> None:
    for kind in {"cpu", device.type}:
        group._register_backend(torch.device(kind), ProcessGroup.BackendType.CUSTOM, None)


def device_types(group: ProcessGroup) -> list[torch.device]:
    return group._device_types


def group_named(name: str) -> ProcessGroup:
    """Files that users saved with torch.save name this function, so it must stay here."""
    return c10d._resolve_process_group(name)  # type: ignore[arg-type]


def stock_groups() -> dict[Any, str]:
    """The groups in torch's registry that are torch's own, such as fake ones, with their names."""
    return {g: name for g, name in _registry.pg_names.items() if type(g) is ProcessGroup}


def group_count() -> int:
    return _registry.group_count


def set_group_count(count: int) -> None:
    _registry.group_count = count


def close_coalescing(group: ProcessGroup) -> None:
    _registry.pg_coalesce_state.pop(group, None)


def what_plans_depend_on() -> dict[str, Any]:
    return {"coalescing": _registry.pg_coalesce_state, "registry": _registry}


@functools.cache
def wrap_collectives(wrap: Callable[[Any], Any]) -> None:
    """Inside the decorator that logs their errors: the compiler knows them by their identity."""
    cells = []
    for name in _PLAIN_FUNCTIONS:
        function = getattr(c10d, name)
        own = [c for c in function.__closure__ if c.cell_contents is function.__wrapped__]
        if len(own) != 1:
            raise TypeError(f"torch.distributed.{name} is decorated in a new way")
        cells += own
    for cell in cells:
        cell.cell_contents = wrap(cell.cell_contents)
    for function in (c10d.isend, c10d.irecv):
        _wrap_in_place(function, wrap)


def _wrap_in_place(function: Any, wrap: Callable[[Any], Any]) -> None:
    """Give an undecorated function new code that calls its wrapped copy, keeping its identity."""
    code, name = function.__code__, f"_nbdist_{function.__name__}"
    if code.co_freevars or code.co_kwonlyargcount or code.co_flags & _VARIADIC:
        raise TypeError(f"torch.distributed.{function.__name__} is defined in a new way")
    copy = FunctionType(code, function.__globals__, None, function.__defaults__)
    function.__globals__[name] = wrap(copy)
    arguments = ", ".join(code.co_varnames[: code.co_argcount])
    made: dict[str, Any] = {}
    source = f"def {function.__name__}({arguments}): return {name}({arguments})"
    exec(compile(source, f"{OURS}<shortcut>", "exec"), made)
    function.__code__, function.__wrapped__ = made[function.__name__].__code__, copy
    # The compiler warns of a shortcut that it meets. From 2.13 it has its own way with these two.
    (not_compiled if torch.__version__ >= "2.13" else opaque)(function)


def unsupported(what: str) -> NotImplementedError:
    return NotImplementedError(
        f"{what} needs torch's own process group. Start the ranks with --backend none, and call "
        "init_process_group yourself."
    )


def around_stock_groups(decorate: Callable[[Any], Any]) -> None:
    c10d._new_process_group_helper = decorate(c10d._new_process_group_helper)


def abort_stock_nccl() -> None:
    if any("nccl" in str(config) for config in list(_registry.pg_backend_config.values())):
        c10d._abort_process_group()


def stock_group(store: Store, backend: Any, kind: str, device: str) -> Any:
    """A stock group around a real backend, unknown to torch's registries."""
    group = ProcessGroup(store, backend.rank(), backend.size())
    backend_type = getattr(ProcessGroup.BackendType, kind.upper())
    group._set_default_backend(backend_type)
    group._register_backend(torch.device(device), backend_type, backend)
    return group


def stock_method(group: Any, name: str) -> Callable[..., Any]:
    """A stock group's method by its name in torch 2.13."""
    return getattr(group, name, None) or getattr(group, _NAMES_BEFORE_2_13[name])


_NAMES_BEFORE_2_13 = {
    "all_gather_single": "_allgather_base",
    "all_gather_single_coalesced": "allgather_into_tensor_coalesced",
    "reduce_scatter_single": "_reduce_scatter_base",
    "reduce_scatter_single_coalesced": "reduce_scatter_tensor_coalesced",
    "all_to_all_single": "alltoall_base",
}


def set_backend_timeout(backend: Any, timeout: timedelta) -> None:
    (getattr(backend, "set_timeout", None) or backend._set_default_timeout)(timeout)


def gloo_backend(store: Store, rank: int, size: int, device: Any, timeout: timedelta) -> Any:
    options = dist.ProcessGroupGloo._Options()  # type: ignore[attr-defined]
    options._devices, options._timeout, options._threads = [device], timeout, 1
    return dist.ProcessGroupGloo(store, rank, size, options)  # type: ignore[arg-type]


def not_compiled(target: T) -> T:
    """Keep torch.compile out of a function, or a class's methods, and out of all that they call.

    Compiled code calls us at its graph breaks. Unlike `torch.compiler.disable`, this costs nothing
    per call and does not import the compiler.
    """
    if not _CAN_SKIP_FRAMES:
        return _disabled(target)
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
    for function in vars(target).values() if isinstance(target, type) else [target]:
        if inspect.isfunction(function):
            frames.set_code_exec_strategy(function.__code__, skip)
    return target


def _disabled(target: Any) -> Any:
    if not isinstance(target, type):
        return torch.compiler.disable(target) if inspect.isfunction(target) else target
    for name, member in list(vars(target).items()):
        if inspect.isfunction(member):
            setattr(target, name, _disabled(member))
    return target


def opaque(function: T) -> T:
    """As `not_compiled`, and compiled code that calls it breaks its graph instead of tracing it."""
    function._torchdynamo_disable = True  # type: ignore[attr-defined]
    return not_compiled(function)


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def at_end_of_backward(callback: Callable[[], None]) -> None:
    if torch._C._current_autograd_node() is None:  # Already among the final callbacks.
        callback()
    else:
        torch.autograd.Variable._execution_engine.queue_callback(callback)


def in_blocking_transfer() -> bool:
    """Whether torch's `send` or `recv` is starting this transfer, and so will wait for it."""
    starter = _outside_ours(sys._getframe(1))
    if starter is None or starter.f_code not in _STARTERS:
        return False
    frame = _outside_ours(starter.f_back)
    return (
        bool(frame) and frame.f_code.co_name in ("send", "recv") and frame.f_globals is vars(c10d)
    )


def _outside_ours(frame: Any) -> Any:
    while frame is not None and frame.f_code.co_filename.startswith(OURS):
        frame = frame.f_back
    return frame


def in_joined_ddp() -> bool:
    """Whether a rank that has run out of inputs is shadowing the others' backward pass."""
    frame: Any = sys._getframe(2)
    for _ in range(_HOOK_FRAMES):
        if frame is None:
            break
        if frame.f_code.co_name == "_match_all_reduce_for_bwd_pass":
            return True
        frame = frame.f_back
    return False


def forget_meshes() -> None:
    """DTensor's caches take a new mesh for an equal old one, whose groups may be gone."""
    from torch.distributed.tensor import _redistribute, debug

    probes.SHARDS.require()
    debug._clear_python_sharding_prop_cache()
    debug._clear_fast_path_sharding_prop_cache()
    _redistribute._gen_transform_infos.cache_clear()
    _redistribute.clear_redistribute_planner_cache()
