import pytest
import torch
import torch.distributed as dist

import nbdist
from tests.library.support import awkward, on_ranks, refused, same


def test_the_classic_sum(ranks):
    def add():
        return nbdist.all_reduce(torch.tensor([[4, 5, 6], [1, 2, 3]][nbdist.get_rank()])).tolist()

    assert ranks().call(add) == [[5, 7, 9]] * 2


@on_ranks
def test_every_op_in_every_spelling(rank, size):
    terms = torch.tensor([[r + 1.0, -2.0 * r] for r in range(size)])
    expected = {
        "SUM": terms.sum(0),
        "MAX": terms.amax(0),
        "MIN": terms.amin(0),
        "PROD": terms.prod(0),
        "AVG": terms.mean(0),
    }
    for name, result in expected.items():
        torchs = getattr(dist.ReduceOp, name.replace("PROD", "PRODUCT"))
        for op in (name.lower(), nbdist.ReduceOp[name], torchs):
            tensor = terms[rank].clone()
            assert nbdist.all_reduce(tensor, op) is tensor
            same(tensor, result)
        same(nbdist.reduce(terms[rank].clone(), 1, name), result if rank == 1 else terms[rank])


@on_ranks
def test_awkward_tensors_for_every_root(rank, size):
    everyones = [awkward(r) for r in range(size)]
    for name, own in everyones[rank].items():
        terms = [tensors[name] for tensors in everyones]
        total = torch.stack(terms).sum(0).to(own.dtype)
        same(nbdist.all_reduce(awkward(rank)[name]), total)
        same(nbdist.all_gather(own), terms)
        for root in range(size):
            same(nbdist.broadcast(awkward(rank)[name], root), terms[root])
            same(nbdist.reduce(awkward(rank)[name], root), total if rank == root else own)
            same(nbdist.scatter(awkward(9)[name], terms if rank == root else None, root), own)


@on_ranks
def test_any_dtype_can_be_moved(rank, size):
    for dtype in (torch.int16, torch.uint32, torch.float8_e4m3fn):
        own = torch.tensor(rank + 1).to(dtype)
        assert [t.float().item() for t in nbdist.all_gather(own)] == list(range(1, size + 1))
        assert nbdist.broadcast(own).float().item() == 1


@on_ranks
def test_an_expanded_tensor_can_be_read_but_not_written(rank, size):
    expanded = torch.tensor([rank]).expand(3)
    assert nbdist.all_gather(expanded)[1].tolist() == [1, 1, 1]
    assert nbdist.broadcast(expanded if rank == 1 else expanded.clone(), 1).tolist() == [1, 1, 1]
    with refused(ValueError, "expanded tensor (shape [3], strides [0])"):
        nbdist.all_reduce(expanded)


@on_ranks
def test_a_parameter_is_overwritten_in_place(rank, size):
    weight = torch.nn.Parameter(torch.full((2, 3), float(rank)).T)
    assert nbdist.broadcast(weight, 1) is weight and weight.requires_grad
    same(weight.detach(), torch.ones(3, 2))


@on_ranks
def test_reduce_tensor_leaves_its_input_alone(rank, size):
    own = torch.tensor([rank])
    same(nbdist.reduce_tensor(own), torch.tensor([sum(range(size))]))
    same(nbdist.reduce_tensor(own, average=True), torch.tensor([(size - 1) / 2]))
    assert own.item() == rank
    assert nbdist.reduce_tensor(torch.tensor(True)).item() == size
    near_the_top = torch.tensor(60000, dtype=torch.float16)
    same(nbdist.reduce_tensor(near_the_top, average=True), near_the_top)


@on_ranks
def test_bad_arguments_are_refused(rank, size):
    x = torch.ones(2)
    for kind, text, call in [
        (TypeError, "tensor is [1, 2] (list). It must be", lambda: nbdist.all_reduce([1, 2])),
        (ValueError, "op is 'mean'. It must be one of sum", lambda: nbdist.all_reduce(x, "mean")),
        (
            ValueError,
            "op is avg, whose result torch.int64",
            lambda: nbdist.reduce(x.long(), 0, "avg"),
        ),
        (ValueError, "op is max. For torch.complex64", lambda: nbdist.all_reduce(x * 1j, "max")),
        (TypeError, "dtype torch.int16. A reduction takes", lambda: nbdist.all_reduce(x.short())),
        (ValueError, "src is 7. It must be a global rank", lambda: nbdist.broadcast(x, 7)),
        (ValueError, "dst is -1. It must be a global rank", lambda: nbdist.reduce(x, -1)),
        (TypeError, "src is '0' (str). It must be an integer", lambda: nbdist.broadcast(x, "0")),
        (ValueError, f"has 1 items. It must have {size}", lambda: nbdist.scatter(x, [x], rank)),
        (TypeError, "tensor_list is None", lambda: nbdist.scatter(x, None, rank)),
        (ValueError, "[0] is torch.int32", lambda: nbdist.scatter(x, [x.int()] * size, rank)),
        (ValueError, "layout torch.sparse_coo", lambda: nbdist.all_gather(x.to_sparse())),
        (ValueError, "tensor is on meta", lambda: nbdist.all_gather(x.to("meta"))),
        (TypeError, "group is [0, 1]", lambda: nbdist.barrier([0, 1])),
    ]:
        with refused(kind, text):
            call()


def test_roots_are_global_ranks_in_a_subgroup(ranks):
    def run():
        rank, group = nbdist.get_rank(), dist.new_group([1, 3])
        if rank not in (1, 3):
            with refused(ValueError, f"Rank {rank} is not in this group"):
                nbdist.barrier(group)
            return None
        with refused(ValueError, "src is 0. It must be a global rank of the group: 1, 3."):
            nbdist.broadcast(torch.ones(1), 0, group)
        nbdist.barrier(group)
        gathered = nbdist.comm.gather(torch.tensor([rank]), 3, group=group)
        sums = nbdist.comm.reduce_add_coalesced([torch.tensor(rank)], 3, group=group)
        results = [
            nbdist.broadcast(torch.tensor(rank), 3, group).item(),
            nbdist.reduce(torch.tensor(rank), 3, "sum", group).item(),
            nbdist.scatter(torch.tensor(0), list(torch.tensor([5, 6])), 3, group).item(),
            nbdist.broadcast_object(rank, 3, group),
            nbdist.all_gather_object(rank, group),
            nbdist.gather_object(torch.tensor(rank), 3, group),
            nbdist.scatter_object(["a" * 2000, "b"], 3, group)[0],
            nbdist.comm.broadcast(torch.tensor(rank), 3, group).item(),
            nbdist.comm.scatter(torch.tensor([7, 8]), 3, group=group).item(),
            gathered if gathered is None else gathered.tolist(),
            sums,
        ]
        dist.destroy_process_group(group)
        return results

    assert ranks(n=4, backend="gloo").call(run) == [
        None,
        [3, 1, 5, 3, [1, 3], None, "a", 3, 7, None, None],
        None,
        [3, 4, 6, 3, [1, 3], [1, 3], "b", 3, 8, [1, 3], [4]],
    ]


@pytest.mark.parametrize(
    "compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.long)]
)
def test_collectives_compile_into_one_graph(ranks, compiler):
    def step(x, group):
        nbdist.all_reduce(x, nbdist.ReduceOp.MAX, group)
        nbdist.reduce(x + 1, 1)  # Unused here, yet the other rank waits for it.
        nbdist.barrier()
        total = nbdist.reduce(x * (nbdist.get_rank() + 1), 1, "sum")
        first = nbdist.broadcast(total + 1, 0)
        piece = nbdist.scatter(torch.empty_like(x), [x, x * 5], 1)
        return [total, first, piece, *nbdist.all_gather(piece), nbdist.reduce_tensor(piece, True)]

    def run():
        rank, group = nbdist.get_rank(), dist.new_group()
        compiled = torch.compile(step, fullgraph=True, backend=compiler)
        results = []
        for function in (compiled, step, compiled if rank else step):
            x = torch.tensor([rank + 1.0])
            results.append([t.item() for t in (*function(x, group), x)])
        dist.destroy_process_group(group)
        return results

    assert ranks().call(run) == [[[2, 3, 2, 2, 10, 6, 2]] * 3, [[6, 3, 10, 2, 10, 6, 2]] * 3]


def test_gradients_flow_around_a_compiled_collective(ranks):
    def run():
        @torch.compile(fullgraph=True, backend="aot_eager")
        def loss(weight):
            return (weight * nbdist.reduce_tensor(weight)).sum()

        weight = torch.full((2,), nbdist.get_rank() + 1.0, requires_grad=True)
        loss(weight).backward()
        return weight.grad.tolist()

    assert ranks().call(run) == [[3, 3]] * 2
