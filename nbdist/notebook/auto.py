"""Carries out `%dist auto on`, and knows which cell runs."""

import re
from typing import Any

_WRAPPERS = r"\s*(%%(time|capture)\b.*\n\s*)*"  # Cell magics that run the rest as a cell.
_STAYS_HERE = re.compile(
    rf"\A{_WRAPPERS}%%(local|distributed|writefile|file)\b|^\s*%(dist\b|(re)?load_ext +nbdist)",
    re.MULTILINE,
)
_HELP = re.compile(r"\s*\?*%%?(dist|distributed|local)\?*\s*")
_LOCAL = re.compile(r"%%local\s*(#.*)?\s*")


def goes_to_ranks(code: str) -> bool:
    """Say whether auto mode sends this cell to the ranks."""
    return bool(code.strip()) and not _STAYS_HERE.search(code) and not _HELP.fullmatch(code)


class AutoMode:
    """Sends plain cells to the ranks. It is an input transformer, on the kernel's main thread."""

    has_side_effects = True  # Tells IPython not to apply this when it only checks a cell.

    def __init__(self, shell: Any) -> None:
        self.on = False
        # That of the cell which loads nbdist, and may go on to use it.
        self.cell_number = len(shell.history_manager.input_hist_raw) - 1
        self.text = ""  # Of that cell, as the editor has it.
        self.first_line = 2  # Of a distributed cell's code, as the editor numbers it.
        self._shell = shell
        self._inside_cell = False
        shell.input_transformers_cleanup.append(self)
        shell.events.register("pre_run_cell", self._enter)
        shell.events.register("post_run_cell", self._leave)

    def __call__(self, lines: list[str]) -> list[str]:
        if self._inside_cell or not lines:  # Magics transform their own bodies too.
            return lines
        if _LOCAL.fullmatch(lines[0]):
            return lines[1:] if "".join(lines[1:2]).startswith("%%") else ["\n", *lines[1:]]
        if self.on and goes_to_ranks("".join(lines)) and self._from_user():
            return ["%%distributed\n", *lines]
        return lines

    def _from_user(self) -> bool:
        """Tell the user's cells from a front end's own code, such as a variable viewer's."""
        kernel = getattr(self._shell, "kernel", None)
        request = kernel.get_parent().get("content", {}) if kernel else {}
        return not request.get("silent") and request.get("store_history", True)

    def _enter(self, info: Any) -> None:
        self._inside_cell, self.text = True, info.raw_cell
        before, magic, _ = info.raw_cell.partition("%%distributed")
        self.first_line = before.count("\n") + 2 if magic and re.fullmatch(_WRAPPERS, before) else 1
        self.cell_number = len(self._shell.history_manager.input_hist_raw)  # Not yet stored.

    def _leave(self, result: Any) -> None:
        self._inside_cell = False
