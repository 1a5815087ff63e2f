"""`nbdist doctor --drill`, on ranks that are well and on ranks that are made to break a promise."""

import re
import signal
import subprocess
import sys

import psutil
import pytest

from nbdist import cli, doctor
from nbdist.doctor import machine
from tests.gpu.support import ON_ONE_GPU, needs_gpu, on_nccl
from tests.support import leaks

COMMAND = [sys.executable, "-m", "nbdist", "doctor", "--drill"]
STEPS = ["Start", "DDP step", "Raise", "Skip a call", "Lone send", "Interrupt", "Die"]
ALL_WELL = [("ok", step) for step in STEPS]


def flags(backend, device, gpus=(), env=None):
    words = ["--backend", backend, "--device", device, *(f"--gpus={gpu}" for gpu in gpus)]
    return words + [f"--env={name}={value}" for name, value in (env or {}).items()]


def drill(*arguments):
    """Gives the exit code and the output, which a drill that is cut off still leaves behind."""
    lines = []
    with subprocess.Popen([*COMMAND, *arguments], stdout=subprocess.PIPE, text=True) as run:
        try:
            for line in run.stdout:
                print(line, end="")
                lines.append(line)
        except BaseException:
            run.kill()
            raise
    return subprocess.CompletedProcess(run.args, run.returncode, "".join(lines))


def rows(text):
    found = re.findall(r"^  (ok|FAIL) +(.{13})", text.partition("The drill\n")[2], re.MULTILINE)
    return [(mark, step.strip()) for mark, step in found]


def sabotaged(folder, code):
    """A setting for --env, by which each rank runs `code` as it is forked."""
    (folder / "sitecustomize.py").write_text(f"""import os, sys, time
def sabotage():
    if dist := sys.modules.get("torch.distributed"):
        exec({code!r}, {{"os": os, "sys": sys, "time": time, "dist": dist}})
os.register_at_fork(after_in_child=sabotage)""")
    return f"PYTHONPATH={folder}"


@pytest.mark.timeout(150)
@pytest.mark.parametrize(
    "transport",
    [
        *(pytest.param(name, marks=needs_gpu) for name in ("nccl", "ipc")),
        pytest.param("gloo", marks=pytest.mark.slow),
    ],
)
@pytest.mark.long_if(when=lambda transport: transport != "nccl")
def test_the_drill_passes(transport, record_property):
    if transport == "nccl":
        arguments = flags(**on_nccl(2))
    elif transport == "ipc":
        arguments = flags(**ON_ONE_GPU)  # With no -n, it must see that one rank is too few.
    else:
        arguments = [*flags(transport, "cpu"), "-n", "3"]
    done = drill(*arguments)
    record_property("report", done.stdout)
    assert rows(done.stdout) == ALL_WELL
    start = {"nccl": "over nccl", "ipc": "on cuda:0, over native", "gloo": "on cpu, over gloo"}
    assert f"{start[transport]}\n  ok" in done.stdout  # With no note of a fallback between.
    assert "torch 2." in done.stdout and "127.0.0.1" not in done.stdout
    assert done.returncode == 0


@pytest.mark.slow
@pytest.mark.long
def test_a_wrong_sum_after_a_fault_fails_that_step_and_the_command(tmp_path):
    code = """
def all_reduce(tensor, *args, real=dist.all_reduce, **kwargs):
    real(tensor, *args, **kwargs)
    if hasattr(dist, "has_sent"): tensor += 1
def send(*args, real=dist.send):
    dist.has_sent = True
    real(*args)
dist.all_reduce, dist.send = all_reduce, send"""
    done = drill("--device", "cpu", "--env", sabotaged(tmp_path, code), "--env", "NCCL_DEBUG=WARN")
    failed = [("FAIL", "Lone send"), ("ok", "Restart")]
    assert rows(done.stdout) == [*ALL_WELL[:4], *failed, *ALL_WELL[5:]]
    assert "wrong sum on rank 0\n" in done.stdout
    assert "That was after MismatchError: rank 0 waits in send" in done.stdout
    assert "NCCL_DEBUG=WARN" in done.stdout
    assert done.returncode == 1


@pytest.fixture
def drill_here(tmp_path, monkeypatch, capsys):
    """Gives what a drill that must fail prints, without the seconds that the host's check takes."""
    monkeypatch.setattr(machine, "for_bug_report", lambda *arguments: [])

    def run(code, seconds=60):
        options = {"device": "cpu", "env": [sabotaged(tmp_path, code)]}
        assert doctor.run_drill(options, seconds) == 1
        return capsys.readouterr().out

    return run


@pytest.mark.slow
@pytest.mark.parametrize(
    ("code", "step", "text"),
    [
        ("os.kill = lambda *args: 1 / 0", "Die", "expected RankDiedError from rank 1, but got Ra"),
        ("dist.send = lambda *args: None", "Lone send", "but the cell ended with no error"),
        (
            "def send(*args, real=dist.send):\n"
            "    sys._getframe(1).f_globals['kept'][1].zero_(); real(*args)\n"
            "dist.send = send",
            "Lone send",
            "wrong variables on rank 0\n",
        ),
        (
            "from torch.nn.parallel import DistributedDataParallel as DDP\n"
            "DDP.forward = lambda self, batch: self.module(batch)",
            "DDP step",
            "wrong DDP step on rank 0, rank 1\n",
        ),
    ],
    ids=["another error", "no error", "a changed variable", "gradients not averaged"],
)
@pytest.mark.long
def test_each_broken_promise_is_named(drill_here, code, step, text):
    printed = drill_here(code)
    assert next(name for mark, name in rows(printed) if mark == "FAIL") == step
    assert text in printed


@pytest.mark.slow
@pytest.mark.long
def test_a_hang_ends_with_every_ranks_stack(drill_here):
    code = """
def send(*args):
    while True:
        try: time.sleep(99)
        except BaseException: pass
dist.send = send"""
    printed = drill_here(code, seconds=20)
    assert [name for mark, name in rows(printed) if mark == "FAIL"] == ["Lone send"]
    assert "still not done after 20 s" in printed
    assert "[0] running" in printed and "dist.send(x, last)" in printed and "[1] idle" in printed


@pytest.mark.slow
def test_ranks_that_cannot_start(drill_here):
    printed = drill_here("import torch; torch.seed = lambda: os._exit(3)")
    assert rows(printed) == [("FAIL", step) for step in STEPS]
    assert "StartError" in printed and printed.count("not run") == len(STEPS) - 1


@pytest.mark.slow
@pytest.mark.long
def test_the_users_own_interrupt_ends_it_and_its_ranks():
    with subprocess.Popen([*COMMAND, "--device", "cpu"], stdout=subprocess.PIPE, text=True) as run:
        next(line for line in run.stdout if " Start " in line)
        started = leaks.descendants(run.pid)
        run.send_signal(signal.SIGINT)
        assert "FAIL" not in run.stdout.read()
    assert run.returncode == 130
    leaks.assert_all_end(started)


@pytest.mark.parametrize(
    ("arguments", "text"),
    [("-n 1", "at least 2 ranks"), ("--env A", "KEY=VALUE"), ("--gpus one", "--gpus one")],
)
def test_a_bad_option_starts_nothing(arguments, text, capsys):
    before = psutil.Process().children()
    assert cli.main(["doctor", "--drill", *arguments.split()]) == 2
    printed = capsys.readouterr()
    assert text in printed.err and not printed.out and psutil.Process().children() == before


def test_its_options_need_the_flag(capsys):
    with pytest.raises(SystemExit, match="2"):
        cli.main(["doctor", "-n", "3"])
    assert "Add --drill" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.long
def test_the_magic_leaves_the_notebooks_ranks_alone(notebook):
    notebook.ok("%dist start -n 2 --device cpu")
    notebook.ok("%%distributed\nkept = 41")
    own = leaks.descendants(notebook.pid)
    assert "Add --drill" in notebook.run("%dist doctor -n 3").text
    printed = notebook.ok("%dist doctor --drill -n 3 --device cpu").text
    assert rows(printed) == ALL_WELL and "3 ranks on cpu, over native" in printed

    cell = notebook.begin("%dist doctor --drill --device cpu")
    notebook.until(lambda: " Start " in cell.text)
    drills = set(leaks.descendants(notebook.pid)) - set(own)
    notebook.interrupt()
    assert notebook.finish(cell).error["ename"] == "KeyboardInterrupt"
    leaks.assert_all_end(drills)

    assert "[41, 41]" in notebook.ok("%dist pull kept\nprint(kept)").text
    notebook.ok("%dist stop")
