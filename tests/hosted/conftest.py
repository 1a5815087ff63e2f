import os
import shutil
import sys
import zipfile
from contextlib import contextmanager
from pathlib import Path

import pytest

from nbdist import _native
from tests.install.support import CHECKOUT, run
from tests.support.kernel import Kernel

ENVIRONMENT = CHECKOUT / ".venv-hosted"
PYTHON = str(ENVIRONMENT / "bin/python")
_PATHS = {
    "colab": Path(__file__).with_name("site"),
    "kaggle": ENVIRONMENT / "ipywidgets-8.1.5",
    "ipywidgets 8.0": ENVIRONMENT / "ipywidgets-8.0.0",
}


def packages():
    return set(run(PYTHON, "-m", "pip", "list", "--format=freeze", cwd=ENVIRONMENT).split())


def openmp_file(pid):
    """This torch, from conda-forge, has LLVM's OpenMP, which registers each process."""
    return Path(f"/dev/shm/__KMP_REGISTERED_LIB_{pid}_{os.getuid()}")


@contextmanager
def hosted_kernel(service, folder, load=True):
    kind = ["--IPKernelApp.kernel_class=google.colab._kernel.Kernel"] * (service == "colab")
    with Kernel(folder, {"PYTHONPATH": str(_PATHS[service])}, load, PYTHON, kind) as kernel:
        pid = kernel.pid
        yield kernel
    openmp_file(pid).unlink(missing_ok=True)  # The kernel was killed.


@pytest.fixture(scope="package")
def wheel(tmp_path_factory):
    """With the extension that `make setup` has built, which does not depend on torch."""
    if not (ENVIRONMENT / ".packages").exists():
        pytest.skip("needs the environment that `make test-all PARTS=hosted` makes")
    folder = tmp_path_factory.mktemp("wheel")
    options = ["--wheel", "--no-isolation", "-Cwheel.cmake=false", "--outdir", folder]
    run(sys.executable, "-m", "build", *options, CHECKOUT)
    (built,) = folder.glob("*.whl")
    with zipfile.ZipFile(built, "a") as archive:
        archive.write(_native.__file__, f"nbdist/{Path(_native.__file__).name}")
    yield built
    shutil.rmtree(folder)


@pytest.fixture(scope="package")
def installing(wheel, tmp_path_factory):
    """A kernel that has installed nbdist into itself, and the packages from before that."""
    run(PYTHON, "-m", "pip", "uninstall", "--yes", "nbdist")
    before = packages()
    with hosted_kernel("colab", tmp_path_factory.mktemp("colab"), load=False) as kernel:
        kernel.ok(f"import ipywidgets\n%pip install --no-index {wheel}")
        kernel.ok("%load_ext nbdist")
        yield kernel, before


@pytest.fixture(scope="module", params=["colab", "kaggle"])
def nb(request, installing, tmp_path_factory):
    if request.param == "colab":
        kernel = installing[0]
        kernel.ok("%dist start -n 2")
        yield kernel
        kernel.ok("%dist stop")
    else:
        with hosted_kernel(request.param, tmp_path_factory.mktemp("hosted")) as kernel:
            kernel.ok("%dist start -n 2")
            yield kernel
            kernel.ok("%dist stop")
