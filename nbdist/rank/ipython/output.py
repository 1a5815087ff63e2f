"""Collects what a rank prints and displays, in order, each piece marked with its cell."""

import codecs
import ctypes
import io
import os
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from time import perf_counter
from typing import Any

from nbdist.group.torch_internals import not_compiled
from nbdist.protocol.tasks import Cleared, Displayed, Printed
from nbdist.protocol.timestamps import Timestamp
from nbdist.rank.inspect.reprs import CUT, ShortenedReprs
from nbdist.rank.ipython.output_widgets import OutputWidgets
from nbdist.rank.ipython.timestamps import Timestamps
from nbdist.rank.tracebacks import escaped

_BATCH_SECONDS = 0.01
_BUSY_POLL_SECONDS, _IDLE_POLL_SECONDS = 0.03, 0.5
_BURST_SECONDS = 0.0002
_MAX_QUEUED = 50_000
_MAX_OWNED = 10_000
_LINE_BUFFERED = 1

_cell: ContextVar[int] = ContextVar("nbdist_cell", default=0)
_Write = tuple[
    int, str, Timestamp, str
]  # Its task, and last the digest of any tensors that it cuts.


class Output:
    """C code and child processes write to a file, not a pipe, which could fill and block them."""

    def __init__(self, log: Path, take_interrupt: Callable[[], bool]) -> None:
        self.widgets = OutputWidgets()
        self.timestamps = Timestamps()
        self.busy = False
        self.metrics: Callable[[], Any] = lambda: None  # Gives what has been logged meanwhile.
        self._take_interrupt = take_interrupt
        self._task = 0
        self._queue: deque[_Write] = deque()
        self._reprs = ShortenedReprs()
        self._owners: dict[str, int] = {}  # The task that made each widget and named display.
        self._sending = threading.RLock()
        self._wake = threading.Event()
        self._written_at = 0.0
        self._forked = False
        self._log = os.open(log, os.O_RDONLY)
        self._offset = 0
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def capture(self, publish: Callable[[Any], None]) -> None:
        self._publish = publish
        self._offset = os.fstat(self._log).st_size
        sys.stdout, sys.stderr = _Stream(self, 1), _Stream(self, 2)
        os.register_at_fork(after_in_child=lambda: setattr(self, "_forked", True))
        _line_buffer_c_output()
        self._reprs.watch()
        threading.Thread(target=self._pump, name="nbdist-output", daemon=True).start()
        self._tie_threads_to_their_cell()

    def begin(self, task: int) -> None:
        self._read_log()
        self.timestamps.begin()
        self._task, self.busy = task, True
        _cell.set(task)
        self._wake.set()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Afterwards output belongs to the paused cell again."""
        task = self._task
        with self.timestamps.paused():
            yield
            self.begin(task)

    def write(self, text: str, fd: int) -> None:
        if self._forked:
            os.write(fd, text.encode(errors="replace"))
            return
        if self._take_interrupt():
            raise KeyboardInterrupt
        if self.widgets.capturing and self.widgets.write(text, fd):
            return
        now = perf_counter()
        if now - self._written_at > _BURST_SECONDS:
            self._read_log()
        self._written_at = now
        digest = self._reprs.digest(text) if CUT in text else ""
        self._queue.append((_cell.get() or self._task, text, self.timestamps.now(), digest))
        if not self._wake.is_set():
            self._wake.set()
        elif len(self._queue) > _MAX_QUEUED:
            self.flush()

    def display(self, kind: str, content: dict[str, Any]) -> None:
        if self._forked or (self.widgets.capturing and self.widgets.display(kind, content)):
            return
        task = _cell.get() or self._task
        message: Cleared | Displayed
        if kind == "clear_output":
            message = Cleared(task, content["wait"])
        else:
            name = content.get("transient", {}).get("display_id")
            update = kind == "update_display_data"
            data = {k: escaped(v) if type(v) is str else v for k, v in content["data"].items()}
            if update:
                task = self._owners.get(name, task)
            elif name is not None:
                self.own(name)
            message = Displayed(
                task, data, content["metadata"], name, update, self.timestamps.now()
            )
        self.send(message)

    def own(self, name: str) -> None:
        """What comes later of this widget or display belongs to the cell that runs now."""
        with self._sending:
            self._owners[name] = _cell.get() or self._task
            if len(self._owners) > _MAX_OWNED:
                del self._owners[next(iter(self._owners))]

    @contextmanager
    def in_cell_of(self, name: str) -> Iterator[None]:
        token = _cell.set(self._owners.get(name, self._task))
        try:
            yield
        finally:
            _cell.reset(token)

    def send(self, message: Any) -> None:
        with self._sending:
            self.flush()
            self._publish(message)

    def flush(self) -> None:
        with self._sending:
            self._read_log()
            if (logged := self.metrics()) is not None:
                self._publish(logged)
            taken = [self._queue.popleft() for _ in range(len(self._queue))]
            if taken:
                self.timestamps.settle()
            for task, writes in groupby(taken, itemgetter(0)):
                self._publish(_printed(task, writes))

    def _pump(self) -> None:
        self._publish(Printed(-1, []))  # A thread's first message opens a socket, so do that now.
        while True:
            if self._wake.wait(_BUSY_POLL_SECONDS if self.busy else _IDLE_POLL_SECONDS):
                time.sleep(_BATCH_SECONDS)
                self._wake.clear()
            self.flush()

    def _read_log(self) -> None:
        with self._sending:
            size = os.fstat(self._log).st_size
            if size < self._offset:  # Opening /dev/stdout for writing empties the file.
                self._offset = 0
            if size > self._offset:
                data = os.pread(self._log, size - self._offset, self._offset)
                self._offset += len(data)
                lines = self._decoder.decode(data).splitlines(keepends=True)
                self._queue.extend((self._task, line, self.timestamps.now(), "") for line in lines)

    def _tie_threads_to_their_cell(self) -> None:
        start = threading.Thread.start

        def start_in_cell(thread: threading.Thread) -> None:
            task, run = _cell.get(), thread.run

            def run_in_cell() -> None:
                del thread.run  # A cycle, which would keep the thread's arguments alive.
                _cell.set(task)
                run()

            if not thread.name.startswith("nbdist-") and thread.ident is None:
                thread.run = run_in_cell  # type: ignore[method-assign]
            start(thread)

        threading.Thread.start = start_in_cell  # type: ignore[method-assign,assignment]


def _printed(task: int, writes: Iterable[_Write]) -> Printed:
    """Join writes up to each that ends a line."""
    prints: list[str] = []
    digests: dict[int, str] = {}
    timestamps, unfinished = [], ""
    for _, text, timestamp, digest in writes:
        if digest:
            digests[len(prints)] = digests.get(len(prints), "") + digest
        if text[-1] == "\n":
            prints.append(unfinished + text)
            timestamps.append(timestamp)
            unfinished = ""
        else:
            unfinished += text
    if unfinished:
        prints.append(unfinished)
        timestamps.append(timestamp)
    return Printed(task, prints, timestamps, digests)


def _line_buffer_c_output() -> None:
    with suppress(ValueError, OSError):
        libc = ctypes.CDLL(None)
        stdout = ctypes.c_void_p.in_dll(libc, "stdout" if sys.platform == "linux" else "__stdoutp")
        libc.setvbuf(stdout, None, _LINE_BUFFERED, 0)


@not_compiled
class _Stream(io.TextIOBase):
    encoding = "utf-8"
    errors = "backslashreplace"
    mode = "w"
    line_buffering = write_through = True

    def __init__(self, output: Output, fd: int) -> None:
        self._output = output
        self._fd = fd
        self._buffer = self.detach()
        self.name = "<stdout>" if fd == 1 else "<stderr>"

    @property
    def buffer(self) -> Any:
        if self._buffer.closed:  # A script's own TextIOWrapper closes it when that is collected.
            self._buffer = self.detach()
        return self._buffer

    def detach(self) -> Any:
        return open(self._fd, "wb", buffering=0, closefd=False)

    def reconfigure(self, **settings: Any) -> None:
        """It takes any text and holds none back, so no setting would change anything."""

    def write(self, text: str) -> int:
        if not isinstance(text, str):
            raise TypeError(f"write() argument must be str, not {type(text).__name__}")
        if text:
            self._output.write(escaped(str.__str__(text)), self._fd)
        return len(text)

    def fileno(self) -> int:
        return self._fd

    def writable(self) -> bool:
        return True

    def close(self) -> None:
        """Later cells still need it."""
