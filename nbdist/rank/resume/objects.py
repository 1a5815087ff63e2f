"""Recipes for Python's own objects: instances, modules, functions and methods."""

import dataclasses
import dis
import functools
import gc
import marshal
import re
import sys
from types import (
    BuiltinFunctionType,
    CellType,
    CodeType,
    FunctionType,
    MethodType,
    ModuleType,
)
from typing import Any

import torch

from nbdist.rank.integrations import compilations, optimizers
from nbdist.rank.resume import recipes, streams
from nbdist.rank.resume.recipes import Recipe, Unkeepable, filled, rebuilder, reducer
from nbdist.rank.resume.streams import Call, Reader, Writer
from nbdist.serialization import definitions, references

# These leave state out when they are pickled, such as an optimiser's attributes or a trainer.
_FORGETFUL = {"torch", "torchdata", "torchmetrics", "accelerate", "deepspeed"}
_FORGETFUL |= {"lightning", "lightning_fabric", "pytorch_lightning"}
_MACHINERY = ("nbdist.rank.", "nbdist.group.", "IPython.core.", "ipykernel.", "ipyparallel.")
_PICKLING = ("__reduce_ex__", "__reduce__", "__getstate__", "__setstate__", "__getnewargs__")
_HEAP_TYPE, _MADE_IN_C = 1 << 9, 1 << 7 | 1 << 8
_FUNCTIONS_OWN = ("__defaults__", "__kwdefaults__", "__dict__", "__qualname__", "__module__")
_ANNOTATIONS = "__annotations__" if sys.version_info < (3, 14) else "__annotate__"
_READS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS")
_DEFINITIONS: tuple[type, ...] = (ModuleType, FunctionType, type, *references.SCALARS)


@functools.lru_cache(maxsize=1024)
def choose(kind: type) -> recipes.Reducer | None:
    """Give the reducer for a class's instances, or None if their own pickling serves."""
    if found := recipes.reducer_for(kind):
        return found
    if not all(map(_is_written_in_python, kind.__mro__[:-1])) or kind is object:
        return None
    module = str(kind.__module__)
    if module.startswith(_MACHINERY) and not dataclasses.is_dataclass(kind):
        return _sole_instance if module != "IPython.core.display_functions" else instance
    owners = (base for base in kind.__mro__[:-1] if vars(base).keys() & _PICKLING)
    if all(base.__module__.partition(".")[0] in _FORGETFUL for base in owners):
        return instance
    return None


def _is_written_in_python(kind: type) -> bool:
    in_c = kind.__flags__ & _MADE_IN_C or type(vars(kind).get("__new__")) is BuiltinFunctionType
    return bool(kind.__flags__ & _HEAP_TYPE) and not in_c


def instance(writer: Writer, value: Any) -> Recipe:
    """Keep an object's own `__dict__` and its slots, without asking it."""
    return filled(shell, (type(value),), set_attributes, *attributes(value))


def attributes(value: Any) -> tuple[dict[str, Any] | None, dict[str, Any]]:
    own = references.own_dict(value)
    kind: type = type(value)
    if not _has_slots(kind):
        return own, {}
    return own, {k: v for k, v in references.attributes(value).items() if k not in (own or ())}


@functools.lru_cache(maxsize=1024)
def _has_slots(kind: type) -> bool:
    return any(vars(base).get("__slots__") for base in kind.__mro__)


@rebuilder
def shell(reader: Reader, kind: type) -> Any:
    return object.__new__(kind)


@rebuilder
def set_attributes(reader: Reader, value: Any, state: tuple[Any, dict[str, Any]]) -> None:
    if state[0] is not None:
        object.__setattr__(value, "__dict__", state[0])  # Something else may share it.
    for name, item in state[1].items():
        object.__setattr__(value, name, item)


def _sole_instance(writer: Writer, value: Any) -> Recipe:
    kind: type = type(value)
    if _count_instances(kind) != 1:
        raise Unkeepable("it is a part of this process's kernel")
    return sole_instance, (type(value),)


@functools.cache
def _count_instances(kind: type) -> int:
    return sum(type(each) is kind for each in gc.get_objects())


@rebuilder
def sole_instance(reader: Reader, kind: type) -> Any:
    return next(each for each in gc.get_objects() if type(each) is kind)


@reducer("IPython.core.magic.Magics")
def _magics(writer: Writer, magics: Any) -> Recipe:
    """A loop under `%time` has these in its frames. A new shell may have yet to load them."""
    return type(magics), (magics.shell,)


# Definitions.


@reducer(ModuleType)
def _module(writer: Writer, module: ModuleType) -> Recipe:
    if sys.modules.get(module.__name__) is module:
        return streams.module_named, (module.__name__,)
    return filled(ModuleType, (module.__name__,), update_attributes, dict(vars(module)))


@rebuilder
def update_attributes(reader: Reader, value: Any, state: tuple[dict[str, Any]]) -> None:
    vars(value).update(state[0])


@reducer(FunctionType)
def _function(writer: Writer, function: FunctionType) -> Recipe:
    if (compiled := compilations.of(function)) is not None:
        return compiled_function, compiled
    if function is optimizers.note_load:
        return load_hook, ()
    if function.__name__ == "step" and (step := _as_optimizers_step(function)) is not None:
        return optimizers_step, step
    if not definitions.travels_by_value(function):
        return NotImplemented
    needs = {}
    if function.__globals__.get("__name__") == "__main__":
        names = function.__globals__.keys() & names_in(function.__code__)
        writer.wanted += sorted(names)
        # These come first, since reading an object may run a method of its class.
        needs = {n: v for n in names if isinstance(v := function.__globals__[n], _DEFINITIONS)}
    own = {name: getattr(function, name) for name in (*_FUNCTIONS_OWN, "__doc__", _ANNOTATIONS)}
    arguments = function.__code__, function.__globals__, function.__name__, function.__closure__
    return filled(new_function, arguments, fill_function, own, needs)


@functools.lru_cache(maxsize=1024)
def names_in(code: CodeType) -> frozenset[str]:
    """Give the globals that some code reads, with its strings if it may look those up."""
    names = {each.argval for each in dis.get_instructions(code) if each.opname in _READS}
    if names & {"globals", "vars", "locals", "eval"}:
        names.update(*(re.findall(r"\w+", c) for c in code.co_consts if type(c) is str))
    return frozenset(names).union(*(names_in(c) for c in code.co_consts if type(c) is CodeType))


def _as_optimizers_step(function: FunctionType) -> tuple[type, bool] | None:
    """Give the optimiser's class whose `step` this is, and whether it is the one with hooks."""
    kinds: list[Any] = [torch.optim.Optimizer]
    for kind in kinds:
        kinds += kind.__subclasses__()
        own = vars(kind).get("step")
        plain = own.__wrapped__ if hasattr(own, "hooked") else own
        if (own is function or plain is function) and not definitions.travels_by_value(kind):
            return kind, plain is not function
    return None


@rebuilder
def optimizers_step(reader: Reader, kind: Any, hooked: bool) -> Any:
    """Give a class's `step`. torch adds its hooks when the class's first instance is made."""
    if not hooked:
        return kind.step.__wrapped__ if hasattr(kind.step, "hooked") else kind.step
    if not hasattr(kind.step, "hooked"):
        kind.step = kind.profile_hook_step(kind.step)
        kind.step.hooked = True
    return kind.step


@rebuilder
def load_hook(reader: Reader) -> Any:
    return optimizers.note_load


@rebuilder
def compiled_function(reader: Reader, function: Any, options: dict[str, Any]) -> Any:
    return torch.compile(function, **options)


@rebuilder
def new_function(reader: Reader, code: CodeType, names: Any, name: str, closure: Any) -> Any:
    return FunctionType(code, names, name, None, closure)


@rebuilder
def fill_function(reader: Reader, function: Any, state: tuple[Any, Any]) -> None:
    for name, value in state[0].items():
        setattr(function, name, value)
    for name, value in state[1].items():
        function.__globals__.setdefault(name, value)


@reducer(CodeType)
def _code(writer: Writer, code: CodeType) -> Recipe:
    source = definitions.source_in_memory(code)
    return code_from, (marshal.dumps(code), source)


@rebuilder
def code_from(reader: Reader, data: bytes, source: Any) -> CodeType:
    return definitions.with_source(marshal.loads(data), source)


@reducer(CellType)
def _cell(writer: Writer, cell: CellType) -> Recipe:
    return filled(new_cell, (), fill_cell, *gc.get_referents(cell))


@rebuilder
def new_cell(reader: Reader) -> CellType:
    return CellType()


@rebuilder
def fill_cell(reader: Reader, cell: CellType, contents: tuple[Any, ...]) -> None:
    for each in contents:
        cell.cell_contents = each


@reducer(MethodType)
def _method(writer: Writer, method: MethodType) -> Recipe:
    """A method that was patched into a library's class has no name of its own to go by."""
    function: Any = method.__func__
    is_nameless = type(function) is FunctionType and definitions.travels_by_value(function)
    for base in type(method.__self__).__mro__ if is_nameless else ():
        for key in (key for key, each in vars(base).items() if each is function):
            if not definitions.travels_by_value(base):
                return bind, (Call(getattr, (base, key)), method.__self__)
    return bind, (function, method.__self__)


@rebuilder
def bind(reader: Reader, function: Any, owner: Any) -> MethodType:
    return MethodType(function, owner)


@reducer(type(functools.cache(len)))
def _cached(writer: Writer, function: Any) -> Recipe:
    if function.__module__ != "__main__" and "<locals>" not in function.__qualname__:
        return NotImplemented
    return cached, (function.__wrapped__, function.cache_parameters())


@rebuilder
def cached(reader: Reader, function: Any, parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)
