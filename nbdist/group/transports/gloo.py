"""CPU tensors across hosts, and any tensor where nothing faster is at hand.

Gloo ends the process when sizes differ, so every call first exchanges its digest.
"""

import itertools
import json
import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from nbdist.group import torch_internals
from nbdist.group.calls import ANY_SOURCE, Call
from nbdist.group.transports import gloo_collectives, gloo_sockets, stock
from nbdist.group.transports.base import FOREVER, Aborted, CallsDiffer, Outcome, Pending, Seat
from nbdist.group.transports.lane import LaneTransport

_CONNECT_TIMEOUT = timedelta(seconds=60)
_ABORT_POLL_SECONDS = 0.02
_PRIVATE_TAGS = 2**30  # Users' tags lie below.
_MOST_OPEN_TRANSFERS = 4096


class GlooTransport(LaneTransport):
    name = "gloo"

    def __init__(self, seat: Seat, one_host: bool) -> None:
        super().__init__(seat)
        self.backend: Any = None
        self._group: Any = None
        self._aborted = False
        self._tickets = itertools.count()
        # Gloo reports a transfer's end only to a thread that waits for it.
        self._waiters = ThreadPoolExecutor(_MOST_OPEN_TRANSFERS, "nbdist-transfer")
        self._to_self: dict[tuple[str, int], list[tuple[Call, Outcome]]] = {}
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
            copy_back = _stage(call)
            gloo_collectives.run(self._group, call, self.seat.rank, self.seat.size)
            copy_back()

        self._guard(checked)

    def post(self, call: Call) -> Pending:
        outcome = Outcome(self.seat.device if call.on_gpu else None)
        if call.root == self.seat.rank:
            self._loop_back(call, outcome)
            return outcome
        # The header goes from this thread, so that transfers match in the order issued. It names
        # a private tag, on which the receiver answers and the data follows.
        header = torch.tensor([call.digest, _PRIVATE_TAGS + next(self._tickets) % _PRIVATE_TAGS])
        greeting = self._guard(lambda: self._greet(call, header))

        def finish() -> None:
            try:
                self._guard(lambda: self._transfer(call, header, greeting, outcome))
            except BaseException as error:
                outcome.finish(error)
            else:
                outcome.finish()

        self._waiters.submit(finish)
        return outcome

    def abort(self) -> None:
        if not self._aborted:
            self._aborted = True
            gloo_sockets.cut(self._own_ports, self._peer_ports)
            for waiting in list(self._to_self.values()):
                for _, outcome in waiting:
                    outcome.finish(Aborted())

    def close(self) -> None:
        super().close()
        self._waiters.shutdown()
        self._to_self.clear()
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

    def _greet(self, call: Call, header: torch.Tensor) -> dist.Work:
        if call.name == "send":
            return self._group.send([header], call.root, call.tag)
        if call.root == ANY_SOURCE:
            return self._group.recv_anysource([header], call.tag)
        return self._group.recv([header], call.root, call.tag)

    def _transfer(self, call: Call, header: torch.Tensor, greeting: Any, outcome: Outcome) -> None:
        if call.root == ANY_SOURCE:
            self._await_any(greeting)
        else:
            greeting.wait()
        peer = outcome.source = greeting._source_rank() if call.root == ANY_SOURCE else call.root
        digest, tag = header.tolist()
        answer = header.new_tensor([call.digest])
        (self._group.recv if call.name == "send" else self._group.send)([answer], peer, tag).wait()
        if answer.item() != digest:
            raise CallsDiffer(peer)
        write_back = call.make_plain()
        copy_back = _stage(call)
        if call.nbytes:
            data = Call(call.name, call.inputs, call.outputs, "", peer)
            data.tag = tag
            stock.launch(self._group, data).wait()
        copy_back()
        write_back()

    def _await_any(self, greeting: dist.Work) -> None:
        greeting.wait()

    def _loop_back(self, call: Call, outcome: Outcome) -> None:
        """Gloo has no connection from a rank to itself."""
        waiting = self._to_self.get(("recv" if call.name == "send" else "send", call.tag))
        if not waiting:
            self._to_self.setdefault((call.name, call.tag), []).append((call, outcome))
            return
        other, others_outcome = waiting.pop(0)
        error = None if other.digest == call.digest else CallsDiffer(self.seat.rank)
        if error is None:
            (target,), (source,) = call.outputs + other.outputs, call.inputs + other.inputs
            target.data.copy_(source.reshape(target.shape))
        for finished in (outcome, others_outcome):
            finished.source = self.seat.rank
            finished.finish(error)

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


def _stage(call: Call) -> Callable[[], None]:
    """Swap a call's CUDA tensors for CPU copies. The result copies the outputs back."""
    if not call.on_gpu:
        return lambda: None
    originals, in_place = call.outputs, call.inputs is call.outputs
    copies = call.outputs = [tensor.detach().cpu() for tensor in originals]
    call.inputs = copies if in_place else [tensor.detach().cpu() for tensor in call.inputs]

    def copy_back() -> None:
        for original, copy in zip(originals, copies, strict=True):
            original.detach().copy_(copy)
        torch.cuda.current_stream().synchronize()

    return copy_back
