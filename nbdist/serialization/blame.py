"""Finding the part of an object that could not be pickled, or unpickled."""

import gc
import pickle
import reprlib
import types
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from nbdist.serialization.definitions import travels_by_value

_ATOMS = (type(None), bool, int, float, str, bytes, types.ModuleType, types.FrameType)
_MODULE_TABLES = ("_modules", "_parameters", "_buffers")


def path_to(culprit: Any, root: Any, name: str) -> str:
    """An expression for `culprit`, such as obj['a'][2].lock.

    Where `name` is empty, `root` is a dict of variables and the path begins with one of them.
    """
    queue = deque([(name, root)] if name or not isinstance(root, dict) else root.items())
    fallback = name or " or ".join(str(path) for path, _ in queue) or "the value"
    seen: dict[int, Any] = {}
    while queue:
        path, obj = queue.popleft()
        if obj is culprit:
            return path or fallback
        if id(obj) not in seen:
            seen[id(obj)] = obj
            queue.extend(
                (f"{path}{step}", child)
                for step, child in _children(obj)
                if type(child) not in _ATOMS
            )
    return f"a part of {fallback}"


def _children(obj: Any) -> Iterator[tuple[str, Any]]:
    kind = type(obj)
    if issubclass(kind, type | types.FunctionType) and not travels_by_value(obj):
        return
    if kind is types.FunctionType:
        yield from _used_by(obj)
        return
    if issubclass(kind, dict):
        yield from ((f"[{reprlib.repr(key)}]", value) for key, value in dict.items(obj))
    elif issubclass(kind, list | tuple | deque):
        yield from ((f"[{index}]", value) for index, value in enumerate(obj))
    attributes = dict(vars(obj)) if kind.__dictoffset__ else {}
    for table in _MODULE_TABLES:
        if isinstance(attributes.get(table), dict):
            attributes.update(attributes.pop(table))
    for base in kind.__mro__:
        if "__slots__" in vars(base):
            for slot, member in vars(base).items():
                if isinstance(member, types.MemberDescriptorType):
                    attributes[slot] = getattr(obj, slot, None)
    for attribute, value in attributes.items():
        yield (f"[{attribute}]" if str(attribute).isdigit() else f".{attribute}"), value
    yield ".__class__", kind
    yield from (("", value) for value in gc.get_referents(obj))


def _used_by(function: Any) -> Iterator[tuple[str, Any]]:
    codes = [function.__code__]
    for code in codes:
        codes += [inner for inner in code.co_consts if isinstance(inner, types.CodeType)]
        for name in code.co_names:
            yield f".__globals__[{name!r}]", function.__globals__.get(name)
    for name, cell in zip(codes[0].co_freevars, function.__closure__ or (), strict=True):
        yield f".<closure>.{name}", cell
    for name in ("__defaults__", "__kwdefaults__", "__dict__"):
        yield f".{name}", getattr(function, name)


class _Missing:
    """Stands where a part that failed to load would be."""


class TolerantUnpickler(pickle._Unpickler):
    """Loads a pickle that is known to fail, and carries on, to see where the failure belongs."""

    culprit: Any = None
    stack: list[Any]

    def _fail(self, operands: list[Any], opcode: int) -> None:
        if opcode == pickle.BUILD[0]:
            result = operands[0]
        else:
            # What is built from a missing part is missing for the same reason.
            arguments = operands[1] if isinstance(operands[1], tuple) else ()
            inherited = any(part is self.culprit for part in (operands[0], *arguments))
            result = self.culprit if inherited and self.culprit is not None else _Missing()
        if self.culprit is None:
            self.culprit = result
        self.stack.append(result)

    @staticmethod
    def _tolerant(opcode: bytes, count: int) -> Callable[[Any], None]:
        def load(self: Any) -> None:
            depth, operands = len(self.stack) - count, self.stack[-count:]
            try:
                pickle._Unpickler.dispatch[opcode[0]](self)
            except Exception:
                del self.stack[depth:]
                self._fail(operands, opcode[0])

        return load

    dispatch = pickle._Unpickler.dispatch | {
        pickle.STACK_GLOBAL[0]: _tolerant(pickle.STACK_GLOBAL, 2),
        pickle.REDUCE[0]: _tolerant(pickle.REDUCE, 2),
        pickle.NEWOBJ[0]: _tolerant(pickle.NEWOBJ, 2),
        pickle.NEWOBJ_EX[0]: _tolerant(pickle.NEWOBJ_EX, 3),
        pickle.BUILD[0]: _tolerant(pickle.BUILD, 2),
    }
