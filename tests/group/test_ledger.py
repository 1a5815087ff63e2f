import gc
import threading
import weakref
from unittest.mock import Mock

import pytest
import torch
import torch.distributed as dist

import nbdist
from nbdist import RankError
from nbdist.frames import of_all_threads
from nbdist.group.ledger import Ledger
from nbdist.rank.recovery import threads
from tests.support.leaks import wait_until


def ledger_sizes():
    ledger = dist.group.WORLD.dispatcher.ledger
    x = torch.ones(1)
    for number in range(6000):
        dist.all_reduce(torch.ones(number % 3000), async_op=bool(number % 2))
        (dist.send if dist.get_rank() else dist.recv)(x, 1 - dist.get_rank(), tag=number)
        if number % 100 == 0:
            dist.destroy_process_group(dist.new_group())
    dist.barrier()
    described = dist.group.WORLD.dispatcher._described
    return len(ledger.history), len(ledger.open), len(ledger.logs), len(described)


def test_a_thread_that_begins_a_call_while_it_is_looked_at_is_not_idle(monkeypatch):
    ledger, over = Ledger(), threading.Event()
    users = threads.UserThreads(ledger)
    users.exclude_present()
    (thread := threading.Thread(target=over.wait)).start()
    record = Mock(blocked=thread, error=None)

    def look():
        ledger.open[1] = record
        return of_all_threads()

    try:
        wait_until(lambda: not users.activity().running)
        monkeypatch.setattr(threads, "of_all_threads", look)
        assert users.activity().waits == [record]
    finally:
        over.set()
        thread.join()


def test_a_group_that_one_member_has_forgotten_is_no_mismatch(ranks):
    ranks(2).run("""both = dist.new_group(); dist.barrier(both); dist.destroy_process_group(both)
for _ in range(40): dist.destroy_process_group(dist.new_group([0]))""")


def test_the_ledger_is_bounded(ranks):
    for history, opened, logs, described in ranks(2, fresh=True).call(ledger_sizes):
        assert (history, logs) == (4096, 33)
        assert opened < 200
        assert described <= 2048


@pytest.mark.parametrize("backend", ["native", "gloo"])
def test_the_ledger_keeps_no_tensor_alive(ranks, backend):
    def survives():
        x = torch.ones(10)
        dist.all_reduce(x)
        dist.all_reduce(x, async_op=True).wait()
        dist.barrier()
        alive = weakref.ref(x)
        del x
        gc.collect()
        return alive() is not None

    assert ranks(2, backend).call(survives) == [False, False]


@pytest.mark.parametrize("backend", ["native", "gloo"])
def test_a_call_that_one_rank_has_refused_leaves_the_group_in_step(ranks, backend):
    def recover():
        x = torch.ones(2)
        if dist.get_rank():
            with pytest.raises(ValueError, match="expanded"):
                dist.all_reduce(torch.ones(1).expand(2))
        dist.all_reduce(x)
        return x.tolist()

    assert ranks(2, backend).call(recover) == [[2, 2]] * 2


@pytest.mark.parametrize("backend", ["native", "gloo"])
@pytest.mark.slow
def test_a_groups_own_timeout_is_the_users_error(ranks, backend):
    cluster = ranks(2, backend)
    cluster.run(
        "import datetime, time; g = dist.new_group(timeout=datetime.timedelta(seconds=0.3))"
    )
    with pytest.raises(RankError, match="barrier took longer than its group's timeout") as caught:
        cluster.run("time.sleep(1.5) if rank else dist.barrier(g)")
    assert caught.value.ranks == [0]
    cluster.run("dist.destroy_process_group(g)")
    assert cluster.call(nbdist.all_gather_object, 1) == [[1, 1]] * 2
