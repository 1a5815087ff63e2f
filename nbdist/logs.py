"""Each process's log: a bounded file that only its owner can read.

Log what happened, and to whom. Never log a key, code, an environment or an exception's text,
which may quote a variable's value.
"""

import logging
import os
from logging.handlers import RotatingFileHandler
from pathlib import Path
from typing import Any

MAX_BYTES = 2**20  # In a file. One older file is kept beside it.

log = logging.Logger("nbdist")  # Outside logging's tree, so that a user's settings never see it.
log.addHandler(logging.NullHandler())


class _PrivateFile(RotatingFileHandler):
    def _open(self) -> Any:
        def private(path: str, flags: int) -> int:
            return os.open(path, flags, 0o600)

        return open(self.baseFilename, "a", encoding="utf-8", errors="replace", opener=private)

    def handleError(self, record: logging.LogRecord) -> None:
        """A full disk is no reason to print into a cell."""


def start(file: Path, logger: logging.Logger = log) -> None:
    """Send `logger` to this file, in place of any that it had before a fork."""
    stop(logger)
    handler = _PrivateFile(file, maxBytes=MAX_BYTES, backupCount=1, delay=True)
    handler.setFormatter(logging.Formatter(f"%(asctime)s {file.stem}: %(message)s"))
    logger.addHandler(handler)


def stop(logger: logging.Logger) -> None:
    earlier, logger.handlers = logger.handlers, [logging.NullHandler()]
    for handler in earlier:
        handler.close()


def merged(folder: Path) -> list[str]:
    """The lines of every log in a folder, oldest first."""
    files = [*folder.glob("*.log.1"), *folder.glob("*.log")]
    lines = [line for file in files for line in file.read_text("utf-8", "replace").splitlines()]
    return sorted(lines, key=lambda line: line.split(" ")[:2])
