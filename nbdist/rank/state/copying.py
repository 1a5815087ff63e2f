"""Gets what `copy.deepcopy` would copy from an object, and leaves the object as it was."""

import copyreg
import inspect
import warnings
from collections.abc import Callable, Iterator
from types import FunctionType, GeneratorType
from typing import Any, NamedTuple

import torch

from nbdist.serialization import references, tensors

_MODULE_METHODS = torch.nn.Module.parameters.__code__.co_filename
_EXPRESSIONS = "<string>"  # The file of what `eval` is given.


class Recipe(NamedTuple):
    """What `__reduce__` gives."""

    make: Any
    arguments: tuple[Any, ...] = ()
    state: Any = None
    items: Iterator[Any] | None = None
    pairs: Iterator[tuple[Any, Any]] | None = None


class WouldBeUsedUp(Exception):
    """An iterator can be read only by drawing its items."""


def recipe(value: Any) -> Recipe:
    """Asks an object how it is copied. Raises if it cannot be, as a lock or a file cannot."""
    if isinstance(value, torch.UntypedStorage | torch.TypedStorage):
        return Recipe(*tensors.reduce(value, tensors.same))  # torch's own names its address.
    kind: Any = type(value)
    reduce = copyreg.dispatch_table.get(kind) or (lambda each: kind.__reduce_ex__(each, 4))
    with warnings.catch_warnings(action="ignore"):  # Python warns of copying some iterators.
        found = undoing(reduce, value)
    return Recipe(None, (found,)) if isinstance(found, str) else Recipe(*found[:5])


def undoing(ask: Callable[[Any], Any], value: Any) -> Any:
    """Calls `ask(value)`, and puts the value's attributes back.

    Many a `__getstate__` deletes from the object's own `__dict__`, and not from a copy.
    """
    if (own := references.own_dict(value)) is None:
        return ask(value)
    before = dict(own)
    try:
        found = ask(value)
        if type(found) is tuple:
            return tuple(dict(own) if each is own else each for each in found)
        return dict(own) if found is own else found
    finally:
        for name in own.keys() - before.keys():
            del own[name]
        own.update(before)


def twin(value: Any) -> Any:
    """Makes an iterator that gives what this one would, so that this one is not advanced.

    A generator has a twin only before it starts, and only if it is a module's, such as
    `parameters()`, or is written in the expression that the user asked for. Any other might have
    side effects. What is not an iterator is its own twin.
    """
    if not hasattr(type(value), "__next__"):
        return value
    if type(value) is GeneratorType:
        code, frame = value.gi_code, value.gi_frame
        asked = (code.co_filename, code.co_name) == (_EXPRESSIONS, "<genexpr>")
        harmless = (asked or code.co_filename == _MODULE_METHODS) and not code.co_freevars
        if harmless and frame and inspect.getgeneratorstate(value) == inspect.GEN_CREATED:
            given = [frame.f_locals[name] for name in code.co_varnames[: code.co_argcount]]
            return FunctionType(code, frame.f_globals)(*map(twin, given))
    elif type(value).__module__ == "builtins" and type(value).__name__ != "callable_iterator":
        make, arguments, state, *_ = recipe(value)
        made = make(*map(twin, arguments))
        if state is not None:
            made.__setstate__(state)
        return made
    raise WouldBeUsedUp
