"""Dividing the ranks into workers and parameter servers."""

import abc
import contextlib
import enum
import os
import socket
from typing import Any

import torch.distributed as dist

from nbdist import interfaces
from nbdist.collectives.group_view import GroupView, own_gpu
from nbdist.collectives.lockstep import Lockstep, raise_first
from nbdist.collectives.objects import all_gather_object
from nbdist.collectives.tensors import barrier
from nbdist.serialization.payload import pack, unpack


class Role(enum.Enum):
    SERVER = 0
    WORKER = 1


class RoleMaker(abc.ABC):
    """Gives each rank a role. A subclass says which, in `assign`. Every rank must construct it.

    `comm` is an mpi4py communicator, or None for torch's world. `group` holds the ranks of this
    rank's role, as a communicator or a process group. An index is -1 on a rank of the other role.

    >>> class OnlyWorkers(nbdist.roles.RoleMaker):
    ...     def assign(self, size):
    ...         return [nbdist.roles.Role.WORKER] * size
    >>> OnlyWorkers().server_num
    0
    """

    def __init__(self, comm: Any = None) -> None:
        self._everyone = _TorchRanks(None) if comm is None else _MpiRanks(comm)
        self.rank: int = self._everyone.rank
        self.size: int = self._everyone.size
        roles = list(self.assign(self.size))
        if len(roles) != self.size or not all(isinstance(role, Role) for role in roles):
            raise ValueError(
                f"assign gave {roles!r}. It must give a Role for each of the {self.size} ranks."
            )
        views = self._everyone.all_gather((_own_ip(), [role.name for role in roles]))
        for rank, (_, names) in enumerate(views):
            if names != views[0][1]:
                raise ValueError(
                    f"assign gave {views[0][1]} on rank 0, but {names} on rank {rank}. It must "
                    "give the same on every rank."
                )
        workers = [rank for rank, role in enumerate(roles) if role is Role.WORKER]
        servers = [rank for rank, role in enumerate(roles) if role is Role.SERVER]
        self.is_worker = self.rank in workers
        self.is_server = not self.is_worker
        self.is_first_worker = workers[:1] == [self.rank]
        self.worker_num, self.server_num = len(workers), len(servers)
        self.worker_index = workers.index(self.rank) if self.is_worker else -1
        self.server_index = servers.index(self.rank) if self.is_server else -1
        self.ips: list[str] = [ip for ip, _ in views]
        self.worker_endpoints = [self.ips[rank] for rank in workers]
        self.server_endpoints = [self.ips[rank] for rank in servers]
        self._peers = self._everyone.split([servers, workers], int(self.is_worker))
        self.group = self._peers.group

    @abc.abstractmethod
    def assign(self, size: int) -> list[Role]:
        """The role of each rank, in rank order."""

    def all_gather(self, obj: Any) -> list[Any]:
        """Every rank's object, in rank order."""
        return self._everyone.all_gather(obj)

    def worker_gather(self, obj: Any) -> list[Any] | None:
        """On each worker, every worker's object. On a server, None at once."""
        return self._peers.all_gather(obj) if self.is_worker else None

    def barrier_all(self) -> None:
        """Wait for every rank."""
        self._everyone.barrier()

    def barrier_worker(self) -> None:
        """On a worker, wait for the other workers. On a server, return at once."""
        if self.is_worker:
            self._peers.barrier()

    def barrier_server(self) -> None:
        """On a server, wait for the other servers. On a worker, return at once."""
        if self.is_server:
            self._peers.barrier()


class SymmetricRoleMaker(RoleMaker):
    """Even ranks are servers and odd ranks workers: a pair per node, with two ranks on each.

    Both ranks of a pair have the pair's number as `worker_index` and as `server_index`.

    >>> if nbdist.get_world_size() % 2 == 0:
    ...     roles = nbdist.roles.SymmetricRoleMaker()
    ...     assert roles.is_worker == (roles.rank % 2 == 1)
    """

    def __init__(self, comm: Any = None) -> None:
        super().__init__(comm)
        self.worker_index = self.server_index = self.rank // 2

    def assign(self, size: int) -> list[Role]:
        if size % 2:
            raise ValueError(
                f"The world size is {size}. SymmetricRoleMaker pairs each server with a worker, "
                "so it needs an even number of ranks."
            )
        return [Role.SERVER, Role.WORKER] * (size // 2)


class _TorchRanks:
    def __init__(self, group: Any) -> None:
        view = GroupView.of(group)
        self.group, self.rank, self.size = group, view.rank, view.size

    def split(self, sides: list[list[int]], own: int) -> "_TorchRanks":
        # Every rank takes part in making each group, its own or not.
        joined = dist.is_initialized()
        groups = [dist.new_group(ranks) if ranks and joined else None for ranks in sides]
        return _TorchRanks(groups[own])

    def all_gather(self, obj: Any) -> list[Any]:
        return all_gather_object(obj, self.group)

    def barrier(self) -> None:
        barrier(self.group)


class _MpiRanks:
    def __init__(self, comm: Any) -> None:
        if not hasattr(comm, "Split"):
            raise TypeError(f"comm is {comm!r}. It must be None or an mpi4py communicator.")
        self.group, self.rank, self.size = comm, comm.Get_rank(), comm.Get_size()

    def split(self, sides: list[list[int]], own: int) -> "_MpiRanks":
        return _MpiRanks(self.group.Split(own, self.rank))

    def all_gather(self, obj: Any) -> list[Any]:
        # Through our codec, for definitions by value, GPU placement and errors on every rank.
        from mpi4py.util.pkl5 import Intracomm

        lockstep = Lockstep()
        packed = lockstep.attempt(lambda: pack(obj)) or pack(None)
        payloads = Intracomm(self.group).allgather(
            (packed.payload, list(map(bytes, packed.frames)))
        )
        objects = lockstep.attempt(lambda: [unpack(*sent, device=own_gpu()) for sent in payloads])
        raise_first(dict(enumerate(self.group.allgather(lockstep.failure))))
        return objects or []

    def barrier(self) -> None:
        self.group.Barrier()


def _own_ip() -> str:
    """The address that other hosts most likely reach: as gloo chooses, else any that is up."""
    found = interfaces.listed()
    named = os.environ.get("GLOO_SOCKET_IFNAME", "").split(",")[0]
    if address := dict(reversed(found)).get(named):
        return address
    candidates = [address for _, address in found]
    with contextlib.suppress(OSError):
        candidates.insert(0, socket.gethostbyname(socket.gethostname()))
    return next((ip for ip in candidates if not interfaces.is_loopback(ip)), interfaces.LOOPBACK)
