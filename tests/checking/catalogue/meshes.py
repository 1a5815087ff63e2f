"""Data and tensor parallelism together, on a mesh of two by two."""

from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

from tests.checking.catalogue.communication import average_gradients, grid, own_rows, shard_fully
from tests.checking.catalogue.layers import split_blocks, split_mlp
from tests.checking.catalogue.models import (
    GPT,
    Classifier,
    against,
    examples,
    make,
    make_pair,
    plain_step,
    text,
)
from tests.checking.catalogue.registry import bug


@bug("mesh", "blocks.1.mlp.down", ranks=4)
def averaged_over_all_ranks(planted, dtype, device):
    """Gradients are averaged in the default group, which mixes different shards."""
    mesh = grid(device)
    model, reference = make_pair(GPT, dtype, device)
    split_blocks(model, mesh.get_group("tp"))

    def step(model, batch):
        loss = plain_step(model, batch)
        average_gradients(model.parameters(), None if planted else mesh.get_group("dp"))
        return loss

    return against(reference, step, model, own_rows(text(device), mesh.get_group("dp")))


@bug("mesh", "blocks.0.mlp.down", ranks=4)
def reduced_along_wrong_dimension(planted, dtype, device):
    """A row-parallel layer sums over the data-parallel group."""
    mesh = grid(device)
    model, reference = make_pair(Classifier, dtype, device)
    for block in model.blocks:
        split_mlp(block.mlp, mesh.get_group("tp"))
        if planted:
            block.mlp.down.group = mesh.get_group("dp")
    model = DistributedDataParallel(model, process_group=mesh.get_group("dp"))
    batch = own_rows(examples(dtype, device), mesh.get_group("dp"))
    return against(reference, plain_step, model, batch)


@bug("mesh", "blocks.0.mlp.down", "blocks.0.mlp.up", "stem", ranks=4)
def tensor_parallel_peers_get_different_rows(planted, dtype, device):
    """Under FSDP2 and a DTensor plan, the batch is split along the wrong dimension of the mesh."""
    mesh = grid(device)
    model = make(Classifier, dtype, device)
    plan = {"blocks.*.mlp.up": ColwiseParallel(), "blocks.*.mlp.down": RowwiseParallel()}
    shard_fully(parallelize_module(model, mesh["tp"], plan), mesh["dp"])
    batch = own_rows(examples(dtype, device), mesh.get_group("tp" if planted else "dp"))
    return {"step": plain_step, "model": model, "batch": batch}
