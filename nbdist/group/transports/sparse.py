"""The sum of sparse tensors, in terms of dense collectives."""

from collections.abc import Callable

import torch
from torch import Tensor

from nbdist.group.calls import Call, describe
from nbdist.group.transports.base import CallsDiffer, TransportContext


def all_reduce(call: Call, context: TransportContext, execute: Callable[[Call], None]) -> None:
    """Every rank gathers all the entries and adds them up in rank order, so the bits agree."""

    def dense(name: str, given: Tensor, result: Tensor) -> Tensor:
        step = Call(name, [given], [result], call.op if name == "all_reduce" else "")
        step.signature, _, step.nbytes, step.on_gpu = describe(
            step, context.rank, range(context.size)
        )
        step.digest = call.digest  # Only a rank that made the same call takes the same steps.
        execute(step)
        return result

    def gather(own: Tensor) -> Tensor:
        return dense("all_gather_single", own.contiguous(), own.new_empty(context.size, *own.shape))

    def gather_rows(own: Tensor, counts: list[int]) -> Tensor:
        padded = own.new_zeros(max(counts), *own.shape[1:])
        padded[: len(own)] = own
        return torch.cat([rows[:n] for rows, n in zip(gather(padded), counts, strict=True)])

    def total(tensor: Tensor) -> Tensor:
        if not tensor.is_sparse:
            return dense("all_reduce", tensor, torch.empty_like(tensor))
        own = tensor.detach().coalesce()
        shapes = gather(own.indices().new_tensor(own.indices().shape)).tolist()
        for peer, (sparse_dim, _) in enumerate(shapes):
            if sparse_dim != own.sparse_dim():
                raise CallsDiffer(peer)
        counts = [count for _, count in shapes]
        indices = gather_rows(own.indices().T, counts).T
        values = gather_rows(own.values(), counts)
        return torch.sparse_coo_tensor(
            indices, values, own.shape, device=own.device, check_invariants=False
        ).coalesce()

    with torch.no_grad():
        for tensor, result in zip(call.outputs, [total(t) for t in call.inputs], strict=True):
            tensor.copy_(result)
