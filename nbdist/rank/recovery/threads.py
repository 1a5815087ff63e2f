"""The user's threads: which of them may still make a call, and which wait for one."""

import concurrent.futures.thread
import selectors
import threading
from types import FrameType
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch

from nbdist import probes
from nbdist.errors import DistributedError
from nbdist.frames import of_all_threads
from nbdist.group.ledger import Ledger
from nbdist.group.records import GroupLog, Record
from nbdist.group.transports.base import TransportThread
from nbdist.protocol.reports import group_name

_POOL_WORKER = probes.THREADS.holds() and concurrent.futures.thread._worker.__code__
_STREAM_SYNCHRONIZE = torch.cuda.Stream.synchronize.__code__


class Activity(NamedTuple):
    running: set[threading.Thread]  # Neither parked, nor in one of our calls.
    waits: list[Record]
    main_is_parked: bool = False
    synchronizing: frozenset[threading.Thread] = frozenset()  # With the default CUDA stream.


class UserThreads:
    """Follows the user's threads. Any thread may ask for their `activity`."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._ours: set[threading.Thread] = set()
        self._cut: WeakKeyDictionary[threading.Thread, set[str]] = WeakKeyDictionary()

    def exclude_present(self) -> None:
        """Ignore the threads that run now, before the first cell, since they are the kernel's."""
        self._ours = set(threading.enumerate())

    def activity(self) -> Activity:
        threads = [
            thread
            for thread in threading.enumerate()
            if thread not in self._ours and not isinstance(thread, _NOT_THE_USERS)
            if not getattr(thread, "is_pydev_daemon_thread", False)  # debugpy's.
        ]
        if not threads:
            return Activity(set(), [])
        waits, callers = self._waits(), self._ledger.callers
        with of_all_threads() as frames:
            # Such as tqdm's monitor, which wakes now and then, and is nobody's peer.
            parked = {
                t
                for t in threads
                if _is_parked(frames.get(t.ident or 0), t.daemon and t not in callers)
            }
            synchronizing = frozenset(t for t in threads if _synchronizes(frames.get(t.ident or 0)))
            main = _is_parked(frames[threading.main_thread().ident or 0], False)
        # One that began a call meanwhile is parked in it, and must not pass for idle.
        waits = list(dict.fromkeys([*waits, *self._waits()]))
        blocked = {record.blocked for record in waits}
        for thread in parked - blocked:
            self._cut.pop(thread, None)
        return Activity(set(threads) - parked - blocked, waits, main, synchronizing)

    def cut_off(self, logs: list[GroupLog]) -> list[str]:
        """Stop threads from going on, out of step, in groups that are to be re-formed."""
        failed = {record.thread for record in self._ledger.open_in(logs)}
        cut = [
            (t, log) for t in self.activity().running - failed for log in logs if t in log.threads
        ]
        for thread, log in cut:
            self._cut.setdefault(thread, set()).add(group_name(log.name))
        if cut and self._refuse not in self._ledger.guards:
            self._ledger.guards.append(self._refuse)
        return sorted({thread.name for thread, _ in cut})

    def _waits(self) -> list[Record]:
        return [r for r in list(self._ledger.open.values()) if r.blocked and r.error is None]

    def _refuse(self, record: Record) -> None:
        if not self._cut:
            self._ledger.remove_guard(self._refuse)
        elif record.thread and group_name(record.log.name) in self._cut.get(record.thread, ()):
            self._cut.pop(record.thread, None)
            raise DistributedError(
                f"This thread's group was re-formed after a fault, so its {record.signature.name} "
                "would no longer meet its peers'. Start the thread's work again on every rank."
            )


_NOT_THE_USERS = (TransportThread, threading._DummyThread)


def _synchronizes(frame: FrameType | None) -> bool:
    """Say whether a thread waits for the GPU, as torch's checkpoint writer always does."""
    if frame is None or frame.f_code is not _STREAM_SYNCHRONIZE:
        return False
    return bool(frame.f_locals["self"].stream_id == 0)


def _is_parked(frame: FrameType | None, even_if_timed: bool) -> bool:
    """Whether only another thread can wake it."""
    if frame is None or frame.f_code is _POOL_WORKER:
        return True
    code = frame.f_code
    if code.co_filename not in (threading.__file__, selectors.__file__):
        return False
    if code.co_name not in ("wait", "join", "_wait_for_tstate_lock", "select"):
        return False
    names = frame.f_locals
    if isinstance(condition := names.get("self"), threading.Condition) and _POOL_WORKER:
        waiters = condition._waiters  # type: ignore[attr-defined]
        if names.get("waiter") not in waiters:  # It has been woken, and has yet to get its turn.
            return False
    return even_if_timed or names.get("timeout") in (None, -1)
