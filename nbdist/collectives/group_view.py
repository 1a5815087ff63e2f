"""A process group as the library sees it, whether it is ours, torch's, or absent."""

import os
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from nbdist.collectives import checks
from nbdist.collectives.launch import read_launch
from nbdist.group.reconfigurable import ReconfigurableGroup
from nbdist.group.torch_internals import default_group, device_types

CPU = torch.device("cpu")
# Keeps our messages away from a receive that the user has posted.
_TAG = 0x6E62

Move = Callable[[Tensor], Any]
"""Sends a contiguous tensor on one side, and fills one on the other."""


class GroupView:
    """A group's members and ways to reach them. It never changes, so threads may share it.

    `ranks` are the members' global ranks, in the group's order. `rank` is global too.
    """

    def __init__(self, group: dist.ProcessGroup | None) -> None:
        if isinstance(group, int) and group == dist.GroupMember.NON_GROUP_MEMBER:
            raise ValueError(
                f"Rank {dist.get_rank()} is not in this group. Make the call only on its members."
            )
        if group is not None and not isinstance(group, dist.ProcessGroup):
            raise TypeError(f"group is {group!r}. It must be None, or from dist.new_group.")
        self.group = group
        if dist.is_initialized():
            self.group = group or dist.group.WORLD
            self.rank = dist.get_rank()
            self.ranks = dist.get_process_group_ranks(self.group)
        elif (size := read_launch(os.environ).size) > 1:
            raise RuntimeError(
                f"This is one of {size} launched processes, but there is no process group. Call "
                "nbdist.init_distributed_env() first."
            )
        else:
            self.rank, self.ranks = 0, [0]
        self.size = len(self.ranks)
        self.others = [rank for rank in self.ranks if rank != self.rank]
        self.is_ours = isinstance(self.group, ReconfigurableGroup)
        self.carries_cpu = self.group is None or CPU in device_types(self.group)

    @staticmethod
    def of(group: dist.ProcessGroup | None) -> "GroupView":
        """A reconfigurable group keeps its view, until it is re-formed or destroyed."""
        owner: Any = default_group() if group is None else group
        view = getattr(owner, "view", None)
        if not isinstance(view, GroupView):
            view = GroupView(group)
            if isinstance(owner, ReconfigurableGroup):
                owner.view = view
        return view

    def root(self, name: str, value: Any) -> int:
        rank = checks.integer(name, value)
        if rank not in self.ranks:
            counted = self.size > 2 and self.ranks == list(range(self.size))
            allowed = f"0 to {self.size - 1}" if counted else ", ".join(map(str, self.ranks))
            raise ValueError(f"{name} is {rank}. It must be a global rank of the group: {allowed}.")
        return rank

    def require_same(self, what: str, values: Sequence[Any]) -> None:
        for rank, value in zip(self.ranks, values, strict=True):
            if value != values[0]:
                raise ValueError(
                    f"The ranks must agree on {what}, but it is {values[0]} on rank "
                    f"{self.ranks[0]} and {value} on rank {rank}."
                )

    def transfer_device(self, on_gpu: bool = False) -> torch.device:
        """Where data must be for this group to carry it. Stock NCCL takes nothing from the CPU."""
        if self.group is None:
            return CPU
        if on_gpu:
            return own_gpu() if _carries_cuda(self.group) else CPU
        return CPU if self.carries_cpu else own_gpu()

    def broadcast_from(self, src: int) -> Move:
        return lambda tensor: dist.broadcast(tensor, src, self.group)

    def send_to(self, dst: int) -> Move:
        return lambda tensor: dist.send(tensor, dst, self.group, _TAG)

    def receive_from(self, src: int) -> Move:
        return lambda tensor: dist.recv(tensor, src, self.group, _TAG)


def _carries_cuda(group: dist.ProcessGroup) -> bool:
    # Gloo lists CUDA, but cannot send or receive from it.
    return torch.device("cuda") in device_types(group) and dist.get_backend(group) != "gloo"


def own_gpu() -> torch.device:
    """Where what was on a sender's GPU lands."""
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else CPU


def own_device() -> torch.device:
    """This rank's device, given that it has joined a group."""
    world = dist.group.WORLD
    return own_gpu() if world is not None and _carries_cuda(world) else CPU
