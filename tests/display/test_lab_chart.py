"""The live chart, in JupyterLab."""

import base64
import re

import nbformat
import pytest

pytest.importorskip("playwright")
pytest.importorskip("jupyterlab")

from playwright.sync_api import expect

from tests.display.lab import CHROMIUM, Lab
from tests.support.leaks import wait_until

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not CHROMIUM, reason="needs Chromium on PATH")]

HOSTILE = "<img src=x onerror='window.hacked=1'>"
JOB = f"""%%distributed --background
import time
while True:
    for _ in range(500 if step < limit else 0):
        loss = {{7001: 50.0, 9000: float("nan")}}.get(step * rank, 1 + rank + 5 / (1 + step / 999))
        nbdist.log(step=step, loss=loss, **{{{HOSTILE!r}: step % 7}})
        step += 1
    nbdist.safe_point()
    time.sleep(0.01)"""


def traces(plot):
    return plot.evaluate("plot => plot.data.map(({name, x, y}) => ({name, x, y}))")


def named(plot, name):
    return next((trace for trace in traces(plot) if trace.get("name") == name), None)


@pytest.mark.timeout(300)
def test_the_chart_is_live_and_leaves_a_picture(tmp_path):
    with Lab(tmp_path, width=800) as lab:
        lab.create("run.ipynb")
        lab.run("%load_ext nbdist\n%dist start -n 2 --device cpu")
        lab.run("%%distributed\nstep, limit = 0, 10_000")
        job = lab.run(JOB)
        caption, plot = job.locator(".nbdist-caption").first, job.locator(".js-plotly-plot").first
        expect(plot).to_be_visible()
        expect(caption).to_contain_text("at step 9,999, 1 not finite")
        expect(job.locator(".nbdist-caption b").last).to_have_text(HOSTILE)

        lab.run("%dist snapshot step")
        lab.run("%%distributed\nlimit = 20_000")
        expect(caption).to_contain_text("at step 19,999")
        lab.run("%%distributed\nlimit = 15_000")
        lab.run("%dist restore")
        expect(caption).to_contain_text("at step 14,999")
        for words in (
            "grey: undone by a restore",
            "▼ visit",
            "■ snapshot",
            "◀ restore",
            "✕ not finite",
        ):
            expect(job.locator(".nbdist-chart")).to_contain_text(words)
        assert len(named(plot, "mean")["x"]) < 500
        assert max(max(trace["y"]) for trace in traces(plot)) == 50
        assert named(plot, "not finite")["x"] == [9000]

        job.get_by_label("a line per rank").check()
        job.get_by_label("log scale").check()
        spike = named(plot, "rank 1")
        assert spike["x"][spike["y"].index(50)] == 7001
        assert plot.evaluate("plot => plot._fullLayout.yaxis.type") == "log"
        plot.scroll_into_view_if_needed()
        box, mouse = plot.locator(".nsewdrag").first.bounding_box(), lab.page.mouse
        for _ in range(2):
            mouse.move(box["x"] + 0.3 * box["width"], box["y"] + 80)
            mouse.down()
            mouse.move(box["x"] + 0.4 * box["width"], box["y"] + 80, steps=4)
            mouse.up()
            mouse.move(box["x"] + 0.5 * box["width"], box["y"] + 80, steps=2)
            expect(plot.locator(".hoverlayer")).to_contain_text("rank 1:")
        steps = wait_until(lambda: len(found := named(plot, "rank 0")["x"]) < 300 and found)
        assert steps == list(range(steps[0], steps[-1] + 1))

        for theme, light_text in (("Dark", True), ("Light", False)):
            lab.theme(theme)
            colour = "plot => parseInt(/\\d+/.exec(plot.layout.font.color)[0]) > 127"
            wait_until(lambda: plot.evaluate(colour) == light_text)  # noqa: B023
        chart = job.locator(".nbdist-chart")
        assert chart.evaluate("chart => chart.scrollWidth <= chart.clientWidth")

        lab.save()
        lab.open("run.ipynb")
        job.evaluate("node => node.scrollIntoView()")
        expect(plot).to_be_visible()
        lab.run("%%distributed\nlimit = 16_000")
        job.evaluate("node => node.scrollIntoView()")
        expect(caption).to_contain_text("at step 15,999")

        lab.run("%dist cancel")
        job.evaluate("node => node.scrollIntoView()")
        expect(job).to_contain_text("KeyboardInterrupt")
        expect(job.locator(".nbdist-chart .nbdist-stamp")).to_contain_text("as of")
        another = lab.run("%%distributed --background\nnbdist.log(x=1); time.sleep(999)")
        expect(another.locator(".js-plotly-plot")).to_be_visible()
        lab.kill_kernel()
        expect(another).to_contain_text(re.compile(r"Not live: [^■]*runs in the background"))
        expect(another.locator(".nbdist-panel img")).to_be_visible()
        lab.save()
        assert (lab.outside, lab.errors, lab.page.evaluate("window.hacked")) == ([], [], None)

    cell = next(c for c in nbformat.read(tmp_path / "run.ipynb", 4).cells if c.source == JOB)
    (saved,) = [o.data for o in cell.outputs if "nbdist-chart" in o.data.get("text/html", "")]
    assert "at step 15,999" in saved["text/plain"]
    image = base64.b64decode(re.search(r"base64,([^\"]+)", saved["text/html"])[1]).decode()
    assert ">50</text>" in image and "from 1.294 to 50" in saved["text/plain"]
    assert len(saved["text/html"]) < 60_000
