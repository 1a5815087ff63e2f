"""The process group that users see. It outlives its transports, since models keep hold of it."""

# One method here stands for several of torch's overloads.
# mypy: disable-error-code="override,assignment"

import copy
import math
from collections.abc import Sequence
from datetime import timedelta
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup, ReduceOp, Store, Work

from nbdist.group import operator_internals, plans, shortcuts, torch_internals
from nbdist.group.calls import ANY_SOURCE, Call
from nbdist.group.dispatch import Dispatcher
from nbdist.group.observers import observable
from nbdist.group.transports.base import FOREVER
from nbdist.group.works import AllOf, CallWork
from nbdist.protocol.reports import GroupSpec

Tensors = list[Tensor]

# A ReduceOp's hash is its kind's number, and the quickest way to it.
_OPS = {kind.value: name.lower() for name, kind in ReduceOp.RedOpType.__members__.items()}
_NO_TIMEOUT = timedelta(0)


@torch_internals.not_compiled
class ReconfigurableGroup(ProcessGroup):
    """Turns each of torch's calls into a Call for the current generation's dispatcher.

    Any thread may call it. It stays the same object, under the same name, through every recovery.
    """

    dispatcher: Dispatcher

    def __init__(self, spec: GroupSpec, rank: int, store: Store, device: torch.device) -> None:
        place = spec.ranks.index(rank), len(spec.ranks)
        try:  # With its store, which C++ reads without asking us.
            super().__init__(store, *place)
        except TypeError:  # Older versions have no such constructor for a subclass.
            super().__init__(*place)  # type: ignore[call-arg,arg-type]
        self.spec = spec
        self.options: Any = None
        self.timeout = spec.timeout
        self.view: Any = None  # The library's, which it keeps here.
        self._store = store
        self._device = device
        self._batch: list[CallWork] | None = None  # The transfers of an open coalescing block,
        self._coalesced: list[Work] = []  # and its collectives.
        torch_internals.declare_devices(self, device)

    @observable("allreduce")
    def allreduce(self, tensors: Any, opts: Any = None, op: Any = None) -> Work:
        tensors = _listed(tensors)
        return self._reduce("all_reduce", tensors, tensors, opts if op is None else op)

    @observable("allreduce_coalesced")
    def allreduce_coalesced(self, tensors: Tensors, opts: Any = None) -> Work:
        return self._reduce("all_reduce", tensors, tensors, opts)

    @observable("broadcast")
    def broadcast(self, tensors: Any, opts: Any = None, root: int = 0) -> Work:
        tensors = _listed(tensors)
        return self._run(opts, "broadcast", tensors, tensors, _root(opts, root))

    @observable("reduce")
    def reduce(self, tensors: Any, opts: Any = None, op: Any = None, root: int = 0) -> Work:
        tensors = _listed(tensors)
        options = op if opts is None or isinstance(opts, int) else opts
        return self._reduce("reduce", tensors, tensors, options, _root(opts, root))

    @observable("allgather")
    def allgather(self, outputs: Any, inputs: Any, opts: Any = None) -> Work:
        return self._run(opts, "all_gather", _listed(inputs), _only_list(outputs))

    @observable("allgather_coalesced")
    def allgather_coalesced(self, outputs: Any, inputs: Tensors, opts: Any = None) -> Work:
        pieces = list(zip(zip(*outputs, strict=True), inputs, strict=True))
        return AllOf([self._run(opts, "all_gather", [own], list(rest)) for rest, own in pieces])

    @observable("all_gather_single")
    def all_gather_single(self, output: Any, input: Any, opts: Any = None) -> Work:
        return self._run(opts, "all_gather_single", _listed(input), _listed(output))

    @observable("all_gather_single_coalesced")
    def all_gather_single_coalesced(self, outputs: Any, inputs: Any, opts: Any = None) -> Work:
        return self._run(opts, "all_gather_single", inputs, outputs)

    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced

    @observable("gather")
    def gather(self, outputs: Any, inputs: Any, opts: Any = None, root: int = 0) -> Work:
        return self._run(opts, "gather", _listed(inputs), _only_list(outputs), _root(opts, root))

    @observable("gather_single")
    def gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        root = _root(opts, 0)
        pieces = output.view(self.size(), *input.shape).unbind() if root == self.rank() else ()
        return self._run(opts, "gather", [input], list(pieces), root)

    gather_into_tensor = gather_single

    @observable("scatter")
    def scatter(self, outputs: Any, inputs: Any, opts: Any = None, root: int = 0) -> Work:
        return self._run(opts, "scatter", _only_list(inputs), _listed(outputs), _root(opts, root))

    @observable("reduce_scatter")
    def reduce_scatter(self, outputs: Any, inputs: Any, opts: Any = None) -> Work:
        return self._reduce("reduce_scatter", _only_list(inputs), _listed(outputs), opts)

    @observable("reduce_scatter_single")
    def reduce_scatter_single(self, output: Any, input: Any, opts: Any = None) -> Work:
        return self._reduce("reduce_scatter_single", _listed(input), _listed(output), opts)

    @observable("reduce_scatter_single_coalesced")
    def reduce_scatter_single_coalesced(self, outputs: Any, inputs: Any, opts: Any = None) -> Work:
        return self._reduce("reduce_scatter_single", inputs, outputs, opts)

    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced

    @observable("alltoall")
    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Work:
        splits = tuple(t.numel() for t in inputs), tuple(t.numel() for t in outputs)
        return self._run(opts, "all_to_all", inputs, outputs, splits=splits)

    @observable("all_to_all_single")
    def all_to_all_single(
        self,
        output: Tensor,
        input: Tensor,
        output_rows: Sequence[int],
        input_rows: Sequence[int],
        opts: Any = None,
    ) -> Work:
        size = self.size()
        splits = _elements(input, input_rows, size), _elements(output, output_rows, size)
        return self._run(opts, "all_to_all_single", [input], [output], splits=splits)

    alltoall_base = all_to_all_single

    @observable("barrier")
    def barrier(self, opts: Any = None) -> Work:
        if self.spec.backend != "nccl":
            return self._run(opts, "barrier", [], [])
        # NCCL's own barrier follows its group's earlier calls, and the work on the current stream.
        world, log = self.dispatcher.world, self.dispatcher.log
        earlier = log.issued

        def follow() -> None:
            world.complete(lambda r: r.log is log and 0 < r.seq <= earlier and r.thread is None)
            torch.cuda.current_stream(self._device).synchronize()

        if getattr(opts, "asyncOp", True):
            return AllOf([self._run(opts, "barrier", [], [], planned=False)], then=follow)
        follow()
        return self._run(opts, "barrier", [], [], planned=False)

    @observable("monitored_barrier")
    def monitored_barrier(self, timeout: Any = None, wait_all_ranks: bool = False) -> None:
        """A rank that will never come is diagnosed at once, so the timeout is for slow ones."""
        seconds = timeout.total_seconds() if timeout else None
        place = f"{self.dispatcher.log.name} {self.dispatcher.world.generation} "
        place += str(self.dispatcher.log.issued)
        keys = {rank: f"monitored_barrier/{rank}" for rank in self.spec.ranks}
        self._store.set(keys[self.dispatcher.world.rank], place)
        try:
            self.dispatcher.run(Call("barrier", [], []), True, seconds)
        except TimeoutError:
            store, here = self._store, place.encode()
            late = [
                r for r, key in keys.items() if not store.check([key]) or store.get(key) != here
            ]
            noun = "Ranks" if len(late) > 1 else "Rank"
            who = f"{noun} {', '.join(map(str, late))}" if late else "A rank"
            raise RuntimeError(
                f"{who} did not reach monitored_barrier within {seconds} s."
            ) from None

    @observable("send")
    def send(self, tensors: Tensors, dstRank: int, tag: int = 0) -> Work:
        return self._transfer("send", tensors, [], self._peer(dstRank), tag)

    @observable("recv")
    def recv(self, tensors: Tensors, srcRank: int, tag: int = 0) -> Work:
        return self._transfer("recv", [], tensors, self._peer(srcRank), tag)

    @observable("recv_anysource")
    def recv_anysource(self, tensors: Tensors, tag: int = 0) -> Work:
        return self._transfer("recv", [], tensors, ANY_SOURCE, tag)

    def _start_coalescing(self, device: Any = None) -> None:
        self._batch, self._coalesced = [], []
        self.dispatcher.log.batching = True

    def _end_coalescing(self, device: Any = None) -> Work:
        batch, self._batch = self._batch or [], None
        started, self._coalesced = self._coalesced, []
        self.dispatcher.log.batching = False
        with operator_internals.hidden():
            self.dispatcher.run_deferred(batch)
        return AllOf([*started, *batch])

    def drop_batch(self) -> None:
        """An exception leaves a coalescing block open."""
        self._batch, self._coalesced = None, []
        self.dispatcher.log.batching = False
        torch_internals.close_coalescing(self)

    def shutdown(self) -> None:
        self.dispatcher.world.forget(self)

    def abort(self) -> None:
        self.dispatcher.log.down = True
        for transport in self.dispatcher.transports:
            transport.abort()

    def set_timeout(self, timeout: timedelta | None) -> None:
        self.timeout = timeout.total_seconds() if timeout else self.spec.timeout
        for transport in self.dispatcher.transports:
            transport.set_timeout(self.timeout)
        shortcuts.forget()

    def get_group_store(self) -> Store:
        return self._store

    def getBackendName(self) -> str:
        return "nbdist"  # "gloo" here sends DDP looking for a real gloo backend.

    def getGroupName(self) -> str:
        return self.spec.name

    def getGroupDesc(self) -> str:
        return self.spec.description

    def _get_backend(self, device: torch.device) -> Any:
        return _BackendView(self)

    get_backend = _get_backend

    def _get_sequence_number_for_group(self) -> int:
        return self.dispatcher.log.issued

    def _unsupported(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise torch_internals.unsupported("This method of a process group")

    split_group = merge_remote_group = _register_on_completion_hook = _unsupported
    _enable_collectives_timing = _wait_for_pending_works = reconfigure = new_window = _unsupported
    register_pre_hook = register_post_hook = register_abort_hook = _unsupported

    def __reduce__(self) -> tuple[Any, ...]:
        return torch_internals.group_named, (self.spec.name,)

    def __repr__(self) -> str:
        return f"<process group {self.spec.name} of ranks {list(self.spec.ranks)}>"

    def _run(
        self,
        opts: Any,
        name: str,
        inputs: Tensors,
        outputs: Tensors,
        root: int | None = None,
        op: Any = None,
        splits: Any = None,
        planned: bool = True,
    ) -> Work:
        blocking, timeout = not getattr(opts, "asyncOp", True), getattr(opts, "timeout", None)
        limit = timeout.total_seconds() if timeout and timeout > _NO_TIMEOUT else None
        op_name = "" if op is None else _OPS[hash(op)]
        if planned and limit is None and op_name != "premul_sum":
            fields = name, inputs, outputs, op_name, root, splits
            work = plans.submit(self.dispatcher, blocking, *fields)
        else:
            call = Call(name, inputs, outputs, op_name, root, op, splits)
            work = self.dispatcher.run(call, blocking, limit)
        if self._batch is not None:
            self._coalesced.append(work)
        return work

    def _reduce(
        self, name: str, inputs: Tensors, outputs: Tensors, opts: Any, root: int | None = None
    ) -> Work:
        op = getattr(opts, "reduceOp", opts)  # torch's short forms pass the op itself, or nothing.
        if type(op) is not ReduceOp:
            op = ReduceOp(ReduceOp.SUM if op is None else op)
        return self._run(opts, name, inputs, outputs, root, op)

    def _transfer(self, name: str, inputs: Tensors, outputs: Tensors, peer: int, tag: int) -> Work:
        if not 0 <= tag < 2**30:
            raise ValueError(f"The tag is {tag}. Use one from 0 to {2**30 - 1}.")
        if self._batch is None:
            blocking = peer != ANY_SOURCE and torch_internals.in_blocking_transfer()
            fields = name, inputs, outputs, "", peer, None, tag
            return plans.submit(self.dispatcher, blocking, *fields)
        self._batch.append(self.dispatcher.defer(Call(name, inputs, outputs, "", peer, tag=tag)))
        return self._batch[-1]

    def _peer(self, peer: int) -> int:
        if not 0 <= peer < self.size():
            raise ValueError(f"There is no rank {peer}: they count from 0 to {self.size() - 1}.")
        return peer


class _BackendView:
    """What torch's own code gets when it asks a group for its backend.

    It gives out nothing of the real one's, such as its communicator, which a heal would free.
    """

    supports_coalescing = False  # `batch_isend_irecv` is batched by our wrapper instead.
    supports_splitting = supports_shrinking = supports_time_estimate = False

    def __init__(self, group: ReconfigurableGroup) -> None:
        self._group = group
        self.set_timeout = self._set_default_timeout = group.set_timeout
        self.rank, self.size = group.rank, group.size

    def name(self) -> str:
        return self._group.spec.backend

    @property
    def options(self) -> Any:
        is_nccl = self.name() == "nccl"
        kind: Any = dist.ProcessGroupNCCL.Options if is_nccl else dist.ProcessGroupGloo._Options  # type: ignore[attr-defined]
        options = copy.copy(self._group.options) if is_nccl and self._group.options else kind()
        options._timeout = timedelta(seconds=self._group.timeout or FOREVER.total_seconds())
        return options

    def supports_tensor_alloc(self, device: Any) -> bool:
        return False

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(str(torch_internals.unsupported(f"A backend's {name}")))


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
