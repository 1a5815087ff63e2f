"""Each way to install, into an environment of its own outside the checkout."""

import shutil
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest

from tests.install.support import CHECKOUT, assert_quick_start_passed, copy_checkout, run

pytestmark = [pytest.mark.install, pytest.mark.timeout(900)]

# `make setup` compiles the CUDA code. Doing so three more times would take minutes.
WITHOUT_CUDA = "cmake.define.NBDIST_CUDA=OFF"


class Environment:
    def __init__(self, folder):
        run(sys.executable, "-m", "venv", "--without-pip", folder)
        self.folder, self.python = folder, folder / "bin/python"
        (self.packages,) = folder.glob("lib/python*/site-packages")

    def pip(self, *arguments):
        run(sys.executable, "-m", "pip", "--python", self.python, *arguments, cwd=self.folder)

    def install(self, requirement, *options):
        self.pip("install", "-c", CHECKOUT / "constraints.txt", *options, requirement)


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    folder = tmp_path_factory.mktemp("repository")
    copy_checkout(folder)
    author = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    run("git", "init", cwd=folder)
    run("git", "add", ".", cwd=folder)
    run("git", *author, "commit", "--no-gpg-sign", "-m", "Snapshot", cwd=folder)
    return folder


@pytest.fixture(scope="module")
def built(repository, tmp_path_factory):
    folder = tmp_path_factory.mktemp("built")
    run(sys.executable, "-m", "build", "-C", WITHOUT_CUDA, "--outdir", folder, repository)
    return {"wheel": next(folder.glob("*.whl")), "sdist": next(folder.glob("*.tar.gz"))}


@pytest.fixture(scope="module")
def dependencies(built, tmp_path_factory):
    """Just what the wheel declares, installed once for all, so an undeclared import fails."""
    environment = Environment(tmp_path_factory.mktemp("dependencies"))
    environment.install(f"{built['wheel']}[lessons]", "--no-compile")
    environment.pip("uninstall", "--yes", "nbdist")
    yield environment.packages
    shutil.rmtree(environment.folder)


def test_the_wheel_holds_the_whole_package_and_nothing_else(built, repository):
    with zipfile.ZipFile(built["wheel"]) as wheel:
        names = {name for name in wheel.namelist() if ".dist-info/" not in name}
    for_jupyter = {
        name for name in names if ".data/data/share/jupyter/labextensions/nbdist/" in name
    }
    assert {Path(name).name for name in for_jupyter} == {"package.json", "entry.js", "outputs.js"}
    names -= for_jupyter
    (extension,) = [name for name in names if name.endswith(".so")]
    sources = set(run("git", "ls-files", "nbdist", cwd=repository).splitlines())
    assert extension.startswith("nbdist/_native.")
    assert {name for name in names if not name.endswith("/")} == sources | {extension}
    assert {"nbdist/py.typed", "nbdist/_native.pyi"} <= names
    assert {"dashboard.js", "dashboard.css", "timeline.js"} <= {Path(name).name for name in names}


def test_the_sdist_holds_all_of_the_extension(built, repository):
    with tarfile.open(built["sdist"]) as sdist:
        names = {name.partition("/")[2] for name in sdist.getnames()}
    sources = set(run("git", "ls-files", "extension", cwd=repository).splitlines())
    assert "extension/cuda/runtime.cu" in sources and sources <= names


@pytest.mark.parametrize("way", ["wheel", "sdist", "git"])
def test_the_quick_start_runs(way, built, repository, dependencies, tmp_path):
    environment = Environment(tmp_path / "environment")
    (environment.packages / "dependencies.pth").write_text(str(dependencies))
    source = f"git+{repository.as_uri()}" if way == "git" else built[way]
    environment.install(source, "--config-settings", WITHOUT_CUDA)

    where = "import nbdist._native as native; print(native.__file__)"
    assert Path(run(environment.python, "-c", where, cwd=tmp_path)).is_relative_to(tmp_path)
    for name in ("run.py", "01_quick_start.ipynb"):
        shutil.copy(repository / "notebooks" / name, tmp_path)
    printed = run(environment.python, "run.py", "01_quick_start.ipynb", cwd=tmp_path)
    assert_quick_start_passed(printed)
    command = environment.folder / "bin/nbdist"
    assert "all_reduce" in run(command, "export", "01_quick_start.ipynb", "-o", "-", cwd=tmp_path)
