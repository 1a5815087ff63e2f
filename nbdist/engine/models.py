"""Puts DDP and FSDP2 models back in order after a fault. All their private names are here."""

import functools
import sys
import weakref
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from nbdist.group.lasting import LastingGroup
from nbdist.protocol.tasks import Model

_INTEGERS = {1: torch.uint8, 2: torch.int16}
_CHECKSUM_ELEMENTS = 3 * 2**22
_FSDP_STREAMS = ("all_gather_copy_in", "all_gather", "reduce_scatter", "all_reduce")

# The key says where in its group's ledger a model was built, which is the same on each rank.
_replicas: "weakref.WeakKeyDictionary[Any, tuple[Any, ...]]" = weakref.WeakKeyDictionary()


def watch_for_models() -> None:
    original = DistributedDataParallel._ddp_init_helper

    @functools.wraps(original)
    def note(model: Any, *args: Any, **kwargs: Any) -> None:
        original(model, *args, **kwargs)
        group = model.process_group
        if isinstance(group, LastingGroup) and model not in _replicas:
            dispatcher = group.dispatcher
            _replicas[model] = group.spec.name, dispatcher.world.generation, dispatcher.log.issued

    DistributedDataParallel._ddp_init_helper = note  # type: ignore[method-assign,assignment]
    _use_python_hooks()


def _use_python_hooks() -> None:
    """DDP's C++ hooks cannot read a Python future, and a new reducer would forget them."""
    original = DistributedDataParallel._register_builtin_comm_hook

    def register(model: Any, kind: Any) -> None:
        if not isinstance(model.process_group, LastingGroup):
            return original(model, kind)
        from torch.distributed.algorithms.ddp_comm_hooks import default_hooks

        hook = getattr(default_hooks, f"{kind.name.lower()}_hook")
        return model.register_comm_hook(model.process_group, hook)

    DistributedDataParallel._register_builtin_comm_hook = register  # type: ignore[method-assign,assignment]


def any_mid_step() -> bool:
    for model in list(_replicas):
        try:
            if getattr(model, "reducer", None) is not None:
                model._check_reducer_finalized()
        except RuntimeError:
            return True
    return any(
        state._training_state.name != "IDLE" or state._state_ctx.post_backward_final_callback_queued
        for _, state in _sharded_roots()
    )


def repair(names: dict[int, str], drop_gradients: bool, exposed: bool) -> list[Model]:
    """`names` are the variables', by their values' ids. This needs no spare memory."""
    models = []
    for model, key, mend in (
        *((model, key, _rebuild_reducer) for model, key in list(_replicas.items())),
        *((model, None, _reset_sharded) for model, _ in _sharded_roots()),
    ):
        name, problem, checksum = names.get(id(model), ""), "", 0
        try:
            if drop_gradients:
                model.zero_grad()  # First too, since they may be views that keep DDP's buckets.
            mend(model)
            if drop_gradients:
                model.zero_grad()
            checksum = _checksum(model) if key else 0
        except Exception as error:
            problem = f"{type(error).__name__}: {error}"
        models.append(Model(name, key, checksum, exposed, problem))
    return models


def _rebuild_reducer(model: Any) -> None:
    """On every rank alike, or their buckets would differ."""
    if getattr(model, "reducer", None) is None:
        return
    model._remove_autograd_hooks()
    model.reducer = model.logger = None  # The new buckets take the place of the old.
    try:
        _build_reducer(model)
    except torch.OutOfMemoryError:  # By its next step, the failed cell's tensors have gone.

        def build_first(*_: Any) -> None:
            _build_reducer(model)
            hook.remove()

        hook = model.register_forward_pre_hook(build_first)


def _build_reducer(model: Any) -> None:
    parameters, expect_sparse = model._build_params_for_reducer()
    names = model._build_debug_param_to_name_mapping(parameters)
    model._ddp_init_helper(parameters, expect_sparse, names, model.static_graph)
    model._has_rebuilt_buckets = False
    model.require_forward_param_sync = True
    if model.static_graph:
        model._static_graph_delay_allreduce_enqueued = False
        model.reducer._set_static_graph()
        model.logger._set_static_graph()
    hooks, model._comm_hooks = model._comm_hooks, []
    for hook, state in hooks:
        model.register_comm_hook(state, hook)


def _sharded_roots() -> Iterator[tuple[Any, Any]]:
    fsdp = sys.modules.get("torch.distributed.fsdp._fully_shard._fsdp_state")
    if fsdp is None:
        return
    from torch.distributed._composable_state import _module_state_mapping

    for module in list(_module_state_mapping):
        state = fsdp._get_module_fsdp_state(module)
        if state is not None and state._is_root:
            yield module, state


def _reset_sharded(model: Any) -> None:
    """torch's `reset_iter_state` is missing before 2.13, and keeps a failed step's gradients."""
    root = model._get_fsdp_state()
    idle = type(root._training_state).IDLE
    for name in _FSDP_STREAMS:  # So that no dropped event was still holding a stream back.
        if isinstance(stream := getattr(root._comm_ctx, f"{name}_stream", None), torch.Stream):
            stream.synchronize()
    for state in root._state_ctx.all_states:
        state._modules_to_run_forward.clear()
        state._training_state = idle
        groups = getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
        for group in filter(None, groups):
            _forget(group, "_all_gather_result", "_post_reduce_event", "_all_reduce_state")
            _forget(group, "_reshard_after_forward_event", "_partial_reduce_output")
            group._post_forward_indices.clear()
            group._training_state = idle
            for parameter in group.fsdp_params:
                parameter.unsharded_accumulated_grad = None
                with suppress(AttributeError):  # It has never been gathered.
                    parameter._unsharded_param.grad = None
            group._to_sharded()
    _forget(root._comm_ctx, "all_gather_state", "reduce_scatter_state")
    for name in ("reduce_scatter_states", "_last_post_reduce_events", "post_forward_order"):
        getattr(root._comm_ctx, name, []).clear()
    root._state_ctx.iter_forward_root = None
    root._state_ctx.post_backward_final_callback_queued = False


def _forget(owner: Any, *names: str) -> None:
    for name in names:
        if hasattr(owner, name):
            setattr(owner, name, None)


def _checksum(model: Any) -> int:
    """Of the bits, so that NaN equals itself. Buffers may rightly differ, and are left out."""
    sums, on_host = [], False
    for parameter in model._module_parameters:
        # In memory's order, so that channels-last weights need no copy.
        data = parameter.detach().permute(parameter.dim_order()).reshape(-1)
        bits = data.view(_INTEGERS.get(data.element_size(), torch.int32))
        for chunk in bits.split(_CHECKSUM_ELEMENTS):
            try:
                sums += _sums(chunk.cpu() if on_host else chunk)
            except torch.OutOfMemoryError:
                sums, on_host = sums + _sums(chunk.cpu()), True
    return hash(tuple(sums))


def _sums(bits: torch.Tensor) -> list[int]:
    return [int(bits.sum()), int(bits[::3].sum())]
