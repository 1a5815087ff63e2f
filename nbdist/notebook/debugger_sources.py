"""Translates between the files that a front end's debugger knows and those of the ranks' code."""

import os
from pathlib import Path

from ipykernel.compiler import get_file_name

from nbdist.protocol import syncing
from nbdist.protocol.reports import cell_file


class Sources:
    """A front end names a cell by a hash of its text, and a rank by its number."""

    def __init__(self) -> None:
        self._cells: dict[str, str] = {}  # Each one's text, by the ranks' name for it.
        self._paths: dict[str, str] = {}  # Hashing is slow, so only a debugger fills this.

    def add(self, number: int, text: str) -> None:
        self._cells[cell_file(number)] = text

    def on_ranks(self, path: str, synced: str | None) -> list[str]:
        """Give the ranks' names for a file. A cell has one for each time that it has run."""
        if cells := [name for name in list(self._cells) if self._path(name) == path]:
            return cells
        if synced is not None and Path(path).is_relative_to(synced):
            return [path, syncing.PREFIX + os.path.relpath(path, os.path.dirname(synced))]
        return [path]

    def here(self, file: str, synced: str | None) -> str:
        """Give the front end's name for a rank's file. A cell is written there, to be shown."""
        if file in self._cells:
            Path(path := self._path(file)).write_text(self._cells[file], encoding="utf-8")
            return path
        return syncing.located(file, os.path.dirname(synced or ""))

    def _path(self, name: str) -> str:
        text = self._cells[name]
        if text not in self._paths:
            self._paths[text] = get_file_name(text)
        return self._paths[text]
