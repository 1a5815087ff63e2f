"""The graphical debugger on two ranks, which were started while it was on."""

import os
import signal
import time
from pathlib import Path

import psutil
import pytest

pytestmark = [pytest.mark.slow, pytest.mark.newest]

BOTH = "ranks 0-1 together"


def both(line, name="<module>", *outer):
    stacks = [f"rank {r}: {frame}" for r in (0, 1) for frame in (f"{name}:{line}", *outer)]
    return f"{BOTH}:{line}", *stacks


def test_variables_are_each_ranks_and_steps_move_one_or_all(debugger):
    cell = debugger.begin("""
        %%distributed
        def double(x):
            y = x * 2
            return y

        x = torch.full((2,), rank + 1.0)
        x = double(x)  # stop
        dist.all_reduce(x)
        print("sum", x.tolist())
    """)
    debugger.stops_at(*both(7))
    values = {scope: each["x"] for scope, each in debugger.select(BOTH).items()}
    assert values == {"Locals, rank 0": "tensor([1., 1.])", "Locals, rank 1": "tensor([2., 2.])"}
    assert Path(debugger.frame["source"]["path"]).read_text().startswith("%%distributed\ndef dou")
    assert debugger.evaluate("rank * 10") == "rank 0: 0\nrank 1: 10"
    debugger.press("stepIn")
    debugger.stops_at(*both(3, "double", "<module>:7"))
    assert debugger.select("rank 1: double")["Locals, rank 1"] == {"x": "tensor([2., 2.])"}
    assert "shape" in debugger.children(debugger.variables["Locals, rank 1"]["x"])
    rich = debugger.ask("richInspectVariables", variableName="x", frameId=debugger.frame["id"])
    assert rich["data"]["text/plain"] == "tensor([2., 2.])"
    debugger.press("next")
    one, zero = ("rank 1: double:4", "rank 1: <module>:7"), both(3, "double", "<module>:7")[:3]
    debugger.stops_at(*one, *zero)
    debugger.evaluate("y = y + 100")
    assert debugger.evaluate("nothing").startswith("rank 1: Traceback")
    names = {"srcVariableName": "y", "dstVariableName": "kept"}
    debugger.ask("copyToGlobals", **names, srcFrameId=debugger.frame["id"])
    assert debugger.go_on(cell).text == "[0-1] sum [106.0, 106.0]"
    assert debugger.kernel.ok("%%distributed --ranks 1\nkept is x").text == "[1] True"


def test_a_paused_rank_shows_as_such_and_raises_no_alarm(debugger):
    cell = debugger.begin("""
        %%distributed --timeout 3
        x = torch.ones(1)
        if rank == 1:
            x += 1  # stop
        dist.all_reduce(x)
        print(x.item())
    """)
    debugger.stops_at("rank 1: <module>:4")
    assert debugger.thread in debugger.ask("debugInfo")["stoppedThreads"]  # For a reloaded page.
    until = time.monotonic() + 3.5
    debugger.kernel.until(lambda: time.monotonic() > until)
    (strip,) = cell.shown("text/html")
    assert "rank 1 paused at cell" in strip and "rank 0 waiting in all_reduce" in strip
    assert "straggler:" not in strip
    assert (debugger.go_on(cell).status, cell.text) == ("ok", "[0-1] 3.0")


def test_a_rank_that_steps_into_a_collective_leaves_the_other_to_be_moved(debugger):
    cell = debugger.begin("""
        %%distributed
        dist.barrier()  # stop
        x = torch.ones(1)
        done = True
    """)
    debugger.stops_at(*both(2))
    debugger.select("rank 1: <module>")
    debugger.press("next")
    debugger.stops_at("rank 0: <module>:2")
    debugger.press("next")
    debugger.stops_at(*both(3)[1:2], *both(3)[::2])
    debugger.select(BOTH)
    debugger.press("next")
    debugger.stops_at(*both(4))
    assert debugger.evaluate("dist.all_reduce(x) or x.item()") == "ranks 0-1: 2.0"
    debugger.press("next")
    assert debugger.kernel.finish(cell).status == "ok"
    debugger.kernel.ok("%%distributed\nthe_step_has = 'ended with its cell'")


def test_continue_also_ends_the_step_of_a_rank_that_waits(debugger):
    cell = debugger.begin("%%distributed\ndist.barrier()  # stop\nprint('on')")
    debugger.stops_at(*both(2))
    debugger.select("rank 1: <module>")
    debugger.press("next")
    debugger.stops_at("rank 0: <module>:2")
    assert debugger.go_on(cell).text == "[0-1] on"
    late = debugger.request("stackTrace", threadId=debugger.thread)
    assert (late["success"], late["body"]["stackFrames"]) == (False, [])


def test_a_collective_that_no_peer_will_make_is_diagnosed(debugger):
    cell = debugger.begin("""
        %%distributed
        if rank == 0:
            dist.barrier()  # stop
    """)
    debugger.stops_at("rank 0: <module>:3")
    debugger.press("next")
    assert debugger.kernel.finish(cell).error["ename"] == "MismatchError"
    assert "rank 1" in cell.traceback and "pydevd" not in cell.traceback
    debugger.kernel.ok("%%distributed\ndist.barrier()")


@pytest.mark.parametrize("typed", ["", "while True: pass"], ids=["idle", "evaluating"])
def test_the_stop_button_ends_the_cell_before_the_line(debugger, typed):
    cell = debugger.begin("""
        %%distributed
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
        optimizer, passed = torch.optim.SGD(model.parameters(), lr=0.1), False
        for step in range(10**6):
            if step == 2 and rank == 0:
                passed = True  # stop
            model(torch.ones(2)).sum().backward()
            optimizer.step()
    """)
    debugger.stops_at("rank 0: <module>:6")
    if typed:
        code = f"open('typed', 'w').close()\n{typed}"
        sent = debugger.send(
            "evaluate", expression=code, frameId=debugger.frame["id"], context="repl"
        )
        debugger.kernel.until((debugger.kernel.folder / "typed").exists)
    debugger.kernel.interrupt()
    assert debugger.kernel.finish(cell).error["ename"] == "KeyboardInterrupt"
    if typed:
        assert "KeyboardInterrupt" in debugger.response(sent)["message"]
    assert "pydevd" not in cell.traceback
    debugger.kernel.until(lambda: "continued" in [e["event"] for e in debugger.kernel.debug_events])
    assert debugger.kernel.ok("%%distributed\ndist.barrier()\npassed, step").text.endswith("e, 2)")


def test_modules_libraries_and_earlier_cells(debugger):
    module = debugger.kernel.folder / "layers.py"
    module.write_text("def scale(x):\n    return x * 3\n")
    earlier = "%%distributed\nimport colorsys, layers\ndef apply(x):\n    return layers.scale(x)\n"
    debugger.kernel.ok(earlier)
    debugger.mark(debugger.ask("dumpCell", code=earlier)["sourcePath"], 4)
    debugger.mark(module, 2)
    library = Path(__import__("colorsys").__file__)
    line = library.read_text().splitlines().index("def rgb_to_yiq(r, g, b):") + 2
    debugger.mark(library, line)
    cell = debugger.begin("%%distributed --ranks 1\napply(2)\ncolorsys.rgb_to_yiq(0, 0, 0);")
    debugger.stops_at("rank 1: apply:4", "rank 1: <module>:2")
    debugger.press("continue")
    debugger.stops_at("rank 1: scale:2", "rank 1: apply:4", "rank 1: <module>:2")
    assert debugger.frame["source"]["path"] == str(module)
    debugger.press("stepOut")
    debugger.stops_at("rank 1: apply:4", "rank 1: <module>:2")
    debugger.press("continue")
    debugger.stops_at(f"rank 1: rgb_to_yiq:{line}", "rank 1: <module>:3")
    assert debugger.go_on(cell).status == "ok"


def test_workers_and_threads_pass_a_breakpoint(debugger):
    cell = debugger.begin("""
        %%distributed
        from concurrent.futures import ThreadPoolExecutor
        def collate(rows):
            return sum(rows)  # stop
        loader = torch.utils.data.DataLoader(range(4), 2, num_workers=1, collate_fn=collate)
        with ThreadPoolExecutor() as pool:
            print(*loader, pool.submit(collate, [7]).result())
    """)
    assert debugger.kernel.finish(cell).text == "[0-1] 1 5 7"


def test_a_condition_a_pause_and_an_exception(debugger):
    code = """
        %%distributed
        import itertools
        for step in itertools.count():
            if step == -1: int("x")  # stop
    """
    cell = debugger.begin(code, condition="rank == 1 and step == 5")
    debugger.stops_at("rank 1: <module>:4")
    assert debugger.evaluate("step") == "5"
    debugger.press("continue")
    debugger.press("pause")
    debugger.kernel.until(lambda: len(stack_now(debugger)) == 3, 30)
    debugger.kernel.interrupt()
    debugger.kernel.finish(cell)
    debugger.clear()
    debugger.ask("setExceptionBreakpoints", filters=["userUnhandled"])
    cell = debugger.begin("%%distributed\nx = 1\nx / rank")
    debugger.stops_at("rank 0: <module>:3")
    debugger.ask("setExceptionBreakpoints", filters=[])
    assert "ZeroDivisionError" in debugger.go_on(cell).traceback


def stack_now(debugger):
    return debugger.request("stackTrace", threadId=debugger.thread)["body"].get("stackFrames", [])


def test_a_breakpoint_holds_in_every_step_between_snapshots_and_after_a_death(debugger):
    cell = debugger.begin("""
        %%distributed --restarts 1
        import os
        weight = torch.nn.Parameter(torch.zeros(1))
        optimizer = torch.optim.SGD([weight], lr=1)
        for step in range(3):
            weight.grad = -torch.ones(1)
            optimizer.step()
            dist.barrier()  # stop
        print(weight.item())
    """)
    for step in (0, 1):
        debugger.stops_at(*both(8))
        assert debugger.evaluate("step") == f"ranks 0-1: {step}"
        pid = int(debugger.evaluate("os.getpid()").split()[-1])
        debugger.press("continue") if step == 0 else os.kill(pid, signal.SIGKILL)
    debugger.stops_at(*both(8))
    assert debugger.evaluate(f"step, os.getpid() == {pid}") == "ranks 0-1: (1, False)"
    assert debugger.go_on(cell).text.startswith("[0-1] 3.0\n")


def test_a_background_job_pauses_and_a_visit_waits_for_it(debugger):
    debugger.begin("""
        %%distributed --background
        optimizer = torch.optim.SGD([torch.nn.Parameter(torch.zeros(1))], lr=1)
        for step in range(10**9):
            optimizer.step()
            if step == 1:
                seen = step  # stop
    """)
    debugger.stops_at(*both(6))
    visit = debugger.kernel.begin("%%distributed\nprint(seen)")
    debugger.kernel.until(lambda: any("paused" in each for each in visit.shown("text/html")))
    assert debugger.go_on(visit).text == "[0-1] 1"
    debugger.kernel.run("%dist cancel")


@pytest.mark.long
def test_a_synced_module_stops_under_its_name_here(debugger):
    (folder := debugger.kernel.folder / "project").mkdir()
    (folder / "synced_module.py").write_text("def f():\n    return __file__\n")
    debugger.kernel.ok("%dist start -n 1 --name synced --launcher mpi --sync project")
    try:
        debugger.mark(folder / "synced_module.py", 2)
        cell = debugger.begin("%%distributed\nimport synced_module\nsynced_module.f()")
        debugger.stops_at("rank 0: f:2", "rank 0: <module>:3")
        assert debugger.frame["source"]["path"] == str(folder / "synced_module.py")
        assert "/synced/project/" in debugger.go_on(cell).text
    finally:
        debugger.kernel.run("%dist stop --force")
        debugger.kernel.ok("%dist start -n 2 --device cpu")


@pytest.mark.long
def test_compiled_code_runs_beside_a_breakpoint(debugger):
    cell = debugger.begin("""
        %%distributed --ranks 0
        graphs = []
        @torch.compile(backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)
        def double(x):
            return x * 2
        y = double(torch.ones(1))
        print(double(y).item(), len(graphs))  # stop
    """)
    debugger.stops_at("rank 0: <module>:7")
    assert debugger.go_on(cell).text.endswith("4.0 1")


def test_plain_cells_debug_as_before_and_auto_mode_stops_only_on_the_ranks(debugger):
    cell = debugger.begin("here = 1\nhere += 1  # stop\n")
    debugger.kernel.until(lambda: debugger.ask("debugInfo")["stoppedThreads"])
    debugger.stops_at(*(f"{f['name']}:{f['line']}" for f in local_stack(debugger)))
    assert (debugger.frame["line"], debugger.evaluate("here")) == (2, "1")
    assert debugger.go_on(cell).status == "ok"
    debugger.kernel.ok("%dist auto on")
    cell = debugger.begin("there = rank  # stop\n")
    debugger.stops_at(*both(1))
    assert debugger.go_on(cell).status == "ok"
    debugger.kernel.ok("%dist auto off")


def local_stack(debugger):
    threads = debugger.ask("threads")["threads"]
    main = next(thread["id"] for thread in threads if thread["name"] == "MainThread")
    return debugger.ask("stackTrace", threadId=main)["stackFrames"]


def test_it_opens_no_port_and_costs_nothing_when_off(debugger):
    def listening():
        ranks = debugger.kernel.ok(
            "print(*(r.pid for r in __import__('nbdist').current().status()))"
        )
        sockets = (
            c for pid in ranks.text.split() for c in psutil.Process(int(pid)).net_connections()
        )
        return [each for each in sockets if each.status == "LISTEN"]

    debugger.turn_off()
    debugger.kernel.ok("%dist restart")
    traced = "%%distributed\nimport sys\nsys.gettrace(), 'pydevd' in sys.modules"
    assert debugger.kernel.ok(traced).text == "[0-1] (None, False)"
    before = listening()
    debugger.turn_on()
    cell = debugger.begin("%%distributed\nx = 1  # stop\nx = 2  # stop")
    debugger.stops_at(*both(2))
    debugger.turn_off()
    assert debugger.kernel.finish(cell).status == "ok"
    assert listening() == before
    assert debugger.kernel.ok(traced).text == "[0-1] (None, True)"
    debugger.turn_on()
