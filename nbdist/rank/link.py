"""The thread that keeps a rank in touch while its main thread is busy.

It obeys aborts, so it never calls CUDA or frees a tensor: either can wait for a stuck kernel.
"""

import itertools
import os
import pickle
import threading
import time
import traceback
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, nullcontext
from queue import Empty, Queue
from typing import Any, Protocol

import torch
import zmq

from nbdist.frames import of_all_threads, site_of
from nbdist.group import device_waits
from nbdist.group.dispatch import Released
from nbdist.protocol import channel
from nbdist.protocol.control import (
    Abort,
    Answer,
    Ask,
    AskMembers,
    Decision,
    Hello,
    Hold,
    Interrupt,
    PauseAt,
    Probe,
    Release,
    Reply,
    Spawn,
    Stack,
    StopAt,
    Unchanged,
    Visit,
)
from nbdist.protocol.reports import Ending, Report
from nbdist.protocol.tasks import Resume
from nbdist.rank.checkpoint.manager import CheckpointManager
from nbdist.rank.halt import SafePoints
from nbdist.rank.interrupts import Interrupts
from nbdist.rank.recovery.healing import Recovery

_BUSY_SECONDS, _IDLE_SECONDS = 0.1, 0.5
_NUDGE_SECONDS = 0.005
_CHECK_SECONDS = 0.02


class Subject(Protocol):
    """What the reporter needs of the `Rank` that it speaks for."""

    order: Spawn
    device: torch.device
    ending: Ending | None
    interrupts: Interrupts
    checkpoints: CheckpointManager
    recovery: Recovery
    safe_points: SafePoints

    def report(self, in_passing: bool = False) -> Report: ...


class Link:
    """Its own thread owns the control channel's socket. Any thread may `ask`, `tell` or `wake`."""

    def __init__(self, rank: Subject, url: str, key: str) -> None:
        self.probe = 0
        self.answers: Queue[Answer] = Queue()
        self.visits: Queue[Visit] = Queue()
        self._rank = rank
        self._last: Report | None = None
        self._outbox = channel.Outbox()
        self._tickets = itertools.count()
        self._asked: dict[int, Callable[[Any], None]] = {}  # What takes each reply.
        self._socket = channel.connect(url, key, rank.order.engine)

    def start(self) -> None:
        threading.Thread(target=self._serve, name="nbdist-reporter", daemon=True).start()

    def wake(self) -> None:
        """A task has begun, so reports are due more often."""
        self._outbox.put(None)

    def tell(self, message: Any) -> None:
        self._outbox.put(message)

    def ask(self, what: str, *args: Any, seconds: float | None = None) -> Any:
        """Put a question to the coordinator. An abort or an interrupt ends the wait."""
        ticket, deadline = next(self._tickets), time.monotonic() + (seconds or float("inf"))
        replies: Queue[Any] = Queue()
        self._asked[ticket] = replies.put
        self._outbox.put(Ask(ticket, what, args))
        try:
            while time.monotonic() < deadline:
                try:
                    return replies.get(timeout=_CHECK_SECONDS)
                except Empty:
                    if (
                        what == "get"
                        and args[0]
                        and self._rank.recovery.gives_up_waiting(args[0][0])
                    ):
                        raise Released("A wait for the store was abandoned.") from None
                    if self._rank.interrupts.take():
                        raise KeyboardInterrupt from None
            raise TimeoutError
        finally:
            del self._asked[ticket]

    @contextmanager
    def meet(self, key: Hashable, size: int) -> Iterator[threading.Event]:
        """Gives an event that is set if `size` ranks come with this key before the block ends."""
        ticket, met = next(self._tickets), threading.Event()
        self._asked[ticket] = lambda _: met.set()
        self._outbox.put(Ask(ticket, "meet", (key, size)))
        try:
            yield met
        finally:
            del self._asked[ticket]

    def _serve(self) -> None:
        try:
            on_gpu = self._rank.device.type == "cuda"
            with device_waits.without_garbage_on_this_thread() if on_gpu else nullcontext():
                self._loop()
        except BaseException:  # Without its reporter a rank would only hang, so it dies aloud.
            os.write(2, traceback.format_exc().encode())
            os._exit(1)

    def _loop(self) -> None:
        poller = zmq.Poller()
        poller.register(self._socket, zmq.POLLIN)
        poller.register(self._outbox.fd, zmq.POLLIN)
        channel.send(self._socket, Hello(os.getpid()))
        reported = 0.0
        while True:
            period = _BUSY_SECONDS if self._rank.ending is None else _IDLE_SECONDS
            # On the clock's beat, so that all ranks' reports show the same moment.
            now = time.time()
            if now // period != reported // period:
                reported = now
                self._report(in_passing=True)
            wait = _NUDGE_SECONDS if self._rank.interrupts.nudge() else period - now % period
            if self._outbox.fd in dict(poller.poll(int(wait * 1000) + 1)):
                for message in filter(None, self._outbox.take()):
                    channel.send(self._socket, message)
            for (frame,) in channel.arrivals(self._socket):
                self._obey(pickle.loads(frame))
            self._rank.recovery.note_listening()

    def _report(self, briefly: bool = False, in_passing: bool = False) -> None:
        """Reading whole reports is most of what a verdict on a thousand ranks costs."""
        try:
            report, last = self._rank.report(in_passing), self._last
        except (OSError, MemoryError):  # The cell has met a limit, and may yet give some back.
            return
        if briefly and last is not None and report.diagnosed_alike(last):
            channel.send(self._socket, Unchanged(report.probe, last.serial))
        else:
            self._last = report
            channel.send(self._socket, report)

    def _obey(self, message: Any) -> None:
        match message:
            case Probe(number):
                self.probe = number
                self._report(briefly=True)
            case Release() | AskMembers():
                self._rank.recovery.obey(message)
            case Abort():
                self._rank.recovery.obey(message)
                self._report()  # What else it takes down, the coordinator must hear soon.
            case Hold(task, pause):
                channel.send(self._socket, self._rank.safe_points.hold(task, pause))
            case StopAt() | PauseAt() | Decision() | Interrupt():
                self._rank.safe_points.obey(message)
            case Visit(task):
                if isinstance(task.work, Resume):
                    self._rank.safe_points.resuming = task.id
                self.visits.put(message)
            case Answer():
                self.answers.put(message)
            case Reply(ticket, value) if take := self._asked.get(ticket):
                take(value)
            case Ask(ticket, "stack"):
                channel.send(self._socket, Reply(ticket, _stack()))
            case Ask(ticket, "disk", (stage,)):
                self._rank.checkpoints.on_disk(stage, lambda value: self.tell(Reply(ticket, value)))


def _stack() -> Stack:
    with of_all_threads() as frames:
        walks = {
            ident: [(each.f_code, line) for each, line in traceback.walk_stack(frame)]
            for ident, frame in frames.items()
        }
    return Stack(
        {
            "main" if thread is threading.main_thread() else thread.name: [
                site_of(code, line) for code, line in reversed(walks[thread.ident])
            ]
            for thread in threading.enumerate()
            if thread.ident in walks
        }
    )
