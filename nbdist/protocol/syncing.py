"""`--sync`: a folder of the user's, on its way from a client through the coordinator to agents."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field

MAX_BYTES = 20 * 2**20
MAX_FILES = 5000
FOLDER = "synced"  # In an agent's own.
PREFIX = "<synced>/"  # Of an import path's entry that lies in there.

Stamp = tuple[int, int, int, int]  # The original's inode, size, and times of change.


@dataclass(frozen=True)
class File:
    stamp: Stamp
    executable: bool
    content: bytes = field(repr=False)


Changes = Mapping[str, File | None]  # By relative path. None removes it.


@dataclass(frozen=True)
class GetStamps:
    """Asks for the stamp of each file that the coordinator holds."""

    folder: str


@dataclass(frozen=True)
class Update:
    """Brings a client's changes. Hosts get them before the next work that they do."""

    folder: str
    changes: Changes


@dataclass(frozen=True)
class Write:
    """To an agent, which answers with a Reply: what went wrong, or an empty text."""

    ticket: int
    changes: Changes
    afresh: bool  # What it holds is unknown, so all of that goes first.


def located(path: str, copy: str | os.PathLike[str]) -> str:
    """Give the real path of one that may begin with PREFIX, which stands for the folder `copy`."""
    return path.replace(PREFIX, f"{copy}/", 1)
