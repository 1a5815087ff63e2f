"""What `make wheels` has left in dist/, on CPU and CUDA builds of torch."""

import os
import re
import shutil
import sys
import zipfile
from pathlib import Path

import pytest

from tests.install.support import (
    CHECKOUT,
    Environment,
    assert_runs_the_quick_start,
    packages_of,
    run,
)

BUILD = CHECKOUT / "build/wheels"
WITH_TORCH = {
    "CPU": Path(sys.prefix),
    "CUDA": CHECKOUT / os.environ.get("SIMULATED_VENV", ".venv-simulated"),
}
WHEELS = {"3.11": "cp311-cp311", "3.12": "cp312-abi3"}
# The borrowed environments have the dependencies, and an nbdist of their own.
ALONE = "--no-deps", "--ignore-installed"

pytestmark = [
    pytest.mark.install,
    pytest.mark.huge,
    pytest.mark.timeout(1800),
    pytest.mark.skipif(not BUILD.exists(), reason="needs `make wheels`"),
]


def released(pattern):
    (file,) = (CHECKOUT / "dist").glob(f"nbdist-*{pattern}")
    return file


def wheel(python):
    return released(f"-{WHEELS[python]}-manylinux_2_28_x86_64.whl")


@pytest.fixture(params=WHEELS)
def python(request):
    return request.param


@pytest.fixture
def extension(python, tmp_path):
    with zipfile.ZipFile(wheel(python)) as archive:
        (name,) = [name for name in archive.namelist() if re.search(r"\.so\b", name)]
        return Path(archive.extract(name, tmp_path))


def test_it_has_kernels_for_turing_to_blackwell_and_ptx_for_later_gpus(extension):
    def architectures(kind):
        listing = run(BUILD / "toolchain/bin/cuobjdump", f"--list-{kind}", extension)
        return set(map(int, re.findall(r"\.sm_(\d+)\.", listing)))

    assert (architectures("elf"), architectures("ptx")) == ({75, 80, 90, 100, 120}, {120})


def test_it_needs_nothing_of_the_machine_that_built_it(extension):
    dynamic = run(BUILD / "toolchain/bin/x86_64-conda-linux-gnu-readelf", "--dynamic", extension)
    needed = set(re.findall(r"Shared library: \[([\w+]+)", dynamic))
    assert "libc" in needed and "PATH)" not in dynamic
    assert needed <= {"ld", "libc", "libdl", "libgcc_s", "libm", "libpthread", "librt"}


def test_it_loads_under_the_glibc_that_its_tag_names(python, extension):
    glibc = BUILD / "toolchain/x86_64-conda-linux-gnu/sysroot/lib64"
    loader = glibc / "ld-linux-x86-64.so.2", "--library-path", glibc
    code = "import os, _native; print(os.confstr('CS_GNU_LIBC_VERSION'))"
    printed = run(*loader, BUILD / f"python{python}/bin/python", "-c", code, cwd=extension.parent)
    assert printed == "glibc 2.28\n"


def borrowing(torch, folder):
    environment = Environment(folder / "environment", packages_of(WITH_TORCH[torch]))
    if torch == "CUDA":
        run(environment.python, "-c", "import torch; assert torch.version.cuda")
    return environment


@pytest.mark.parametrize("torch", WITH_TORCH)
def test_a_wheel_runs_the_quick_start_with_no_compiler(torch, tmp_path):
    environment = borrowing(torch, tmp_path)
    environment.install(wheel("3.11" if sys.version_info < (3, 12) else "3.12"), *ALONE)
    assert_runs_the_quick_start(environment.folder, tmp_path)


def test_the_stable_abis_wheel_runs_it_on_python_3_12(tmp_path):
    prefix, micromamba = tmp_path / "environment", os.environ.get("MICROMAMBA", "micromamba")
    packages = "python=3.12", "pytorch-cpu=2.13", "pip"
    run(micromamba, "create", "--yes", "--prefix", prefix, "--channel", "conda-forge", *packages)
    install = prefix / "bin/python", "-m", "pip", "install", "--no-compile"
    run(*install, wheel("3.12"), "matplotlib", "nbclient", "scikit-learn")
    assert_runs_the_quick_start(prefix, tmp_path)
    shutil.rmtree(prefix)


@pytest.mark.parametrize("way", ["sdist", "git"])
def test_source_builds_its_kernels_and_runs_it_on_a_cuda_build_of_torch(way, repository, tmp_path):
    environment = borrowing("CUDA", tmp_path)
    source = f"git+{repository.as_uri()}" if way == "git" else released(".tar.gz")
    kernels = "-Ccmake.define.NBDIST_CUDA=REQUIRED"
    environment.install(source, *ALONE, kernels, env={"CUDAARCHS": "75-virtual"})
    assert_runs_the_quick_start(environment.folder, tmp_path)
