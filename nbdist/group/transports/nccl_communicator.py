"""One NCCL communicator: the order of its launches, their completion, and its abort."""

import ctypes
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import timedelta
from typing import Any
from weakref import WeakSet

import torch
import torch.distributed as dist

from nbdist.group import cuda_internals, torch_internals
from nbdist.group.transports.base import (
    FOREVER,
    Aborted,
    Completion,
    TransportContext,
    TransportThread,
)
from nbdist.group.transports.nccl_rendezvous import Rendezvous

# Only the coordinator decides who is alive. Left alone, NCCL's watchdog would kill the rank.
ENVIRONMENT = {
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0",
    "TORCH_NCCL_BLOCKING_WAIT": "0",
    "TORCH_NCCL_ENABLE_MONITORING": "0",
    "TORCH_NCCL_RETHROW_CUDA_ERRORS": "0",
    "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",
    "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "1",
}
_LAUNCH_GRACE_SECONDS = 0.2
_POLL_SECONDS = 0.0005
_MOMENT_SECONDS = 0.00005
_POOLED_STREAMS = 32

Step = Callable[[], None]

_communicators: "WeakSet[Communicator]" = WeakSet()


class Communicator:
    """Launches calls in the order given, on its own stream or the caller's. Any thread may use it.

    A launch that may block on the host, and any behind it, runs on a thread that an abort can
    leave behind. The stream counts its launches in `counter`, which is pinned memory, so
    `has_completed` and `abort` never call CUDA, where they could wait for a stuck kernel.
    """

    def __init__(self, context: TransportContext, counter: torch.Tensor) -> None:
        self.context = context
        self.aborted = threading.Event()
        self.rendezvous = Rendezvous(context, self.aborted)
        self.backend, options = _backend(context)
        self.group = torch_internals.stock_group(context.store, self.backend, "nccl", "cuda")
        self.stream = _free_stream(context.device, -1 if options.is_high_priority_stream else 0)
        _communicators.add(self)
        self.launched = 0
        self.cut_short: list[Launch] = []  # Their tensors must outlive their kernels.
        self._counter = counter
        self._count = ctypes.c_uint32.from_address(counter.data_ptr())
        self._count_at_abort: int | None = None
        self._connected = False
        self._backlog: deque[tuple[Launch, Step | None, Step, torch.cuda.Event]] = deque()
        self._queueing = threading.RLock()
        self._launching = threading.Lock()
        self._launcher: threading.Thread | None = None
        self._aborter: threading.Thread | None = None
        self._gpu = context.device.index
        self._streams: dict[int, torch.cuda.Stream] = {}
        self._address = counter.data_ptr()
        # Where the last launch was counted. The next waits for that, so the count never goes back.
        self._last_stream = self.stream
        self._last_handle = self.stream.cuda_stream
        self._last_end: Any = None
        self.shared_end = torch.cuda.Event()  # That of the newest launch on a caller's stream.

    def submit(self, run: Step, tensors: Sequence[Any] = (), meet: Step | None = None) -> "Launch":
        """`run` makes the calls, after what the current stream holds. With `meet`, it may block."""
        launch = Launch(self, tensors)
        inputs_ready = torch.cuda.Event()
        cuda_internals.record_event(inputs_ready, self.current_stream())
        with self._queueing:
            if self.aborted.is_set():
                raise Aborted
            if meet is not None or self._backlog or not self._connected:
                launch.start = Completion()
                self._backlog.append((launch, meet, run, inputs_ready))
                if len(self._backlog) == 1:
                    self._launcher = _thread(self._work_off_backlog, "nbdist-connect")
                return launch
        self._launch(launch, run, inputs_ready)
        return launch

    def launch_here(self, run: Callable[[Any, Any], Any], inputs: Any, outputs: Any) -> "Launch":
        """As torch does for a blocking call, on the current stream. Only unless `is_busy`."""
        with self._launching:
            if self.aborted.is_set():
                raise Aborted
            handle = cuda_internals.current_stream_handle(self._gpu)
            if handle != self._last_handle:
                self._follow_last_launch(self.current_stream())
            try:
                run(inputs, outputs)
            except RuntimeError as error:
                raise self._explained(error) from None
            launch = LaunchHere(self, ())
            launch.number = self.launched = self.launched + 1
            cuda_internals.write_in_turn(handle, self._address, launch.number)
            cuda_internals.record_event(self.shared_end, self._last_stream)
            self._last_end = self.shared_end
            return launch

    @torch_internals.not_compiled
    def is_busy(self) -> bool:
        """Whether a call now needs all the care that `check` and `submit` take."""
        return bool(
            self._backlog or not self._connected or not cuda_internals.runs_now_on(self._gpu)
        )

    def set_timeout(self, seconds: float | None) -> None:
        if (backend := self.backend) is not None:
            torch_internals.set_backend_timeout(
                backend, timedelta(seconds=seconds) if seconds else FOREVER
            )

    def current_stream(self) -> torch.cuda.Stream:
        """Kept, since torch takes microseconds to make the object."""
        handle = cuda_internals.current_stream_handle(self._gpu)
        if handle not in self._streams:
            self._streams[handle] = torch.cuda.current_stream(self._gpu)
        return self._streams[handle]

    def is_free(self) -> bool:
        return self._connected and not self._backlog

    def has_completed(self, number: int) -> bool:
        count = self._count.value
        if self._count_at_abort is not None:  # An aborted stream simply runs on.
            count = self._count_at_abort
        return (count - number) % 2**32 < 2**31

    def failure(self) -> BaseException | None:
        """Why the launches that have not completed never will."""
        backend = self.backend
        if self.aborted.is_set():
            return Aborted()
        if (state := backend.get_error().name) == "SUCCESS":  # What torch's watchdog has seen.
            return None
        self.abort()
        return TimeoutError() if state == "TIMEOUT" else Aborted("NCCL reported a failure")

    def stop_counting(self) -> None:
        """Whatever completes from now on may have read the garbage of an aborted call."""
        with self._queueing:
            if self._count_at_abort is None:
                self._count_at_abort = self._count.value
                self.aborted.set()

    def abort(self) -> None:
        # On a thread of its own: it takes seconds, and waits for other communicators' kernels.
        self.stop_counting()
        with self._queueing:
            self._aborter = self._aborter or _thread(self._abort, "nbdist-abort")

    def close(self, deadline: float) -> None:
        """A launcher is left behind if its peer died just as NCCL began to connect them."""
        if self._aborter is not None:
            self._aborter.join(max(0, deadline - time.monotonic()))
        if self._launcher is not None:
            self._launcher.join(_LAUNCH_GRACE_SECONDS)
        if not any(thread and thread.is_alive() for thread in (self._aborter, self._launcher)):
            self.backend = self.group = None

    def _launch(self, launch: "Launch", run: Step, inputs_ready: torch.cuda.Event) -> None:
        with self._launching, cuda_internals.switched(self.current_stream(), self.stream):
            if self.aborted.is_set():
                raise Aborted
            self.stream.wait_event(inputs_ready)
            capturing = torch.cuda.is_current_stream_capturing()
            if not capturing and self._last_stream is not self.stream:
                self._follow_last_launch(self.stream)
            try:
                run()
            except RuntimeError as error:
                raise self._explained(error) from None
            if not capturing:
                self.launched += 1
                cuda_internals.write_in_turn(self._last_handle, self._address, self.launched)
            launch.end = torch.cuda.Event()
            cuda_internals.record_event(launch.end, self.stream)
            launch.number = self.launched
            if not capturing:
                self._last_end = launch.end

    def _follow_last_launch(self, stream: torch.cuda.Stream) -> None:
        if self._last_end is not None:
            stream.wait_event(self._last_end)
        self._last_stream, self._last_handle = stream, stream.cuda_stream

    def _explained(self, error: RuntimeError) -> Exception:
        aborted = self.aborted.is_set() or isinstance(error, dist.DistBackendError)
        return Aborted(str(error)) if aborted else error

    def _work_off_backlog(self) -> None:
        more = True
        while more:
            launch, meet, run, inputs_ready = self._backlog[0]
            error = None
            try:
                torch.cuda.set_device(self.context.device)
                self._connect()
                if meet is not None:
                    meet()
                self._launch(launch, run, inputs_ready)
            except BaseException as failure:
                error = Aborted() if self.aborted.is_set() else failure.with_traceback(None)
                self.abort()  # The peers have made this call, so no later one could match.
            with self._queueing:
                self._backlog.popleft()
                more = bool(self._backlog)
            launch.started(error)

    def _connect(self) -> None:
        if self._connected:
            return
        self.rendezvous.of_everyone("start")
        self.backend.eager_connect_single_device(self.context.device)
        self._connected = True
        if self.aborted.is_set():  # Until now there was nothing for the abort to find.
            self.backend.abort()

    def _abort(self) -> None:
        with self._queueing:
            waiting = [launch for launch, *_ in self._backlog]
        # A launch that is still blocked after this long is one that only the abort will end.
        if self._launching.acquire(timeout=_LAUNCH_GRACE_SECONDS):
            self._launching.release()
        with suppress(RuntimeError):  # After a device-side assert, every CUDA call fails.
            try:
                if self._connected:
                    torch.cuda.set_device(self.context.device)
                    self.backend.abort()
            finally:
                for launch in waiting:
                    launch.started(Aborted())
            self.stream.synchronize()
        while self.cut_short:
            self.cut_short.pop().tensors = ()


class Launch:
    """A Pending for one call on a communicator, or for a batch, which completes as one."""

    source = -1
    error: BaseException | None = None
    finished_at = 0.0
    start: Completion | None = None  # If it is launched by another thread.
    end: Any = None  # An event, once it is launched.
    number: int | None = None

    def __init__(self, communicator: Communicator, tensors: Sequence[Any]) -> None:
        self.queue = communicator
        self.tensors = tensors  # Kept from the allocator until the caller's stream has waited.

    def started(self, error: BaseException | None) -> None:
        assert self.start is not None
        if not self.start.done():
            self.start.finish(error)

    def done(self) -> bool:
        if not self.finished_at:
            if self.number is None or not self.queue.has_completed(self.number):
                self.error = (self.start and self.start.error) or self.queue.failure()
                if self.error is None:
                    return False
                self.queue.cut_short.append(self)
            self.finished_at = time.perf_counter()
        return True

    def wait(self, timeout: float | None = None) -> None:
        deadline = None if timeout is None else time.monotonic() + timeout
        while deadline is not None and not self.done():
            if time.monotonic() > deadline:
                raise TimeoutError
            time.sleep(_POLL_SECONDS)
        if self.start is not None:
            self.start.wait()
        if self.queue.aborted.is_set() and self.done() and self.error is not None:
            raise self.error
        self.end.wait(self.queue.current_stream())
        self.tensors = ()

    def synchronize(self) -> None:
        """Block until it is done. Unlike polling, this raises if the GPU itself has failed."""
        if self.start is not None:
            with suppress(Exception):  # `done` says so.
                self.start.wait()
        if self.end is not None:
            self.end.synchronize()

    def future(self, value: Any) -> torch.Future:
        """As NCCL's own, it is complete once launched, and waiting for it orders a stream."""
        device = self.queue.context.device
        launched: torch.futures.Future[Any] = torch.futures.Future(devices=[device])

        def complete() -> None:
            # A future records where the current stream ends, and ours may hold later calls by now.
            is_last = self.number == self.queue.launched
            with torch.cuda.stream(self.queue.stream if is_last else torch.cuda.Stream(device)):
                if self.end is not None and not is_last:
                    self.end.wait()
                launched.set_result(value)

        def result(_: Any) -> Any:
            if self.start is not None and self.start.error is not None:
                raise RuntimeError(f"The collective failed: {self.start.error!r}")
            return value

        if self.start is None:
            complete()
            return launched
        self.start.when_done(complete)
        return launched.then(result)


class LaunchHere(Launch):
    """One on its caller's stream, which therefore need not wait for it, or keep its tensors."""

    def wait(self, timeout: float | None = None) -> None:
        pass

    def synchronize(self) -> None:
        end = self.queue.shared_end
        if self.number == self.queue.launched:
            end.synchronize()
        elif not end.query():  # The event has moved on, to a launch that may never end.
            time.sleep(_MOMENT_SECONDS)


def _free_stream(device: torch.device, priority: int) -> torch.cuda.Stream:
    """torch hands out 32 in turn. Two communicators on one would wait for each other's calls."""
    taken = {each.stream.cuda_stream for each in _communicators if not each.aborted.is_set()}
    streams = (torch.cuda.Stream(device, priority) for _ in range(_POOLED_STREAMS))
    free = (stream for stream in streams if stream.cuda_stream not in taken)
    return next(free, None) or torch.cuda.Stream(device, priority)


def _backend(context: TransportContext) -> tuple[Any, Any]:
    if (
        context.timeout is None
    ):  # Unsupervised and with a timeout, the watchdog is what enforces it.
        os.environ.update(ENVIRONMENT)
    # Connect every algorithm with the communicator: which one a call will use cannot be known.
    os.environ["NCCL_RUNTIME_CONNECT"] = "0"
    nccl: Any = dist.ProcessGroupNCCL  # type: ignore[attr-defined]
    options = context.options if isinstance(context.options, nccl.Options) else nccl.Options()
    # A nonblocking one starts a thread for every call, and torch polls it under the abort's lock.
    options.config.blocking = 1
    options._timeout = timedelta(seconds=context.timeout) if context.timeout else FOREVER
    return nccl(context.store, context.rank, context.size, options), options


def _thread(target: Step, name: str) -> threading.Thread:
    thread = TransportThread(target, name)
    thread.start()
    return thread
