"""Which calls a future stands for, and the order in which futures' callbacks run.

A callback may make calls of its own, as PowerSGD's do. On NCCL a future is complete at once, so
callbacks run where they are given. On the CPU they run when the call ends, on another thread, and
would race with the next call. So a group's callbacks run one at a time, and before its next call.
"""

import threading
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import torch

from nbdist.group import torch_internals
from nbdist.group.ledger import Ledger
from nbdist.group.records import GroupLog, Record

Future = torch.Future


@dataclass
class _Chain:
    """A group's callbacks that have yet to run."""

    last: Future
    records: list[Record] = field(default_factory=list)
    gate: Future | None = None  # Holds them all back, until the backward pass ends.


@torch_internals.not_compiled
class Futures:
    """Any thread may use it, though only one at a time may make a group's calls, as in torch."""

    def __init__(self, ledger: Ledger, device: torch.device) -> None:
        self._devices = [device] if device.type == "cuda" else None
        self._ledger = ledger
        self._records: WeakKeyDictionary[Future, Sequence[Record]] = WeakKeyDictionary()
        self.chains: dict[GroupLog, _Chain] = {}
        self._in_callback = threading.local()

    def note(self, future: Future, records: Sequence[Record]) -> None:
        self._records[future] = records

    def note_collected(self, futures: Iterable[Future], collected: Future) -> None:
        self.note(collected, [r for future in futures for r in self._records.get(future, ())])

    def forget_callbacks(self) -> None:
        """Those behind a backward pass that raised will never run."""
        for log, chain in list(self.chains.items()):  # In place, since plans hold the dict.
            if chain.gate is not None or chain.last.done():
                self.chains.pop(log, None)

    def before_wait(self, future: Future) -> None:
        records = self._records.get(future)
        if future.done():  # NCCL's are done before their calls are.
            records = [record for record in records or () if record.early]
        elif not getattr(self._in_callback, "log", None):
            for log in list(self.chains):
                self._open_gate(log)
        if records is None:  # The user's own, which a callback of any call may complete.
            for record in list(self._ledger.open.values()):
                record.polled |= not self._ledger.on_users_thread()
        else:
            self._complete(records)

    def then(self, future: Future, callback: Callable[[Future], Any]) -> Future:
        records = self._records.get(future, ())
        record = next((r for r in records if r.seq and not r.early), None)
        if record is None:
            derived = torch_internals.stock_then(future, callback)
        elif getattr(self._in_callback, "log", None) is record.log:
            self._complete(records)
            derived = torch_internals.stock_then(future, callback)
        else:
            derived = self._in_turn(record.log, future, callback)
        if records:
            self.note(derived, records)
        return derived

    def _in_turn(self, log: GroupLog, future: Future, callback: Callable[[Future], Any]) -> Future:
        def run(_: Future) -> Any:
            outer, self._in_callback.log = getattr(self._in_callback, "log", None), log
            try:
                return callback(future)
            finally:
                self._in_callback.log = outer

        chain = self.chains.get(log)
        if chain is None or chain.last.done():
            chain = self.chains[log] = _Chain(future)
        first = [chain.last, future]
        # Deferred, or each of DDP's buckets would have to wait for the one before.
        in_backward = torch_internals.in_backward()
        if chain.gate is None and (in_backward or torch_internals.in_joined_ddp()):
            first.append(gate := torch.futures.Future[Any]())
            chain.gate = gate
        chain.last = derived = torch_internals.stock_then(_after(first, self._devices), run)
        chain.records += self._records[future]
        if in_backward:  # A rank that has joined early waits for the futures instead.
            torch_internals.at_end_of_backward(lambda: self._drain(log))
        return derived

    def before_call(self, log: GroupLog) -> None:
        chain = self.chains.get(log)
        if chain and chain.gate is None and getattr(self._in_callback, "log", None) is not log:
            self._drain(log)

    def _drain(self, log: GroupLog) -> None:
        if (chain := self.chains.get(log)) is not None:
            self._complete(chain.records)
            self._open_gate(log)
            with suppress(Exception):  # The future says so.
                torch_internals.stock_wait(chain.last)
            self.chains.pop(log, None)

    def _open_gate(self, log: GroupLog) -> None:
        if (chain := self.chains.get(log)) is not None and (gate := chain.gate) is not None:
            chain.gate = None
            gate.set_result(None)

    def _complete(self, records: Iterable[Record]) -> None:
        for record in list(records):
            if (pending := record.pending) is not None:
                self._ledger.awaits(record)
                # The caller may be a callback, on the very thread that would run the call.
                if not record.early:
                    with suppress(Exception):  # The future says so.
                        pending.wait()


def _after(futures: Sequence[Future], devices: Any) -> Future:
    """One that completes when all these have, even if some fail."""
    result: Future = torch.futures.Future(devices=devices)
    remaining = list(futures)

    def advance(_: Any = None) -> None:
        if remaining:
            remaining.pop().add_done_callback(advance)
        else:
            result.set_result(None)

    advance()
    return result
