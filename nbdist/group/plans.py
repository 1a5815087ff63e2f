"""A call that has been checked once, in the form in which the extension repeats it."""

from time import perf_counter
from typing import Any

from torch import Tensor
from torch.distributed import ReduceOp, Work

from nbdist.group import shortcuts, torch_internals
from nbdist.group.calls import REDUCE_OPS, TRANSFERS, Call
from nbdist.group.dispatch import Dispatcher
from nbdist.group.records import Record
from nbdist.group.transports import native
from nbdist.group.transports.base import Completion, Pending, Route
from nbdist.group.works import COMPLETED, CallWork, FinishedWork

Tensors = list[Tensor]

_SMALL_BYTES = 32 * 1024  # Copied in less time than it takes to hand a call to another thread.
_TORCH_OPS = {op: ReduceOp(getattr(ReduceOp, op.upper())) for op in REDUCE_OPS}


def _call(
    name: str, inputs: Tensors, outputs: Tensors, op: str, root: Any, splits: Any, tag: int = 0
) -> Call:
    return Call(name, inputs, outputs, op, root, _TORCH_OPS.get(op), splits, tag)


def _run(dispatcher: Dispatcher, blocking: bool, *fields: Any) -> Work:
    return dispatcher.run(_call(*fields), blocking)


def _make(dispatcher: Dispatcher, blocking: bool, *fields: Any) -> "tuple[Plan, Any, Any] | None":
    """Check a call as the slow path would. None if it must always take that path."""
    call = _call(*fields)
    dispatcher.describe(call)
    if dispatcher.log.down or call.on_gpu >= len(dispatcher.transports):
        return None
    route = dispatcher.transports[call.on_gpu].route(call, blocking)
    if route is None or (route.turn and not blocking and call.nbytes > _SMALL_BYTES):
        return None
    return Plan(dispatcher, call, blocking, route), call.inputs, call.outputs


# Takes a dispatcher, whether the call blocks, and the arguments of `_call`.
submit = shortcuts.shortcut(_run, _make)


@torch_internals.not_compiled
class Plan:
    """extension/bindings/plan.cpp reads its fields, and calls its methods on the caller's thread.

    It holds no tensor, and is dropped with its group's generation.
    """

    done = COMPLETED

    def __init__(self, dispatcher: Dispatcher, call: Call, blocking: bool, route: Route) -> None:
        self.route = route
        self.blocking = blocking
        self.is_large = call.nbytes > _SMALL_BYTES
        self.is_collective = call.name not in TRANSFERS
        self.chains = dispatcher.world.futures.chains
        self.pattern = Record(dispatcher.log, call, 0)
        self.pattern.writes = bool(call.outputs)
        self.pattern.early = dispatcher.transports[call.on_gpu].returns_early
        self.dispatcher = dispatcher
        self.call = call.with_tensors([], [])

    def launch(self, record: Record, inputs: Tensors, outputs: Tensors) -> Work:
        """Start a call that the extension does not move, or finish one whose peers are late."""
        ledger = self.dispatcher.ledger
        if ledger.spent:
            ledger.spent.clear()
        try:
            pending = self.route.start(inputs, outputs)
        except (ValueError, TypeError, NotImplementedError):
            ledger.retract(record)
            raise
        except BaseException as error:
            raise self.dispatcher.failure(record, error) from None
        if not self.blocking:
            return self._work(record, pending, outputs or inputs)
        record.waited_until = perf_counter()
        ledger.hand_over(record, pending)
        return COMPLETED

    def completed(self, record: Record, inputs: Tensors, outputs: Tensors) -> Work:
        return FinishedWork(self.dispatcher, record, self.call, outputs or inputs)

    def fail(self, record: Record, error: BaseException, outputs: Tensors) -> Work:
        """As on the slow path, an asynchronous collective's failure is raised by its wait."""
        if self.blocking or not self.is_collective or not isinstance(error, Exception):
            raise self.dispatcher.failure(record, error) from None
        failed = Completion()
        failed.finish(error)
        return self._work(record, failed, outputs)

    def run_signal_handlers(self) -> None:
        """From a frame of this package's, so that an interrupt is held back."""
        native.run_signal_handlers()

    def _work(self, record: Record, pending: Pending, results: Tensors) -> Work:
        work = CallWork(self.dispatcher, record, self.call, results)
        work.attach(pending)
        return work
