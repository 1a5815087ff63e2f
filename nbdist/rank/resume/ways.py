"""Finds an object again in another process, by the way to it from a variable."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer

from nbdist.rank.resume.streams import is_users_module
from nbdist.rank.state import walk
from nbdist.serialization import references
from nbdist.serialization.references import ATTRIBUTE, CLOSURE, INDEX, KEY, PRIVATE, SAME, Trail

Way = tuple[tuple[str, Any], ...]  # Each step's form and key. The first key is a variable's name.
_OPEN = ("builtins", "collections", "types", "argparse", "__main__")


def of(trail: Trail) -> Way:
    steps = []
    while trail is not None:
        trail, form, key, _ = trail
        steps.append((KEY if trail is None else form, key))
    return tuple(reversed(steps))


def follow(value: Any, way: Way) -> Any:
    for form, key in way:
        if form in (KEY, INDEX):
            value = value[key]
        elif form in (ATTRIBUTE, PRIVATE, SAME):
            value = getattr(value, f"_{key}" if form == PRIVATE else key)
        elif form == CLOSURE:
            value = references.closure(value)[key]
        else:
            raise LookupError("it is held where no name leads")
    return value


def written(way: Way) -> str:
    return str(way[0][1]) + "".join(references.step(form, key) for form, key in way[1:])


def to_holder(culprit: Any, variables: Mapping[str, Any]) -> tuple[Any, Way] | None:
    """Give the library's object, such as a client, of which `culprit` is a part, and its way.

    That is the outermost one that holds no state of the training's, or else `culprit` itself.
    """
    for found in walk.find(variables, type(culprit)):
        if found.value is not culprit:
            continue
        way = of(found.trail)
        for length in range(1, len(way) + 1):
            try:
                value = follow(variables, way[:length])
            except (LookupError, AttributeError):
                break
            if value is culprit or _is_closed(value):
                if all(type(key) in references.SCALARS for _, key in way[:length]):
                    return value, way[:length]
                break
    return None


def _is_closed(value: Any) -> bool:
    module = type(value).__module__
    if module in _OPEN or module.startswith("torch.utils.data") or is_users_module(module):
        return False
    return not walk.find({"value": value}, (Module, Optimizer, Tensor))
