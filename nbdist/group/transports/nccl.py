"""CUDA tensors, a GPU per rank. docs/gpu.md says what has run where."""

import copy
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import PrefixStore

from nbdist.group import cuda_internals
from nbdist.group.calls import ANY_SOURCE, BITWISE_OPS, REDUCE_OPS, Call
from nbdist.group.cuda_internals import is_capturing
from nbdist.group.layout import is_plain
from nbdist.group.torch_internals import not_compiled, stock_method
from nbdist.group.transports import nccl_backend, stock
from nbdist.group.transports.base import Aborted, Pending, Route, Transport, TransportContext
from nbdist.group.transports.nccl_communicator import Communicator, Step
from nbdist.group.transports.nccl_launch import Launch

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
    one of their pair's own, unless the group was given a `device_id`. Each communicator
    is made at its first call, and NCCL connects each algorithm and link at its first use.
    """

    name = "nccl"
    returns_early = True

    def __init__(self, context: TransportContext) -> None:
        self.context = context
        # All at once, since pinning memory can wait for the GPU.
        self._counters = torch.zeros(context.size, dtype=torch.int32, device="cpu", pin_memory=True)
        self.shared_queue = Communicator(context, self._counters[context.rank], self.abort)
        self._communicators = {context.rank: self.shared_queue}
        self._used: set[tuple[Communicator, Any]] = set()  # What is connected, or about to be.
        self._lock = threading.RLock()

    @property
    def frozen(self) -> bool:
        return self.shared_queue.frozen

    def connect(self) -> None:
        launch = self.follow_stream()
        launch.synchronize()
        launch.wait()

    def connect_soon(self) -> None:
        """Another member has a batch of transfers for the group's first call. Any thread may."""
        self.shared_queue.connect_soon()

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
            has_new_links = _has_links(call) and self._unconnected(communicator, [routed])
            if has_new_links or not communicator.is_free():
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
        communicator, pattern = self.shared_queue, call.with_tensors([], [])

        (kind,), used, gpu = (
            _connections(communicator, [call]),
            self._used,
            self.context.device.index,
        )
        connection = communicator, kind

        @not_compiled
        def is_busy() -> bool:
            """Whether a call now needs all the care that `check` and `issue` take."""
            is_ready = connection in used and communicator.is_free()
            return not is_ready or cuda_internals.current_gpu() != gpu or is_capturing()

        def in_general(inputs: Tensors, outputs: Tensors) -> None:
            _run(communicator, [pattern.with_tensors(inputs, outputs)])

        def launch_and_wait(inputs: Tensors, outputs: Tensors) -> Launch:
            launch = communicator.launch_aside(run, inputs, outputs)
            launch.wait()
            return launch

        run = _as_given(communicator, call) or in_general
        if not blocking:
            return Route(partial(communicator.launch_aside, run), is_busy=is_busy)
        if not nccl_backend.can_revoke():  # So NCCL must never find the caller's queue full.
            return Route(launch_and_wait, is_busy=is_busy)
        return Route(partial(communicator.launch_here, run), is_busy=is_busy)

    def is_profiled(self, method: str, tensors: Tensors) -> bool:
        plain = all(t.dtype in _NCCL_DTYPES and not t.is_sparse and is_plain(t) for t in tensors)
        name = next((name for name, own in _AS_GIVEN.items() if own == method), None)
        if name is None or not plain or not self.shared_queue.is_free():
            return False
        dtype, nbytes = str(tensors[0].dtype).removeprefix("torch."), max(t.nbytes for t in tensors)
        kinds = (_algorithm(name, op, dtype, nbytes) for op in ("", *REDUCE_OPS))
        return any((self.shared_queue, kind) in self._used for kind in kinds)

    def set_timeout(self, seconds: float | None) -> None:
        super().set_timeout(seconds)
        for communicator in list(self._communicators.values()):
            communicator.set_timeout(seconds)

    def issue_batch(self, calls: list[Call]) -> list[Pending]:
        return [self._submit(calls, batched=True)] * len(calls)

    def follow_stream(self) -> Launch:
        return self.shared_queue.submit(lambda inputs, outputs: None)

    def finish(self) -> None:
        if self.shared_queue.backend is None and not self.frozen:
            self.shared_queue.rendezvous.cancel("start")
        for communicator in list(self._communicators.values()):
            if not communicator.frozen and communicator.is_idle():
                communicator.release(orderly=True)

    def freeze(self) -> None:
        """Fail every call that has yet to complete, and leave the kernels as they are."""
        with self._lock:
            for communicator in self._communicators.values():
                communicator.freeze()

    def release(self) -> None:
        """End the kernels. Only once every member has frozen its transport."""
        for communicator in list(self._communicators.values()):
            communicator.release()

    def abort(self) -> None:
        if not self.frozen:
            self.freeze()
            self._ask_for_release()

    def close(self) -> None:
        deadline = time.monotonic() + _CLOSE_SECONDS
        communicators = self._communicators.values()
        if busy := [
            each for each in communicators if not (each.is_idle() or each.released.is_set())
        ]:
            self._ask_for_release()
            busy[0].released.wait(_CLOSE_SECONDS)
        self.release()
        for communicator in communicators:
            communicator.close(deadline)

    def _ask_for_release(self) -> None:
        if self.context.ask_members is None:
            self.release()
        else:
            self.context.ask_members("abort")

    def _route(self, calls: list[Call], batched: bool) -> tuple[Communicator, list[Call]]:
        """Their communicator, and the calls with ranks as that one counts them."""
        context, call = self.context, calls[0]
        if batched or self.has_device_id or not _is_transfer(call):
            return self.shared_queue, calls
        assert call.root is not None
        peer = call.root
        if peer not in self._communicators:
            store = PrefixStore(f"pair {sorted([context.rank, peer])}", context.store)
            pair = replace(context, store=store, rank=int(context.rank > peer), size=2)
            communicator = Communicator(pair, self._counters[peer], self.abort)
            with self._lock:
                if self.frozen:
                    raise Aborted
                self._communicators.setdefault(peer, communicator)
        routed = copy.copy(call)
        routed.root = int(peer > context.rank)
        return self._communicators[peer], [routed]

    def _unconnected(self, communicator: Communicator, calls: list[Call]) -> set[Any]:
        """What NCCL may have to connect for these calls."""
        wanted = _connections(communicator, calls)
        return {each for each in wanted if (communicator, each) not in self._used}

    def _submit(self, calls: list[Call], batched: bool) -> Launch:
        communicator, calls = self._route(calls, batched)
        call, rendezvous = calls[0], communicator.rendezvous
        if batched and communicator.backend is None and self.context.ask_members is not None:
            self.context.ask_members("connect")  # Members with no part in it must connect too.
        meet: Step | None = None
        if new := self._unconnected(communicator, calls):
            self._used |= {(communicator, each) for each in new}
            if _is_transfer(call):
                meet = partial(rendezvous.along, new)
            elif is_capturing():  # No other thread can launch into the capture.
                rendezvous.arrive(*new)
            else:
                meet = partial(rendezvous.of_everyone, *new)
        run = partial(_run, communicator, calls)
        if any(tensor.is_sparse for tensor in call.inputs):
            # Counting the sum's entries waits for it, which only the launching thread may do.
            run, meet = partial(_sum_sparse, communicator, call), meet or (lambda: None)
        inputs, outputs = [c.inputs for c in calls], [c.outputs for c in calls]
        return communicator.submit(lambda *_: run(), inputs, outputs, meet)


def _is_transfer(call: Call) -> bool:
    return call.name in ("send", "recv")


def _has_links(call: Call) -> bool:
    return _is_transfer(call) or call.name in _MADE_OF_TRANSFERS


def _connections(communicator: Communicator, calls: list[Call]) -> set[Any]:
    """The links that these transfers use, or a name for the algorithm of this collective."""
    call, rank = calls[0], communicator.context.rank
    if _is_transfer(call):
        away = (c for c in calls if c.root != rank)
        return {(rank, c.root) if c.name == "send" else (c.root, rank) for c in away}
    if call.name in _MADE_OF_TRANSFERS:
        return {f"{call.name} {call.root}"}
    return {_algorithm(call.name, call.op, call.signature.dtype, call.nbytes)}


def _algorithm(name: str, op: str, dtype: str, nbytes: int) -> str:
    """A name for all that NCCL chooses one by.

    Where NCCL can release a thread that is connecting, sizes within a factor of two share a name,
    so that few calls have to meet.
    """
    return f"{name} {op} {dtype} {nbytes.bit_length() if nccl_backend.can_revoke() else nbytes}"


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
    launch = stock_method(dist.ProcessGroupNCCL, method)  # type: ignore[attr-defined]
    options = stock.options_for(call, on_this_stream=True)
    if call.name.endswith("_single"):
        return lambda inputs, outputs: launch(communicator.backend, outputs[0], inputs[0], options)
    return lambda inputs, outputs: launch(communicator.backend, inputs, options)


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
