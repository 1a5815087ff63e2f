"""Explains magics typed in the wrong place or form, for which IPython would say "not found"."""

import re

from IPython.core.error import UsageError
from IPython.core.inputtransformer2 import TransformerManager

_CALL = re.compile(r"^[ \t]*get_ipython\(\)\.run_(line|cell)_magic\('(%?\w+)'", re.MULTILINE)
_FIRST_LINE = "must be the cell's first line. Move what is above it, comments too, below it."
_ANYWHERE = {
    ("line", "%distributed"): f"%%distributed {_FIRST_LINE}",
    ("line", "%local"): f"%%local {_FIRST_LINE}",
    ("line", "distributed"): "%distributed needs two percent signs: begin with %%distributed.",
    ("cell", "dist"): "There is no %%dist. Run a cell with %%distributed, or a command with %dist.",
}
_ON_RANKS = _ANYWHERE | {
    ("line", "dist"): "%dist runs in the notebook, not on the ranks. Give it a cell of its own.",
    ("cell", "distributed"): "This cell has %%distributed twice. Remove one.",
}


def replace_slips(lines: list[str]) -> list[str]:
    """Turn a cell with a slip into one that raises. Raising here would add a traceback."""
    if slip := _find("".join(lines), _ANYWHERE):
        return [f"raise __import__('IPython.core.error').core.error.UsageError({slip!r})\n"]
    return lines


def check_ranks_code(code: str) -> None:
    if re.search(r"%(dist|local)", code) and (
        slip := _find(TransformerManager().transform_cell(code), _ON_RANKS)
    ):
        raise UsageError(slip)


def _find(python: str, slips: dict[tuple[str, str], str]) -> str | None:
    return next((slips[call] for call in _CALL.findall(python) if call in slips), None)
