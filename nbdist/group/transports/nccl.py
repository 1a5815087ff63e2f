"""CUDA tensors, a GPU per rank. docs/gpu.md says what has run where."""

import copy
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch.distributed import PrefixStore

from nbdist.group.calls import ANY_SOURCE, BITWISE_OPS, Call
from nbdist.group.layout import is_plain
from nbdist.group.torch_internals import not_compiled, stock_method
from nbdist.group.transports import stock
from nbdist.group.transports.base import Aborted, Pending, Route, Transport, TransportContext
from nbdist.group.transports.nccl_communicator import Communicator, Launch, Step

_CLOSE_SECONDS = 10.0  # An abort never ends while a graph that we did not see holds its calls.
_MADE_OF_TRANSFERS = ("gather", "scatter", "all_to_all", "all_to_all_single")
_CANNOT_REDUCE = (torch.int16, torch.uint16, torch.uint32, torch.uint64)
_NCCL_DTYPES = (
    torch.float32, torch.bfloat16, torch.float16, torch.float64, torch.int64, torch.int32,
    torch.int8, torch.uint8,
)  # fmt: skip
# The backend's methods that ask only for the right number of elements.
_AS_GIVEN = {
    "all_reduce": "allreduce",
    "broadcast": "broadcast",
    "reduce": "reduce",
    "all_gather_single": "all_gather_single",
    "reduce_scatter_single": "reduce_scatter_single",
}

Tensors = list[torch.Tensor]


class NcclTransport(Transport):
    """Routes calls as torch does, so that what works under torchrun works here.

    Collectives and batches of transfers share the group's communicator. Other transfers go by
    one of their pair's own, unless the group was given a `device_id`.
    """

    name = "nccl"
    returns_early = True

    def __init__(self, context: TransportContext) -> None:
        self.context = context
        # All at once, since pinning memory can wait for the GPU.
        self._counters = torch.zeros(context.size, dtype=torch.int32, device="cpu", pin_memory=True)
        self._shared = Communicator(context, self._counters[context.rank])
        self._communicators = {context.rank: self._shared}
        self._used: set[tuple[Communicator, Any]] = (
            set()
        )  # What NCCL has connected, or is about to.
        self._lock = threading.RLock()

    @property
    def backend(self) -> Any:
        return self._shared.backend

    def connect(self) -> None:
        launch = self.follow_stream()
        launch.synchronize()
        launch.wait()

    def note_matching(self, call: Call, batched: bool) -> None:
        if _is_transfer(call):
            call.tag = 0  # NCCL matches by order alone.
            if batched and not self.has_device_id:  # It cannot meet an unbatched one.
                call.signature, call.digest = call.signature._replace(batched=True), call.digest ^ 1

    def check(self, call: Call, batched: bool, capturing: bool) -> None:
        call.check_device(self.context.device)
        call.check_writable()
        if call.op in BITWISE_OPS or (
            call.op and any(t.dtype in _CANNOT_REDUCE for t in call.inputs)
        ):
            raise ValueError(
                f"NCCL cannot take the {call.op} of {call.signature.dtype} tensors. Reduce a copy "
                "on the CPU."
            )
        if _is_transfer(call):
            if call.root == ANY_SOURCE:
                raise ValueError("NCCL cannot receive from any source. Give recv a `src`.")
            if call.root == self.context.rank and not batched:
                raise ValueError("On NCCL a rank reaches itself only through batch_isend_irecv.")
        if capturing:
            communicator, (routed,) = self._route([call], batched)
            if not communicator.is_free() or self._unconnected(communicator, [routed]):
                raise ValueError(
                    f"This {call.name} is the first of its kind since its group was formed, so it "
                    "cannot be captured. Run it once before capturing the graph."
                )

    def issue(self, call: Call, blocking: bool) -> Pending | None:
        return self._submit([call], batched=False)

    def route(self, call: Call, blocking: bool) -> Route | None:
        if _is_transfer(call):
            return None
        self.check(call, False, False)
        communicator, pattern = self._shared, call.with_tensors([], [])

        @not_compiled
        def is_busy_or_unconnected() -> bool:
            return communicator.is_busy() or bool(self._unconnected(communicator, [pattern]))

        def in_general(inputs: Tensors, outputs: Tensors) -> None:
            _run(communicator, [pattern.with_tensors(inputs, outputs)])

        run = _as_given(communicator, call) or in_general
        connects = call.name in _MADE_OF_TRANSFERS
        is_busy = is_busy_or_unconnected if connects else communicator.is_busy
        if blocking:
            return Route(partial(communicator.launch_here, run), is_busy=is_busy)
        return Route(
            lambda *tensors: communicator.submit(partial(run, *tensors), tensors), is_busy=is_busy
        )

    def is_profiled(self, method: str, tensors: Tensors) -> bool:
        plain = all(t.dtype in _NCCL_DTYPES and not t.is_sparse and is_plain(t) for t in tensors)
        return method in _AS_GIVEN.values() and plain and self._shared.is_free()

    def set_timeout(self, seconds: float | None) -> None:
        super().set_timeout(seconds)
        for communicator in list(self._communicators.values()):
            communicator.set_timeout(seconds)

    def issue_batch(self, calls: list[Call]) -> list[Pending]:
        return [self._submit(calls, batched=True)] * len(calls)

    def follow_stream(self) -> Launch:
        return self._shared.submit(lambda: None)

    def abort(self) -> None:
        abort_together([self])

    def close(self) -> None:
        deadline = time.monotonic() + _CLOSE_SECONDS
        for communicator in self._communicators.values():
            communicator.close(deadline)

    def _route(self, calls: list[Call], batched: bool) -> tuple[Communicator, list[Call]]:
        """Their communicator, and the calls with ranks as that one counts them."""
        context, call = self.context, calls[0]
        if batched or self.has_device_id or not _is_transfer(call):
            return self._shared, calls
        assert call.root is not None
        peer = call.root
        if peer not in self._communicators:
            store = PrefixStore(f"pair {sorted([context.rank, peer])}", context.store)
            pair = replace(context, store=store, rank=int(context.rank > peer), size=2)
            communicator = Communicator(pair, self._counters[peer])
            with self._lock:
                if self._shared.aborted.is_set():
                    raise Aborted
                self._communicators.setdefault(peer, communicator)
        routed = copy.copy(call)
        routed.root = int(peer > context.rank)
        return self._communicators[peer], [routed]

    def _unconnected(self, communicator: Communicator, calls: list[Call]) -> set[Any]:
        """The links that these transfers are the first to use, or this collective's kind."""
        call, rank = calls[0], communicator.context.rank
        wanted: set[Any] = set()
        if _is_transfer(call):
            away = (c for c in calls if c.root != rank)
            wanted = {(rank, c.root) if c.name == "send" else (c.root, rank) for c in away}
        elif call.name in _MADE_OF_TRANSFERS:
            wanted = {f"{call.name} {call.root}"}
        return {each for each in wanted if (communicator, each) not in self._used}

    def _submit(self, calls: list[Call], batched: bool) -> Launch:
        communicator, calls = self._route(calls, batched)
        meet: Step | None = None
        if new := self._unconnected(communicator, calls):
            self._used |= {(communicator, each) for each in new}
            rendezvous = communicator.rendezvous
            along = _is_transfer(calls[0])
            meet = (
                partial(rendezvous.along, new) if along else partial(rendezvous.of_everyone, *new)
            )
        run = partial(_run, communicator, calls)
        if any(tensor.is_sparse for tensor in calls[0].inputs):
            # Counting the sum's entries waits for it, which only the launching thread may do.
            run, meet = partial(_sum_sparse, communicator, calls[0]), lambda: None
        return communicator.submit(run, [(call.inputs, call.outputs) for call in calls], meet)


def abort_together(transports: Sequence[NcclTransport]) -> None:
    communicators: list[Communicator] = []
    for transport in transports:
        with transport._lock:
            transport._shared.stop_counting()
            communicators += transport._communicators.values()
    for communicator in communicators:  # All first: one's abort lets another's stream run on.
        communicator.stop_counting()
    for communicator in communicators:
        communicator.abort()


def _is_transfer(call: Call) -> bool:
    return call.name in ("send", "recv")


def _run(communicator: Communicator, calls: list[Call]) -> None:
    """On the communicator's stream, to which any copies therefore belong."""
    calls = [call if call.is_plain() else copy.copy(call) for call in calls]
    write_backs = [call.make_plain() for call in calls if not call.is_plain()]
    group, device = communicator.group, communicator.context.device
    if _is_transfer(calls[0]):
        # Even one alone, or torch would make a communicator of its own for it.
        group._start_coalescing(device)
        try:
            for call in calls:
                stock.launch(group, call)
        finally:
            works = [group._end_coalescing(device)]
    elif run := _as_given(communicator, calls[0]):
        run(calls[0].inputs, calls[0].outputs)
        works = []
    else:
        works = [stock.launch(group, part, on_this_stream=True) for part in _by_dtype(calls[0])]
    for work in filter(None, works):
        work.wait()
    for write_back in write_backs:
        write_back()


def _as_given(communicator: Communicator, call: Call) -> Callable[[Tensors, Tensors], Any] | None:
    """Launches such calls straight on the backend, if it takes their plain tensors as they are."""
    method = _AS_GIVEN.get(call.name)
    if method is None or len(call.inputs) != 1 or call.inputs[0].dtype not in _NCCL_DTYPES:
        return None
    launch = stock_method(communicator.backend, method)
    options = stock.options_for(call, on_this_stream=True)
    if call.name.endswith("_single"):
        return lambda inputs, outputs: launch(outputs[0], inputs[0], options)
    return lambda inputs, outputs: launch(inputs, options)


def _by_dtype(call: Call) -> list[Call]:
    """torch coalesces only tensors of one dtype."""
    if not call.op or "," not in call.signature.dtype:
        return [call]
    pairs = zip(call.inputs, call.outputs, strict=True)
    return [Call(call.name, [a], [b], call.op, call.root, call.torch_op) for a, b in pairs]


def _sum_sparse(communicator: Communicator, call: Call) -> None:
    summed = copy.copy(call)
    with torch.no_grad():
        summed.inputs = summed.outputs = [tensor.to_dense() for tensor in call.inputs]
        _run(communicator, [summed])
        for tensor, total in zip(call.inputs, summed.outputs, strict=True):
            tensor.copy_(total.to_sparse(tensor.sparse_dim()) if tensor.is_sparse else total)
