import itertools
from unittest import mock

import torch
import torch.distributed as dist

from nbdist import comm
from tests.library.support import awkward, on_ranks, refused, same


def sparse(seed):
    matrix = torch.zeros(4, 4)
    matrix[seed % 4, : seed + 1] = seed + 1
    return {
        "coo": matrix.to_sparse(),
        "hybrid": matrix.double().to_sparse(1),
        "repeated": torch.sparse_coo_tensor([[seed, seed]], [1, 2], (9,), check_invariants=True),
        "nothing": torch.zeros(3).to_sparse(),
        "csr": matrix.to_sparse_csr(),
        "bsc": matrix.to_sparse_bsc((2, 2)),
    }


def mixture(seed):
    pairs = itertools.zip_longest(awkward(seed).values(), sparse(seed).values())
    return [tensor for pair in pairs for tensor in pair if tensor is not None]


@on_ranks
def test_broadcasts_keep_order_and_layout(rank, size):
    for src, buffer_size in itertools.product(range(size), (100, 2**20)):
        tensors = mixture(src)
        received = comm.broadcast_coalesced(tensors if rank == src else None, src, buffer_size)
        same(received, tensors)
        assert all((a is b) == (rank == src) for a, b in zip(received, tensors, strict=True))
    image = awkward(0)["channels last"]
    assert comm.broadcast(image if rank == 1 else None, 1).stride() == image.stride()
    assert comm.broadcast_coalesced([] if rank == 0 else None) == []


@on_ranks
def test_buckets_hold_one_dtype_up_to_the_buffer_size(rank, size):
    tensors = [torch.ones(5, dtype=dtype) for dtype in (torch.float32, torch.int16) * 4]
    with mock.patch.object(dist, "broadcast", wraps=dist.broadcast) as broadcast:
        same(comm.broadcast_coalesced(iter(tensors), buffer_size=60), tensors)
    assert [call.args[0].nbytes for call in broadcast.call_args_list] == [60, 20, 40]


@on_ranks
def test_each_tensor_has_its_own_version_counter(rank, size):
    received = comm.broadcast_coalesced([torch.ones(2), torch.ones(2)] if rank == 0 else None)
    for a, b in filter(None, [received, comm.reduce_add_coalesced(received, 1)]):
        weight = torch.ones(2, requires_grad=True)
        loss = (weight * a).sum()
        b.add_(1)
        loss.backward()
        same(weight.grad, a)


@on_ranks
def test_sums_of_dense_and_sparse_tensors(rank, size):
    def terms(r):
        return [*mixture(r), torch.eye(2).to_sparse() if r else torch.ones(2, 2)]

    columns = list(zip(*map(terms, range(size)), strict=True))
    for dst, buffer_size in [(0, 100), (size - 1, 2**20)]:
        own = terms(rank)
        sums = comm.reduce_add_coalesced(own, dst, buffer_size)
        same(own, terms(rank))
        if rank != dst:
            assert sums is None
            continue
        for total, column in zip(sums, columns, strict=True):
            assert total.layout == column[0].layout
            same(
                total.to_dense(), torch.stack([t.to_dense() for t in column]).sum(0).to(total.dtype)
            )


@on_ranks
def test_scatter_and_gather_along_any_dimension(rank, size):
    whole = torch.arange(4 * 5 * 6.0).view(4, 5, 6)
    for root, dim in zip(itertools.cycle(range(size)), range(-3, 3)):
        uneven = [1] * (size - 1) + [whole.shape[dim] - size + 1]
        for sizes, chunks in [
            (None, whole.tensor_split(size, dim)),
            (uneven, whole.split(uneven, dim)),
        ]:
            chunk = comm.scatter(whole if rank == root else None, root, sizes, dim)
            same(chunk, chunks[rank])
            same(comm.gather(chunk, root, dim, "cpu"), whole if rank == root else None)


@on_ranks
def test_awkward_tensors_go_out_and_come_back(rank, size):
    for name, tensor in {**awkward(1), "short": torch.ones(1, 2)}.items():
        if name != "scalar":
            same(comm.gather(comm.scatter(tensor), 1), tensor if rank == 1 else None)


@on_ranks
def test_gather_keeps_channels_last_only_if_all_have_it(rank, size):
    pieces = [awkward(r)["channels last"] for r in range(size)]
    for dim in (0, 1):
        kept = comm.gather(pieces[rank], dim=dim)
        lost = comm.gather(pieces[rank].contiguous() if rank == 1 else pieces[rank], dim=dim)
        if rank == 0:
            same([kept, lost], [torch.cat(pieces, dim)] * 2)
            assert kept.is_contiguous(memory_format=torch.channels_last) and lost.is_contiguous()


@on_ranks
def test_one_ranks_bad_argument_is_raised_on_all(rank, size):
    x = torch.ones(8, 2)
    sent, odd = x if rank == 0 else None, rank == 1
    add = comm.reduce_add_coalesced
    for kind, text, call in [
        (TypeError, "On rank 0: tensor is None", lambda: comm.broadcast(None)),
        (TypeError, "tensors[1] is 3 (int)", lambda: comm.broadcast_coalesced([x, 3])),
        (TypeError, "tensors is a tensor", lambda: comm.broadcast_coalesced(sent)),
        (ValueError, "buffer_size is 0", lambda: comm.broadcast_coalesced([x], 0, 0)),
        (ValueError, "agree on src", lambda: comm.broadcast(x, rank)),
        (
            ValueError,
            "number of tensors, but it is 1 on rank 0 and 2",
            lambda: add([x] * (1 + odd)),
        ),
        (ValueError, "agree on tensors[1]", lambda: add([x, x.T if odd else x])),
        (ValueError, "chunk_sizes has 1 items", lambda: comm.scatter(sent, 0, [8])),
        (ValueError, "chunk_sizes[0] is 0", lambda: comm.scatter(sent, 0, [0] * size)),
        (ValueError, "It must sum to 8", lambda: comm.scatter(sent, 0, [1] * size)),
        (ValueError, "must be from -2 to 1", lambda: comm.scatter(sent, dim=2)),
        (
            TypeError,
            "On rank 1: stream is 5",
            lambda: comm.scatter(sent, stream=5 if odd else None),
        ),
        (
            ValueError,
            "[*, 2] on rank 0 and [*, 8] on rank 1",
            lambda: comm.gather(x.T if odd else x),
        ),
        (ValueError, "agree on the dtype", lambda: comm.gather(x.int() if odd else x)),
        (ValueError, "has no dimensions", lambda: comm.gather(x.sum())),
        (ValueError, "On rank 0: device is 'gpu'", lambda: comm.gather(x, device="gpu")),
    ]:
        with refused(kind, text):
            call()
    same(comm.broadcast(sent), x)
