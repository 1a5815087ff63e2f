"""How each kind of tensor is taken apart into dense data and a way to put it together again."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

Reduced = Any
_STOCK_REDUCERS = (Tensor.__reduce_ex__, Parameter.__reduce_ex__)
_BY_ROW = (torch.sparse_csr, torch.sparse_bsr)
_BY_COLUMN = (torch.sparse_csc, torch.sparse_bsc)
KINDS = (Tensor, torch.UntypedStorage, torch.TypedStorage)


def reduce(obj: Any, set_aside: Callable[[Tensor], Reduced]) -> Reduced:
    """Pickle's recipe for one of `KINDS`. Bare dense tensors go to `set_aside`."""
    kind = type(obj)
    # Asking for its __dict__ would give every tensor one, for good.
    if kind is Tensor and not obj.requires_grad and not object.__getstate__(obj):
        return _reduce_bare(obj, set_aside)
    if not isinstance(obj, Tensor):
        return _reduce_storage(obj)
    if kind.__name__ == "AsyncCollectiveTensor":
        return same, (obj.trigger_wait(),)  # type: ignore[attr-defined]
    wraps_others = kind.__torch_dispatch__ is not Tensor.__torch_dispatch__
    if wraps_others or kind.__reduce_ex__ not in _STOCK_REDUCERS or obj.is_nested:
        return NotImplemented
    with torch._C.DisableTorchFunctionSubclass():
        data = obj.detach()
    return dress, (data, kind, obj.requires_grad), obj.__getstate__(), None, None, _set_state


def _reduce_bare(tensor: Tensor, set_aside: Callable[[Tensor], Reduced]) -> Reduced:
    layout = tensor.layout
    if layout is torch.strided:
        if tensor.is_quantized or tensor.is_nested or not (tensor.is_cpu or tensor.is_cuda):
            return NotImplemented
        if tensor.is_conj() or tensor.is_neg():
            tensor = tensor.resolve_conj().resolve_neg()
        if not tensor.data_ptr() and tensor.numel():
            raise ValueError("this tensor's memory has been freed")
        return set_aside(tensor)
    if layout is torch.sparse_coo or layout in _BY_ROW or layout in _BY_COLUMN:
        return join_sparse, split_sparse(tensor)
    return NotImplemented


def split_sparse(tensor: Tensor) -> tuple[list[Tensor], torch.layout, tuple[int, ...], bool]:
    """The arguments of `join_sparse`: dense parts with the values last, and what they mean."""
    if tensor.is_sparse:
        parts = [tensor._indices(), tensor._values()]
    elif tensor.layout in _BY_ROW:
        parts = [tensor.crow_indices(), tensor.col_indices(), tensor.values()]
    else:
        parts = [tensor.ccol_indices(), tensor.row_indices(), tensor.values()]
    return parts, tensor.layout, tuple(tensor.shape), tensor.is_sparse and tensor.is_coalesced()


def join_sparse(
    parts: list[Tensor], layout: torch.layout, shape: tuple[int, ...], coalesced: bool
) -> Tensor:
    options: dict[str, Any] = {"size": shape, "device": parts[-1].device, "check_invariants": False}
    if layout is torch.sparse_coo:
        return torch.sparse_coo_tensor(*parts, is_coalesced=coalesced, **options)  # type: ignore
    return torch.sparse_compressed_tensor(*parts, layout=layout, **options)  # type: ignore


def _reduce_storage(storage: Any) -> Reduced:
    typed = isinstance(storage, torch.TypedStorage)
    untyped = storage._untyped_storage if typed else storage
    if untyped.device.type not in ("cpu", "cuda"):
        return NotImplemented
    data = torch.empty(0, dtype=torch.uint8, device=untyped.device).set_(untyped)
    return _storage_of, (data, storage.dtype if typed else None)


def _storage_of(data: Tensor, dtype: torch.dtype | None) -> Any:
    if dtype is None:
        return data.untyped_storage()
    return torch.TypedStorage(wrap_storage=data.untyped_storage(), dtype=dtype, _internal=True)


def dress(data: Tensor, kind: type[Tensor], requires_grad: bool) -> Tensor:
    if kind is Tensor:
        return data.requires_grad_(requires_grad)
    return Tensor._make_subclass(kind, data, requires_grad)


def _set_state(tensor: Any, state: Any) -> None:
    if type(tensor).__setstate__ is not Tensor.__setstate__:
        tensor.__setstate__(state)
        return
    for attributes in state if isinstance(state, tuple) else (state,):
        for name, value in (attributes or {}).items():
            setattr(tensor, name, value)


def same(obj: Any) -> Any:
    return obj
