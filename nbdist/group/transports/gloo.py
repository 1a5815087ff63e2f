"""CPU tensors across hosts, and any tensor where nothing faster is at hand.

Gloo ends the process when sizes differ, so every call first exchanges its digest.
"""

import ctypes
import itertools
import json
import os
import threading
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from nbdist.group import operator_internals, torch_internals
from nbdist.group.calls import Call
from nbdist.group.transports import gloo_collectives, gloo_sockets, stock
from nbdist.group.transports.base import (
    FOREVER,
    Aborted,
    CallsDiffer,
    Completion,
    Pending,
    TransportContext,
    TransportThread,
)
from nbdist.group.transports.gloo_transfers import Transfers
from nbdist.group.transports.serial import SerialTransport

_CONNECT_TIMEOUT = timedelta(seconds=60)
_POLL = timedelta(seconds=0.1)
_POLLS_AFTER_ABORT = 4
_QUIET_SECONDS = 0.05


class GlooTransport(SerialTransport):
    """A real gloo backend, which only ever sees calls that are known to match."""

    name = "gloo"

    def __init__(self, context: TransportContext, one_host: bool) -> None:
        super().__init__(context)
        self.backend: Any = None
        self._group: Any = None
        self._aborted = False
        self._cutter: threading.Timer | None = None
        self._transfers = Transfers(context, lambda: self._group, self._guard)
        before = gloo_sockets.listeners()
        self._device = _network_device(one_host)
        self._listeners = gloo_sockets.listeners() - before
        self._peers: set[gloo_sockets.Address] = set()

    def connect(self) -> None:
        context = self.context
        everyones = self._exchange("listeners", list(self._listeners))
        self._peers = {(host, port) for some in everyones for host, port in some}
        # Nothing releases gloo from awaiting a peer that died just now, so leave it a thread.
        built = Completion()

        def build(device: Any) -> None:
            try:
                backend = torch_internals.gloo_backend(
                    context.store, context.rank, context.size, device, _CONNECT_TIMEOUT
                )
                backend.set_timeout(
                    timedelta(seconds=context.timeout) if context.timeout else FOREVER
                )
                if not self._aborted:
                    self._group = torch_internals.stock_group(context.store, backend, "gloo", "cpu")
                    self.backend = backend
                built.finish()
            except BaseException as error:
                built.finish(Aborted(str(error)))

        TransportThread(build, "nbdist-gloo", self._device).start()
        while not built.done():
            if self._aborted:
                raise Aborted
            with suppress(TimeoutError):
                built.wait(_POLL.total_seconds())
        built.wait()
        self._exchange("connected", True)  # Or one rank could close it while another connects.

    def _exchange(self, name: str, value: Any) -> list[Any]:
        store, keys = self.context.store, [f"{name}{rank}" for rank in range(self.context.size)]
        store.set(keys[self.context.rank], json.dumps(value))
        return [json.loads(text) for text in store.multi_get(keys)]

    def issue(self, call: Call, blocking: bool) -> Pending | None:
        if call.on_gpu:  # Other threads read the tensors, on other streams.
            torch.cuda.current_stream(self.context.device).synchronize()
        return super().issue(call, blocking)

    def execute(self, call: Call) -> None:
        def checked() -> None:
            self._compare(call)
            write_back = call.move_to_host() if call.on_gpu else None
            gloo_collectives.run(self._complete, call, self.context.rank, self.context.size)
            if write_back is not None:
                write_back()

        with (
            operator_internals.hidden()
        ):  # A thread that waits for a call may be the one to run it.
            self._guard(checked)

    def set_timeout(self, seconds: float | None) -> None:
        super().set_timeout(seconds)
        self._transfers.context = self.context
        if (backend := self.backend) is not None:
            backend.set_timeout(timedelta(seconds=seconds) if seconds else FOREVER)

    def post(self, call: Call) -> Pending:
        return self._transfers.post(call)

    def abort(self) -> None:
        if not self._aborted:
            self._aborted = True
            # Cut a line that has gone quiet if possible, since gloo can lose a send that fails.
            lines = self._listeners, self._peers
            if self._turn.locked() and threading.main_thread().is_alive():
                cutter = threading.Timer(_QUIET_SECONDS, gloo_sockets.cut, lines)
                cutter.name, cutter.daemon = "nbdist-cut", True
                cutter.start()
                self._cutter = cutter
            else:
                gloo_sockets.cut(*lines)
            self._transfers.abort()

    def close(self) -> None:
        if self._cutter is not None:
            self._cutter.join()
        super().close()
        self._transfers.close()
        self._group = self.backend = self._device = None

    def _complete(self, call: Call) -> None:
        work, polls_left = stock.launch(self._group, call), _POLLS_AFTER_ABORT
        while polls_left:
            try:
                work.wait(_POLL)
                return
            except RuntimeError:
                if work.is_completed():
                    work.wait()
                    return
            polls_left -= self._aborted
        # If its socket closes just as gloo writes, gloo loses the send and waits for ever.
        # Freeing the group would wait for that too, so it is never freed.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self.backend))
        raise RuntimeError("gloo did not come back")

    def _compare(self, call: Call) -> None:
        digests = self._gather([call.digest])
        for peer, (digest,) in enumerate(digests):
            if digest != call.digest:
                raise CallsDiffer(peer)
        if call.splits is not None:
            size = self.context.size
            splits = self._gather([*call.splits[0], *call.splits[1]])
            for sender, receiver in itertools.product(range(size), repeat=2):
                if splits[sender][receiver] != splits[receiver][size + sender]:
                    raise CallsDiffer(receiver if sender == self.context.rank else sender)

    def _gather(self, numbers: list[int]) -> list[list[int]]:
        own = torch.tensor(numbers, device="cpu")
        everyones = own.new_empty(self.context.size, len(numbers))
        self._complete(Call("all_gather_single", [own], [everyones]))
        return everyones.tolist()

    def _guard(self, action: Callable[[], Any]) -> Any:
        if self._aborted:
            raise Aborted
        try:
            return action()
        except RuntimeError as error:
            text = str(error)
            if not (self._aborted or "gloo/transport" in text or "pair closure" in text):
                raise
        # Out here, so that no traceback keeps gloo's objects, and their threads, alive.
        if "Timed out" in text and not self._aborted:
            raise TimeoutError
        raise Aborted("a peer closed its connection")


def _network_device(one_host: bool) -> Any:
    gloo: Any = dist.ProcessGroupGloo
    if interfaces := os.environ.get("GLOO_SOCKET_IFNAME"):
        return gloo.create_device(interface=interfaces.split(",")[0])
    return gloo.create_device(hostname="127.0.0.1") if one_host else gloo.create_default_device()
