"""The record of a rank's calls: which it has made, which are open, and which it waits for.

Callers write it on every collective, so that path takes no lock. A reader may therefore see a
torn state, which is harmless: a verdict needs two readings with the same `progress`.
extension/bindings/ledger.cpp writes planned calls here too, and must stay in step with this.
"""

import sys
import threading
from collections import deque
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from itertools import takewhile
from threading import get_ident
from time import perf_counter
from typing import Any

from nbdist.frames import is_users, of_all_threads
from nbdist.group.calls import TRANSFERS, Call
from nbdist.group.records import GroupLog, Record, read_log
from nbdist.group.transports.base import Pending, TransportThread
from nbdist.protocol.reports import GroupReport

HISTORY = 4096
_RETIRED_LOGS = 32
_OWN_FRAMES = 3  # The fewest between `begin` and a line of the user's. Skipping them saves time.
_STARTED_OUTSIDE_PYTHON = threading._DummyThread
_MASK = 2**63 - 1
_MULTIPLIER = 1_000_003

current_label: ContextVar[str] = ContextVar("nbdist_label", default="")


class label:
    """Shows the calls made inside it under `name`. The outermost label wins."""

    __slots__ = ("_name", "_token")  # A generator would cost as much as a small call.

    def __init__(self, name: str) -> None:
        self._name = name

    def __enter__(self) -> None:
        self._token = current_label.set(current_label.get() or self._name)

    def __exit__(self, *exception: object) -> None:
        current_label.reset(self._token)


def _allow(record: Record) -> None:
    """A guard that only closes the fast path."""


class Ledger:
    """The calls of all this rank's groups. Their callers write it, and any thread may read it.

    `progress` changes with every change that a diagnosis could depend on.
    """

    __slots__ = (
        "__dict__", "bytes_moved", "calls", "guards", "history", "open", "polls", "progress",
        "sweep_at",
    )  # fmt: skip

    def __init__(self) -> None:
        self.logs: dict[str, GroupLog] = {}
        self.open: dict[int, Record] = {}
        self.history: deque[Record] = deque(maxlen=HISTORY)
        self.earlier: deque[Record] = deque()  # The history of a cell that has just ended.
        self.calls = 0
        self.bytes_moved = 0
        self.progress = 0
        self.callers: set[threading.Thread] = set()
        self.guards: list[Callable[[Record], None]] = []  # Each may refuse a new call, by raising.
        self.observer: Callable[[Call, Record], None] | None = None
        self.device_waits = 0
        self.gpu_failed = False  # So no call that returned early will ever run.
        # Closed on a thread that must not free CUDA memory, and left for a caller to drop.
        self.spent: list[Pending] = []
        self._waits_for_device = False
        self._main = threading.main_thread().ident
        self._closing = threading.RLock()
        self.polls = 0  # Under way. Meanwhile the extension closes no call that they might.
        self.sweep_at = 64

    def begin(self, log: GroupLog, call: Call, blocking: bool) -> Record:
        self.calls = ticket = self.calls + 1
        record = Record(log, call, ticket)
        frame: Any = sys._getframe(_OWN_FRAMES)
        via = None
        while frame is not None:
            code = frame.f_code
            if is_users(code.co_filename):
                record.code, record.line, record.via = code, frame.f_lineno, via
                break
            via, frame = code, frame.f_back
        else:
            self.find_backward_call(record)
        if call.name not in TRANSFERS:
            log.digest = record.digest = (log.digest * _MULTIPLIER + call.digest) & _MASK
            record.seq = log.issued + 1
            log.tail.append(record)
            log.issued = record.seq
        if get_ident() != self._main and (thread := self._users_thread()):
            record.thread, record.blocked = thread, thread if blocking else None
            log.threads.add(thread)
            log.gpu_threads |= call.on_gpu
        elif blocking:
            record.awaited_ticket = ticket
            record.waited_from = record.start
            log.awaited = record.seq or log.awaited
        self.open[ticket] = record
        self.history.append(record)
        self.bytes_moved += call.nbytes
        self.progress += 1
        return record

    def end(self, record: Record) -> None:
        """Close a collective that completed on the caller's thread."""
        record.end = record.waited_until = perf_counter()
        self.open.pop(record.ticket, None)
        self.progress += 1

    def retract(self, record: Record) -> None:
        """Forget the newest call, which its transport turned down before any peer saw it."""
        log = record.log
        if not record.ticket:
            return
        if record.seq:
            log.issued -= 1
            log.awaited = min(log.awaited, log.issued)
            log.tail.pop()
            log.digest = log.tail[-1].digest if log.tail else 0
        self.open.pop(record.ticket, None)
        self.history.pop()
        self.progress += 1

    def hand_over(self, record: Record, pending: Pending) -> None:
        record.pending, record.queue = pending, pending.queue
        if len(self.open) > self.sweep_at:
            self.sweep_in_order()
            self.sweep_at = 64 + 2 * len(self.open)

    def awaits(self, record: Record) -> None:
        """The cell cannot go on until this call completes."""
        if get_ident() != self._main and (thread := self._users_thread()):
            record.blocked = thread
            self.progress += 1
            return
        if record.awaited_ticket:
            return
        record.waited_from = perf_counter()
        record.awaited_ticket = self.calls
        record.log.awaited = max(record.log.awaited, record.seq)
        if not record.seq:
            self._count_late_wait(record)
        self.progress += 1

    def gives_up(self, record: Record) -> None:
        """Undo `awaits`, for a wait that has ended before its call."""
        record.awaited_ticket, record.blocked = 0, None
        self.progress += 1

    @contextmanager
    def waiting_for_device(self) -> Iterator[None]:
        """For as long as this block lasts, it is waiting for every kernel that was launched."""
        self._waits_for_device = get_ident() == self._main
        self.device_waits += 1
        self.progress += 1
        try:
            yield
        finally:
            self._waits_for_device = False
            self.progress += 1

    def observe(self, observer: Callable[[Call, Record], None] | None) -> None:
        """Show each new call to `observer`, before it starts. Meanwhile no plan runs."""
        if observer is None and self.observer is not None:
            self.remove_guard(_allow)
        elif observer is not None and self.observer is None:
            self.guards.append(_allow)
        self.observer = observer

    def remove_guard(self, guard: Callable[[Record], None]) -> None:
        with suppress(ValueError):
            self.guards.remove(guard)

    def sweep(self) -> None:
        for record in list(self.open.values()):
            self.poll(record)

    def poll(self, record: Record) -> None:
        """Close a call if its transport has completed it. A failed one stays open."""
        with self._closing:
            self.polls += 1
            try:
                if (pending := record.pending) is not None and pending.done():
                    self._close(record, pending)
            finally:
                self.polls -= 1

    def waiting_for(self) -> Record | None:
        return next((record for record in list(self.open.values()) if record.awaited_ticket), None)

    def has_early_calls(self) -> bool:
        """Whether a kernel of ours may be stuck."""
        return any(record.early for record in list(self.open.values()))

    def since(self, ticket: int) -> list[Record]:
        """Give the calls after that one which are still remembered, newest first."""
        records = reversed(self.history.copy() or self.earlier)
        return list(takewhile(lambda record: record.ticket > ticket, records))

    def open_in(self, logs: Collection[GroupLog]) -> list[Record]:
        return [record for record in list(self.open.values()) if record.log in logs]

    def retire(self, log: GroupLog) -> None:
        """Keep a destroyed group's log a while: peers may still be completing its last call."""
        log.retired = True
        for record in list(self.open.values()):
            if record.log is log:
                self.open.pop(record.ticket, None)
        for old in [log for log in self.logs.values() if log.retired][:-_RETIRED_LOGS]:
            del self.logs[old.name]

    def keep_only(self, logs: Collection[GroupLog]) -> None:
        with self._closing:
            for record in list(self.open.values()):
                if record.log not in logs:
                    record.pending = None  # The history would keep its tensors.
                    self.open.pop(record.ticket, None)
            self.logs = {log.name: log for log in logs}
        self.spent.clear()
        self.progress += 1

    def read(self, in_passing: bool = False) -> tuple[dict[str, GroupReport], Record | None]:
        with self._closing:
            self.sweep()
            records = list(self.open.values())
            wait, held_up = self._blockage(records)
            opened: dict[str, list[Record]] = {}
            for record in records:
                opened.setdefault(record.log.name, []).append(record)
            return {
                log.name: read_log(log, opened.get(log.name, []), held_up, in_passing)
                for log in list(self.logs.values())
            }, wait

    def sweep_in_order(self) -> None:
        """A caller's quicker sweep: behind an unfinished call, its queue holds no finished one."""
        unfinished = None
        for record in list(self.open.values()):
            if record.queue is None or record.queue is not unfinished:
                self.poll(record)
                unfinished = unfinished if record.pending is None else record.queue

    def _close(self, record: Record, pending: Pending) -> None:
        record.pending = None
        if record.signature.on_gpu and get_ident() != self._main:
            self.spent.append(pending)
        if pending.error is not None:
            record.error = type(pending.error)
            record.log.down = True
        else:
            record.end = pending.finished_at
            if not record.seq and record.ticket:
                self._count_transfer(record, pending)
            self.open.pop(record.ticket, None)
        self.progress += 1

    def _blockage(self, records: list[Record]) -> tuple[Record | None, Callable[[Record], bool]]:
        """The call that the rank waits for, and which calls cannot start until that one ends."""
        wait = next((record for record in records if record.awaited_ticket), None)
        awaited_ticket = wait.awaited_ticket if wait is not None and wait.early else sys.maxsize
        if wait is None and self._waits_for_device:
            wait = next((r for r in records if r.queue is not None and r.queue.is_free()), None)
        if self.gpu_failed:
            return wait, lambda record: record.early

        def follows_wait(record: Record) -> bool:
            """A thread shares the cell's stream, but its calls on the host go their own way."""
            on_its_own = record.thread is not None and not record.signature.on_gpu
            return record.ticket > awaited_ticket and not on_its_own

        if wait is None or wait.queue is None:
            return wait, follows_wait
        head = next(record for record in records if record.queue is wait.queue)

        def held_up(record: Record) -> bool:
            with_head = record is head or (head.batch and record.batch == head.batch)
            return follows_wait(record) or (record.queue is head.queue and not with_head)

        return head, held_up

    def on_users_thread(self) -> bool:
        return get_ident() != self._main and self._users_thread() is not None

    def _users_thread(self) -> threading.Thread | None:
        """Autograd's threads and ours work for the cell. A user's thread goes its own way."""
        thread = threading.current_thread()
        if isinstance(thread, TransportThread | _STARTED_OUTSIDE_PYTHON):
            return None
        self.callers.add(thread)
        return thread

    def find_backward_call(self, record: Record) -> None:
        """On a GPU autograd works on a thread of its own, while the user's line waits for it."""
        with of_all_threads() as frames:
            frame: Any = frames.get(self._main or 0)
            via = None
            while frame is not None and not is_users(frame.f_code.co_filename):
                via, frame = frame.f_code, frame.f_back
            if frame is not None and via is not None and via.co_name in ("backward", "grad"):
                record.code, record.line, record.via = frame.f_code, frame.f_lineno, via

    def _count_late_wait(self, record: Record) -> None:
        """Note a wait for a transfer that a sweep has already counted as complete."""
        tallies = record.log.sent if record.signature.name == "send" else record.log.received
        with self._closing:
            for peer, (number, digest, last, _) in list(tallies.items()):
                if last is record:
                    tallies[peer] = number, digest, last, number

    def _count_transfer(self, record: Record, pending: Pending) -> None:
        log = record.log
        if record.peer is None:
            record.peer = log.ranks[pending.source]
        tallies = log.sent if record.signature.name == "send" else log.received
        tallies.setdefault(record.peer, (0, 0, record, 0))
        # No call from here on, at which another thread could run and add to the same tally.
        number, digest, _, awaited = tallies[record.peer]
        number += 1
        digest = (digest + record.digest) & _MASK
        tallies[record.peer] = number, digest, record, number if record.awaited_ticket else awaited
