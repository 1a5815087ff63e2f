"""A saved notebook under "Run All", at 800 px with the file browser open. Its tests share it."""

import json
import re

import pytest

pytest.importorskip("playwright")
pytest.importorskip("jupyterlab")

from playwright.sync_api import expect

from tests.display.lab import CHROMIUM, Lab
from tests.support.leaks import wait_until

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not CHROMIUM, reason="needs Chromium on PATH")]

HOLD = """import os, time
def hold(file):
    open(f"at-{file}", "w").close()
    while not os.path.exists(file):
        time.sleep(0.01)
"""
CELLS = {
    "start": f"%load_ext nbdist\n%dist start -n 2\n{HOLD}",
    "set-up": f"%%distributed\n{HOLD}",
    "ends meanwhile": "%%distributed\nhold('first')\nprint('new', 6 * 7)",
    "runs meanwhile": "print('plain'); display('old', display_id=True).update('new'); 6 * 8",
    "is running": "print('began'); shown = display('old', display_id=True); hold('second')\n"
    "shown.update('new')",
    "asks": "%%distributed -r 1\nprint('hello', input('name? '))",
    "fails": "%%distributed\nassert rank == 0, 'not' + ' zero'",
    "never runs": "print('too far')",
}
# Whatever must be scrolled sideways, is cut, lies outside the output, or has been made small.
UNREADABLE = """node => {
    const { right } = node.getBoundingClientRect();
    const isShrunk = each => each.width && each.width < 0.85 * each.naturalWidth;
    return [node, ...node.querySelectorAll(".nbdist, .nbdist *:not(svg *)")].filter(each =>
        (each.clientWidth && each.scrollWidth > each.clientWidth + 1) || isShrunk(each)
        || each.getBoundingClientRect().right > right + 1
    ).map(each => each.outerHTML.slice(0, 80) + each.textContent.slice(-80));
}"""
ROWS = """node => [...node.querySelectorAll("tbody tr")].map(
    row => ({ line: row.querySelector("summary").clientWidth, height: row.clientHeight }))"""
VALUES = """%%distributed
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor
net = torch.nn.TransformerEncoderLayer(8, 2, 8, dropout=0)
opt = torch.optim.Adam(net.parameters())
def step(model, x):
    loss = model(x).square().mean()
    loss.backward()
    return loss
step(net, torch.randn(4, 8)); opt.step()
whole = torch.linspace(-1, 3, 60_000).view(200, 300)
weight = distribute_tensor(whole, init_device_mesh("cpu", (2,)), [Shard(1)])
settings = {"a_rather_long_name_for_a_setting": [rank / 3] * 9, "x": torch.randn(40, 40)}
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(torch.nn.Linear(8, 8)))"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Lab(tmp_path_factory.mktemp("lab"), width=800, height=3000) as lab:
        cells = lab.write("all.ipynb", *CELLS.values(), printed="yesterday")
        lab.cells = dict(zip(CELLS, cells, strict=True))
        lab.show_files()
        yield lab


@pytest.fixture
def lab(server):
    yield server
    assert server.outside == []
    assert server.errors == []


@pytest.fixture
def started(lab):
    """The ranks run, even if this test is the only one."""
    if not (lab.folder / "at-first").exists() and "idle" not in lab.cells["start"].inner_text():
        lab.rerun(0)
        lab.rerun(1)
    return lab


def output(cell):
    return cell.locator(".jp-OutputArea").first


def prompts(lab):
    return lab.page.locator(".jp-Notebook .jp-InputPrompt")


def reload_around(lab, meanwhile):
    address = lab.page.url
    lab.page.goto("about:blank")
    meanwhile()
    lab.page.goto(address)


@pytest.mark.timeout(300)
def test_run_all_goes_on_through_a_reload_as_without_it(lab):
    def let_two_cells_end():
        (lab.folder / "first").touch()
        wait_until((lab.folder / "at-second").exists)

    cells = lab.cells
    lab.page.evaluate("void jupyterapp.commands.execute('notebook:run-all-cells')")
    wait_until((lab.folder / "at-first").exists, 90)
    reload_around(lab, let_two_cells_end)
    expect(prompts(lab)).to_have_text([f"[{count}]:" for count in "1234****"])
    expect(output(cells["start"]).locator(".nbdist-live")).to_contain_text("2 idle")
    expect(output(cells["ends meanwhile"])).to_have_text("[0-1] new 42")
    expect(output(cells["runs meanwhile"])).to_have_text(re.compile(r"^plain\s*'new'\[4\]:48$"))
    expect(output(cells["is running"])).to_have_text(re.compile(r"^began\s*'old'$"))
    expect(lab.page.locator(".jp-Notebook")).not_to_contain_text("yesterday")

    (lab.folder / "second").touch()
    expect(output(cells["is running"])).to_have_text(re.compile(r"^began\s*'new'$"))
    expect(cells["asks"].locator(".jp-Stdin-prompt")).to_contain_text("[rank 1] name?")
    lab.reload()
    cells["asks"].locator("input.jp-Stdin-input").fill("Ada")
    lab.page.keyboard.press("Enter")
    expect(output(cells["asks"])).to_contain_text("[1] hello Ada")
    expect(output(cells["fails"])).to_contain_text(re.compile("RankError.*not zero", re.S))
    expect(prompts(lab)).to_have_text([f"[{count}]:" for count in "1234567 "])
    expect(output(cells["never runs"])).to_have_text("")
    lab.save()
    saved = json.loads((lab.folder / "all.ipynb").read_text())["cells"]
    assert [cell["execution_count"] for cell in saved] == [*range(1, 8), None]
    assert saved[6]["outputs"][-1]["ename"] == "RankError"


def test_the_dashboard_is_readable_in_340_px(started):
    dashboard = output(started.cells["start"])
    cell = started.begin("%%distributed\nif rank: hold('narrow')\ndist.all_reduce(torch.ones(4))")
    try:
        expect(dashboard.locator(".nbdist-live")).to_contain_text("rank 1 is the straggler")
        expect(cell.locator(".nbdist-strip")).to_contain_text("straggler")
        rows = dashboard.evaluate(ROWS)
        assert len(rows) == 2
        assert all(280 < row["line"] < 340 and row["height"] < 130 for row in rows), rows
        assert dashboard.evaluate(UNREADABLE) == output(cell).evaluate(UNREADABLE) == []
    finally:
        (started.folder / "narrow").touch()
    started.finish(cell)


def test_show_and_the_check_are_readable_in_340_px(started):
    started.run(VALUES)
    for code, words in (
        ("%dist show weight", "on this scale"),
        ("%dist show settings['x']", "rank 1 differs"),
        ("%dist show settings", "a_rather_long_name"),
        ("%dist show opt", "exp_avg_sq"),
        ("%%distributed\nnbdist.check(step, model, torch.randn(4, 8))", "0 (Linear)"),
    ):
        shown = output(started.run(code))
        expect(shown).to_contain_text(words)
        assert shown.evaluate(UNREADABLE) == []


@pytest.mark.long
def test_each_dashboard_is_live_or_says_that_it_is_not(started):
    top = output(started.cells["start"])
    status = started.run("%dist status")
    for _ in range(4):
        started.rerun(started.page.locator(".jp-Notebook .jp-Cell").count() - 1)
    started.run("for _ in range(40): get_ipython().run_line_magic('dist', 'timeline')")
    started.command("notebook:clear-cell-output")
    started.save()
    for reloads in (False, True):
        if reloads:
            started.reload()
        cell = started.begin(f"%%distributed\nhold('live-{reloads}')")
        for dashboard in top, output(status):
            expect(dashboard.locator(".nbdist-live .nbdist-head")).to_contain_text("live ● 2 run")
            expect(dashboard.locator("tbody tr")).to_have_count(2)
        (started.folder / f"live-{reloads}").touch()
        started.finish(cell)
    started.run("%dist status\n%dist status\n%dist status")
    expect(top).to_contain_text(re.compile("Not live: there are newer dashboards.* as of"))
    expect(top.locator(".nbdist-live")).to_have_count(0)
    expect(output(status).locator(".nbdist-stamp")).to_have_text("live")


@pytest.mark.long
def test_a_reload_keeps_what_was_cleared_and_owns_up_to_an_unsaved_edit(started):
    cleared = started.run("print('cleared', 'away')")
    started.command("notebook:clear-cell-output")
    edited = started.type("print('saved')")
    started.save()
    edited.locator(".cm-content").fill("print('not', 'saved')")
    started.finish(started.start(edited))
    started.reload()
    expect(output(edited)).to_contain_text(
        re.compile(r"other code than the cell now holds.*print\('not', 'saved'\).*not saved", re.S)
    )
    expect(output(cleared)).to_have_text("")


@pytest.mark.long
def test_a_reload_may_come_before_nbdist_is_loaded(lab):
    first = f"{HOLD}hold('loading')"
    _, start, asks, last = lab.write("early.ipynb", first, CELLS["start"], "input()", "print(42)")
    lab.page.evaluate("void jupyterapp.commands.execute('notebook:run-all-cells')")
    wait_until((lab.folder / "at-loading").exists)
    lab.reload()
    lab._on_panel("await panel.sessionContext.ready")
    (lab.folder / "loading").touch()
    expect(output(start).locator(".nbdist-live .nbdist-stamp")).to_have_text("live")
    expect(asks.locator("input.jp-Stdin-input")).to_be_visible()
    expect(prompts(lab).last).to_have_text("[*]:")
    lab.press_stop()
    expect(output(asks)).to_contain_text("KeyboardInterrupt")
    expect(asks.locator("input.jp-Stdin-input")).to_have_count(0)
    expect(prompts(lab).last).to_have_text("[ ]:")
    expect(output(last)).to_have_text("")
