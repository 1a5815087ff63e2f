"""One table of collectives, against every transport."""

import pytest
import torch
import torch.distributed as dist

from tests.transports import table
from tests.transports.groups import EVERY_KIND, MAX_RANKS, needs_gpu, run_over
from tests.transports.threads import SMALL_SLOT

EVERYTHING = table.REDUCTIONS + table.MOVES
KIB = 1024


SLOW_NCCL = "cuda-nccl-general"


@pytest.fixture(scope="module", params=EVERY_KIND)
def kind(request):
    return request.param


def is_rare(kind, size):
    """The rarer GPU transports have two ranks in CI, and three only in the long run."""
    return size == 3 and kind in ("cuda-staged", "cuda-gloo", SLOW_NCCL)


def boundaries(kind, size):
    """The sizes, in bytes, at which a transport takes another round or another algorithm."""
    kind = kind.removesuffix("-general")
    if kind in ("small-buffers", "emulated-gpu", "cuda-small-ipc"):
        slot, others = SMALL_SLOT, [3 * SMALL_SLOT, 32 * KIB]
    elif kind in ("native", "cuda-ipc"):
        slot, others = (1024 if kind == "native" else 8192) * KIB, [32 * KIB]
    else:
        return [64 * KIB]
    part = slot // size // 64 * 64
    return {slot, part, part * size, slot // size // 128 * 64, *others}


@pytest.mark.parametrize("size", range(1, MAX_RANKS + 1))
@pytest.mark.long_if(when=lambda kind, size: size not in (2, 3) or is_rare(kind, size))
def test_every_collective_from_every_root(ranks, kind, size):
    def body(group, device):
        return table.run(group, device, EVERYTHING, (0, 1, 37), async_ops=(False, True))

    cases = 6 * (len(EVERYTHING) + len(table.ROOTED) * (size - 1))
    assert run_over(ranks, kind, size, body) == [cases] * size


@pytest.mark.slow
@pytest.mark.parametrize("size", range(1, MAX_RANKS + 1))
@pytest.mark.long_if(
    when=lambda kind, size: size not in (2, 3) or is_rare(kind, size) or kind == SLOW_NCCL
)
def test_sizes_around_the_buffer_boundaries(ranks, kind, size):
    run_around_boundaries(ranks, "cuda-small-ipc" if kind == "cuda-ipc" else kind, size)


@pytest.mark.hardware  # The simulator takes minutes over these sizes.
@pytest.mark.parametrize("size", [pytest.param(size, marks=needs_gpu) for size in (2, 5)])
@pytest.mark.long_if(when=lambda size: size == 5)
@pytest.mark.timeout(240)  # Most of it goes to making the inputs.
def test_sizes_around_the_boundaries_of_full_gpu_buffers(ranks, size):
    run_around_boundaries(ranks, "cuda-ipc", size)


def run_around_boundaries(ranks, kind, size):
    def body(group, device, counts):
        return table.run(group, device, EVERYTHING, counts)

    counts = sorted(edge // 4 + step for edge in boundaries(kind, size) for step in (-1, 0, 1))
    assert all(run_over(ranks, kind, size, body, counts))


def test_outputs_too_large_for_the_cache(ranks):
    def body(group, device):
        moves = [table.broadcast, table.all_gather_single, table.all_to_all_single_uneven]
        return table.run(group, device, moves, [2**23 + 3], dtype=torch.uint8)

    assert run_over(ranks, "native", 2, body) == [4, 4]


@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.long_if(when=is_rare)
def test_every_op_on_every_dtype(ranks, kind, size):
    floats = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
    integers = [torch.int8, torch.uint8, torch.int32, torch.int64]
    ordinary, bitwise = ["sum", "product", "min", "max"], ["band", "bor", "bxor"]
    if "nccl" in kind:
        bitwise = []
    else:
        integers += [torch.int16, torch.uint16, torch.uint32, torch.uint64]
    pairs = [(dtype, op) for dtype in floats for op in [*ordinary, "avg"]]
    pairs += [(dtype, op) for dtype in integers for op in [*ordinary, "avg", *bitwise]]
    pairs += [(dtype, op) for dtype in (torch.cfloat, torch.cdouble) for op in ("sum", "avg")]
    pairs += [(torch.bool, op) for op in ordinary + bitwise]

    def body(group, device):
        few = [table.all_reduce, table.reduce_scatter_single]
        return sum(table.run(group, device, few, [37], dtype=dtype, op=op) for dtype, op in pairs)

    assert run_over(ranks, kind, size, body) == [2 * len(pairs)] * size


@pytest.mark.long_if(when=lambda kind: kind == SLOW_NCCL)
def test_awkward_dtypes_in_every_collective(ranks, kind):
    def body(group, device):
        for dtype in (torch.bool, torch.bfloat16, torch.cfloat, torch.int16):
            table.run(
                group, device, table.MOVES if dtype == torch.int16 else EVERYTHING, dtype=dtype
            )
        return table.run(group, device, table.MOVES, dtype=torch.float8_e4m3fn)

    assert all(run_over(ranks, kind, 3, body))


@pytest.mark.long_if(when=lambda kind: kind == SLOW_NCCL)
def test_tensors_of_every_layout_from_every_root(ranks, kind):
    def body(group, device):
        rank, size = group.rank(), group.size()
        layouts = [
            lambda x: x[0, 0, 0, 0],
            lambda x: x[:0],
            lambda x: x[0, 0].T,
            lambda x: x[:, ::2, :, 1:],
            lambda x: x.contiguous(memory_format=torch.channels_last),
            lambda x: x.requires_grad_(),
        ]

        def make(layout, factor):
            return layout(torch.arange(120.0, device=device).view(2, 3, 4, 5) * factor)

        def check(layout, tensor, factor):
            expected = make(layout, factor)
            assert torch.equal(tensor, expected) and tensor.stride() == expected.stride()

        for layout in layouts:
            for root, async_op in [(root, root % 2 == 1) for root in range(size)]:
                options = {"group": group, "async_op": async_op}
                summed, copied, reduced, own = (make(layout, rank + 1) for _ in range(4))
                gathered = [make(layout, 0) for _ in range(size)]
                works = [
                    dist.all_reduce(summed, **options),
                    dist.broadcast(copied, group_src=root, **options),
                    dist.reduce(reduced, group_dst=root, **options),
                    dist.all_gather(gathered, own, **options),
                ]
                for work in filter(None, works):
                    work.wait()
                check(layout, summed, 6)
                check(layout, copied, root + 1)
                check(layout, reduced, 6 if rank == root else rank + 1)
                for peer, tensor in enumerate(gathered):
                    check(layout, tensor, peer + 1)
            if rank == 0:
                dist.send(own, group=group, group_dst=1)
            elif rank == 1:
                dist.recv(own, group=group, group_src=0)
                check(layout, own, 1)

        expanded = torch.tensor(rank + 1.0, device=device).expand(4)
        whole = torch.zeros(12, device=device)
        dist.all_gather_into_tensor(whole, expanded, group)
        with pytest.raises(ValueError, match="expanded tensor"):
            dist.all_reduce(expanded, group=group)
        with torch.inference_mode():
            transposed = torch.ones(2, 3, device=device).T
            dist.all_reduce(transposed, group=group, async_op=True).get_future().wait()
        return whole.tolist(), transposed.sum().item()

    assert run_over(ranks, kind, 3, body) == [([1] * 4 + [2] * 4 + [3] * 4, 18)] * 3


def test_coalesced_tensors_may_differ_in_dtype(ranks, kind):
    def body(group, device):
        dtypes = [torch.uint8, torch.float64, torch.float64, torch.bfloat16, torch.int64]
        tensors = [torch.full((3,), n, dtype=t, device=device) for n, t in enumerate(dtypes)]
        group.allreduce_coalesced(tensors, dist.AllreduceCoalescedOptions()).wait()
        return [tensor.tolist() for tensor in tensors]

    assert run_over(ranks, kind, 3, body) == [[[3 * n] * 3 for n in range(5)]] * 3


def test_a_premultiplied_sum(ranks, kind):
    def body(group, device):
        whole, part = torch.arange(4.0, device=device), torch.zeros(2, device=device)
        dist.reduce_scatter_tensor(part, whole, dist._make_nccl_premul_sum(0.25), group)
        dist.all_reduce(
            whole, dist._make_nccl_premul_sum(torch.tensor([2.0], device=device)), group
        )
        return part.tolist(), whole.tolist()

    assert run_over(ranks, kind, 2, body) == [([0, 0.5], [0, 4, 8, 12]), ([1, 1.5], [0, 4, 8, 12])]


@pytest.mark.parametrize("size", [1, 3])
@pytest.mark.long_if(when=lambda kind, size: size not in (2, 3) or is_rare(kind, size))
def test_sparse_gradients_add_up(ranks, kind, size):
    def body(group, device):
        def gradient(rank):
            weights = torch.ones(10, 2, device=device, requires_grad=True)
            rows = torch.tensor([[1, 1, 7], [], [7, 2]][rank], device=device, dtype=torch.long)
            torch.nn.functional.embedding(rows, weights, sparse=True).sum().backward()
            return weights.grad

        expected = sum(gradient(rank).to_dense() for rank in range(size))
        first, second = gradient(group.rank()), gradient(group.rank())
        dist.all_reduce(first, group=group)
        (third,) = dist.all_reduce(second, group=group, async_op=True).get_future().wait()
        return [t.is_sparse and torch.equal(t.to_dense(), expected) for t in (first, second, third)]

    assert run_over(ranks, kind, size, body) == [[True] * 3] * size


@pytest.mark.huge
@pytest.mark.timeout(600)
@pytest.mark.parametrize("transport", ["native", "gloo", pytest.param("cuda-ipc", marks=needs_gpu)])
def test_a_tensor_of_over_two_to_the_31_elements(ranks, transport):
    def body(group, device):
        rank = group.rank()
        tensor = torch.full((2**31 + 5,), rank + 1, dtype=torch.uint8, device=device)

        def summary():
            return [*map(int, tensor[:-1].aminmax()), int(tensor[-1])]

        tensor[-1] = 10
        dist.all_reduce(tensor, group=group)
        seen = [summary()]
        dist.broadcast(tensor.add_(rank), group=group, group_src=1)
        seen.append(summary())
        if rank == 0:
            dist.send(tensor.add_(1), group=group, group_dst=1)
        else:
            dist.recv(tensor, group=group, group_src=0)
        return [*seen, summary()]

    assert run_over(ranks, transport, 2, body) == [[[3, 3, 20], [4, 4, 21], [5, 5, 22]]] * 2
