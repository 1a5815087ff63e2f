"""The dashboard and the timeline over real ranks, for a front end that runs no script of ours."""

import json
import re
import subprocess
import sys
import warnings

import nbclient
import nbformat
import pytest
import torch

from nbdist.client.views.timeline.analysis import analyse

pytestmark = pytest.mark.slow

HOLD = """%%distributed
import os, time
while rank == 1 and not os.path.exists({!r}):
    time.sleep(0.01)
dist.barrier()
"""


@pytest.fixture
def dashboard(notebook):
    return notebook.ok("%dist start -n 2")


def states(dashboard):
    return re.findall(r"^\d+  +(\w+)", dashboard.text, re.MULTILINE)


def test_start_leaves_the_dashboard_and_nothing_else(dashboard):
    (output,) = dashboard.outputs
    assert output["data"].keys() == {"text/html", "text/plain"}
    assert dashboard.text.startswith("2 ranks on the CPU, over native\n")
    assert states(dashboard) == ["idle", "idle"]


def test_the_picture_and_the_strip_follow_a_slow_cell(notebook, dashboard):
    cell = notebook.begin(HOLD.format("go"))
    notebook.until(lambda: "rank 1 is the straggler" in "".join(cell.shown("text/html")))
    notebook.until(lambda: "rank 1 is the straggler" in dashboard.text)
    assert states(dashboard) == ["waiting", "running"]
    notebook.until(
        lambda: re.search("<pre>cell .*\n  dist.barrier", dashboard.shown("text/html")[0])
    )
    (notebook.folder / "go").touch()
    assert notebook.finish(cell).status == "ok"
    assert cell.shown("text/html") == []
    notebook.until(lambda: states(dashboard) == ["idle", "idle"])


def test_an_idle_dashboard_falls_silent(notebook, dashboard):
    notebook.ok("import time")
    for _ in range(5):  # A rank's memory may take a moment to settle.
        if not notebook.ok("time.sleep(1.2)").comms:
            return
    pytest.fail("The dashboard keeps sending.")


def test_a_dashboard_shows_a_death_follows_restarts_and_ends_with_the_ranks(notebook, dashboard):
    notebook.ok("import os, nbdist; os.kill(nbdist.current().status()[1].pid, 9)")
    notebook.until(lambda: "rank 1: It was killed by SIGKILL." in dashboard.text)
    notebook.ok("%dist restart -n 3")
    notebook.until(lambda: states(dashboard) == ["idle"] * 3)
    notebook.ok("nbdist.current().restart(n=1, env={'NEEDS_A_COLD_START': '1'})")
    notebook.until(lambda: states(dashboard) == ["idle"])
    notebook.ok("%dist stop")
    notebook.until(lambda: dashboard.text.startswith("The ranks have stopped."))
    assert states(dashboard) == ["idle"]
    notebook.ok(
        "import threading\n"
        "for thread in threading.enumerate():\n"
        "    if thread.name == 'nbdist-dashboard':\n"
        "        thread.join(10)\n"
        "        assert not thread.is_alive()"
    )


@pytest.mark.parametrize(
    "ending",
    [
        # The dashboard looks just as the coordinator has gone, before the session knows why.
        "session = nbdist.current()._session; close = session._close\n"
        "session._close = lambda why: (time.sleep(1), close(why))\n"
        "session.leave()",
        pytest.param("!nbdist stop elsewhere", marks=pytest.mark.long),
    ],
)
def test_a_clean_end_leaves_the_last_table(notebook, ending):
    notebook.ok("import time, nbdist")
    dashboard = notebook.ok("%dist start -n 2" + " --name elsewhere" * ending.startswith("!"))
    notebook.ok(ending)
    notebook.until(lambda: dashboard.text.startswith("The ranks have stopped."))
    assert states(dashboard) == ["idle", "idle"]
    assert not [text for text in dashboard.history if "dead" in text]
    notebook.run("%dist stop")


def test_a_fifth_dashboard_marks_the_first(notebook, dashboard):
    notebook.ok("%dist status\n" * 3)
    assert "nbdist-mount" in dashboard.shown("text/html")[0]
    notebook.ok("%dist status")
    assert dashboard.text.startswith("Not live: there are newer dashboards.")
    assert "nbdist-mount" not in dashboard.shown("text/html")[0]


def test_trace_shows_values_before_and_after(notebook, dashboard):
    cell = notebook.ok(
        "%%distributed --trace\nx = torch.tensor([rank + 1.0, 0.5])\ndist.all_reduce(x)\nx += 100"
    )
    assert cell.text.endswith(
        "all_reduce, line 3\n  rank 0   [1, 0.5]   →   [3, 1]\n  rank 1   [2, 0.5]   →   [3, 1]"
    )


def test_a_failed_cell_still_gets_its_timeline(notebook, dashboard):
    cell = notebook.run("%%distributed --trace\nif rank == 0: dist.barrier()")
    assert cell.error["ename"] == "MismatchError"
    assert re.match(r"rank 0 spent \d+% of the cell waiting for rank 1", cell.text)


def test_without_trace_the_last_calls_are_kept_and_saved(notebook, dashboard):
    notebook.ok("%%distributed\nfor _ in range(5000): dist.barrier()")
    assert "4,096 calls · 904 earlier calls not kept" in notebook.ok("%dist timeline").text
    assert "without 904 earlier ones" in notebook.ok("%dist timeline --save t.json").text
    events = json.loads((notebook.folder / "t.json").read_text())["traceEvents"]
    assert {e["args"]["name"] for e in events if e["ph"] == "M"} == {"rank 0", "rank 1"}
    refused = notebook.run("%dist timeline --save no/t.json")
    assert refused.status == "error"
    assert "--save 'no/t.json': No such file or directory" in refused.text


def test_with_no_group_trace_says_why_there_is_no_timeline(notebook):
    notebook.ok("%dist restart --backend none")
    cell = notebook.ok("%%distributed --trace\n1")
    notebook.ok("%dist restart --backend auto\n%dist stop")  # The next ranks are like the last.
    assert cell.text.startswith("[0-1] 1\nNo timeline")


@pytest.mark.parametrize("backend", ["native", "gloo"])
@pytest.mark.parametrize(
    "call",
    [
        "dist.all_reduce(x)",
        "dist.all_reduce(x, async_op=True).wait()",
        "dist.send(x, 0) if rank else dist.recv(x)",
        "loss.backward()",
        "nbdist.all_gather_object(rank)",
    ],
)
def test_real_waits_are_put_down_to_the_late_rank(ranks, backend, call):
    cluster = ranks(2, backend)
    cluster.run("import time; x = torch.ones(4); M = torch.nn.parallel.DistributedDataParallel")
    cluster.run("model = M(torch.nn.Linear(4, 4)); loss = model(x).sum()")
    # The store is no collective, so rank 0 is known to be on its way before rank 1 sleeps.
    meet = "store = dist.distributed_c10d._get_default_store()\n"
    meet += f"store.wait([{call!r}]) if rank else store.set({call!r}, '')\n"
    cluster.run(f"{meet}time.sleep(0.4 * rank)\n{call}")
    early, late = analyse(cluster._session.traces()).lanes
    assert early.waited_for[(1,)] > 0.2
    assert late.computing > 0.39


def test_a_new_rank_has_not_run_for_any_time(ranks):
    assert [status.elapsed for status in ranks(2, fresh=True).status()] == [0, 0]


def test_only_a_transfer_that_is_waited_for_later_runs_in_the_background(ranks):
    cluster = ranks(2)
    cluster.run("""x = torch.ones(1)
(dist.send if rank else dist.recv)(x, 1 - rank)
(dist.isend if rank else dist.irecv)(x, 1 - rank).wait()""")
    traces = cluster._session.traces()
    assert [[s.blocked[0] > s.start for s in t.spans] for t in traces] == [[False, True]] * 2


def test_clocks_are_aligned_to_the_notebooks(ranks):
    """Another host's clocks have another origin."""
    cluster = ranks(2, fresh=True)
    cluster.run(
        "import time, nbdist.rank.inspect.tracing as t, nbdist.group.ledger as l, types\n"
        "l.perf_counter = lambda: time.perf_counter() + 5000\n"
        "t.time = types.SimpleNamespace(perf_counter=l.perf_counter)\n"
        "dist.group.WORLD.dispatcher.ledger.guards.append(id)  # Plans read the real clock.",
        ranks=[1],
    )
    cluster.run("dist.barrier()")
    first, second = (trace.spans[0] for trace in cluster._session.traces())
    cluster.restart()
    assert abs(first.end - second.end) < 1


def test_nbclient_saves_pictures_and_no_calls(tmp_path):
    code = [
        "%load_ext nbdist\n%dist start",
        "%%distributed --trace\nfor _ in range(9999): dist.barrier()",
    ]
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(c) for c in code])
    nbclient.execute(notebook, cwd=tmp_path)
    nbformat.validate(notebook)
    for cell in notebook.cells:
        assert [sorted(output.data) for output in cell.outputs] == [["text/html", "text/plain"]]
    assert len(nbformat.writes(notebook)) < 130_000  # Of that, 75 kB are scripts and styles.


def test_a_finished_strip_and_bar_export_cleanly(tmp_path):
    slow = "import time, tqdm.auto\nfor _ in tqdm.auto.trange(3): time.sleep(0.6)"
    code = ["%load_ext nbdist\n%dist start", f"%%distributed\n{slow}"]
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(c) for c in code])
    nbclient.execute(notebook, cwd=tmp_path)
    bar, strip = (output.data for output in notebook.cells[1].outputs)
    assert re.fullmatch(r"\[0-1\] 100%.*3/3.*", bar["text/plain"])
    assert strip == {"text/plain": ""}
    import nbconvert  # A GPU machine has none, and collects this file.

    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*not able to be represented")
        page, _ = nbconvert.HTMLExporter().from_notebook_node(notebook)
    assert re.search(r"as of \d{4}-\d\d-\d\d \d\d:\d\d", page)
    assert "ProgressModel" not in page


def test_a_terminal_gets_text(tmp_path):
    script = tmp_path / "session.ipy"
    script.write_text(
        "%load_ext nbdist\n%dist start\n"
        "get_ipython().run_cell_magic('distributed', '--trace', 'dist.barrier()')\n"
    )
    command = [sys.executable, "-m", "IPython", f"--ipython-dir={tmp_path}", script]
    printed = subprocess.run(command, capture_output=True, text=True, timeout=100).stdout
    assert re.search(r"^1 +idle .* cpu +native", printed, re.MULTILINE)
    assert re.search(r"^rank 1 \|[=.# ]{48}\| waited", printed, re.MULTILINE)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_gpu_times_come_from_the_stream_and_not_from_the_host(notebook):
    notebook.ok("%dist restart -n 2 --device cuda")
    notebook.ok("%%distributed\nx = torch.ones(4, device=device)\ndist.all_reduce(x)")
    cell = notebook.ok(
        "%%distributed --trace\n"
        "torch.cuda._sleep(10**9 * rank)\ndist.all_reduce(x)\ntorch.cuda.synchronize()"
    )
    assert re.match(r"rank 0 spent [5-9]\d% of the cell waiting for rank 1", cell.text)
    assert "GPU memory" in notebook.ok("%dist status").text


def test_what_cluster_gives_is_drawn_in_a_notebook(notebook):
    notebook.ok("%%distributed\ndist.barrier()")
    for call, words in ("show('rank')", "different values"), ("timeline()", "1 call"):
        cell = notebook.ok(f"import nbdist\nnbdist.current().{call}")
        assert words in cell.text
        assert words in cell.shown("text/html")[0]
