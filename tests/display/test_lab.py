"""The product as a user meets it. Cells are held open by files, which the tests then create."""

import re

import pytest

pytest.importorskip("playwright")
pytest.importorskip("jupyterlab")

from playwright.sync_api import expect

from tests.display.lab import CHROMIUM, Lab
from tests.support.leaks import wait_until

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not CHROMIUM, reason="needs Chromium on PATH")]

START = "%load_ext nbdist\n%dist start -n 2"
HELPERS = """%%distributed
import os, time
def hold(file):
    while not os.path.exists(file):
        time.sleep(0.01)
"""
TRACED = """%%distributed --trace
x = torch.full((3,), rank + 1.0)
time.sleep(0.8 * rank)
dist.all_reduce(x)  # <script>window.hacked = 1</script>
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Lab(tmp_path_factory.mktemp("lab")) as lab:
        lab.create("tour.ipynb")
        lab.run(START)
        lab.run(HELPERS)
        yield lab


@pytest.fixture
def lab(server):
    yield server
    assert server.outside == []
    assert server.errors == []
    assert server.page.evaluate("window.hacked") is None


def output(cell):
    return cell.locator(".jp-OutputArea").first


def hover_on_first_lane(cell):
    canvas = cell.locator("canvas")
    canvas.hover(position={"x": canvas.bounding_box()["width"] / 2, "y": 34})
    return cell.locator(".nbdist-tooltip")


def test_the_dashboard_names_a_straggler_and_stop_works(lab):
    dashboard = lab.page.locator(".nbdist-live").first
    rows = dashboard.locator("tbody tr")
    expect(rows).to_have_text([re.compile("0○ idle.*MiB.*cpu · native"), re.compile("1○ idle")])
    cell = lab.begin(
        "%%distributed\n"
        "if rank == 1: hold('<img src=x onerror=hacked=1> $a$')\n"
        "dist.all_reduce(torch.ones(4))"
    )
    expect(rows.first).to_contain_text("waits for rank 1 in all_reduce float32[4]")
    expect(dashboard).to_contain_text("rank 1 is the straggler")
    expect(cell.locator(".nbdist-strip")).to_contain_text("rank 0 waiting in all_reduce")

    rows.last.locator("summary").click()
    stack = rows.last.locator("pre")
    expect(stack).to_contain_text("hold('<img src=x onerror=hacked=1> $a$')")
    expect(stack).to_contain_text("in hold")
    alert = dashboard.locator(".nbdist-alert")
    expect(alert).not_to_have_text(alert.inner_text())
    expect(stack).to_be_visible()

    lab.press_stop()
    expect(output(lab.finish(cell))).to_contain_text("KeyboardInterrupt")
    expect(cell.locator(".nbdist-strip")).to_have_count(0)
    expect(dashboard).to_contain_text("2 idle")
    expect(output(lab.run("%%distributed\nnbdist.all_reduce(torch.ones(())).item()"))).to_have_text(
        "[0-1] 2.0"
    )


def test_a_diagnosis_shows_users_text_as_text(lab):
    cell = lab.run("%%distributed\nif rank == 0: dist.barrier()  # <script>hacked = 1</script>")
    expect(output(cell)).to_contain_text(re.compile("MismatchError.*<script>hacked", re.DOTALL))


def test_a_debugger_prompt_is_answered(lab):
    cell = lab.begin("%%distributed\nn = 20 + rank\nif rank == 1: breakpoint()\ndist.barrier()")
    prompts = cell.locator("input.jp-Stdin-input")
    expect(cell.locator(".jp-Stdin-prompt")).to_contain_text("[rank 1]")
    prompts.fill("p n * 2")
    first = prompts.element_handle()
    first.press("Enter")
    expect(output(cell)).to_contain_text("[1] 42")
    first.wait_for_element_state("hidden")
    prompts.fill("c")
    prompts.press("Enter")
    expect(output(lab.finish(cell))).not_to_contain_text("Error")


def test_the_timeline_explains_a_call_and_zooms(lab):
    cell = lab.run(TRACED)
    expect(output(cell)).to_contain_text(
        re.compile(r"rank 0 spent \d+% of the cell waiting for rank 1")
    )
    tooltip = hover_on_first_lane(cell)
    expect(tooltip).to_be_visible()
    expect(tooltip.locator("div")).to_have_text(
        [
            "all_reduce float32[3]",
            "line 4 dist.all_reduce(x)  # <script>window.hacked = 1</script>",
            re.compile(r"^rank 0 waited [\d.]+ m?s for rank 1$"),
            re.compile(r"^12 B in [\d.]+ .?s, [\d.]+ \w+/s$"),
            "rank 0 [1, 1, 1] → [3, 3, 3]",
            "rank 1 [2, 2, 2] → [3, 3, 3]",
        ]
    )
    canvas = cell.locator("canvas")
    whole = canvas.get_attribute("aria-label")
    lab.page.keyboard.down("Control")
    lab.page.mouse.wheel(0, -100)
    lab.page.keyboard.up("Control")
    expect(canvas).not_to_have_attribute("aria-label", whole)
    cell.get_by_title("Show the whole cell").click()
    expect(canvas).to_have_attribute("aria-label", whole)


def test_the_timeline_has_a_lane_of_memory_which_fits_a_narrow_output(lab):
    code = "block = torch.empty(2**22); dist.barrier(); time.sleep(0.5); dist.barrier()"
    live = lab.run(f"%%distributed --trace\n{code}")
    expect(live.locator(".nbdist-tools")).to_contain_text("heap memory above its lowest")
    saved = lab.run("import nbdist; nbdist.current().timeline()")
    for cell in (live, saved):
        cell.locator(".nbdist").last.evaluate("node => node.style.width = '340px'")
    picture = saved.locator("img:visible")
    assert picture.evaluate("image => [image.naturalWidth, image.width]") == [340, 340]
    live.locator("canvas").hover(position={"x": 250, "y": 66})
    expect(live.locator(".nbdist-tooltip")).to_contain_text(
        re.compile(r"MiB on rank 01[56](\.\d)? MiB above its lowest")
    )


def test_the_timeline_follows_the_theme(lab):
    canvas = lab.run(TRACED).locator("canvas").element_handle()
    labels_are = """([canvas, light]) => {
        const { data } = canvas.getContext("2d").getImageData(0, 24, 50, 20);
        const ink = data.findIndex((alpha, index) => index % 4 == 3 && alpha > 128);
        return ink > 0 && data[ink - 1] > 128 == light;
    }"""
    assert lab.page.wait_for_function(labels_are, arg=[canvas, False])
    lab.theme("Dark")
    assert lab.page.wait_for_function(labels_are, arg=[canvas, True])
    lab.theme("Light")


def test_a_ranks_own_widgets_work(lab):
    cell = lab.run(
        "%%distributed --ranks 1\n"
        "import ipywidgets as w\n"
        "slider, log = w.IntSlider(3), w.Output()\n"
        "def moved(change):\n"
        "    with log: print('rank', rank, 'heard', change.new)\n"
        "slider.observe(moved, 'value')\n"
        "with log: print('ready')\n"
        "w.VBox([slider, log])"
    )
    log = cell.locator(".widget-output")
    expect(log).to_have_text("ready")
    cell.locator(".noUi-handle").press("ArrowRight")
    expect(log).to_contain_text("rank 1 heard 4")
    expect(output(lab.run("%%distributed --ranks 1\nslider.value"))).to_have_text("[1] 4")


@pytest.mark.parametrize("module", ["tqdm", "tqdm.auto"])
def test_a_progress_bar_updates_in_place_and_shows_once(lab, module):
    cell = lab.begin(
        f"%%distributed\nfrom {module} import tqdm\n"
        "for step in tqdm(range(4), mininterval=0):\n"
        f"    if step == 2: hold('{module}.go')"
    )
    expect(output(cell)).to_contain_text("2/4")
    (lab.folder / f"{module}.go").touch()
    expect(output(lab.finish(cell))).to_contain_text("4/4")
    expect(output(cell)).not_to_contain_text("2/4")
    assert output(cell).inner_text().count("4/4") == 1


def test_tab_completes_a_name_that_lives_on_the_ranks(lab):
    lab.run("%%distributed\nonly_on_the_ranks = 1")
    editor = lab.type("%%distributed\nonly_on").locator(".cm-content")
    editor.click()
    lab.page.keyboard.press("Control+End")
    lab.page.keyboard.type("_t")
    lab.page.keyboard.press("Tab")
    expect(lab.page.locator(".jp-Completer-item")).to_contain_text("only_on_the_ranks")
    lab.page.keyboard.press("Enter")
    expect(editor).to_contain_text("only_on_the_ranks")


def test_a_reloaded_page_is_live_again(lab):
    lab.run(TRACED)
    lab.save()
    lab.open("tour.ipynb")
    expect(lab.page.locator(".nbdist-live").first).to_contain_text("2 idle")
    # Not with the mouse: the outputs above still change height as they come back.
    point_at_first_lane = """canvas => {
        const { x, y, width } = canvas.getBoundingClientRect();
        const where = { clientX: x + width / 2, clientY: y + 34 };
        canvas.dispatchEvent(new PointerEvent("pointermove", where));
        return canvas.parentElement.querySelector(".nbdist-tooltip").textContent;
    }"""
    assert "all_reduce" in lab.page.locator("canvas[aria-label]").last.evaluate(point_at_first_lane)


@pytest.fixture
def back_to_the_tour(lab):
    yield
    lab.open("tour.ipynb")


@pytest.mark.long
def test_a_saved_notebook_keeps_pictures(lab, back_to_the_tour):
    lab.create("saved.ipynb")
    for code in (START, HELPERS, TRACED):
        lab.run(code)
    expect(lab.page.locator(".nbdist-live")).to_have_count(2)

    def saved_with_the_last_cells_traffic():
        lab.save()
        return len(re.findall(r'"\d +idle .* 12 B', (lab.folder / "saved.ipynb").read_text())) == 2

    wait_until(saved_with_the_last_cells_traffic)
    lab.shut_kernel_down()
    # A notebook from somebody else is not trusted, so its HTML is sanitised.
    text = (lab.folder / "saved.ipynb").read_text()
    (lab.folder / "received.ipynb").write_text(text.replace("import os", "import  os"))
    for name, styles in (("saved.ipynb", 2), ("received.ipynb", 0)):
        lab.open(name)
        notebook = lab.page.locator(".jp-Notebook")
        expect(notebook.locator(".nbdist-ranks tbody tr")).to_have_text(
            [re.compile("idle.*12 B")] * 2
        )
        expect(notebook).to_contain_text("waiting for rank 1")
        expect(notebook.locator(".nbdist-diagrams")).to_contain_text("[3, 3, 3]")
        expect(notebook.locator(".nbdist img:visible")).to_have_js_property("naturalWidth", 580)
        expect(notebook.locator(".nbdist style")).to_have_count(styles)
        expect(notebook.locator(".nbdist-live, .jupyter-widgets")).to_have_count(0)
        assert "border-collapse" not in notebook.inner_text()
