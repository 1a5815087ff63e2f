"""Recipes for tensors and arrays. Those that share memory still share it when they are read."""

import ctypes
import functools
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nbdist.errors import DistributedError
from nbdist.rank.resume import objects
from nbdist.rank.resume.recipes import Recipe, filled, rebuilder, reducer
from nbdist.rank.resume.streams import Call, Reader, Writer

_MAX_NODES = 64
_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")


@reducer(Tensor)
def _tensor(writer: Writer, tensor: Any) -> Recipe:
    kind = type(tensor)
    if kind.__name__ == "AsyncCollectiveTensor":
        return Tensor.detach, (tensor.wait(),)
    make: Any
    arguments: tuple[Any, ...]
    with torch._C.DisableTorchFunctionSubclass():
        if tensor.layout is not torch.strided or tensor.is_quantized or tensor.is_nested:
            make, arguments = unusual_tensor, (kind, _by_torch(tensor), tensor.requires_grad)
        else:
            is_wrapper = kind.__torch_dispatch__ is not Tensor.__torch_dispatch__
            is_hollow = is_wrapper or tensor.is_meta
            memory = tensor.device.type if is_hollow else tensor.untyped_storage()
            view = (
                tensor.dtype,
                tensor.storage_offset(),
                tuple(Tensor.size(tensor)),
                tensor.stride(),
            )
            flags = tensor.requires_grad, tensor.is_conj(), tensor.is_neg()
            make, arguments = new_tensor, (kind, memory, *view, *flags)
        own = {}
        if had_graph := tensor.grad_fn is not None:
            writer.noted.append(tensor)
        else:
            own = {n: each for n in ("grad", *_HOOKS) if (each := getattr(tensor, n)) is not None}
    if not (own or had_graph or object.__getstate__(tensor)):
        return make, arguments
    return filled(make, arguments, fill_tensor, objects.attributes(tensor), own, had_graph)


def _by_torch(tensor: Tensor) -> Call:
    return Call(*Tensor.__reduce_ex__(tensor.detach(), 5))  # type: ignore[arg-type]


@reducer(torch.UntypedStorage)
def _storage(writer: Writer, storage: Any) -> Recipe:
    nbytes, address, on_gpu = storage.nbytes(), storage.data_ptr(), storage.device.type != "cpu"
    if not nbytes or (not on_gpu and nbytes <= writer.inline_bytes):
        data = Call(small, (ctypes.string_at(address, nbytes) if nbytes else b"", on_gpu))
    else:
        data = writer.blob(address, nbytes, functools.partial(_as_bytes, storage))
    return storage_of, (data, not on_gpu and not writer.in_worker and storage.is_shared())


@reducer(torch.TypedStorage)
def _typed_storage(writer: Writer, storage: Any) -> Recipe:
    return typed_storage, (storage._untyped_storage, storage.dtype)


@rebuilder
def typed_storage(reader: Reader, storage: Any, dtype: torch.dtype) -> Any:
    return torch.TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)


def _as_bytes(storage: Any) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


@rebuilder
def small(reader: Reader, data: bytes, on_gpu: bool) -> Tensor:
    tensor = torch.empty(len(data), dtype=torch.uint8, device=reader.device if on_gpu else "cpu")
    if data:
        ctypes.memmove(tensor.data_ptr(), data, len(data))
    return tensor


@rebuilder
def storage_of(reader: Reader, data: Tensor, shared: bool) -> Any:
    return (data.share_memory_() if shared and not reader.is_trial else data).untyped_storage()


@rebuilder
def new_tensor(reader: Reader, kind: Any, memory: Any, dtype: torch.dtype, *rest: Any) -> Tensor:
    offset, shape, stride, requires_grad, conjugate, negative = rest
    if isinstance(memory, str):
        device = torch.device(memory) if memory in ("cpu", "meta") else reader.device
        if kind.__torch_dispatch__ is not Tensor.__torch_dispatch__:
            return Tensor._make_wrapper_subclass(
                kind, shape, stride, offset, dtype=dtype, device=device, requires_grad=requires_grad
            )
        data = torch.empty_strided(shape, stride, dtype=dtype, device=device)
    else:
        was_freed = not memory.nbytes()  # As FSDP2's gathered parameters are, between passes.
        data = torch.empty(0, dtype=dtype, device=memory.device).set_(memory, offset, shape, stride)
        if was_freed and memory.nbytes():
            memory.resize_(0)
    data = data.conj() if conjugate else data
    return Tensor._make_subclass(kind, data._neg_view() if negative else data, requires_grad)


@rebuilder
def unusual_tensor(reader: Reader, kind: Any, data: Tensor, requires_grad: bool) -> Tensor:
    if kind is torch.nn.Parameter:
        return kind(data, requires_grad)
    return data.requires_grad_(requires_grad)


@rebuilder
def fill_tensor(reader: Reader, tensor: Any, state: tuple[Any, dict[str, Any], bool]) -> None:
    attributes, own, had_graph = state
    objects.set_attributes(reader, tensor, attributes)
    with torch._C.DisableTorchFunctionSubclass():
        if "grad" in own and own["grad"].dtype != tensor.dtype:
            tensor.grad_dtype = None
        for name, value in own.items():
            setattr(tensor, name, value)
        if had_graph:
            tensor.register_hook(_refuse_backward)


def _refuse_backward(gradient: Tensor) -> None:
    raise DistributedError(
        "This backward pass needs a graph from before the snapshot, which no snapshot holds. Call "
        "`nbdist.safe_point()` in the loop, where no forward pass awaits its backward pass."
    )


def awaits_backward(tensor: Tensor) -> bool:
    """Say whether a tensor's graph still has what a backward pass would need."""
    nodes: list[Any] = [tensor.grad_fn]
    saved = []
    for node in nodes:
        try:
            for name in (name for name in dir(node) if name.startswith("_raw_saved_")):
                saved.append(raw := getattr(node, name))
                if getattr(raw, "unpack_hook", True) is None:  # A hook might compute it again.
                    getattr(node, name.removeprefix("_raw"))
        except RuntimeError:  # A backward pass has freed it.
            return False
        if len(nodes) < _MAX_NODES:
            nodes += [each for each, _ in node.next_functions if each is not None]
    return bool(saved)


@reducer(np.ndarray)
def _array(writer: Writer, array: Any) -> Recipe:
    root = array
    while isinstance(root.base, np.ndarray):
        root = root.base
    if type(array) not in (np.ndarray, np.memmap) or array.dtype.hasobject or not array.nbytes:
        return NotImplemented
    if not (root.flags.c_contiguous or root.flags.f_contiguous):
        return NotImplemented
    start, memory = root.ctypes.data, root
    if root is array and type(root) is np.memmap and root.filename and root.mode != "c":
        mode = "r" if root.mode == "r" else "r+"
        memory = Call(np.memmap, (root.filename, np.uint8, mode, root.offset, root.nbytes))
    elif root is array and isinstance(root.base, Tensor):
        memory = root.base.untyped_storage()
        start = memory.data_ptr()
    elif root is array and root.nbytes <= writer.inline_bytes:
        memory = Call(bytearray, (ctypes.string_at(start, root.nbytes),))
    elif root is array:
        memory = writer.blob(start, root.nbytes, functools.partial(_array_as_bytes, root))
    view = array.shape, array.dtype, array.ctypes.data - start, array.strides
    return new_array, (memory, *view, array.flags.writeable)


def _array_as_bytes(array: Any) -> Tensor:
    data: Any = (ctypes.c_uint8 * array.nbytes).from_address(array.ctypes.data)
    data.owner = array
    return torch.frombuffer(data, dtype=torch.uint8)


@rebuilder
def new_array(reader: Reader, memory: Any, shape: Any, dtype: Any, *rest: Any) -> Any:
    offset, strides, writeable = rest
    if isinstance(memory, torch.UntypedStorage):
        memory = _as_bytes(memory)
    if isinstance(memory, Tensor):
        memory = memory.numpy()
    elif isinstance(memory, np.ndarray):
        memory = memory.reshape(-1, order="A").view(np.uint8)
    array: Any = np.ndarray(shape, dtype, memory, offset, strides)
    array.flags.writeable = writeable
    return array
