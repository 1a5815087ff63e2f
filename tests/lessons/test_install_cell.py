"""The lessons' first cell, with a real pip, in a kernel that has everything but nbdist."""

import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest

from tests.lessons.course import code_cells
from tests.support.kernel import Kernel

# The real wheel takes minutes to build. tests/install has that.
STAND_IN = {
    "nbdist/__init__.py": "def load_ipython_extension(shell): print('loaded')",
    "nbdist-0.dist-info/METADATA": "Metadata-Version: 2.1\nName: nbdist\nVersion: 0\n",
    "nbdist-0.dist-info/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    "nbdist-0.dist-info/RECORD": "",
}


def python_without_nbdist(folder):
    venv.create(folder, symlinks=True)
    (packages,) = folder.glob("lib/python*/site-packages")
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if "nbdist" not in entry.name and entry.name != "__pycache__":
            (packages / entry.name).symlink_to(entry)
    return str(folder / "bin/python")


@pytest.mark.slow
@pytest.mark.timeout(300)
def test_it_installs_only_what_it_is_given_and_needs_no_restart(tmp_path):
    wheel = tmp_path / "my files/nbdist-0-py3-none-any.whl"
    wheel.parent.mkdir()
    with zipfile.ZipFile(wheel, "w") as archive:
        for name, text in STAND_IN.items():
            archive.writestr(name, text)
    (tmp_path / "nbdist").mkdir()  # As a clone would be, which Python takes for a package.
    python = python_without_nbdist(tmp_path / "env")

    with Kernel(tmp_path, {"PIP_NO_INDEX": "1"}, load=False, python=python) as kernel:

        def install(source):
            return kernel.run(code_cells(1)["install"].source.replace('""', repr(source), 1))

        for source in ("", "nbdist"):
            refused = install(source)
            assert "Set NBDIST_SOURCE" in refused.error["evalue"] and not refused.text
        assert "could not install" in install("missing-0-py3-none-any.whl").error["evalue"]
        assert "nbdist is installed." in install(str(wheel)).text
        assert kernel.ok("%load_ext nbdist").text == "loaded"
        again = install("")
        assert (again.status, again.text) == ("ok", "")
