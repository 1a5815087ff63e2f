"""The real NCCL transport, over a backend that behaves like NCCL on the CPU.

Calls return at once and run in stream order. Nothing compares them: those that differ hang, or
give garbage where their sizes agree. An abort simply unblocks. Reading a value synchronises.
"""

import copy
import functools
import queue
import threading
import types
import zlib

import torch

from nbdist import frames
from nbdist.group.transports import choice, nccl
from nbdist.group.transports.base import Aborted, CallsDiffer
from nbdist.group.transports.gloo import GlooTransport

stream = queue.SimpleQueue()


def serve():
    while True:
        stream.get()()


def synchronize():
    reached = threading.Lock()
    reached.acquire()
    stream.put(reached.release)
    reached.acquire()


class Work:
    def __init__(self, backend, calls):
        self.backend = backend
        self.started = None
        stream.put(functools.partial(self._start, [_unchecked(call) for call in calls]))

    def _start(self, calls):
        try:
            self.started = [] if self.backend.aborted.is_set() else self.backend.start(calls)
        except Aborted:
            self.started = []

    def is_completed(self):
        if self.backend.aborted.is_set():
            return True
        return bool(self.started) and all(p.done() and not p.error for p in self.started)

    def wait(self):
        stream.put(self._block)

    def _block(self):
        try:
            for pending in self.started:
                pending.wait()
        except (Aborted, CallsDiffer):
            self.backend.aborted.wait()


def _unchecked(call):
    blind = copy.copy(call)
    name = "send" if call.name == "recv" else call.name
    blind.digest = zlib.crc32(f"{name} {[t.nbytes for t in call.inputs or call.outputs]}".encode())
    blind.on_gpu = False
    return blind


class Backend:
    def __init__(self, seat):
        self.gloo = GlooTransport(seat, one_host=True)
        self.aborted = threading.Event()
        self.batch = None

    def start(self, calls):
        return self.gloo.issue_batch(calls)

    def launch(self, call):
        return Work(self, [call]) if self.batch is None else self.batch.append(call)

    def abort(self):
        self.aborted.set()
        self.gloo.abort()

    def _start_coalescing(self, device):
        self.batch = []

    def _end_coalescing(self, device):
        batch, self.batch = self.batch, None
        return Work(self, batch)

    _group_start = _group_end = staticmethod(lambda: None)


class EarlyTransport(nccl.NcclTransport):
    def _make_backend(self):
        backend = Backend(self.seat)
        return backend, backend

    def mark(self):
        reached = threading.Event()
        stream.put(reached.set)
        return types.SimpleNamespace(query=reached.is_set, wait=lambda: None)

    def connect(self):
        self.backend.gloo.connect()
        super().connect()

    def close(self):
        if backend := self.backend:
            super().close()
            synchronize()
            backend.gloo.close()


def install():
    frames._LIBRARIES += (__file__,)
    frames.is_users.cache_clear()
    threading.Thread(target=serve, name="stream", daemon=True).start()
    nccl.stock = types.SimpleNamespace(launch=lambda backend, call: backend.launch(call))
    choice.open_transports = lambda seat, *_: iter([EarlyTransport(seat)])
    tolist = torch.Tensor.tolist

    def synchronised(tensor):
        if threading.current_thread() is threading.main_thread():
            synchronize()
        return tolist(tensor)

    torch.Tensor.tolist = synchronised
