"""CPU tensors, through the extension's shared memory."""

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from nbdist import _native
from nbdist.group.calls import OPS_ON_BOOL, Call
from nbdist.group.transports import sparse
from nbdist.group.transports.base import Pending, TransportContext
from nbdist.group.transports.native_transfers import Transfers
from nbdist.group.transports.serial import SerialTransport


class HostTransport(SerialTransport):
    """Hands plain tensors to the extension, which waits without the GIL and compares the calls."""

    name = "native"

    def __init__(self, context: TransportContext, group: _native.Group, note: str = "") -> None:
        super().__init__(context)
        self.note = note
        self._group = group
        self._transfers = Transfers(context, group)

    def execute(self, call: Call) -> None:
        name, inputs, outputs, op = call.name, call.inputs, call.outputs, call.op
        timeout = self.context.timeout
        reductions = []
        if op:
            for tensor in outputs:
                if tensor.is_sparse:
                    return sparse.all_reduce(call, self.context, self.execute)
                reductions.append(_reduction(tensor.dtype, op))
            if op == "premul_sum":
                inputs = _scaled(inputs, call.torch_op.__getstate__()[1])
        elif name == "all_to_all_single":
            return self._all_to_all_single(call)
        return self._group.run(
            name, call.digest, inputs, outputs, call.root, reductions, self._stream(), timeout
        )

    def post(self, call: Call) -> Pending:
        return self._transfers.post(call, self._prepare_transfer(call))

    def abort(self) -> None:
        self._group.abort()

    def close(self) -> None:
        self._group.close()
        super().close()
        self._transfers.close()

    def _stream(self) -> int:
        return 0

    def _prepare_transfer(self, call: Call) -> Callable[[], None] | None:
        """Make a send or receive fit for the extension. The result, if any, follows its data."""
        return None if call.is_plain() else call.make_plain()

    def _all_to_all_single(self, call: Call) -> None:
        assert call.splits is not None
        (given,), (result,) = call.inputs, call.outputs
        if abs(given.data_ptr() - result.data_ptr()) < max(given.nbytes, result.nbytes):
            given = _apart(given, result)
        self._group.all_to_all_single(
            call.digest,
            given,
            result,
            *call.splits,
            given.element_size(),
            self._stream(),
            self.context.timeout,
        )


def _apart(given: Tensor, result: Tensor) -> Tensor:
    """A copy if the two overlap, since data may arrive where some has yet to be sent from."""
    first, second = sorted([given, result], key=Tensor.data_ptr)
    return given.clone() if first.data_ptr() + first.nbytes > second.data_ptr() else given


def _scaled(tensors: list[Tensor], factor: float | Tensor) -> list[Tensor]:
    if isinstance(factor, Tensor):
        factor = factor.detach().reshape(()).to(tensors[0].device)
    return [tensor.detach() * factor for tensor in tensors]


@cache
def _reduction(dtype: torch.dtype, op: str) -> _native.Reduction:
    op = "sum" if op == "premul_sum" else op
    if dtype == torch.bool:
        dtype, op = torch.uint8, OPS_ON_BOOL.get(op, op)
    name = str(dtype.to_real() if dtype.is_complex else dtype).removeprefix("torch.")
    if name not in _native.Dtype.__members__:
        raise ValueError(f"{dtype} tensors cannot be reduced. Convert them, as with .bfloat16().")
    return _native.Reduction(_native.Dtype[name], _native.Op[op])
