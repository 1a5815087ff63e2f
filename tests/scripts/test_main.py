"""A script is a real `__main__`, in the environment that torchrun gives it."""

import gzip
import json
import subprocess

import pytest

from tests.scripts.conftest import NBDIST, TORCHRUN, TWO

pytestmark = pytest.mark.slow

DESCRIBE = '''
    """A docstring."""
    names = sorted(name for name in globals() if "annotat" not in name)
    import asyncio, builtins, json, os, pickle, sys, threading, types
    import comm, torch, torch.distributed as dist
    from IPython import get_ipython
    "No docstring."
    count: int = 3
    class Own: pass
    async def nothing(): return 1
    seen = {
        "names": names, "argv": sys.argv, "path": sys.path[0], "doc": __doc__, "file": __file__,
        "spec": __spec__ and __spec__.name, "package": __package__, "comm": comm.WHOSE,
        "module": type(sys.modules["__main__"]) is types.ModuleType, "loop": asyncio.run(nothing()),
        "pickles": type(pickle.loads(pickle.dumps(Own()))) is Own, "shell": repr(get_ipython()),
        "builtins": [hasattr(builtins, name) for name in ("display", "get_ipython", "__IPYTHON__")],
        "streams": [type(sys.stdout).__name__, sys.stdout is sys.__stdout__, input.__module__],
        "threads": torch.get_num_threads(), "groups": [dist.is_initialized()],
        "env": {k: v for k, v in os.environ.items() if k not in ("COMMAND_MARK", "_")},
    }
    dist.init_process_group("gloo")
    seen["groups"].append(dist.is_initialized())
    dist.destroy_process_group()
    seen["groups"].append(dist.is_initialized())
    json.dump(seen, open(f"seen{os.environ['RANK']}.json", "w"))
'''
# Where the ranks meet, which nbdist's need no store of the launcher's for, and a temporary file.
OWN = {"TORCHELASTIC_USE_AGENT_STORE", "TORCHELASTIC_ERROR_FILE"}
ADDED = {"GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"}


@pytest.mark.parametrize("how", [["tools/train.py"], ["-m", "tools.train"]], ids=["file", "module"])
@pytest.mark.long_if(when=lambda how: "-m" in how)
def test_it_sees_what_it_would_under_torchrun(command, tmp_path, how):
    (tmp_path / "tools").mkdir()
    (tmp_path / "tools/train.py").write_text(DESCRIBE.replace("\n    ", "\n"))
    for folder in ("", "tools"):
        (tmp_path / folder / "comm.py").write_text(f"WHOSE = {folder!r}")
    flags = "--master_port=29731", "--rdzv-id=job", "--role=learner", "--max-restarts=2"
    env = {"PET_NPROC_PER_NODE": 2, "SLURM_PROCID": 7, "CUDA_VISIBLE_DEVICES": ""}
    seen = []
    for runner in (TORCHRUN, NBDIST):
        command(*runner, *flags, *how, "--lr", "a b", "-x", "${local_rank}", env=env).ends()
        seen.append(json.loads((tmp_path / "seen1.json").read_text()))
    theirs, ours = (each.pop("env") for each in seen)
    assert seen[1] == seen[0]
    assert seen[1]["argv"][1:] == ["--lr", "a b", "-x", "1"]
    assert {name for name in theirs if ours.get(name) != theirs[name]} <= OWN <= ours.keys()
    assert ours.keys() - theirs.keys() <= ADDED


def test_it_exits_as_python_does(script, tmp_path):
    ended = script("""
        import atexit, gzip, os, sys, tempfile, threading, time
        import torch.distributed as dist
        from concurrent.futures import ThreadPoolExecutor
        dist.init_process_group("gloo")
        rank = dist.get_rank()
        log = open(f"log{rank}", "w")
        packed = gzip.open(f"packed{rank}.gz", "wt")
        packed.write("whole")
        folder = tempfile.TemporaryDirectory(dir=".", prefix="scratch")
        class Last:
            def __del__(self): open(f"deleted{os.environ['RANK']}", "w").close()
        last = Last()
        def later(word): time.sleep(0.3); log.write(word)
        threading.Thread(target=later, args=["thread "]).start()
        (pool := ThreadPoolExecutor()).submit(later, "thread ")
        atexit.register(log.write, "first ")
        atexit.register(lambda: (dist.barrier(), log.write("second ")))
        atexit.unregister(atexit.register(lambda: log.write("never")))
        log.write("main ")
        sys.exit()
    """).ends()
    assert (tmp_path / "log1").read_text() == "main thread thread second first "
    assert gzip.decompress((tmp_path / "packed0.gz").read_bytes()) == b"whole"
    assert [(tmp_path / "deleted1").exists(), [*tmp_path.glob("scratch*")]] == [True, []]
    assert ended.out + ended.err == ""


@pytest.mark.parametrize(
    ("ending", "code", "said", "printed"),
    [
        ("os._exit(0)", 0, "", ""),
        ("atexit.register(os._exit, 0)", 0, "", "unwinds\n"),
        ("os._exit(3)", 1, "rank 1 exited with code 3", ""),
        ("sys.exit('No data.')", 1, "SystemExit: No data.", "unwinds\nexits\n"),
        ("1 / 0", 1, "train.py, line 4", "unwinds\nexits\n"),
    ],
)
def test_an_ending_gives_torchruns_code(script, ending, code, said, printed):
    ended = script(f"""
        import atexit, os, sys
        if os.environ["RANK"] == "1":
            atexit.register(print, "exits")
            try: {ending}
            finally: print("unwinds")
    """).ends(code)
    assert said in ended.err
    assert ended.out == printed
    assert "%dist" not in ended.err


def test_a_failure_ends_a_rank_that_would_go_on(script):
    ended = script("""
        import os, time
        if os.environ["RANK"] == "1":
            raise OSError("The cell count is wrong.")
        time.sleep(1000)
    """).ends(1, 30)
    assert "OSError: The cell count is wrong." in ended.err
    assert "rank 0   train.py, line 4   time.sleep(1000)   interrupted" in ended.err


@pytest.mark.parametrize(
    ("call", "verdict"),
    [
        ("if rank == 0: dist.barrier()", "rank 0 waits in barrier, which rank 1 will never call"),
        ("dist.all_reduce(torch.ones(rank + 1))", "call all_reduce with different shapes"),
    ],
)
def test_a_hang_or_a_mismatch_ends_with_its_verdict(script, call, verdict):
    ended = script(f"""
        import torch, torch.distributed as dist
        dist.init_process_group("gloo"); rank = dist.get_rank()
        {call}
    """).ends(1, 30)
    assert verdict in ended.err
    assert "rank 0   train.py, line 3" in ended.err
    assert ended.out == ""
    assert "cell" not in ended.err


def test_a_silent_mistake_gets_its_warning(script):
    ended = script("""
        import torch, torch.distributed as dist
        dist.init_process_group("gloo")
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        torch.manual_seed(0)
        for x in torch.utils.data.DataLoader(torch.randn(64, 4), 4):
            optimizer.zero_grad(), model(x).sum().backward(), optimizer.step()
    """).ends()
    assert "TrainingWarning" in ended.err
    assert "train.py, line" in ended.err


@pytest.mark.parametrize(
    "start",
    [
        "mp.spawn(work, nprocs=2)",
        "(p := mp.Process(target=work)).start(); p.join(); exit(p.exitcode)",
        "mp.get_context('spawn').Process(target=lambda: work()).start()",
    ],
)
@pytest.mark.long_if(when=lambda start: "mp.spawn" not in start)
def test_a_script_that_starts_its_own_ranks_is_told_what_to_run(script, start):
    ended = script(
        f"""
        import torch.distributed as dist, torch.multiprocessing as mp
        def work(rank=0): dist.init_process_group("gloo", rank=rank, world_size=2)
        if __name__ == "__main__": {start}
    """,
        arguments=["--big"],
    ).ends(1, 30)
    assert "`nbdist run --nproc-per-node N train.py --big`" in ended.err
    assert "`python train.py --big`" in ended.err


@pytest.mark.parametrize(
    "saved",
    [
        b"\xef\xbb\xbfword = '''\xc3\xa9\r\n'''\r\nprint(ascii(word))\r\n",
        b"# coding: latin-1\nword = '''\xe9\n'''\nprint(ascii(word))",
    ],
)
def test_a_file_is_read_as_python_reads_it(command, tmp_path, saved):
    (tmp_path / "my train.py").write_bytes(saved)
    assert command(*NBDIST, "my train.py").ends().out == "'\\xe9\\n'\n"


def test_what_cannot_run_is_named(command, tmp_path):
    (tmp_path / "slip.py").write_text("x = 1\n%time x\n")
    assert 'slip.py", line 2' in command(*NBDIST, TWO, "slip.py").ends(1).err
    assert (
        "There is no module tiny_titan.trian"
        in command(*NBDIST, "-m", "tiny_titan.trian").ends(1).err
    )


@pytest.mark.long
def test_an_exported_notebook_runs(command, tmp_path):
    cells = [
        "%dist start -n 2",
        "%%distributed\ndist.all_reduce(x := torch.ones(1))\nprint(x.item())",
    ]
    notebook = {"cells": [{"cell_type": "code", "source": c, "metadata": {}} for c in cells]}
    (tmp_path / "sum.ipynb").write_text(json.dumps(notebook | {"nbformat": 4, "metadata": {}}))
    subprocess.run(["nbdist", "export", tmp_path / "sum.ipynb"], check=True)
    assert command(*NBDIST, TWO, "--device=cpu", "sum.py").ends().out.count("2.0") == 2


@pytest.mark.long
def test_what_it_sets_before_importing_torch_counts(script):
    code = """
        import os
        os.environ["OMP_NUM_THREADS"] = "2"
        os.environ.setdefault("OMP_NUM_THREADS", "3")
        import torch
        os.environ["OMP_NUM_THREADS"] = "4"
        print(torch.get_num_threads(), end="")
    """
    assert script(code).ends().out == script(code, runner=TORCHRUN).ends().out != "11"


@pytest.mark.long
def test_a_slow_exit_ends_well(script):
    """Every 10 s ipykernel closes ended threads' sockets, and by then the main one counts."""
    assert (
        "done"
        in script("""
        import atexit, time
        atexit.register(lambda: (time.sleep(11), print("done")))
    """)
        .ends()
        .out
    )
