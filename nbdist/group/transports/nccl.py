"""CUDA tensors, a GPU per rank. Written from torch's source: see docs/gpu.md for what has run."""

import ctypes
import os
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from nbdist.group import torch_internals
from nbdist.group.calls import ANY_SOURCE, Call
from nbdist.group.transports import stock
from nbdist.group.transports.base import FOREVER, Aborted, Completion, Pending, Seat, Transport

# Only the notebook decides who is alive. Left alone, NCCL's watchdog would kill the rank.
ENVIRONMENT = {
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0",
    "TORCH_NCCL_ENABLE_MONITORING": "0",
    "TORCH_NCCL_RETHROW_CUDA_ERRORS": "0",
    "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",
    "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "100",
    "TORCH_NCCL_NONBLOCKING_TIMEOUT": str(int(FOREVER.total_seconds())),
}
_ISSUE_GRACE_SECONDS = 0.5
_POLL_SECONDS = 0.0005
_CAPTURE_MODE_THREAD_LOCAL = 1


class NcclTransport(Transport):
    name = "nccl"
    returns_early = True

    def __init__(self, seat: Seat) -> None:
        self.seat = seat
        self.aborted = False
        self.issuing = threading.Lock()
        self.aborter: threading.Thread | None = None
        self.backend, self._group = self._make_backend()

    def _make_backend(self) -> tuple[Any, Any]:
        seat = self.seat
        if seat.timeout is None:  # With a timeout, the watchdog is what enforces it.
            os.environ.update(ENVIRONMENT)
        nccl: Any = dist.ProcessGroupNCCL  # type: ignore[attr-defined]
        options = seat.options if isinstance(seat.options, nccl.Options) else nccl.Options()
        options.config.blocking = 0  # Only a nonblocking communicator can be aborted mid-call.
        options._timeout = timedelta(seconds=seat.timeout) if seat.timeout else FOREVER
        backend = nccl(seat.store, seat.rank, seat.size, options)
        return backend, torch_internals.stock_group(seat.store, backend, "nccl", "cuda")

    def connect(self) -> None:
        # A first call makes the communicator. Connecting eagerly would also put sends and
        # receives on its stream, where a pending receive blocks every later collective.
        token = [torch.zeros(1, device=self.seat.device)]
        call = Call("all_reduce", token, token, "sum", None, dist.ReduceOp(dist.ReduceOp.SUM))
        pending = self.issue_batch([call])[0]
        while not pending.done():
            time.sleep(_POLL_SECONDS)
        pending.wait()

    def issue(self, call: Call, blocking: bool) -> Pending | None:
        if call.name == "recv" and call.root == ANY_SOURCE:
            raise ValueError("NCCL cannot receive from any source. Give recv a `src`.")
        if any(tensor.is_sparse for tensor in call.inputs):
            dense = [tensor.to_dense() for tensor in call.inputs]
            summed = Call("all_reduce", dense, dense, call.op, None, call.torch_op)
            pending = self.issue_batch([summed])[0]
            pending.wait()
            for tensor, total in zip(call.inputs, dense, strict=True):
                tensor.copy_(total.to_sparse(tensor.sparse_dim()))
            return pending
        pending = self.issue_batch([call])[0]
        if self.capturing():  # A captured call does not run now, so there is nothing to poll.
            pending.wait()
            return None
        return pending

    def issue_batch(self, calls: list[Call]) -> list[Pending]:
        write_backs = [call.make_plain() for call in calls if not call.is_plain()]
        with self.issuing, self.explaining_failure():
            if self.aborted:
                raise Aborted
            if len(calls) == 1:
                work = stock.launch(self._group, calls[0])
            else:
                work = self._launch_together(calls)
        started: list[Pending] = [_StreamCall(self, work, call, write_backs) for call in calls]
        return started

    def abort(self) -> None:
        abort_together([self])

    def close(self) -> None:
        if self.aborter is not None:
            self.aborter.join()
        self._group = self.backend = None

    def _launch_together(self, calls: list[Call]) -> dist.Work:
        self._group._start_coalescing(self.seat.device)
        try:
            for call in calls:
                stock.launch(self._group, call)
        finally:
            work = self._group._end_coalescing(self.seat.device)
        return work

    @contextmanager
    def explaining_failure(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            if self.aborted or isinstance(error, dist.DistBackendError):
                raise Aborted(str(error)) from None
            raise

    def mark(self) -> Any:
        """An event at the current stream's end."""
        event = torch.cuda.Event()
        event.record()
        return event

    def capturing(self) -> bool:
        return self.seat.device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def prepare_to_poll(device: torch.device) -> None:
    """For a background thread that will query events.

    It would otherwise open a context on GPU 0, and spoil a CUDA graph that a cell is capturing.
    """
    torch.cuda.set_device(device)
    with suppress(OSError):  # ROCm has no such library.
        mode = ctypes.c_int(_CAPTURE_MODE_THREAD_LOCAL)
        ctypes.CDLL("libcuda.so.1").cuThreadExchangeStreamCaptureMode(ctypes.byref(mode))


def abort_together(transports: Sequence[NcclTransport]) -> None:
    """Abort in one NCCL group call: one at a time, each could wait for another's kernel."""
    live = [transport for transport in transports if not transport.aborted]
    if not live:
        return

    def abort() -> None:
        with ExitStack() as held:
            for transport in live:
                # A call that is still connecting holds the lock, and only the abort ends it.
                if transport.issuing.acquire(timeout=_ISSUE_GRACE_SECONDS):
                    held.callback(transport.issuing.release)
            if live[0].seat.device.type == "cuda":
                torch.cuda.set_device(live[0].seat.device)
            live[0].backend._group_start()
            try:
                for transport in live:
                    transport.backend.abort()
            finally:
                live[0].backend._group_end()

    for transport in live:
        transport.aborted = True  # First: aborted streams simply unblock, and look completed.
    if threading.current_thread() is threading.main_thread():
        abort()
        return
    aborter = threading.Thread(target=abort, name="nbdist-abort", daemon=True)  # It takes seconds.
    aborter.start()
    for transport in live:
        transport.aborter = aborter


class _StreamCall:
    """Completion is an event on NCCL's stream, polled without synchronising."""

    def __init__(
        self, transport: NcclTransport, work: dist.Work, call: Call, write_backs: list[Any]
    ) -> None:
        self.error: BaseException | None = None
        self.finished_at = 0.0
        self.source = call.root if call.root is not None else -1
        self._transport = transport
        self._work: Any = work
        self._query = work.is_completed
        self._waited: Any = None
        self._write_backs = write_backs

    def done(self) -> bool:
        if not self.finished_at:
            try:
                completed = not self._transport.aborted and self._query()
            except RuntimeError as error:
                completed, self.error = True, error
            if self._transport.aborted:
                completed, self.error = True, Aborted()
            if completed:
                self.finished_at = time.perf_counter()
        return bool(self.finished_at)

    def wait(self, timeout: float | None = None) -> None:
        if timeout is not None:  # NCCL's own timed wait would abort the communicator.
            deadline = time.monotonic() + timeout
            while not self.done():
                if time.monotonic() > deadline:
                    raise TimeoutError
                time.sleep(_POLL_SECONDS)
        if self._transport.aborted:
            self.done()
        if self.error is not None:
            raise self.error
        if self._waited is not None:
            self._waited.wait()
            return
        with self._transport.explaining_failure():
            self._work.wait()
        self._write_back()
        if not self._transport.capturing():
            # NCCL's Work holds its tensors, which FSDP counts on being freed before they are done.
            self._waited = self._transport.mark()
            self._query, self._work = self._waited.query, None

    def future(self, value: Any) -> torch.Future:
        if self._waited is not None:
            self._waited.wait()
            completion = Completion(self._transport.seat.device)
            completion.finish()
            return completion.future(value)

        def result(future: Any) -> Any:
            future.value()
            self._write_back()
            return value

        return self._work.get_future().then(result)

    def _write_back(self) -> None:
        while self._write_backs:
            self._write_backs.pop()()
