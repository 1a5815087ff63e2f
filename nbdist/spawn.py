"""Starting another of nbdist's processes on this host."""

import sys
from pathlib import Path

# The kernel may have found nbdist through a path that a new Python would not search.
PACKAGE_PARENT = str(Path(__file__).parent.parent)


def command(package: str, entry: str = "__main__") -> list[str]:
    """As `python -m package`. With `entry`, it calls that module's `main` instead."""
    boot = f"import sys; sys.path.append(sys.argv.pop()); import {package}.{entry}"
    if entry != "__main__":
        boot += f"; {package}.{entry}.main()"
    return [sys.executable, "-P", "-c", boot, PACKAGE_PARENT]
