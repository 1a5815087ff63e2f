"""Collectives, differentiable and not, and the meshes that they run on."""

import functools

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard


@functools.cache
def _mesh(world, device_type, shape, names):
    return init_device_mesh(device_type, shape, mesh_dim_names=names)


def line(device):
    """A 1-D mesh of all ranks."""
    return _mesh(dist.group.WORLD, device.type, (dist.get_world_size(),), ("all",))


def grid(device):
    """A 2-D mesh, whose neighbouring ranks are tensor-parallel."""
    return _mesh(dist.group.WORLD, device.type, (dist.get_world_size() // 2, 2), ("dp", "tp"))


def shard_fully(model, mesh):
    for block in model.blocks:
        fully_shard(block, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def own(x, dim=0, group=None):
    """This rank's part of a tensor. The last rank's may be smaller."""
    return x.chunk(dist.get_world_size(group), dim)[dist.get_rank(group)].contiguous()


def own_rows(batch, group=None):
    return tuple(own(tensor, 0, group) for tensor in batch)


def summed(x, group=None):
    x = x.detach().clone(memory_format=torch.contiguous_format)
    dist.all_reduce(x, group=group)
    return x


def joined(x, dim=0, group=None):
    x = x.detach().contiguous()
    parts = [torch.empty_like(x) for _ in range(dist.get_world_size(group))]
    dist.all_gather(parts, x, group=group)
    return torch.cat(parts, dim)


def scattered_sum(x, dim=0, group=None):
    parts = [part.contiguous() for part in x.detach().chunk(dist.get_world_size(group), dim)]
    result = torch.empty_like(parts[0])
    dist.reduce_scatter(result, parts, group=group)
    return result


def sum_gradients(parameters, group=None):
    for parameter in parameters:
        dist.all_reduce(parameter.grad, group=group)


def average_gradients(parameters, group=None):
    for parameter in parameters:
        dist.all_reduce(parameter.grad, group=group)
        parameter.grad /= dist.get_world_size(group)


class Transfer(torch.autograd.Function):
    """Apply one function to a tensor, and another to its gradient."""

    @staticmethod
    def forward(ctx, x, forward, backward):
        ctx.on_gradient = backward
        return forward(x)

    @staticmethod
    def backward(ctx, gradient):
        return ctx.on_gradient(gradient), None, None


def copy_to(x, group=None):
    """Hand a replicated tensor to ranks that each do a part of the work on it."""
    return Transfer.apply(x, lambda x: x.view_as(x), lambda g: summed(g, group))


def reduce_from(x, group=None):
    """Sum partial results, for ranks that all go on alike."""
    return Transfer.apply(x, lambda x: summed(x, group), lambda g: g)


def all_reduce(x, group=None):
    """Sum partial results, for ranks that each go on in their own way."""
    return Transfer.apply(x, lambda x: summed(x, group), lambda g: summed(g, group))


def split(x, dim, group=None):
    """Keep this rank's part of a replicated tensor."""
    return Transfer.apply(x, lambda x: own(x, dim, group), lambda g: joined(g, dim, group))


def gather(x, dim, group=None):
    """Join the ranks' parts, for ranks that all go on alike."""
    return Transfer.apply(x, lambda x: joined(x, dim, group), lambda g: own(g, dim, group))


def all_gather(x, dim, group=None):
    """Join the ranks' parts, for ranks that each go on in their own way."""
    return Transfer.apply(
        x, lambda x: joined(x, dim, group), lambda g: scattered_sum(g, dim, group)
    )


def reduce_scatter(x, dim, group=None):
    return Transfer.apply(
        x, lambda x: scattered_sum(x, dim, group), lambda g: joined(g, dim, group)
    )


def all_to_all(x, receive, send):
    """Exchange rows, of which `receive` and `send` give the number for each rank."""

    def exchange(x, receive, send):
        result = x.new_empty(sum(receive), *x.shape[1:])
        dist.all_to_all_single(result, x.contiguous(), receive, send)
        return result

    return Transfer.apply(
        x, lambda x: exchange(x, receive, send), lambda g: exchange(g, send, receive)
    )
