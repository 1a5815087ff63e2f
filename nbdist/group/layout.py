"""How a tensor's values lie in memory. A plain tensor's lie in order, as transports need them."""

import sys

import torch
from torch import Tensor


def is_plain(tensor: Tensor) -> bool:
    if tensor.is_sparse:
        return True
    return tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg()


def plain(tensor: Tensor) -> Tensor:
    """The tensor itself if it is plain, or else a copy."""
    if is_plain(tensor):
        return tensor
    return tensor.detach().resolve_conj().resolve_neg().contiguous()


def with_own_memory(tensors: list[Tensor], user: str) -> list[Tensor]:
    """Refuses a tensor with no memory, whose null pointer would be a sticky fault on a GPU.

    A functional collective's result is waited for, and gives way to the tensor inside it.
    """
    for tensor in tensors:
        if type(tensor) is not Tensor or not _has_memory(tensor):
            return [_with_own_memory(each, user) for each in tensors]
    return tensors


def _with_own_memory(tensor: Tensor, user: str) -> Tensor:
    functional = sys.modules.get("torch.distributed._functional_collectives")
    if functional and isinstance(tensor, functional.AsyncCollectiveTensor):
        tensor = tensor.trigger_wait()
    if hasattr(tensor, "to_local"):
        raise ValueError(
            f"{user} got a {type(tensor).__name__}, which has no memory of its own. Pass its "
            "to_local(), or use its redistribute() or full_tensor()."
        )
    if not _has_memory(tensor):
        raise ValueError(
            f"{user} got a {type(tensor).__name__} of shape {list(tensor.shape)} whose memory has "
            "been freed, or that never had any. Pass a plain tensor that holds its values."
        )
    return tensor


def _has_memory(tensor: Tensor) -> bool:
    """True too for those that other checks see to."""
    if tensor.layout != torch.strided or tensor.is_meta or not tensor.numel():
        return True
    try:
        return bool(tensor.untyped_storage().data_ptr())
    except RuntimeError:
        return False


def check_writable(tensor: Tensor, writer: str) -> None:
    if is_plain(tensor):
        return
    if any(n > 1 and step == 0 for n, step in zip(tensor.shape, tensor.stride(), strict=True)):
        raise ValueError(
            f"{writer} cannot write into an expanded tensor (shape {list(tensor.shape)}, strides "
            f"{list(tensor.stride())}), whose elements share memory. Pass tensor.clone()."
        )


def as_bytes(tensor: Tensor) -> Tensor:
    """A plain tensor's memory."""
    # as_strided, since a tensor of one element or none counts as contiguous with any stride.
    return tensor.data.as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def as_real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def copy_on_host(tensor: Tensor) -> Tensor:
    """Plain, and never the same memory."""
    if tensor.is_sparse:
        return tensor.detach().to("cpu", copy=True)
    return empty_on_host(tensor).copy_(tensor.detach())


def empty_on_host(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")


def overwrite(tensor: Tensor, values: Tensor) -> None:
    """As a transport does: unseen by autograd, on any thread, in or out of inference mode."""
    with torch.inference_mode(tensor.is_inference()), torch.no_grad():
        (tensor if tensor.is_sparse else tensor.data).copy_(values)
