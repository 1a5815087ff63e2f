"""A call that has been handed to an NCCL communicator, and the ways to wait for it."""

import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch

from nbdist.group import cuda_internals
from nbdist.group.transports.base import Completion

POLL_SECONDS = 0.0005


class Launch:
    """A Pending for one call on a communicator, or for a batch, which completes as one."""

    source = -1
    error: BaseException | None = None
    finished_at = 0.0
    start: Completion | None = None  # If it is launched by another thread.
    end: Any = None  # An event, from its launch until it is seen to have completed.
    is_captured = False
    number: int | None = None

    def __init__(self, communicator: Any, tensors: Sequence[Any]) -> None:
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
            elif not self.is_captured and (end := vars(self).pop("end", None)) is not None:
                self.queue.spare_events.append(end)
            self.finished_at = time.perf_counter()
        return True

    def wait(self, timeout: float | None = None) -> None:
        deadline = None if timeout is None else time.monotonic() + timeout
        while deadline is not None and not self.done():
            if time.monotonic() > deadline:
                raise TimeoutError
            time.sleep(POLL_SECONDS)
        if self.start is not None:
            self.wait_for_start()
        if self.queue.frozen and self.done() and self.error is not None:
            raise self.error
        if (end := self.end) is not None:
            cuda_internals.wait_for_event(end, self.queue.current_stream().torchs)
        self.tensors = ()

    def is_starting(self) -> bool:
        return self.start is not None and not self.start.done()

    def wait_for_start(self) -> None:
        if self.start is not None:
            with suppress(Exception):  # It has frozen the communicator, and `done` says why.
                self.start.wait()

    def synchronize(self) -> None:
        """Block until it is done. Unlike polling, this raises if the GPU itself has failed."""
        self.wait_for_start()
        if (end := self.end) is not None:
            end.synchronize()

    def future(self, value: Any) -> torch.Future:
        """As NCCL's own, it is complete once launched, and waiting for it orders a stream."""
        device = self.queue.context.device
        launched: torch.futures.Future[Any] = torch.futures.Future(devices=[device])

        def complete() -> None:
            # A future records where the current stream ends, and ours may hold later calls by now.
            is_last = self.number == self.queue.launched
            with torch.cuda.stream(
                self.queue.stream.torchs if is_last else torch.cuda.Stream(device)
            ):
                if (end := self.end) is not None and not is_last:
                    end.wait()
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

    def __init__(self, communicator: Any, stream: torch.cuda.Stream, number: int) -> None:
        self.queue, self._stream, self.number = communicator, stream, number

    def wait(self, timeout: float | None = None) -> None:
        pass

    def synchronize(self) -> None:
        if self.number == self.queue.launched:
            self._stream.synchronize()
        elif not self._stream.query():  # The stream holds later calls, which may never end.
            time.sleep(POLL_SECONDS / 10)
