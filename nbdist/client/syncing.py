"""Reads the folder that `--sync` names: which files count, and which of them have changed."""

import os
import stat
import subprocess
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path, PurePath
from typing import Any

from nbdist.protocol.syncing import (
    MAX_BYTES,
    MAX_FILES,
    PREFIX,
    Changes,
    File,
    GetStamps,
    Stamp,
    Update,
)
from nbdist.ranksets import BadOption

_LISTING_SECONDS = 10
_NEVER = ("__pycache__", ".ipynb_checkpoints", "nbdist-logs", "*.ipynb")
_LESS = "Name a folder that holds only your modules, or list the rest in a .gitignore there."

Listing = dict[str, os.stat_result]  # By path from the folder's parent.


def _scan(folder: str) -> Listing:
    root = Path(folder)
    if not root.is_dir():
        raise BadOption(f"--sync {folder}: there is no such folder. Name that of your modules.")
    found: Listing = {}
    total = 0
    for path, status in _files(root, root, ()):
        found[str(path.relative_to(root.parent))] = status
        total += status.st_size
        if total > MAX_BYTES or len(found) > MAX_FILES:
            raise _too_much(folder, found, total > MAX_BYTES)
    if not found:
        raise BadOption(f"--sync {folder}: it has no files, or git ignores them all.")
    return found


def send(folder: str | None, ask: Callable[[Any], Any]) -> None:
    """Give the coordinator what has changed since any client last did."""
    if folder is not None and (changes := _changes(folder, ask(GetStamps(folder)))):
        ask(Update(folder, changes))


def _changes(folder: str, held: Mapping[str, Stamp]) -> Changes:
    listing = _scan(folder)
    found: dict[str, File | None] = dict.fromkeys(held.keys() - listing.keys())
    for name, status in listing.items():
        stamp = status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
        if held.get(name) != stamp:
            path = Path(folder).parent / name
            try:
                found[name] = File(stamp, bool(status.st_mode & stat.S_IXUSR), path.read_bytes())
            except OSError as error:
                raise BadOption(
                    f"--sync cannot read {path}: {error.strerror}. Mend it, or have git ignore it."
                ) from None
    return found


def import_path(folder: str, path: Sequence[str], directory: str | None) -> list[str]:
    """List the places in a host's copy that stand for this process's imports from `folder`."""
    root = Path(folder)
    places = [Path(os.path.abspath(os.path.join(directory or "/", entry))) for entry in path]
    places.append(root.parent if (root / "__init__.py").exists() else root)
    inside = [place for place in places if place == root.parent or place.is_relative_to(root)]
    return [f"{PREFIX}{place.relative_to(root.parent)}" for place in dict.fromkeys(inside)]


def _files(
    root: Path, folder: Path, above: Sequence[Path]
) -> Iterator[tuple[Path, os.stat_result]]:
    """List a folder's files, also those in submodules and links, which git only names."""
    if (real := folder.resolve()) in above:
        return
    for name in _not_ignored(root, folder):
        if any(PurePath(part).match(never) for part in name.split("/") if part for never in _NEVER):
            continue
        with suppress(FileNotFoundError):  # It is tracked and deleted, or a broken link.
            status = (folder / name).stat()
            if stat.S_ISDIR(status.st_mode):
                yield from _files(root, folder / name, (*above, real))
            elif stat.S_ISREG(status.st_mode):
                yield folder / name, status


def _not_ignored(root: Path, folder: Path) -> list[str]:
    def git(*words: str) -> subprocess.CompletedProcess[bytes]:
        env = {name: value for name, value in os.environ.items() if not name.startswith("GIT_")}
        return subprocess.run(
            ["git", *words], cwd=folder, env=env, capture_output=True, timeout=_LISTING_SECONDS
        )

    listing = ("ls-files", "-z", "--cached", "--others", "--exclude-standard")
    try:
        if any((above / ".git").exists() for above in (folder, *folder.resolve().parents)):
            done = git(*listing)
        else:
            with tempfile.TemporaryDirectory(prefix="nbdist-") as empty:
                git("init", "--bare", "--template=", empty)
                done = git(f"--git-dir={empty}", "--work-tree=.", *listing)
    except FileNotFoundError:
        raise BadOption("--sync needs git, to know what to skip. Install it here.") from None
    except subprocess.TimeoutExpired:
        raise BadOption(f"--sync {root}: it is too large to list. {_LESS}") from None
    if done.returncode:
        raise BadOption(f"--sync {root}: git cannot list it.\n{os.fsdecode(done.stderr)}".strip())
    return os.fsdecode(done.stdout).split("\0")[:-1]


def _too_much(folder: str, found: Listing, in_bytes: bool) -> BadOption:
    weights: Counter[str] = Counter()
    for name, status in found.items():
        weights[name.split("/")[1]] += status.st_size if in_bytes else 1
    limit = f"{MAX_BYTES // 2**20} MiB" if in_bytes else f"{MAX_FILES:,} files"
    largest = weights.most_common(1)[0][0]
    return BadOption(f"--sync {folder}: it holds more than {limit}, with {largest!r}. {_LESS}")
