"""The fast path: which calls take it, and that they do and record what the slow path would."""

import pytest
import torch
import torch.distributed as dist

import nbdist
from nbdist import MismatchError, RankError, _native
from tests.faults.conftest import NCCL, options
from tests.faults.healthy import fails
from tests.transports import table
from tests.transports.groups import slow_path

BOTH = ["native", NCCL]


def planned(action):
    """How many calls it makes through plans."""
    before = _native.count_plans()[1]
    action()
    return _native.count_plans()[1] - before


def own_device():
    return dist.group.WORLD.dispatcher.world.device


@pytest.mark.parametrize("transport", BOTH)
def test_every_collective_is_planned_on_any_group_and_for_shapes_that_alternate(ranks, transport):
    unplanned = {table.exchange_in_a_batch, table.send_and_recv} if transport == "nccl" else set()

    def body():
        missed = set()
        for group in (dist.group.WORLD, dist.new_group([0, 1])):
            for call in table.REDUCTIONS + table.MOVES:
                cases = [
                    table.Case(group, own_device(), count, async_op=async_op)
                    for async_op in (False, True)
                    for count in (3, 5)
                ]
                counts = [planned(lambda: call(case)) for case in cases * 3]  # noqa: B023
                missed |= {call} if not all(counts[-4:]) else set()
        return missed

    assert ranks(2, **options(transport, 2)).call(body) == [unplanned] * 2


@pytest.mark.parametrize("transport", BOTH)
def test_both_roads_write_the_same_ledger(ranks, transport):
    def body():
        world = dist.group.WORLD.dispatcher.world

        def written():
            group, before = dist.new_group([0, 1]), world.ledger.bytes_moved
            for _ in range(3):
                table.run(group, own_device(), table.REDUCTIONS + table.MOVES, (5,), (False, True))
            dist.barrier(group)
            log, reports = group.dispatcher.log, world.ledger.read()[0]
            records = [record for record in world.ledger.history if record.log is log]
            entries = [(r.entry()._replace(group="", batch=0), r.nbytes, r.via) for r in records]
            report = reports[log.name]
            tallies = [(t.number, t.digest, t.awaited) for t in report.sent.values()]
            tallies += [(t.number, t.digest, t.awaited) for t in report.received.values()]
            moved = world.ledger.bytes_moved - before
            return entries, tallies, report.issued, report.awaited, log.digest, moved

        fast = written()
        with slow_path():
            general = []
            assert planned(lambda: general.extend(written())) == 0
        assert len(fast[0]) > 100
        for one, other in zip([*fast[0], *fast[1:]], [*general[0], *general[1:]], strict=True):
            assert one == other, (one, other)

    ranks(2, **options(transport, 2)).call(body)


@pytest.mark.parametrize("transport", BOTH)
def test_a_wait_counts_whether_or_not_its_transfer_was_seen_to_end_first(ranks, transport):
    def body():
        group, x = dist.new_group([0, 1]), torch.ones(1, device=own_device())
        ledger = group.dispatcher.world.ledger
        work = dist.irecv(x, 0, group) if dist.get_rank() else dist.isend(x, 1, group)
        while ledger.open:
            ledger.sweep()
        work.wait()
        report = ledger.read()[0][group.dispatcher.log.name]
        return [tally.awaited for tally in (*report.sent.values(), *report.received.values())]

    assert ranks(2, **options(transport, 2)).call(body) == [[1], [1]]


def test_a_plan_serves_only_tensors_of_its_own_kind(ranks):
    def body():
        base = lambda: torch.arange(4.0).view(2, 2) * (dist.get_rank() + 1)  # noqa: E731
        kinds = [
            base,
            lambda: base().T,
            lambda: base().int(),
            lambda: base().repeat(1, 2)[:, ::2],
            lambda: torch.cat([base(), base()])[2:],
            lambda: torch._neg_view(base()),
            lambda: torch.complex(base(), base()),
            lambda: torch.nn.Parameter(base()),
        ]
        for reduce in (dist.all_reduce, nbdist.all_reduce):
            for make in kinds * 3:
                tensor = make()
                expected = tensor.detach() * 3 / (dist.get_rank() + 1)
                reduce(tensor)
                assert (tensor == expected).all(), (tensor, expected)
        with pytest.raises(ValueError, match="expanded tensor"):
            dist.all_reduce(torch.ones(1).expand(2, 2))

    ranks(2).call(body)


def test_strided_tensors_are_planned_and_nothing_between_their_elements_is_written(ranks):
    def body():
        import random

        rank, script, whim = dist.get_rank(), random.Random(0), random.Random(dist.get_rank())

        def strided(values):
            """Gives a view that holds them, laid out as this rank likes, and its base."""
            order = whim.sample(range(values.dim()), values.dim())
            steps = [whim.randint(1, 2) for _ in order]
            base = values.new_full([values.shape[dim] * 2 + 1 for dim in order], 99)
            view = base[tuple(slice(1, None, step) for step in steps)]
            view = view.permute([order.index(dim) for dim in range(values.dim())])
            return view[tuple(map(slice, values.shape))].copy_(values), base

        def check(call, given, expected):
            views, bases = zip(*map(strided, given), strict=True)
            count = planned(lambda: call(*views))
            for view, base, wanted in zip(views, bases, expected, strict=True):
                assert view.equal(wanted) and (base == 99).sum() == base.numel() - view.numel()
            return count

        counts = set()
        for _ in range(60):
            shape = [script.randint(1, 4) for _ in range(script.randint(1, 5))]
            dtype = script.choice([torch.uint8, torch.bfloat16, torch.float32, torch.int64])
            a = (torch.arange(torch.Size(shape).numel()) % 31).view(shape).to(dtype)
            own, both = a * (rank + 1), [a, a * 2]
            counts |= {
                check(dist.all_reduce, [own], [a * 3]),
                check(nbdist.all_reduce, [own], [a * 3]),
                check(lambda x: dist.broadcast(x, 1), [own], [a * 2]),
                check(lambda x: dist.reduce(x, 0), [own], [own if rank else a * 3]),
                check(lambda x, *out: dist.all_gather(list(out), x), [own, a, a], [own, *both]),
                check(lambda x: dist.recv(x, 0) if rank else dist.send(x, 1), [own], [a]),
            }
            check(lambda x: dist.all_reduce(x, async_op=True).wait(), [own], [a * 3])
        return counts

    assert ranks(2).call(body) == [{1}] * 2


def test_a_plan_refuses_a_view_that_is_expanded_or_freed(ranks):
    def body():
        for take in (lambda base: base[1:, ::2], lambda base: base[1:]):
            base = torch.ones(3, 4)
            view = take(base)
            dist.all_reduce(view), dist.all_reduce(view)
            with pytest.raises(ValueError, match="expanded tensor"):
                dist.all_reduce(torch.ones(1).expand(view.shape))
            base.untyped_storage().resize_(0)
            with pytest.raises(ValueError, match="has been freed"):
                dist.all_reduce(view)

    ranks(2, fresh=True).call(body)


def test_a_repeated_call_gives_what_its_first_did(ranks):
    def body():
        rank, seen = dist.get_rank(), []
        for _ in range(3):
            x = torch.ones(2)
            work = dist.all_reduce(x, async_op=True)
            assert work.wait() and work.is_completed() and work.get_future().wait()[0] is x
            assert nbdist.all_reduce(x, "max") is x and dist.all_reduce(x) is None
            seen.append((dist.recv(x, 1) if rank == 0 else dist.send(x + 1, 0), x.tolist()))
        return seen

    assert ranks(2).call(body) == [[(1, [5, 5])] * 3, [(None, [4, 4])] * 3]


def test_an_asynchronous_call_returns_before_a_late_peer_and_keeps_its_place(ranks):
    def body():
        rank, store = dist.get_rank(), dist.group.WORLD.get_group_store()
        tensors = [torch.full((2,), n + rank) for n in range(3)]
        if rank == 1:
            store.wait(["rank 0 has returned"])
        works = [dist.all_reduce(tensor, async_op=True) for tensor in tensors[:2]]
        done = works[0].is_completed()
        store.set("rank 0 has returned", "")
        dist.all_reduce(tensors[2])
        assert all(work.wait() for work in works)
        return done and rank == 0, [tensor[0].item() for tensor in tensors]

    assert ranks(2).call(body) == [(False, [1, 3, 5])] * 2


def test_the_cache_is_bounded_and_holds_no_tensor(ranks):
    def body():
        import weakref

        most = 0
        for count in range(1, 3000):
            tensor = torch.ones(count)
            dist.all_reduce(tensor)
            most, gone = max(most, _native.count_plans()[0]), weakref.ref(tensor)
        total = tensor.sum().item()
        del tensor
        return 2000 < most <= 2048, total, gone()

    assert ranks(2).call(body) == [(True, 2 * 2999, None)] * 2


@pytest.mark.parametrize("transport", BOTH)
def test_a_heal_drops_the_plans_and_new_ones_are_made(ranks, transport):
    cluster = ranks(2, **options(transport, 2))
    repeat = "for _ in range(3): dist.all_reduce(x := torch.ones(2, device=device))\n"
    error = fails(RankError, cluster, f"{repeat}assert rank == 0\n{repeat}", [1])
    assert "dist.all_reduce" in error
    assert cluster.call(lambda: _native.count_plans()[0]) == [0, 0]

    def again():
        tensors = [torch.ones(2, device=own_device()) for _ in range(4)]
        counts = [planned(lambda: dist.all_reduce(tensor)) for tensor in tensors]  # noqa: B023
        return counts[-1], tensors[-1].tolist()

    assert cluster.call(again) == [(1, [2, 2])] * 2


@pytest.mark.parametrize("async_op", [False, True])
def test_planned_calls_that_differ_are_named_by_their_own_lines(ranks, async_op):
    cell = f"""def reduce(n): return dist.all_reduce(torch.ones(n), async_op={async_op})
for n in (2, 3, 2, 3): work = reduce(n); work and work.wait()
if rank == 0: work = dist.all_reduce(torch.ones(2), async_op={async_op})
if rank == 1: work = reduce(3)
work.wait()"""
    error = fails(MismatchError, ranks(2), cell, [0, 1])
    assert "line 3" in error and "line 1" in error and "float32[2]" in error


def test_a_destroyed_group_is_not_reached_through_its_plans(ranks):
    def body():
        group, x = dist.new_group([0, 1]), torch.ones(1)
        for _ in range(3):
            nbdist.all_reduce(x, group=group)
        dist.destroy_process_group(group)
        with pytest.raises((KeyError, ValueError)):
            nbdist.all_reduce(x, group=group)
        return x.item()

    assert ranks(2).call(body) == [8, 8]


@pytest.mark.parametrize("transport", [NCCL])
def test_calls_keep_their_order_as_they_change_streams(ranks, transport):
    def body():
        ledger, side = dist.group.WORLD.dispatcher.ledger, torch.cuda.Stream()
        x, y, z = (torch.ones(2, device=own_device()) for _ in range(3))
        side.wait_stream(torch.cuda.current_stream())
        for _ in range(5):
            work = dist.all_reduce(x, async_op=True)
            dist.all_reduce(y)
            with torch.cuda.stream(side):
                dist.all_reduce(z)
            work.wait()
        torch.cuda.synchronize()
        ledger.sweep()
        return x.tolist(), y.tolist(), z.tolist(), len(ledger.open)

    assert ranks(2, **options(transport, 2)).call(body) == [([32, 32],) * 3 + (0,)] * 2


@pytest.mark.parametrize("transport", BOTH)
def test_autograds_calls_are_planned_and_a_users_threads_are_not(ranks, transport):
    cluster = ranks(2, **options(transport, 2))
    cluster.run("""import threading
from nbdist import _native
from torch.distributed.nn.functional import all_reduce
def step():
    x = torch.ones(2, device=device, requires_grad=True)
    y, before = all_reduce(x), _native.count_plans()[1]
    y.sum().backward()
    record = dist.group.WORLD.dispatcher.ledger.history[-1]
    seen.append((_native.count_plans()[1] - before, record.line, record.by_model(), x.grad.tolist()))
def alone():
    before = _native.count_plans()[1]
    dist.all_reduce(torch.ones(2))
    seen.append(_native.count_plans()[1] - before)
seen = []
with nbdist.training.unwatched(): step(); step(); alone()
thread = threading.Thread(target=alone); thread.start(); thread.join()""")  # noqa: E501
    assert cluster.pull("seen") == [[(1, 7, True, [2, 2])] * 2 + [1, 0]] * 2
