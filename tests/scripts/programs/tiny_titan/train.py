"""Trains with FSDP2 and tensor parallelism on a mesh, from a class with a `while` loop."""

import os
import sys
from datetime import timedelta

import events
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

from .model import Block, parallelize


class Trainer:
    def __init__(self, tp):
        torch.distributed.init_process_group("gloo", timeout=timedelta(seconds=100))
        shape = int(os.environ["WORLD_SIZE"]) // tp, tp
        self.mesh = init_device_mesh("cpu", shape, mesh_dim_names=("dp", "tp"))
        torch.manual_seed(0)
        self.model = parallelize(nn.Sequential(Block(8), Block(8)), self.mesh)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=0.01, foreach=False)
        self.step, self.losses = 0, []

    def batches(self):
        draw = torch.Generator().manual_seed(self.mesh["dp"].get_local_rank())
        while True:
            yield torch.randn(4, 8, generator=draw)

    def train_step(self, batches):
        self.optimizer.zero_grad()
        loss = (self.model(x := next(batches)) - x.roll(1, 1)).square().mean()
        loss.backward()
        self.optimizer.step()
        self.losses.append(loss.item())

    def train(self):
        batches = self.batches()
        while self.step < 16:
            self.step += 1
            self.train_step(batches)
            events.at_step(self.step)

    def save(self):
        weights = {name: each.full_tensor() for name, each in self.model.state_dict().items()}
        os.makedirs("result", exist_ok=True)
        torch.save((weights, self.losses), f"result/rank{os.environ['RANK']}.pt")


if __name__ == "__main__":
    trainer = Trainer(int(sys.argv[1]))
    try:
        trainer.train()
        trainer.save()
    finally:
        torch.distributed.destroy_process_group()
    os._exit(0)  # torch's gloo often aborts as Python exits, after FSDP2.
