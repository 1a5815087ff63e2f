"""Turns IPython's syntax into Python, or says that there is none for it."""

import ast
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from IPython.core.inputtransformer2 import TransformerManager

from nbdist.export import source

# These change only what the notebook displays, or how it reloads.
_DISPLAY_ONLY = {
    "aimport", "autoreload", "colors", "config", "matplotlib", "pinfo", "pinfo2", "who", "whos",
    "xmode",
}  # fmt: skip
_KNOWN_EXTENSIONS = ("nbdist", "autoreload")
_INTERPOLATED = re.compile(r"[${]")
_INSTALLS = re.compile(r"\s*(sudo |uv |python3? -m )?(pip3?|conda|mamba|apt|apt-get)\b")


class Magic(NamedTuple):
    """Holds one use of a magic. A shell command has the name `!`."""

    name: str
    line: str
    body: str | None = None

    def __str__(self) -> str:
        if self.name == "!":
            return f"!{self.line}"
        return f"{'%' if self.body is None else '%%'}{self.name} {self.line}".strip()


def to_python(cell: str) -> str:
    """Give the cell as IPython would run it, with its magics as calls."""
    return TransformerManager().transform_cell(cell).rstrip()


def magic_in(node: ast.AST) -> Magic | None:
    match node:
        case ast.Expr(value):
            return magic_in(value)
        case ast.Call(ast.Attribute(ast.Call(ast.Name("get_ipython")), method), arguments):
            texts = [a.value for a in arguments if isinstance(a, ast.Constant)]
            match method, len(arguments) == len(texts) and texts:
                case "run_line_magic", [str(name), str(line)]:
                    return Magic(name, line)
                case "run_cell_magic", [str(name), str(line), str(body)]:
                    return Magic(name, line, body)
                case "system" | "getoutput", [str(line)]:
                    return Magic("!", line)
    return None


@dataclass
class Translator:
    """Translates cells, and collects in `imports` and `futures` what must come first."""

    report: Callable[[str], None]
    imports: set[str] = field(default_factory=set)
    futures: set[str] = field(default_factory=set)

    def translate(self, code: str) -> str:
        """Translate what `to_python` gave."""
        tree = ast.parse(code)
        edits: list[source.Edit] = []
        notes: dict[int, list[str]] = {}
        for node in ast.walk(tree):
            if isinstance(node, ast.stmt) and (result := self._statement(code, node)):
                text, note = result
                line = code.split("\n")[node.lineno - 1]
                alone = node in tree.body and line.strip() == ast.get_source_segment(code, node)
                edits.append((node, text or ("" if alone else "pass")))
                if note:
                    notes.setdefault(node.lineno, []).append(note)
        # Each replacement keeps its statement's lines, so that the notes find their places.
        padded = [(n, text + "\n" * ((n.end_lineno or 0) - n.lineno)) for n, text in edits]
        lines = source.replace(code, padded).split("\n")
        for number, texts in notes.items():
            note = " ".join(" ".join(texts).split())
            lines[number - 1] += f"  # {note}" if lines[number - 1] else f"# {note}"
        code = "\n".join(lines).rstrip()
        for node in ast.walk(ast.parse(code)):
            if isinstance(node, ast.Name) and node.id == "display":
                self.imports.add("from IPython.display import display")
            elif isinstance(node, ast.Name) and node.id == "get_ipython":
                self.imports.add("from IPython import get_ipython")
                self.report("get_ipython() is None in a script.")
        return code

    def _statement(self, code: str, node: ast.stmt) -> tuple[str, str] | None:
        """Give Python to put in the statement's place, and a note to go beside it."""
        match node:
            case ast.ImportFrom("__future__", aliases):
                self.futures.update(alias.name for alias in aliases)
                return "", "Its __future__ import is at the top of the script."
            case ast.Expr(ast.Call(function, arguments, keywords)):
                name = ast.unparse(function).rpartition(".")[2]
                whole_world = name == "destroy_process_group" and not (arguments or keywords)
                if whole_world or name == "init_process_group":
                    return "", f"{name}: as in the notebook, one group lasts throughout."
        value = node.value if isinstance(node, ast.Assign | ast.Expr) else None
        magic = magic_in(value) if value else None
        if value is None or magic is None:
            return None
        target = code[source.span(code, node)[0] : source.span(code, value)[0]]
        python = self._magic(magic, assigned=bool(target))
        if python is None:
            self.report(f"{target}{magic} has no translation, and was left out.")
            return "", f"Not translated: {target}{magic}"
        return (target + python, "") if python else ("", str(magic))

    def _magic(self, magic: Magic, assigned: bool) -> str | None:
        name, line = magic.name, magic.line.strip()
        if name == "time" and not line.startswith(("-", "%", "!")):
            return line
        if assigned or _INTERPOLATED.search(line):
            return None
        if name in _DISPLAY_ONLY or (name.endswith("load_ext") and line in _KNOWN_EXTENSIONS):
            return ""
        if name == "!" and not _INSTALLS.match(line):
            self.imports.add("import subprocess")
            return f"subprocess.call({line!r}, shell=True)"
        if name in ("env", "set_env") and (setting := re.fullmatch(r"(\w+)\s*[= ]\s*(.*)", line)):
            self.imports.add("import os")
            return f"os.environ[{setting[1]!r}] = {setting[2]!r}"
        if name == "cd" and re.fullmatch(r"[\w./][\w./ -]*", line):
            self.imports.add("import os")
            return f"os.chdir({line!r})"
        return None
