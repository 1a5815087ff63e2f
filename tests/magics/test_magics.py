"""`%dist`, auto mode, help, completion and the debugger, in a real kernel."""

import os
import re

import pytest

from tests.support import leaks
from tests.support.kernel import Kernel


@pytest.fixture(scope="module")
def nb(notebook):
    notebook.ok("%%distributed -n 2\nimport os, time; only_on_ranks = {'a': rank}")
    return notebook


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("%dist start -n 0", ["-n 0", "1 to 64"]),
        ("%dist start -n two", ["'two'", "whole number"]),
        ("%dist start -n 3", ["running already", "%dist restart"]),
        ("%dist start --fast", ["--fast", "--backend"]),
        ("%dist restart -n 5000", ["-n 5000", "1 to 64"]),
        ("%dist restart --gpus 99", ["--gpus", "GPU"]),
        ("%dist restart --ranks 7", ["no rank 7", "0 to 1"]),
        ("%dist begin", ["'begin'", "start, stop"]),
        ("%dist push absent", ["no variable 'absent'"]),
        ("%dist pull a.b", ["'a.b' is not a variable's name"]),
        ("%dist pull x --rank 2", ["no rank 2"]),
        ("%dist debug", ["No rank raised"]),
        ("%%distributed --ranks 7\n1", ["no rank 7", "0 to 1"]),
        ("%%distributed -n 3\n1", ["-n 3", "2 ranks are running"]),
        ("%%distributed --output some\n1", ["'some'", "merged"]),
        ("%%distributed --timeout -1\n1", ["--timeout -1", "above 0"]),
        ("%%distributed --rnks 0\n1", ["--rnks", "usage"]),
    ],
)
def test_a_usage_error_names_the_value_and_loses_nothing(nb, line, words):
    refused = nb.run(line)
    assert refused.status == "error"
    assert refused.text.startswith("UsageError")
    assert all(word in refused.text for word in words), refused.text
    nb.ok("%dist pull only_on_ranks")


def test_the_kernel_has_no_need_of_torch(nb):
    nb.ok("%dist status\nimport sys; assert 'torch' not in sys.modules")


def test_push_and_pull_move_definitions_with_their_globals(nb):
    nb.ok("""import torch
WIDTH = 3
class Net(torch.nn.Module):
    def __init__(self):
        super().__init__(); self.layer = torch.nn.Linear(WIDTH, 1)
    def forward(self, x): return self.layer(x)
net = Net()
%dist push Net, net""")
    nb.ok("%%distributed\nassert isinstance(net, Net); net = Net(); net.layer.bias.data[0] = rank")
    nb.ok(
        "%dist pull net --rank 1\nassert isinstance(net, Net) and net(torch.zeros(3)).item() == 1"
    )
    assert nb.ok("%dist pull WIDTH\nWIDTH").text == "[3, 3]"


def test_a_pull_that_fails_sets_nothing(nb):
    nb.ok("%%distributed\nimport threading; fine = 1; lock = threading.Lock()")
    assert "lock" in nb.run("%dist pull fine lock").traceback
    nb.ok("assert 'fine' not in globals()")


def test_a_large_push_shows_progress(nb):
    nb.ok("%%distributed\npass")
    pushing = nb.ok("big = torch.zeros(2**27)\n%dist push big\ndel big")
    nb.ok("%%distributed\ndel big")
    assert any(text.startswith("Sending big █") for text in pushing.history)
    assert pushing.text == ""


def test_auto_mode(nb):
    nb.ok("%dist auto on")
    try:
        assert nb.ok("rank").text == "[0] 0\n[1] 1"
        assert "line 2\n" in nb.run("pass\n1 / 0").traceback
        assert nb.ok("%%local\nimport asyncio; await asyncio.sleep(0, 5)").text == "5"
        assert "Wall time" in nb.ok("%%local\n%time local_only = 1").text
        assert nb.ok("%%distributed -r 1\nrank").text == "[1] 1"
    finally:
        nb.ok("%dist auto off")
    assert nb.ok("local_only").text == "1"


def completions(nb, code):
    return nb.reply(nb.client.complete(code))["matches"]


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("%dist re", "restart"),
        ("%dist start --ba", "--backend"),
        ("%dist start --backend gl", "gloo"),
        ("%%distributed --ti", "--timeout"),
        ("%%distributed\nworld_s", "world_size"),
        ("%%distributed -r 1\nx = 1\ndist.all_red", "all_reduce"),
    ],
)
def test_completion(nb, code, expected):
    assert any(match.endswith(expected) for match in completions(nb, code))


def test_help(nb):
    reply = nb.reply(nb.client.inspect("%%distributed\ndist.barrier"))
    assert "Synchronize all processes" in reply["data"]["text/plain"]
    for magic, words in (("%dist", "--launcher-arg"), ("%%distributed", "--timeout S")):
        page = nb.reply(nb.client.execute(f"{magic}?"))["payload"][0]
        assert words in page["data"]["text/plain"]


@pytest.mark.slow
def test_completion_passes_over_a_busy_rank(nb, tmp_path):
    gate = tmp_path / "gate"
    code = f"""%%distributed --timeout 0.1
while rank == 0 and not os.path.exists({str(gate)!r}):
    try: time.sleep(0.3)
    except BaseException: pass"""
    assert "rank 0 has not stopped" in nb.run(code).traceback
    assert "world_size" in completions(nb, "%%distributed\nworld_s")
    assert "world_size" not in completions(nb, "%%distributed -r 0\nworld_s")
    assert "[0] running" in nb.ok("%dist stacks").text
    gate.touch()
    leaks.wait_until(lambda: nb.ok("%dist stacks").text == "[0-1] idle")


def test_input_is_labelled_and_the_others_wait_in_peace(nb):
    code = (
        "%%distributed\nname = input('Name? ') if rank else None\nnbdist.broadcast_object(name, 1)"
    )
    running = nb.begin(code, allow_stdin=True)
    assert nb.answer("Ada") == "[rank 1] Name? "
    assert nb.finish(running).text == "[0-1] 'Ada'"
    assert "EOFError" in nb.run(code).traceback


def test_breakpoints_take_turns(nb):
    running = nb.begin("%%distributed\nmine = 100 + rank\nbreakpoint()\ndist.barrier()", True)
    prompts = [nb.answer(command) for command in ("p mine", "c", "p mine", "c")]
    assert prompts[0] == prompts[1] != prompts[2] == prompts[3]
    assert sorted(set(prompts)) == ["[rank 0] ipdb> ", "[rank 1] ipdb> "]
    assert nb.finish(running).status == "ok"
    assert "[0] 100" in running.text
    assert "[1] 101" in running.text


@pytest.mark.parametrize("way", ["stop", "q"])
def test_leaving_a_prompt_ends_the_cell_there(nb, way):
    code = "%%distributed\nwent_on = False\nif rank:\n    breakpoint()\n    went_on = True"
    running = nb.begin(f"{code}\ndist.barrier()", allow_stdin=True)
    nb.client.get_stdin_msg(timeout=60)
    nb.interrupt() if way == "stop" else nb.client.input("q")
    assert nb.finish(running).error["ename"] == ("RankError" if way == "q" else "KeyboardInterrupt")
    assert ("you quit the debugger" if way == "q" else "interrupted") in running.traceback
    assert "went_on = True" in running.traceback or "breakpoint()" in running.traceback
    assert running.traceback.endswith("keep their variables.")
    assert nb.ok("%%distributed\nwent_on").text == "[0-1] False"


def test_stepping_past_the_last_line_stays_out_of_ipython(nb):
    running = nb.begin("%%distributed\nif rank == 1: breakpoint()", allow_stdin=True)
    nb.answer("n")
    assert nb.finish(running).status == "ok" and "interactiveshell" not in running.text
    assert nb.ok("%%distributed\nimport sys; sys.gettrace() is None").text == "[0-1] True"


def test_post_mortem(nb):
    nb.run("%%distributed\ndef f(secret): 1 / (1 - rank)\nf(1234); dist.barrier()")
    assert "----> 3 f(1234); dist.barrier()" in nb.run("%dist debug 0").text
    debugging = nb.begin("%dist debug", allow_stdin=True)
    assert [nb.answer(command) for command in ("p secret", "q")] == ["[rank 1] ipdb> "] * 2
    assert nb.finish(debugging).status == "ok"
    assert "[1] 1234" in debugging.text


def test_ipythons_own_post_mortem_goes_to_where_the_error_was(nb):
    def secret_after(*cells):
        *earlier, last = cells
        for code in earlier:
            nb.run(code)
        debugging = nb.begin(last, allow_stdin=True)
        prompts = {nb.answer(command) for command in ("p secret * 2", "q")}
        return prompts, re.findall(r"\d+$", nb.finish(debugging).text, re.MULTILINE)[-1]

    failing = "def f(secret): 1 / (1 - rank)\nf(21)"
    assert secret_after(f"%%distributed\n{failing}", "%debug") == ({"[rank 1] ipdb> "}, "42")
    assert secret_after("%pdb on", f"%%distributed\n{failing}") == ({"[rank 1] ipdb> "}, "42")
    assert secret_after("%pdb off", "(lambda secret: 1 / 0)(4)", "%debug") == ({"ipdb> "}, "8")


BUSY = """%%distributed
import subprocess, time
subprocess.Popen(["sleep", "1000"], start_new_session=True)
batches = iter(torch.utils.data.DataLoader(range(100), num_workers=1)); next(batches)
print("busy")
dist.barrier() if rank else time.sleep(1000)"""


@pytest.mark.slow
@pytest.mark.parametrize("end", ["kill", "restart", "stop"])
def test_nothing_outlives_the_kernel(tmp_path, tmp_path_factory, end):
    temporary = tmp_path_factory.mktemp("t")
    with Kernel(tmp_path, {"TMPDIR": str(temporary)}) as kernel:
        running = kernel.begin(BUSY)
        kernel.until(lambda: "[0-1] busy" in running.text)
        processes = leaks.descendants(kernel.pid)
        assert len(processes) >= 9
        mapped = {area.path for process in processes for area in process.memory_maps()}
        if end == "kill":
            kernel.manager.provisioner.process.kill()
        elif end == "restart":
            kernel.manager.restart_kernel()
        else:
            kernel.interrupt()
            kernel.finish(running)
            kernel.ok("%dist stop")
        leaks.assert_all_end(processes)
        for cache in temporary.glob("torchinductor_*"):  # Importing torch's compiler makes it.
            cache.rmdir()
        assert not list(temporary.iterdir())
        assert not any(os.path.exists(path) for path in mapped if path.startswith("/dev/shm"))
