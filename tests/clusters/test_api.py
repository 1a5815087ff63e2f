"""`nbdist.start` and `Cluster`."""

import doctest
import os
import signal
import sys
import threading

import pytest
import torch

import nbdist
from nbdist import DistributedError, RankError
from nbdist.client import api, push_pull
from nbdist.client import cluster as cluster_module
from nbdist.client.observer import Observer


@pytest.fixture
def cluster(ranks):
    return ranks(2)


@pytest.mark.slow
@pytest.mark.parametrize("module", [api, cluster_module])
def test_the_docstrings_examples(module):
    failed, attempted = doctest.testmod(module)
    assert attempted
    assert not failed


@pytest.mark.slow
def test_starting_again_keeps_the_ranks_or_says_to_restart():
    with nbdist.start(2, device="cpu") as cluster:
        cluster.run("keep = 41")
        assert nbdist.start(2, device="cpu", backend="native") is cluster is nbdist.current()
        with pytest.raises(ValueError, match=r"another `n` and `backend`.*cluster\.restart\(\)"):
            nbdist.start(3, device="cpu", backend="gloo")
        with pytest.raises(ValueError, match="`gpus`"):
            cluster.restart(device="auto", gpus=[99])
        assert cluster.pull("keep") == [41, 41]
        cluster.restart(n=3)
        assert cluster.call(lambda: "keep" in vars(sys.modules["__main__"])) == [False] * 3
    assert nbdist.current() is None
    with pytest.raises(DistributedError, match="have been stopped"):
        cluster.run("1")


def test_run_push_and_call_take_ranks(cluster, capsys):
    cluster.push({"only": 5}, ranks=[1])
    cluster.run("print(only + rank)", ranks="1")
    assert capsys.readouterr().out == "[1] 6\n"
    assert cluster.call(lambda a, b: a + b + nbdist.get_rank(), 1, b=2, ranks=1) == [4]
    with pytest.raises(RankError, match=r"`only` is not defined on rank 0.*rank=1") as caught:
        cluster.pull("only")
    assert caught.value.ranks == [0]


def test_status(cluster):
    first, second = cluster.status()
    assert (second.rank, second.state, second.device, second.transport) == (
        1,
        "idle",
        "cpu",
        "native",
    )
    assert [first.pid, second.pid] == cluster.call(os.getpid)


class FailsOnRankOne:
    def __reduce__(self):
        return eval, ("1 / (1 - int(__import__('os').environ['RANK']))",)


def test_a_push_that_fails_anywhere_changes_nothing(cluster):
    cluster.push({"a": 1})
    with pytest.raises(RankError, match="division by zero"):
        cluster.push({"a": 2, "b": FailsOnRankOne()})
    with pytest.raises(Exception, match="lock"):
        cluster.push({"a": 3, "c": threading.Lock()})
    cluster.run("assert a == 1 and not {'b', 'c'} & globals().keys()")


def test_large_values_go_both_ways_and_no_pipe_is_kept(cluster):
    def pipes():
        pids = [os.getpid(), *(rank.pid for rank in cluster.status())]
        links = (f"/proc/{pid}/fd/{fd}" for pid in pids for fd in os.listdir(f"/proc/{pid}/fd"))
        return sum("pipe:" in os.path.realpath(link) for link in links)

    before, big = pipes(), torch.arange(2**22)
    cluster.push({"big": big})
    cluster.run("big += rank")
    assert cluster.pull("big")[1].equal(big + 1)
    assert pipes() == before


def test_an_abandoned_transfer_in_chunks_does_not_spoil_the_next(cluster, monkeypatch):
    class Impatient(Observer):
        def notice(self, text):
            if "Sending big █" in text:
                raise KeyboardInterrupt

    monkeypatch.setattr(push_pull, "_nearby", lambda *_: 0)  # As if on another host.
    monkeypatch.setattr(push_pull, "_tidy", lambda *_: None)  # As if it could not be told.
    for following in (torch.arange(3), torch.arange(5_000_000)):
        cluster.run("big = None")
        with pytest.raises(KeyboardInterrupt):
            push_pull.push(cluster._session, {"big": torch.ones(2**24)}, [1], Impatient())
        cluster.run("assert big is None")
        cluster.push({"big": following}, ranks=1)
        assert cluster.pull("big", rank=1).equal(following)


def test_a_rank_that_dies_while_it_is_pulled_from_is_named_and_replaced(cluster):
    class Killer(Observer):
        victims = iter([cluster.status()[1].pid])

        def notice(self, text):
            if "from rank 1 █" in text and (pid := next(self.victims, None)):
                os.kill(pid, signal.SIGKILL)

    cluster.run("big = torch.ones(2**26); keep = 41")
    with pytest.raises(nbdist.RankDiedError, match="rank 1 was killed by SIGKILL"):
        push_pull.pull(cluster._session, ["big"], 1, Killer())
    cluster.run("big = None; dist.barrier()")
    assert cluster.pull("keep", rank=0) == 41


def test_sharded_state_comes_back_as_one_whole_value(cluster):
    cluster.run("""from torch.distributed.fsdp import fully_shard
torch.manual_seed(0); model = torch.nn.Linear(3, 5); whole = model.weight.detach().clone()
state = fully_shard(model).state_dict()""")
    for rank in (None, 1):
        weight = cluster.pull("state", rank)["weight"]
        assert type(weight) is torch.Tensor
        assert weight.equal(cluster.pull("whole", 0))


def test_the_directory_and_path_follow_the_notebooks(cluster, tmp_path, monkeypatch):
    (tmp_path / "beside.py").write_text("value = 7")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    cluster.run("import beside, os; found = beside.value, os.getcwd()")
    assert cluster.pull("found") == [(7, str(tmp_path))] * 2


def test_rebinding_the_given_names_is_harmless(ranks):
    cluster = ranks(2)
    cluster.run("rank = world_size = device = dist = torch = 'mine'")
    assert cluster.call(nbdist.all_gather_object, 1) == [[1, 1]] * 2
    ranks(2, fresh=True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"n": 0}, "n=0: .* from 1 to 64"),
        ({"n": "two"}, "n='two'"),
        ({"n": 5000}, "n=5000: .* from 1 to 64"),
        ({"n": 5000, "launcher": "slurm"}, "n=5000: .* from 1 to 1024"),
        ({"backend": "mpi"}, "backend='mpi': use auto, nccl"),
        ({"device": "cpu", "backend": "nccl"}, "contradict"),
        ({"env": ["A"]}, "env='A': .*KEY=VALUE"),
        ({"gpus": "0,x"}, "gpus='0,x'"),
        ({"hosts": "a:2"}, "`hosts` needs `launcher='ssh'`"),
    ],
)
def test_bad_options_are_refused_at_once(options, message):
    with pytest.raises(ValueError, match=message):
        nbdist.start(**options)
