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
from contextlib import contextmanager, nullcontext, suppress
from queue import Empty, Queue
from typing import Any, Protocol

import torch
import zmq

from nbdist.frames import of_all_threads, site_of
from nbdist.group import device_waits
from nbdist.group.dispatch import Released
from nbdist.protocol import channel, control, debugging, tasks
from nbdist.protocol.control import Stack
from nbdist.protocol.reports import Ending, Report
from nbdist.protocol.work import Frames
from nbdist.rank.debugging.debugger import Debugger
from nbdist.rank.halt import SafePoints
from nbdist.rank.inbox import Inbox
from nbdist.rank.interrupts import Interrupts
from nbdist.rank.recovery.healing import Recovery
from nbdist.rank.termination import Termination

_BUSY_SECONDS, _IDLE_SECONDS = 0.1, 0.5
_NUDGE_SECONDS = 0.005
_CHECK_SECONDS = 0.02


class Subject(Protocol):
    """What the link needs of the rank that it speaks for."""

    order: control.Spawn
    debugger: Debugger
    device: torch.device
    ending: Ending | None
    inbox: Inbox
    interrupts: Interrupts
    recovery: Recovery
    safe_points: SafePoints
    termination: Termination

    def report(self, in_passing: bool = False) -> Report: ...


class Link:
    """A rank's end of the control channel. Its own thread owns the socket.

    Any thread may `ask`, `tell` or `wake`.
    """

    def __init__(self, rank: Subject, url: str, key: str) -> None:
        self.probe = 0
        self.answers: Queue[control.Answer] = Queue()
        self._rank = rank
        self._last: Report | None = None
        self._outbox = channel.Outbox()
        self._tickets = itertools.count()
        self._asked: dict[int, Callable[[object], None]] = {}  # What takes each reply.
        self._socket = channel.connect(url, key, rank.order.engine)

    def start(self) -> None:
        threading.Thread(target=self._serve, name="nbdist-link", daemon=True).start()

    def wake(self) -> None:
        """Have reports sent more often, since a task has begun."""
        self._outbox.put(None)

    def tell(self, message: control.FromRank) -> None:
        self._outbox.put(message)

    def ask(
        self, question: control.StoreCall | control.GetTime, seconds: float | None = None
    ) -> Any:
        """Put a question to the coordinator. An abort or an interrupt ends the wait."""
        ticket, deadline = next(self._tickets), time.monotonic() + (seconds or float("inf"))
        replies: Queue[object] = Queue()
        self._asked[ticket] = replies.put
        self.tell(control.Ask(ticket, question))
        try:
            while time.monotonic() < deadline:
                with suppress(Empty):
                    return replies.get(timeout=_CHECK_SECONDS)
                match question:
                    case control.StoreCall("get", ([str(key), *_],)):
                        if self._rank.recovery.gives_up_waiting(key):
                            raise Released("A wait for the store was abandoned.")
                if self._rank.interrupts.take():
                    raise KeyboardInterrupt
            raise TimeoutError
        finally:
            del self._asked[ticket]

    @contextmanager
    def meet(self, key: Hashable, size: int) -> Iterator[threading.Event]:
        """Give an event that is set if `size` ranks come with this key before the block ends."""
        ticket, met = next(self._tickets), threading.Event()
        self._asked[ticket] = lambda _: met.set()
        self.tell(control.Ask(ticket, control.Meet(key, size)))
        try:
            yield met
        finally:
            del self._asked[ticket]

    def _serve(self) -> None:
        try:
            on_gpu = self._rank.device.type == "cuda"
            with device_waits.without_garbage_on_this_thread() if on_gpu else nullcontext():
                self._loop()
        except BaseException:  # Without its link a rank would only hang, so it dies aloud.
            os.write(2, traceback.format_exc().encode())
            os._exit(1)

    def _loop(self) -> None:
        poller = zmq.Poller()
        poller.register(self._socket, zmq.POLLIN)
        poller.register(self._outbox.fd, zmq.POLLIN)
        termination = self._rank.termination
        poller.register(termination.fd, zmq.POLLIN)
        channel.send(self._socket, control.Hello(os.getpid()))
        reported = 0.0
        while True:
            period = _BUSY_SECONDS if self._rank.ending is None else _IDLE_SECONDS
            # On the clock's beat, so that all ranks' reports show the same moment.
            now = time.time()
            if now // period != reported // period:
                reported = now
                self._report(in_passing=True)
            wait = _NUDGE_SECONDS if self._rank.interrupts.nudge() else period - now % period
            ready = dict(poller.poll(int(wait * 1000) + 1))
            if termination.fd in ready and termination.hear():
                self._report()  # Whether it has trained, and has a handler.
                channel.send(self._socket, control.Signalled())
            termination.end_if_due()
            if self._outbox.fd in ready:
                for message in filter(None, self._outbox.take()):
                    channel.send(self._socket, message)
            self._receive()
            self._rank.recovery.note_listening()

    def _receive(self) -> None:
        for head, *frames in channel.arrivals(self._socket, copy=False):
            self._obey(pickle.loads(head), [frame.buffer for frame in frames])

    def _report(self, briefly: bool = False, in_passing: bool = False) -> None:
        """Send a report, or `briefly` only that nothing has changed.

        Reading whole reports is most of what a verdict on a thousand ranks costs.
        """
        try:
            report, last = self._rank.report(in_passing), self._last
        except (OSError, MemoryError):  # The cell has met a limit, and may yet give some back.
            return
        if briefly and last is not None and report.diagnosed_alike(last):
            channel.send(self._socket, control.Unchanged(report.probe, last.serial))
        else:
            self._last = report
            channel.send(self._socket, report)

    def _obey(self, message: control.ToRank, frames: Frames) -> None:
        rank = self._rank
        match message:
            case tasks.Task(_, work):
                if isinstance(work, tasks.Resume):
                    rank.safe_points.resume()
                rank.inbox.put(message, frames)
            case control.Probe(number):
                self.probe = number
                self._report(briefly=True)
            case control.Release() | control.AskMembers():
                rank.recovery.obey(message)
            case control.Abort():
                rank.recovery.obey(message)
                self._report()  # What else it takes down, the coordinator must hear soon.
            case control.Hold():
                if message.then == "stop":
                    rank.debugger.give_way(at_once=False)
                channel.send(self._socket, rank.safe_points.hold(message))
            case control.HaltAt() | control.Decision() | control.Interrupt():
                rank.safe_points.obey(message)
                if isinstance(message, control.Interrupt):
                    rank.debugger.give_way(at_once=True)
            case debugging.Debug():
                rank.debugger.obey(message)
            case control.Ask(ticket, debugging.Command() as command):
                rank.debugger.ask(command, lambda answer: self.tell(control.Reply(ticket, answer)))
            case control.PassOn(number):
                rank.termination.pass_on(number)
            case control.Leave():
                rank.termination.end_if_due(now=True)
            case control.Answer():
                self.answers.put(message)
            case control.Reply(ticket, value) if take := self._asked.get(ticket):
                take(value)
            case control.Ask(ticket, control.GetStack()):
                channel.send(self._socket, control.Reply(ticket, _stack()))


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
