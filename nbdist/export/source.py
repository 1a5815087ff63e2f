"""Edits Python source as text, so that its comments and layout survive."""

import ast
import re
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

Edit = tuple[ast.stmt | ast.expr, str]


def comment(text: str) -> str:
    lines = text.replace("\0", "").strip("\n").splitlines()
    return "\n".join(f"# {line}".rstrip() for line in lines)


def indent(code: str) -> str:
    """Indent by one level, except for lines that continue a string."""
    continued = {
        number
        for node in ast.walk(ast.parse(code))
        if isinstance(node, ast.Constant | ast.JoinedStr)
        for number in range(node.lineno + 1, (node.end_lineno or 0) + 1)
    }
    return "\n".join(
        line if number in continued or not line.strip() else f"    {line}"
        for number, line in enumerate(code.split("\n"), 1)
    )


def block(header: str, code: str) -> str:
    """Put `code` under a header such as `if x:`. Comments alone need none."""
    return f"{header}\n{indent(code)}" if ast.parse(code).body else code


def span(code: str, node: ast.stmt | ast.expr) -> tuple[int, int]:
    lines = code.split("\n")

    def offset(number: int, column: int) -> int:
        # The parser counts columns in bytes.
        before = sum(len(line) + 1 for line in lines[: number - 1])
        return before + len(lines[number - 1].encode()[:column].decode())

    return offset(node.lineno, node.col_offset), offset(
        node.end_lineno or node.lineno, node.end_col_offset or 0
    )


def replace(code: str, edits: Iterable[Edit]) -> str:
    """Put each text in place of its node. The nodes must not overlap."""
    for (start, end), text in sorted(((span(code, n), text) for n, text in edits), reverse=True):
        code = code[:start] + text + code[end:]
    return code


def show_last_value(code: str, function: str) -> str:
    """Pass a closing expression to `function`, where a notebook would display it."""
    body = ast.parse(code).body
    if not body or not isinstance(body[-1], ast.Expr):
        return code
    value = body[-1].value
    start, end = span(code, body[-1])
    called = ast.unparse(value.func) if isinstance(value, ast.Call) else ""
    if re.match(r"[ \t]*;", code[end:]) or _RETURNS_NOTHING.fullmatch(called):
        return code
    text = code[start:end]
    if isinstance(value, ast.Tuple) and span(code, value) == (start, end):
        text = f"({text})"
    return f"{code[:start]}{function}({text}){code[end:]}"


_RETURNS_NOTHING = re.compile(
    r"print|display|plt\.show|(nb)?dist\.barrier|subprocess\.call|os\.chdir"
)


def literals_in(code: str) -> list[tuple[str, ast.expr, Any]]:
    """Give each name that a statement sets to a literal, with that node and its value."""
    found = []
    for statement in ast.parse(code).body:
        match statement:
            case ast.Assign([ast.Name(name)], node) | ast.AnnAssign(
                ast.Name(name), _, ast.expr() as node
            ):
                with suppress(ValueError, TypeError):
                    value = ast.literal_eval(node)
                    kind = getattr(getattr(statement, "annotation", None), "id", None)
                    widened = kind == "float" and type(value) is int
                    found.append((name, node, float(value) if widened else value))
    return found


def definitions_in(code: str) -> list[str] | None:
    """Give the names that `code` binds, if it only imports, defines, and names constants."""
    names = []
    for statement in ast.parse(code).body:
        match statement:
            case ast.Import(aliases) | ast.ImportFrom(_, aliases):
                names += [alias.asname or alias.name.split(".")[0] for alias in aliases]
            case ast.FunctionDef(name) | ast.AsyncFunctionDef(name) | ast.ClassDef(name):
                names.append(name)
            case ast.Assign([ast.Name(name)], ast.Constant()):
                names.append(name)
            case ast.Pass():
                pass
            case _:
                return None
    return None if "*" in names else list(dict.fromkeys(names))
