"""The table of collectives, and a call in the one form that every transport takes."""

import hashlib
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from nbdist.group import layout
from nbdist.protocol.reports import Signature

ANY_SOURCE = -1
TRANSFERS = ("send", "recv")
BITWISE_OPS = ("band", "bor", "bxor")
REDUCE_OPS = ("sum", "product", "min", "max", "avg", *BITWISE_OPS)
OPS_ON_BOOL = {"sum": "max", "product": "min"}  # Done on bytes, a sum would pass 1.

Shapes = tuple[tuple[int, ...], ...]


class Call:
    """One collective, send or receive. Ranks here count within the group.

    | name                    | inputs                   | outputs                  |
    | ----------------------- | ------------------------ | ------------------------ |
    | all_reduce              | one or more (coalesced)  | the same list            |
    | broadcast, reduce       | one                      | the same list            |
    | all_gather              | one                      | one per rank             |
    | gather                  | one                      | one per rank, on `root`  |
    | scatter                 | one per rank, on `root`  | one                      |
    | reduce_scatter          | one per rank             | one                      |
    | all_to_all              | one per rank             | one per rank             |
    | all_gather_single       | one or more (coalesced)  | as many, `size` x larger |
    | reduce_scatter_single   | one or more (coalesced)  | as many, `size` x less   |
    | all_to_all_single       | one, cut by `splits`     | one, cut by `splits`     |
    | barrier                 |                          |                          |
    | send                    | one; `root` is the peer  |                          |
    | recv                    |                          | one; `root` is the peer  |

    `splits` is (elements sent to each rank, elements received from each), for both all-to-alls.
    `digest` is 63 bits, and equal on the ranks exactly when their calls match, splits aside.
    """

    __slots__ = (
        "digest", "inputs", "name", "nbytes", "on_gpu", "op", "outputs", "root", "signature",
        "splits", "tag", "torch_op",
    )  # fmt: skip

    signature: Signature
    digest: int
    nbytes: int
    on_gpu: bool

    def __init__(
        self,
        name: str,
        inputs: list[Tensor],
        outputs: list[Tensor],
        op: str = "",
        root: int | None = None,
        torch_op: Any = None,
        splits: tuple[tuple[int, ...], tuple[int, ...]] | None = None,
        tag: int = 0,
    ) -> None:
        self.name = name
        self.inputs = inputs
        self.outputs = outputs
        self.op = op
        self.root = root
        self.torch_op = torch_op
        self.splits = splits
        self.tag = tag

    def with_tensors(self, inputs: list[Tensor], outputs: list[Tensor]) -> "Call":
        """The same call, as described, on other tensors of the same kinds."""
        call = Call(self.name, inputs, outputs, self.op, self.root, self.torch_op)
        call.tag, call.splits, call.on_gpu = self.tag, self.splits, self.on_gpu
        call.signature, call.digest, call.nbytes = self.signature, self.digest, self.nbytes
        return call

    def unwrap(self) -> None:
        """Put the tensor that holds its values in place of any that only stands for one."""
        in_place = self.inputs is self.outputs
        self.inputs = layout.with_own_memory(self.inputs, self.name)
        self.outputs = self.inputs if in_place else layout.with_own_memory(self.outputs, self.name)

    def is_plain(self) -> bool:
        for tensor in self.inputs if self.inputs is self.outputs else self.inputs + self.outputs:
            if not layout.is_plain(tensor):
                return False
        return True

    def check_writable(self) -> None:
        for tensor in self.outputs:
            layout.check_writable(tensor, self.name)

    def check_device(self, device: torch.device) -> None:
        for tensor in self.inputs if self.inputs is self.outputs else self.inputs + self.outputs:
            if tensor.get_device() != device.index:
                raise ValueError(
                    f"{self.name} got a tensor on {tensor.device}, but this rank's GPU is "
                    f"{device}. Move it with .to(device)."
                )

    def make_plain(self) -> Callable[[], None]:
        """Swap in plain copies where needed. The result writes them back to the real outputs."""
        return self._swap(layout.plain, layout.plain)

    def move_to_host(self) -> Callable[[], None]:
        """Swap in plain copies on the CPU. The result writes them back to the real outputs."""
        return self._swap(layout.copy_on_host, layout.empty_on_host)

    def _swap(
        self, for_input: Callable[[Tensor], Tensor], for_output: Callable[[Tensor], Tensor]
    ) -> Callable[[], None]:
        self.check_writable()
        originals, in_place = self.outputs, self.inputs is self.outputs
        self.inputs = [for_input(tensor) for tensor in self.inputs]
        self.outputs = copies = self.inputs if in_place else [for_output(t) for t in originals]

        def write_back() -> None:
            for original, copy in zip(originals, copies, strict=True):
                if original is not copy:
                    layout.overwrite(original, copy)

        return write_back


def _shapes(tensors: Sequence[Tensor]) -> Shapes:
    return tuple(tuple(tensor.shape) for tensor in tensors)


def _counts(tensors: Sequence[Tensor]) -> Shapes:
    return tuple((tensor.numel(),) for tensor in tensors)


def _own(call: Call, rank: int, size: int) -> Shapes:
    return _shapes(call.inputs)


def _per_rank(call: Call, pieces: list[Tensor], own: Tensor, rank: int, size: int) -> Shapes:
    """The shapes of a list with a piece for each rank, of which `own` is this rank's."""
    _check_length(call, pieces, size)
    if pieces[rank].numel() != own.numel():
        raise ValueError(
            f"{call.name}: this rank's tensor has shape {list(own.shape)}, but its place in the "
            f"list has shape {list(pieces[rank].shape)}. They must be the same size."
        )
    even = all(piece.numel() == own.numel() for piece in pieces)
    return _shapes([own]) if even else _shapes(pieces)


def _rooted(call: Call, pieces: list[Tensor], own: Tensor, rank: int, size: int) -> Shapes:
    if rank == call.root and len(_per_rank(call, pieces, own, rank, size)) > 1:
        raise ValueError(
            f"{call.name} needs tensors of one size, not {[list(t.shape) for t in pieces]}. "
            f"Pad them, or use nbdist.comm.{call.name}."
        )
    return _shapes([own])


def _multiple(call: Call, wholes: list[Tensor], parts: list[Tensor], size: int) -> Shapes:
    for whole, part in zip(wholes, parts, strict=True):
        if whole.numel() != part.numel() * size:
            raise ValueError(
                f"{call.name}: a tensor of shape {list(whole.shape)} cannot hold {size} of shape "
                f"{list(part.shape)}. It needs {part.numel() * size} elements."
            )
    return _shapes(parts)


def _exchange(call: Call, rank: int, size: int) -> Shapes:
    _check_length(call, call.inputs, size)
    _check_length(call, call.outputs, size)
    return ()


def _check_length(call: Call, pieces: list[Tensor], size: int) -> None:
    if len(pieces) != size:
        raise ValueError(
            f"{call.name} got a list of {len(pieces)} tensors. It needs {size}, one per rank."
        )


@dataclass(frozen=True)
class Collective:
    """`shapes` checks a call's tensors, and gives the shapes on which all ranks must agree."""

    shapes: Callable[[Call, int, int], Shapes]
    reduces: bool = False
    rooted: bool = False


COLLECTIVES: dict[str, Collective] = {
    "all_reduce": Collective(_own, reduces=True),
    "broadcast": Collective(_own, rooted=True),
    "reduce": Collective(_own, reduces=True, rooted=True),
    "all_gather": Collective(lambda c, r, n: _per_rank(c, c.outputs, c.inputs[0], r, n)),
    "all_gather_single": Collective(lambda c, r, n: _multiple(c, c.outputs, c.inputs, n)),
    "gather": Collective(lambda c, r, n: _rooted(c, c.outputs, c.inputs[0], r, n), rooted=True),
    "scatter": Collective(lambda c, r, n: _rooted(c, c.inputs, c.outputs[0], r, n), rooted=True),
    "reduce_scatter": Collective(
        lambda c, r, n: _per_rank(c, c.inputs, c.outputs[0], r, n), reduces=True
    ),
    "reduce_scatter_single": Collective(
        lambda c, r, n: _multiple(c, c.inputs, c.outputs, n), reduces=True
    ),
    "all_to_all": Collective(_exchange),
    "all_to_all_single": Collective(lambda c, r, n: ()),
    "barrier": Collective(lambda c, r, n: ()),
    "send": Collective(lambda c, r, n: _counts(c.inputs)),
    "recv": Collective(lambda c, r, n: _counts(c.outputs)),
}


def describe(call: Call, rank: int, ranks: Sequence[int]) -> tuple[Signature, int, int, bool]:
    """Check a call. Gives its signature, digest, size in bytes, and whether it is on a GPU."""
    collective = COLLECTIVES[call.name]
    tensors = call.inputs + call.outputs
    root = None
    if collective.rooted:
        if call.root is None or not 0 <= call.root < len(ranks):
            raise ValueError(
                f"{call.name}: the root is {call.root}, but this group's ranks count from 0 to "
                f"{len(ranks) - 1}."
            )
        root = ranks[call.root]
    shapes = collective.shapes(call, rank, len(ranks))
    dtype = _dtype(call, tensors)
    if collective.reduces:
        for tensor in call.inputs:
            _check_reduction(call, tensor.dtype)
    on_gpu = _device(call, tensors) == "cuda"
    rows = [math.prod(t.shape[1:]) for t in tensors] if call.name == "all_to_all_single" else ()
    signature = Signature(call.name, dtype, shapes, call.op, root, on_gpu, row_sizes=tuple(rows))
    sizes = (sum(_nbytes(t) for t in side) for side in (call.inputs, call.outputs))
    return signature, digest_of(signature), max(sizes), on_gpu


def digest_of(signature: Signature) -> int:
    # Dimensions of one change nothing in memory, and real code mixes [] and [1].
    shapes = tuple(tuple(n for n in shape if n != 1) for shape in signature.shapes)
    name = "send" if signature.name == "recv" else signature.name
    text = repr(tuple(signature.compared()._replace(name=name, shapes=shapes)))
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest()) >> 1


def _nbytes(tensor: Tensor) -> int:
    return 0 if tensor.is_sparse else math.prod(tensor.shape) * tensor.element_size()


def _dtype(call: Call, tensors: list[Tensor]) -> str:
    def name(tensor: Tensor) -> str:
        return ("sparse " if tensor.is_sparse else "") + str(tensor.dtype).removeprefix("torch.")

    for tensor in tensors:
        if tensor.layout != torch.strided and not (tensor.is_sparse and call.name == "all_reduce"):
            raise ValueError(
                f"{call.name} does not take {tensor.layout} tensors. Use tensor.to_dense(), or "
                "nbdist.broadcast_object."
            )
        if tensor.is_sparse and call.op != "sum":
            raise ValueError(f"Sparse tensors can be reduced with sum only, not {call.op}.")
    names = [name(tensor) for tensor in tensors]
    if len(set(names)) <= 1:
        return names[0] if names else ""
    inputs, outputs = names[: len(call.inputs)], names[len(call.inputs) :]
    if len(inputs) > 1 and inputs == outputs and not call.name.startswith("all_to_all"):
        return ",".join(inputs)
    raise ValueError(
        f"{call.name} got tensors of {' and '.join(sorted(set(names)))}. Convert them to one dtype."
    )


def _device(call: Call, tensors: list[Tensor]) -> str:
    devices = {tensor.device for tensor in tensors}
    if len(devices) > 1 or any(device.type not in ("cpu", "cuda") for device in devices):
        raise ValueError(
            f"{call.name} got tensors on {' and '.join(sorted(map(str, devices)))}. They must "
            "all be on the CPU, or all on this rank's GPU."
        )
    return devices.pop().type if devices else "cpu"


def _check_reduction(call: Call, dtype: torch.dtype) -> None:
    allowed: tuple[str, ...]
    if dtype.is_complex:
        allowed = ("sum", "avg")
    elif dtype.is_floating_point:
        allowed = ("sum", "product", "min", "max", "avg", "premul_sum")
    elif dtype == torch.bool:
        allowed = ("sum", "product", "min", "max", *BITWISE_OPS)
    else:
        allowed = REDUCE_OPS
    if call.op not in allowed:
        raise ValueError(
            f"{call.name} cannot take the {call.op} of {dtype} tensors. It can take their "
            f"{', '.join(allowed)}."
        )
