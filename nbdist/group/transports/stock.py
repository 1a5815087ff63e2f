"""Starts a call on a stock ProcessGroup. NCCL and gloo share this, so CPU tests cover it."""

from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.distributed.distributed_c10d import AllgatherOptions

from nbdist.group import layout
from nbdist.group.calls import TRANSFERS, Call
from nbdist.group.torch_internals import stock_method

_OPTIONS: dict[str, Any] = {
    "all_reduce": dist.AllreduceOptions,
    "broadcast": dist.BroadcastOptions,
    "reduce": dist.ReduceOptions,
    "all_gather": AllgatherOptions,
    "all_gather_single": AllgatherOptions,
    "gather": dist.GatherOptions,
    "scatter": dist.ScatterOptions,
    "reduce_scatter": dist.ReduceScatterOptions,
    "reduce_scatter_single": dist.ReduceScatterOptions,
    "all_to_all": dist.AllToAllOptions,
    "all_to_all_single": dist.AllToAllOptions,
}


def options_for(call: Call, on_this_stream: bool) -> Any:
    coalesced = call.name == "all_reduce" and len(call.inputs) != 1
    options: Any = dist.AllreduceCoalescedOptions() if coalesced else _OPTIONS[call.name]()
    options.asyncOp = not on_this_stream
    if call.op:
        options.reduceOp = call.torch_op
    if call.root is not None:
        options.rootRank = call.root
    return options


def launch(group: Any, call: Call, on_this_stream: bool = False) -> dist.Work:
    """The call's tensors must be plain. Data that is only moved goes as bytes, of any dtype.

    With `on_this_stream`, NCCL may give None in place of a Work.
    """
    view = _numbers if call.op else layout.as_bytes
    inputs, outputs = [view(t) for t in call.inputs], [view(t) for t in call.outputs]

    options = None if call.name in TRANSFERS else options_for(call, on_this_stream)
    match call.name:
        case "all_reduce" if len(inputs) == 1:
            return group.allreduce(inputs, options)
        case "all_reduce":
            return group.allreduce_coalesced(inputs, options)
        case "broadcast":
            return group.broadcast(inputs, options)
        case "reduce":
            return group.reduce(inputs, options)
        case "all_gather":
            return group.allgather([outputs], inputs, options)
        case "gather":
            return group.gather([outputs] if outputs else [], inputs, options)
        case "scatter":
            return group.scatter(outputs, [inputs] if inputs else [], options)
        case "reduce_scatter":
            return group.reduce_scatter(outputs, [inputs], options)
        case "all_gather_single" | "reduce_scatter_single":
            if len(inputs) == 1:
                return stock_method(group, call.name)(outputs[0], inputs[0], options)
            return stock_method(group, f"{call.name}_coalesced")(outputs, inputs, options)
        case "all_to_all":
            return group.alltoall(outputs, inputs, options)
        case "all_to_all_single":
            assert call.splits is not None
            width = call.inputs[0].element_size()
            sent, received = ([count * width for count in side] for side in call.splits)
            exchange = stock_method(group, call.name)
            return exchange(outputs[0], inputs[0], received, sent, options)
        case "send":
            return group.send(inputs, call.root, call.tag)
        case "recv":
            return group.recv(outputs, call.root, call.tag)
    raise NotImplementedError(call.name)


def _numbers(tensor: Tensor) -> Tensor:
    return tensor if tensor.is_sparse else layout.as_real(tensor.data).view(-1)
