"""A script for any launcher. Each rank writes what it saw to a file in the folder given."""

import dataclasses
import json
import os
import sys
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

import nbdist


@dataclasses.dataclass
class Settings:
    rate: float


env = nbdist.init_distributed_env(batch_size=8, timeout=timedelta(seconds=90))
assert nbdist.init_distributed_env(batch_size=8) == env
nbdist.print_on_main()
print("said once")
print("said by all\n", end="", force=True, flush=True)
seen = {
    "env": [env.rank, env.world_size, env.local_rank, env.distributed, env.effective_batch_size],
    "sum": nbdist.all_reduce(torch.tensor(env.rank + 1, device=env.device)).item(),
    "own class": nbdist.broadcast_object(Settings(env.rank)) == Settings(0),
    "first on host": nbdist.is_main_proc(shared_fs=False),
    "variable": os.environ.get("RANK"),
}
if "mpi4py.MPI" in sys.modules:
    from mpi4py import MPI

    roles = nbdist.roles.SymmetricRoleMaker(MPI.COMM_WORLD)
    roles.barrier_worker()
    roles.barrier_server()
    roles.barrier_all()
    try:
        roles.all_gather([(n for n in "ab")] if roles.is_worker else [])
    except Exception as error:
        seen["failure"] = str(error).split(": TypeError")[0]
    everyone = [tensor.item() for tensor in roles.all_gather(torch.tensor(env.rank))]
    seen["roles"] = [roles.group.rank, roles.group.size, roles.worker_gather(env.rank), everyone]
if env.distributed:
    dist.destroy_process_group()
seen["main"] = nbdist.is_main_proc()
Path(sys.argv[1], f"{env.rank}.json").write_text(json.dumps(seen))
