"""Finding the part of an object that could not be pickled, or unpickled."""

import gc
import pickle
import types
from collections.abc import Callable
from typing import Any

from nbdist.serialization import references
from nbdist.serialization.definitions import travels_by_value
from nbdist.serialization.references import ATTRIBUTE, UNNAMED, Steps, Trail


def path_to(culprit: Any, root: Any, name: str) -> str:
    """Gives an expression for `culprit`, such as obj['a'][2].lock.

    Where `name` is empty, `root` is a dict of variables and the path begins with one of them.
    """
    variables = {name: root} if name or not isinstance(root, dict) else root
    fallback = name or " or ".join(map(str, variables)) or "the value"
    for value, trail in references.search(references.roots(variables), _pickled_with, {}):
        if value is culprit:
            return references.path(trail) or fallback
    return f"a part of {fallback}"


def _pickled_with(value: Any, trail: Trail) -> Steps:
    """A definition that travels by value takes along the globals and the members that it uses."""
    kind = type(value)
    is_definition = issubclass(kind, type | types.FunctionType)
    if issubclass(kind, types.ModuleType) or (is_definition and not travels_by_value(value)):
        return
    yield from references.contents(value)
    if is_definition:
        yield ATTRIBUTE, vars(value).items()
    if kind is types.FunctionType:
        codes, scope = [value.__code__], value.__globals__
        for code in codes:
            codes += [inner for inner in code.co_consts if isinstance(inner, types.CodeType)]
            yield ".__globals__[{!r}]", [(name, scope.get(name)) for name in code.co_names]
    else:
        yield ATTRIBUTE, [("__class__", kind)]
        yield UNNAMED, enumerate(gc.get_referents(value))  # Such as a dict's keys.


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
