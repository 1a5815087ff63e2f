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
from nbdist.group.cuda_internals import (
    Event,
    Stream,
    current_stream_handle,
    record_event,
    wait_for_event,
)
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
    stream: Stream
    _last_stream: Stream  # Where the last launch was counted,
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
        self.spare_events: list[Any] = []  # Of completed launches.
        self._fail = fail
        self._counter = counter
        self._address = ctypes.c_void_p(counter.data_ptr())
        self._count = ctypes.c_uint32.from_address(counter.data_ptr())
        self._frozen_count = 0
        self._has_timed_out = False
        self._stalled = -1, 0.0  # A count, and since when a call has been waiting behind it.
        self._backlog: deque[tuple[Launch, Step | None, Callable[[], object]]] = deque()
        self._queueing = threading.RLock()
        self._launching = threading.Lock()
        self._launcher: threading.Thread | None = None
        self._closer: threading.Thread | None = None
        self._gpu = context.device.index
        self._streams: dict[int, Stream] = {}
        self._write_count = cuda_internals.stream_writer()
        self._is_bounded = not nccl_backend.can_revoke()
        self._inputs_ready = Event()

    def submit(
        self, run: Run, inputs: Any = (), outputs: Any = (), meet: Step | None = None
    ) -> Launch:
        """Launch after what the current stream holds. With `meet`, the launch may block."""
        if meet is None and self.is_free():
            with torch.cuda.device(self._gpu):
                return self.launch_aside(run, inputs, outputs, cuda_internals.is_capturing())
        launch, ready = Launch(self, (inputs, outputs)), self.current_stream().torchs.record_event()
        self._defer(
            launch, meet, lambda: self.launch_aside(run, inputs, outputs, False, launch, ready)
        )
        return launch

    def launch_aside(
        self,
        run: Run,
        inputs: Any,
        outputs: Any,
        capturing: bool = False,
        launch: Launch | None = None,
        ready: Any = None,
    ) -> Launch:
        """Launch on its own stream, after the event `ready`, or else all that the caller's holds.

        Only with its GPU as the current one, and if `is_free` or from the backlog.
        """
        if self._is_bounded and not capturing:  # Wait here, and not inside NCCL for a full queue.
            while not (self.has_run(self.launched - _MAX_IN_FLIGHT) or self.frozen):
                time.sleep(POLL_SECONDS)
        with self._launching:
            if self.frozen:
                raise Aborted
            stream, caller, follows = self.stream, self.current_stream(), None
            if ready is None:
                ready, follows = self._inputs_ready, caller
                record_event(ready, caller.torchs)
            wait_for_event(ready, stream.torchs)
            if self._last_stream is not stream and not capturing:
                self._follow_last_launch(stream, follows)
            stream.make_current()
            try:
                run(inputs, outputs)
            except RuntimeError as error:
                raise self._explained(error) from None
            finally:
                caller.make_current()
            launch = launch or Launch(self, (inputs, outputs))
            # A spare one may still be `_last_end`, which a capture would make unusable outside it.
            end = self.spare_events.pop() if self.spare_events and not capturing else Event()
            if not capturing:
                self._count_launch(stream)
                self._last_end = end
            record_event(end, stream.torchs)
            launch.end, launch.is_captured, launch.number = end, capturing, self.launched
            return launch

    def launch_here(self, run: Run, inputs: Any, outputs: Any) -> Launch:
        """As torch does for a blocking call, on the current stream. Only if `is_free`."""
        with self._launching:
            if self.frozen:
                raise Aborted
            if current_stream_handle(self._gpu) != self._last_stream.handle:
                self._follow_last_launch(self.current_stream())
            try:
                run(inputs, outputs)
            except RuntimeError as error:
                raise self._explained(error) from None
            stream, self._last_end = self._last_stream, self._shared_end
            self._count_launch(stream)
            if self._shared_end is not None:
                record_event(self._shared_end, stream.torchs)
            return LaunchHere(self, stream.torchs, self.launched)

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

    def current_stream(self) -> Stream:
        handle = current_stream_handle(self._gpu)
        if handle not in self._streams:
            self._streams[handle] = Stream(torch.cuda.current_stream(self._gpu))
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
            return TimeoutError() if self._has_timed_out else Aborted()
        # What torch's watchdog has seen.
        state = "SUCCESS" if (backend := self.backend) is None else backend.get_error().name
        if self.timeout is not None and self._seconds_stalled() > self.timeout:
            state = "TIMEOUT"
        if state == "SUCCESS":
            return None
        self._has_timed_out = state == "TIMEOUT"
        self._fail()
        return TimeoutError() if self._has_timed_out else Aborted("NCCL reported a failure")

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

    def _count_launch(self, stream: Stream) -> None:
        self.launched += 1
        if status := self._write_count(stream.pointer, self._address, self.launched, 0):
            raise RuntimeError(f"CUDA error {status} from cuStreamWriteValue32.")

    def _follow_last_launch(self, stream: Stream, follows: Stream | None = None) -> None:
        """Make `stream` wait for the last launch, so that the count never goes back.

        A launch on a caller's stream marks its end only once callers have used two streams.
        """
        if self._last_end is not None:
            wait_for_event(self._last_end, stream.torchs)
        elif follows is not self._last_stream:
            stream.torchs.wait_stream(self._last_stream.torchs)
            self._shared_end = Event()
        self._last_stream = stream

    def _explained(self, error: RuntimeError) -> Exception:
        aborted = self.frozen or isinstance(error, dist.DistBackendError)
        return Aborted(str(error)) if aborted else error

    def _seconds_stalled(self) -> float:
        count, now = self._count.value, time.monotonic()
        if count != self._stalled[0]:
            self._stalled = count, now
        return now - self._stalled[1]

    def _defer(self, launch: Launch, meet: Step | None, start: Callable[[], object]) -> None:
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
                error = self.failure() if self.frozen else failure.with_traceback(None)
                self._fail()  # The peers have made this call, so no later one could match.
            with self._queueing:
                self._backlog.popleft()
                more = bool(self._backlog)
            del meet, start  # They hold the call's tensors, which its caller may now expect freed.
            launch.started(error)

    def _connect(self) -> None:
        context = self.context
        self.rendezvous.of_everyone("start")
        high = nccl_backend.options_of(context).is_high_priority_stream
        self.stream = self._last_stream = Stream(_free_stream(context.device, -1 if high else 0))
        _communicators.add(self)
        self._last_end, self._shared_end = self.stream.torchs.record_event(), None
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
                self.stream.torchs.synchronize()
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
    taken = {each.stream.handle for each in list(_communicators) if not each.frozen}
    streams = (torch.cuda.Stream(device, priority) for _ in range(_POOLED_STREAMS))
    free = (stream for stream in streams if stream.cuda_stream not in taken)
    return next(free, None) or torch.cuda.Stream(device, priority)


def _thread(target: Step, name: str) -> threading.Thread:
    thread = TransportThread(target, name)
    thread.start()
    return thread
