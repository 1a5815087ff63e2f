"""Explains magics typed in the wrong place or form, or left out, where IPython cannot."""

import re

from IPython.core.error import UsageError
from IPython.core.inputtransformer2 import TransformerManager

from nbdist.client import api, push_pull
from nbdist.notebook.run_order import RANKS_OWN, RunOrder

_CALL = re.compile(r"^[ \t]*get_ipython\(\)\.run_(line|cell)_magic\('(%?\w+)'", re.MULTILINE)
_FIRST_LINE = "must be the cell's first line. Move what is above it, comments too, below it."
_FORGOTTEN = "Is `%%distributed` missing from this cell's first line?"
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


def on_missing_name(name: str, order: RunOrder) -> str:
    """Say why the notebook lacks a name that a plain cell used, if the ranks are the reason.

    A pull is advised only for data: it would bind a module or a function to a list of them.
    """
    session = api.session()
    if name in RANKS_OWN:
        return f"`{name}` exists only on the ranks. {_FORGOTTEN}"
    if session is None:
        return ""
    if name in ("torch", "nbdist"):
        return f"{_FORGOTTEN} To use `{name}` in the notebook, `import {name}` there."
    if not (pull := push_pull.how_to_pull(session, name)):
        return ""
    if (cell := order.definer(name)) is not None:
        here = f"To use it in the notebook, import or define it there, as cell {cell} does."
        return f"`{name}` exists only on the ranks. {_FORGOTTEN} {here}"
    return f"{pull} Or is `%%distributed` missing from this cell's first line?"


def _find(python: str, slips: dict[tuple[str, str], str]) -> str | None:
    return next((slips[call] for call in _CALL.findall(python) if call in slips), None)
