"""CPU tensors across hosts, and any tensor where nothing faster is at hand.

Gloo ends the process when sizes differ, so every call first exchanges its digest.
"""

import itertools
import json
import os
import threading
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from nbdist.group import torch_internals
from nbdist.group.calls import Call
from nbdist.group.transports import gloo_collectives, gloo_sockets, stock
from nbdist.group.transports.base import FOREVER, Aborted, CallsDiffer, Outcome, Pending, Seat
from nbdist.group.transports.gloo_transfers import Transfers
from nbdist.group.transports.lane import LaneTransport

_CONNECT_TIMEOUT = timedelta(seconds=60)
_ABORT_POLL_SECONDS = 0.02


class GlooTransport(LaneTransport):
    name = "gloo"

    def __init__(self, seat: Seat, one_host: bool) -> None:
        super().__init__(seat)
        self.backend: Any = None
        self._group: Any = None
        self._aborted = False
        self._transfers = Transfers(seat, lambda: self._group, self._guard)
        before = gloo_sockets.listening_ports()
        self._device = _network_device(one_host)
        self._own_ports = gloo_sockets.listening_ports() - before
        self._peer_ports: set[int] = set()

    def connect(self) -> None:
        seat = self.seat
        seat.store.set(f"ports{seat.rank}", json.dumps(list(self._own_ports)))
        ports = seat.store.multi_get([f"ports{rank}" for rank in range(seat.size)])
        self._peer_ports = {port for some in ports for port in json.loads(some)}
        # Nothing releases gloo from awaiting a peer that died just now, so leave it a thread.
        built = Outcome()

        def build(device: Any) -> None:
            try:
                backend = torch_internals.gloo_backend(
                    seat.store, seat.rank, seat.size, device, _CONNECT_TIMEOUT
                )
                backend.set_timeout(timedelta(seconds=seat.timeout) if seat.timeout else FOREVER)
                if not self._aborted:
                    self._group = torch_internals.stock_group(seat.store, backend, "gloo", "cpu")
                    self.backend = backend
                built.finish()
            except BaseException as error:
                built.finish(Aborted(str(error)))

        threading.Thread(target=build, args=[self._device], name="nbdist-gloo", daemon=True).start()
        while not self._aborted:
            try:
                return built.wait(_ABORT_POLL_SECONDS)
            except TimeoutError:
                continue
        raise Aborted

    def issue(self, call: Call, blocking: bool) -> Pending | None:
        if call.on_gpu:  # Other threads read the tensors, on other streams.
            torch.cuda.current_stream(self.seat.device).synchronize()
        return super().issue(call, blocking)

    def execute(self, call: Call) -> None:
        def checked() -> None:
            self._compare(call)
            copy_back = gloo_collectives.stage(call)
            gloo_collectives.run(self._group, call, self.seat.rank, self.seat.size)
            copy_back()

        self._guard(checked)

    def post(self, call: Call) -> Pending:
        return self._transfers.post(call)

    def abort(self) -> None:
        if not self._aborted:
            self._aborted = True
            gloo_sockets.cut(self._own_ports, self._peer_ports)
            self._transfers.abort()

    def close(self) -> None:
        super().close()
        self._transfers.close()
        self._group = self.backend = self._device = None

    def _compare(self, call: Call) -> None:
        digests = self._gather([call.digest])
        for peer, (digest,) in enumerate(digests):
            if digest != call.digest:
                raise CallsDiffer(peer)
        if call.splits is not None:
            size = self.seat.size
            splits = self._gather([*call.splits[0], *call.splits[1]])
            for sender, receiver in itertools.product(range(size), repeat=2):
                if splits[sender][receiver] != splits[receiver][size + sender]:
                    raise CallsDiffer(receiver if sender == self.seat.rank else sender)

    def _gather(self, numbers: list[int]) -> list[list[int]]:
        own = torch.tensor(numbers, device="cpu")
        everyones = own.new_empty(self.seat.size, len(numbers))
        stock.launch(self._group, Call("all_gather_single", [own], [everyones])).wait()
        return everyones.tolist()

    def _guard(self, action: Callable[[], Any]) -> Any:
        if self._aborted:
            raise Aborted
        try:
            return action()
        except RuntimeError as error:
            text = str(error)
            if "Timed out" in text and not self._aborted:
                raise TimeoutError from None
            if self._aborted or "gloo/transport" in text or "pair closure" in text:
                raise Aborted("a peer closed its connection") from None
            raise


def _network_device(one_host: bool) -> Any:
    gloo: Any = dist.ProcessGroupGloo
    if interfaces := os.environ.get("GLOO_SOCKET_IFNAME"):
        return gloo.create_device(interface=interfaces.split(",")[0])
    return gloo.create_device(hostname="127.0.0.1") if one_host else gloo.create_default_device()
