"""torch's handles on our calls."""

from collections.abc import Callable, Sequence
from datetime import timedelta
from time import perf_counter
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.distributed import Work

from nbdist.errors import DistributedError
from nbdist.group import torch_internals
from nbdist.group.calls import ANY_SOURCE, Call
from nbdist.group.ledger import Ledger
from nbdist.group.records import GroupLog, Record
from nbdist.group.transports import native
from nbdist.group.transports.base import Completion, Pending, Transport
from nbdist.group.transports.nccl_launch import Launch

_LONG_WAIT_SECONDS = 30  # A longer timeout only guards against a hang, so it is diagnosed as one.


class Issuer(Protocol):
    """What a Work needs of the dispatcher that made it."""

    world: Any
    ledger: Ledger
    log: GroupLog
    transports: list[Transport]

    def failure(self, record: Record, error: BaseException) -> BaseException: ...


@torch_internals.not_compiled
class CallWork(Work):
    """One call. It is unusable until a Pending is attached."""

    pending: Pending
    limit: float | None = None  # The call's own timeout. Unlike a wait's, it fails the group.
    on_attach: Callable[[Pending], None] | None = None

    def __init__(self, issuer: Issuer, record: Record, call: Call, results: list[Tensor]) -> None:
        Work.__init__(self)
        self.record = record
        self.call = call
        self._issuer = issuer
        self._results = results

    def attach(self, pending: Pending) -> None:
        self.pending = pending
        self._issuer.ledger.hand_over(self.record, pending)
        if self.on_attach is not None:
            self.on_attach(pending)

    def wait(self, timeout: timedelta | None = None) -> bool:
        ledger, record = self._issuer.ledger, self.record
        seconds = timeout.total_seconds() or None if timeout is not None else None
        if seconds is not None and seconds < _LONG_WAIT_SECONDS:
            record.polled |= not ledger.on_users_thread()
        else:
            ledger.awaits(record)
        try:
            self.pending.wait(seconds or self.limit)
        except BaseException as error:
            if isinstance(error, TimeoutError) and self.pending.error is None:
                raise self._timed_out(seconds) from None
            raise self._failure(error) from None
        record.waited_until = record.waited_until or perf_counter()
        if not record.early:  # Such a call has seldom run yet, and a later sweep closes it.
            ledger.poll(record)
        if record.detail is not None:
            record.detail.completed(self.call)
        return True

    def get_future(self) -> Any:
        self._wait_for_launch()
        self.record.has_future = True
        future = self.pending.future(self._results)
        if (detail := self.record.detail) is not None:
            # A CUDA future's callback runs on a stream that follows the call, so an event there
            # marks its end.
            future.add_done_callback(lambda _: detail.completed(self.call))
        self._issuer.world.futures.note(future, [self.record])
        if torch_internals.in_backward():
            self.record.in_backward = True
            # DDP waits for its futures in C++ as backward ends, where we cannot see it.
            torch_internals.at_end_of_backward(lambda: self._issuer.ledger.awaits(self.record))
        elif torch_internals.in_joined_ddp():
            self._issuer.ledger.awaits(self.record)
        return future

    def is_completed(self) -> bool:
        self.record.polled |= not self._issuer.ledger.on_users_thread()
        done = self.pending.done()
        if done and self.pending.error is not None and self.record.log.aborted:
            raise self._failure(self.pending.error)  # Or a loop would go on with no result.
        return done

    def is_success(self) -> bool:
        return self.pending.error is None

    def exception(self) -> BaseException | None:
        return self.pending.error

    def result(self) -> list[Tensor]:
        return self._results

    def synchronize(self) -> None:
        self.wait()

    block_current_stream = synchronize

    def source_rank(self) -> int:
        named = self.call.root
        return self.pending.source if named is None or named == ANY_SOURCE else named

    _source_rank = source_rank

    def _wait_for_launch(self) -> None:
        """A collective's callbacks on NCCL must run where they are given, to keep their order."""
        ledger, record, pending = self._issuer.ledger, self.record, self.pending
        if record.seq and isinstance(pending, Launch) and pending.is_starting():
            was_awaited = record.awaited_ticket
            ledger.awaits(record)
            pending.wait_for_start()
            if not (was_awaited or pending.queue.frozen):
                ledger.gives_up(record)

    def _timed_out(self, seconds: float | None) -> TimeoutError:
        if seconds is not None:
            self._issuer.ledger.gives_up(self.record)
            return TimeoutError(
                f"{self.call.name} did not complete in {seconds} s. It is still under way."
            )
        self._failure(TimeoutError())
        for transport in self._issuer.transports:
            transport.abort()
        return TimeoutError(f"{self.call.name} took longer than its timeout of {self.limit} s.")

    def _failure(self, error: BaseException) -> BaseException:
        issuer = self._issuer
        if issuer.ledger.logs.get(issuer.log.name) is not issuer.log:
            return DistributedError(
                f"This {self.call.name} was cancelled when its group was re-formed after a fault, "
                "or destroyed. Make the call again."
            )
        return issuer.failure(self.record, error)


@torch_internals.not_compiled
class FinishedWork(CallWork):
    """An asynchronous call on the CPU that completed before it returned."""

    pending = Completion()
    pending.finish()

    def wait(self, timeout: timedelta | None = None) -> bool:
        return True

    def get_future(self) -> Any:
        # Its own, or two threads could run each other's callbacks.
        self.pending = Completion()
        self.pending.finish()
        return super().get_future()


@torch_internals.not_compiled
class TransferWork(CallWork):
    """A send or receive that a plan has posted. The extension makes it, and fills its slots."""

    __slots__ = ("_issuer", "_results", "call", "pending", "record")
    __init__ = Work.__init__  # type: ignore[assignment]

    def wait(self, timeout: timedelta | None = None) -> bool:
        if timeout is None and not self.record.has_future and native.finish_transfer(self):
            return True
        return super().wait(timeout)


@torch_internals.not_compiled
class AllOf(Work):
    """Several calls that torch takes for one."""

    def __init__(self, works: Sequence[Work], then: Callable[[], None] | None = None) -> None:
        """`then` is the last part of each wait."""
        super().__init__()
        self.works = works
        self._then = then

    def wait(self, timeout: timedelta | None = None) -> bool:
        for work in self.works:
            work.wait(timeout)  # type: ignore[arg-type]
        if self._then is not None:
            self._then()
        return True

    def is_completed(self) -> bool:
        return all(work.is_completed() for work in self.works)

    def get_future(self) -> Any:
        return torch.futures.collect_all([work.get_future() for work in self.works])


COMPLETED = AllOf(())
