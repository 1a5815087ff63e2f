"""Retake the pictures in this folder, from real ranks in JupyterLab.

Run `python -m docs.images.retake` at the top of the repository. It needs Chromium on PATH.
"""

import io
import re
import tempfile
from pathlib import Path

from PIL import Image
from playwright.sync_api import Locator, expect

from tests.browser.lab import Lab

HERE = Path(__file__).parent

SETUP = """%%distributed
import time
def disk_delay(step):
    return 600 if (rank, step) == (3, 40) else 0.1
def read_shard(step):
    time.sleep(disk_delay(step))
    return torch.ones(1_000_000)
def compute(seconds):
    time.sleep(seconds * (1, 1.4, 1.8, 5)[rank])
gradients = torch.ones(20_000_000)
seen = []"""

STRAGGLER = """%%distributed
for step in range(100):
    seen.append(read_shard(step))
    dist.all_reduce(seen[-1])"""

MISMATCH = """%%distributed
loss = torch.ones(4)
if rank != 3:
    dist.all_reduce(loss)"""

TRACED = """%%distributed --trace
x = torch.full((3,), rank + 1.0)
dist.broadcast(x.clone(), src=1)
for step in range(3):
    compute(0.12)
    dist.all_reduce(gradients)
dist.all_reduce(x)"""


def take(lab: Lab, name: str, first: Locator, last: Locator) -> None:
    left, top = (first.locator(".jp-InputArea-editor").bounding_box()[side] for side in "xy")
    box = last.bounding_box()
    width, height = box["x"] + box["width"] - left, box["y"] + box["height"] - top
    clip = {"x": left - 2, "y": top - 2, "width": width - 2, "height": height - 1}
    hidden = ".jp-cell-toolbar, .jp-OutputArea-promptOverlay, .jp-RenderedText button, .nbdist-hint"
    shot = lab.page.screenshot(clip=clip, style=f"{hidden} {{ visibility: hidden !important }}")
    image = Image.open(io.BytesIO(shot)).convert("RGB")
    image.quantize(255, Image.Quantize.MAXCOVERAGE, 1, dither=Image.Dither.NONE).save(
        HERE / name, optimize=True
    )


with tempfile.TemporaryDirectory() as folder, Lab(Path(folder), 1120, scale=1.5) as lab:
    lab.create("pictures.ipynb")
    lab.run("%load_ext nbdist\n%dist start -n 4")
    lab.run(SETUP)

    cell = lab.run(TRACED)
    canvas = cell.locator("canvas")
    for x in range(500, 800, 10):  # Along rank 3's lane, up to its next transfer.
        canvas.hover(position={"x": x, "y": 140})
        if cell.locator(".nbdist-tooltip").is_visible():
            break
    take(lab, "timeline.png", cell, cell)

    cell = lab.run(MISMATCH)
    take(lab, "diagnosis.png", cell, cell)

    dashboard, cell = lab.run("%dist status"), lab.begin(STRAGGLER)
    expect(dashboard).to_contain_text(re.compile(r"waited (up to )?([4-9]|\d\d)\."))
    dashboard.locator("summary").last.click()
    dashboard.evaluate("node => node.scrollIntoView({block: 'center'})")
    take(lab, "dashboard.png", dashboard, cell)
    lab.press_stop()
    lab.finish(cell)
