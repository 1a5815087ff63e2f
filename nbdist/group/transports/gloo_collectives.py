"""Every collective, dtype and op in terms of those that gloo has."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.distributed import ReduceOp

from nbdist.group import layout
from nbdist.group.calls import OPS_ON_BOOL, Call

Complete = Callable[[Call], None]  # Runs one of gloo's own collectives to its end.

_WIDER = {
    torch.int16: torch.int32,
    torch.uint16: torch.int32,
    torch.uint32: torch.int64,
    torch.uint64: torch.int64,
    torch.bool: torch.uint8,
}


def run(complete: Complete, call: Call, rank: int, size: int) -> None:
    inputs, outputs = call.inputs, call.outputs
    match call.name:
        case "barrier":
            pass  # Exchanging the digests was one.
        case "all_reduce":
            for tensor in inputs:
                _all_reduce(complete, call, tensor, size)
        case "reduce":  # Gloo's own would overwrite the other ranks' inputs.
            _all_reduce(complete, call, inputs[0] if rank == call.root else inputs[0].clone(), size)
        case "reduce_scatter":
            whole = _joined(inputs)
            _all_reduce(complete, call, whole, size)
            _fill(outputs[0], whole.split([piece.numel() for piece in inputs])[rank])
        case "reduce_scatter_single":
            for given, output in zip(inputs, outputs, strict=True):
                whole = _joined([given])
                _all_reduce(complete, call, whole, size)
                _fill(output, whole.view(size, output.numel())[rank])
        case "all_gather" if len({piece.numel() for piece in outputs}) > 1:
            _all_to_all(complete, inputs * size, outputs)
        case "all_gather_single":
            for given, output in zip(inputs, outputs, strict=True):
                complete(Call(call.name, [given], [output]))
        case "all_to_all":
            _all_to_all(complete, inputs, outputs)
        case _:
            complete(call)


def _all_reduce(complete: Complete, call: Call, tensor: Tensor, size: int) -> None:
    op = "sum" if call.op in ("avg", "premul_sum") else call.op
    if tensor.dtype == torch.bool:
        op = OPS_ON_BOOL.get(op, op)
    wide = tensor.detach().to(_WIDER.get(tensor.dtype, tensor.dtype))
    if call.op == "premul_sum":
        factor = call.torch_op.__getstate__()[1]
        wide = wide * (factor.item() if isinstance(factor, Tensor) else factor)
    torch_op = ReduceOp(getattr(ReduceOp, op.upper()))
    complete(Call("all_reduce", [wide], [wide], op, None, torch_op))
    if call.op == "avg":
        exact = wide.is_floating_point() or wide.is_complex()
        wide = wide.div(size, rounding_mode=None if exact else "trunc")
    if tensor.is_sparse or wide.data_ptr() != tensor.data_ptr():
        layout.overwrite(tensor, wide)


def _all_to_all(complete: Complete, inputs: list[Tensor], outputs: list[Tensor]) -> None:
    sent, received = tuple(t.numel() for t in inputs), tuple(t.numel() for t in outputs)
    whole = inputs[0].new_empty(sum(received))
    exchange = Call("all_to_all_single", [_joined(inputs)], [whole])
    exchange.splits = sent, received
    complete(exchange)
    for output, piece in zip(outputs, whole.split(list(received)), strict=True):
        _fill(output, piece)


def _joined(tensors: list[Tensor]) -> Tensor:
    return torch.cat([tensor.data.view(-1) for tensor in tensors])


def _fill(output: Tensor, values: Tensor) -> None:
    layout.overwrite(output, values.view(output.shape))
