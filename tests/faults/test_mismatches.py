"""The ranks' calls cannot match."""

import pytest

from nbdist import MismatchError
from tests.faults.healthy import fails, states, when


def test_a_skipped_collective(cluster, transport):
    message = fails(MismatchError, cluster, "y = 1\nif rank == 0:\n    dist.all_reduce(x)", [1])
    lines = message.splitlines()
    assert lines[0] == "rank 0 waits in all_reduce, which rank 1 will never call."
    assert lines[1].startswith("  rank 0   line 3   dist.all_reduce(x)   call ")
    assert "on the world group, float32[4]" in lines[1]
    assert lines[2].startswith("  rank 1   finished the cell")
    assert "`if rank == 0`" in lines[3]
    assert ("partly written" in message) == (transport == "nccl")


def test_a_rank_that_was_not_asked(cluster):
    message = fails(MismatchError, cluster, "dist.all_reduce(x)", [1], ranks=0)
    assert "rank 1   was not asked to run the cell" in message


@pytest.mark.parametrize(
    ("first", "second", "headline", "sides"),
    [
        ("all_reduce(x)", "broadcast(x, 0)", "rank 1 calls broadcast", ["all_reduce:", "src 0"]),
        ("all_reduce(x)", "all_reduce(x[:3])", "different shapes", ["[4]", "[3]"]),
        ("all_reduce(x)", "all_reduce(x.view(2, 2))", "different shapes", ["[4]", "[2, 2]"]),
        ("all_reduce(x)", "all_reduce(x.int())", "different dtypes", ["float32", "int32"]),
        ("all_reduce(x)", "all_reduce(x, dist.ReduceOp.MAX)", "different ops", ["", "op max"]),
        ("broadcast(x, 0)", "broadcast(x, 1)", "different roots", ["src 0", "src 1"]),
        ("send(x, 1)", "recv(x.int(), 0)", "different dtypes", ["float32", "int32"]),
        ("send(x, 1)", "recv(x[:1], 0)", "different shapes", ["[4]", "[1]"]),
        (
            "all_to_all_single(x.clone(), x, [2, 2], [2, 2])",
            "all_to_all_single(x.clone(), x, [1, 3], [1, 3])",
            "different split sizes",
            ["sends [2, 2]", "sends [1, 3]"],
        ),
    ],
)
def test_calls_that_differ_are_shown_side_by_side(cluster, first, second, headline, sides):
    code = f"if rank == 0:\n    dist.{first}\nelse:\n    dist.{second}"
    lines = fails(MismatchError, cluster, code, [0, 1]).splitlines()
    assert headline in lines[0]
    for rank, side in enumerate(sides):
        assert lines[1 + rank].startswith(f"  rank {rank}   line {2 + 2 * rank}")
        assert side in lines[1 + rank]


def test_the_odd_one_out_is_blamed(healing):
    message = fails(MismatchError, healing(4), "dist.all_reduce(x.int() if rank == 2 else x)", [2])
    assert "\n  rank 2 " in message


def test_catching_the_error_does_not_make_the_cell_succeed(cluster):
    code = "try:\n    dist.all_reduce(x.int() if rank else x)\nexcept BaseException:\n    pass"
    fails(MismatchError, cluster, code, [0, 1])


def test_a_mismatch_long_ago_in_a_cell_that_goes_on(cluster):
    code = "dist.all_reduce(x.int() if rank else x)\nwhile True: dist.all_reduce(x); x.tolist()"
    fails(MismatchError, cluster, code, [0, 1])


def test_asynchronous_calls_that_differ(cluster):
    fails(MismatchError, cluster, "dist.all_reduce(x.int() if rank else x, async_op=True)", [0, 1])


def test_waiting_on_a_future(cluster):
    wait = "get_future().then(lambda f: f.value()).wait()"
    fails(MismatchError, cluster, f"if rank: dist.all_reduce(x, async_op=True).{wait}", [0])


@pytest.mark.parametrize("call", ["recv", "send"])
def test_both_ranks_go_first(cluster, call):
    message = fails(MismatchError, cluster, f"dist.{call}(x, 1 - rank)", [0, 1])
    assert "cycle: rank 0 waits for rank 1 waits for rank 0" in message


def test_only_the_ranks_in_the_cycle_are_blamed(healing):
    message = fails(MismatchError, healing(4), "dist.recv(x, [1, 2, 3, 1][rank])", [1, 2, 3])
    assert "rank 1 waits for rank 2 waits for rank 3 waits for rank 1" in message


def test_groups_entered_in_opposite_order(cluster):
    cluster.run("groups = [dist.new_group(), dist.new_group()]")
    code = "for group in groups[:: 1 - 2 * rank]:\n    dist.all_reduce(x, group=group)"
    assert "cycle" in fails(MismatchError, cluster, code, [0, 1])
    cluster.run("for g in groups: dist.all_reduce(x, group=g); dist.destroy_process_group(g)")


@pytest.mark.parametrize("arguments", ["[0, 1]", "[0, 1], use_local_synchronization=True", "[0]"])
def test_a_skipped_new_group(cluster, arguments):
    message = fails(MismatchError, cluster, f"if rank == 0: dist.new_group({arguments})", [1])
    assert "rank 0 waits in new_group([0" in message
    cluster.run("g = dist.new_group(); y = x.new_ones(1); dist.all_reduce(y, group=g)")
    assert [y.item() for y in cluster.pull("y")] == [2, 2]
    cluster.run("dist.destroy_process_group(g)")


def test_a_tag_that_is_never_sent(cluster, transport):
    if transport != "nccl":  # NCCL ignores tags.
        code = "dist.send(x, 1, tag=1) if rank == 0 else dist.recv(x, 0, tag=2)"
        assert "tag 2" in fails(MismatchError, cluster, code, [0, 1])


def test_a_receive_from_anyone_waits_for_the_last_possible_sender(healing, transport):
    cluster = healing(4)
    if transport != "nccl":
        cluster.run(
            "if rank == 0: source = dist.recv(x)\nif rank == 3: time.sleep(1); dist.send(x, 0)"
        )
        assert cluster.pull("source", rank=0) == 3
        fails(MismatchError, cluster, "if rank == 0: dist.recv(x)", [1, 2, 3])


def test_a_slow_rank_is_no_fault(cluster, tmp_path):
    gate = tmp_path / "gate"

    def waited_long():
        first, second = cluster.status()
        return first.waited > 1.5 and (list(first.waiting_for), second.state) == ([1], "running")

    with when(waited_long, gate.touch):
        cluster.run(
            f"while rank and not os.path.exists({str(gate)!r}): time.sleep(0.01)\n"
            "dist.all_reduce(x)"
        )
    assert states(cluster) == ["idle", "idle"]
    assert cluster.pull("x", rank=0).tolist() == [2] * 4


@pytest.mark.parametrize(
    ("post", "match"),
    [("irecv(x, 1)", "send(x * 2, 0)"), ("all_reduce(x, async_op=True)", "all_reduce(x)")],
)
def test_a_call_may_be_matched_in_a_later_cell(cluster, post, match):
    cluster.run(f"if rank == 0: work = dist.{post}")
    cluster.run(f"work.wait() if rank == 0 else dist.{match}")
    assert cluster.pull("x", rank=0).tolist() == [2] * 4


def test_a_ring_exchange_is_no_deadlock(healing):
    cluster = healing(4)
    cluster.run("""mine, got = x * rank, x.clone()
ring = [dist.P2POp(dist.isend, mine, (rank + 1) % 4), dist.P2POp(dist.irecv, got, (rank - 1) % 4)]
for work in dist.batch_isend_irecv(ring): work.wait()""")
    assert [got[0].item() for got in cluster.pull("got")] == [3, 0, 1, 2]


def test_a_users_thread_gets_no_verdict(cluster):
    cluster.run("""import threading
def twice():
    dist.all_reduce(x); time.sleep(1); dist.all_reduce(x)
if rank:
    thread = threading.Thread(target=twice); thread.start()
    while not x.tolist()[0] > 1: time.sleep(0.01)
else:
    dist.all_reduce(x); dist.all_reduce(x)""")
    cluster.run("if rank: thread.join()\ny = x.tolist()")
    assert cluster.pull("y") == [[4] * 4] * 2
