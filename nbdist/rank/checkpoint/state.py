"""A variable's state, as a pickled skeleton and its tensors, each under the key that torch's
distributed checkpoints give it."""

import io
import pickle
import sys
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from nbdist.rank.checkpoint.index import Path, Refused
from nbdist.rank.state.names import plain_keys, unwrapped
from nbdist.rank.state.tensors import local
from nbdist.serialization import blame
from nbdist.serialization.references import SCALARS
from nbdist.serialization.sharded import is_dtensor

_ATOMS = SCALARS - {complex}


def tensor(key: str) -> Tensor:
    """Stands for a tensor in a skeleton. Stored ones name it, in whichever module it was then."""
    raise TypeError("A skeleton is opened with `rebuild`.")


def kind_of(value: Any) -> str:
    if isinstance(value, Module):
        return "module"
    if isinstance(value, Optimizer):
        return "optimizer"
    methods = (getattr(type(value), name, None) for name in ("state_dict", "load_state_dict"))
    return "stateful" if isinstance(value, DataLoader) or all(map(callable, methods)) else "value"


def of_variables(
    variables: Mapping[str, Any], layouts: Mapping[str, Any] | None = None
) -> dict[str, Any]:
    """Gives each variable's state. Modules' tensors are their own, to be written in place.

    `layouts` are those of a snapshot that these states are to be matched with.
    """
    for name, value in variables.items():
        if _is_deepspeeds(value):
            raise Refused(
                f"`{name}` cannot be kept: DeepSpeed holds its own shards of the weights and of "
                "the optimiser's state. Use the engine's save_checkpoint()."
            )
    states: dict[str, Any] = {}
    names: list[dict[int, str]] = []
    for name, value in sorted(variables.items(), key=lambda each: kind_of(each[1]) != "module"):
        try:
            match kind_of(value):
                case "module":
                    states[name] = _of_module(unwrapped(value), (layouts or {}).get(name))
                    names.append({id(t): key for key, t in reversed(states[name].items())})
                case "optimizer":
                    states[name] = _by_name(value, names)
                case "stateful":
                    states[name] = (
                        _of_loader(value) if isinstance(value, DataLoader) else value.state_dict()
                    )
                case "value":
                    states[name] = value
        except Exception as error:
            raise Refused(
                f"`{name}` cannot be kept: its `state_dict` raises {type(error).__name__}: "
                f"{error}. Leave it out."
            ) from None
    return {name: states[name] for name in variables}


def _of_loader(loader: Any) -> dict[str, Any]:
    """Gives a loader's place, if it has one. Asking one that has yet to begin would begin it."""
    own = vars(vars(loader).get("base_dataloader", loader))  # accelerate's wraps another.
    if "next_iter_state" in own and own["_iterator"] is None:
        return own["next_iter_state"] or {}
    return loader.state_dict() if "next_iter_state" in own or _has_own_state(loader) else {}


def _has_own_state(loader: Any) -> bool:
    return hasattr(type(loader), "state_dict") and "base_dataloader" not in vars(loader)


def load_loader(loader: Any, kept: dict[str, Any]) -> None:
    if "next_iter_state" in vars(vars(loader).get("base_dataloader", loader)):
        loader.load_state_dict(kept)
        if kept:
            loader.state_dict()  # Or its next `iter` would draw a seed.
    elif _has_own_state(loader):
        loader.load_state_dict(kept)


def _of_module(module: Module, layout: Mapping[str, str] | None) -> dict[str, Any]:
    """Leaves wrappers out of the keys, unless a stored snapshot has them in."""
    own: Any = module.state_dict(keep_vars=True)
    keys = plain_keys(module, own)
    if list(keys.values()) == list(own) or (layout and layout.keys() == own.keys()):
        return own
    versions = getattr(own, "_metadata", {})
    renamed: Any = OrderedDict((keys[key], each) for key, each in own.items())
    renamed._metadata = {new: versions[old] for old, new in plain_keys(module, versions).items()}
    return renamed


def load_module(module: Module, kept: Any) -> None:
    """Loads a module's state, whichever of its parts are wrapped now."""
    module = unwrapped(module)
    live: Any = module.state_dict(keep_vars=True)
    keys = {plain: key for key, plain in plain_keys(module, live).items()}
    renamed: Any = OrderedDict((keys.get(key, key), each) for key, each in kept.items())
    versions, prefixes = getattr(kept, "_metadata", {}), getattr(live, "_metadata", ())
    renamed._metadata = {
        prefix: versions.get(prefix) or versions.get(plain, {})
        for prefix, plain in plain_keys(module, prefixes).items()
    }
    module.load_state_dict(renamed)


def _is_deepspeeds(value: Any) -> bool:
    """Says whether it is an engine or ZeRO's model, whose next step would undo a restore."""
    if (engines := sys.modules.get("deepspeed.runtime.engine")) is None:
        return False
    return isinstance(value, engines.DeepSpeedEngine) or (
        isinstance(value, Module)
        and any(hasattr(p, "ds_id") or hasattr(p, "_hp_mapping") for p in value.parameters())
    )


def parameters_of(optimizer: Optimizer, state: Mapping[str, Any]) -> dict[Any, Tensor]:
    """Gives an optimiser's parameters, by what `state` calls them."""
    if "param_groups" not in state:  # It holds others, as torchtitan's does.
        return {}
    pairs = zip(state["param_groups"], unwrapped(optimizer).param_groups, strict=True)
    return {k: p for own, live in pairs for k, p in zip(own["params"], live["params"], strict=True)}


def _by_name(optimizer: Optimizer, modules: list[dict[int, str]]) -> dict[str, Any]:
    """Keys an optimiser's state by name, as torch does, if one module has all its parameters."""
    state = unwrapped(optimizer).state_dict()
    if unwrapped(optimizer) is not optimizer:  # It hands its settings down only at its next step.
        for own, outer in zip(state["param_groups"], optimizer.param_groups, strict=True):
            own |= {key: value for key, value in outer.items() if key != "params"}
    parameters = parameters_of(optimizer, state)
    names = next((m for m in modules if all(id(p) in m for p in parameters.values())), None)
    if names is None or not parameters:
        return state
    name = {number: names[id(parameter)] for number, parameter in parameters.items()}
    return state | {
        "state": {name.get(number, number): own for number, own in state["state"].items()},
        "param_groups": [
            group | {"params": [name[number] for number in group["params"]]}
            for group in state["param_groups"]
        ],
    }


def entries(value: Any, path: Path) -> Iterator[tuple[Path, Any]]:
    """Flattens a state dict by the rule of torch's checkpoints, whose loader expects its keys."""
    if isinstance(value, Mapping):
        for key, part in value.items():
            yield from entries(part, (*path, str(key)))
    elif type(value) is list and _holds_tensors(value):
        for number, part in enumerate(value):
            yield from entries(part, (*path, number))
    else:
        yield path, value


def _holds_tensors(values: list[Any]) -> bool:
    kinds = set(map(type, values))  # A long list of numbers costs little.
    if any(issubclass(kind, Tensor | Mapping) for kind in kinds):
        return True
    return list in kinds and any(type(v) is list and _holds_tensors(v) for v in values)


def key_of(path: Path) -> str:
    return ".".join(map(str, path))


def is_plain(value: Any) -> bool:
    if type(value) in (list, tuple):
        return set(map(type, value)).issubset(_ATOMS) or all(map(is_plain, value))
    return type(value) in _ATOMS


def take_apart(name: str, state: Any) -> tuple[bytes, dict[str, tuple[Path, Tensor]]]:
    file = io.BytesIO()
    pickler = _Pickler(file, name)
    try:
        pickler.paths = {id(v): p for p, v in reversed([*entries(state, (name,))])}
        pickler.dump(state)
    except Refused as refusal:
        where = blame.path_to(pickler.last, state, name)
        raise Refused(f"`{where}` cannot be kept: {refusal}") from None
    except Exception as error:
        where = blame.path_to(pickler.last, state, name)
        raise Refused(
            f"`{where}` cannot be kept ({type(error).__name__}: {error}). Leave it out and make it "
            "in a set-up cell, or give it `state_dict` and `load_state_dict` methods."
        ) from None
    return file.getvalue(), pickler.tensors


def rebuild(skeleton: bytes, tensor_for: Callable[[str], Any]) -> Any:
    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            if module.startswith("nbdist.") and name == tensor.__name__:
                return tensor_for
            return super().find_class(module, name)

    return Unpickler(io.BytesIO(skeleton)).load()


def set_aside(name: str, state: Any) -> Callable[[], Any]:
    """Copies a state to the host's memory. Gives what makes it again, on its own devices."""
    skeleton, found = take_apart(name, state)
    data = {key: local(each).to("cpu", copy=True) for key, (_, each) in found.items()}

    def made(key: str) -> Tensor:
        local(new := torch.empty_like(old := found[key][1])).copy_(data[key])
        new = Parameter(new, requires_grad=False) if isinstance(old, Parameter) else new
        return new.requires_grad_(old.requires_grad)

    return lambda: rebuild(skeleton, made)


class _Pickler(pickle.Pickler):
    """Sets tensors aside. Classes go by name, so that a restore uses those of a replay."""

    def __init__(self, file: io.BytesIO, name: str) -> None:
        super().__init__(file, protocol=5)
        self.paths: dict[int, Path] = {}
        self.tensors: dict[str, tuple[Path, Tensor]] = {}
        self.last: Any = None
        self._name = name

    def reducer_override(self, value: Any) -> Any:
        if value is not tensor and value is not OrderedDict:
            self.last = value
        if isinstance(value, Module | Optimizer):
            raise Refused("a model or optimiser inside another value could not be put back in "
                          "place. Give it a variable of its own, and name that.")  # fmt: skip
        if isinstance(value, DataLoader):
            raise Refused("a loader inside another value could not be put back in place. Give "
                          "it a variable of its own, and name that.")  # fmt: skip
        if isinstance(value, torch.Generator):  # It takes its state as it is unpickled.
            return pickle.loads, (pickle.dumps(value),)
        ordinary = type(value) in (Tensor, Parameter) and value.layout is torch.strided
        if not (is_dtensor(value) or (ordinary and not (value.is_meta or value.is_quantized))):
            return NotImplemented
        path = self.paths.get(id(value))
        if path is None or key_of(path) in self.tensors:
            path = (f"{self._name}#{len(self.tensors)}",)
        self.tensors[key_of(path)] = path, value
        return tensor, (key_of(path),)
