"""The process group that users see. It outlives its transports, since models keep hold of it."""

# One method here stands for several of torch's overloads.
# mypy: disable-error-code="override,assignment"

import math
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup, ReduceOp, Store, Work

from nbdist.group import torch_internals
from nbdist.group.calls import ANY_SOURCE, Call
from nbdist.group.dispatch import AllOf, CallWork, Dispatcher
from nbdist.protocol.reports import GroupSpec

Tensors = list[Tensor]

# A ReduceOp's hash is its kind's number, and the quickest way to it.
_OPS = {kind.value: name.lower() for name, kind in ReduceOp.RedOpType.__members__.items()}


@torch_internals.not_compiled
class LastingGroup(ProcessGroup):
    """Turns each of torch's calls into a Call for the current generation's dispatcher.

    Any thread may call it. It stays the same object, under the same name, through every recovery.
    """

    dispatcher: Dispatcher

    def __init__(self, spec: GroupSpec, rank: int, store: Store, device: torch.device) -> None:
        super().__init__(spec.ranks.index(rank), len(spec.ranks))  # type: ignore[call-arg,arg-type]
        self.spec = spec
        self.options: Any = None
        self._store = store
        self._device = device
        self._batch: list[CallWork] | None = None
        torch_internals.declare_devices(self, device)

    def allreduce(self, tensors: Any, opts: Any = None, op: Any = None) -> Work:
        tensors = tensors if type(tensors) is list else [tensors]
        return self._reduce("all_reduce", tensors, tensors, opts if op is None else op)

    allreduce_coalesced = allreduce

    def broadcast(self, tensors: Any, opts: Any = None, root: int = 0) -> Work:
        tensors = _listed(tensors)
        return self._run(Call("broadcast", tensors, tensors, "", _root(opts, root)), opts)

    def reduce(self, tensors: Any, opts: Any = None, op: Any = None, root: int = 0) -> Work:
        tensors = _listed(tensors)
        options = op if opts is None or isinstance(opts, int) else opts
        return self._reduce("reduce", tensors, tensors, options, _root(opts, root))

    def allgather(self, outputs: Any, inputs: Any, opts: Any = None) -> Work:
        return self._run(Call("all_gather", _listed(inputs), _only_list(outputs)), opts)

    def allgather_coalesced(self, outputs: Any, inputs: Tensors, opts: Any = None) -> Work:
        pieces = zip(zip(*outputs, strict=True), inputs, strict=True)
        return AllOf([self.allgather(list(by_rank), own, opts) for by_rank, own in pieces])

    def all_gather_single(self, output: Any, input: Any, opts: Any = None) -> Work:
        return self._run(Call("all_gather_single", _listed(input), _listed(output)), opts)

    _allgather_base = all_gather_single
    all_gather_single_coalesced = allgather_into_tensor_coalesced = all_gather_single

    def gather(self, outputs: Any, inputs: Any, opts: Any = None, root: int = 0) -> Work:
        call = Call("gather", _listed(inputs), _only_list(outputs), "", _root(opts, root))
        return self._run(call, opts)

    def gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        is_root = _root(opts, 0) == self.rank()
        pieces = list(output.view(self.size(), *input.shape).unbind()) if is_root else []
        return self.gather(pieces, input, opts)

    gather_into_tensor = gather_single

    def scatter(self, outputs: Any, inputs: Any, opts: Any = None, root: int = 0) -> Work:
        call = Call("scatter", _only_list(inputs), _listed(outputs), "", _root(opts, root))
        return self._run(call, opts)

    def reduce_scatter(self, outputs: Any, inputs: Any, opts: Any = None) -> Work:
        return self._reduce("reduce_scatter", _only_list(inputs), _listed(outputs), opts)

    def reduce_scatter_single(self, output: Any, input: Any, opts: Any = None) -> Work:
        return self._reduce("reduce_scatter_single", _listed(input), _listed(output), opts)

    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_single_coalesced = reduce_scatter_tensor_coalesced = reduce_scatter_single

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Work:
        call = Call("all_to_all", inputs, outputs)
        call.splits = tuple(t.numel() for t in inputs), tuple(t.numel() for t in outputs)
        return self._run(call, opts)

    def all_to_all_single(
        self,
        output: Tensor,
        input: Tensor,
        output_rows: Sequence[int],
        input_rows: Sequence[int],
        opts: Any = None,
    ) -> Work:
        call = Call("all_to_all_single", [input], [output])
        size = self.size()
        call.splits = _elements(input, input_rows, size), _elements(output, output_rows, size)
        return self._run(call, opts)

    alltoall_base = all_to_all_single

    def barrier(self, opts: Any = None) -> Work:
        if self.spec.backend == "nccl" and not getattr(opts, "asyncOp", True):
            # NCCL's own barrier waits for the work queued before it, and timing code counts on it.
            torch.cuda.current_stream(self._device).synchronize()
        return self._run(Call("barrier", [], []), opts)

    def monitored_barrier(self, timeout: Any = None, wait_all_ranks: bool = False) -> None:
        # The coordinator names the missing ranks, so a plain wait says more than a timeout.
        supervised = self.dispatcher.world.supervised
        self.barrier().wait(None if supervised else timeout)  # type: ignore[arg-type]

    def send(self, tensors: Tensors, dstRank: int, tag: int = 0) -> Work:
        return self._transfer(Call("send", tensors, [], "", self._peer(dstRank)), tag)

    def recv(self, tensors: Tensors, srcRank: int, tag: int = 0) -> Work:
        return self._transfer(Call("recv", [], tensors, "", self._peer(srcRank)), tag)

    def recv_anysource(self, tensors: Tensors, tag: int = 0) -> Work:
        return self._transfer(Call("recv", [], tensors, "", ANY_SOURCE), tag)

    def _start_coalescing(self, device: Any = None) -> None:
        self._batch = []

    def _end_coalescing(self, device: Any = None) -> Work:
        batch, self._batch = self._batch or [], None
        self.dispatcher.run_deferred(batch)
        return AllOf(batch)

    def drop_batch(self) -> None:
        """An exception leaves a coalescing block open."""
        self._batch = None
        torch_internals.close_coalescing(self)

    def shutdown(self) -> None:
        self.dispatcher.world.forget(self)

    def abort(self) -> None:
        self.dispatcher.log.down = True
        for transport in self.dispatcher.transports:
            transport.abort()

    def set_timeout(self, timeout: timedelta) -> None:
        """Limits are fixed when a group is made, and frameworks call this unasked."""

    def get_group_store(self) -> Store:
        return self._store

    def getBackendName(self) -> str:
        return "nbdist"  # "gloo" here sends DDP looking for a real gloo backend.

    def getGroupName(self) -> str:
        return self.spec.name

    def getGroupDesc(self) -> str:
        return self.spec.description

    def _get_backend(self, device: torch.device) -> Any:
        return _BackendView(self.spec.backend, self.dispatcher.transports[-1])

    def _get_sequence_number_for_group(self) -> int:
        return self.dispatcher.log.issued

    def __reduce__(self) -> tuple[Any, ...]:
        return torch_internals.group_named, (self.spec.name,)

    def __repr__(self) -> str:
        return f"<process group {self.spec.name} of ranks {list(self.spec.ranks)}>"

    def _run(self, call: Call, opts: Any) -> Work:
        return self.dispatcher.run(call, not getattr(opts, "asyncOp", True))

    def _reduce(
        self, name: str, inputs: Tensors, outputs: Tensors, opts: Any, root: int | None = None
    ) -> Work:
        try:
            op, blocking = opts.reduceOp, not opts.asyncOp
        except AttributeError:  # torch's short forms pass the op itself, or nothing.
            op = ReduceOp.SUM if opts is None else opts
            op, blocking = op if type(op) is ReduceOp else ReduceOp(op), False
        call = Call(name, inputs, outputs, _OPS[hash(op)], root, op)
        return self.dispatcher.run(call, blocking)

    def _transfer(self, call: Call, tag: int) -> Work:
        if not 0 <= tag < 2**30:
            raise ValueError(f"The tag is {tag}. Use one from 0 to {2**30 - 1}.")
        call.tag = tag
        if self._batch is None:
            return self.dispatcher.run(call, False)
        self._batch.append(self.dispatcher.defer(call))
        return self._batch[-1]

    def _peer(self, peer: int) -> int:
        if not 0 <= peer < self.size():
            raise ValueError(f"There is no rank {peer}: they count from 0 to {self.size() - 1}.")
        return peer


class _BackendView:
    """What torch's own code gets when it asks a group for its backend."""

    supports_coalescing = False  # `batch_isend_irecv` is batched by our wrapper instead.
    supports_splitting = False
    supports_time_estimate = False

    def __init__(self, name: str, transport: Any) -> None:
        self._name = name
        self._real = getattr(transport, "backend", None)

    def name(self) -> str:
        return self._name

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)


def _listed(tensors: Any) -> Tensors:
    return tensors if type(tensors) is list else [tensors]


def _only_list(lists: Any) -> Tensors:
    return list(lists[0] if lists and isinstance(lists[0], list | tuple) else lists)


def _root(opts: Any, default: int) -> int:
    return opts if isinstance(opts, int) else getattr(opts, "rootRank", default)


def _elements(tensor: Tensor, rows: Sequence[int], size: int) -> tuple[int, ...]:
    length = tensor.shape[0] if tensor.dim() else 1
    given = list(rows)
    rows = given or [length // size] * size
    if len(rows) != size or sum(rows) != length or min(rows) < 0:
        raise ValueError(
            f"all_to_all_single cannot split {length} rows {given or 'evenly'} among {size} "
            f"ranks. Give {size} split sizes that add up to {length}."
        )
    return tuple(count * math.prod(tensor.shape[1:]) for count in rows)
