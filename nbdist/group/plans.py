"""A call that has been checked once, in the form in which the extension repeats it."""

from typing import NoReturn

from torch import Tensor
from torch.distributed import Work

from nbdist.group import torch_internals
from nbdist.group.calls import Call
from nbdist.group.dispatch import Dispatcher
from nbdist.group.ledger import Record
from nbdist.group.transports import native
from nbdist.group.transports.base import Route
from nbdist.group.works import COMPLETED, CallWork, FinishedWork

Tensors = list[Tensor]

_SMALL_BYTES = 32 * 1024  # Copied in less time than it takes to hand a call to another thread.


def make(dispatcher: Dispatcher, call: Call, blocking: bool) -> "Plan | None":
    """Check a call as the general road would. None if it must always take that road."""
    dispatcher.describe(call)
    if call.on_gpu >= len(dispatcher.transports):
        return None
    route = dispatcher.transports[call.on_gpu].route(call, blocking)
    if route is None or (route.operation and not blocking and call.nbytes > _SMALL_BYTES):
        return None
    return Plan(dispatcher, call, blocking, route)


@torch_internals.not_compiled
class Plan:
    """extension/bindings/plan.cpp reads its fields, and calls its methods on the main thread.

    It holds no tensor, and is dropped with its group's generation.
    """

    done = COMPLETED

    def __init__(self, dispatcher: Dispatcher, call: Call, blocking: bool, route: Route) -> None:
        self.route = route
        self.blocking = blocking
        self.is_large = call.nbytes > _SMALL_BYTES
        self.chains = dispatcher.world.futures.chains
        self.pattern = Record(dispatcher.log, call, 0)
        self.pattern.writes = bool(call.outputs)
        self.pattern.early = dispatcher.transports[call.on_gpu].returns_early
        self._dispatcher = dispatcher
        self._call = call.with_tensors([], [])

    def launch(self, record: Record, inputs: Tensors, outputs: Tensors) -> Work:
        """Start a call that the extension does not move, or finish one whose peers are late."""
        ledger = self._dispatcher.ledger
        if ledger.spent:
            ledger.spent.clear()
        try:
            pending = self.route.start(inputs, outputs)
        except BaseException as error:
            self.fail(record, error)
        if self.blocking:
            ledger.hand_over(record, pending)
            return COMPLETED
        work = CallWork(self._dispatcher, record, self._call, outputs or inputs)
        work.attach(pending)
        return work

    def completed(self, record: Record, inputs: Tensors, outputs: Tensors) -> Work:
        return FinishedWork(self._dispatcher, record, self._call, outputs or inputs)

    def fail(self, record: Record, error: BaseException) -> NoReturn:
        raise self._dispatcher.failure(record, error) from None

    def run_signal_handlers(self) -> None:
        """From a frame of this package's, so that an interrupt is held back."""
        native.run_signal_handlers()
