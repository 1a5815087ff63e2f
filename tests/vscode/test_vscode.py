"""The product in VS Code. The tests share one notebook, and the last of them ends its kernel."""

import json
import os
import re
import signal
from contextlib import suppress

import pytest

pytest.importorskip("playwright")

from playwright.sync_api import expect

from tests.support.leaks import wait_until
from tests.vscode.editor import BUILT, Editor

pytestmark = [
    pytest.mark.long,
    pytest.mark.timeout(400),
    pytest.mark.skipif(not (BUILT / ".python").exists(), reason="needs `make setup-vscode`"),
]

START = """%load_ext nbdist
%dist start -n 2
import os, pathlib; _ = pathlib.Path("kernel.pid").write_text(str(os.getpid()))"""
HELPERS = """%%distributed
import os, time
def hold(file):
    while not os.path.exists(file): time.sleep(0.01)"""
# The lightness of an element's text, and of the background that it has been given.
LIGHTNESS = """node => ["color", "backgroundColor"].map(
    name => Number(getComputedStyle(node)[name].match(/\\d+/g)[1]))"""


@pytest.fixture(scope="module")
def editor(tmp_path_factory):
    with Editor(tmp_path_factory.mktemp("vscode"), height=1600) as editor:
        editor.create("tour.ipynb")
        editor.run(START)
        editor.run(HELPERS)
        yield editor


@pytest.fixture(autouse=True)
def screenshot(editor, request):
    yield
    editor.page.screenshot(path=editor.folder.parent / f"{request.node.name}.png")


def assert_saved(editor, pattern):
    """Save until the last cell's outputs match. A dashboard may change the notebook at any time."""

    def matches():
        editor.page.keyboard.press("Control+s")
        editor.page.wait_for_timeout(300)
        with suppress(ValueError):  # It is being written.
            cell = json.loads((editor.folder / "tour.ipynb").read_text())["cells"][-1]
            texts = (each.get("data", {}).get("text/plain", "") for each in cell["outputs"])
            return re.search(pattern, "\n".join(map("".join, texts)), re.S)

    wait_until(matches, 60, f"{pattern} to be saved")


def test_the_dashboard_names_a_straggler_and_stop_works(editor):
    dashboard = editor.outputs.locator(".nbdist-live").first
    cell = editor.begin("%%distributed\nif rank: hold('never')\ndist.all_reduce(torch.ones(4))")
    expect(dashboard).to_contain_text("waits for rank 1 in all_reduce float32[4]")
    expect(dashboard.locator(".nbdist-stamp")).to_have_text("live")
    expect(editor.outputs.locator(".nbdist-strip")).to_contain_text("rank 1 is the straggler")
    dashboard.locator("summary").last.click()
    expect(dashboard.locator("pre").last).to_contain_text("in hold")
    editor.press("Interrupt")
    editor.finish(cell)
    expect(editor.outputs.locator("body")).to_contain_text("keep their variables")
    expect(editor.outputs.locator(".nbdist-strip")).to_have_count(0)
    expect(dashboard).to_contain_text("2 idle")


def test_prompts_are_answered_and_no_output_is_lost(editor):
    cell = editor.begin(
        "%%distributed\nprint('before'); n = 20 + rank\n"
        "if rank: print('hello', input('name? ')); breakpoint()\n"
        "time.sleep(1.5); dist.barrier(); print('after')"
    )
    for prompt, answer in ("name?", "Ada"), ("Pdb", "p n * 2"), ("Pdb", "c"):
        asked = editor.page.locator(".quick-input-message")
        expect(asked).to_contain_text(re.compile(rf"\[rank 1\].*{prompt}", re.I))
        if answer == "c":
            expect(editor.outputs.locator("body")).to_contain_text("[1] 42")
        expect(asked).to_be_visible()
        editor.page.locator(".quick-input-box input").fill(answer)
        editor.page.keyboard.press("Enter")
    editor.finish(cell)
    order = r"1\] before.*\[1\] hello Ada.*\[1\] 42.*\[0-1\] after"
    expect(editor.outputs.locator("body")).to_contain_text(re.compile(order, re.S))
    assert_saved(editor, order)


def test_the_timeline_explains_a_call_and_zooms(editor):
    editor.run(
        "%%distributed --trace\nx = torch.ones(3) + rank; time.sleep(2 * rank); dist.all_reduce(x)"
    )
    canvas = editor.outputs.locator("canvas[aria-label]")
    canvas.hover(position={"x": canvas.bounding_box()["width"] / 2, "y": 34})
    expect(editor.outputs.locator(".nbdist-tooltip")).to_contain_text("[1, 1, 1] → [3, 3, 3]")
    whole = canvas.get_attribute("aria-label")
    editor.outputs.get_by_title("Zoom in").click()
    expect(canvas).not_to_have_attribute("aria-label", whole)


def test_the_chart_is_live_among_prints_and_a_figure(editor):
    cell = editor.begin(
        "%%distributed\nimport matplotlib.pyplot as plt\n"
        "def train(steps): [nbdist.log(step=i, loss=1 / (i + 1)) for i in steps]; print(steps)\n"
        "train(range(50)); hold('more'); train(range(50, 50_000))\n"
        "if rank: plt.figure(figsize=(2, 1)); plt.plot([1, 2]); plt.show()\n"
        "time.sleep(1); print('trained')"
    )
    chart = editor.outputs.locator(".nbdist-mount:has(.js-plotly-plot)")
    expect(chart).to_contain_text("0.02")
    expect(chart.locator(".nbdist-stamp")).to_have_text("live")
    (editor.folder / "more").touch()
    editor.finish(cell)
    expect(chart).to_contain_text("49,999")
    expect(chart.locator(".nbdist-stamp")).to_contain_text("as of")
    expect(editor.outputs.locator("img[src^='blob:']")).to_be_visible()
    assert_saved(editor, r"range\(0, 50\).*range\(50, .*Figure.*trained.*loss")


def test_a_background_job_prints_under_its_own_cell(editor):
    editor.run("%%distributed --background\nhold('late'); print('rather', 'late')")
    (editor.folder / "late").touch()
    expect(editor.outputs.locator("body")).to_contain_text(
        re.compile(r"\[0-1\] rather late.*The job has ended", re.S)
    )
    assert_saved(editor, "rather late")


def test_show_is_readable_in_both_themes(editor):
    editor.run("%dist show torch.eye(40) * rank")
    expect(editor.outputs.get_by_alt_text("From dark at 0")).to_be_visible()
    heading = editor.outputs.locator(".nbdist-block th").last
    text, page = heading.evaluate(LIGHTNESS)
    assert text < 128 < page
    editor.command("Preferences: Toggle between Light/Dark Themes")
    wait_until(lambda: heading.evaluate(LIGHTNESS)[0] > 128)
    assert heading.evaluate(LIGHTNESS)[1] < 64
    assert editor.outputs.locator(".nbdist-tooltip").evaluate(LIGHTNESS)[1] < 64


def test_a_dashboard_is_not_live_once_its_kernel_is_silent_or_gone(editor):
    editor.run("%dist status")
    stamp = editor.outputs.locator(".nbdist-head .nbdist-stamp").last
    expect(stamp).to_have_text("live")
    kernel = int((editor.folder / "kernel.pid").read_text())
    os.kill(kernel, signal.SIGSTOP)
    try:
        expect(stamp).to_contain_text("not live since")
    finally:
        os.kill(kernel, signal.SIGCONT)
    expect(stamp).to_have_text("live")
    editor.press("Restart")
    expect(stamp).to_contain_text(re.compile("not live since|as of"))
    editor.run(START)
    expect(
        editor.outputs.locator(".nbdist-stamp").filter(has_text=re.compile("^live"))
    ).to_have_count(1)
