"""A notebook, or `nbdist exec`, on a script that runs."""

import csv
import json
import re
import signal
import subprocess

import pytest

import nbdist
from tests.scripts.conftest import NBDIST, TWO, assert_same_results
from tests.support.leaks import assert_all_end

pytestmark = pytest.mark.slow

CLASSIFY = TWO, "--device=cpu", "classify.py"
SLOWLY = {"CUDA_VISIBLE_DEVICES": "", "SLOW_FROM": 3}


def cli(*words, code=0, **rest):
    done = subprocess.run(["nbdist", *words], capture_output=True, text=True, timeout=60, **rest)
    assert done.returncode == code, done.stderr
    return done.stderr if code else done.stdout


def test_a_kernel_attaches_and_lowers_the_rate(command, notebook, tmp_path):
    running = command(*NBDIST, "--name=lesson", *CLASSIFY, "--epochs=30", env=SLOWLY).until_slow()
    assert "The script is running" in notebook.ok("%dist attach lesson").text
    assert "The script runs in the background" in notebook.ok("%dist status").text
    assert "weight" in notebook.ok("%dist show network").text
    notebook.ok("%dist pull args=vars(args) --rank 1\nassert args['epochs'] == 30")
    lower = "for group in optimizer.param_groups: group['lr'] = 0.0"
    hook = "network.register_forward_hook(lambda *_: nbdist.log(hooked=rank));"
    notebook.ok(f"%%distributed\n{hook}")
    visit = notebook.ok(f"%%distributed\n{lower}\nprint('at', step, 'of', rank)")
    step = int(visit.text.partition("at ")[2].split()[0])
    logged = "any('hooked' in row for row in __import__('nbdist').current().metrics())"
    running.until(lambda: notebook.ok(logged).text == "True")
    assert "hooked" in str(notebook.ok("%dist metrics").outputs)
    (tmp_path / "hurry").touch()
    assert "epoch 29" in notebook.run("%dist wait").text
    running.ends()
    with (tmp_path / "result/steps0.csv").open() as steps:
        rates = [float(row[1]) for row in csv.reader(steps)]
    assert all(rates[:step])
    assert set(rates[step:]) == {0}
    assert "at " not in running.out


@pytest.mark.long
def test_visits_from_a_terminal_leave_the_bits_alone(command, tmp_path):
    plain = command(
        *NBDIST, *CLASSIFY, "--epochs=9", folder="plain", env=SLOWLY | {"SLOW_FROM": 999}
    )
    plain.ends()
    words = *NBDIST, "--name", "a b", "--detach", *CLASSIFY, "--epochs=9"
    started = command(*words, env=SLOWLY, stdout=subprocess.PIPE)
    assert started.process.communicate(timeout=60)[0] == b""
    assert "`nbdist status 'a b'`" in started.ends(leaves=True).err
    assert cli("exec", "a b", "args.lr, rank", "--ranks=1", "--timeout=60") == "[1] (0.05, 1)\n"
    assert "[0-1] 3" in cli("exec", "a b", "-", input="len(model(torch.randn(8)))\r\n", cwd="/")
    assert "ZeroDivisionError" in cli("exec", "a b", "1 / 0", code=1)
    taken = command(*NBDIST, "--name", "a b", *CLASSIFY).ends(1)
    assert "`nbdist stop 'a b'`" in taken.err

    status = json.loads(cli("status", "a b", "--json"))
    assert (status["version"], status["script"]) == (1, "classify.py --epochs=9")
    assert status["job"]["steps"] > 0
    assert [rank["state"] in ("running", "waiting") for rank in status["ranks"]] == [True] * 2
    listed = json.loads(cli("list", "--json"))["clusters"]
    assert [each["ranks"][1]["pid"] for each in listed if each["name"] == "a b"] == [
        status["ranks"][1]["pid"]
    ]
    stacks = json.loads(cli("stacks", "a b", "--json"))
    assert "train_one_epoch" in "".join(stacks["ranks"][1]["stack"])

    (tmp_path / "hurry").touch()
    assert_all_end(started.processes(), 60)
    assert_same_results(started, plain)
    assert "epoch 8" in next(tmp_path.glob("nbdist-*.out")).read_text()
    assert "No cluster named 'a b'" in cli("exec", "a b", "1", code=1)


def test_a_detached_start_that_fails_says_why(command, tmp_path):
    assert "There is no module absent" in command(*NBDIST, "--detach", "-m", "absent").ends(1).err
    assert not [*tmp_path.glob("nbdist-*.out")]


def test_a_failed_script_stays_open_only_if_asked(script, monkeypatch, capsys):
    code = """
        import os
        def main():
            secret = 40 + int(os.environ["RANK"])
            assert secret == 40
        main()
    """
    script(code, "--name=failed").ends(1)
    kept = script(code, "--name=failed", "--stay-open", stdout=subprocess.PIPE)
    kept.process.communicate(timeout=60)
    assert "`%dist attach failed` and then `%dist debug`" in kept.ends(1, leaves=True).err
    typed = iter(["p secret + 1", "q"])
    monkeypatch.setattr("builtins.input", lambda prompt: next(typed))
    nbdist.attach("failed").debug()
    assert "42" in capsys.readouterr().out
    assert re.search(
        r"Peak in cell \d+\n0 .* [\d.]+ [MG]iB\n", nbdist.attach("failed").memory().text()
    )
    cli("stop", "failed")
    kept.ends(1)


@pytest.mark.long
def test_a_script_that_was_stopped_and_stays_open_goes_on(command, tmp_path):
    plain = command(*NBDIST, *CLASSIFY, folder="plain", env=SLOWLY | {"SLOW_FROM": 999}).ends()
    running = command(*NBDIST, "--name=paused", "--stay-open", *CLASSIFY, env=SLOWLY).until_slow()
    running.process.send_signal(signal.SIGINT)
    running.ends(1, leaves=True)
    (tmp_path / "hurry").touch()
    nbdist.attach("paused").resume()
    cli("stop", "paused")
    assert_same_results(running.ends(1), plain)


@pytest.mark.long
def test_nbdist_stop_ends_the_command(command):
    running = command(*NBDIST, "--name=stopped", *CLASSIFY, "--epochs=99", env=SLOWLY).until_slow()
    cli("stop", "stopped")
    assert "The ranks were stopped." in running.ends(1).err
