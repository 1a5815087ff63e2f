"""Wraps methods on their classes for a while, so that no object changes, and no copy of one."""

import functools
import secrets
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from types import FunctionType
from typing import Any

import torch

Around = Callable[..., Any]  # It takes the original function, and then that one's arguments.

# A wrapper holds only its key here, so a class that is pickled by value meanwhile takes along
# nothing but its own function.
_active: dict[int, Around] = {}


def wrap(classes: Iterable[type], name: str, around: Around, undo: ExitStack) -> None:
    """Wrap the method of that name which each of these classes has or inherits."""
    owners = {next((base for base in each.__mro__ if name in vars(base)), None) for each in classes}
    for owner in filter(None, owners):
        if isinstance(original := vars(owner)[name], FunctionType):
            token = secrets.randbits(63)
            _active[token] = around
            setattr(owner, name, wrapper := _wrapper(original, token))
            undo.callback(_unwrap, owner, name, original, wrapper, token)


def call(token: int, original: FunctionType, /, *args: Any, **kwargs: Any) -> Any:
    """Call a wrapped method: as it is, if it is being compiled or its wrapping has ended."""
    if torch.compiler.is_compiling() or (around := _active.get(token)) is None:
        return original(*args, **kwargs)
    return around(original, *args, **kwargs)


def _wrapper(original: FunctionType, token: int) -> Callable[..., Any]:
    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return call(token, original, *args, **kwargs)

    return wrapper


def _unwrap(owner: type, name: str, original: object, wrapper: object, token: int) -> None:
    del _active[token]
    if vars(owner).get(name) is wrapper:  # Else the user has put another over it.
        setattr(owner, name, original)
