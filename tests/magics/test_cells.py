"""`%%distributed` cells in a real kernel."""

import re

import pytest


@pytest.fixture(scope="module")
def cell(notebook):
    notebook.ok("%dist start -n 2 --device cpu")
    return lambda code, flags="": notebook.ok(f"%%distributed {flags}\n{code}")


def test_prints_and_last_expressions_merge(cell):
    assert cell("print('hi'); print(rank); world_size").text == "[0-1] hi\n[0] 0\n[1] 1\n[0-1] 2"
    assert cell("rank;").text == ""


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--ranks 1", "[1] 1"),
        ("-r [0, 1]", "[0-1] 1"),
        ("-r 0 1 -n 2  # both", "[0-1] 1"),
        ("--output all", "[0] 1\n[1] 1"),
        ("--output 1", "[1] 1"),
    ],
)
def test_flags(cell, flags, expected):
    assert cell("1", flags).text == expected


def test_local_also_runs_in_the_notebook(cell, notebook):
    cell("def twice(x): return 2 * x", "--local")
    assert (notebook.ok("twice(2)").text, cell("twice(2)").text) == ("4", "[0-1] 4")
    assert notebook.run("%%distributed --local\nrank").error["ename"] == "NameError"


@pytest.mark.parametrize(
    "printer", ["print('early')", "import ctypes; ctypes.CDLL(None).puts(b'early')", "!echo early"]
)
def test_output_shows_before_the_cell_ends(cell, notebook, tmp_path, printer):
    gate = tmp_path / "gate"
    wait = f"import os, time\nwhile not os.path.exists({str(gate)!r}): time.sleep(0.01)"
    running = notebook.begin(f"%%distributed\n{printer}\n{wait}")
    notebook.until(lambda: "[0-1] early" in running.text)
    gate.touch()
    assert notebook.finish(running).text == "[0-1] early"


def test_python_and_c_output_keep_their_order(cell):
    code = "import os\nprint('a'); os.system('echo b'); print('c')"
    assert cell(code, "-r 0").text == "[0] a\n[0] b\n[0] c"


def test_an_error_shows_only_the_users_lines(cell, notebook):
    failed = notebook.run("%%distributed\n\ndef f():\n    torch.ones(2).view(3)\nf()")
    assert (failed.status, failed.error["ename"]) == ("error", "RankError")
    assert re.search(r"line 5\n    f\(\)\n  cell \d+, line 4, in f\n", failed.traceback)
    assert failed.traceback.count("Traceback") == 1
    assert "nbdist" not in failed.traceback
    assert "IPython" not in failed.traceback


def test_a_mismatch_names_the_line_as_the_editor_does(cell, notebook):
    failed = notebook.run("%%distributed\nif rank == 0:\n    dist.barrier()")
    assert "  rank 0   line 3   dist.barrier()" in failed.traceback


def test_the_stop_button(cell, notebook):
    running = notebook.begin("%%distributed\nimport time; print('in')\ntime.sleep(1000)")
    notebook.until(lambda: "[0-1] in" in running.text)
    notebook.interrupt()
    assert notebook.finish(running).error["ename"] == "KeyboardInterrupt"
    assert "time.sleep(1000)" in running.traceback
    assert "nbdist" not in running.traceback
    assert (
        notebook.run("%%distributed --timeout 0.2\ntime.sleep(99)").error["ename"] == "TimeoutError"
    )


def test_plots_and_rich_displays(cell):
    plot = "import matplotlib.pyplot as plt\nplt.plot([0, {}]);"
    assert len(cell(plot.format(1)).shown("image/png")) == 1
    differing = cell(plot.format("rank"))
    assert len(differing.shown("image/png")) == 2
    assert re.findall(r"^\[.*\]$", differing.text, re.MULTILINE) == ["[0]", "[1]"]


def test_displays_can_be_updated_and_cleared(cell):
    code = """from IPython.display import HTML, clear_output, display
print('gone'); clear_output()
display(HTML('<b>old</b>'), display_id=True).update(HTML(f'<b>{rank}</b>'))"""
    done = cell(code)
    assert done.shown("text/html") == ["<b>0</b>", "<b>1</b>"]
    assert "gone" not in done.text


def test_logging_and_warnings(cell):
    text = cell("import logging, warnings\nlogging.warning('logged'); warnings.warn('warned')").text
    assert "[0-1] WARNING:root:logged" in text
    assert text.count("UserWarning: warned") == 1


def test_progress_bars_show_once(cell):
    text = cell("import time, tqdm\nfor _ in tqdm.trange(3): time.sleep(0.11 * (1 + rank))").text
    assert re.fullmatch(r"\[0-1\] 100%.*3/3.*", text)


def test_a_notebook_bar_ends_its_loaders_workers_as_it_goes(cell):
    done = cell("""import gc, multiprocessing, tqdm.auto
gc.disable()
for _ in tqdm.auto.tqdm(torch.utils.data.DataLoader([1, 2], num_workers=1)): pass
left = len(multiprocessing.active_children())
gc.enable(); left""")
    assert done.text.endswith("[0-1] 0")


def test_a_worker_leaves_the_ranks_garbage_alone(cell):
    done = cell("""import gc, os
class Litter:
    def __del__(self): print("collected in a worker" * (os.getpid() != self.pid), end="")
gc.disable()
litter = Litter(); litter.pid, litter.cycle = os.getpid(), litter; del litter
print(*torch.utils.data.DataLoader([1], num_workers=1, worker_init_fn=lambda _: gc.collect()))
gc.enable()""")
    assert done.text == "[0-1] tensor([1])"


def test_markup_stays_text(cell, notebook):
    done = cell("print('<script>alert(1)</script>')")
    assert [set(output["data"]) for output in done.outputs] == [{"text/plain"}]
    assert "<script>" in notebook.run("%%distributed\nraise ValueError('<script>')").traceback


def test_a_threads_late_print_stays_with_its_cell(cell, notebook):
    first = cell("""import threading
go = threading.Event()
thread = threading.Thread(target=lambda: (go.wait(), print('late'))); thread.start()""")
    second = cell("go.set(); thread.join(); print('second')")
    notebook.until(lambda: first.text == "[0-1] late")
    assert second.text == "[0-1] second"


def test_output_that_comes_while_the_strip_asks_holds_nothing_up(notebook):
    notebook.ok("""import threading, types
from nbdist.notebook.display.cell import CellView
from nbdist.protocol.tasks import Printed
view = CellView(get_ipython(), None, None, True)
printer = threading.Thread(target=view.output, args=(0, Printed(1, ["a line\\n"])))
view._strip = types.SimpleNamespace(block=lambda: printer.start() or printer.join(10))
view.tick()
assert not printer.is_alive()""")


@pytest.mark.slow
def test_a_flood(cell, notebook):
    done = cell("for n in range(200_000): print(rank, n)")
    assert done.bytes_sent < 1_000_000
    assert "[0] 0 0\n" in done.text
    assert done.text.endswith("[1] 1 199999")
    lines = (notebook.folder / re.search(r"is in (\S+)", done.text)[1]).read_text().splitlines()
    for rank in "01":
        own = [line for line in lines if line[1] == rank]
        assert own == [f"[{rank}] {rank} {n}" for n in range(200_000)]


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("%time y = 1", "Wall time"),
        ("%%time\nrank + 10", "[1] 11"),
        ("!echo from {rank}", "[1] from 1"),
        ("len?", "Return the number of items"),
        ("import asyncio\nawait asyncio.sleep(0, 'awaited')", "[0-1] 'awaited'"),
        ("import inspect\ndef f(): return 5\nprint(inspect.getsource(f))", "def f(): return 5"),
    ],
)
def test_ipython_works_as_in_a_plain_cell(cell, code, expected):
    assert expected in cell(code).text


def test_a_cell_cannot_spoil_the_next(cell, notebook):
    cell("import signal; signal.signal(signal.SIGINT, signal.SIG_IGN)\n%reset -f")
    late = notebook.run("%%distributed --timeout 0.2\nimport time; time.sleep(99 + rank)")
    assert late.error["ename"] == "TimeoutError"
    assert late.traceback.endswith("keep their variables.")


def test_an_error_under_a_magic_fails_the_cell(cell, notebook):
    assert "ZeroDivisionError" in notebook.run("%%distributed\n%time 1 / 0").traceback


def test_a_pasted_script_runs_twice(cell):
    script = """import os, torch.distributed as dist
def main():
    dist.init_process_group("gloo", rank=int(os.environ["RANK"]), world_size=2)
    x = torch.ones(1); dist.all_reduce(x); print(x.item())
    dist.destroy_process_group()
if __name__ == "__main__":
    main()"""
    assert [cell(script).text for _ in range(2)] == ["[0-1] 2.0"] * 2
    assert cell("nbdist.all_gather_object(rank)").text == "[0-1] [0, 1]"


def test_a_name_on_the_other_side_suggests_how_to_move_it(cell, notebook):
    notebook.ok("here = 1")
    cell("there = rank")
    assert "`%dist push here`" in notebook.run("%%distributed\nhere").traceback
    assert "`%dist pull there`" in notebook.run("there").text
    assert "push" not in notebook.run("%%distributed\nnowhere").traceback


def test_dataloader_workers_over_a_class_from_a_cell(cell):
    code = """class Squares(torch.utils.data.Dataset):
    def __len__(self): return 4
    def __getitem__(self, index):
        if index == 3: print('from a worker')
        return index**2
total = sum(torch.utils.data.DataLoader(Squares(), num_workers=2)).item()
total"""
    assert cell(code).text.endswith("[0-1] from a worker\n[0-1] 14")


def test_a_module_beside_the_notebook_reloads(cell, notebook):
    helper = notebook.folder / "helper.py"
    helper.write_text("def value(): return 1")
    notebook.ok("%load_ext autoreload\n%autoreload 2")
    assert cell("import helper; helper.value()").text == "[0-1] 1"
    helper.write_text("def value(): return 222")
    assert cell("helper.value()").text == "[0-1] 222"
    notebook.ok("%autoreload 0")
