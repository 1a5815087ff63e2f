"""Puts a snapshot back into a rank's variables, in place wherever something may refer to them."""

import pickle
import random
from collections import deque
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from contextlib import ExitStack, suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader

from nbdist.cgroups import free_memory
from nbdist.diagnostics import wording
from nbdist.rank.checkpoint import attributes, optimizer_states, saving, state
from nbdist.rank.checkpoint.index import Index, Piece, Refused, Source, Variable
from nbdist.rank.state import shards, tensors
from nbdist.serialization.sharded import is_dtensor

_MAX_DIFFERENCES = 3
_COPIES_TO_TRY = 3  # Of a state, that memory must have room for.

IsOwn = Callable[[str, Any], bool]  # Whether this is the object that the name or key stood for.


class Restoration:
    """Checks a snapshot against the variables, and then applies it. Main thread only."""

    def __init__(
        self,
        source: Source,
        rank: int,
        size: int,
        device: torch.device,
        namespace: MutableMapping[str, Any],
        is_own: IsOwn,
    ) -> None:
        self.reshards = source.size != size
        self._source, self._rank = source, 0 if self.reshards else rank
        self.index: Index = source.index(self._rank)
        self._device, self._namespace, self._is_own = device, namespace, is_own
        self._targets: dict[str, Tensor] = {}  # Written in place.
        self._meshes: dict[str, Any] = {}  # For the other DTensors.
        self.tensors: dict[str, Tensor] = {}
        self._shares: dict[str, Any] = {}  # The states of ZeRO's optimisers, on other ranks.
        self._undo = ExitStack()  # Of what checking has changed.

    def check(self) -> None:
        variables = self.index.variables
        for name, kept in variables.items():
            self._check_kind(name, kept)
        built = {
            n: self._namespace[n] for n, k in variables.items() if k.kind in ("module", "optimizer")
        }
        for name in (name for name in built if variables[name].kind == "optimizer"):
            if not (self.reshards and optimizer_states.is_partitioned(built[name])):
                own = self._outline(name, variables[name])
                optimizer_states.regroup(built[name], own, built.values(), self._undo)
        states = state.of_variables(built, {name: variables[name].layout for name in built})
        for name, kept in variables.items():
            # Asking a data loader for its state would start its workers, and draw a random number.
            if kept.kind == "stateful" and not isinstance(self._namespace[name], DataLoader):
                with suppress(Refused):  # A new object may have no state to give yet.
                    states |= state.of_variables({name: self._namespace[name]})
            if self.reshards and optimizer_states.is_partitioned(built.get(name)):
                self._shares[name] = optimizer_states.share_of(self._source, name, states[name])
                continue
            if kept.kind != "value":
                live = saving.layout(self._namespace[name], states.get(name))
                _compare(name, kept.layout, live)
            self._outline(name, kept)
            self._plan(name, kept, states.get(name))
        for name, kept in variables.items():
            if kept.kind == "stateful" and name in states:
                self._try_loading(name, kept, states[name])

    def abandon(self) -> None:
        self._undo.close()

    def apply(self) -> None:
        for name, kept in self.index.variables.items():
            live: Any = self._namespace.get(name)
            if self.reshards and isinstance(live, DataLoader):
                continue
            own = self._shares.get(name) or state.rebuild(kept.skeleton, self._filled)
            if kept.attributes:  # First, since a loader begins again from its sampler's epoch.
                (table,) = state.rebuild(kept.attributes, self._filled)
                attributes.put_back(live, table, only_modes=self.reshards)
            if kept.kind == "module":
                state.load_module(live, own)
            elif kept.kind == "optimizer":
                optimizer_states.load(live, own)
            elif isinstance(live, DataLoader) and kept.kind == "stateful":
                state.load_loader(live, own)
            elif kept.kind == "stateful":
                live.load_state_dict(own)
            elif not (self._is_own(name, live) and _overwrite(live, own)):
                self._namespace[name] = own

    def _outline(self, name: str, kept: Variable) -> Any:
        """Gives a variable's state, with no data in its tensors."""
        try:
            return state.rebuild(kept.skeleton, self._stand_in)
        except Exception as error:
            raise Refused(
                f"`{name}` cannot be rebuilt ({type(error).__name__}: {error}). Define its "
                "class in a set-up cell."
            ) from None

    def _try_loading(self, name: str, kept: Variable, own: Any) -> None:
        """Has an object load its state now, so that its refusal leaves nothing half done."""
        live = self._namespace[name]
        if _COPIES_TO_TRY * sum(self.index.pieces[k].nbytes for k in kept.keys) > free_memory():
            return

        def copied(key: str) -> Tensor:
            self._fill(key, tensor := self._new(key, self.index.pieces[key]))
            return tensor

        try:
            before = state.set_aside(name, own)
        except Refused:  # It could not be put back.
            return
        self._undo.callback(lambda: live.load_state_dict(before()))
        try:
            live.load_state_dict(state.rebuild(kept.skeleton, copied))
        except Exception as error:
            raise Refused(
                f"`{name}` does not take the state that it had ({type(error).__name__}: {error}). "
                "Nothing was restored."
            ) from None

    def bind_missing_values(self) -> None:
        for name, kept in self.index.variables.items():
            sharded = any(self.index.pieces[key].mesh_size for key in kept.keys)
            if kept.kind == "value" and name not in self._namespace and not sharded:
                with suppress(Exception):  # It needs what a set-up cell has yet to make.
                    self._namespace[name] = state.rebuild(kept.skeleton, self._filled)

    def losses(self) -> Iterator[str]:
        """Says what has not carried over to another number of ranks."""
        yield "A rank's own random state cannot carry over, so each has what the set-up left."
        differing = []
        for name, kept in self.index.variables.items():
            if isinstance(self._namespace.get(name), DataLoader):
                yield f"`{name}` cannot keep its place in the data, and is as the set-up left it."
            elif name not in self._shares and self._differed(name, kept):
                differing.append(name)
        if differing:
            yield (
                f"Apart from any shards, the ranks held different states of "
                f"{wording.quoted(differing)}. Each has rank 0's now."
            )
        if elsewhere := [name for name in self.index.names if name not in self.index.variables]:
            yield f"Rank 0 did not have {wording.quoted(elsewhere)}, so no rank has now."

    def _differed(self, name: str, kept: Variable) -> bool:
        source = self._source
        for rank in range(1, source.size):
            other = source.index(rank).variables.get(name)
            if other is None or other.skeleton != kept.skeleton:
                return True
            for key in (
                k
                for k in kept.keys
                if not (self.index.pieces[k].mesh_size or k.startswith("nbdist.rest."))
            ):
                ours, theirs = (source.piece(r, key).reshape(-1) for r in (0, rank))
                if not torch.equal(ours.view(torch.uint8), theirs.view(torch.uint8)):
                    return True
        return False

    def _stand_in(self, key: str) -> Tensor:
        piece = self.index.pieces[key]
        return torch.zeros((), dtype=piece.torch_dtype, device="cpu").expand(piece.shape)

    def _check_kind(self, name: str, kept: Variable) -> None:
        if kept.kind == "value":
            return
        if name not in self._namespace:
            raise Refused(
                f"There is no `{name}` to put its state in. Run the cell that makes it as "
                "`%%distributed --setup`, and restore again."
            )
        if state.kind_of(live := self._namespace[name]) != kept.kind:
            raise Refused(
                f"`{name}` is now a {type(live).__name__}, which cannot take the state that it "
                "had. Run the cell that makes it, and restore again."
            )

    def _plan(self, name: str, kept: Variable, own: Any) -> None:
        value: Any = self._namespace.get(name)
        live: dict[str, Tensor] = {}
        with suppress(Refused):  # A plain value may have become anything.
            found = state.take_apart(name, value if kept.kind == "value" else own)[1]
            live = {key: tensor for key, (_, tensor) in found.items()}
        owners = state.parameters_of(value, own) if kept.kind == "optimizer" else {}
        owners = {str(key): parameter for key, parameter in owners.items()}
        for key in (key for key in kept.keys if not key.startswith("nbdist.rest.")):
            piece, tensor = self.index.pieces[key], live.get(key)
            shared = tensor is not None and (kept.kind != "value" or tensor.requires_grad)
            if (
                tensor is not None
                and kept.kind != "stateful"  # Only it knows which of its tensors are its own.
                and _fits(tensor, piece)
                and (shared or self._is_own(key, tensor))
            ):
                self._targets[key] = tensor
                self._check_region(key, shards.region_of(tensor))
            elif shared and kept.kind == "value" and piece.role:
                assert tensor is not None
                _compare(name, {key: str(list(piece.shape))}, {key: str(list(tensor.shape))})
            elif piece.mesh_size:
                like: Any = owners.get(piece.path[2]) if len(piece.path) > 2 and owners else tensor
                if like is None:
                    raise Refused(
                        f"`{key}` is a DTensor, and there is none here to show its mesh. Make it "
                        "in a set-up cell."
                    )
                if is_dtensor(like):
                    same = tuple(like.shape) == piece.shape
                    placements = like.placements if same else pickle.loads(piece.placements)
                    self._meshes[key] = like.device_mesh, placements
                self._check_region(key, self._new_region(key, piece))

    def _check_region(self, key: str, wanted: shards.Region) -> None:
        piece = self.index.pieces[key]
        both_empty = not piece.nbytes and piece.sizes == wanted.sizes  # Wherever they begin.
        if piece.region != wanted and not both_empty:
            if piece.mesh_size not in (0, self._source.size):
                raise Refused(
                    f"`{key}` was sharded over {piece.mesh_size} of {self._source.size} ranks, and "
                    "only a tensor that all share can be resharded. Restore on the same mesh."
                )
            _overlaps(self._source, key, wanted)

    def _new_region(self, key: str, piece: Piece) -> shards.Region:
        if key in self._meshes:
            return shards.region_in(piece.shape, *self._meshes[key])
        return shards.Region((0,) * len(piece.shape), piece.shape)

    def _filled(self, key: str) -> Tensor:
        if key not in self.tensors:
            piece = self.index.pieces[key]
            tensor = self._targets[key] if key in self._targets else self._new(key, piece)
            self._fill(key, tensor)
            if piece.gradient == "spent" and tensor.grad is not None:
                tensors.local(tensor.grad).zero_()
            elif piece.gradient in self.index.pieces:
                dtype = self.index.pieces[piece.gradient].torch_dtype
                if tensor.grad is None:
                    tensor.grad = torch.empty_like(tensor, dtype=dtype)
                self._fill(piece.gradient, tensor.grad)
            elif piece.role:
                tensor.grad = None
            self.tensors[key] = tensor
        return self.tensors[key]

    def _new(self, key: str, piece: Piece) -> Tensor:
        sharded = self._meshes.get(key)
        device = self._device if piece.on_gpu else "cpu"
        tensor = torch.empty(
            self._new_region(key, piece).sizes, dtype=piece.torch_dtype, device=device
        )
        if sharded is not None:
            from torch.distributed.tensor import DTensor

            whole = torch.empty(piece.shape, device="meta")
            tensor = DTensor.from_local(tensor, *sharded, shape=whole.shape, stride=whole.stride())
        if piece.role == "parameter":
            return torch.nn.Parameter(tensor)
        return tensor.requires_grad_(bool(piece.role))

    def _fill(self, key: str, tensor: Tensor) -> None:
        wanted, source = shards.region_of(tensor), self._source
        with torch.inference_mode(tensor.is_inference()), torch.no_grad():
            target = tensors.local(tensor)
            if self.index.pieces[key].region == wanted:
                target.copy_(source.piece(self._rank, key).view(target.shape))
                return
            for rank, theirs, ours in _overlaps(source, key, wanted):
                target[ours].copy_(source.piece(rank, key)[theirs])


def _overlaps(source: Source, key: str, wanted: shards.Region) -> list[tuple[int, Any, Any]]:
    """Finds each rank that had some of a region, with the slices in its piece and in ours."""
    found, seen, covered = [], set(), 0
    for rank in range(source.size):
        piece: Piece | None = source.index(rank).pieces.get(key)
        if piece is None or not piece.nbytes or piece.offsets in seen:
            continue
        seen.add(piece.offsets)
        theirs, ours = [], []
        for start, size, own_start, own_size in zip(
            piece.offsets, piece.sizes, *wanted, strict=True
        ):
            low = max(start, own_start)
            high = max(low, min(start + size, own_start + own_size))
            theirs.append(slice(low - start, high - start))
            ours.append(slice(low - own_start, high - own_start))
        if count := torch.Size(each.stop - each.start for each in ours).numel():
            found.append((rank, tuple(theirs), tuple(ours)))
            covered += count
    if covered != torch.Size(wanted.sizes).numel():
        raise Refused(f"The snapshot's shards of `{key}` do not make up this rank's part of it.")
    return found


def _fits(tensor: Tensor, piece: Piece) -> bool:
    alike = (tuple(tensor.shape), tensor.dtype) == (piece.shape, piece.torch_dtype)
    repeats = any(n > 1 and not step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
    return alike and tensor.is_leaf and not repeats


def _compare(name: str, kept: Mapping[str, str], live: Mapping[str, str]) -> None:
    differences = [
        f"{key} was {kept.get(key, 'not there')}, and is {live.get(key, 'not there')}"
        for key in {**kept, **live}
        if kept.get(key) != live.get(key) and live.get(key) != ""  # A lazy module takes any shape.
    ]
    if differences:
        rest = len(differences) - _MAX_DIFFERENCES
        listed = "; ".join(differences[:_MAX_DIFFERENCES])
        if rest > 0:
            listed += f"; and {rest} more"
        raise Refused(
            f"`{name}` has changed since the snapshot: {listed}. Nothing was restored. Build it "
            "as it was, or take a new snapshot."
        )


def _overwrite(live: Any, own: Any) -> bool:
    """Gives `live` the state of `own`. Returns False if it cannot be changed in place."""
    if type(live) is not type(own) or live is own or isinstance(live, Tensor | type):
        return live is own and live is not None
    match live:
        case list() | bytearray():
            live[:] = own
        case dict() | set():
            live.clear()
            live.update(own)
        case deque():
            live.clear()
            live.extend(own)
        case np.ndarray() if (live.shape, live.dtype) == (
            own.shape,
            own.dtype,
        ) and live.flags.writeable:
            live[...] = own
        case torch.Generator() | np.random.RandomState():
            live.set_state(own.get_state())
        case random.Random():
            live.setstate(own.getstate())
        case np.random.Generator():
            live.bit_generator.state = own.bit_generator.state
        case _ if type(live).__new__ is object.__new__ and _is_all_in_dict(live):
            vars(live).clear()
            vars(live).update(vars(own))
        case _:
            return False
    return True


def _is_all_in_dict(value: Any) -> bool:
    slotted = any(vars(base).get("__slots__") for base in type(value).__mro__)
    return hasattr(value, "__dict__") and not slotted
