"""Four ranks in a narrow window, through a reload, a kernel's end, and saving and reopening.

The tests share one notebook, and the last of them ends its kernel.
"""

import json
import re
import time

import pytest
import torch

pytest.importorskip("playwright")
pytest.importorskip("jupyterlab")

from playwright.sync_api import expect

from nbdist.client.views.show import memory, value
from nbdist.diagnostics.comparison import Comparison
from nbdist.protocol.summaries import Held, Holdings, Part, Sharding, Summary
from nbdist.rank.inspect import summarising
from tests.display.lab import CHROMIUM, Lab
from tests.support.leaks import wait_until

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not CHROMIUM, reason="needs Chromium on PATH")]

SETUP = """%%distributed
import os, time, ipywidgets, tqdm.auto
def hold(file):
    while not os.path.exists(file):
        time.sleep(0.01)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(64, 64))
opt = torch.optim.Adam(model.parameters())
if rank == 1: display(slider := ipywidgets.IntSlider(3)); slider.value = 7
"""
TRAINING = """%%distributed --trace
with torch.profiler.record_function("<img src=x onerror=hacked=1>"): time.sleep(0.5)
model(torch.ones(64)).sum().backward(); opt.step()
if rank == 2: model.module.weight.data[3, 5] = torch.nan"""
LONG = """%%distributed
print("before")
for step in tqdm.auto.trange(4, mininterval=0):
    if (rank, step) == (2, 1): hold("first")  # Up to here.
hold("second")
dist.all_reduce(torch.ones(2**18))
print("after")
if rank == 3: 1 / 0"""
TIME = r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d"
CUT_OFF = """node => [...node.querySelectorAll(".jp-OutputArea-output, .nbdist, .nbdist *")]
    .filter(each => each.clientWidth && each.scrollWidth > each.clientWidth + 1)
    .map(each => each.textContent.slice(-80))"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Lab(tmp_path_factory.mktemp("lab"), width=800, height=3000) as lab:
        lab.create("honest.ipynb")
        lab.run("%load_ext nbdist\n%dist start -n 4")
        lab.run(SETUP)
        yield lab


@pytest.fixture
def lab(server):
    yield server
    assert server.outside == []
    assert server.page.evaluate("window.hacked") is None
    # JupyterLab's own, for a request that a restart cut off.
    assert [error for error in server.errors if "Canceled future" not in error] == []


def dashboard(lab):
    return lab.page.locator(".jp-Cell").nth(1).locator(".jp-OutputArea")


def output(cell):
    return cell.locator(".jp-OutputArea").first


def saved(lab, index):
    lab.save()
    cell = json.loads((lab.folder / "honest.ipynb").read_text())["cells"][index]
    texts = (o.get("evalue") or o["data"]["text/plain"] for o in cell["outputs"])
    return "\n".join(map("".join, texts))


def test_pictures_fit_a_narrow_window_and_keep_names_as_text(lab):
    cell = lab.run(TRAINING)
    expect(output(cell)).to_contain_text(re.compile(r"The step took .*% compute"))
    cell.locator("canvas[aria-label]").hover(position={"x": 90, "y": 29})
    expect(cell.locator(".nbdist-tooltip")).to_contain_text("<img src=x onerror=hacked=1>")
    assert cell.evaluate(CUT_OFF) == []
    for line, words in (
        ("show model.module.weight", "has 1 NaN at [3, 5]"),
        ("show opt", "exp_avg_sq"),
        ("show {'<img src=x onerror=hacked=1>': rank}", "<img src=x"),
        ("memory", "model.module.weight"),
    ):
        cell = lab.run(f"%dist {line}")
        expect(output(cell)).to_contain_text(words)
        assert cell.evaluate(CUT_OFF) == []
    lab.command("notebook:clear-cell-output")


def test_output_and_dashboard_carry_on_after_a_reload_in_mid_cell(lab):
    cell = lab.type(LONG)
    lab.save()  # So the page comes back with none of this cell's output.
    lab.start(cell)
    expect(dashboard(lab)).to_contain_text('hold("first")')
    assert dashboard(lab).evaluate(CUT_OFF) == []
    lab.reload()
    expect(output(cell)).to_contain_text(re.compile(r"\[0-3\] before\s+\[2\] +25%"))
    expect(cell.locator(".jp-InputPrompt")).to_have_text("[*]:")
    expect(dashboard(lab).locator(".nbdist-live")).to_contain_text('hold("first")')
    (lab.folder / "first").touch()
    expect(output(cell)).to_contain_text("[0-3] 100%")
    expect(dashboard(lab).locator(".nbdist-live")).not_to_contain_text('hold("first")')
    (lab.folder / "second").touch()
    expect(output(lab.finish(cell))).to_contain_text(re.compile(r"\[0-3\] after.*ZeroDiv", re.S))
    expect(cell.locator(".nbdist-strip")).to_have_count(0)
    assert re.fullmatch(
        r"\[0-3\] before\n[^\n]*4/4[^\n]*\n\[0-3\] after\n.*ZeroDiv.*", saved(lab, -1), re.S
    )
    wait_until(lambda: re.search(r"^3 +idle .* 1\.\d+ MiB", saved(lab, 1), re.MULTILINE))


def test_a_ranks_widget_comes_back_after_a_reload(lab):
    lab.save()
    lab.open("honest.ipynb")
    expect(lab.page.locator(".widget-readout")).to_have_text("7")
    expect(dashboard(lab).locator(".nbdist-live .nbdist-stamp")).to_have_text("live")
    lab.run("%%distributed -r 1\nslider.value = 9")
    expect(lab.page.locator(".widget-readout")).to_have_text("9")


@pytest.mark.parametrize("shape", ["tensor", "dtensor", "model", "plain", "memory"])
def test_64_ranks_fit_a_screen(lab, shape):
    def summary(rank):
        torch.manual_seed(rank)
        tensor = torch.randn(40, 40).fill_diagonal_(torch.nan if rank % 9 == 0 else 0)
        own = {"model": torch.nn.TransformerEncoderLayer(8, 2, 8), "plain": rank}.get(shape, tensor)
        found = summarising.summarise(own, {})[0]
        if shape != "dtensor":
            return found
        runs = tuple(((40 * at, 40 * at + 40),) for at in divmod(rank, 8))
        sharding = Sharding((320, 320), "8 by 8", "Shard(0), Shard(1)", True, divmod(rank, 8), runs)
        return Summary(
            "DTensor", {(): Part("item", found.parts[()].value._replace(sharding=sharding))}
        )

    def holdings(rank):
        held = [Held(f"hoard[{at}]", (rank + at + 1) * 2**20, "float32[9]") for at in range(10)]
        return Holdings(held, held, 10, {"cpu": rank * 2**20}, 2**20, 2**30)

    if shape == "memory":
        picture = memory.document({rank: holdings(rank) for rank in range(64)})
    else:
        picture = value.document(Comparison("x", {rank: summary(rank) for rank in range(64)}))
    page = lab.page.context.browser.new_page(viewport={"width": 900, "height": 900})
    page.set_content(picture.html())
    height = page.locator(".nbdist").bounding_box()["height"]
    page.screenshot(path=lab.folder / f"{shape}.png")
    page.close()
    assert height < 900


def test_views_say_when_the_kernel_went_and_are_saved_so(lab):
    cell = lab.begin("%%distributed\nhold('never')")
    expect(cell.locator(".nbdist-strip")).to_contain_text("running")
    expect(dashboard(lab)).to_contain_text("4 running")
    early = f"Etc/GMT{(time.gmtime().tm_hour + 9) % 24 - 12:+d}"  # Its hour has one digit.
    devtools = lab.page.context.new_cdp_session(lab.page)
    devtools.send("Emulation.setTimezoneOverride", {"timezoneId": early})
    lab.kill_kernel()
    gone = re.compile(f"Not live: the kernel (died|was restarted) at {TIME}")
    for view in (dashboard(lab), output(cell)):
        expect(view).to_contain_text(gone)
    expect(dashboard(lab).locator(".nbdist-live")).to_have_count(0)
    assert gone.match(saved(lab, 1))
    lab.open("honest.ipynb")
    expect(dashboard(lab)).to_contain_text(re.compile(f"{gone.pattern}.*as of {TIME}", re.S))
    expect(lab.page.locator(".jp-Notebook")).to_contain_text("4/4")

    started = lab.run("%load_ext nbdist\n%dist start -n 4")
    lab.begin("%%distributed\nimport time; time.sleep(99)")
    expect(output(started)).to_contain_text("4 running")
    lab.restart_kernel()
    # If the kernel had the time to stop its ranks, the dashboard says that instead.
    expect(output(started)).to_contain_text(re.compile(f"(Not live|have stopped).*{TIME}", re.S))
    expect(output(started).locator(".nbdist-stamp")).to_contain_text("as of")
