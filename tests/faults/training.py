"""A small model on the ranks, and a check of its weights against one process's."""

SETUP = """
import copy
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

class Trap(nn.Module):
    armed = None
    def forward(self, x):
        if Trap.armed == "forward": raise ValueError("in forward")
        if Trap.armed == "backward": x.register_hook(lambda grad: 1 / 0)
        return x

def build():
    torch.manual_seed(0)
    layers = nn.Linear(4, 8), Trap(), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 2)
    return nn.Sequential(*layers).to(device)

def batch(step, of):
    return torch.randn(3, 4, generator=torch.Generator().manual_seed(10 * step + of)).to(device)

def train(step):
    model(batch(step, rank)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()

def check(steps):
    alone = build()
    alone_optimizer = torch.optim.SGD(alone.parameters(), lr=0.1, momentum=0.9)
    for step in range(steps):
        alone(torch.cat([batch(step, r) for r in range(world_size)])).square().mean().backward()
        alone_optimizer.step()
        alone_optimizer.zero_grad()
    for mine, expected in zip(model.parameters(), alone.parameters(), strict=True):
        whole = mine.full_tensor() if hasattr(mine, "full_tensor") else mine
        torch.testing.assert_close(whole, expected, atol=tolerance, rtol=0)

model, tolerance, hooked = build(), 1e-6, []
"""
OPTIMIZER = "\noptimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)"
WRAPPERS = {
    "ddp": "model = DDP(model, bucket_cap_mb=0.0001)",
    "bucket views": "model = DDP(model, bucket_cap_mb=0.0001, gradient_as_bucket_view=True)",
    "unused": "model = DDP(model, find_unused_parameters=True)",
    "static graph": "model = DDP(model, static_graph=True)",
    "comm hook": """from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
model = DDP(model, bucket_cap_mb=0.0001)
def hook(state, bucket):
    state.append(1)
    return default_hooks.allreduce_hook(None, bucket)
model.register_comm_hook(hooked, hook)""",
    "fsdp": """from torch.distributed.fsdp import fully_shard
mesh = dist.device_mesh.init_device_mesh(device.type, (world_size,))
for layer in (model[0], model[2], model[4], model): fully_shard(layer, mesh=mesh)""",
}
FORGET = """model = optimizer = scheduler = loss = layer = None
get_ipython().displayhook.flush(); import gc; gc.collect();"""
