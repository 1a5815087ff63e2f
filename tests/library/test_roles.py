import ipaddress

import torch.distributed as dist

import nbdist
from nbdist.roles import Role, RoleMaker, SymmetricRoleMaker
from tests.library.support import on_ranks, refused


@on_ranks
def test_even_ranks_serve_and_odd_ranks_work(rank, size):
    roles = SymmetricRoleMaker()
    assert (roles.rank, roles.size) == (rank, size)
    assert (roles.is_server, roles.is_worker) == (rank % 2 == 0, rank % 2 == 1)
    assert roles.is_first_worker == (rank == 1)
    numbers = [roles.worker_num, roles.server_num, roles.worker_index, roles.server_index]
    assert numbers == [size // 2] * 2 + [rank // 2] * 2 and {type(n) for n in numbers} == {int}
    assert len([ipaddress.ip_address(ip) for ip in roles.ips]) == size
    assert (roles.server_endpoints, roles.worker_endpoints) == (roles.ips[::2], roles.ips[1::2])
    assert dist.get_process_group_ranks(roles.group) == list(range(rank % 2, size, 2))
    assert roles.all_gather(rank) == list(range(size))
    assert roles.worker_gather(rank) == (list(range(1, size, 2)) if rank % 2 else None)
    # Each role passes its own barrier while the other is held at the next one.
    if roles.is_worker:
        roles.barrier_worker()
    roles.barrier_all()
    if roles.is_server:
        roles.barrier_server()
        roles.barrier_worker()
    roles.barrier_all()
    dist.destroy_process_group(roles.group)


@on_ranks
def test_a_subclass_assigns_its_own_roles(rank, size):
    class OneServer(RoleMaker):
        def assign(self, size):
            return [Role.SERVER] + [Role.WORKER] * (size - 1)

    class Selfish(RoleMaker):
        def assign(self, size):
            return [Role(int(r == rank)) for r in range(size)]

    roles = OneServer()
    assert (roles.server_num, roles.worker_num, roles.worker_index) == (1, size - 1, rank - 1)
    assert roles.worker_gather(rank) == (list(range(1, size)) if rank else None)
    dist.destroy_process_group(roles.group)
    with refused(ValueError, "It must give the same on every rank"):
        Selfish()


def test_an_odd_world_and_a_wrong_communicator_are_refused():
    with refused(ValueError, "The world size is 1."):
        SymmetricRoleMaker()
    with refused(TypeError, "comm is 'world'"):
        nbdist.roles.SymmetricRoleMaker("world")
