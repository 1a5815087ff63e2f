"""CUDA graphs that captured our calls.

A replay makes the calls again, unseen, so it is recorded here. And NCCL cannot free a
communicator while a graph holds it, so such graphs end with their group's generation.
"""

import copy
import functools
import sys
import traceback
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager, ExitStack, suppress
from typing import Any, Protocol
from weakref import WeakKeyDictionary, WeakSet

import torch

from nbdist.errors import DistributedError
from nbdist.group import cuda_internals
from nbdist.group.calls import Call

Graph = torch.cuda.CUDAGraph

_COMPILERS_GRAPHS = "torch._inductor.cudagraph_trees"


class Recorder(Protocol):
    """The dispatcher of a group whose calls were captured."""

    def check_replay(self, calls: list[Call]) -> Any: ...

    def record_replay(self, calls: list[Call]) -> None: ...


_being_captured: WeakSet[Graph] = WeakSet()
_calls: WeakKeyDictionary[Graph, dict[Recorder, list[Call]]] = WeakKeyDictionary()
_steps: WeakKeyDictionary[Graph, WeakSet[Any]] = WeakKeyDictionary()
_released: WeakSet[Graph] = WeakSet()
_compiled: WeakSet[Graph] = WeakSet()  # Those that torch.compile has captured.
# The step guard's, which alone notes steps. It takes an optimiser and the graph's communicators.
around_replayed_step: Callable[[Any, list[Any]], AbstractContextManager[None]] | None = None


@functools.cache
def watch() -> None:
    cuda_internals.on_capture(_on_capture)
    # torch's hook at a replay's end is not told whether the launch failed, so it would record
    # calls that were never made.
    cuda_internals.wrap_graph_method("replay", _replay)
    cuda_internals.wrap_graph_method("reset", _reset)


def note(recorder: Recorder, call: Call) -> None:
    """The graph that is being captured makes this call."""
    described = copy.copy(call)
    described.inputs = described.outputs = []
    for graph in _being_captured:
        _calls.setdefault(graph, {}).setdefault(recorder, []).append(described)


def note_step(optimizer: Any) -> None:
    """The graph that is being captured takes this optimiser's step."""
    for graph in _being_captured:
        _steps.setdefault(graph, WeakSet()).add(optimizer)


def release(recorders: Collection[Recorder]) -> list[Graph]:
    """Reset the graphs that hold these groups' communicators. Gives those that the user made."""
    holders = [graph for graph, calls in _calls.items() if not calls.keys().isdisjoint(recorders)]
    own = [graph for graph in holders if graph not in _compiled]
    if len(own) < len(holders):
        torch.compiler.reset()  # The only way to have it capture them again.
    for graph in holders:
        with suppress(RuntimeError):  # Its capture may have failed half way.
            graph.reset()
        _released.add(graph)
    return own


def _on_capture(graph: Graph) -> None:
    _being_captured.clear()
    _being_captured.add(graph)
    _released.discard(graph)
    stack = traceback.walk_stack(sys._getframe())
    if any(frame.f_globals.get("__name__") == _COMPILERS_GRAPHS for frame, _ in stack):
        _compiled.add(graph)


def _reset(original: Callable[..., None], graph: Graph) -> None:
    _calls.pop(graph, None)
    _steps.pop(graph, None)
    original(graph)


def _replay(original: Callable[..., None], graph: Graph) -> None:
    if graph in _released:
        raise DistributedError(
            "This CUDA graph captured calls on a group that has since been re-formed after a "
            "fault, or destroyed. Capture it again."
        )
    captured = _calls.get(graph, {})
    with ExitStack() as steps:
        queues = [recorder.check_replay(calls) for recorder, calls in captured.items()]
        for optimizer in _steps.get(graph, ()):
            assert around_replayed_step is not None
            steps.enter_context(around_replayed_step(optimizer, queues))
        original(graph)
        for recorder, calls in captured.items():
            recorder.record_replay(calls)
