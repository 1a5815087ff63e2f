"""Finds a script as `python FILE` or `python -m MODULE` does, and compiles its statements."""

import __future__

import ast
import importlib.util
import os
import sys
import warnings
from importlib.machinery import PathFinder, SourceFileLoader
from types import CodeType
from typing import Any

_FUTURES = sum(
    {getattr(__future__, name).compiler_flag for name in ("annotations", "barry_as_FLUFL")}
)
_LOADED_FOR_GOOD = {"nbdist", "torch", "numpy", *sys.stdlib_module_names}


class NotFound(Exception):
    """There is no such script. The message says so for the user."""


def of_file(path: str) -> dict[str, Any]:
    """Give the names that Python sets in `__main__` for a file."""
    file = os.path.abspath(os.path.join(path, "__main__.py") if os.path.isdir(path) else path)
    if not os.path.isfile(file):
        raise NotFound(f"There is no file {file}. For a module, add -m.")
    loader = SourceFileLoader("__main__", file)
    return {"__file__": file, "__loader__": loader} | _cached(None)


def of_module(name: str) -> dict[str, Any]:
    """Give the names that Python sets in `__main__` for a module, after importing its packages."""
    try:
        spec = importlib.util.find_spec(name) if not name.startswith(".") else None
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}.") and not name.endswith(".py"):
            raise
        spec = None
    if spec is None:
        advice = "For a file, leave out -m." if name.endswith(".py") else "Is it installed?"
        raise NotFound(f"There is no module {name}, seen from {os.getcwd()}. {advice}")
    if spec.submodule_search_locations is not None:
        return of_module(f"{name}.__main__")
    own = {"__file__": spec.origin, "__loader__": spec.loader} | _cached(spec.cached)
    return own | {"__spec__": spec, "__package__": spec.parent}


def _cached(file: str | None) -> dict[str, Any]:
    return {"__cached__": file} if sys.version_info < (3, 15) else {}


def read(names: dict[str, Any]) -> str:
    file = names["__file__"]
    try:
        return importlib.util.decode_source(names["__loader__"].get_data(file))
    except (OSError, SyntaxError, UnicodeError) as error:
        raise NotFound(f"{file} cannot be read as Python's source: {error}.") from None


def statements(source: str, file: str) -> tuple[str | None, list[CodeType]]:
    """Give a script's docstring, and the code of each statement at its top level.

    A place in a script is then what a place in a cell is.
    """
    flags = compile(source, file, "exec", dont_inherit=True).co_flags & _FUTURES
    with warnings.catch_warnings(action="ignore"):  # That has given them.
        tree = ast.parse(source, file)
        # After a `pass`, no text at the top level is taken for the docstring.
        alone = (ast.Module(_after_pass(each), []) for each in tree.body)
        codes = [compile(each, file, "exec", flags, dont_inherit=True) for each in alone]
    return ast.get_docstring(tree, clean=False), codes


def _after_pass(statement: ast.stmt) -> list[ast.stmt]:
    is_expression = isinstance(statement, ast.Expr)
    return [ast.copy_location(ast.Pass(), statement)] * is_expression + [statement]


def put_first(folder: str) -> None:
    """Put a folder first on the import path, and let its modules hide those that a rank loaded.

    A script may have a `comm.py` of its own, though IPython has imported a package of that name.
    """
    sys.path.insert(0, folder)
    for name in {name.partition(".")[0] for name in sys.modules} - _LOADED_FOR_GOOD - {"__main__"}:
        own = PathFinder.find_spec(name, [folder])
        if own and own.origin not in (None, getattr(sys.modules.get(name), "__file__", None)):
            for hidden in [each for each in sys.modules if each.partition(".")[0] == name]:
                del sys.modules[hidden]
