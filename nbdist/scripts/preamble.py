"""Finds the settings that a script puts in its environment for torch, CUDA and NCCL to read.

A rank has imported torch and started CUDA before the script's first line, so they are set earlier.
"""

import ast
import os
import sys
import warnings
from contextlib import suppress
from pathlib import Path

_READ_BY_CUDA = ("CUDA_", "NCCL_", "PYTORCH_", "TORCH_NCCL_")
_READ_BY_IMPORTS = (*_READ_BY_CUDA, "TORCH", "OMP_", "MKL_", "OPENBLAS_", "KMP_")


def settings(program: str, is_module: bool) -> dict[str, str]:
    """Give the constants that it assigns to `os.environ` at its top level, while that counts."""
    file = Path(*program.split(".")) if is_module else Path(program)
    file = file / "__main__.py" if file.is_dir() else Path(f"{file}{'.py' * is_module}")
    body: list[ast.stmt] = []
    # The ranks say what is wrong with it.
    with suppress(OSError, SyntaxError, ValueError), warnings.catch_warnings(action="ignore"):
        body = ast.parse(file.read_bytes()).body if file.is_file() else []
    found: dict[str, str] = {}
    wanted: tuple[str, ...] = _READ_BY_IMPORTS
    for statement in body:
        for name, value in _assigned(statement, {**os.environ, **found}).items():
            if name.startswith(wanted):
                found[name] = value
        if any(
            name.partition(".")[0] not in sys.stdlib_module_names for name in _imports(statement)
        ):
            wanted = _READ_BY_CUDA
    return found


def _assigned(statement: ast.stmt, earlier: dict[str, str]) -> dict[str, str]:
    match statement:
        case ast.Assign([ast.Subscript(owner, ast.Constant(str(name)))], ast.Constant(str(value))):
            pass
        case ast.Expr(
            ast.Call(
                ast.Attribute(owner, "setdefault"),
                [ast.Constant(str(name)), ast.Constant(str(value))],
            )
        ):
            value = earlier.get(name, value)
        case _:
            return {}
    return {name: value} if ast.unparse(owner) in ("os.environ", "environ") else {}


def _imports(statement: ast.stmt) -> list[str]:
    if isinstance(statement, ast.ImportFrom):
        return [statement.module or ""]
    return [alias.name for alias in statement.names] if isinstance(statement, ast.Import) else []
