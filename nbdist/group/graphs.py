"""CUDA graphs that captured our calls.

A replay makes the calls again, unseen, so it is recorded here. And NCCL cannot free a
communicator while a graph holds it, so such graphs end with their group's generation.
"""

import copy
import functools
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import Any, Protocol
from weakref import WeakKeyDictionary, WeakSet

import torch

from nbdist.errors import DistributedError
from nbdist.group import cuda_internals
from nbdist.group.calls import Call

Graph = torch.cuda.CUDAGraph


class Recorder(Protocol):
    """The dispatcher of a group whose calls were captured."""

    def check_replay(self, calls: list[Call]) -> None: ...

    def record_replay(self, calls: list[Call]) -> None: ...


_being_captured: WeakSet[Graph] = WeakSet()
_calls: WeakKeyDictionary[Graph, dict[Recorder, list[Call]]] = WeakKeyDictionary()
_released: WeakSet[Graph] = WeakSet()


@functools.cache
def watch() -> None:
    cuda_internals.wrap_graph_method("capture_begin", _capture_begin)
    cuda_internals.wrap_graph_method("replay", _replay)
    cuda_internals.wrap_graph_method("reset", _reset)


def note(recorder: Recorder, call: Call) -> None:
    """The graph that is being captured makes this call."""
    described = copy.copy(call)
    described.inputs = described.outputs = []
    for graph in _being_captured:
        _calls.setdefault(graph, {}).setdefault(recorder, []).append(described)


def release(recorders: Collection[Recorder]) -> list[Graph]:
    """Reset the graphs that hold these groups' communicators, and give them."""
    holders = [graph for graph, calls in _calls.items() if not calls.keys().isdisjoint(recorders)]
    for graph in holders:
        with suppress(RuntimeError):  # Its capture may have failed half way.
            graph.reset()
        _released.add(graph)
    return holders


def _capture_begin(original: Callable[..., None], graph: Graph, *args: Any, **kwargs: Any) -> None:
    original(graph, *args, **kwargs)
    _being_captured.clear()
    _being_captured.add(graph)
    _released.discard(graph)


def _reset(original: Callable[..., None], graph: Graph) -> None:
    _calls.pop(graph, None)
    original(graph)


def _replay(original: Callable[..., None], graph: Graph) -> None:
    if graph in _released:
        raise DistributedError(
            "This CUDA graph captured calls on a group that has since been re-formed after a "
            "fault, or destroyed. Capture it again."
        )
    captured = _calls.get(graph, {})
    for recorder, calls in captured.items():
        recorder.check_replay(calls)
    original(graph)
    for recorder, calls in captured.items():
        recorder.record_replay(calls)
