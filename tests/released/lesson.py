# Exported by nbdist.
#
# From:  lesson.ipynb
# Run:   torchrun --nproc-per-node 2 lesson.py
#        or under srun or mpiexec, or with plain python as one rank.
#
# Cells that ran in the notebook run on rank 0, inside `with notebook_:`, where they keep
# their own variables.

from __future__ import annotations

import os

os.environ['WORD'] = 'it is'
os.environ['CUDA_VISIBLE_DEVICES'] = ''

import torch
import torch.distributed as dist

import nbdist
from nbdist.exported import Notebook

notebook_ = Notebook(globals())
rank, world_size = notebook_.rank, notebook_.world_size
local_rank, device = notebook_.local_rank, notebook_.device

# # A lesson
#
# With “quotes”, """ and a backslash \

# %% Cell 2
# %load_ext nbdist
# %matplotlib inline
# %dist start -n 2 --device cpu --env 'WORD=it is'

# %% Cell 3
# %%distributed --local
# Its __future__ import is at the top of the script.
import json, os, torch
WIDTH = 3
notebook_.share("json", "os", "torch", "WIDTH")

# %% Cell 4
# %%distributed --local
log = []
if notebook_.rank == 0:
    with notebook_:
        log = []

# %% Cell 5
if notebook_.rank == 0:
    with notebook_:
        torch.manual_seed(5)
        scale = 2
        class Net(torch.nn.Linear):
            text = '''Two
  lines'''
            def forward(self, x):
                return super().forward(x) * scale
        net, x = Net(WIDTH, 1), "the notebook's"
notebook_.push("net", "Net")
if notebook_.rank == 0:
    with notebook_:
        notebook_.show(log.append("notebook"))

# %% Cell 6
# %%distributed
torch.manual_seed(rank)
x = torch.rand(WIDTH)  # Each rank's own.

# %% Cell 7
if notebook_.rank == 0:
    with notebook_:
        drawn = torch.rand(1).item()

# %% Cell 8
# %%distributed
pass  # init_process_group: as in the notebook, one group lasts throughout.


y = net(x + torch.rand(WIDTH)).detach()
dist.all_reduce(y)
# destroy_process_group: as in the notebook, one group lasts throughout.
facts = [isinstance(net, Net), Net.text, os.environ["WORD"], os.environ["LOCAL_RANK"]]

# %% Cell 9
# %%distributed --ranks 0
if notebook_.rank == 0:
    log.append('first')
    only = 'zero'

# %% Cell 10
if notebook_.rank == 0:
    with notebook_:
        word = 'second'
notebook_.push("word", ranks=[1])

# %% Cell 11
# %%distributed -r [1]
if notebook_.rank == 1:
    notebook_.show(log.append(word))

# %% Cell 12
# %dist auto on

# %% Cell 13
log.append(world_size)
from torch.distributed.tensor import Shard, distribute_tensor
mesh = dist.init_device_mesh('cpu', (world_size,))
whole = distribute_tensor(torch.arange(5), mesh, [Shard(0)])

# %% Cell 14
# %%local
if notebook_.rank == 0:
    with notebook_:
        own_log = list(log)

# %% Cell 15
# %dist auto off

# %% Cell 16
notebook_.pull("y", "log", "facts", "whole")
notebook_.pull("only", rank=0)

# %% Cell 17
if notebook_.rank == 0:
    with notebook_:
        results = [[round(t.item(), 5) for t in y], log, facts, whole.tolist()]
        results += [only, own_log, x, drawn]
        with open('results.json', 'w') as file:
            json.dump(results, file)
        notebook_.show(('last', 'value'))
