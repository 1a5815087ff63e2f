"""The tables of how each kind of object is taken apart, and of what puts it together again.

A stored image names a rebuilder by its function's name alone. So that name and its arguments are
part of the format, and its module is not.
"""

import sys
from collections.abc import Callable
from typing import Any, TypeVar

Recipe = Any  # What `__reduce__` gives.
Reducer = Callable[[Any, Any], Recipe]  # It gets the Writer, and the object.
F = TypeVar("F", bound=Callable[..., Any])

REBUILDERS: dict[str, Callable[..., Any]] = {}
_reducers: dict[type | str, Reducer] = {}


class Unkeepable(Exception):
    """An object cannot be put in an image. The message says what it is."""


def reducer(*kinds: type | str) -> Callable[[F], F]:
    """Register a reducer for classes and their subclasses. A full name imports nothing."""

    def register(function: F) -> F:
        _reducers.update(dict.fromkeys(kinds, function))
        return function

    return register


def rebuilder(function: F) -> F:
    """Register a function that recipes may name. It gets the Reader before their arguments."""
    assert function.__name__ not in REBUILDERS
    REBUILDERS[function.__name__] = function
    return function


def reducer_for(kind: type) -> Reducer | None:
    for base in kind.__mro__:
        if found := _reducers.get(base) or _reducers.get(f"{base.__module__}.{base.__name__}"):
            return found
    return None


def filled(make: Any, arguments: tuple[Any, ...], fill: Any, *state: Any) -> Recipe:
    """Give a recipe that makes a shell first, so that its `state` may lead back to it.

    `fill` then gets the shell, and the state as one tuple.
    """
    return make, arguments, state, None, None, fill


def loaded(module: str, name: str) -> Any:
    """Give a module's attribute if that module has been imported, and else None."""
    return getattr(sys.modules.get(module), name, None)
