"""Sends and receives through the extension, which matches them and moves their data."""

import itertools
import threading
import time
from collections.abc import Callable
from queue import SimpleQueue  # noqa: TID251 (never read with a timeout)
from typing import Any

from nbdist import _native
from nbdist.group.calls import Call
from nbdist.group.transports.base import (
    Aborted,
    CallsDiffer,
    Completion,
    TransportContext,
    TransportThread,
)


class Transfers:
    """A thread moves the transfers that are left open. So does any that posts one, or waits."""

    def __init__(self, context: TransportContext, group: _native.Group) -> None:
        self.context = context
        self._group = group
        self._numbers = itertools.count()
        self._open: dict[int, _Transfer] = {}
        self._thread: threading.Thread | None = None
        self._wake: SimpleQueue[bool] = SimpleQueue()
        self._closed = False
        self._posting = threading.RLock()

    def post(self, call: Call, write_back: Callable[[], None] | None) -> Completion:
        assert call.root is not None
        (tensor,) = call.inputs + call.outputs
        transfer = _Transfer(self, next(self._numbers), call, write_back)
        with self._posting:
            # First, since this is what keeps the tensor alive while the extension has its address.
            self._open[transfer.number] = transfer
            try:
                sends = call.name == "send"
                self._group.post(transfer.number, sends, call.root, call.tag, call.digest, tensor)
            except (Aborted, ValueError):
                del self._open[transfer.number]
                raise
        try:
            if not call.on_gpu:
                self._take(self._group.poll, transfer.number)
        finally:
            if transfer.number in self._open:
                self._hand_to_thread()
        return transfer

    def close(self) -> None:
        with self._posting:
            thread, self._closed = self._thread, True
        self._wake.put(False)
        if thread is not None and thread is not threading.current_thread():
            thread.join()
        self._take(self._group.collect, None, None)  # Fails whatever is still open.

    def drive(self, transfer: "_Transfer", timeout: float | None) -> None:
        """Move data until some thread has taken this transfer's result from the extension."""
        limit = self.context.timeout if timeout is None else timeout
        began = time.monotonic()
        try:
            while not transfer.done():
                left = None if limit is None else began + limit - time.monotonic()
                if not self._take(self._group.collect, transfer.number, left):
                    return
        except TimeoutError as error:
            if timeout is not None:
                raise
            # The group's own limit is final. Only an abort takes the tensor back.
            transfer.failure = error
            self._group.abort()
            self._take(self._group.collect, transfer.number, None)

    def _hand_to_thread(self) -> None:
        with self._posting:
            if self._closed:
                self._take(self._group.collect, None, None)
            elif self._thread is None:
                self._thread = TransportThread(self._serve, "nbdist-transfer")
                self._thread.start()
        if self._wake.empty():
            self._wake.put(True)

    def _serve(self) -> None:
        # Idle, it sleeps here and not in the extension, where every message would wake it.
        while self._wake.get():
            while self._take(self._group.collect, None, None):
                pass

    def _take(self, collect: Callable[..., list[tuple[int, int, bool]]], *arguments: Any) -> bool:
        try:
            completions = collect(*arguments)
        except (Aborted, RuntimeError) as error:
            self._group.abort()
            with self._posting:
                numbers = list(self._open)
            for number in numbers:
                if transfer := self._open.pop(number, None):
                    transfer.finish(transfer.failure or type(error)(*error.args))
            return False
        for number, peer, refused in completions:
            if transfer := self._open.pop(number, None):
                transfer.conclude(peer, refused)
        return bool(completions)


class _Transfer(Completion):
    def __init__(
        self, transfers: Transfers, number: int, call: Call, write_back: Callable[[], None] | None
    ) -> None:
        super().__init__(transfers.context.device if call.on_gpu else None)
        self.number = number
        self.failure: BaseException | None = None
        self._transfers = transfers
        self._call = call
        self._write_back = write_back

    def wait(self, timeout: float | None = None) -> None:
        self._transfers.drive(self, timeout)
        super().wait()

    def conclude(self, peer: int, refused: bool) -> None:
        if self._call.name == "recv":
            self.source = peer
        if refused:
            return self.finish(CallsDiffer(peer))
        try:
            if self._write_back is not None:
                self._write_back()
        except Exception as error:
            return self.finish(error)
        except BaseException:  # An interrupt, on a thread that may be waiting for another.
            self.finish(Aborted("it was interrupted"))
            raise
        return self.finish()
