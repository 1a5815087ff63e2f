import os
import shutil
import tempfile
from pathlib import Path

import pytest

from tests.launchers.lab import Lab


def needs(*programs):
    if missing := [name for name in programs if not shutil.which(name)]:
        pytest.skip(f"needs {', '.join(missing)}: `make test-cluster` installs them, as root")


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


@pytest.fixture(scope="module")
def slurm(lab):
    needs("sbatch", "/usr/sbin/slurmctld", "/usr/sbin/slurmd", "/usr/sbin/munged")
    cache = lab.folder / "100% 'shared' cache"
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("SLURM_", "SBATCH_"))]:
            patch.delenv(name)
        for name, value in lab.start_slurm().items():
            patch.setenv(name, value)
        patch.setenv("XDG_CACHE_HOME", str(cache))
        patch.setenv("TMPDIR", str(lab.folder / "alpha"))
        yield cache


@pytest.fixture
def open_mpi(lab, monkeypatch):
    needs("mpiexec.openmpi")
    for name in ("OMPI_ALLOW_RUN_AS_ROOT", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM"):
        monkeypatch.setenv(name, "1")
    return shutil.which("mpiexec.openmpi")
