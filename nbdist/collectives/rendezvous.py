"""Finding the store through which a launcher's processes meet."""

import socket
from datetime import timedelta

import torch.distributed as dist

from nbdist.collectives.launch import Launch
from nbdist.interfaces import LOOPBACK


def open_store(launch: Launch, timeout: timedelta) -> tuple[dist.Store, str, int]:
    """The store, and the host and port at which it is."""
    host, port = launch.host, launch.port
    if launch.launcher == "mpi" and not (host and port):
        return _through_mpi(launch, timeout)
    if not (host and port):
        raise ValueError(
            f"This is rank {launch.rank} of {launch.size}, but "
            f"{'MASTER_PORT' if host else 'MASTER_ADDR'} is not set. Set MASTER_ADDR and "
            "MASTER_PORT to rank 0's host and a free port there, or launch with torchrun."
        )
    if launch.launcher == "torchrun":
        # Torch knows whether torchrun's agent already serves the store.
        store, _, _ = next(dist.rendezvous("env://", launch.rank, launch.size, timeout=timeout))
        return store, host, port
    return _connect(launch, host, port, timeout), host, port


def _through_mpi(launch: Launch, timeout: timedelta) -> tuple[dist.Store, str, int]:
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise RuntimeError(
            f"Under mpiexec the ranks find each other through mpi4py, which failed: {error}. "
            "Install nbdist[mpi], or set MASTER_ADDR and MASTER_PORT."
        ) from None
    world = MPI.COMM_WORLD
    if world.size != launch.size:
        raise RuntimeError(
            f"mpiexec started {launch.size} processes, but mpi4py sees {world.size}: it uses "
            f"another MPI library ({MPI.get_vendor()[0]}). Launch with that library's mpiexec, "
            "or set MASTER_ADDR and MASTER_PORT."
        )
    if launch.rank != 0:
        host, port = world.bcast(None)
        return _connect(launch, host, port, timeout), host, port
    host = launch.host or (LOOPBACK if launch.local_size == launch.size else socket.gethostname())
    store = _connect(launch, host, launch.port or 0, timeout)
    world.bcast((host, store.port))
    return store, host, store.port


def _connect(launch: Launch, host: str, port: int, timeout: timedelta) -> dist.TCPStore:
    listener = None
    if launch.rank == 0 and host == LOOPBACK:
        # Left to itself, the store listens on every interface, whatever host it is given.
        try:
            server = socket.create_server((host, port), backlog=launch.size)
        except OSError as error:
            raise OSError(
                f"Rank 0 cannot listen on port {port}: {error}. Set MASTER_PORT to a free one."
            ) from None
        port = server.getsockname()[1]
        listener = server.detach()
    return dist.TCPStore(
        host,
        port,
        is_master=launch.rank == 0,
        timeout=timeout,
        wait_for_workers=False,
        master_listen_fd=listener,
    )
