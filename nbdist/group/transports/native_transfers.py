"""Sends and receives through the extension, which matches them and moves their data."""

import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch

from nbdist import _native
from nbdist.group.calls import Call
from nbdist.group.operator_internals import is_profiling
from nbdist.group.transports.base import (
    MOMENT_SECONDS,
    Aborted,
    Completion,
    Pending,
    TransportContext,
    TransportThread,
)

WriteBack = Callable[[], None] | None


class Transfers:
    """One group's transfers, and the thread that moves those which their callers leave open."""

    def __init__(self, context: TransportContext, group: _native.Group) -> None:
        self.context = context
        self.group = group
        self.followed: dict[int, _Followed] = {}  # By the id of the Transfer, until concluded.
        self._thread: threading.Thread | None = None
        self._lock = threading.RLock()

    def pattern(self) -> "Transfer":
        """Give a Transfer that lacks only its `posted`, and start the thread that it may need."""
        with self._lock:
            if self._thread is None:
                self._thread = TransportThread(self._serve, "nbdist-transfer")
                self._thread.start()
        return Transfer(self)

    def post(self, call: Call, operation: _native.Operation, write_back: WriteBack) -> Pending:
        (tensor,) = call.inputs + call.outputs
        transfer = self.pattern()
        transfer.posted = _native.Posted(operation, tensor)
        if not call.on_gpu:
            transfer.posted.poll()
        if write_back is None and not call.on_gpu and not is_profiling():
            return transfer
        return self.follow(transfer, write_back, self.context.device if call.on_gpu else None)

    def follow(
        self, transfer: "Transfer", write_back: WriteBack = None, device: torch.device | None = None
    ) -> Completion:
        """Give a Completion for a transfer whose end must run Python, awaited or not."""
        made = _Followed(transfer, write_back, device)
        followed = self.followed.setdefault(id(transfer), made)
        # Only now, since an abort may be ending the thread.
        if transfer.posted.is_over():
            self.conclude(id(transfer))
        elif followed is made:
            transfer.posted.watch(id(transfer))
        return followed

    def conclude(self, key: int, failure: BaseException | None = None) -> None:
        """Finish a followed transfer if it is over, unless another thread does."""
        seen = self.followed.get(key)  # The thread's key may be an earlier transfer's.
        if seen and seen.transfer.posted.is_over() and (followed := self.followed.pop(key, None)):
            followed.conclude(failure)

    def close(self) -> None:
        with self._lock:
            thread = self._thread
        if thread is not None and thread is not threading.current_thread():
            thread.join()
        for key in list(self.followed):
            self.conclude(key)

    def _serve(self) -> None:
        try:
            while True:
                for key in self.group.serve():
                    self.conclude(key)
        except (Aborted, RuntimeError) as error:
            self.group.abort()
            for key in list(self.followed):
                self.conclude(key, type(error)(*error.args))


class Transfer:
    """The Pending of a posted transfer. The extension holds its state, and keeps its tensor."""

    __slots__ = ("failure", "posted", "transfers")  # A plan copies these from a pattern.
    queue = None

    def __init__(self, transfers: Transfers) -> None:
        self.transfers = transfers
        self.posted: Any = None
        self.failure: BaseException | None = None  # Why it aborted the group, if it did.

    @property
    def error(self) -> BaseException | None:
        error = self.posted.error()
        return error and (self.failure or error)

    @property
    def finished_at(self) -> float:
        return self.posted.finished_at()

    @property
    def source(self) -> int:
        return self.posted.peer()

    def done(self) -> bool:
        return self.posted.poll() and id(self) not in self.transfers.followed

    def drive(self, timeout: float | None) -> None:
        """Move data until this is over, and conclude it if it is followed."""
        try:
            self.posted.wait(self.transfers.context.timeout if timeout is None else timeout)
        except TimeoutError as error:
            if timeout is not None:
                raise
            # The group's own limit is final. Only an abort takes the tensor back.
            self.failure = error
            self.transfers.group.abort()
        self.transfers.conclude(id(self))

    def wait(self, timeout: float | None = None) -> None:
        self.drive(timeout)
        if self.error is not None:
            raise self.error

    def synchronize(self) -> None:
        with suppress(TimeoutError):
            self.drive(MOMENT_SECONDS)

    def future(self, value: Any) -> torch.Future:
        return self.transfers.follow(self).future(value)


class _Followed(Completion):
    def __init__(
        self, transfer: Transfer, write_back: WriteBack, device: torch.device | None
    ) -> None:
        super().__init__(device)
        self.transfer = transfer
        self._write_back = write_back

    def wait(self, timeout: float | None = None) -> None:
        self.transfer.drive(timeout)
        super().wait()

    def conclude(self, failure: BaseException | None) -> None:
        if (error := self.transfer.error) is not None:
            return self.finish(self.transfer.failure or failure or error)
        self.source = self.transfer.source
        try:
            if self._write_back is not None:
                self._write_back()
        except Exception as error:
            return self.finish(error)
        except BaseException:  # An interrupt, on a thread that may be waiting for another.
            self.finish(Aborted("it was interrupted"))
            raise
        return self.finish()
