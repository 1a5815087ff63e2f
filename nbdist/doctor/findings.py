"""From facts to findings. Each problem comes with its remedy."""

from collections.abc import Iterator
from dataclasses import dataclass

from nbdist.diagnostics import wording
from nbdist.protocol.control import Checkup

_LEAST_NCCL = (2, 26)  # For communicators that can be aborted safely.
_LEAST_SHM_BYTES = 256 * 2**20
_USE_LINUX = "gloo stands in for it. For faster CPU ranks, use Linux"


@dataclass(frozen=True)
class Finding:
    topic: str
    text: str
    remedy: str | None = None
    fatal: bool = False  # Ranks cannot run until it is dealt with.


def of_host(host: Checkup) -> Iterator[Finding]:
    yield Finding("Versions", ", ".join(f"{name} {v}" for name, v in host.versions.items()))
    for kind, notice in host.failed_probes:
        text, _, remedy = notice.rpartition(". ")
        yield Finding(kind.capitalize(), text, remedy, fatal=kind == "essential")
    yield from _gpus(host)
    yield _extension(host)
    yield _shared_memory(host.shm_free)
    yield from _network(host)


def of_mpi(mpiexec: str | None, open_mpi: bool, library: str | None) -> Finding:
    """`library` is the first line of what mpi4py's says of itself, or None if there is none."""
    if mpiexec is None and library is None:
        return Finding("MPI", "not installed, and needed only for --launcher mpi")
    if mpiexec is None:
        remedy = "For --launcher mpi, put it on PATH or set NBDIST_MPIEXEC."
        return Finding("MPI", f"mpi4py uses {library}, but mpiexec was not found", remedy)
    if library is None:
        remedy = "For --launcher mpi: pip install mpi4py mpich"
        return Finding("MPI", f"{mpiexec} is there, but mpi4py does not load", remedy)
    if open_mpi != ("Open MPI" in library):
        remedy = "Set NBDIST_MPIEXEC to that library's mpiexec, or MPI4PY_LIBMPI to mpiexec's."
        return Finding("MPI", f"mpi4py uses {library}, and {mpiexec} another", remedy)
    return Finding("MPI", f"{library}, with {mpiexec}")


def _gpus(host: Checkup) -> Iterator[Finding]:
    if not host.gpus:
        yield _no_gpu(host)
        return
    kinds = [f"{host.gpus.count(name)} x {name}" for name in dict.fromkeys(host.gpus)]
    yield Finding("GPUs", f"{', '.join(kinds)}, with CUDA {host.cuda}")
    if host.no_peer_access:
        pairs = ", ".join(f"{first} and {second}" for first, second in host.no_peer_access)
        remedy = "NCCL goes through host memory there. `nvidia-smi topo -m` helps to pick --gpus."
        yield Finding("Peer access", f"none between GPUs {pairs}", remedy)
    elif len(host.gpus) > 1:
        yield Finding("Peer access", "between all GPUs")
    if host.nccl is None:
        yield Finding("NCCL", "not in this torch", "Install a CUDA build of torch for Linux.")
    else:
        remedy = "Upgrade torch: recovery from faults needs NCCL 2.26 or later."
        old = tuple(host.nccl) < _LEAST_NCCL
        yield Finding("NCCL", ".".join(map(str, host.nccl)), remedy if old else None)


def _no_gpu(host: Checkup) -> Finding:
    if not host.driver:
        return Finding("GPUs", "none, so ranks run on the CPU")
    if host.cuda is None:
        return Finding("GPUs", "unused by this CPU build of torch", "Install a CUDA build.")
    if host.visible is not None:
        remedy = "Unset it, or list GPUs that `nvidia-smi -L` shows."
        return Finding("GPUs", f"none with CUDA_VISIBLE_DEVICES={host.visible!r}", remedy)
    remedy = f"Check that `nvidia-smi` works and shows CUDA {host.cuda} or later."
    return Finding("GPUs", "torch sees none, though a driver is loaded", remedy)


def _extension(host: Checkup) -> Finding:
    if host.extension_missing:
        why, _, remedy = host.extension_missing.rpartition(". ")
        why, remedy = (why, remedy) if why else (remedy, "")
        return Finding("Extension", f"not in use: {why}", f"{remedy or _USE_LINUX}.")
    if host.extension_has_cuda:
        return Finding("Extension", "built, with CUDA")
    remedy = "For its GPU kernels, reinstall nbdist with nvcc on PATH."
    return Finding("Extension", "built, without CUDA", remedy if host.gpus else None)


def _shared_memory(free: int | None) -> Finding:
    if free is None:
        return Finding("/dev/shm", "none on this system")
    remedy = "DataLoader workers and NCCL between hosts need more. In Docker, add --shm-size=2g."
    small = free < _LEAST_SHM_BYTES
    return Finding("/dev/shm", f"{wording.size(free)} free", remedy if small else None)


def _network(host: Checkup) -> Iterator[Finding]:
    listed = [f"{name} {address}" for name, address in host.interfaces.items() if address]
    yield Finding("Interfaces", ", ".join(listed))
    for variable, value in host.named_interfaces.items():
        # NCCL takes prefixes, or ^ for those to avoid, or = for whole names.
        names, whole = value.lstrip("=").split(","), "GLOO" in variable or value.startswith("=")
        matches = [n for n in host.interfaces if (n in names if whole else n.startswith((*names,)))]
        if not matches and not value.startswith("^"):
            remedy = f"Unset it, or use one of {', '.join(host.interfaces)}."
            yield Finding("Interfaces", f"{variable}={value} names none of them", remedy)
    if not host.resolves:
        remedy = "Cells do not need it, but scripts on several hosts do. Add it to /etc/hosts."
        yield Finding("Host name", f"{host.hostname} does not resolve", remedy)
