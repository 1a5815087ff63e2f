"""CPU tensors, through the extension's shared memory."""

from collections.abc import Callable
from functools import cache, partial

import torch
from torch import Tensor

from nbdist import _native
from nbdist.group.calls import OPS_ON_BOOL, TRANSFERS, Call
from nbdist.group.transports import sparse
from nbdist.group.transports.base import Pending, Route, TransportContext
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
        inputs, outputs = call.inputs, call.outputs
        if call.op and any(tensor.is_sparse for tensor in outputs):
            return sparse.all_reduce(call, self.context, self.execute)
        if call.op == "premul_sum":
            inputs = _scaled(inputs, call.torch_op.__getstate__()[1])
        elif call.name == "all_to_all_single":
            inputs = [_apart(inputs[0], outputs[0])]
        return self._operation(call).run(inputs, outputs, self._stream(), False)

    def route(self, call: Call, blocking: bool) -> Route | None:
        operation = self._operation(call)

        def finish(inputs: list[Tensor], outputs: list[Tensor]) -> Pending:
            return self.finish_first(partial(operation.run, inputs, outputs, 0, True))

        if call.name not in TRANSFERS:
            return Route(finish, self._queue, self._turn.locked, operation, self._turn)
        pending = None if blocking else self._transfers.pattern()
        return Route(finish, operation=operation, pending=pending)

    def set_timeout(self, seconds: float | None) -> None:
        super().set_timeout(seconds)
        self._transfers.context = self.context

    def post(self, call: Call) -> Pending:
        return self._transfers.post(call, self._operation(call), self._prepare_transfer(call))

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
        write_back = None if call.is_plain() else call.make_plain()
        return write_back if call.outputs else None

    def _operation(self, call: Call) -> _native.Operation:
        reductions = [_reduction(t.dtype, call.op) for t in call.outputs] if call.op else []
        sends: list[int] = []
        receives: list[int] = []
        if call.name == "all_to_all_single" and call.splits is not None:
            width = call.inputs[0].element_size()
            sends, receives = ([count * width for count in side] for side in call.splits)
        root, timeout = call.root or 0, self.context.timeout
        return _native.Operation(
            self._group,
            call.name,
            call.digest,
            root,
            call.tag,
            reductions,
            sends,
            receives,
            timeout,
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
