"""An agent's private folder, for logs and ipyparallel's connection files."""

import fcntl
import os
import shutil
import socket
import tempfile
import time
import zlib
from contextlib import suppress
from pathlib import Path

_YOUNG_SECONDS = 60  # Its maker may have yet to lock it.


def make() -> Path:
    """Locked while this process or a fork of it lives. Removes those whose makers were killed."""
    # Hosts may share the parent folder, and not each other's locks.
    prefix = f"nbdist-{zlib.crc32(os.fsencode(socket.gethostname())):08x}-"
    for old in Path(tempfile.gettempdir()).glob(f"{prefix}*"):
        with suppress(OSError):
            _remove_if_abandoned(old)
    folder = Path(tempfile.mkdtemp(prefix=prefix))
    with suppress(OSError):
        fcntl.flock(os.open(folder, os.O_RDONLY), fcntl.LOCK_SH)
    return folder


def _remove_if_abandoned(folder: Path) -> None:
    fd = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        status = os.fstat(fd)
        if status.st_uid == os.getuid() and time.time() - status.st_mtime > _YOUNG_SECONDS:
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(folder)
    finally:
        os.close(fd)
