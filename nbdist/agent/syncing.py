"""A host's copy of the `--sync` folder. It lies in the agent's own folder, and goes with that."""

import glob
import shutil
from pathlib import Path

from nbdist.protocol import syncing


def write(own_folder: Path, order: syncing.Write) -> str:
    """Gives what went wrong, or an empty text."""
    copy = (own_folder / syncing.FOLDER).resolve()
    try:
        if order.afresh and copy.exists():
            shutil.rmtree(copy)
        # Removals come first, since a folder may take a file's name.
        for name, file in sorted(order.changes.items(), key=lambda change: change[1] is not None):
            path = copy / name
            if not path.parent.resolve().is_relative_to(copy):
                return f"{name!r} leads out of {copy}"
            _forget_bytecode(path)
            if file is None:
                _remove(path, copy)
            else:
                _replace(path, file, own_folder / "arriving")
    except OSError as error:
        return f"{error.strerror}, in {copy}"
    return ""


def _forget_bytecode(path: Path) -> None:
    """Python would take it for good after an edit of the same size, in the same second."""
    if path.suffix == ".py":
        for cached in (path.parent / "__pycache__").glob(f"{glob.escape(path.stem)}.*.pyc"):
            cached.unlink(missing_ok=True)


def _remove(path: Path, copy: Path) -> None:
    """With the folders that it leaves empty, which would still import as packages."""
    path.unlink(missing_ok=True)
    for folder in path.parents:
        if folder == copy or any(entry.name != "__pycache__" for entry in folder.glob("*")):
            return
        shutil.rmtree(folder, ignore_errors=True)


def _replace(path: Path, file: syncing.File, scratch: Path) -> None:
    """In one step, since a running job may import it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch.write_bytes(file.content)
    scratch.chmod(0o700 if file.executable else 0o600)
    scratch.replace(path)
