"""The wheels that a GPU machine may lack, and an environment made from them with no network.

Run as a module, it gathers them. It imports only the standard library.
"""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import tomllib
import venv
from pathlib import Path

from tests.gpu.staged import ROOT

WHEELS = ROOT / ".wheels"
BUILD = ROOT / "build" / f"gpu-{sys.implementation.cache_tag}"
_VENV = BUILD / "venv"
_MAX_MEGABYTES = 50
_LEFT_TO_THE_MACHINE = ("torch", "numpy")
_FOR_TESTS = ["hypothesis", "nanobind>=2.4", "nbclient", "pytest>=8", "pytest-timeout>=2.2"]
_NEEDING_TORCH = ["--no-deps", "torchdata"]  # Or pip would bring torch too.


def _project():
    return tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


def requirements():
    needed = _project()["dependencies"]
    ours = [each for each in needed if re.match(r"[\w.-]+", each)[0] not in _LEFT_TO_THE_MACHINE]
    return ours + _FOR_TESTS


def _pip(command):
    """Run a command of pip's on all that is needed, and say whether it succeeded."""
    needed = requirements(), _NEEDING_TORCH
    return not any(subprocess.run([*command, *each]).returncode for each in needed)


def gather(python, architecture):
    """A failed download leaves the last wheels as they were."""
    platforms = [f"--platform={tag}_{architecture}" for tag in ("manylinux_2_28", "manylinux2014")]
    command = [sys.executable, "-m", "pip", "download", "--quiet", "--only-binary=:all:"]
    command += [f"--python-version={python}", *platforms, "-c", ROOT / "constraints.txt"]
    with tempfile.TemporaryDirectory() as folder:
        if not _pip([*command, "--dest", folder]):
            sys.exit(f"The wheels for Python {python} on {architecture} could not be gathered.")
        shutil.rmtree(WHEELS, ignore_errors=True)
        shutil.copytree(folder, WHEELS)
    WHEELS.chmod(0o755)
    sizes = [wheel.stat().st_size / 1e6 for wheel in WHEELS.iterdir()]
    print(f"{WHEELS}: {len(sizes)} wheels, {sum(sizes):.1f} MB, for Python {python}.")
    if sum(sizes) > _MAX_MEGABYTES:
        sys.exit(f"They should come to under {_MAX_MEGABYTES} MB.")


def entered():
    return Path(sys.prefix) == _VENV


def enter(arguments):
    """Become a Python that has this one's packages, those that it lacks, and the checkout.

    The machine's own environment is left as it was, and its versions are kept where they will do.
    """
    venv.create(_VENV, clear=True, symlinks=True)
    python = _VENV / "bin" / "python"
    # system_site_packages would not do: torch is usually in a virtual environment itself.
    theirs = [entry for entry in sys.path if entry.endswith(("site-packages", "dist-packages"))]
    lines = [str(ROOT), *(f"import site; site.addsitedir({entry!r})" for entry in theirs)]
    own = sysconfig.get_path("purelib", "venv", {"base": str(_VENV)})
    Path(own, "machine.pth").write_text("\n".join(lines))
    # A lesson's first cell asks whether nbdist is installed.
    (record := Path(own, "nbdist.dist-info")).mkdir()
    version = _project()["version"]
    (record / "METADATA").write_text(f"Metadata-Version: 2.1\nName: nbdist\nVersion: {version}\n")
    WHEELS.mkdir(exist_ok=True)
    command = [python, "-m", "pip", "--isolated", "install", "--quiet", "--no-compile"]
    command += ["--disable-pip-version-check", "--no-index", "--find-links", WHEELS]
    if not _pip(command):
        version = sysconfig.get_python_version()
        sys.exit(
            f"{sys.executable} lacks packages that are not in {WHEELS} either. Where there is a "
            f"network, run `make gpu-wheels WHEELS_FOR={version}`, and bring that folder."
        )
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])  # For its cmake.
    os.execve(python, [python, *arguments], os.environ | {"PATH": path})


if __name__ == "__main__":
    gather(*sys.argv[1:])
