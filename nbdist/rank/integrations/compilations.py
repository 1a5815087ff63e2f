"""Remembers what `torch.compile` was given, so that another process can compile the same."""

import functools
import weakref
from typing import Any

import torch

_given: weakref.WeakKeyDictionary[Any, tuple[Any, dict[str, Any]]] = weakref.WeakKeyDictionary()


def watch() -> None:
    original = torch.compile

    @functools.wraps(original)
    def compile(model: Any = None, **options: Any) -> Any:
        compiled = original(model, **options)
        if not (torch.compiler.is_compiling() or model is None or compiled is model):
            note(compiled, model, options)
        return compiled

    torch.compile = compile


def note(compiled: Any, model: Any, options: dict[str, Any]) -> None:
    if type(model).__weakrefoffset__:
        _given[compiled] = weakref.ref(model), options


def of(compiled: Any) -> tuple[Any, dict[str, Any]] | None:
    """Give the model or function that this was compiled from, and the options."""
    reference, options = _given.get(compiled, (lambda: None, {}))
    return None if (model := reference()) is None else (model, options)
