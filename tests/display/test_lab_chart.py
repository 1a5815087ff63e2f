"""The live chart, in JupyterLab."""

import base64
import html
import re
from xml.etree import ElementTree

import nbformat
import numpy as np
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
SWEEP = f"""%%distributed
import time
for rate, name in enumerate(["lr=1", "lr=2", {HOSTILE!r}], 1):
    nbdist.new_run(name)
    for step in range(500):
        loss = 1 / (1 + rate * step / 99) + (step * 7 % 11 + rank) / 50
        nbdist.log(step, **{{"train/loss": loss}})
        if step % 100 == 99:
            time.sleep(0 if step > 99 else 1 / rate**3)  # The second panel comes late.
            nbdist.log(step, **{{"val/loss": loss + 0.1}})
            nbdist.log(step // 100, accuracy=1 - loss)"""
IMAGE = re.compile(r'base64,([^"]+)')


def traces(plot):
    return plot.evaluate("plot => plot.data.map(({name, x, y, text}) => ({name, x, y, text}))")


def named(plot, name):
    return next((trace for trace in traces(plot) if trace.get("name") == name), None)


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    with Lab(tmp_path_factory.mktemp("chart"), width=800) as lab:
        lab.create("run.ipynb")
        lab.run("%load_ext nbdist\n%dist start -n 2 --device cpu")
        yield lab


def saved_chart(lab, source):
    lab.save()
    cells = nbformat.read(lab.folder / "run.ipynb", 4).cells
    outputs = next(cell for cell in reversed(cells) if cell.source == source).outputs
    (saved,) = [o.data for o in outputs if "nbdist-chart" in o.data.get("text/html", "")]
    return saved


def drag(lab, plot, start, end):
    """From one place to another, as shares of the plot's width and height."""
    plot.scroll_into_view_if_needed()
    box, mouse = plot.locator(".nsewdrag").first.bounding_box(), lab.page.mouse
    for (x, y), button in (start, mouse.down), (end, mouse.up):
        mouse.move(box["x"] + x * box["width"], box["y"] + y * box["height"], steps=4)
        button()


def ranges(plot):
    return plot.evaluate("plot => [plot.layout.xaxis.range, plot.layout.yaxis.range]")


@pytest.mark.timeout(300)
def test_runs_are_compared_and_the_view_can_be_saved(lab):
    lab.page.set_viewport_size({"width": 1100, "height": 1000})
    cell = lab.run(SWEEP)
    plots = cell.locator(".js-plotly-plot")
    loss, accuracy = plots.first, plots.last
    expect(cell.locator(".nbdist-stamp")).to_contain_text("as of")
    expect(plots).to_have_count(2)
    left, right = loss.bounding_box(), accuracy.locator("svg").first.bounding_box()
    assert left["x"] + loss.locator("svg").first.bounding_box()["width"] <= right["x"]
    assert ranges(accuracy)[0] == [-0.5, 4.5]
    assert named(accuracy, "badges")["text"] == ["1", "2", "3"]
    assert len(named(loss, "lr=2, val/loss")["x"]) == 5
    page, saved = cell.locator(".nbdist-scores td"), saved_chart(lab, SWEEP)["text/html"]
    cells = [html.unescape(re.sub("<.*?>", "", td)) for td in re.findall("<td>(.*?)</td>", saved)]
    assert page.all_text_contents() == cells and len(cells) == 3 * (5 + 3)

    cell.get_by_label(HOSTILE).uncheck()
    assert named(accuracy, "badges")["text"] == ["1", "2"] and page.count() == 2 * (5 + 3)
    cell.get_by_label("by time").check()
    expect(loss).to_contain_text("seconds")
    cell.get_by_label("by time").uncheck()
    rough = named(loss, "lr=1, train/loss")["y"]
    cell.get_by_label("smoothing").fill("0.9")
    assert np.abs(np.diff(named(loss, "lr=1, train/loss")["y"])).sum() < np.ptp(rough) * 2
    whole = ranges(loss)
    drag(lab, loss, (0.2, 0.3), (0.7, 0.9))
    advice = cell.locator(".nbdist-legend code")
    expect(advice).to_contain_text("--zoom=loss=,")
    zoomed, smoothed = ranges(loss), named(loss, "lr=1, train/loss")
    assert all(a < c < d < b for (a, b), (c, d) in zip(whole, zoomed, strict=True))
    assert ranges(accuracy)[0] == [-0.5, 4.5]
    command = advice.text_content()
    loss.locator(".nsewdrag").first.dblclick()
    wait_until(lambda: ranges(loss) == whole)

    lab.page.set_viewport_size({"width": 476, "height": 1000})
    pasted = lab.run(command)
    plot = pasted.locator(".js-plotly-plot").first
    expect(plot).to_be_visible()
    assert np.allclose(ranges(plot), zoomed)
    size = pasted.locator(".nbdist-chart").evaluate("it => [it.scrollWidth, it.clientWidth]")
    assert size[0] <= size[1] <= 340
    saved = saved_chart(lab, command)
    assert "smoothed by 0.9" in saved["text/plain"] and HOSTILE not in saved["text/plain"]
    image = ElementTree.fromstring(base64.b64decode(IMAGE.search(saved["text/html"])[1]))
    outline = image.find(".//{*}path[@stroke-width='1.6']").get("d")
    drawn = np.array(re.findall(r"(-?[\d.]+),(-?[\d.]+)", outline), float).T
    for pixels, axis in zip(drawn, "xy", strict=True):  # The same line, on another scale.
        assert abs(np.corrcoef(pixels, smoothed[axis])[0, 1]) > 0.99999
    assert (lab.errors, lab.page.evaluate("window.hacked")) == ([], None)


@pytest.mark.timeout(300)
def test_the_chart_is_live_and_leaves_a_picture(lab):
    lab.page.set_viewport_size({"width": 800, "height": 1000})
    lab.run("%dist metrics --clear")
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
    assert max(y for trace in traces(plot) for y in trace["y"]) == 50
    assert named(plot, "not finite")["x"] == [9000]

    job.get_by_label("a line per rank").check()
    job.get_by_label("log scale").check()
    spike = named(plot, "rank 1")
    assert spike["x"][spike["y"].index(50)] == 7001
    assert plot.evaluate("plot => plot._fullLayout.yaxis.type") == "log"
    for _ in range(2):
        drag(lab, plot, (0.3, 0.5), (0.4, 0.5))
        plot.locator(".nsewdrag").first.hover(force=True)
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
    assert (lab.outside, lab.errors, lab.page.evaluate("window.hacked")) == ([], [], None)

    saved = saved_chart(lab, JOB)
    assert "at step 15,999" in saved["text/plain"]
    image = base64.b64decode(IMAGE.search(saved["text/html"])[1]).decode()
    assert ">50</text>" in image and "from 1.294 to 50" in saved["text/plain"]
    assert len(saved["text/html"]) < 60_000
