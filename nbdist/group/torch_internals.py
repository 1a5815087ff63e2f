"""Every private name of torch.distributed's that the lasting group touches, and every patch.

torch 2.14's subclassable Backend can replace most of this once older versions are dropped.
"""

import functools
import inspect
import sys
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, Protocol, TypeVar

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup, Store
from torch.distributed import distributed_c10d as c10d

from nbdist.group.after_import import after_import
from nbdist.protocol.reports import WORLD, GroupSpec

T = TypeVar("T")


class Owner(Protocol):
    """What the patches need of the `World` whose groups stand in for torch's."""

    rank: int
    size: int
    supervised: bool
    groups: dict[str, Any]
    futures: Any

    def create(self, spec: GroupSpec, options: Any, everyone: bool, device_id: bool) -> Any: ...

    def set_device_id(self, group: Any, given: bool) -> None: ...

    def begin_script(self) -> None: ...

    def end_script(self, abort: bool) -> None: ...


_HOOK_FRAMES = 12  # The most between DDP's own code and a call that its hook makes.

_registry: Any = c10d._world
_world: Owner | None = None
_kernels: Any = None
stock_wait, stock_then = torch._C.Future.wait, torch._C.Future.then


def adopt(world: Owner) -> None:
    """From now on, every group made under this world's default group is a lasting one."""
    global _world
    if _world is None:
        _wrap("_new_process_group_helper", _new_group)
        _wrap("init_process_group", _init_process_group)
        _wrap("destroy_process_group", _destroy_process_group)
        _wrap("batch_isend_irecv", _batch_isend_irecv)
        _wrap("_abort_process_group", _abort_process_group)
        _watch_futures()
        if torch.__version__ < "2.14":
            _reroute_functional_collectives()
        if torch.__version__ < "2.13":
            after_import("torch._dynamo.variables.distributed", _let_compiler_see_groups)
    _world = world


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


def is_default(group: ProcessGroup) -> bool:
    return _registry.default_pg is group and group in _registry.pg_map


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


def group_count() -> int:
    return _registry.group_count


def set_group_count(count: int) -> None:
    _registry.group_count = count


def close_coalescing(group: ProcessGroup) -> None:
    _registry.pg_coalesce_state.pop(group, None)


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


def gloo_backend(store: Store, rank: int, size: int, device: Any, timeout: timedelta) -> Any:
    options = dist.ProcessGroupGloo._Options()  # type: ignore[attr-defined]
    options._devices, options._timeout, options._threads = [device], timeout, 1
    return dist.ProcessGroupGloo(store, rank, size, options)  # type: ignore[arg-type]


def not_compiled(target: T) -> T:
    """Keep torch.compile out of a function, or a class's methods, and out of all that they call.

    Compiled code calls us at its graph breaks. Unlike `torch.compiler.disable`, this costs nothing
    per call and does not import the compiler.
    """
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
    for function in vars(target).values() if isinstance(target, type) else [target]:
        if inspect.isfunction(function):
            frames.set_code_exec_strategy(function.__code__, skip)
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
    """For a Work's `wait`: whether torch's `send` or `recv` called it, having just started it."""
    caller = sys._getframe(1).f_back
    return (
        caller is not None
        and caller.f_code.co_name in ("send", "recv")
        and caller.f_globals is vars(c10d)
    )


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


def _active() -> Owner | None:
    return _world if _world is not None and WORLD in _world.groups else None


def _wrap(name: str, replacement: Callable[..., Any]) -> None:
    """`replacement` takes the world, the original, and the arguments by name."""
    original = getattr(c10d, name)
    signature = inspect.signature(original)

    @functools.wraps(original)
    @not_compiled
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        world = _active()
        if world is None:
            return original(*args, **kwargs)
        return replacement(world, original, **signature.bind(*args, **kwargs).arguments)

    for module in (c10d, dist):
        if getattr(module, name, None) is original:
            setattr(module, name, wrapper)


def _new_group(world: Owner, original: Any, **given: Any) -> tuple[Any, Store | None]:
    requested, name = str(given["backend"]), given["group_name"]
    if requested == "fake":
        return original(**given)
    ranks: list[int] = list(given["global_ranks_in_group"])
    tag = given.get("pg_tag") or None
    if tag and (existing := c10d._find_pg_by_ranks_and_tag(tag, ranks)):
        return existing, _registry.pg_map[existing][1]
    if name in _registry.pg_names.values():
        raise ValueError(f"A group named {name} exists already. Destroy it first.")
    default = world.groups[WORLD].spec
    timeout = given.get("timeout")
    # torch has filled in its default by now, and only the object's identity tells.
    chosen = timeout is not None and timeout is not c10d._get_default_timeout(given["backend"])
    spec = GroupSpec(
        name,
        _compact(ranks),
        "gloo" if requested in ("gloo", "cpu:gloo") else default.backend,
        given.get("group_desc") or "undefined",
        timeout.total_seconds() if timeout and chosen else default.timeout,
        tag,
    )
    # Groups that only their members create are named by a hash, not by the common count.
    everyone = name == str(_registry.group_count - 1)
    options, device_id = given.get("backend_options"), given.get("device_id") is not None
    group = world.create(spec, options, everyone, device_id) if ranks else None
    if group is None:
        return dist.GroupMember.NON_GROUP_MEMBER, None
    return group, group.get_group_store()


def _compact(ranks: list[int]) -> Sequence[int]:
    """A range where possible, so that reports do not grow with the number of ranks."""
    if len(ranks) > 1 and ranks[1] > ranks[0]:
        stepped = range(ranks[0], ranks[-1] + 1, ranks[1] - ranks[0])
        if list(stepped) == ranks:
            return stepped
    return tuple(ranks)


def _init_process_group(world: Owner, original: Any, **given: Any) -> None:
    """A pasted script finds its group ready, and its device set."""
    if not world.supervised:
        return original(**given)
    for name, actual in (("world_size", world.size), ("rank", world.rank)):
        if given.get(name, -1) not in (-1, actual):
            raise ValueError(
                f"init_process_group was given {name}={given[name]}, but here {name} is {actual}. "
                "Leave it out, or start the ranks with --backend none."
            )
    world.begin_script()
    world.set_device_id(world.groups[WORLD], given.get("device_id") is not None)
    return None


def _destroy_process_group(world: Owner, original: Any, **given: Any) -> None:
    if world.supervised and given.get("group") in (None, dist.GroupMember.WORLD):
        world.end_script(abort=False)
    else:
        original(**given)


def _abort_process_group(world: Owner, original: Any, **given: Any) -> None:
    group = given.get("group")
    if world.supervised and group in (None, dist.GroupMember.WORLD):
        return world.end_script(abort=True)
    ours: list[Any] = [each for each in world.groups.values() if each is group]
    original(**given)
    for each in ours:
        each.shutdown()
    return None


def _batch_isend_irecv(world: Owner, original: Any, p2p_op_list: Any) -> Any:
    """torch batches only its own group class, and unbatched, a ring can deadlock NCCL."""
    c10d._check_p2p_op_list(p2p_op_list)
    group: Any = p2p_op_list[0].group or dist.GroupMember.WORLD
    if group not in world.groups.values():
        return original(p2p_op_list)
    group._start_coalescing()
    try:
        return original(p2p_op_list)
    finally:
        group._end_coalescing()


def _watch_futures() -> None:
    stock_collect_all = torch._C._collect_all

    @not_compiled
    def wait(future: Any) -> Any:
        if world := _active():
            world.futures.before_wait(future)
        return stock_wait(future)

    @not_compiled
    def then(future: Any, callback: Any) -> Any:
        world = _active()
        return world.futures.then(future, callback) if world else stock_then(future, callback)

    @not_compiled
    def collect_all(futures: Any) -> Any:
        collected = stock_collect_all(futures)
        if world := _active():
            world.futures.note_collected(futures, collected)
        return collected

    torch._C.Future.wait = wait  # type: ignore[method-assign,assignment]
    torch._C.Future.then = then  # type: ignore[method-assign,assignment]
    torch._C._collect_all = collect_all


def _let_compiler_see_groups(module: Any) -> None:
    """Older compilers recognise a group only by its exact class."""
    if variable := getattr(module, "ProcessGroupVariable", None):
        variable.is_process_group = staticmethod(lambda value: isinstance(value, ProcessGroup))


def _reroute_functional_collectives() -> None:
    """Before 2.14 these two call the group from C++ by methods that Python cannot override."""
    global _kernels

    def resolve(group: Any) -> Any:
        return group_named(group) if isinstance(group, str) else group

    def gather(input: torch.Tensor, size: int, group: Any, *, out: torch.Tensor) -> torch.Tensor:
        work = stock_method(resolve(group), "all_gather_single")(out, input.contiguous())
        torch._C._distributed_c10d._register_work(out, work)
        return out

    def scatter(
        input: torch.Tensor, op: str, size: int, group: Any, *, out: torch.Tensor
    ) -> torch.Tensor:
        options = dist.ReduceScatterOptions()
        options.reduceOp = getattr(dist.ReduceOp, op.upper())
        method = stock_method(resolve(group), "reduce_scatter_single")
        torch._C._distributed_c10d._register_work(out, method(out, input.contiguous(), options))
        return out

    _kernels = torch.library.Library("_c10d_functional", "IMPL")
    kernels = {"all_gather_into_tensor_out": gather, "reduce_scatter_tensor_out": scatter}
    for name, kernel in kernels.items():
        if hasattr(torch.ops._c10d_functional, name):
            for key in ("CPU", "CUDA"):
                _kernels.impl(name, kernel, key)


def forget_meshes() -> None:
    """DTensor's caches take a new mesh for an equal old one, whose groups may be gone."""
    from torch.distributed.tensor import _redistribute, debug

    debug._clear_sharding_prop_cache()
    _redistribute._gen_transform_infos.cache_clear()
    _redistribute.clear_redistribute_planner_cache()
