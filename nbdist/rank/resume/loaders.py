"""Keeps a data loader's workers at their places, so that no batch is read a second time.

A worker's state is its random generators, its copies of the data set and of `collate_fn`, and its
iterator. A request reaches it through its queue of indices: unpickling the request answers it, and
then tells the worker that the queue was empty. So any loader's workers can be asked.
"""

import ctypes
import math
import queue
import sys
import time
from collections import deque
from collections.abc import Iterable, Mapping
from contextlib import suppress
from types import FrameType, FunctionType, MethodType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.data import DataLoader, _utils, dataloader

from nbdist.rank.resume import fingerprints, objects, streams, ways
from nbdist.rank.resume.recipes import Recipe, Unkeepable, filled, rebuilder, reducer
from nbdist.rank.resume.streams import WORKERS, Call, Reader, Writer
from nbdist.rank.state import randomness
from nbdist.serialization import references

_HOST = torch.device("cpu")
_ANSWER = "nbdist"
_PLUMBING = {
    "_workers", "_index_queues", "_data_queue", "_worker_result_queue", "_workers_done_event",
    "_pin_memory_thread", "_pin_memory_thread_done_event", "_worker_pids_set", "_shutdown",
}  # fmt: skip
_ROOTS = ("dataset", "collate_fn")  # What a new worker inherits from its rank.
_LOCALS = (*_ROOTS, "fetcher", "iteration_end", "shared_rng", "incremental_worker_state")
_MAX_ATTEMPTS = 20
MAX_SECONDS = 120.0
_own_parts: dict[ways.Way, tuple[Any, int]] = {}  # A worker's large parts, with their fingerprints.


class Workers(NamedTuple):
    """What a loader's iterator needs to go on with new workers."""

    own: dict[str, Any]  # Its attributes.
    fetched: list[Any]  # What the workers had sent ahead.
    states: dict[int, tuple[int, bytes]]  # A stream of pickles, for each that is still at work.
    context: str


def has_workers(iterator: Any) -> bool:
    return isinstance(iterator, dataloader._BaseDataLoaderIter) and "_workers" in vars(iterator)


@reducer(dataloader._BaseDataLoaderIter)
def _iterator(writer: Writer, iterator: Any) -> Recipe:
    if not has_workers(iterator):
        return objects.instance(writer, iterator)
    if iterator._shutdown:
        own = {name: each for name, each in vars(iterator).items() if name not in _PLUMBING}
        return filled(ended_iterator, (type(iterator),), objects.update_attributes, own)
    return filled(ended_iterator, (type(iterator),), fill_iterator, *ask(iterator, MAX_SECONDS))


@rebuilder
def ended_iterator(reader: Reader, kind: type) -> Any:
    iterator = objects.shell(reader, kind)
    iterator._shutdown = True
    return iterator


@rebuilder
def fill_iterator(reader: Reader, iterator: Any, state: tuple[Any, ...]) -> None:
    reader.at_finish(WORKERS, lambda: revive(iterator, Workers(*state)))


def ask(iterator: Any, seconds: float) -> Workers:
    """Get the state of each worker, once it has fetched all that it has been asked for."""
    if not isinstance(iterator._data_queue, _Ahead):
        iterator._data_queue = _Ahead(iterator._data_queue, [])
    inbox, ticket = iterator._data_queue, time.monotonic()
    states: dict[int, Any] = {}
    working = [n for n in range(iterator._num_workers) if _is_at_work(iterator, n)]
    roots = {name: getattr(iterator, f"_{name}") for name in _ROOTS}
    _request_states([iterator._index_queues[n] for n in working], roots, ticket)
    seconds += 2 * len(working) * (time.monotonic() - ticket)  # Each has as much to read.
    while len(states) < len(working):
        try:
            key, data = inbox.queue.get(timeout=0.1)
        except queue.Empty:
            alive = all(iterator._workers[n].is_alive() for n in working)
            if alive and time.monotonic() - ticket < seconds:
                continue
            raise Unkeepable("its workers do not answer") from None
        if key != _ANSWER:
            inbox.fetched.append((key, data))
        elif data[0] == ticket:
            states[data[1]] = data[2]
    if failure := next((each for each in states.values() if isinstance(each, str)), None):
        raise Unkeepable(f"in a worker of it, {failure}")
    own = {name: each for name, each in vars(iterator).items() if name not in _PLUMBING}
    own["_workers_status"] = list(own["_workers_status"])  # Ending the workers changes it.
    context = type(iterator._workers[0])._start_method or ""
    return Workers(own, list(inbox.fetched), {n: tuple(s) for n, s in states.items()}, context)


def revive(iterator: Any, workers: Workers) -> None:
    """Give an iterator new workers, which go on where those had got to."""
    own, is_stateful = workers.own, "_snapshot_interval" in workers.own
    if vars(iterator).get("_workers"):
        iterator._shutdown_workers()
    loader = DataLoader(
        own["_dataset"],
        1 if own["_auto_collation"] else None,
        num_workers=own["_num_workers"],
        collate_fn=own["_collate_fn"],
        pin_memory=own["_pin_memory"],
        worker_init_fn=own["_worker_init_fn"],
        multiprocessing_context=workers.context or None,
        generator=torch.Generator(),
    )
    # With no index to send, it fetches nothing, and leaves the real sampler alone.
    vars(loader)["batch_sampler" if own["_auto_collation"] else "sampler"] = []
    vars(loader)["snapshot_every_n_steps"] = None
    type(iterator).__init__(iterator, loader, *[None] * is_stateful)
    vars(iterator).update(own)
    iterator._data_queue = _Ahead(iterator._data_queue, workers.fetched)
    for number, indices in enumerate(iterator._index_queues):
        indices.put(Call(_take_over, (workers.states.get(number),)))


def _is_at_work(iterator: Any, number: int) -> bool:
    return bool(iterator._persistent_workers or iterator._workers_status[number])


class _Ahead:
    """An iterator's queue of batches, with those first that were taken out of it early."""

    def __init__(self, rest: Any, fetched: Iterable[Any]) -> None:
        self.queue, self.fetched = rest, deque(fetched)

    def get(self, timeout: float | None = None) -> Any:
        while not self.fetched:
            if (item := self.queue.get(timeout=timeout))[0] != _ANSWER:
                return item
        return self.fetched.popleft()


def _request_states(queues: list[Any], roots: dict[str, Any], ticket: float) -> None:
    """Ask in two steps, so that the workers read their large parts while the rank reads its own."""
    parts = _large_parts(roots) if queues else {}
    for each in queues:
        each.put(Call(_read_parts, (list(parts),)))
    large = {way: fingerprints.of(part) for way, part in parts.items()}
    # A method's object is searched for its handles like the data set, and may be the data set.
    is_read = queues and not isinstance(roots["collate_fn"], MethodType)
    collate = fingerprints.of(roots["collate_fn"]) if is_read else None
    for each in queues:
        each.put(Call(_answer, (ticket, large, collate)))


def _large_parts(roots: dict[str, Any]) -> dict[ways.Way, Any]:
    """Find each part of a data set that a new worker had better inherit."""
    parts = {}

    def inside(value: Any, trail: Any) -> references.Steps:
        if fingerprints.is_large(value):
            way = ways.of(trail)
            if all(
                type(key) in references.SCALARS and form != references.UNNAMED for form, key in way
            ):
                parts[way] = value
        elif not isinstance(value, Tensor | type | FunctionType | type(sys)):
            return references.contents(value)
        return ()

    deque(references.search(references.roots(roots), inside, {}), maxlen=0)
    return parts


# In a worker.


def _loop() -> FrameType:
    frame: Any = sys._getframe()
    while frame.f_code.co_name != "_worker_loop":
        frame = frame.f_back
    return frame


def _roots(names: Mapping[str, Any]) -> dict[str, Any]:
    return {name: names[name] for name in _ROOTS}


def _read_parts(large: list[ways.Way]) -> None:
    roots = _roots(_loop().f_locals)
    _own_parts.clear()
    for way in large:
        with suppress(Exception):  # This worker's copy has no such part.
            part = ways.follow(roots, way)
            if (fingerprint := fingerprints.of(part)) is not None:
                _own_parts[way] = part, fingerprint
    raise queue.Empty


def _answer(ticket: float, large: dict[ways.Way, int | None], collate: int | None) -> None:
    names = dict(_loop().f_locals)
    try:
        state: Any = _write_worker(names, large, collate)
    except Exception as error:
        state = str(error)
    names["data_queue"].put((_ANSWER, (ticket, names["worker_id"], state)))
    raise queue.Empty


def _write_worker(
    names: dict[str, Any], large: dict[ways.Way, int | None], collate: int | None
) -> tuple[int, bytes]:
    """Write a worker's state. `large` and `collate` are the fingerprints of its rank's."""
    roots = _roots(names)
    left_out = [(part, way) for way, (part, own) in _own_parts.items() if own == large[way]]
    _own_parts.clear()
    state = {name: names[name] for name in _LOCALS if name in names}
    state |= {"info": _utils.worker._worker_info, "random": randomness.capture(_HOST)}
    main = vars(sys.modules["__main__"])
    # A new worker inherits the cells' variables, and must not get copies of their classes.
    inherited = {
        id(v): Call(streams.attribute_of, ("__main__", n))
        for n, v in main.items()
        if isinstance(v, type | FunctionType)
    }
    inherited[id(main)] = Call(streams.namespace, ())
    for _ in range(_MAX_ATTEMPTS):
        outside = {
            id(part): Call(streams.outside, (way,)) for part, way in left_out if part is not None
        }
        writer = Writer(objects.choose, inherited | outside)
        writer.in_worker, writer.inline_bytes = True, math.inf
        try:
            writer.write(streams.result, "state", state)
            return writer.count, writer.file.getvalue()
        except Exception as error:
            # Such as a handle, which a new worker has its own of, or opens as it needs it.
            holder = ways.to_holder(writer.latest, roots)
            if holder is None or len(holder[1]) == 1:
                holder = roots["collate_fn"], ((references.KEY, "collate_fn"),)
                is_unchanged = collate is not None and collate == fingerprints.of(holder[0])
                if id(holder[0]) in outside or not is_unchanged:  # The first: it is the data set's.
                    raise Unkeepable(
                        f"a {type(writer.latest).__name__} cannot be kept: {error}"
                    ) from None
            left_out.append(holder)
    raise Unkeepable("too many parts of the data set cannot be kept")


def _take_over(stream: tuple[int, bytes] | None) -> None:
    """Become the worker that wrote this. With nothing, end as that one had."""
    frame = _loop()
    state: dict[str, Any] = {"iteration_end": True}
    names = frame.f_locals
    try:
        state = state if stream is None else _read_worker(names, *stream)
    except Exception:
        state = {"init_exception": _utils.worker.ExceptionWrapper(where="as a worker was resumed")}
    for name, value in state.items():
        names[name] = value
    if sys.version_info < (3, 13):
        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), 0)
    if stream is not None:
        raise queue.Empty


def _read_worker(names: Mapping[str, Any], count: int, data: bytes) -> dict[str, Any]:
    roots = _roots(names)
    reader = Reader(data, vars(sys.modules["__main__"]), _HOST)
    reader.outside = lambda way: ways.follow(roots, way)
    reader.read(count)
    reader.finish()
    state = reader.results["state"]
    _utils.worker._worker_info = state.pop("info")
    randomness.restore(state.pop("random"), _HOST)
    return state
