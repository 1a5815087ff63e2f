"""Sends and receives over gloo.

Gloo reports a transfer's end only to a thread that waits for it, and nothing can release its
receive from any source. So a thread per peer reads headers, and the matching is done here. A
header names a private tag, on which the receiver answers with its own digest and the data follows.
"""

import itertools
import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from nbdist.group import layout
from nbdist.group.calls import ANY_SOURCE, Call
from nbdist.group.transports import stock
from nbdist.group.transports.base import (
    FOREVER,
    Aborted,
    CallsDiffer,
    Completion,
    TransportContext,
    TransportThread,
)

_CLOSE_SECONDS = 1.0  # Gloo can lose a send whose socket closes, and then never returns.
_HEADER_TAG = 0
_PRIVATE_TAGS = 2**30


class _Transfer(Completion):
    def __init__(self, call: Call, context: TransportContext) -> None:
        super().__init__(context.device if call.on_gpu else None)
        self.call = call
        self._limit = context.timeout

    def finish(self, error: BaseException | None = None) -> None:
        if not self.done():  # An abort does not wait for the thread that moves the data.
            super().finish(error)

    def wait(self, timeout: float | None = None) -> None:
        if timeout is None and not self._finished.wait(self._limit):
            self.finish(TimeoutError())
        super().wait(timeout)


class _Offer(NamedTuple):
    source: int
    tag: int
    digest: int
    channel: int
    local: _Transfer | None = None  # Gloo has no connection from a rank to itself.

    def suits(self, receive: _Transfer) -> bool:
        return receive.call.tag == self.tag and receive.call.root in (self.source, ANY_SOURCE)


class Transfers:
    """One group's sends and receives. Any thread may post one; they match in the order posted."""

    def __init__(
        self,
        context: TransportContext,
        group: Callable[[], Any],
        guard: Callable[[Callable[[], Any]], Any],
    ) -> None:
        self.context = context
        self._group = group
        self._guard = guard
        self._tickets = itertools.count()
        self._lock = threading.RLock()
        self._offers: list[_Offer] = []
        self._receives: list[_Transfer] = []
        self._moving: set[_Transfer] = set()
        self._heard: set[int] = {context.rank}
        self._gone: set[int] = set()
        self._threads: list[threading.Thread] = []

    def post(self, call: Call) -> Completion:
        transfer = _Transfer(call, self.context)
        assert call.root is not None
        with self._lock:
            self._guard(lambda: None)
            if call.name == "recv":
                self._receive(transfer)
            elif call.root == self.context.rank:
                self._offer(_Offer(call.root, call.tag, call.digest, 0, transfer))
            else:
                self._send(transfer, call.root)
        return transfer

    def abort(self) -> None:
        with self._lock:
            waiting = self._receives + [offer.local for offer in self._offers if offer.local]
            waiting += list(self._moving)
            self._receives, self._offers = [], []
        for transfer in waiting:
            transfer.finish(Aborted())

    def close(self) -> None:
        deadline = time.monotonic() + _CLOSE_SECONDS
        while self._threads:
            self._threads.pop().join(max(0, deadline - time.monotonic()))

    def _send(self, transfer: _Transfer, peer: int) -> None:
        call = transfer.call
        channel = 2 * (next(self._tickets) % (_PRIVATE_TAGS // 2)) + 1 + (peer < self.context.rank)
        header = torch.tensor([call.tag, call.digest, channel], device="cpu")
        # From the caller's thread, so that sends match in the order issued.
        sending = self._guard(lambda: self._group().send([header], peer, _HEADER_TAG))

        def complete() -> None:
            sending.wait()
            answer = header.new_empty(1)
            self._group().recv([answer], peer, channel).wait()
            self._move(call, peer, channel, int(answer))

        self._finish_elsewhere(transfer, complete)

    def _receive(self, transfer: _Transfer) -> None:
        for index, offer in enumerate(self._offers):
            if offer.suits(transfer):
                return self._accept(self._offers.pop(index), transfer)
        self._receives.append(transfer)
        for peer in self._senders(transfer) - self._heard:
            self._heard.add(peer)
            self._start(self._listen, peer)
        return self._fail_orphans()

    def _listen(self, peer: int) -> None:
        header = torch.empty(3, dtype=torch.int64, device="cpu")
        while True:
            try:
                self._guard(lambda: self._group().recv([header], peer, _HEADER_TAG).wait(FOREVER))
            except (Aborted, TimeoutError, RuntimeError):
                break
            with self._lock:
                self._offer(_Offer(peer, *header.tolist()))
        with self._lock:
            self._gone.add(peer)
            self._fail_orphans()

    def _senders(self, receive: _Transfer) -> set[int]:
        if receive.call.root is not None and receive.call.root != ANY_SOURCE:
            return {receive.call.root}
        return set(range(self.context.size)) - {self.context.rank}

    def _fail_orphans(self) -> None:
        for receive in [r for r in self._receives if self._gone and self._senders(r) <= self._gone]:
            self._receives.remove(receive)
            receive.finish(Aborted("a peer closed its connection"))

    def _offer(self, offer: _Offer) -> None:
        for index, receive in enumerate(self._receives):
            if offer.suits(receive):
                return self._accept(offer, self._receives.pop(index))
        return self._offers.append(offer)

    def _accept(self, offer: _Offer, transfer: _Transfer) -> None:
        call = transfer.call
        transfer.source = offer.source

        def complete() -> None:
            if offer.local is None:
                answer = torch.tensor([call.digest], device="cpu")
                self._group().send([answer], offer.source, offer.channel).wait()
                return self._move(call, offer.source, offer.channel, offer.digest)
            error = None if offer.digest == call.digest else CallsDiffer(offer.source)
            if error is None:
                (sent,), (target,) = offer.local.call.inputs, call.outputs
                layout.overwrite(target, sent.detach().reshape(target.shape))
            offer.local.finish(error)
            if error is not None:
                raise error

        self._finish_elsewhere(transfer, complete)

    def _move(self, call: Call, peer: int, channel: int, peers_digest: int) -> None:
        if peers_digest != call.digest:
            raise CallsDiffer(peer)
        data = Call(call.name, call.inputs, call.outputs, "", peer)
        data.tag = channel
        write_back = data.move_to_host() if call.on_gpu else data.make_plain()
        if call.nbytes:
            stock.launch(self._group(), data).wait()
        write_back()

    def _finish_elsewhere(self, transfer: _Transfer, complete: Callable[[], None]) -> None:
        def run() -> None:
            try:
                self._guard(complete)
            except BaseException as error:
                transfer.finish(error)
            else:
                transfer.finish()
            self._moving.discard(transfer)

        self._moving.add(transfer)
        self._start(run)

    def _start(self, target: Callable[..., None], *args: Any) -> None:
        thread = TransportThread(target, "nbdist-transfer", *args)
        thread.start()
        self._threads = [*filter(threading.Thread.is_alive, self._threads), thread]
