"""The slow path from a call to its transport: check, record, run, and explain a failure."""

from collections.abc import Callable, Sequence
from time import perf_counter
from typing import Any, Protocol

import torch
from torch.distributed import Work

from nbdist.errors import DistributedError, MismatchError
from nbdist.group import graphs
from nbdist.group.calls import TRANSFERS, Call, describe, digest_of
from nbdist.group.futures import Futures
from nbdist.group.ledger import Ledger, current_label
from nbdist.group.records import GroupLog, Record
from nbdist.group.transports.base import Aborted, CallsDiffer, Transport
from nbdist.group.works import COMPLETED, CallWork

_REMEMBERED_CALLS = 2048


class Released(BaseException):
    """Ends a cell whose call cannot complete. No Exception, so that a retry loop lets it by."""


class Owner(Protocol):
    """What a group and its dispatcher need of the `World` that holds them."""

    rank: int
    device: torch.device
    ledger: Ledger
    generation: int
    supervised: bool
    disrupted: bool
    tracer: Callable[[Call], Any] | None
    take_interrupt: Callable[[], bool]
    futures: Futures

    def forget(self, group: Any) -> None: ...

    def complete(self, wanted: Callable[[Record], bool]) -> None: ...


class Dispatcher:
    """One group's calls, for one generation. It runs on whichever thread makes the call.

    A call is in the ledger before any peer can see it, and one that is refused leaves no trace.
    """

    def __init__(self, world: Owner, name: str, ranks: Sequence[int]) -> None:
        self.world = world
        self.ledger = world.ledger
        self.log = world.ledger.logs[name] = GroupLog(name, ranks)
        self.rank = ranks.index(world.rank)
        self.transports: list[Transport] = []  # For CPU tensors, then for CUDA ones.
        self._described: dict[Any, Any] = {}

    def run(self, call: Call, blocking: bool, limit: float | None = None) -> Work:
        """`limit` is the call's own timeout, in seconds."""
        record = self._admit(call, blocking)
        try:
            transport = self.transports[call.on_gpu]
            record.early = transport.returns_early
            pending = transport.issue(call, blocking and limit is None)
        except (ValueError, TypeError, NotImplementedError):
            self.ledger.retract(record)
            raise
        except BaseException as error:
            raise self.failure(record, error) from None
        if pending is None:
            self.ledger.end(record)
            if record.detail is not None:
                record.detail.completed(call)
            return COMPLETED
        work = CallWork(self, record, call, call.outputs or call.inputs)
        work.limit = limit
        work.attach(pending)
        if blocking:
            work.wait()
        return work

    def defer(self, call: Call) -> CallWork:
        """Record a send or receive, for `run_deferred` to start with others."""
        record = self._admit(call, False, batched=True)
        return CallWork(self, record, call, call.outputs or call.inputs)

    def run_deferred(self, works: list[CallWork]) -> None:
        for on_gpu, transport in enumerate(self.transports):
            batch = [work for work in works if work.call.on_gpu == on_gpu]
            if not batch:
                continue
            try:
                started = transport.issue_batch([work.call for work in batch])
            except BaseException as error:
                raise self.failure(batch[0].record, error) from None
            for work, pending in zip(batch, started, strict=True):
                work.record.early = transport.returns_early
                work.record.batch = batch[0].record.ticket if transport.returns_early else 0
                work.attach(pending)

    def check_replay(self, calls: list[Call]) -> Any:
        """Gives the communicator on which `record_replay` will count the replay."""
        queue = self.transports[True].shared_queue
        if self.log.down or queue.frozen:
            raise self.failure(Record(self.log, calls[0], 0), Aborted("an earlier call failed"))
        return queue

    def record_replay(self, calls: list[Call]) -> None:
        """The current stream waits for a graph's calls, and only the whole graph's end shows."""
        records = [self.ledger.begin(self.log, call, False) for call in calls]
        try:
            pending = self.transports[True].follow_stream()
        except BaseException as error:
            raise self.failure(records[0], error) from None
        for record in records:
            record.early, record.batch = True, records[0].ticket
            record.writes = record.signature.name != "send"
            self.ledger.hand_over(record, pending)
            self.ledger.awaits(record)

    def failure(self, record: Record, error: BaseException) -> BaseException:
        """What to raise for a call that failed. The group is unusable until it is re-formed."""
        record.error = type(error)
        record.waited_until = perf_counter()
        self.log.down = True
        name = record.signature.label or record.signature.name
        if not isinstance(error, Aborted | CallsDiffer | Released):
            record.awaited_ticket = 0  # The rank's own failure, so it waits for nobody.
            if isinstance(error, TimeoutError) and (limit := self._timeout()):
                return TimeoutError(f"{name} took longer than its group's timeout of {limit:g} s.")
            return error
        by_thread = self.ledger.on_users_thread()
        self.world.disrupted |= not by_thread
        if self.world.take_interrupt():
            return KeyboardInterrupt()
        if isinstance(error, CallsDiffer):
            ranks = self.world.rank, self.log.ranks[error.peer]
            return MismatchError(
                f"rank {ranks[0]} called {name} with {record.signature.dtype}"
                f"{[list(shape) for shape in record.signature.shapes]}, and rank {ranks[1]} made "
                "a different call. Every rank of a group must make the same calls.",
                ranks,
            )
        if self.log.aborted:
            # A thread's owner, such as async_save, passes on nothing but an Exception.
            kind = DistributedError if by_thread else Released
            return kind(f"{name} was abandoned, because of a fault among the ranks.")
        return DistributedError(f"{name} cannot complete: {error or 'a peer has gone'}")

    def describe(self, call: Call) -> None:
        """Check a call's tensors, and fill in the fields that follow from them."""
        call.unwrap()
        inputs, label = call.inputs, current_label.get()
        if inputs is call.outputs and len(inputs) == 1:
            t = inputs[0]
            key: Any = call.name, call.op, call.root, label, t.dtype, t.shape, t.is_cpu, t.layout
        else:
            tensors = [(t.dtype, t.shape, t.is_cpu, t.layout) for t in inputs + call.outputs]
            key = call.name, call.op, call.root, label, len(inputs), *tensors
        described = self._described.get(key) or self._describe(call, key)
        call.signature, call.digest, call.nbytes, call.on_gpu = described

    def _timeout(self) -> float | None:
        return self.transports[0].context.timeout if self.transports else None

    def _admit(self, call: Call, blocking: bool, batched: bool = False) -> Record:
        self.describe(call)
        if not blocking:
            call.check_writable()
        log = self.log
        if self.world.futures.chains and call.name not in TRANSFERS:
            self.world.futures.before_call(log)
        if log.down and self.world.disrupted:
            raise self.failure(Record(log, call, 0), Aborted("an earlier call failed"))
        if call.on_gpu and len(self.transports) > 1:  # Even one that comes too late is compared.
            self.transports[True].note_matching(call, batched)
        if call.on_gpu and not log.down:
            self.ledger.spent.clear()
            capturing = torch.cuda.is_current_stream_capturing()
            self.transports[True].check(call, batched, capturing)
            if capturing:  # It does not run now, so it has no place in the ledger.
                graphs.note(self, call)
                return Record(log, call, 0)
        record = self.ledger.begin(log, call, blocking)
        if log.down:
            raise self.failure(record, Aborted("an earlier call failed"))
        if self.ledger.guards:
            self._ask_guards(record, call)
        record.writes = bool(call.outputs)
        if self.world.tracer is not None:
            record.detail = self.world.tracer(call)
        return record

    def _ask_guards(self, record: Record, call: Call) -> None:
        """After the record is made, so that whoever sets a guard and then counts misses no call."""
        try:
            for guard in list(self.ledger.guards):
                guard(record)
            if (observer := self.ledger.observer) is not None:
                observer(call, record)
        except BaseException:
            self.ledger.retract(record)
            raise

    def _describe(self, call: Call, key: Any) -> Any:
        signature, digest, nbytes, on_gpu = describe(call, self.rank, self.log.ranks)
        if on_gpu and self.world.device.type != "cuda":
            raise ValueError(
                f"{call.name} got a CUDA tensor, but the ranks were started on the CPU. Move it "
                "with .cpu(), or restart with --device cuda."
            )
        if current_label.get():
            signature = signature._replace(label=current_label.get())
            digest = digest_of(signature)
        if len(self._described) >= _REMEMBERED_CALLS:
            self._described.clear()
        self._described[key] = signature, digest, nbytes, on_gpu
        return self._described[key]
