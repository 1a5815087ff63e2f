"""A rank raises."""

import pytest

from nbdist import MismatchError, RankError
from tests.faults.healthy import fails, states, when


def test_the_waiting_rank_is_released_not_blamed(cluster):
    code = "if rank == 1:\n    raise ValueError('boom')\ndist.all_reduce(x)"
    message = fails(RankError, cluster, code, [1])
    assert message.startswith("rank 1 raised ValueError.")
    assert "line 2\n    raise ValueError('boom')\nValueError: boom" in message
    assert "released from all_reduce" in message
    assert message.count("Traceback") == 1
    assert message.endswith("The ranks are ready again and keep their variables.")


def test_the_first_to_fail_is_blamed_through_a_chain_of_waits(healing):
    code = "assert rank != 3\ndist.recv(x, rank + 1)\nif rank: dist.send(x, rank - 1)"
    message = fails(RankError, healing(4), code, [3])
    assert "ranks 0-2   line 2   dist.recv(x, rank + 1)   released from recv" in message


@pytest.mark.parametrize("afterwards", ["done = True", "done = True; dist.all_reduce(x)"])
def test_the_error_shows_while_another_rank_still_works(cluster, tmp_path, capsys, afterwards):
    gate, shown = tmp_path / "gate", []

    def error_is_shown():
        shown.append(capsys.readouterr().err)
        return "ZeroDivisionError" in "".join(shown) and states(cluster) == ["running", "failed"]

    code = (
        f"1 / (1 - rank)\nwhile not os.path.exists({str(gate)!r}): time.sleep(0.01)\n{afterwards}"
    )
    with when(error_is_shown, gate.touch):
        fails(RankError, cluster, code, [1])
    assert "rank 0 is still running" in "".join(shown)
    assert cluster.pull("done", rank=0)


def test_one_traceback_for_each_distinct_error(healing):
    message = fails(RankError, healing(4), "1 / 0 if rank < 3 else {}['k']", [0, 1, 2, 3])
    assert message.count("Traceback") == 2
    assert "[0-2] Traceback" in message
    assert "[3] Traceback" in message


@pytest.mark.parametrize("code", ["import sys; sys.exit(0)", "exit()", "quit(3)"])
def test_exiting_is_an_error_and_the_rank_lives(cluster, code):
    pids = [rank.pid for rank in cluster.status()]
    assert "SystemExit" in fails(RankError, cluster, f"if rank:\n    {code}", [1])
    assert [rank.pid for rank in cluster.status()] == pids


def test_a_retry_loop_does_not_swallow_the_release(cluster):
    code = """assert rank == 0
while True:
    try:
        dist.all_reduce(x); x.tolist()
    except Exception:
        continue"""
    fails(RankError, cluster, code, [1])


def test_a_call_left_open_cannot_match_the_next_cells(cluster):
    code = (
        "if rank == 0: dist.all_reduce(torch.full((3,), 99.0, device=device), async_op=True)\n1/0"
    )
    fails(RankError, cluster, code, [0, 1])


def test_subgroups_keep_working(healing):
    cluster = healing(4)
    cluster.run("pair = [dist.new_group([0, 2]), dist.new_group([1, 3])][rank % 2]")
    fails(RankError, cluster, "assert rank != 2\ndist.all_reduce(x, group=pair)", [2])
    cluster.run("y = torch.tensor([rank], device=device); dist.all_reduce(y, group=pair)")
    assert [y.item() for y in cluster.pull("y")] == [2, 4, 2, 4]
    cluster.run("dist.destroy_process_group(pair)")


def test_a_typo_does_not_cancel_a_pending_receive(cluster):
    cluster.run("if rank == 0: work = dist.irecv(x, 1)")
    fails(RankError, cluster, "tpyo", [0, 1])
    cluster.run("work.wait() if rank == 0 else dist.send(x * 7, 0)")
    assert cluster.pull("x", rank=0).tolist() == [7] * 4


def test_a_receive_cancelled_by_healing_says_so(cluster):
    cluster.run("if rank == 0: work = dist.irecv(x, 1)")
    fails(RankError, cluster, "assert rank == 0\ndist.barrier()", [1])
    assert "Make the call again" in fails(RankError, cluster, "work.wait()", [0], ranks=0)


def test_models_are_named_where_an_abort_may_have_left_garbage_in_them(cluster, transport):
    cluster.run("""layer = torch.nn.Linear(1, 1, device=device)
net = torch.nn.parallel.DistributedDataParallel(layer)""")
    assert "`net`" not in fails(RankError, cluster, "assert rank == 0\ndist.all_reduce(x)", [1])
    cluster.run("dist.all_reduce(x.clone())")  # A first one never gets as far as NCCL alone.
    code = "assert rank == 0\ndist.all_reduce(x); layer.bias.data += x[0]"
    message = fails(RankError, cluster, code, [1])
    assert ("changed `net` in any other way" in message) == (transport == "nccl")
    assert ("dist.broadcast(p.data, src=1" in message) == (transport == "nccl")
    cluster.run("_unnamed = [type(net)(torch.nn.Linear(1, 1, device=device)) for _ in range(3)]")
    message = fails(MismatchError, cluster, "dist.all_reduce(x[rank:])")
    assert ("changed `net` or 3 models without a name in" in message) == (transport == "nccl")
    cluster.run("del net, _unnamed; import gc; gc.collect();")
