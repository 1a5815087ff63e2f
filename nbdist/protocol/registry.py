"""Where a user's clusters are found: a private folder each, with a record, a key and logs.

A cluster is alive exactly while its folder's lock is held. So a record that a crash or a reboot
left behind is known to be stale, and no process is ever looked up or signalled by its number.
"""

import fcntl
import hashlib
import json
import os
import shutil
import socket
import sys
import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path

from nbdist import __version__
from nbdist.ranksets import BadOption

VERSION = 1  # Of the record, and of the messages that its coordinator speaks.
MAX_NAME = 64
_ENDED_KEPT = 20  # Folders of clusters that have ended, for their logs.
_LOCK, _RECORD, _KEY = "lock", "record.json", "key"


@dataclass(frozen=True)
class Record:
    """How to reach a coordinator. Every version of it has `version`, `name` and `pid`."""

    name: str
    pid: int = 0
    port: int = 0
    public_key: str = ""
    owner: int | None = None
    nbdist: str = __version__
    python: str = field(default_factory=lambda: "{}.{}".format(*sys.version_info))
    version: int = VERSION

    def mismatch(self) -> str | None:
        """Why this process cannot talk to that coordinator."""
        ours = Record(self.name)
        for what, there, here in (
            ("nbdist", self.nbdist, ours.nbdist),
            ("Python", self.python, ours.python),
            ("record version", self.version, ours.version),
        ):
            if there != here:
                return f"{what} {there}, but this is {what} {here}"
        return None


def checked(name: object) -> str:
    """Give a cluster's name, or raise.

    Any short line of text is a name. It never becomes part of a path.
    """
    text = unicodedata.normalize("NFC", name).strip() if isinstance(name, str) else ""
    if not (text and text.isprintable() and len(text) <= MAX_NAME) or text.startswith("-"):
        raise BadOption(
            f"{name!r} cannot name a cluster. Give 1 to {MAX_NAME} printable characters, of which "
            "the first is not a dash."
        )
    return text


def home() -> Path:
    """Give this host's registry. Hosts may share the user's home, but not their loopback."""
    state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    root = os.environ.get("NBDIST_HOME") or os.path.join(state, "nbdist")
    return Path(root, _digest(socket.gethostname())).absolute()


def folder_of(name: str) -> Path:
    return home() / _digest(name)


def claim(folder: Path) -> int | None:
    """A descriptor that holds the folder for a new coordinator, or None if one has it."""
    folder.parent.mkdir(0o700, parents=True, exist_ok=True)
    with _guarded(folder.parent):
        folder.mkdir(0o700, exist_ok=True)
        folder.chmod(0o700)
        if (lock := _take(folder)) is not None:
            _prune(folder.parent)
        return lock


def publish(folder: Path, record: Record, key: str) -> None:
    """Write a cluster's record, whole and last. Only the holder of the lock may."""
    draft = folder / "draft"
    for name, text in ((_KEY, key), (_RECORD, json.dumps(asdict(record)))):
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "w") as file:
            file.write(text)
        draft.replace(folder / name)


def withdraw(folder: Path) -> None:
    for name in (_RECORD, _KEY):
        (folder / name).unlink(missing_ok=True)


def is_held(folder: Path) -> bool:
    """Whether a coordinator lives there. If none does, its record is cleared."""
    if not folder.is_dir():
        return False
    with _guarded(folder.parent):
        return _is_held(folder)


def read(folder: Path) -> Record | None:
    """Give a cluster's record.

    None until the coordinator listens. Trust it only while the folder `is_held`.
    """
    try:
        found = json.loads((folder / _RECORD).read_text())
        known = {f.name: found[f.name] for f in fields(Record) if f.name in found}
        return Record(**known | {"version": found["version"]})
    except (FileNotFoundError, ValueError, TypeError, KeyError):
        return None


def key_in(folder: Path) -> str:
    return (folder / _KEY).read_text()


def running() -> dict[Path, Record]:
    """Give this user's clusters on this host, by name."""
    folders = [folder for folder in home().glob("*") if is_held(folder)]
    found = [(folder, record) for folder in folders if (record := read(folder))]
    return dict(sorted(found, key=lambda pair: (pair[1].owner is not None, pair[1].name)))


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:24]


@contextmanager
def _guarded(parent: Path) -> Iterator[None]:
    """Admit one process at a time, lest a look at a lock be mistaken for a coordinator."""
    if parent.stat().st_uid != os.geteuid():
        raise PermissionError(f"{parent} belongs to another user")
    parent.chmod(0o700)
    guard = os.open(parent / _LOCK, os.O_RDWR | os.O_CREAT, 0o600)
    try:
        fcntl.flock(guard, fcntl.LOCK_EX)
        yield
        fcntl.flock(guard, fcntl.LOCK_UN)  # Another thread may have forked meanwhile.
    finally:
        os.close(guard)


def _take(folder: Path) -> int | None:
    lock = os.open(folder / _LOCK, os.O_RDWR | os.O_CREAT, 0o600)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(lock)
        return None
    withdraw(folder)
    return lock


def _is_held(folder: Path) -> bool:
    with suppress(FileNotFoundError):
        if (lock := _take(folder)) is None:
            return True
        fcntl.flock(lock, fcntl.LOCK_UN)
        os.close(lock)
    return False


def _prune(parent: Path) -> None:
    ours = [folder for folder in parent.iterdir() if (folder / _LOCK).exists()]
    ended = sorted((f for f in ours if not _is_held(f)), key=lambda f: f.stat().st_mtime)
    for folder in ended[:-_ENDED_KEPT]:
        shutil.rmtree(folder, ignore_errors=True)
