"""Starting another of nbdist's processes on this host."""

import sys
from pathlib import Path

# The kernel may have found nbdist through a path that a new Python would not search.
PACKAGE_PARENT = str(Path(__file__).parent.parent)


def command(package: str) -> list[str]:
    """As `python -m package`."""
    boot = f"import sys; sys.path.append(sys.argv.pop()); import {package}.__main__"
    return [sys.executable, "-P", "-c", boot, PACKAGE_PARENT]
