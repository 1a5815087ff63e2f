"""What the ledger holds: a record of each call, and a log of each group, with their reports."""

import threading
from collections import deque
from collections.abc import Callable, Sequence
from time import perf_counter
from types import CodeType
from typing import Any
from weakref import WeakSet

from nbdist.frames import site_of
from nbdist.group.calls import ANY_SOURCE, TRANSFERS, Call
from nbdist.group.transports.base import CallsDiffer, Pending
from nbdist.protocol.reports import Entries, Entry, GroupReport, Tally

_TAIL = 128
_OLDEST_OPEN = 2
_LANDMARKS = 16  # Every so many calls.
_MODEL_PASSES = ("backward", "_wrapped_call_impl")


class Record:
    """One call. `ticket` counts the rank's calls, and `seq` its group's collectives.

    Its caller's thread opens it, and any thread may close it. It holds no tensor once closed.
    """

    # The extension finds the fields of these classes by their slots.
    __slots__ = (
        "awaited_ticket", "batch", "blocked", "code", "detail", "digest", "early", "end", "error",
        "has_future", "in_backward", "line", "log", "nbytes", "peer", "pending", "polled", "queue",
        "reported", "seq", "signature", "splits", "start", "tag", "thread", "ticket", "via",
        "waited_from", "waited_until", "writes",
    )  # fmt: skip

    def __init__(self, log: "GroupLog", call: Call, ticket: int) -> None:
        self.log = log
        self.ticket = ticket
        self.seq = 0
        self.signature = call.signature
        self.digest = call.digest
        self.nbytes = call.nbytes
        self.splits = call.splits
        self.peer: int | None = None
        if call.name in TRANSFERS and call.root is not None and call.root != ANY_SOURCE:
            self.peer = log.ranks[call.root]
        self.tag = call.tag
        self.code: CodeType | None = None
        self.line = 0
        self.via: CodeType | None = None  # The library function that the user's line called.
        self.start = perf_counter()
        self.end: float | None = None
        self.waited_from: float | None = None
        self.waited_until: float | None = None
        self.awaited_ticket = 0  # The newest call when the wait began. Later ones are behind it.
        self.pending: Pending | None = None
        self.error: type[BaseException] | None = None  # Not the error, whose frames hold tensors.
        self.early = False  # Its transport returns early.
        self.queue: Any = None  # Its Pending's.
        self.batch = 0
        self.in_backward = self.has_future = False
        self.writes = False
        self.polled = False  # The cell has waited for it with a timeout, or asked if it is done.
        self.thread: threading.Thread | None = None  # The user's that made it, unless the cell did.
        self.blocked: threading.Thread | None = None  # The user's that waits for it.
        self.detail: Any = None  # The tracer's.
        self.reported: Entry | None = None  # Its entry, kept once it can no longer change.

    def by_model(self) -> bool:
        return self.in_backward or (self.via is not None and self.via.co_name in _MODEL_PASSES)

    def entry(self) -> Entry:
        is_final = self.end is not None
        entry = self.reported or self._entry()
        self.reported = entry if is_final else None
        return entry

    def _entry(self) -> Entry:
        return Entry(
            self.log.name,
            self.seq,
            self.digest,
            self.signature,
            site_of(self.code, self.line) if self.code else None,
            self.splits,
            self.peer,
            self.tag,
            self.error is CallsDiffer,
            self.by_model(),
            not self.early,
            self.writes,
            self.batch,
            self.thread.name if self.thread else "",
            self.in_backward or any(c and c.co_name == "backward" for c in (self.via, self.code)),
        )


class GroupLog:
    """One group's part of the ledger, until it is re-formed. Any thread may set `down`."""

    __slots__ = (
        "__dict__", "awaited", "batching", "digest", "down", "issued", "received", "sent", "tail",
    )  # fmt: skip

    def __init__(self, name: str, ranks: Sequence[int]) -> None:
        self.name = name
        self.ranks = ranks
        self.issued = 0
        self.awaited = 0
        self.digest = 0
        self.down = False
        self.batching = False  # A coalescing block is open, which must see every call.
        self.aborted = False  # By the coordinator, or to be closed. It is then down too.
        self.threads: WeakSet[threading.Thread] = WeakSet()  # The user's that have made calls.
        self.gpu_threads = False  # One of them has, with CUDA tensors.
        self.retired = False
        self.checked = True
        self.issued_when_read = 0
        self.reported: tuple[Record | None, Entries] = None, Entries()  # With its newest call.
        self.tail: deque[Record] = deque(maxlen=_TAIL)
        self.sent: dict[int, tuple[int, int, Record, int]] = {}
        self.received: dict[int, tuple[int, int, Record, int]] = {}


def read_log(
    log: GroupLog, opened: list[Record], held_up: Callable[[Record], bool], in_passing: bool
) -> GroupReport:
    issued = log.issued
    collectives = [record for record in opened if record.seq]
    return GroupReport(
        ranks=log.ranks,
        issued=issued,
        reached=next((r.seq - 1 for r in collectives if held_up(r)), issued),
        awaited=log.awaited,
        entries=_entries(log, collectives, in_passing),
        transfers=tuple(r.entry() for r in opened if not r.seq and not held_up(r)),
        sent=_tallies(log.sent),
        received=_tallies(log.received),
        retired=log.retired,
        down=log.down and not log.retired,
        busy=any(record.thread is None for record in opened),
        gpu_threads=log.gpu_threads,
    )


def _entries(log: GroupLog, opened: list[Record], in_passing: bool) -> Entries:
    """The log's oldest open collectives and its latest. A group at rest gives the same object.

    `in_passing`, one that is still making calls gives only landmarks, which its digests allow: they
    cover all that came before. Splits are not in the digest.
    """
    # A transport that checks calls stops at the first that differs, which is the oldest open one.
    tail = list(log.tail)[-1:] if log.checked else list(log.tail)
    is_moving, log.issued_when_read = log.issued != log.issued_when_read, log.issued
    newest = tail[-1] if tail and not opened and tail[-1].end is not None else None
    if in_passing and is_moving and len(tail) == _TAIL:
        tail, newest = [r for r in tail if r.splits or not r.seq % _LANDMARKS] + tail[-1:], None
    if newest is None or newest is not log.reported[0]:
        records = *opened[:_OLDEST_OPEN], *tail
        log.reported = newest, Entries({record.seq: record.entry() for record in records})
    return log.reported[1]


def _tallies(tallies: dict[int, tuple[int, int, Record, int]]) -> dict[int, Tally]:
    return {
        peer: Tally(number, digest, last.entry(), awaited)
        for peer, (number, digest, last, awaited) in tallies.items()
    }
