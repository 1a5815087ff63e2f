"""Bytes to other processes on this host, with one copy and nothing left behind.

Linux lets a pipe refer to the sender's own pages, so each receiver copies straight out of them.
"""

import ctypes
import fcntl
import os
import select
import threading
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress

import numpy as np

from nbdist.protocol.tasks import Address

_CAPACITY_BYTES = 2**20  # The most that an ordinary user may ask for.
_CHECK_MILLISECONDS = 50
_SPLICE_F_NONBLOCK = 2
_libc = ctypes.CDLL(None)


class Feeder:
    """A thread that sends the same pieces down a pipe for each receiver, until it is closed.

    `on_sent` is called on that thread, with the bytes that the slowest pipe has taken.
    """

    def __init__(
        self, pieces: Sequence[memoryview], receivers: int, on_sent: Callable[[int], None]
    ) -> None:
        self.addresses: list[Address] = []
        self._pieces = pieces  # A pipe keeps their pages, but not their contents.
        self._left: dict[int, deque[memoryview]] = {}
        self._on_sent = on_sent
        self._closed = False
        with ExitStack() as descriptors:
            for _ in range(receivers):
                outlet, inlet = os.pipe()
                descriptors.callback(os.close, outlet)
                descriptors.callback(os.close, inlet)
                os.set_blocking(inlet, False)
                with suppress(OSError):  # A smaller pipe is only slower.
                    fcntl.fcntl(inlet, fcntl.F_SETPIPE_SZ, _CAPACITY_BYTES)
                self.addresses.append(Address(os.getpid(), outlet, os.fstat(outlet).st_ino))
                self._left[inlet] = deque(pieces)
            Reader(self.addresses[0]).close()  # Fails here if /proc does not offer it.
            self._thread = threading.Thread(target=self._feed, name="nbdist-feeder", daemon=True)
            self._descriptors = descriptors.pop_all()
        self._thread.start()

    def close(self) -> None:
        self._closed = True
        self._thread.join()
        self._descriptors.close()
        self._pieces, self._left = (), {}

    def _feed(self) -> None:
        poller, sent = select.poll(), dict.fromkeys(self._left, 0)
        for inlet in self._left:
            poller.register(inlet, select.POLLOUT)
        try:
            while any(self._left.values()) and not self._closed:
                for inlet, _ in poller.poll(_CHECK_MILLISECONDS):
                    pieces = self._left[inlet]
                    count = _lend(inlet, pieces[0])
                    sent[inlet] += count
                    if rest := pieces.popleft()[count:]:
                        pieces.appendleft(rest)
                    elif not pieces:
                        poller.unregister(inlet)
                self._on_sent(min(sent.values()))
        except BaseException:
            self._descriptors.close()  # So that no receiver waits for ever.
            raise


def _lend(inlet: int, piece: memoryview) -> int:
    span = (ctypes.c_size_t * 2)(np.frombuffer(piece, np.uint8).ctypes.data, len(piece))
    count = _libc.vmsplice(inlet, span, ctypes.c_size_t(1), _SPLICE_F_NONBLOCK)
    if count >= 0:
        return count
    with suppress(BlockingIOError):
        return os.write(inlet, piece)  # Some sandboxes forbid vmsplice.
    return 0


class Reader:
    """The receiving end of a Feeder's pipe, for one thread."""

    def __init__(self, address: Address) -> None:
        self._path, self._inode = f"/proc/{address.pid}/fd/{address.descriptor}", address.inode
        self._gone = f"Process {address.pid} no longer offers the data it sent. Send it again."
        self._check_offered()
        self._outlet = os.open(self._path, os.O_RDONLY | os.O_NONBLOCK)
        os.set_blocking(self._outlet, True)

    def fill(self, target: memoryview) -> None:
        while target:
            if not (count := os.readv(self._outlet, [target])):
                raise FileNotFoundError(self._gone)
            target = target[count:]

    def close(self) -> None:
        try:
            self._check_offered()  # Or the last pages may have been put to other use.
        finally:
            os.close(self._outlet)

    def _check_offered(self) -> None:
        """A closed descriptor's number soon belongs to another file."""
        with suppress(FileNotFoundError, ProcessLookupError, PermissionError):
            if os.readlink(self._path) == f"pipe:[{self._inode}]":
                return
        raise FileNotFoundError(self._gone)
