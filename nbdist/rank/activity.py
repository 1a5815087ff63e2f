"""Reads what a rank's threads are doing, for its reports. Any thread may, and none waits."""

import threading
import time
from typing import Any

from nbdist.frames import of_all_threads, site_of, users_frame
from nbdist.group.ledger import Ledger
from nbdist.rank.recovery.healing import Recovery


def calls(
    ledger: Ledger, recovery: Recovery, task: int, running_task: bool, in_passing: bool
) -> dict[str, Any]:
    """Give the fields of a report that a diagnosis reads."""
    assert recovery.threads is not None
    running, waits, main_is_parked, synchronizing = recovery.threads.activity()
    groups, wait = ledger.read(in_passing and running_task)
    if wait and wait.early and not wait.log.down and task == recovery.users_task:
        running -= synchronizing  # They wait for that call too. Recovery would release them.
    in_flight = recovery.in_flight()
    if running_task and main_is_parked and len(waits) == 1 and not (running or wait):
        wait = waits.pop()  # Nothing but that thread can wake the cell.
    return {
        "groups": groups,
        "wait": wait and wait.entry(),
        "waited": time.perf_counter() - (wait.waited_from or wait.start) if wait else 0.0,
        "in_flight": in_flight and in_flight.entry(),
        "progress": ledger.progress,
        "threads_calling": not running.isdisjoint(list(ledger.callers)),
        "threads_running": bool(running),
        "thread_waits": tuple(record.entry() for record in waits),
    }


def place() -> dict[str, Any]:
    """Give the fields of a report that say where the main thread is."""
    with of_all_threads() as frames:
        innermost = frames[threading.main_thread().ident or 0]
        file, users = innermost.f_code.co_filename, users_frame(innermost)
        line = (users.f_code, users.f_lineno) if users else None
        del innermost, users  # Held for longer, a frame could free its tensors on this thread.
    return {"in_distributed": "torch/distributed" in file, "site": line and site_of(*line)}
