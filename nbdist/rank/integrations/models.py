"""Puts DDP and FSDP2 models back in order after a fault. All their private names are here."""

import functools
import gc
import inspect
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.nn.parallel import DistributedDataParallel

from nbdist import probes
from nbdist.group.after_import import after_import
from nbdist.group.ledger import Ledger
from nbdist.group.reconfigurable import ReconfigurableGroup
from nbdist.group.torch_internals import not_compiled, opaque
from nbdist.protocol.models import Damage, ModelKey, Repair
from nbdist.rank.integrations import optimizers, refusals, scalers
from nbdist.rank.integrations.passes import Passes

_FSDP = "torch.distributed.fsdp"
_FSDP_STREAMS = ("all_gather_copy_in", "all_gather", "reduce_scatter", "all_reduce")
_DDP_FLAGS = ("find_unused_parameters", "gradient_as_bucket_view", "static_graph")

_passes: WeakKeyDictionary[Any, Passes] = WeakKeyDictionary()
# What each reducer was first built from. Parameters may have been frozen or thawed since.
_reduced: WeakKeyDictionary[Any, tuple[Any, ...]] = WeakKeyDictionary()
_buckets: WeakKeyDictionary[Any, tuple[Any, list[list[int]]]] = WeakKeyDictionary()
_sharded_keys: WeakKeyDictionary[Any, ModelKey] = WeakKeyDictionary()
_built: Counter[ModelKey] = Counter()
on_forward: Callable[[Any, Any, Any], None] | None = None  # It is told of each model's arguments.


def watch(ledger: Ledger) -> None:
    probes.DDP.run(_watch_replicas, ledger)
    probes.DDP.run(_use_python_hooks)
    after_import(_FSDP, functools.partial(probes.FSDP.run, _watch_shards, ledger))


def everyone() -> list[tuple[Any, Passes]]:
    """The models that are followed, and may train on."""
    return [each for each in _passes.items() if not refusals.is_refused(each[0])]


def unwatched() -> Iterator[tuple[Any, str]]:
    """The models that a failed probe has kept us from following, each with the reason."""
    for probe, module, name in (
        (probes.DDP, "torch.nn.parallel", "DistributedDataParallel"),
        (probes.FSDP, _FSDP, "FSDPModule"),
        (probes.DEEPSPEED, "deepspeed", "DeepSpeedEngine"),
    ):
        if probe.failure and (kind := getattr(sys.modules.get(module), name, None)):
            found = [each for each in gc.get_objects() if issubclass(type(each), kind)]
            parts = {id(part) for each in found for part in each.modules() if part is not each}
            yield from ((each, probe.failure) for each in found if id(each) not in parts)


def is_sharded(model: Any) -> bool:
    return model not in _reduced


def damage(model: Any) -> Damage:
    """What an exception in one of its passes, or a call that failed, has done to it."""
    passes = _passes[model]
    if passes.in_backward:
        return Damage.GRADIENTS
    if not is_sharded(model):
        return Damage.GRADIENTS if is_unreduced(model) else passes.damage
    context = model._get_fsdp_state()._state_ctx
    if context.post_backward_final_callback_queued:
        return Damage.GRADIENTS
    in_forward = any(state._training_state.name != "IDLE" for state in context.all_states)
    return max(passes.damage, Damage.BOOKKEEPING if in_forward else Damage.NONE)


def is_unreduced(model: Any) -> bool:
    try:
        if not is_sharded(model) and model.reducer is not None:
            model._check_reducer_finalized()
    except RuntimeError:
        return True
    return False


def is_in_forward(model: Any) -> bool:
    if is_sharded(model):
        return model._get_fsdp_state()._training_state.name == "FORWARD"
    return _passes[model].in_forward


def groups_of(model: Any) -> set[Any] | None:
    """Give a model's groups, or None if sharded, since layers can have meshes of their own."""
    return None if is_sharded(model) else {model.process_group}


def key_of(model: Any) -> ModelKey:
    return _passes[model].key


def hook_state(model: Any) -> str:
    states = [state for _, state in (() if is_sharded(model) else model._comm_hooks)]
    own = (s for s in states if s is not None and not isinstance(s, torch.distributed.ProcessGroup))
    return next((type(state).__name__ for state in own), "")


def arguments(model: Any) -> str:
    return "".join(f", {flag}=True" for flag in _DDP_FLAGS if getattr(model, flag))


def replicated_parameters(model: Any) -> list[torch.Tensor]:
    return model._module_parameters


def repair(model: Any, order: Repair) -> None:
    """Reset a model after a fault, on every rank alike. This needs no spare memory."""
    drop = order.damage is Damage.GRADIENTS
    if drop:
        _drop_gradients(model)  # First too, since they may be views that keep DDP's buckets.
    if is_sharded(model):
        _reset_sharded(model, drop)
    else:
        _rebuild_reducer(model)
    if drop:
        _drop_gradients(model)
        scalers.forget_gradients()
    _passes[model].reset(*order)


def _drop_gradients(model: Any) -> None:
    for parameter in model.parameters():
        parameter.grad = None


def next_key(*kind: Any) -> ModelKey:
    """The ranks build their models in the same cell, and in the same order."""
    if any(key[0] != optimizers.task for key in _built):
        _built.clear()
    key = optimizers.task, *kind
    _built[key] += 1
    return *key, _built[key]


# DDP.


def _watch_replicas(ledger: Ledger) -> None:
    ddp: Any = DistributedDataParallel
    build, before, after = ddp._ddp_init_helper, ddp._pre_forward, ddp._post_forward

    @functools.wraps(build)
    def note(model: Any, *args: Any, **kwargs: Any) -> None:
        build(model, *args, **kwargs)
        if isinstance(group := model.process_group, ReconfigurableGroup):
            _reduced[model] = inspect.signature(build).bind(model, *args, **kwargs).args[1:4]
            if model not in _passes:
                # Its constructor's calls fall at the same place in the group's ledger.
                place = group.dispatcher.world.generation, group.dispatcher.log.issued
                key = next_key(group.spec.name, *place)[1:]
                _passes[model] = Passes(model, key, ledger, _replicas_gradients)

    @not_compiled
    @functools.wraps(before)
    def pre_forward(model: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling() and (passes := _passes.get(model)):
            passes.in_forward = True
            passes.note_mode(model.module.training, optimizers.task)
            if on_forward is not None:
                on_forward(model, args, kwargs)
        return before(model, *args, **kwargs)

    @not_compiled
    @functools.wraps(after)
    def post_forward(model: Any, output: Any) -> Any:
        output = after(model, output)
        if not torch.compiler.is_compiling() and (passes := _passes.get(model)):
            passes.after_forward(output)
        return output

    ddp._ddp_init_helper, ddp._pre_forward, ddp._post_forward = note, pre_forward, post_forward


def _replicas_gradients(model: Any) -> Iterator[Any]:
    return (parameter.grad for parameter in (_reduced[model][0] if model is not None else ()))


def _use_python_hooks() -> None:
    """DDP's C++ hooks cannot read a Python future, and a new reducer would forget them."""
    original = DistributedDataParallel._register_builtin_comm_hook

    def register(model: Any, kind: Any) -> None:
        if not isinstance(model.process_group, ReconfigurableGroup):
            return original(model, kind)
        from torch.distributed.algorithms.ddp_comm_hooks import default_hooks

        hook = getattr(default_hooks, f"{kind.name.lower()}_hook")
        return model.register_comm_hook(model.process_group, hook)

    DistributedDataParallel._register_builtin_comm_hook = register  # type: ignore[method-assign,assignment]


def reducers_inputs(model: Any) -> tuple[Any, ...]:
    """Give what a DDP model's reducer was built from, for `adopt_replica`."""
    if model in _reduced:
        return _reduced[model]
    trained = [each for each in replicated_parameters(model) if each.requires_grad]
    sparse = {id(m.weight) for m in model.modules() if getattr(m, "sparse", None) is True}
    return trained, [id(each) in sparse for each in trained], {}


def buckets_of(model: Any) -> list[list[int]] | None:
    """Give the parameters in each of a DDP model's buckets, if its results depend on that."""
    if model.process_group.size() <= 2 and not model._comm_hooks:
        return None
    stage = id(model.reducer), model._has_rebuilt_buckets
    if _buckets.get(model, (None,))[0] != stage:
        numbers = {id(each): n for n, each in enumerate(reducers_inputs(model)[0])}
        buckets = model.reducer._get_zeros_like_grad_buckets()
        _buckets[model] = stage, [[numbers[id(p)] for p in b.parameters()] for b in buckets]
    return _buckets[model][1]


def will_sort_buckets(model: Any) -> bool:
    """Say whether a DDP model has seen the order of its gradients, and has yet to act on it."""
    is_new = not (model._has_rebuilt_buckets or model.find_unused_parameters)
    return is_new and model in _passes and _passes[model].has_trained


def adopt_replica(model: Any, inputs: tuple[Any, ...], buckets: list[list[int]] | None) -> None:
    """Give a reducer, with these buckets, to a DDP model that was copied without one."""
    _reduced[model], syncs = inputs, model.require_forward_param_sync
    distributed: Any = torch.distributed
    assign = distributed._compute_bucket_assignment_by_size
    if buckets:
        given = buckets[::-1], [model.bucket_bytes_cap] * len(buckets)
        distributed._compute_bucket_assignment_by_size = lambda *_: given
    try:
        _build_reducer(model, same_buckets=bool(buckets))
    finally:
        distributed._compute_bucket_assignment_by_size = assign
    model.require_forward_param_sync = syncs


def _rebuild_reducer(model: Any) -> None:
    """Give a DDP model a new reducer, on every rank alike, or their buckets would differ."""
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


def _build_reducer(model: Any, same_buckets: bool = False) -> None:
    frozen = [parameter for parameter in _reduced[model][0] if not parameter.requires_grad]
    for parameter in frozen:
        parameter.requires_grad_(True)
    try:
        model._ddp_init_helper(*_reduced[model], model.static_graph)
    finally:
        for parameter in frozen:
            parameter.requires_grad_(False)
    model._has_rebuilt_buckets = False
    model.require_forward_param_sync = True
    if model.static_graph:
        model._static_graph_delay_allreduce_enqueued = False
        model.reducer._set_static_graph()
        model.logger._set_static_graph()
    hooks, model._comm_hooks = model._comm_hooks, []
    for hook, state in hooks:
        if type(state).__name__ == "PowerSGDState" and not same_buckets:  # It remembers them.
            state.iter, state.error_dict, state.p_memory_dict, state.q_memory_dict = 0, {}, {}, {}
            state.rng.seed(0)
        model.register_comm_hook(state, hook)


# FSDP2.


def _watch_shards(ledger: Ledger, module: ModuleType) -> None:
    kind = module._fully_shard._fsdp_state.FSDPState
    init, lazy_init, after = kind.init, kind._lazy_init, kind._post_forward

    @functools.wraps(init)
    def note(state: Any, modules: Any, *args: Any, **kwargs: Any) -> None:
        init(state, modules, *args, **kwargs)
        _sharded_keys[modules[0]] = next_key(type(modules[0]).__name__)

    @opaque
    def note_root(state: Any) -> None:
        lazy_init(state)
        if state._is_root and (model := state._modules[0]) not in _passes:
            _passes[model] = Passes(model, _sharded_keys[model], ledger, _shards_gradients)
        if state._is_root:
            _passes[state._modules[0]].note_mode(state._modules[0].training, optimizers.task)

    @opaque
    def post_forward(state: Any, model: Any, input: Any, output: Any) -> Any:
        recomputing = state._training_state.name == "PRE_BACKWARD"
        if state._is_root and not recomputing and (passes := _passes.get(model)):
            passes.after_forward(output, before_hooks=True)  # FSDP's own makes calls.
        return after(state, model, input, output)

    @opaque
    def root_pre_forward(state: Any, model: Any, args: Any, kwargs: Any) -> Any:
        given = before(state, model, args, kwargs)
        if on_forward is not None and model in _passes:
            on_forward(model, args, kwargs)
        return given

    before, kind._root_pre_forward = kind._root_pre_forward, root_pre_forward
    post_forward.__module__ = after.__module__  # By that, a pull knows to leave this hook behind.
    kind.init, kind._lazy_init, kind._post_forward = note, note_root, post_forward


def adopt_shards(module: Any) -> None:
    """Follow an FSDP2 module that was copied, as if `fully_shard` had made it."""
    _sharded_keys[module] = next_key(type(module).__name__)


def sharded_modules() -> list[Any]:
    """Give every FSDP2 module, even one that has yet to run and to learn which is the root."""
    return list(_sharded_keys)


def is_gathered(module: Any) -> bool:
    return any(group.is_unsharded for group in param_groups(module._get_fsdp_state()))


def unreduced(weight: Any) -> Iterator[Any]:
    """Yield the places where FSDP2 adds up a weight's whole gradient."""
    yield vars(weight).get("unsharded_accumulated_grad")  # Up to torch 2.15.
    yield getattr(getattr(weight, "_unsharded_param", None), "grad", None)


def param_groups(state: Any) -> list[Any]:
    groups = getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
    return list(filter(None, groups))


def _shards_gradients(model: Any) -> Iterator[Any]:
    for state in model._get_fsdp_state()._state_ctx.all_states if model is not None else ():
        for group in param_groups(state):
            for each in group.fsdp_params:
                yield from unreduced(each)
                yield each.sharded_param.grad


def _reset_sharded(model: Any, drop_gradients: bool) -> None:
    """torch's `reset_iter_state` is missing before 2.13, and from 2.16 drops every gradient."""
    root = model._get_fsdp_state()
    idle = type(root._training_state).IDLE
    for name in _FSDP_STREAMS:  # So that no dropped event was still holding a stream back.
        if isinstance(stream := getattr(root._comm_ctx, f"{name}_stream", None), torch.Stream):
            stream.synchronize()
    for state in root._state_ctx.all_states:
        state._modules_to_run_forward.clear()
        state._training_state = idle
        for group in param_groups(state):
            _forget(group, "_all_gather_result", "_post_reduce_event", "_all_reduce_state")
            _forget(group, "_reshard_after_forward_event")
            group._post_forward_indices.clear()
            group._training_state = idle
            if drop_gradients:
                _forget(group, "_partial_reduce_output")
                for parameter in group.fsdp_params:
                    _forget(parameter, "unsharded_accumulated_grad")
                    if hasattr(parameter, "_unsharded_param"):  # Once it has been gathered.
                        parameter._unsharded_param.grad = None
            group._to_sharded()
    _forget(root._comm_ctx, "all_gather_state", "reduce_scatter_state")
    for name in ("reduce_scatter_states", "_last_post_reduce_events", "post_forward_order"):
        getattr(root._comm_ctx, name, []).clear()
    root._state_ctx.iter_forward_root = None
    root._state_ctx.post_backward_final_callback_queued = False
    if drop_gradients and hasattr(model, "reset_iter_state"):
        model.reset_iter_state()  # For whatever else this version keeps about them.


def _forget(owner: Any, *names: str) -> None:
    for name in names:
        if name in vars(owner):
            setattr(owner, name, None)
