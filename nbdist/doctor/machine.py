"""The notebook's own host, asked through child processes to keep torch and CUDA out of this one."""

import json
import os
import platform
import socket
import subprocess
import sys
from collections.abc import Mapping

from nbdist import spawn
from nbdist.coordinator.launchers import mpi
from nbdist.doctor import findings
from nbdist.doctor.findings import Finding
from nbdist.protocol.control import Checkup
from nbdist.ranksets import BadOption

_CHECKUP = (
    "import runpy, sys; sys.path.append(sys.argv.pop()); "
    "runpy.run_module('nbdist.agent.checkup', run_name='__main__')"
)
_MPI_LIBRARY = (
    "import mpi4py; mpi4py.rc.initialize = False; from mpi4py import MPI; "
    "print(MPI.Get_library_version().splitlines()[0].split(',')[0].strip(chr(0)))"
)


def examine(seconds: float) -> tuple[str, list[Finding]]:
    return f"This host, {socket.gethostname()}", [*_with_torch(seconds), _mpi(seconds)]


def for_bug_report(seconds: float, env: Mapping[str, str]) -> list[Finding]:
    """Versions and settings, without the host's name or addresses unless they are a problem."""
    found = [f for f in _with_torch(seconds) if f.remedy or f.topic != "Interfaces"]
    settings = [
        f"{name}={value}"
        for name, value in sorted({**os.environ, **env}.items())
        if name.startswith(("NCCL_", "TORCH_NCCL_", "CUDA_VISIBLE_DEVICES"))
    ]
    system = Finding("System", platform.platform() + _driver(seconds))
    if settings:
        found = [*found, Finding("Settings", " ".join(settings))]
    return [system, *found]


def _driver(seconds: float) -> str:
    command = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader", "--id=0"]
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=seconds, check=True)
    except (OSError, subprocess.SubprocessError):
        return ""
    return f", NVIDIA driver {done.stdout.strip()}"


def _with_torch(seconds: float) -> list[Finding]:
    try:
        done = _python(_CHECKUP, seconds)
    except subprocess.TimeoutExpired:
        remedy = "Check that `nvidia-smi` and `python -c 'import torch'` return."
        return [Finding("torch", f"gave no answer in {seconds:g} s", remedy, fatal=True)]
    if done.returncode:
        said = done.stderr.strip().rpartition("\n")[2] or f"it ended with code {done.returncode}"
        remedy = f"Reinstall torch and nbdist for {sys.executable}."
        return [Finding("torch", f"cannot be used: {said}", remedy, fatal=True)]
    line = next(line for line in done.stdout.splitlines() if line.startswith('{"hostname"'))
    return list(findings.of_host(Checkup(**json.loads(line))))


def _mpi(seconds: float) -> Finding:
    try:
        mpiexec = mpi.find_mpiexec(os.environ.get("NBDIST_MPIEXEC"))
    except BadOption:
        mpiexec = None
    try:
        done = _python(_MPI_LIBRARY, seconds)
        open_mpi = mpiexec is not None and mpi.is_open_mpi(mpiexec)
    except (OSError, subprocess.TimeoutExpired) as error:
        return Finding("MPI", f"could not be asked: {error}", "Reinstall the MPI library.")
    library = None if done.returncode else " ".join(done.stdout.split())
    return findings.of_mpi(mpiexec, open_mpi, library)


def _python(code: str, seconds: float) -> subprocess.CompletedProcess[str]:
    with spawn.undebugged():
        return subprocess.run(
            [sys.executable, "-P", "-c", code, spawn.PACKAGE_PARENT],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=seconds,
        )
