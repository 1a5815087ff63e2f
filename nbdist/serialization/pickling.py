"""An object as a pickled skeleton, with the data of its tensors and arrays left where it is."""

import contextlib
import io
import pickle
import sys
from dataclasses import dataclass
from importlib import import_module
from types import CodeType
from typing import Any

import cloudpickle
import numpy as np

from nbdist.serialization import blame, definitions
from nbdist.serialization.blocks import Block, Spec


@dataclass(frozen=True)
class Manifest:
    """The blocks that follow a skeleton, and where in them each tensor is."""

    specs: list[Spec]
    places: list[Any]

    def to_bytes(self) -> bytes:
        return pickle.dumps(self, protocol=5)


@dataclass(frozen=True)
class Encoded:
    skeleton: memoryview
    manifest: Manifest
    blocks: list[Block]


def encode(obj: Any, *, whole: bool = False, name: str = "obj") -> Encoded:
    """Take `obj` apart. With `whole`, gather its DTensors, and send all to the receiver's CPU."""
    file = io.BytesIO()
    pickler = _Pickler(file, whole)
    try:
        pickler.dump(obj)
    except Exception as error:
        path = blame.path_to(pickler.latest, obj, name)
        raise pickle.PicklingError(
            f"Cannot send {path}: {type(error).__name__}: {error}. Leave that part out, or "
            "create it where it is needed."
        ) from error
    pickler.memo = {}
    blocks: list[Block] = pickler.arrays
    specs = [Spec(block.nbytes) for block in blocks]
    places: list[Any] = []
    if pickler.tensors:
        from nbdist.serialization import sharded, storages

        for index in pickler.shards:
            pickler.tensors[index] = sharded.gather(pickler.tensors[index]).cpu()
        places = storages.lay_out(pickler.tensors, blocks)
        # Most blocks are like many others. Equal specs, made one object, are pickled once.
        unique: dict[Spec, Spec] = {}
        for block in blocks[len(specs) :]:
            spec = Spec(block.nbytes, block.dtype, tuple(block.shape), block.is_cuda and not whole)
            specs.append(unique.setdefault(spec, spec))
    return Encoded(file.getbuffer(), Manifest(specs, places), blocks)


def shards_in(obj: Any) -> list[Any]:
    """The DTensors that `encode(obj, whole=True)` gathers, in its order."""
    if "torch.distributed.tensor" not in sys.modules:
        return []
    pickler = _Pickler(_Discard(), whole=True)
    try:
        pickler.dump(obj)
    except Exception:
        return []  # Where the pickle fails, encode gathers nothing.
    return [pickler.tensors[index] for index in pickler.shards]


def decode(
    skeleton: Any,
    manifest: Manifest,
    blocks: list[Block],
    *,
    namespace: dict[str, Any] | None = None,
    brought: dict[str, Any] | None = None,
    name: str = "obj",
) -> Any:
    """Put an object together around `blocks`, which become its own memory."""
    unpickler = _Unpickler(skeleton, manifest, blocks, namespace)
    try:
        obj = unpickler.load()
    except BaseException as error:
        unpickler.arrivals.roll_back()
        if not isinstance(error, Exception):
            raise
        path = f"a part of {name or 'the value'}"
        tolerant = _TolerantUnpickler(skeleton, manifest, blocks, namespace)
        try:
            with contextlib.suppress(Exception):
                partial_value = tolerant.load()
                path = blame.path_to(tolerant.culprit, partial_value, name)
        finally:
            tolerant.arrivals.roll_back()
        raise pickle.UnpicklingError(
            f"Cannot rebuild {path}: {type(error).__name__}: {error}. Check that the receiver "
            "can import what it needs, or leave that part out."
        ) from error
    unpickler.arrivals.commit()
    if brought is not None:
        brought |= unpickler.arrivals.brought
    return obj


class _Discard:
    def write(self, data: Any) -> None:
        pass


class _Pickler(cloudpickle.Pickler):
    def __init__(self, file: Any, whole: bool) -> None:
        super().__init__(file, protocol=5)
        self.latest: Any = None
        self.arrays: list[Block] = []
        self.tensors: list[Any] = []
        self.shards: list[int] = []
        has_torch = "torch" in sys.modules
        self._torch = import_module("nbdist.serialization.tensors") if has_torch else None
        self._sharded = (
            import_module("nbdist.serialization.sharded") if has_torch and whole else None
        )

    def reducer_override(self, obj: Any) -> Any:
        self.latest = obj
        kind = type(obj)
        if kind is np.ndarray and not obj.dtype.hasobject and obj.nbytes:
            return self._set_array_aside(obj)
        if kind is CodeType:
            return definitions.reduce_code(obj)
        if self._sharded is not None:
            recipe = self._sharded.reduce(obj, self._set_shard_aside)
            if recipe is not NotImplemented:
                return recipe
        if self._torch is not None and issubclass(kind, self._torch.KINDS):
            return self._torch.reduce(obj, self._set_tensor_aside)
        recipe = super().reducer_override(obj)
        return definitions.reduce_class(obj, recipe) if issubclass(kind, type) else recipe

    def _set_array_aside(self, array: Any) -> Any:
        order = "F" if array.flags.f_contiguous and not array.flags.c_contiguous else "C"
        self.arrays.append(array.ravel(order).view(np.uint8))
        return _array, (len(self.arrays) - 1, array.shape, array.dtype, order)

    def _set_tensor_aside(self, tensor: Any) -> Any:
        self.tensors.append(tensor)
        return _tensor, ()  # They load in this order. Pickle would keep each argument to the end.

    def _set_shard_aside(self, dtensor: Any) -> Any:
        self.shards.append(len(self.tensors))
        return self._set_tensor_aside(dtensor)


def _array(*arguments: Any) -> Any:
    raise RuntimeError("This pickle's arrays travel apart from it.")


def _tensor() -> Any:
    raise RuntimeError("This pickle's tensors travel apart from it.")


class _Reader:
    """A file over a buffer. BytesIO would copy it."""

    def __init__(self, data: Any) -> None:
        self._rest = memoryview(data)

    def _take(self, count: int) -> memoryview:
        taken, self._rest = self._rest[:count], self._rest[count:]
        return taken

    def read(self, count: int) -> bytes:
        return bytes(self._take(count))

    def readinto(self, target: memoryview) -> int:
        taken = self._take(len(target))
        target[: len(taken)] = taken
        return len(taken)

    def readline(self) -> bytes:
        raise pickle.UnpicklingError("Protocol 5 has no lines.")


class _Loader:
    """Gives the functions named in a skeleton their blocks and their namespace."""

    def __init__(
        self, skeleton: Any, manifest: Manifest, blocks: list[Block], namespace: Any
    ) -> None:
        super().__init__(_Reader(skeleton))  # type: ignore[call-arg]
        self.arrivals = definitions.Arrivals(namespace)

        def array(index: int, shape: Any, dtype: Any, order: Any) -> Any:
            return np.ndarray(shape, dtype, buffer=blocks[index], order=order)

        self.arrivals.stand_ins[_array] = array
        if manifest.places:
            from nbdist.serialization.storages import tensor_at

            places = iter(manifest.places)
            self.arrivals.stand_ins[_tensor] = lambda: tensor_at(next(places), blocks)

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)  # type: ignore[misc]
        if module.startswith(("nbdist.serialization.", "cloudpickle.")):
            return self.arrivals.stand_ins.get(found, found)
        return found


class _Unpickler(_Loader, pickle.Unpickler):
    pass


class _TolerantUnpickler(_Loader, blame.TolerantUnpickler):
    pass
