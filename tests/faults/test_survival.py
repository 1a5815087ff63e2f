"""Whatever the user's exception, text, handler or limit, the rank reports and lives."""

import os
import signal

import psutil
import pytest

from nbdist import RankDiedError, RankError
from tests.faults.healthy import fails, remedy
from tests.support.leaks import wait_until


@pytest.fixture(scope="module")
def transport():
    return "native"


ODD_ERRORS = {
    "class Odd(Exception):\n    def __getattr__(self, name): raise KeyError(name)": "Odd: why",
    "class Odd(Exception):\n    def __getattribute__(self, name): raise SystemExit": "Odd",
    "class Odd(Exception):\n    def __str__(self): raise KeyboardInterrupt": "Odd",
    "class Odd(NameError):\n    name = property(lambda self: 1 / 0)": "Odd",
    "Odd = lambda text: ValueError('\\ud83d')": "ValueError: \\ud83d",
    """def Odd(text):
    error = None
    for number in range(1500):
        cause, error = error, ValueError(number)
        error.__cause__ = cause
    return error""": "1,490 more errors",
    """def Odd(text):
    error = ValueError(text)
    for _ in range(1500): error = ExceptionGroup("nested", [error])
    return error""": "ExceptionGroup: nested",
}


@pytest.mark.parametrize("definition", ODD_ERRORS, ids=range(len(ODD_ERRORS)))
def test_an_exception_that_resists_being_shown(cluster, definition):
    code = f"{definition}\nif rank: raise Odd('why')\ndist.barrier()"
    assert ODD_ERRORS[definition] in fails(RankError, cluster, code, [1])


def test_half_built_objects_do_not_keep_a_rank_from_healing(cluster):
    cluster.run("""kinds = torch.nn.Linear, torch.optim.SGD, torch.optim.lr_scheduler.StepLR
odd = [object.__new__(kind) for kind in kinds]""")
    message = fails(RankError, cluster, "assert rank; dist.barrier()", [0])
    assert message.endswith("keep their variables.")
    cluster.run("del odd")


def test_a_lone_surrogate_is_printed_escaped(cluster, capsys):
    cluster.run("print('a\\ud83db')")
    assert capsys.readouterr().out == "[0-1] a\\ud83db\n"


def test_a_handler_that_raises_between_cells(cluster, capsys, tmp_path):
    cluster.run(f"""def handler(*_):
    open({str(tmp_path / "called")!r}, "w").close()
    raise SystemExit("from the handler")
signal.signal(signal.SIGUSR1, handler);""")
    os.kill(cluster.status()[1].pid, signal.SIGUSR1)
    wait_until((tmp_path / "called").exists)
    cluster.run("assert signal.signal(signal.SIGUSR1, signal.SIG_DFL) is handler")
    told = "[1] Between cells, the handler of signal SIGUSR1 raised SystemExit: from the handler\n"
    assert capsys.readouterr().out == told


def test_a_loaders_worker_that_is_killed_between_cells(cluster, capsys):
    cluster.run("""options = {"num_workers": 1, "multiprocessing_context": "fork"}
batches = iter(torch.utils.data.DataLoader(range(99), **options))
next(batches); worker = batches._workers[0].pid""")
    worker = psutil.Process(cluster.pull("worker", rank=0))
    worker.kill()
    wait_until(lambda: (worker.status(), worker.num_threads()) == (psutil.STATUS_ZOMBIE, 1))
    cluster.run("del batches")
    assert f"DataLoader worker (pid {worker.pid}) is killed" in capsys.readouterr().out


def test_a_cell_that_uses_every_descriptor_for_a_while(ranks, capsys):
    cluster = ranks(fresh=True)
    cluster.run("""import os, resource, time
limits, held = resource.getrlimit(resource.RLIMIT_NOFILE), []
resource.setrlimit(resource.RLIMIT_NOFILE, (200, limits[1]))
try:
    while True: held.append(os.open(os.devnull, os.O_RDONLY))
except OSError:
    print("full"); time.sleep(1); dist.barrier()
for descriptor in held: os.close(descriptor)
resource.setrlimit(resource.RLIMIT_NOFILE, limits)""")
    assert capsys.readouterr().out == "[0-1] full\n"


def test_the_streams_own_methods(cluster, capsys):
    cluster.run("""import io, sys
sys.stdout.reconfigure(line_buffering=True, encoding="utf-8")
assert (sys.stdout.name, sys.stderr.mode, sys.stdout.line_buffering) == ("<stdout>", "w", True)
print("wrapped", file=io.TextIOWrapper(sys.stdout.buffer), flush=True)
sys.stdout.buffer.write(b"bytes\\n");""")
    assert capsys.readouterr().out == "[0-1] wrapped\n[0-1] bytes\n"


@pytest.mark.parametrize(
    ("ending", "code"), [("sys.exit(3)", 3), ("sys.exit()", 0), ("sys.exit('no')", 1), ("1/0", 1)]
)
def test_a_forked_childs_exit_code(cluster, ending, code):
    cluster.run(f"""import sys
if not (child := os.fork()): {ending}
code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])""")
    assert cluster.pull("code") == [code] * 2


@pytest.mark.slow
def test_spawned_workers_get_a_cells_dataset(cluster):
    cluster.run(
        """offset = 5
class Numbers(torch.utils.data.Dataset):
    def __len__(self): return 2
    def __getitem__(self, index): return index + offset
loader = torch.utils.data.DataLoader(Numbers(), num_workers=1, multiprocessing_context="spawn")
assert [int(batch) for batch in loader] == [5, 6]""",
        ranks=0,
    )
    cluster.restart()  # Or multiprocessing's resource tracker would stay.
    cluster.run("keep = 41")


def test_an_object_that_holds_a_group_comes_and_goes_back(cluster):
    cluster.run("held = {'size': 2, 'group': dist.new_group()}; original = held['group']")
    held = cluster.pull("held", rank=0)
    assert held["size"] == 2 and "ranks [0, 1], which is not here" in repr(held["group"])
    cluster.push({"held": held})
    cluster.run("assert held['group'] is original; dist.destroy_process_group(original)")


def test_a_name_that_a_new_rank_never_had(cluster):
    fails(RankDiedError, cluster, "if rank: os._exit(1)", [1])
    message = fails(RankError, cluster, "keep", [1])
    assert "rank 1 is a new process" in message and "`keep` is only on rank 0" in message
    assert "keep their variables" not in message
    cluster.run(remedy(message))


def test_shards_that_a_new_rank_lacks_cannot_be_pulled(cluster):
    cluster.run("""from torch.distributed.tensor import Shard, distribute_tensor
sharded = distribute_tensor(x, dist.device_mesh.init_device_mesh("cpu", (2,)), [Shard(0)])""")
    cluster.restart(ranks=1)
    cluster.run("keep = 41")
    for rank in (None, 0):
        with pytest.raises(RankError, match=r"not defined on rank 1\. It is sharded") as caught:
            cluster.pull("sharded", rank)
        assert "--rank" not in str(caught.value)
