"""Every collective through `torch.distributed`, against values that each rank computes alone."""

import functools
import itertools
from dataclasses import dataclass

import torch
import torch.distributed as dist

OPS = {
    "sum": torch.add,
    "product": torch.mul,
    "min": torch.minimum,
    "max": torch.maximum,
    "avg": torch.add,
    "band": torch.bitwise_and,
    "bor": torch.bitwise_or,
    "bxor": torch.bitwise_xor,
}


@dataclass(frozen=True)
class Case:
    """One rank's view of one run of a collective. Ranks count within the group."""

    group: dist.ProcessGroup
    device: torch.device
    count: int = 5
    dtype: torch.dtype = torch.float32
    op: str = "sum"
    root: int = 0
    async_op: bool = False

    @property
    def rank(self):
        return self.group.rank()

    @property
    def ranks(self):
        return range(self.group.size())

    @property
    def options(self):
        return {"group": self.group, "async_op": self.async_op}

    @property
    def torch_op(self):
        return getattr(dist.ReduceOp, self.op.upper())

    def values(self, rank, piece=0, count=None):
        """Small whole numbers, so that every order of reduction gives the same result."""
        count = self.count if count is None else count
        generator = torch.Generator().manual_seed(100 * rank + piece)
        low, high = (-2, 4) if self.dtype.is_signed else (0, 2 if self.dtype == torch.bool else 4)
        numbers = torch.randint(low, high, (count,), generator=generator)
        if self.dtype.is_complex:
            numbers = torch.complex(numbers.double(), numbers.flip(0).double())
        return numbers.to(self.dtype).to(self.device)

    def blank(self, count=None):
        count = self.count if count is None else count
        return torch.full((count,), 7).to(self.dtype).to(self.device)

    def reduced(self, piece=0, count=None):
        exact = self.dtype.is_floating_point or self.dtype.is_complex
        wide = torch.cdouble if self.dtype.is_complex else torch.double if exact else torch.long
        wide = torch.bool if self.dtype == torch.bool else wide
        everyones = [self.values(rank, piece, count).cpu().to(wide) for rank in self.ranks]
        total = functools.reduce(OPS[self.op], everyones)
        if self.op == "avg" and self.dtype.is_complex:
            total = torch.view_as_complex(torch.view_as_real(total) / len(everyones))
        elif self.op == "avg":
            total = total.div(len(everyones), rounding_mode=None if exact else "trunc")
        return total.to(self.dtype)

    def finish(self, work):
        if self.async_op:
            work.wait()

    def expect(self, actual, expected):
        if isinstance(actual, list):
            for one, other in zip(actual, expected, strict=True):
                self.expect(one, other)
            return
        actual, expected = actual.cpu(), expected.cpu()
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), self
        if self.op == "avg":
            # NCCL divides each term first, so it rounds as finely as those, not the sum.
            slack = 4 * torch.finfo(actual.dtype).eps if actual.dtype.is_floating_point else None
            limits = {} if slack is None else {"rtol": slack, "atol": slack}
            torch.testing.assert_close(actual, expected, msg=lambda t: f"{self}: {t}", **limits)
        else:
            assert torch.equal(actual, expected), (self, actual, expected)


def all_reduce(c):
    tensor = c.values(c.rank)
    c.finish(dist.all_reduce(tensor, c.torch_op, **c.options))
    c.expect(tensor, c.reduced())


def all_reduce_coalesced(c):
    counts = [3, c.count, 0, 1, c.count // 2]
    tensors = [c.values(c.rank, piece, count) for piece, count in enumerate(counts)]
    with dist._coalescing_manager(c.group, async_ops=c.async_op) as works:
        for tensor in tensors:
            dist.all_reduce(tensor, c.torch_op, c.group)
    c.finish(works)
    c.expect(tensors, [c.reduced(piece, count) for piece, count in enumerate(counts)])


def reduce(c):
    tensor = c.values(c.rank)
    c.finish(dist.reduce(tensor, group_dst=c.root, op=c.torch_op, **c.options))
    c.expect(tensor, c.reduced() if c.rank == c.root else c.values(c.rank))


def reduce_scatter(c):
    counts = [c.count + rank % 2 for rank in c.ranks]
    inputs = [c.values(c.rank, rank, counts[rank]) for rank in c.ranks]
    output = c.blank(counts[c.rank])
    c.finish(dist.reduce_scatter(output, inputs, c.torch_op, **c.options))
    c.expect(output, c.reduced(c.rank, counts[c.rank]))
    c.expect(inputs, [c.values(c.rank, rank, counts[rank]) for rank in c.ranks])


def reduce_scatter_single(c):
    whole = torch.cat([c.values(c.rank, rank) for rank in c.ranks])
    in_place = whole.view(len(c.ranks), c.count)[c.rank]
    for output in (c.blank(), in_place):
        c.finish(dist.reduce_scatter_tensor(output, whole, c.torch_op, **c.options))
        c.expect(output, c.reduced(c.rank))


def reduce_scatter_coalesced(c):
    counts = [3, c.count, 1]
    outputs = [c.blank(count) for count in counts]
    with dist._coalescing_manager(c.group, async_ops=c.async_op) as works:
        for output in outputs:
            whole = torch.cat([c.values(c.rank, rank, len(output)) for rank in c.ranks])
            dist.reduce_scatter_tensor(output, whole, c.torch_op, c.group)
    c.finish(works)
    c.expect(outputs, [c.reduced(c.rank, count) for count in counts])


def broadcast(c):
    tensor = c.values(c.rank)
    c.finish(dist.broadcast(tensor, group_src=c.root, **c.options))
    c.expect(tensor, c.values(c.root))


def all_gather(c):
    outputs = [c.blank() for _ in c.ranks]
    c.finish(dist.all_gather(outputs, c.values(c.rank), **c.options))
    c.expect(outputs, [c.values(rank) for rank in c.ranks])


def all_gather_uneven(c):
    expected = [c.values(rank, count=c.count * (rank % 3)) for rank in c.ranks]
    outputs = [c.blank(len(each)) for each in expected]
    c.finish(dist.all_gather(outputs, expected[c.rank].clone(), **c.options))
    c.expect(outputs, expected)


def all_gather_single(c):
    for in_place in (False, True):
        whole, own = c.blank(c.count * len(c.ranks)), c.values(c.rank)
        if in_place:
            own = whole.view(len(c.ranks), c.count)[c.rank].copy_(own)
        c.finish(dist.all_gather_into_tensor(whole, own, **c.options))
        c.expect(whole, torch.cat([c.values(rank) for rank in c.ranks]))


def all_gather_coalesced(c):
    counts = [3, c.count, 1]
    outputs = [c.blank(count * len(c.ranks)) for count in counts]
    with dist._coalescing_manager(c.group, async_ops=c.async_op) as works:
        for output, count in zip(outputs, counts, strict=True):
            dist.all_gather_into_tensor(output, c.values(c.rank, count=count), c.group)
    c.finish(works)
    c.expect(outputs, [torch.cat([c.values(r, count=count) for r in c.ranks]) for count in counts])


def gather(c):
    outputs = [c.blank() for _ in c.ranks] if c.rank == c.root else None
    c.finish(dist.gather(c.values(c.rank), outputs, group_dst=c.root, **c.options))
    if outputs:
        c.expect(outputs, [c.values(rank) for rank in c.ranks])


def scatter(c):
    inputs = [c.values(c.rank, rank) for rank in c.ranks] if c.rank == c.root else None
    output = c.blank()
    c.finish(dist.scatter(output, inputs, group_src=c.root, **c.options))
    c.expect(output, c.values(c.root, c.rank))


def _uneven(c, source, target):
    return c.values(source, target, c.count * ((source + 2 * target) % 3) + source)


def all_to_all(c):
    expected = [_uneven(c, rank, c.rank) for rank in c.ranks]
    outputs = [c.blank(len(each)) for each in expected]
    c.finish(dist.all_to_all(outputs, [_uneven(c, c.rank, rank) for rank in c.ranks], **c.options))
    c.expect(outputs, expected)


def all_to_all_single(c):
    output = c.blank(c.count * len(c.ranks))
    given = torch.cat([c.values(c.rank, rank) for rank in c.ranks])
    c.finish(dist.all_to_all_single(output, given, **c.options))
    c.expect(output, torch.cat([c.values(rank, c.rank) for rank in c.ranks]))


def all_to_all_single_uneven(c):
    sent = [_uneven(c, c.rank, rank) for rank in c.ranks]
    expected = [_uneven(c, rank, c.rank) for rank in c.ranks]
    sizes = [len(each) for each in expected], [len(each) for each in sent]
    output = c.blank(sum(sizes[0]))
    c.finish(dist.all_to_all_single(output, torch.cat(sent), *sizes, **c.options))
    c.expect(output, torch.cat(expected))


def send_and_recv(c):
    if c.rank == c.root:
        for peer in sorted(set(c.ranks) - {c.root}):
            dist.send(c.values(c.rank, peer), group=c.group, group_dst=peer)
    else:
        output = c.blank()
        dist.recv(output, group=c.group, group_src=c.root)
        c.expect(output, c.values(c.root, c.rank))


def exchange_in_a_batch(c):
    peers = sorted(set(c.ranks) - {c.rank})
    outputs = [c.blank() for _ in peers]
    ops = [
        dist.P2POp(function, tensor, group=c.group, group_peer=peer)
        for peer, output in zip(peers, outputs, strict=True)
        for function, tensor in [(dist.isend, c.values(c.rank, peer)), (dist.irecv, output)]
    ]
    for work in dist.batch_isend_irecv(ops) if ops else []:
        work.wait()
    c.expect(outputs, [c.values(peer, c.rank) for peer in peers])


REDUCTIONS = [
    all_reduce, all_reduce_coalesced, reduce, reduce_scatter, reduce_scatter_single,
    reduce_scatter_coalesced,
]  # fmt: skip
MOVES = [
    broadcast, all_gather, all_gather_uneven, all_gather_single, all_gather_coalesced, gather,
    scatter, all_to_all, all_to_all_single, all_to_all_single_uneven, send_and_recv,
    exchange_in_a_batch,
]  # fmt: skip
ROOTED = {reduce, broadcast, gather, scatter, send_and_recv}


def run(group, device, collectives, counts=(5,), async_ops=(False,), **fixed):
    """Runs each collective from every root. Gives the number of cases."""
    cases = 0
    for collective, count, async_op in itertools.product(collectives, counts, async_ops):
        for root in range(group.size() if collective in ROOTED else 1):
            collective(Case(group, device, count, root=root, async_op=async_op, **fixed))
            cases += 1
    return cases
