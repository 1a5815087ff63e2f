"""Where a name is looked up: in the halted frames' locals, and then in the globals."""

import ast
import builtins
import ctypes
import sys
from collections.abc import Iterator, MutableMapping, Sequence
from contextlib import contextmanager
from types import CodeType, FrameType, FunctionType
from typing import TYPE_CHECKING, Any

import torch

from nbdist.frames import is_users

_LOOK_UP = "__nbdist_halted__"  # The built-in by which a visit's functions reach the locals.
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)


if TYPE_CHECKING:
    _Namespace = dict[str, Any]
else:

    class _Namespace(MutableMapping, dict):
        """A mapping that passes for the dict on which IPython insists."""


class Scope(_Namespace):
    """The user's variables. A halted function's local is read, and assigned, in its own frame.

    With no cell halted it is just the globals. Main thread only.
    """

    def __init__(self, global_names: dict[str, Any]) -> None:
        self.globals = global_names
        self._frames: Sequence[FrameType] = ()  # The user's, innermost first.
        self._owners: dict[str, FrameType] = {}  # The frame of each local.
        self._at_halt: dict[str, Any] = {}  # Of those locals that have been assigned since.
        self._lent: dict[str, FrameType] = {}  # To functions that a visit has defined.
        setattr(builtins, _LOOK_UP, self._look_up)

    @property
    def has_locals(self) -> bool:
        return bool(self._owners)

    @contextmanager
    def halted_in(self, frames: Sequence[FrameType]) -> Iterator[None]:
        """Take in the locals of a halted cell's frames, which come innermost first."""
        self._frames = [frame for frame in frames if is_users(frame.f_code.co_filename)]
        for frame in reversed(self._frames):
            if frame.f_locals is not self.globals:
                names = (name for name in frame.f_locals if not name.startswith(("__", ".")))
                self._owners |= dict.fromkeys(names, frame)
        try:
            yield
        finally:
            for frame in self._frames:
                _ = frame.f_locals  # Up to Python 3.12, tracing writes this copy back.
            self._frames, self._owners, self._at_halt = (), {}, {}

    def forget_lent(self) -> None:
        """Let go of the frames that visits' functions could read, since their cell has ended."""
        self._lent = {}

    def evaluate(self, expression: str) -> Any:
        """Give an expression's value. It builds no graph, and `:=` in it binds nothing."""
        with torch.no_grad():
            return eval(compile(expression, "<string>", "eval"), self.copy())

    def used_by_halted(self) -> dict[str, Any]:
        """Give the halted locals, and the globals that their code or its functions name."""
        names, todo = set(self._owners), [frame.f_code for frame in self._frames]
        while todo:
            code = todo.pop()
            todo += [each for each in code.co_consts if isinstance(each, CodeType)]
            for name in set(code.co_names) - names:
                names.add(name)
                value = self.globals.get(name)
                if type(value) is FunctionType and value.__globals__ is self.globals:
                    todo.append(value.__code__)
        return {name: self[name] for name in names if name in self and name.strip("_")}

    def visit(self, tree: ast.AST) -> ast.AST:
        """Let the functions and comprehensions in a cell read the locals, as its top level can."""
        finder = _NestedReads(frozenset(self._owners))
        tree = finder.visit(tree)
        self._lent |= {name: self._owners[name] for name in finder.found}
        return ast.fix_missing_locations(tree)

    def locals(self) -> dict[str, Any]:
        return {name: self[name] for name in self._owners}

    def copy(self) -> dict[str, Any]:
        return self.globals | self.locals()

    def __getitem__(self, name: str) -> Any:
        frame = self._owners.get(name)
        return self.globals[name] if frame is None else frame.f_locals[name]

    def __setitem__(self, name: str, value: Any) -> None:
        if (frame := self._owners.get(name)) is None:
            self.globals[name] = value
            return
        self._at_halt.setdefault(name, frame.f_locals[name])
        frame.f_locals[name] = value
        if sys.version_info < (3, 13):
            ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), 0)

    def __delitem__(self, name: str) -> None:
        """Delete a global. A local gets its own value back, since its function may need it."""
        if name in self._owners:
            self[name] = self._at_halt.get(name, self[name])
        else:
            del self.globals[name]

    def __iter__(self) -> Iterator[str]:
        return iter([*self._owners, *(name for name in self.globals if name not in self._owners)])

    def __len__(self) -> int:
        return len(self.globals.keys() | self._owners.keys())

    def clear(self) -> None:
        self.globals.clear()

    def _look_up(self, name: str) -> Any:
        frame = self._owners.get(name) or self._lent.get(name)
        for names in (frame.f_locals if frame else {}, self.globals):
            if name in names:
                return names[name]
        raise NameError(f"name {name!r} is not defined", name=name)


class _NestedReads(ast.NodeTransformer):
    """Turns each read of a halted local into a call, where Python would look in the globals."""

    def __init__(self, names: frozenset[str]) -> None:
        self.found: set[str] = set()
        self._names = names
        self._free: frozenset[str] = frozenset()  # Those that the scope at hand does not bind.
        self._nested = False

    def visit_Name(self, node: ast.Name) -> ast.AST:
        if node.id not in self._free or not isinstance(node.ctx, ast.Load):
            return node
        self.found.add(node.id)
        call = ast.Call(ast.Name(_LOOK_UP, ast.Load()), [ast.Constant(node.id)], [])
        return ast.copy_location(call, node)

    def generic_visit(self, node: ast.AST) -> ast.AST:
        if not isinstance(node, (*_FUNCTIONS, *_COMPREHENSIONS, ast.ClassDef)):
            return super().generic_visit(node)
        outer = self._free, self._nested
        if isinstance(node, _FUNCTIONS):  # Defaults are evaluated outside.
            node.args = self.visit(node.args)
        elif isinstance(node, _COMPREHENSIONS):  # And so is the first iterable.
            node.generators[0].iter = self.visit(node.generators[0].iter)
        self._free = (self._free if self._nested else self._names) - _bound_in(node)
        self._nested = True
        super().generic_visit(node)
        self._free, self._nested = outer
        return node


def _bound_in(scope: ast.AST) -> set[str]:
    """Give the names that a function, class or comprehension binds, or declares global."""
    bound: set[str] = set()
    todo = list(ast.iter_child_nodes(scope))
    while todo:
        match node := todo.pop():
            case ast.Name(name, ast.Store()) | ast.arg(name):
                bound.add(name)
            case ast.alias(name, asname):
                bound.add(asname or name.partition(".")[0])
            case ast.Global(names):
                bound.update(names)
            case _ if isinstance(own := getattr(node, "name", None), str):
                bound.add(own)  # A function, a class, `except … as`, or a pattern's capture.
        if not isinstance(node, (*_FUNCTIONS, *_COMPREHENSIONS, ast.ClassDef)):
            todo += ast.iter_child_nodes(node)
    return bound
