"""`isend` and `irecv` on the fast path: order, progress, faults, and who can see them."""

import random
import time
import warnings
import weakref
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.distributed import irecv, isend
from torch.utils._python_dispatch import TorchDispatchMode

from nbdist import MismatchError, RankDiedError, RankError
from nbdist.group.works import TransferWork
from tests.faults.healthy import assert_healthy, fails, press_stop, when
from tests.support.leaks import wait_until

# Its calls are planned, so the lines after it, which make the same ones, are too.
WARM = """import os, time; keep = 41; x, y = torch.ones(4), torch.ones(4)
for _ in range(2): [w.wait() for w in (dist.isend(x, 1 - rank), dist.irecv(y, 1 - rank))]
"""


def start(tensor, group=None, **options):
    """Rank 0 sends, and rank 1 receives."""
    work = (irecv if dist.get_rank() else isend)(tensor, 1 - dist.get_rank(), group, **options)
    assert type(work) is TransferWork
    return work


def test_torchs_functions_keep_their_identity_and_send_its_own_plan(ranks):
    def body():
        import inspect

        from nbdist import _native

        x, peer, world = torch.ones(7), 1 - dist.get_rank(), dist.group.WORLD
        ledger = world.dispatcher.ledger
        for _ in range(2):  # Just as `send` and `recv` call them.
            sent = isend(x.clone(), group=world, tag=0, group_dst=peer)
            assert irecv(x, src=peer).wait() and sent.wait()
        for _ in range(3):
            hits = _native.count_plans()[1]
            dist.recv(x, 0) if peer == 0 else dist.send(x, 1)
        last = ledger.history[-1]
        assert _native.count_plans()[1] == hits + 1 and last.waited_from == last.start
        assert dist.P2POp(isend, x, peer).op is dist.isend and dist.isend.__doc__
        return list(inspect.signature(dist.irecv).parameters)[:2]

    assert ranks(2).call(body) == [["tensor", "src"]] * 2


def test_every_way_to_transfer_keeps_its_place_within_its_tag(ranks):
    def body():
        rank, script, whim = dist.get_rank(), random.Random(0), random.Random(dist.get_rank())
        begin, block = (irecv, dist.recv) if rank else (isend, dist.send)
        for _ in range(40):
            letters = [(n, script.randrange(2), script.choice([2, 900, 90_000])) for n in range(24)]
            tensors, works, can_block = [], [], whim.random() < 0.5 and rank == 1
            for number, tag, count in letters:
                room = torch.full((count, 2), -1 if rank else number)
                tensor = room[:, 0] if whim.random() < 0.3 else room[:, 0].contiguous()
                tensors.append(tensor)
                match whim.randrange(4):
                    case 0 if can_block:
                        block(tensor, 1 - rank, tag=tag)
                    case 1:
                        works += dist.batch_isend_irecv(
                            [dist.P2POp(begin, tensor, 1 - rank, tag=tag)]
                        )
                    case 2 if rank:
                        works.append(irecv(tensor, tag=tag))
                    case _:
                        works.append(begin(tensor, 1 - rank, tag=tag))
            whim.shuffle(works)
            assert all(work.wait() for work in works)
            assert [tensor.unique().item() for tensor in tensors] == list(range(24))
        ledger = dist.group.WORLD.dispatcher.ledger
        return len(ledger.open)

    assert ranks(2).call(body) == [0, 0]


def test_a_planned_transfer_does_not_overtake_those_of_a_coalescing_block(ranks):
    def body():
        group, tensors = dist.new_group([0, 1]), [torch.tensor([n, n]) for n in range(2)]
        start(torch.tensor([0, 0]), group).wait()
        if dist.get_rank():
            return [(dist.recv(tensor, 0, group), tensor.tolist())[1] for tensor in tensors[::-1]]
        group._start_coalescing()
        isend(torch.full((2, 2), 5)[:, 0], 1, group), isend(torch.tensor([6, 6]), 1, group)
        return group._end_coalescing().wait()

    assert ranks(2).call(body) == [True, [[5, 5], [6, 6]]]


@pytest.mark.parametrize("count", [1000, 1_000_000])
def test_both_sides_of_a_transfer_move_while_their_callers_are_elsewhere(ranks, count):
    def body():
        for pause in (0, 0, 0, 0.05):  # The thread dozes, and then sleeps.
            time.sleep(pause)
            tensor = torch.full((count,), 0 if dist.get_rank() else 7)
            work = start(tensor)
            wait_until(work.pending.posted.is_over, 10)  # Which moves nothing.
            assert (tensor == 7).all() and work.wait()

    ranks(2).call(body)


def test_a_dropped_transfer_keeps_its_tensor_until_it_ends(ranks):
    def body():
        ledger, alive = dist.group.WORLD.dispatcher.ledger, []
        for number in range(3):
            tensor = torch.full((5000,), number * (1 - dist.get_rank()))
            gone = weakref.ref(tensor)
            if dist.get_rank() == 0:
                start(tensor)
                del tensor
                alive.append(gone() is not None)
            dist.barrier()
            if dist.get_rank() == 1:
                start(tensor).wait()
                assert (tensor == number).all()
                del tensor
            wait_until(lambda: ledger.sweep() or gone() is None, 10)  # noqa: B023
        return alive

    assert ranks(2).call(body) == [[True] * 3, []]


def test_each_wait_is_counted_once_while_another_thread_sweeps(ranks):
    def body():
        import sys
        import threading

        group, x, y, peer = (
            dist.new_group([0, 1]),
            torch.ones(9),
            torch.ones(9),
            1 - dist.get_rank(),
        )
        ledger, stop, interval = group.dispatcher.ledger, threading.Event(), sys.getswitchinterval()

        def sweep():
            while not stop.wait(1e-5):
                ledger.sweep()

        sys.setswitchinterval(1e-6)
        (thread := threading.Thread(target=sweep)).start()
        try:
            for _ in range(3000):
                for work in (isend(x, peer, group), irecv(y, peer, group)):
                    work.wait()
        finally:
            stop.set(), thread.join(), sys.setswitchinterval(interval)
        report = ledger.read()[0][group.dispatcher.log.name]
        return [(t.number, t.awaited) for t in (report.sent[peer], report.received[peer])]

    assert ranks(2).call(body) == [[(3000, 3000)] * 2] * 2


def test_its_work_does_all_that_torchs_does(ranks):
    def body():
        rank, x = dist.get_rank(), torch.zeros(300)
        for number in (1, 2, 3):
            if rank == 0:
                dist.barrier()
                work = start(x.fill_(number))
            else:
                work = irecv(x)
                with pytest.raises(TimeoutError, match="still under way"):
                    work.wait(timedelta(milliseconds=5))
                assert isinstance(work, dist.Work) and not work.is_completed()
                future = work.get_future().then(lambda done: done.value()[0].sum().item())
                dist.barrier()
                assert future.wait() == 300 * number and work._source_rank() == 0
            assert work.wait() and work.wait() and work.is_completed() and work.is_success()
            assert work.result()[0] is x and work.get_future().done()
        return type(work)

    assert ranks(2).call(body) == [TransferWork] * 2


def test_a_callback_may_wait_for_another_transfers_future(ranks):
    def body():
        x, y, store = torch.ones(3), torch.ones(3), dist.group.WORLD.get_group_store()
        start(x).wait()
        if dist.get_rank() == 0:
            for step in ("outer", "inner"):
                wait_until(lambda: store.check([step]))  # noqa: B023
                start(x * 5).wait()
            return 5

        def receive_again(_):
            future = irecv(y, 0).get_future()
            store.set("inner", "")
            return future.wait()[0][0].item()

        outer = start(x).get_future().then(receive_again)
        store.set("outer", "")
        wait_until(outer.done, 10)  # So the callback runs on the thread that moves transfers.
        return outer.value()

    assert ranks(2).call(body) == [5, 5]


def test_a_tensor_that_holds_its_own_work_is_collected(ranks):
    def body():
        import gc

        tensor = torch.ones(3)
        tensor.work, gone = start(tensor), weakref.ref(tensor)
        tensor.work.wait()
        del tensor
        gc.collect()
        return gone()

    assert ranks(2).call(body) == [None, None]


def test_a_groups_time_limit_ends_its_wait(ranks):
    def body():
        group, x = dist.new_group([0, 1], timedelta(seconds=0.3)), torch.ones(2)
        start(x, group).wait()
        store = dist.group.WORLD.get_group_store()
        if dist.get_rank() == 0:
            with pytest.raises(TimeoutError, match=r"its group's timeout of 0\.3 s"):
                start(x, group).wait()
            store.set("timed out", "")
        wait_until(lambda: store.check(["timed out"]))

    ranks(2, fresh=True).call(body)


@pytest.mark.parametrize(
    ("code", "kind", "words"),
    [
        ("if rank == 0: dist.isend(x, 1).wait()", MismatchError, "line 3"),
        ("dist.irecv(y, 1 - rank).wait()", MismatchError, "line 3"),
        ("(dist.irecv(y[:1], 0) if rank else dist.isend(x, 1)).wait()", MismatchError, "[4]"),
        ("assert rank == 0; dist.irecv(y, 1).wait()", RankError, "released from recv"),
        ("os._exit(1) if rank else dist.isend(x, 1).wait()", RankDiedError, "line 3"),
    ],
)
def test_a_fault_is_named_by_its_line_and_healed(ranks, code, kind, words):
    cluster = ranks(2, fresh=kind is RankDiedError)
    message = fails(kind, cluster, WARM + code)
    assert words in message and code in message and "shortcut" not in message, message
    cluster.run(WARM)
    assert_healthy(cluster)


def test_a_wait_from_before_a_heal_says_that_it_was_cancelled(ranks):
    cluster = ranks(2)
    fails(RankError, cluster, WARM + "assert rank == 0; work = dist.irecv(y, 1); dist.barrier()")
    assert "was cancelled" in fails(RankError, cluster, "if rank == 0: work.wait()", [0])


@pytest.mark.parametrize(
    "code",
    [
        "time.sleep(100) if rank else dist.irecv(y, 1).wait()",
        "while True: [w.wait() for w in (dist.isend(x, 1 - rank), dist.irecv(y, 1 - rank))]",
    ],
)
def test_the_stop_button_ends_it(ranks, code):
    cluster = ranks(2)
    with when(lambda: all(r.line.endswith(" 3") for r in cluster.status()), press_stop):
        fails(KeyboardInterrupt, cluster, WARM + code)
    cluster.run(WARM)
    assert_healthy(cluster)


def test_a_profiler_and_a_mode_see_a_transfer_that_has_a_plan(ranks):
    def body():
        x, seen, peer = torch.ones(3), [], 1 - dist.get_rank()

        class Seeing(TorchDispatchMode):
            def __torch_dispatch__(self, function, types, args=(), kwargs=None):
                seen.append(function.name())
                return function(*args, **(kwargs or {}))

        start(x).wait(), start(x).wait()
        with Seeing():
            (isend if peer else irecv)(x, peer, None).wait()
        with torch.profiler.profile() as profile:
            (isend if peer else irecv)(x, peer, None).wait()
        return seen, [e.name for e in profile.events() if e.name.startswith("gloo:")]

    seen = [(["c10d::send"], ["gloo:send"]), (["c10d::recv_"], ["gloo:recv"])]
    assert ranks(2).call(body) == seen


@pytest.mark.slow
@pytest.mark.newest
def test_compiled_code_makes_them_without_a_warning(ranks):
    def body():
        @torch.compile(backend="eager")
        def swap(x, peer):
            y = torch.empty_like(x)
            for work in (dist.isend(x * 2, peer), dist.irecv(y, peer)):
                work.wait()
            return y + 1

        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", UserWarning)
            got = [swap(torch.tensor([n]), 1 - dist.get_rank()).item() for n in range(3)]
        return got, [str(each.message) for each in caught if "send" in str(each.message)]

    assert ranks(2, fresh=True).call(body) == [([1, 3, 5], [])] * 2
