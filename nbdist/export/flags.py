"""Turns a notebook's parameters into an exported script's command-line flags."""

import argparse
import ast
import sys
from collections.abc import Callable
from typing import Any

_TRUTHS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


def parameters(**defaults: Any) -> argparse.Namespace:
    """Read a flag for each of these from the command line, or exit with a usage error."""
    parser = argparse.ArgumentParser(allow_abbrev=False, conflict_handler="resolve")
    for name, default in defaults.items():
        spellings = dict.fromkeys([f"--{name.replace('_', '-')}", f"--{name}"])
        parser.add_argument(
            *spellings,
            dest=name,
            type=_reader(default),
            default=default,
            help=f"by default {default!r}".replace("%", "%%"),
            **({"nargs": "?", "const": True} if isinstance(default, bool) else {}),  # type: ignore
        )
    given = parser.parse_args()
    del sys.argv[1:]  # As in a notebook, for any library that reads them too.
    return given


def _reader(default: Any) -> Callable[[str], Any]:
    kind = type(default)

    def read(text: str) -> Any:
        try:
            if kind is bool:
                return _TRUTHS[text.strip().lower()]
            if kind in (int, float, str):
                return kind(text)
            value = ast.literal_eval(text.strip())
            if kind in (list, tuple) and isinstance(value, list | tuple):
                return kind(value)
            if default is None or type(value) is kind:
                return value
        except (KeyError, ValueError, SyntaxError):
            if default is None:
                return text
        raise argparse.ArgumentTypeError(f"{text!r} is no {kind.__name__}, such as {default!r}")

    return read
