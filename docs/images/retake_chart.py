"""Retake chart.png: `python -m docs.images.retake_chart`, as for the other pictures."""

import re
import tempfile
from pathlib import Path

from playwright.sync_api import expect

from docs.images.retake import take
from tests.browser.lab import Lab

SETUP = """%%distributed --setup
import time
torch.manual_seed(0)
layers = torch.nn.Linear(16, 64), torch.nn.ReLU(), torch.nn.Linear(64, 16)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers))
opt = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
step = 0
torch.manual_seed(rank)
def next_batch():
    time.sleep(0.02)
    return torch.randn(16, 16)"""

JOB = """%%distributed --background
while step < 10_000:
    x = next_batch()
    loss = (model(x) - x).square().mean()
    opt.zero_grad(); loss.backward(); opt.step()
    step += 1
    nbdist.log(step=step, loss=loss, lr=opt.param_groups[0]["lr"])"""

with tempfile.TemporaryDirectory() as folder, Lab(Path(folder), 1000, 1200, scale=1.5) as lab:
    lab.create("chart.ipynb")
    lab.run("%load_ext nbdist\n%dist start -n 2")
    lab.run(SETUP)
    job = lab.run(JOB)
    expect(job).to_contain_text(re.compile(r"at step [2-9]\d\d"))
    lab.run("%dist snapshot model opt step")
    lab.run("%%distributed\nopt.param_groups[0]['lr'] = 1.0")
    expect(job).to_contain_text(re.compile(r"at step [4-9]\d\d"))
    lab.run("%dist restore")
    expect(job).to_contain_text("0.05 at step")
    expect(job).to_contain_text(re.compile(r"at step [6-9]\d\d"))
    job.get_by_label("log scale").check()
    lab.page.mouse.move(0, 0)
    take(lab, "chart.png", job, job)
