"""Follows what objects refer to, without running any of their code, and writes the way as a path.

Every search of the user's objects is this one. It lies below the rank's code, and imports no
torch, because a client also needs it to say which part of a value cannot be sent.
"""

import gc
from collections import OrderedDict, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from types import CodeType, FrameType, FunctionType, MemberDescriptorType, ModuleType
from typing import Any

from nbdist.frames import OURS, is_users

SCALARS: frozenset[type] = frozenset({int, float, bool, str, bytes, complex, type(None)})
MODULE_TABLES = ("_parameters", "_buffers", "_modules")
_EMPTY = SCALARS | {CodeType, FrameType}
_CONTAINERS = frozenset({dict, OrderedDict, list, tuple, set})
_MAX_KEY = 40
_FIRST_STEPS, _LAST_STEPS = 12, 4

# The forms of a step from an object to one that it holds. Each is a format for the step's key.
KEY, INDEX, ATTRIBUTE, PRIVATE = "[{!r}]", "[{}]", ".{}", "._{}"
CLOSURE = ".<closure>.{}"
UNNAMED = "…"  # The object holds it in C.
SAME = ""  # It goes by its holder's path.

# How an object was reached: the trail before, this step's form, its key, and the root's name.
Trail = tuple[Any, str, Any, str]
Steps = Iterable[tuple[str, Iterable[tuple[Any, Any]]]]  # Keys and objects, for each form.


def roots(variables: Mapping[str, Any]) -> list[tuple[Any, Trail]]:
    """Gives each variable's value, with the trail that a search starts from."""
    return [(value, (None, "{}", name, name)) for name, value in list(variables.items())]


def search(
    start: Iterable[tuple[Any, Trail]],
    inside: Callable[[Any, Trail], Steps],
    seen: dict[int, Any],
    last: Collection[str] = (),
) -> Iterator[tuple[Any, Trail]]:
    """Yields each object that is not in `seen` yet, breadth first, and adds it there by its id.

    Private steps wait until the public ones have run out, since what they lead to may have a
    better name. Steps with a form in `last` wait for those too.
    """
    public, private, final = deque(start), deque[tuple[Any, Trail]](), deque[tuple[Any, Trail]]()
    queues = {PRIVATE: private, CLOSURE: private, UNNAMED: private} | dict.fromkeys(last, final)
    while queue := public or private or final:
        value, trail = found = queue.popleft()
        if id(value) in seen:
            continue
        seen[id(value)] = value  # It stays alive, so that no id comes twice.
        yield found
        try:
            for form, items in inside(value, trail):
                add = queues.get(form, public).append
                for key, item in items:
                    # Every module has a dozen empty dicts, for its hooks.
                    if (kind := type(item)) not in _EMPTY and (kind not in _CONTAINERS or item):
                        add((item, (trail, form, key, trail[3]) if form else trail))
        except Exception:  # An odd object, or one that a thread is changing, hides no others.
            continue


def contents(value: Any) -> Steps:
    """Gives what an object holds. A library's classes and modules hold nothing."""
    kind = type(value)
    if kind is dict:
        return [(KEY, value.items())]
    return [(INDEX, enumerate(value))] if kind in (list, tuple) else _of_object(value)


def _of_object(value: Any) -> Steps:
    kind = type(value)
    if (own := items(value)) is not None:
        yield KEY if issubclass(kind, dict) else INDEX, own
    if kind is FunctionType:  # Not its globals.
        yield CLOSURE, closure(value).items()
        yield (
            PRIVATE,
            [("_defaults__", value.__defaults__), ("_kwdefaults__", value.__kwdefaults__)],
        )
    elif issubclass(kind, type | ModuleType):
        names = vars(value)
        if names.get("__module__") == "__main__" or is_users(names.get("__file__") or OURS):
            yield ATTRIBUTE, [item for item in names.items() if item[0] != "__builtins__"]
    else:
        yield from _by_attribute(value, is_container=own is not None)


def _by_attribute(value: Any, is_container: bool) -> Steps:
    own = attributes(value)
    tables = [own.pop(name) for name in MODULE_TABLES if issubclass(type(own.get(name)), dict)]
    for table in tables:
        # torch.compile's wrapper passes everything on, so its name serves for the model too.
        yield SAME if "_orig_mod" in table else ATTRIBUTE, dict.items(table)
    yield ATTRIBUTE, [item for item in own.items() if item[0][:1] != "_"]
    yield PRIVATE, [(name[1:], item) for name, item in own.items() if name[:1] == "_"]
    if not (tables or is_container):
        named = id(own_dict(value))
        yield UNNAMED, (("", item) for item in gc.get_referents(value) if id(item) != named)


def items(value: Any) -> Iterable[tuple[Any, Any]] | None:
    """Gives the keys and items of a dict, list, tuple or deque, and None for anything else."""
    kind = type(value)
    if issubclass(kind, dict):
        return OrderedDict.items(value) if issubclass(kind, OrderedDict) else dict.items(value)
    for base in (list, tuple, deque):
        if issubclass(kind, base):
            return enumerate(base.__iter__(value))  # type: ignore[attr-defined]
    return None


def attributes(value: Any) -> dict[str, Any]:
    """Gives a copy of an object's `__dict__`, with its slots."""
    found = dict(own_dict(value) or ())
    for base in type(value).__mro__:
        if vars(base).get("__slots__"):
            for name, member in vars(base).items():
                if type(member) is MemberDescriptorType:
                    with suppress(AttributeError):  # It has not been set.
                        found[name] = member.__get__(value)
    return found


def own_dict(value: Any) -> dict[str, Any] | None:
    """Gives an object's own `__dict__`, whatever its `__getattribute__` would say."""
    try:
        return object.__getattribute__(value, "__dict__")
    except AttributeError:
        return None


def closure(function: FunctionType) -> dict[str, Any]:
    """Gives the variables that a function has from the scopes around it."""
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return {name: item for name, cell in cells for item in gc.get_referents(cell)}


def step(form: str, key: Any) -> str:
    """Writes one step of a path. A module's numbered child is written as an index."""
    if form == ATTRIBUTE and str(key).isdigit():
        return f"[{key}]"
    return form.format(key)


def path(trail: Trail | None, name_key: Callable[[Any, str], str] = lambda key, root: "") -> str:
    """Writes a trail as an expression, such as `obj['a'][2].lock`, with … for what has no name.

    `name_key` may give a name to a dict's key that is no scalar. It also gets the root's name.
    """
    steps: list[str] = []
    while trail is not None:
        trail, form, key, root = trail
        if form == KEY and type(key) not in SCALARS:
            form, key = INDEX, name_key(key, root) or UNNAMED
        elif form == KEY and isinstance(key, str | bytes) and len(key) > _MAX_KEY:
            form, key = INDEX, f"{key[:_MAX_KEY]!r}{UNNAMED}"
        steps.append(step(form, key))
    steps.reverse()
    if len(steps) > _FIRST_STEPS + _LAST_STEPS:
        steps[_FIRST_STEPS:-_LAST_STEPS] = [UNNAMED]
    return "".join(steps)
