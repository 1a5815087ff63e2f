"""How a tensor's values lie in memory. A plain tensor's lie in order, as transports need them."""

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
