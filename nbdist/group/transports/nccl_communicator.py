"""One NCCL communicator: its connection, the order of its launches, and its end.

An aborted kernel lets its peers' kernels finish, with garbage. So a communicator is first
**frozen**, after which no call counts as complete, and is **released** only once every member
has frozen its own.
"""

import ctypes
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import Any
from weakref import WeakSet

import torch
import torch.distributed as dist

from nbdist.group import cuda_internals, torch_internals
from nbdist.group.transports import nccl_backend
from nbdist.group.transports.base import (
    FOREVER,
    Aborted,
    Completion,
    TransportContext,
    TransportThread,
)
from nbdist.group.transports.nccl_launch import POLL_SECONDS, Launch, LaunchHere
from nbdist.group.transports.nccl_rendezvous import Rendezvous

_LAUNCH_GRACE_SECONDS = 0.2
_REVOKE_SECONDS = 2.0
_POOLED_STREAMS = 32
_MAX_IN_FLIGHT = 128  # Where NCCL cannot revoke. So many always fit a stream's launch queue.

Step = Callable[[], None]
Run = Callable[[Any, Any], Any]  # Makes calls, given their inputs and outputs.

_communicators: "WeakSet[Communicator]" = WeakSet()


class Communicator:
    """Launches calls in the order given, on its own stream or the caller's. Any thread may use it.

    It connects at its first launch. A launch that may block on the host, and any behind it, runs
    on a thread that an abort can leave behind. The stream counts its launches in `counter`, which
    is pinned memory, so `has_completed` and `freeze` never call CUDA, where they could wait for a
    stuck kernel.
    """

    # Once it is connected:
    stream: torch.cuda.Stream
    _last_stream: torch.cuda.Stream  # Where the last launch was counted,
    _last_handle: int
    _last_end: Any  # and the event that marks its end, if one does.
    _shared_end: Any  # The one for launches on callers' streams.

    def __init__(self, context: TransportContext, counter: torch.Tensor, fail: Step) -> None:
        """`fail` is called when the communicator finds that it cannot go on."""
        self.context = context
        self.timeout = context.timeout
        self.frozen = False
        self.released = threading.Event()
        self.rendezvous = Rendezvous(context)
        self.backend: Any = None
        self.group: Any = None
        self.launched = 0
        self.cut_short: list[Launch] = []  # Their tensors must outlive their kernels.
        self._fail = fail
        self._counter = counter
        self._address = counter.data_ptr()
        self._count = ctypes.c_uint32.from_address(self._address)
        self._frozen_count = 0
        self._stalled = -1, 0.0  # A count, and since when a call has been waiting behind it.
        self._backlog: deque[tuple[Launch, Step | None, Step]] = deque()
        self._queueing = threading.RLock()
        self._launching = threading.Lock()
        self._launcher: threading.Thread | None = None
        self._closer: threading.Thread | None = None
        self._gpu = context.device.index
        self._streams: dict[int, torch.cuda.Stream] = {}
        self._write_count = cuda_internals.stream_writer()
        self._is_bounded = not nccl_backend.can_revoke()
        self._inputs_ready = cuda_internals.Event()

    def submit(
        self, run: Run, inputs: Any = (), outputs: Any = (), meet: Step | None = None
    ) -> Launch:
        """Launch after what the current stream holds. With `meet`, the launch may block."""
        launch, caller = Launch(self, (inputs, outputs)), self.current_stream()
        if meet is None and self._is_bounded and not self._has_room():
            meet = self._wait_for_room
        if meet is None and not self._backlog and self.backend is not None:
            self._launch(launch, run, inputs, outputs, caller, None)
            return launch
        inputs_ready = caller.record_event()
        self._defer(
            launch,
            meet,
            lambda: self._launch(launch, run, inputs, outputs, self.current_stream(), inputs_ready),
        )
        return launch

    def launch_here(self, run: Run, inputs: Any, outputs: Any) -> Launch:
        """As torch does for a blocking call, on the current stream. Only if `is_free`."""
        with self._launching:
            if self.frozen:
                raise Aborted
            handle = cuda_internals.current_stream_handle(self._gpu)
            if handle != self._last_handle:
                self._follow_last_launch(self.current_stream())
            try:
                run(inputs, outputs)
            except RuntimeError as error:
                raise self._explained(error) from None
            number = self.launched = self.launched + 1
            self._write_count(handle, self._address, number, 0)
            self._last_end = self._shared_end
            if self._shared_end is not None:
                cuda_internals.record_event(self._shared_end, self._last_stream)
            return LaunchHere(self, self._last_stream, number)

    def connect_soon(self) -> None:
        """Connect on the launching thread. It does not call CUDA."""
        if self.backend is None:
            with suppress(Aborted):
                self._defer(Launch(self, ()), None, lambda: None)

    def set_timeout(self, seconds: float | None) -> None:
        self.timeout = seconds
        if (backend := self.backend) is not None and nccl_backend.has_watchdog(self.context):
            limit = timedelta(seconds=seconds) if seconds else FOREVER
            torch_internals.set_backend_timeout(backend, limit)

    def current_stream(self) -> torch.cuda.Stream:
        """Kept, since torch takes microseconds to make the object."""
        handle = cuda_internals.current_stream_handle(self._gpu)
        if handle not in self._streams:
            self._streams[handle] = torch.cuda.current_stream(self._gpu)
        return self._streams[handle]

    def is_free(self) -> bool:
        """Whether a call would now be launched at once, by its caller's thread."""
        return self.backend is not None and not self._backlog

    def is_idle(self) -> bool:
        return not self._backlog and self.has_run(self.launched)

    def has_run(self, number: int) -> bool:
        """Whether the GPU has passed that launch. After a release, it passes them all."""
        return (self._count.value - number) % 2**32 < 2**31

    def has_completed(self, number: int) -> bool:
        """Whether the GPU passed that launch before any freeze, so that its result is right."""
        count = self._count.value
        if self.frozen:
            count = self._frozen_count
        return (count - number) % 2**32 < 2**31

    def failure(self) -> BaseException | None:
        """Why the launches that have not completed never will."""
        if self.frozen:
            return Aborted()
        # What torch's watchdog has seen.
        state = "SUCCESS" if (backend := self.backend) is None else backend.get_error().name
        if self.timeout is not None and self._seconds_stalled() > self.timeout:
            state = "TIMEOUT"
        if state == "SUCCESS":
            return None
        self._fail()
        return TimeoutError() if state == "TIMEOUT" else Aborted("NCCL reported a failure")

    def freeze(self) -> None:
        with self._queueing:
            if not self.frozen:
                self._frozen_count, self.frozen = self._count.value, True
                self.rendezvous.abort()

    def release(self, orderly: bool = False) -> None:
        """End it, on a thread of its own: that takes seconds, and waits for other kernels.

        An `orderly` end is for an idle one. It first delivers the sends that are still in NCCL's
        proxy, which an abort would drop.
        """
        self.freeze()
        with self._queueing:
            self._closer = self._closer or _thread(lambda: self._end(orderly), "nbdist-abort")
            self.released.set()

    def close(self, deadline: float) -> None:
        """A launcher is left behind if its peer died just as NCCL began to connect them."""
        if self._closer is not None:
            self._closer.join(max(0, deadline - time.monotonic()))
        if self._launcher is not None:
            self._launcher.join(_LAUNCH_GRACE_SECONDS)
        if not any(thread and thread.is_alive() for thread in (self._closer, self._launcher)):
            with nccl_backend.without_warnings():
                self.backend = self.group = None

    def _launch(
        self,
        launch: Launch,
        run: Run,
        inputs: Any,
        outputs: Any,
        caller: torch.cuda.Stream,
        inputs_ready: torch.cuda.Event | None,
    ) -> None:
        """Launch on its own stream. Without `inputs_ready`, after all that `caller` holds now."""
        with self._launching:
            if self.frozen:
                raise Aborted
            stream, capturing = self.stream, cuda_internals.is_capturing()
            if inputs_ready is None:
                cuda_internals.record_event(inputs_ready := self._inputs_ready, caller)
            cuda_internals.wait_for_event(inputs_ready, stream)
            if not capturing and self._last_stream is not stream:
                self._follow_last_launch(stream, follows=caller if launch.start is None else None)
            try:
                cuda_internals.run_on(stream, caller, run, inputs, outputs)
            except RuntimeError as error:
                raise self._explained(error) from None
            launch.end = cuda_internals.Event()
            if not capturing:
                self.launched += 1
                self._write_count(self._last_handle, self._address, self.launched, 0)
                self._last_end = launch.end
            cuda_internals.record_event(launch.end, stream)
            launch.number = self.launched

    def _follow_last_launch(self, stream: torch.cuda.Stream, follows: Any = None) -> None:
        """Make `stream` wait for the last launch, so that the count never goes back.

        A launch on a caller's stream marks its end only once callers have used two streams.
        """
        if self._last_end is not None:
            cuda_internals.wait_for_event(self._last_end, stream)
        elif follows is not self._last_stream:
            stream.wait_stream(self._last_stream)
            self._shared_end = cuda_internals.Event()
        self._last_stream, self._last_handle = stream, stream.cuda_stream

    def _explained(self, error: RuntimeError) -> Exception:
        aborted = self.frozen or isinstance(error, dist.DistBackendError)
        return Aborted(str(error)) if aborted else error

    def _seconds_stalled(self) -> float:
        count, now = self._count.value, time.monotonic()
        if count != self._stalled[0]:
            self._stalled = count, now
        return now - self._stalled[1]

    def _has_room(self) -> bool:
        return self.has_run(self.launched - _MAX_IN_FLIGHT) or cuda_internals.is_capturing()

    def _wait_for_room(self) -> None:
        """Wait here, and not inside NCCL for a full launch queue."""
        while not (self._has_room() or self.frozen):
            time.sleep(POLL_SECONDS)

    def _defer(self, launch: Launch, meet: Step | None, start: Step) -> None:
        with self._queueing:
            if self.frozen:
                raise Aborted
            launch.start = Completion()
            self._backlog.append((launch, meet, start))
            if len(self._backlog) == 1:
                self._launcher = _thread(self._work_off_backlog, "nbdist-connect")

    def _work_off_backlog(self) -> None:
        more = True
        while more:
            launch, meet, start = self._backlog[0]
            error = None
            try:
                torch.cuda.set_device(self.context.device)
                if self.backend is None:
                    self._connect()
                if meet is not None:
                    meet()
                start()
            except BaseException as failure:
                error = Aborted() if self.frozen else failure.with_traceback(None)
                self._fail()  # The peers have made this call, so no later one could match.
            with self._queueing:
                self._backlog.popleft()
                more = bool(self._backlog)
            launch.started(error)

    def _connect(self) -> None:
        context = self.context
        self.rendezvous.of_everyone("start")
        high = nccl_backend.options_of(context).is_high_priority_stream
        self.stream = _free_stream(context.device, -1 if high else 0)
        _communicators.add(self)
        self._last_stream, self._last_handle = self.stream, self.stream.cuda_stream
        self._last_end, self._shared_end = self.stream.record_event(), None
        backend = nccl_backend.connect(context)
        self.group = torch_internals.stock_group(context.store, backend, "nccl", "cuda")
        with self._queueing:
            if not self.released.is_set():
                self.backend = backend
                return
        backend.abort()  # Until now there was nothing for the release to find.
        raise Aborted

    def _end(self, orderly: bool) -> None:
        with self._queueing:
            waiting, backend = [launch for launch, *_ in self._backlog], self.backend
        with suppress(RuntimeError):  # After a device-side assert, every CUDA call fails.
            try:
                if backend is not None:
                    torch.cuda.set_device(self.context.device)
                    self._evict_caller(backend)
                    backend.shutdown() if orderly else backend.abort()
            finally:
                for launch in waiting:
                    launch.started(Aborted())
            if backend is not None:
                self.stream.synchronize()
        while self.cut_short:
            self.cut_short.pop().tensors = ()

    def _evict_caller(self, backend: Any) -> None:
        """Get any thread out of NCCL, since an abort frees what that thread is using.

        The newer backend's abort would even wait for that thread, for ever. One that stays inside
        all the same is left to the abort, which alone can end the kernels.
        """
        is_out = self._launching.acquire(timeout=_LAUNCH_GRACE_SECONDS)
        if not is_out:
            nccl_backend.revoke(backend)
            is_out = self._launching.acquire(timeout=_REVOKE_SECONDS)
        if is_out:
            self._launching.release()


def _free_stream(device: torch.device, priority: int) -> torch.cuda.Stream:
    """torch hands out 32 in turn. Two communicators on one would wait for each other's calls."""
    taken = {each.stream.cuda_stream for each in list(_communicators) if not each.frozen}
    streams = (torch.cuda.Stream(device, priority) for _ in range(_POOLED_STREAMS))
    free = (stream for stream in streams if stream.cuda_stream not in taken)
    return next(free, None) or torch.cuda.Stream(device, priority)


def _thread(target: Step, name: str) -> threading.Thread:
    thread = TransportThread(target, name)
    thread.start()
    return thread
