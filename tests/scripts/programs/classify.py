"""Trains a small classifier with DDP: argparse, a sampler, loader workers, logs and checkpoints."""

from __future__ import annotations

import argparse
import atexit
import csv
import logging
import os
from dataclasses import dataclass

import events
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.elastic.multiprocessing.errors import record
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Dataset, DistributedSampler

log = logging.getLogger(__name__)


@dataclass
class Meter:
    total: float = 0.0
    count: int = 0


class Blobs(Dataset):
    def __init__(self, size: int):
        draw = torch.Generator().manual_seed(0)
        self.labels = torch.randint(3, (size,), generator=draw)
        self.points = torch.randn(size, 8, generator=draw) + self.labels[:, None]

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        return self.points[index] + 0.1 * torch.randn(8), self.labels[index]


def parse():
    parser = argparse.ArgumentParser()
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--lr", type=float, default=0.05)
    parser.add_argument("--workers", type=int, default=1)
    parser.add_argument("--context", default="fork")
    parser.add_argument("--out", default="result")
    return parser.parse_args()


def set_up():
    if not torch.cuda.is_available():
        dist.init_process_group("gloo")
        return torch.device("cpu")
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    torch.cuda.set_device(device)
    dist.init_process_group("nccl")
    return device


def train_one_epoch(model, loader, optimizer, device, table, step):
    meter = Meter()
    for points, labels in loader:
        wanted = F.one_hot(labels, 3).float().to(device)
        loss = (model(points.to(device)) - wanted).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        meter.total, meter.count, step = meter.total + loss.item(), meter.count + 1, step + 1
        table.writerow([step, optimizer.param_groups[0]["lr"], loss.item().hex()])
        events.at_step(step)
    return meter, step


@record
def main():
    args, device = parse(), set_up()
    rank = dist.get_rank()
    logging.basicConfig(level=logging.INFO if rank == 0 else logging.WARNING, format="%(message)s")
    os.makedirs(args.out, exist_ok=True)
    table = csv.writer(open(f"{args.out}/steps{rank}.csv", "w"))  # noqa: SIM115
    history = []
    atexit.register(lambda: torch.save(history, f"{args.out}/history{rank}.pt"))
    torch.manual_seed(rank)
    network = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 3)).to(device)
    model = DistributedDataParallel(network)
    optimizer = torch.optim.AdamW(model.parameters(), lr=args.lr)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    sampler = DistributedSampler(data := Blobs(128))
    start = args.context if args.workers else None
    loader = DataLoader(
        data, 8, sampler=sampler, num_workers=args.workers, multiprocessing_context=start
    )
    step = 0
    for epoch in range(args.epochs):
        sampler.set_epoch(epoch)
        meter, step = train_one_epoch(model, loader, optimizer, device, table, step)
        schedule.step()
        dist.all_reduce(mean := torch.tensor(meter.total / meter.count, device=device))
        history.append(mean.item())
        log.info("epoch %d: %.4f", epoch, history[-1])
    if rank == 0:
        torch.save(network.cpu().state_dict(), f"{args.out}/weights.pt")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
