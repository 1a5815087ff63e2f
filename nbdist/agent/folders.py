"""An agent's private folder, for its ranks' raw output, stacks and profiles.

What the ranks leave in /dev/shm is removed here too.
"""

import fcntl
import os
import shutil
import socket
import tempfile
import time
import zlib
from contextlib import suppress
from pathlib import Path

_ADOPTED = ".segments"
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


def for_logs(clusters: str | None, own: Path) -> Path:
    """The cluster's folder if this host has it, since that one outlasts the agent."""
    with suppress(OSError):
        if clusters and os.stat(clusters).st_uid == os.geteuid() and os.access(clusters, os.W_OK):
            return Path(clusters)
    return own


def adopt_segments(folder: Path, stem: str) -> None:
    """Have `remove` take the files in /dev/shm whose names start with `stem` too."""
    (folder / f"{stem}{_ADOPTED}").touch()


def remove(folder: Path) -> None:
    for mark in folder.glob(f"*{_ADOPTED}"):
        _remove_segments(mark.stem)
    shutil.rmtree(folder, ignore_errors=True)


def remove_segments_of(pid: int) -> None:
    """Remove what MPICH, LLVM's OpenMP and multiprocessing would at an orderly exit."""
    _remove_segments(f"sem.mp{pid}-")
    _remove_segments(f"mpich_shm_{pid:x}_")
    _remove_segments(f"__KMP_REGISTERED_LIB_{pid}_")


def _remove_segments(stem: str) -> None:
    for segment in Path("/dev/shm").glob(f"{stem}*"):
        with suppress(OSError):
            segment.unlink()


def _remove_if_abandoned(folder: Path) -> None:
    fd = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        status = os.fstat(fd)
        if status.st_uid == os.getuid() and time.time() - status.st_mtime > _YOUNG_SECONDS:
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            remove(folder)
    finally:
        os.close(fd)
