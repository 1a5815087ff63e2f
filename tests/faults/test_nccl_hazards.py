"""What NCCL and CUDA cost or break on a real machine, and nbdist keeps away from its users."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

from nbdist import MismatchError, RankError
from tests.faults.conftest import NCCL
from tests.faults.healthy import fails
from tests.gpu.support import in_small_container, on_nccl

COUNT = "import ctypes; count = ctypes.CDLL(None).simulator_communicators()"
simulator = pytest.mark.simulator


@pytest.fixture(scope="module", params=[NCCL])
def transport(request):
    return request.param


def values(cluster, name="x"):
    return [tensor.flatten()[0].item() for tensor in cluster.pull(name)]


def in_container(module, *arguments, **env):
    command = [*in_small_container(), "env", *(f"{name}={value}" for name, value in env.items())]
    done = subprocess.run(
        [*command, sys.executable, "-m", module, *arguments],
        capture_output=True,
        text=True,
        cwd=Path(__file__).parents[2],
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@simulator
@pytest.mark.timeout(240)
@pytest.mark.long
def test_eight_ranks_start_train_and_heal_in_a_default_container(transport):
    printed = in_container("nbdist", "doctor", "--drill", SIMULATOR_GPUS=8)
    assert "8 ranks on cuda:0" in printed and "over nccl" in printed and "64 MiB free" in printed
    assert printed.strip().endswith("The drill passed.")


@simulator
def test_a_group_costs_a_communicator_only_once_it_is_used_on_the_gpu(ranks, healing):
    ranks(2, fresh=True, **on_nccl(2))
    cluster = healing()
    cluster.run(f"groups = [dist.new_group() for _ in range(5)]; dist.barrier(groups[0])\n{COUNT}")
    assert cluster.pull("count") == [1, 1]
    cluster.run(f"dist.all_reduce(x, group=groups[1]); x.tolist()\n{COUNT}")
    assert cluster.pull("count") == [2, 2] and values(cluster) == [2, 2]
    cluster.run(f"for group in groups: dist.destroy_process_group(group)\n{COUNT}")
    assert cluster.pull("count") == [1, 1]


BATCH_OF_TWO = """if rank < 2:
    op = dist.P2POp(dist.irecv if rank else dist.isend, x.mul_(rank + 5), 1 - rank, group)
    dist.batch_isend_irecv([op])[0].wait(); x.tolist()"""


def test_a_groups_first_call_may_be_a_batch_among_some(healing):
    cluster = healing(3)
    cluster.run(f"group = dist.new_group()\n{BATCH_OF_TWO}")
    assert values(cluster) == [5, 5, 1]
    cluster.run("dist.destroy_process_group(group); group = dist.new_group()")
    cluster.run("dist.destroy_process_group(group)", ranks=2)
    with pytest.raises(Exception, match="destroyed the group before its first call"):
        cluster.run(BATCH_OF_TWO)


@simulator
def test_a_send_to_another_host_outlives_its_group(ranks, healing):
    ranks(2, fresh=True, **on_nccl(2))
    cluster = healing()
    cluster.run("""os.environ["NCCL_HOSTID"] = str(rank); group = dist.new_group()
for value in (3, 7):
    dist.recv(x, 0, group) if rank else dist.send(x.fill_(value), 1, group)
    if value == 3: x.tolist(); dist.barrier()
dist.destroy_process_group(group); del os.environ["NCCL_HOSTID"]""")
    assert values(cluster) == [7, 7]


@simulator
@pytest.mark.parametrize("delay", range(3))
def test_a_thread_that_a_full_queue_holds_inside_nccl(cluster, delay):
    """Whichever of a call's launches is the one that finds no room."""
    calls = f"dist.all_reduce(x)\n{'x += 1; ' * delay}\nwhile True: dist.all_reduce(x)"
    fails(RankError, cluster, f"dist.all_reduce(x); assert rank == 0\n{calls}", [1])


@pytest.mark.parametrize("async_op", [False, True])
def test_a_call_of_a_new_size_that_a_peer_skips(cluster, async_op):
    call = f"dist.all_reduce(torch.ones(2**18, device=device), async_op={async_op})"
    code = f"dist.all_reduce(x)\nif rank == 0: {call}{'.wait()' * async_op}"
    fails(MismatchError, cluster, code, [1])


def test_calls_that_differ_in_a_loop_that_never_waits_are_found(cluster):
    """NCCL completes these, so only the reports of a group that is still moving can show it."""
    code = """for op in (dist.ReduceOp.SUM, dist.ReduceOp.MAX): dist.all_reduce(x, op)
for step in range(10**9):
    dist.all_reduce(x, dist.ReduceOp.MAX if (rank, step) == (1, 300) else dist.ReduceOp.SUM)
    x.tolist(); time.sleep(0.002)"""
    fails(MismatchError, cluster, code, [0, 1])


def test_a_rank_that_gives_up_alone_gives_its_peer_no_garbage(cluster):
    code = """import datetime
group = dist.new_group(); dist.all_reduce(x.clone(), group=group); torch.cuda.synchronize()
if rank == 0:
    work = dist.all_reduce(x, group=group, async_op=True); group.abort()
else:
    time.sleep(0.5); dist.all_reduce(x, group=group); torch.cuda.synchronize(); keep = 0"""
    with pytest.raises(Exception, match="all_reduce"):
        cluster.run(code)
    cluster.run("dist.destroy_process_group(group)")


@pytest.mark.parametrize("async_op", [False, True])
def test_a_barrier_follows_earlier_asynchronous_calls(cluster, async_op):
    cluster.run(f"""dist.all_reduce(x)
with torch.cuda.stream(torch.cuda.Stream()):
    torch.cuda._sleep(500_000_000); work = dist.all_reduce(x, async_op=True)
dist.barrier(async_op={async_op}){".wait()" * async_op}
done = work.is_completed()""")
    assert cluster.pull("done") == [True, True]


def test_torchtitans_settings_do_not_arm_the_watchdog_at_a_heal(ranks, healing, capsys):
    ranks(2, fresh=True, **on_nccl(2))
    cluster = healing()
    cluster.run("""import datetime; os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "3"
dist.init_process_group(timeout=datetime.timedelta(seconds=1))""")
    fails(RankError, cluster, "assert rank == 0; dist.all_reduce(x); x.tolist()", [1])
    slow = "dist.all_reduce(x); time.sleep(3 * rank); dist.all_reduce(x); torch.cuda.synchronize()"
    assert "longer than its group's timeout" in fails(RankError, cluster, slow, [0])
    cluster.run("""import subprocess; dist.destroy_process_group()
kept = subprocess.getoutput("echo $TORCH_NCCL_ASYNC_ERROR_HANDLING $NCCL_RUNTIME_CONNECT")""")
    assert cluster.pull("kept") == ["3", "3"]
    assert "finalized" not in "".join(capsys.readouterr())


def test_the_watchdogs_settings_do_not_outlast_the_making_of_a_backend(ranks, healing):
    ranks(2, fresh=True, **on_nccl(2))
    cluster = healing()
    cluster.run("""import subprocess; dist.all_reduce(x); x.tolist()
inherited = [line.partition("=")[0] for line in subprocess.getoutput("env").splitlines()]
left = [name for name in inherited if name.startswith("TORCH_NCCL_") and name not in os.environ]""")
    assert cluster.pull("left") == [[], []]


@pytest.mark.parametrize(
    "code",
    [
        "dist.group.WORLD._get_backend(device)._comm_ptr()",
        "dist.group.WORLD._get_backend(device).register_mem_pool(None)",
        "import torch.distributed._symmetric_memory as s; s.rendezvous(x, dist.group.WORLD)",
    ],
)
def test_what_a_heal_would_leave_dangling_is_refused(cluster, code):
    assert "--backend none" in fails(RankError, cluster, code, [0, 1])


def test_a_first_call_keeps_no_tensor_once_it_has_been_waited_for(cluster):
    """torch.compile raises if a tensor in its graphs' pool outlives the call."""
    cluster.run("""import weakref
from unittest.mock import patch
from nbdist.group.transports.nccl_launch import Launch
def linger(launch, error, started=Launch.started):
    started(launch, error); time.sleep(0.5)
with patch.object(Launch, "started", linger):
    t = torch.ones(3 * 2**19, device=device); alive = weakref.ref(t)
    dist.all_reduce(t, async_op=True).wait(); del t
    freed = alive() is None""")
    assert cluster.pull("freed") == [True, True]


def test_graphs_that_the_compiler_captured_are_captured_again(cluster):
    cluster.run("""import torch.distributed._functional_collectives as functional
@torch.compile(backend="cudagraphs")
def total(x): return functional.all_reduce(x + 1, "sum", dist.group.WORLD) * 2
for _ in range(3): y = total(x).clone()""")
    message = fails(RankError, cluster, "assert rank == 0\ntotal(x).tolist()", [1])
    cluster.run("for _ in range(3): y = total(x).clone()\ntorch.compiler.reset()")
    assert "Capture it again" not in message and values(cluster, "y") == [8, 8]


@pytest.mark.parametrize("chosen", [None, "1"])
def test_compiled_kernels_are_launched_without_the_gil_unless_the_user_chose(
    ranks, transport, chosen
):
    options = on_nccl(2)
    if chosen:
        options["env"] = {
            **(options["env"] or {}),
            "TORCHINDUCTOR_USE_STATIC_CUDA_LAUNCHER": chosen,
        }
    cluster = ranks(2, **options)
    cluster.run("import torch._inductor.config as c; holds_it = c.use_static_cuda_launcher")
    assert cluster.pull("holds_it") == [bool(chosen)] * 2
    assert ("may not be released" in cluster.status()[0].note) == bool(chosen)


@pytest.mark.hardware  # The simulator cannot run Triton's kernels.
@pytest.mark.timeout(240)
def test_a_rank_whose_compiled_kernels_have_filled_the_queue(cluster):
    cluster.run("twice = torch.compile(lambda x: x * 2); twice(x); dist.all_reduce(x)")
    code = "assert rank == 0\ndist.all_reduce(x)\nfor _ in range(10**4): twice(x)"
    fails(RankError, cluster, code, [1])


@simulator
def test_local_rank_counts_the_gpus_that_were_chosen(ranks, transport):
    cluster = ranks(2, "nccl", "cuda", gpus=[2, 3])
    cluster.run("""import os; torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
x = torch.ones(1, device="cuda"); dist.all_reduce(x); assert x.device == device
gpu = torch.cuda.get_device_properties(x.device).uuid.bytes[15] - 1""")
    assert cluster.pull("gpu") == [2, 3] and values(cluster) == [2, 2]
    assert [rank.device for rank in cluster.status()] == ["cuda:2", "cuda:3"]


def test_a_rank_that_shares_a_gpu_is_told_why_it_has_none_of_its_number(ranks, transport):
    cluster = ranks(2, "native", "cuda", gpus=[torch.cuda.device_count() - 1])
    message = fails(RankError, cluster, "torch.cuda.set_device(local_rank)", [1])
    assert "Ranks share GPUs here" in message and "Its own is `device`" in message


def test_a_setting_that_comes_too_late_gets_its_line(cluster, capsys):
    cluster.run("os.environ.update(NCCL_DEBUG='WARN', PYTORCH_ALLOC_CONF='a b')")
    line = "%dist restart --env NCCL_DEBUG=WARN --env 'PYTORCH_ALLOC_CONF=a b'"
    assert line in capsys.readouterr().out
    cluster.run("del os.environ['NCCL_DEBUG'], os.environ['PYTORCH_ALLOC_CONF']")
    assert capsys.readouterr().out == ""
