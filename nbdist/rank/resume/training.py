"""Recipes for torch's models, optimisers, groups and streams, which torch also knows elsewhere."""

import functools
import io
import os
import sys
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from nbdist.rank.integrations import compilations, models, optimizers
from nbdist.rank.resume import objects
from nbdist.rank.resume.objects import set_attributes, shell
from nbdist.rank.resume.recipes import Recipe, Unkeepable, filled, rebuilder, reducer
from nbdist.rank.resume.streams import MODELS, Call, Reader, Writer

_FSDP = "torch.distributed.fsdp._fully_shard"
_COMPILERS_OWN = ("forward", "_forward", "dynamo_ctx", "get_compiler_config")


@reducer(torch.optim.Optimizer)
def _optimizer(writer: Writer, optimizer: Any) -> Recipe:
    kind, history = type(optimizer), optimizers.histories.get(optimizer)
    arguments = kind, hasattr(kind.step, "hooked")
    return filled(new_optimizer, arguments, fill_optimizer, objects.attributes(optimizer), history)


@rebuilder
def new_optimizer(reader: Reader, kind: Any, is_hooked: bool) -> Any:
    objects.optimizers_step(reader, kind, is_hooked)
    return shell(reader, kind)


@rebuilder
def fill_optimizer(reader: Reader, optimizer: Any, state: tuple[Any, Any]) -> None:
    set_attributes(reader, optimizer, state[0])
    if state[1] is not None:
        optimizers.histories[optimizer] = state[1]


@reducer(optimizers.History)
def _history(writer: Writer, history: optimizers.History) -> Recipe:
    return new_history, (history.steps, history.sees_loads)


@rebuilder
def new_history(reader: Reader, steps: int, sees_loads: bool) -> optimizers.History:
    return optimizers.History(steps, sees_loads=sees_loads)


@reducer(DistributedDataParallel)
def _replica(writer: Writer, model: Any) -> Recipe:
    own = vars(model) | {"reducer": None, "logger": None}
    if vars(model).get("reducer") is None:
        return filled(shell, (type(model),), fill_replica, own, None, None)
    buckets = models.buckets_of(model)
    writer.is_early |= buckets is not None and models.will_sort_buckets(model)
    return filled(shell, (type(model),), fill_replica, own, models.reducers_inputs(model), buckets)


@rebuilder
def fill_replica(reader: Reader, model: Any, state: tuple[dict[str, Any], Any, Any]) -> None:
    own, inputs, buckets = state
    if own["device_ids"]:
        own |= {"device_ids": [reader.device.index], "output_device": reader.device.index}
    vars(model).update(own)
    if inputs is not None:
        reader.at_finish(MODELS, functools.partial(models.adopt_replica, model, inputs, buckets))


@reducer(f"{_FSDP}._fsdp_state.FSDPState")
def _shards(writer: Writer, state: Any) -> Recipe:
    writer.later(fill_shards, state, vars(state))  # Each may prefetch the next.
    return shell, (type(state),)


@rebuilder
def fill_shards(reader: Reader, state: Any, own: dict[str, Any]) -> None:
    vars(state).update(own)
    for module in state._modules:
        sys.modules["torch.distributed._composable_state"]._insert_module_state(module, state)
    reader.at_finish(MODELS, functools.partial(models.adopt_shards, state._modules[0]))


@reducer("torch._dynamo.eval_frame.OptimizedModule")
def _compiled(writer: Writer, wrapper: Any) -> Recipe:
    if (given := compilations.of(wrapper)) is None:
        return NotImplemented
    own = {name: value for name, value in vars(wrapper).items() if name not in _COMPILERS_OWN}
    return filled(shell, (type(wrapper),), fill_compiled, own, *given)


@rebuilder
def fill_compiled(reader: Reader, wrapper: Any, state: tuple[Any, Any, Any]) -> None:
    own, model, options = state
    vars(wrapper).update(own)

    def compile_again() -> None:
        for name, value in vars(torch.compile(model, **options)).items():
            vars(wrapper).setdefault(name, value)
        compilations.note(wrapper, model, options)

    reader.at_finish(MODELS, compile_again)


@reducer("torch.jit._script.RecursiveScriptModule", "torch.jit._trace.TopLevelTracedModule")
@reducer("torch.jit.ScriptFunction", "torch._C.ScriptFunction")
def _scripted(writer: Writer, scripted: Any) -> Recipe:
    tensors = {}
    if isinstance(scripted, torch.nn.Module):
        tensors = scripted.state_dict(keep_vars=True)
    return load_scripted, (scripted.save_to_buffer(), tensors)


@rebuilder
def load_scripted(reader: Reader, data: bytes, tensors: dict[str, Any]) -> Any:
    scripted = torch.jit.load(io.BytesIO(data), "cpu" if reader.is_trial else None)
    for key, tensor in tensors.items():  # An optimiser holds these.
        *path, name = key.split(".")
        setattr(functools.reduce(getattr, path, scripted), name, tensor)
    return scripted


@reducer("torch._ops.OpOverload", "torch._ops.OpOverloadPacket")
def _operator(writer: Writer, operator: Any) -> Recipe:
    return operator_named, (str(operator),)


@rebuilder
def operator_named(reader: Reader, name: str) -> Any:
    return functools.reduce(getattr, name.split("."), torch.ops)


# Groups and calls.


@reducer(dist.ProcessGroup)
def _group(writer: Writer, group: Any) -> Recipe:
    if group not in dist.distributed_c10d._world.pg_names:  # It has been destroyed.
        return type(None), ()
    writer.noted.append(group)
    return group_named, (group.group_name,)


@rebuilder
def group_named(reader: Reader, name: str) -> Any:
    return dist.distributed_c10d._resolve_process_group(name)  # type: ignore[arg-type]


@reducer("torch.distributed.device_mesh.DeviceMesh")
def _mesh(writer: Writer, mesh: Any) -> Recipe:
    names = getattr(mesh, "_dim_group_names", ())
    writer.noted += [
        g for g, name in dist.distributed_c10d._world.pg_names.items() if name in names
    ]
    return _unhashed(writer, mesh)


@reducer("torch.distributed.tensor._dtensor_spec.DTensorSpec")
def _unhashed(writer: Writer, value: Any) -> Recipe:
    """Leave out a cached hash, which another process would compute differently."""
    return filled(shell, (type(value),), set_attributes, vars(value) | {"_hash": None}, {})


@reducer(dist.Work)
def _work(writer: Writer, work: Any) -> Recipe:
    if not work.is_completed():
        work.wait()  # At a safe point every call has its match.
    return completed_work, ()


class _CompletedWork(dist.Work):
    def wait(self, timeout: Any = None) -> bool:
        return True

    def is_completed(self) -> bool:
        return True


@rebuilder
def completed_work(reader: Reader) -> dist.Work:
    return _CompletedWork()


@reducer(torch._C.Future)
def _future(writer: Writer, future: Any) -> Recipe:
    if not future.done():
        raise Unkeepable("it is the future of work that has yet to end")
    return completed_future, (future.value(),)


@rebuilder
def completed_future(reader: Reader, value: Any) -> Any:
    future: Any = torch.futures.Future()
    future.set_result(value)
    return future


# GPUs.


@reducer(torch.device)
def _device(writer: Writer, device: torch.device) -> Recipe:
    is_own = device.type == "cuda" and torch.cuda.is_initialized()
    return (
        (own_gpu, ()) if is_own and device.index == torch.cuda.current_device() else NotImplemented
    )


@rebuilder
def own_gpu(reader: Reader) -> torch.device:
    return reader.device


@reducer(torch.Stream)
def _stream(writer: Writer, stream: Any) -> Recipe:
    return new_stream, (type(stream), stream.stream_id == 0, getattr(stream, "priority", 0))


@rebuilder
def new_stream(reader: Reader, kind: Any, is_default: bool, priority: int) -> Any:
    if reader.is_trial:
        return None
    return torch.cuda.default_stream() if is_default else kind(priority=priority)


@reducer(torch.Event, torch.cuda.Event)
def _event(writer: Writer, event: Any) -> Recipe:
    return new_event, (type(event),)


@rebuilder
def new_event(reader: Reader, kind: Any) -> Any:
    if reader.is_trial:
        return None
    event = kind(enable_timing=True)
    event.record()
    return event


@reducer(torch.Generator)
def _generator(writer: Writer, generator: torch.Generator) -> Recipe:
    on_gpu = generator.device.type != "cpu"
    is_default = generator in torch.cuda.default_generators
    return random_generator, (generator.get_state().numpy().tobytes(), on_gpu, is_default)


@rebuilder
def random_generator(reader: Reader, state: bytes, on_gpu: bool, is_default: bool) -> Any:
    if on_gpu and reader.is_trial:
        return None
    if is_default:
        return torch.cuda.default_generators[reader.device.index]
    generator = torch.Generator(reader.device if on_gpu else "cpu")
    return generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))


@reducer("transformers.data.data_collator.DataCollatorForLanguageModeling")
def _masking_collator(writer: Writer, collator: Any) -> Recipe:
    """Keep a collator's generator as the new process's own, or it would be seeded again."""
    own, slotted = objects.attributes(collator)
    if own and own.get("_generator_pid") == os.getpid():
        own = own | {"_generator_pid": Call(os.getpid, ())}
    return filled(shell, (type(collator),), set_attributes, own, slotted)
