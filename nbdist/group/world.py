"""This process's groups, and their life cycle: create, abort, re-form."""

import atexit
import threading
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from datetime import timedelta
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch.distributed import PrefixStore, Store

from nbdist.group import graphs, torch_internals
from nbdist.group.calls import Call, digest_of
from nbdist.group.dispatch import Dispatcher, Released
from nbdist.group.lasting import LastingGroup
from nbdist.group.ledger import Ledger, Record, label
from nbdist.group.transports import choice
from nbdist.group.transports.base import Aborted, Transport, TransportContext
from nbdist.protocol.reports import WORLD, GroupSpec, Signature


class World:
    """All of this process's groups, in their current generation.

    The main thread forms, creates and closes them. Any thread may call `abort`, after which no
    wait of that generation blocks.
    """

    def __init__(
        self,
        store: Store,
        rank: int,
        size: int,
        backend: str,
        device: torch.device,
        supervised: bool = False,
    ) -> None:
        self.store = store
        self.rank = rank
        self.size = size
        self.backend = backend
        self.device = device
        self.supervised = supervised  # A coordinator watches, and the default group lasts.
        self.ledger = Ledger()
        self.groups: dict[str, LastingGroup] = {}
        self.generation = 0
        self.disrupted = False  # A call has failed here through no fault of this rank's.
        self.tracer: Callable[[Call], Any] | None = None
        self.take_interrupt: Callable[[], bool] = lambda: False
        self.lost_graphs: WeakSet[graphs.Graph] = WeakSet()
        self._aborted_through = -1
        self._aborting = threading.RLock()
        self._locations: list[choice.Location] = []
        self._futures: WeakKeyDictionary[torch.Future, Record] = WeakKeyDictionary()
        self._with_futures: deque[Record] = deque(maxlen=256)
        torch_internals.adopt(self)
        if device.type == "cuda":
            graphs.watch()

    @property
    def aborted(self) -> bool:
        return self._aborted_through >= self.generation

    @property
    def damaged(self) -> bool:
        logs = list(self.ledger.logs.values())
        return self.aborted or any(log.down and not log.retired for log in logs)

    def transports(self) -> list[Transport]:
        found = [t for group in list(self.groups.values()) for t in group.dispatcher.transports]
        return list(dict.fromkeys(found))

    def form(self, generation: int, specs: Sequence[GroupSpec], group_count: int) -> None:
        """Be a member of exactly these groups, on new transports. All ranks call this together."""
        self.close()
        wanted = {spec.name for spec in specs}
        for group in list(self.groups.values()):
            group.dispatcher.transports = []
            if group.spec.name not in wanted:
                torch_internals.unregister(group, group.spec.name)
                del self.groups[group.spec.name]
        with self._aborting:
            self.ledger.reset()
            self._with_futures.clear()
            self.generation = generation
            self.disrupted = False
        torch_internals.set_group_count(group_count)
        if self.device.type == "cuda":
            torch.cuda.empty_cache()  # The new transports need what the old ones have given back.
        # First the part that cannot fail, so that a fault below leaves no group half known.
        mine = [self._register(spec) for spec in specs if self.rank in spec.ranks]
        self._locations = choice.exchange_locations(
            self._store("locations"), self.rank, self.size, self.device
        )
        for group in mine:
            self._connect(group, f"formed/{group.spec.name}")

    def create(
        self, spec: GroupSpec, options: Any, everyone: bool, device_id: bool
    ) -> LastingGroup | None:
        """torch's `new_group`. `everyone` is whether all ranks must call it, or only members."""
        world = self.groups[WORLD]
        name = f"new_group({list(spec.ranks)})"
        if everyone:
            with label(name):
                world.dispatcher.run(Call("barrier", [], []), True)
        if self.rank not in spec.ranks:
            return None
        group = self._register(spec)
        group.options = options
        self.set_device_id(group, device_id or world.dispatcher.transports[-1].has_device_id)
        # Recorded as the new group's first call, so that an absent member is diagnosed.
        call = Call("barrier", [], [])
        call.signature, call.nbytes = Signature("barrier", label=name), 0
        call.digest = digest_of(call.signature)
        record = self.ledger.begin(group.dispatcher.log, call, True)
        try:
            # A name that only members chose comes back after its group is destroyed.
            visit = (self._store("visits").add(spec.name, 1) - 1) // len(spec.ranks)
            self._connect(group, f"created/{spec.name}/{visit}")
        except BaseException as error:
            raise group.dispatcher.failure(record, Aborted() if self.aborted else error) from None
        self.ledger.end(record)
        return group

    def forget(self, group: LastingGroup) -> None:
        """torch's `destroy_process_group`: let its calls complete, then free its transports."""
        if self.groups.get(group.spec.name) is not group:
            return
        log = group.dispatcher.log
        self.settle(lambda record: record.log is log and bool(record.seq or record.awaited_ticket))
        group.abort()
        graphs.release([group.dispatcher])
        for transport in dict.fromkeys(group.dispatcher.transports):
            transport.close()
        with self._aborting:
            del self.groups[group.spec.name]
            self.ledger.retire(log)

    def set_device_id(self, group: LastingGroup, given: bool) -> None:
        """Kept in the store, where this rank's replacement finds it too."""
        if self.device.type == "cuda":
            self.store.set(self._device_id_key(group), "given" if given else "")
            for transport in group.dispatcher.transports:
                transport.has_device_id = given

    def settle(self, wanted: Callable[[Record], bool]) -> Record | None:
        """Wait until these open calls have completed. Gives the first that fails instead."""
        for record in list(self.ledger.open.values()):
            if not wanted(record):
                continue
            self.ledger.awaits(record)
            self.ledger.poll(record)
            while (pending := record.pending) is not None and not self.aborted:
                pending.synchronize()
                self.ledger.poll(record)
            if record.end is None:
                self.disrupted = True
                return record
        return None

    def complete(self, wanted: Callable[[Record], bool]) -> None:
        """As `settle`, for the user's code, which must not go on if a call has failed."""
        failed = self.settle(lambda record: wanted(record) and record.queue is not None)
        if failed is not None and (group := self.groups.get(failed.log.name)):
            timed_out = failed.error is TimeoutError
            raise group.dispatcher.failure(failed, TimeoutError() if timed_out else Aborted())

    def abort(self, generation: int) -> None:
        """Release every wait of that generation, now and later. Any thread may call this."""
        with self._aborting:
            self._aborted_through = max(self._aborted_through, generation)
            if not self.aborted:
                return
            for log in list(self.ledger.logs.values()):
                log.down = True
            choice.abort_together(self.transports())

    def close(self) -> None:
        self.abort(self.generation)
        self.lost_graphs |= graphs.release([group.dispatcher for group in self.groups.values()])
        for transport in self.transports():
            transport.close()

    def note_future(self, future: torch.Future, record: Record) -> None:
        self._futures[future] = record
        self._with_futures.append(record)

    def note_callback(self, future: torch.Future, derived: torch.Future) -> None:
        if (record := self._futures.get(future)) is not None:
            self._futures[derived] = record

    def awaits_future(self, future: torch.Future) -> None:
        """One that waits for more than its own call stands for the oldest that is open."""
        record = self._futures.get(future)
        if record is not None and (pending := record.pending) is not None:
            if record.early or not future.done():  # NCCL's are done before their calls are.
                self.ledger.awaits(record)
            # The caller may be a future's callback, on the very thread that would run the call.
            if not record.early:
                with suppress(Exception):  # The future says so.
                    pending.wait()
        if not future.done():
            opened = (r for r in list(self._with_futures) if (p := r.pending) and not p.done())
            if oldest := next(opened, None):
                self.ledger.awaits(oldest)

    def _device_id_key(self, group: LastingGroup) -> str:
        return f"device_id/{group.spec.name}/{self.rank}"

    def _register(self, spec: GroupSpec) -> LastingGroup:
        group = self.groups.get(spec.name)
        if group is None:
            store = PrefixStore(f"user/{spec.name}/", self.store)
            group = LastingGroup(spec, self.rank, store, self.device)
            torch_internals.register(group, spec, store)
        with self._aborting:
            group.dispatcher = Dispatcher(self, spec.name, spec.ranks)
            group.dispatcher.log.down = self.aborted
            self.groups[spec.name] = group
        return group

    def _connect(self, group: LastingGroup, prefix: str) -> None:
        spec, dispatcher = group.spec, group.dispatcher
        store = self._store(prefix)
        context = TransportContext(
            store, group.rank(), group.size(), self.device, spec.timeout, group.options
        )
        locations = [self._locations[rank] for rank in spec.ranks] if self._locations else []
        with torch.cuda.device(self.device) if self.device.type == "cuda" else nullcontext():
            for transport in choice.open_transports(context, locations, self.backend, spec.backend):
                with self._aborting:
                    dispatcher.transports.append(transport)
                    if self.aborted:
                        transport.abort()
                        raise Released("The group was abandoned while it formed.")
                if dispatcher.transports.count(transport) == 1:
                    transport.connect()
                dispatcher.log.checked &= not transport.returns_early
        if self.device.type == "cuda" and self.store.check([key := self._device_id_key(group)]):
            dispatcher.transports[-1].has_device_id = bool(self.store.get(key))

    def _store(self, prefix: str) -> Store:
        return PrefixStore(f"generation{self.generation}/{prefix}/", self.store)


def join(
    store: Store,
    rank: int,
    size: int,
    backend: str = "auto",
    device: torch.device | None = None,
    timeout: timedelta | None = None,
) -> World:
    """Make torch's default group a lasting one, in a process that no coordinator watches."""
    device = device or torch.device("cpu")
    visit = (store.add("nbdist/visits", 1) - 1) // size  # A script may join more than once.
    world = World(PrefixStore(f"nbdist/{visit}", store), rank, size, backend, device)
    name = "nccl" if device.type == "cuda" and backend != "gloo" else "gloo"
    seconds = timeout.total_seconds() if timeout else None
    world.form(1, [GroupSpec(WORLD, range(size), name, "default_pg", seconds)], 1)
    # A thread that wakes from a transport while Python is finalising would abort the process.
    atexit.register(world.close)
    atexit.register(world.settle, lambda record: record.early and record.awaited_ticket > 0)
    return world
