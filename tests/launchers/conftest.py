import os
import shutil
import tempfile
from pathlib import Path

import pytest

from tests.launchers.lab import Lab, run


def needs(*programs):
    if missing := [name for name in programs if not shutil.which(name)]:
        pytest.skip(
            f"needs {', '.join(missing)}: `make test-all PARTS=launchers` installs them, as root"
        )


@pytest.fixture(scope="module")
def lab():
    if os.geteuid() != 0:
        pytest.skip("needs root, to make network namespaces")
    needs("ip", "unshare")
    # Shorter than pytest's folders, since sockets go in it.
    with tempfile.TemporaryDirectory(prefix="lab-") as folder:
        lab = Lab(Path(folder))
        with lab.cleanup:
            lab.build()
            with lab.entered():
                yield lab


@pytest.fixture(scope="module")
def ssh_config(lab):
    needs("ssh", "/usr/sbin/sshd")
    return lab.start_sshd()


@pytest.fixture(scope="module", params=["installed", "24.11"])
def slurm(lab, request):
    needs("sbatch", "/usr/sbin/slurmctld", "/usr/sbin/slurmd", "/usr/sbin/munged")
    unpacked = None if request.param == "installed" else Path(__file__).parents[2] / "build/slurm"
    if unpacked:
        needs(f"{unpacked}/programs/scontrol")
    cache = lab.folder / "100% 'shared' cache"
    with pytest.MonkeyPatch.context() as patch, lab.for_a_while():
        for name in [name for name in os.environ if name.startswith(("SLURM_", "SBATCH_"))]:
            patch.delenv(name)
        for name, value in lab.start_slurm(unpacked).items():
            patch.setenv(name, value)
        patch.setenv("XDG_CACHE_HOME", str(cache))
        patch.setenv("TMPDIR", str(lab.folder / "alpha"))
        assert not unpacked or run("sbatch", "--version").split()[1].startswith(request.param)
        yield cache


@pytest.fixture
def open_mpi(lab, monkeypatch):
    needs("mpiexec.openmpi")
    for name in ("OMPI_ALLOW_RUN_AS_ROOT", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM"):
        monkeypatch.setenv(name, "1")
    return shutil.which("mpiexec.openmpi")
