"""Asynchronous collectives for transports whose own calls block."""

import threading
from abc import abstractmethod
from collections import deque
from collections.abc import Callable
from functools import partial
from queue import SimpleQueue  # noqa: TID251 (never read with a timeout)

from nbdist.group.calls import TRANSFERS, Call
from nbdist.group.transports.base import (
    Aborted,
    Completion,
    Pending,
    Transport,
    TransportContext,
    TransportThread,
)

_RETRY_SECONDS = 0.05


class SerialTransport(Transport):
    """Runs collectives one at a time, in the order issued.

    A blocking call runs on the caller's thread when nothing is queued. The rest run on a progress
    thread, or on a thread that waits for them and finds none running, which saves a hand-over.
    """

    def __init__(self, context: TransportContext) -> None:
        self.context = context
        self._queue: deque[_Queued] = deque()
        self._turn = threading.Lock()
        self._wake: SimpleQueue[bool] = SimpleQueue()
        self._thread: threading.Thread | None = None
        self._closed = False
        self._queueing = threading.RLock()

    @abstractmethod
    def execute(self, call: Call) -> None:
        """Complete a collective over plain tensors, or raise Aborted, CallsDiffer, TimeoutError."""

    @abstractmethod
    def post(self, call: Call) -> Pending:
        """Start a send or receive of any tensor. A send ends only once its receiver has come."""

    def issue(self, call: Call, blocking: bool) -> Pending | None:
        if call.name in TRANSFERS:
            return self.post(call)
        if blocking and not self._queue and self._turn.acquire(False):
            try:
                self.run(call)
            finally:
                self._turn.release()
            return None
        return self._enqueue(_Queued(self, self.defer(call), call.on_gpu), self._queue.append)

    def finish_first(self, job: Callable[[], None]) -> Pending:
        """Queue the rest of a call that was begun in the caller's turn."""
        return self._enqueue(_Queued(self, job, False), self._queue.appendleft)

    def _enqueue(self, queued: "_Queued", put: Callable[["_Queued"], None]) -> Pending:
        with self._queueing:
            if self._closed:
                raise Aborted("the transport was closed")
            if self._thread is None:
                self._thread = TransportThread(self._drain, "nbdist-progress")
                self._thread.start()
            put(queued)
            self._wake.put(True)
        return queued

    def run(self, call: Call) -> None:
        if call.is_plain():
            self.execute(call)
        else:
            write_back = call.make_plain()
            self.execute(call)
            write_back()

    def defer(self, call: Call) -> Callable[[], None]:
        """Called on the caller's thread. The result runs the call later, on any thread."""
        return partial(self.run, call)

    def close(self) -> None:
        with self._queueing:
            self._closed = True
            thread, self._thread = self._thread, None
        if thread is not None:
            self._wake.put(False)
            if thread is not threading.current_thread():
                thread.join()
        while queued := self._take():
            queued.job = None
            queued.finish(Aborted("the transport was closed"))

    def _take(self) -> "_Queued | None":
        try:
            return self._queue.popleft()
        except IndexError:
            return None

    def _drain(self) -> None:
        while self._wake.get():
            # Never for ever: an interrupt can end a caller between taking its turn and using it.
            while self._queue and not self._closed:
                self._step(_RETRY_SECONDS)

    def _step(self, timeout: float, unless_started: "_Queued | None" = None) -> bool:
        if not self._turn.acquire(timeout=timeout):
            return False
        error = None
        try:
            if unless_started and unless_started.job is None:
                return False
            if (queued := self._take()) is None:
                return False
            try:
                job, queued.job = queued.job, None
                assert job is not None
                job()
            except BaseException as failure:
                error = failure
        finally:
            self._turn.release()
        queued.finish(error)  # Outside the turn: a future's callback may make calls of its own.
        if unless_started and error is not None and not isinstance(error, Exception):
            raise error  # An interrupt is for the waiter, whichever call it was running.
        return True


class _Queued(Completion):
    def __init__(self, transport: SerialTransport, job: Callable[[], None], on_gpu: bool) -> None:
        super().__init__(transport.context.device if on_gpu else None)
        self.job: Callable[[], None] | None = job
        self._transport = transport

    def wait(self, timeout: float | None = None) -> None:
        while timeout is None and self.job is not None:
            if not self._transport._step(timeout=0, unless_started=self):
                self._finished.wait(_RETRY_SECONDS)
        super().wait(timeout)
