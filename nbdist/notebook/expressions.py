"""Reads the Python on a line of `%dist show` or `%dist pull`, without a shell's quoting."""

import ast
import io
import re
import tokenize
from contextlib import suppress

from IPython.core.error import UsageError

_RANKS = r"(?:--ranks?|-r)(?:=|\s+)[\[(]?\d[\d,\s-]*(?<![\s-])[\])]?"
_FLAG = re.compile(rf"^\s*({_RANKS})(?=\s|$)|\s({_RANKS})\s*$")
_BINDING = re.compile(r"(?:^|(?<=[\s,]))([^\W\d]\w*)\s*=(?!=)")
_HAS_PYTHON = re.compile(r"\s*(show(\s|$)|pull\s(.*[\s,])?[^\W\d]\w*\s*=)")


def has_python(line: str) -> bool:
    return bool(_HAS_PYTHON.match(_without_comment(line)))


def words(line: str) -> list[str]:
    """Split a line into the command, its flag, and the expression or each NAME or NAME=EXPR."""
    command, _, rest = re.sub(r"\s", " ", _without_comment(line).strip(), count=1).partition(" ")
    flag: list[str] = []
    if found := _FLAG.search(rest):
        flag, rest = (found[1] or found[2]).split(), rest[: found.start()] + rest[found.end() :]
    if not (rest := rest.strip()):
        return [command, *flag]
    return [command, *flag, "--", *([_checked(rest)] if command == "show" else _bindings(rest))]


def _bindings(text: str) -> list[str]:
    """Split names and bindings. An expression ends at the next NAME= before which it is whole."""
    starts = list(_BINDING.finditer(text))
    if not starts:
        return text.replace(",", " ").split()
    current, found = starts[0], text[: starts[0].start()].replace(",", " ").split()
    for start in starts[1:]:
        with suppress(UsageError):
            expression = _checked(text[current.end() : start.start()].strip().rstrip(","))
            found.append(f"{current[1]}={expression}")
            current = start
    return [*found, f"{current[1]}={_checked(text[current.end() :].strip())}"]


def _checked(expression: str) -> str:
    try:
        ast.parse(expression, mode="eval")
    except (SyntaxError, ValueError) as error:
        why = getattr(error, "msg", error) if expression else "it is empty"
        raise UsageError(f"{expression!r} is not a Python expression: {why}.") from None
    return expression


def _without_comment(line: str) -> str:
    with suppress(tokenize.TokenError, SyntaxError):
        for token in tokenize.generate_tokens(io.StringIO(line).readline):
            if token.type == tokenize.COMMENT:
                return line[: token.start[1]]
    return line
