"""The graphical debugger in JupyterLab, with the mouse."""

import re

import pytest

pytest.importorskip("playwright")
pytest.importorskip("jupyterlab")

from playwright.sync_api import expect

from tests.display.lab import CHROMIUM, Lab
from tests.support.leaks import wait_until

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not CHROMIUM, reason="needs Chromium on PATH")]

CELL = """%%distributed
def loss_of(x):
    loss = x.square().sum()
    dist.all_reduce(loss)
    return loss

total = loss_of(torch.full((2,), rank + 1.0))
print(total.item())"""

CONTINUE = """async () => {
    if (document.querySelector(".jp-DebuggerCallstackFrame"))
        await jupyterapp.commands.execute("debugger:continue");
    await new Promise(done => setTimeout(done, 1000));
}"""


def pause_in_cell(lab):
    """Turn the debugger on, start the ranks, and stop them at the cell's third line."""
    lab.create("debugging.ipynb")
    lab.run("pass")  # By then JupyterLab has asked the kernel about its debugger.
    lab.page.get_by_title("Enable Debugger", exact=True).first.click()
    lab.page.locator("[data-jp-debugger=true]").wait_for()
    lab.run("%load_ext nbdist\n%dist start -n 2")
    cell = lab.type(CELL)
    line, gutter = cell.locator(".cm-line").nth(2), cell.locator(".cm-breakpoint-gutter").first
    gutter.click(position={"x": 5, "y": line.bounding_box()["y"] - gutter.bounding_box()["y"] + 8})
    lab.page.locator(".jp-DebuggerBreakpoint").wait_for()
    return lab.start(cell)


def test_a_breakpoint_steps_and_a_reload(tmp_path):
    def shows(*rows):
        expect(frames).to_have_text([re.compile(f"{name}.*:{line}$") for name, line in rows])

    def press(command):
        lab.page.locator(f'#jp-debugger-sidebar [data-command="debugger:{command}"]').click()

    with Lab(tmp_path, width=1400) as lab:
        cell = pause_in_cell(lab)
        frames = lab.page.locator(".jp-DebuggerCallstackFrame")
        variables = lab.page.locator(".jp-DebuggerVariables")
        zero, one = ([(f"rank {r}: loss_of", 3), (f"rank {r}: <module>", 7)] for r in (0, 1))
        shows(("ranks 0-1 together", 3), *zero, *one)
        expect(cell.locator(".jp-DebuggerEditor-highlight")).to_contain_text("x.square()")
        expect(variables).to_contain_text("tensor([1., 1.])")
        expect(cell).to_contain_text("ranks 0-1 paused at cell 3, line 3")
        expect(lab.page.locator(".nbdist-ranks .nbdist-paused:visible")).to_have_count(2)

        frames.nth(3).click()
        expect(variables).to_contain_text("tensor([2., 2.])")
        press("next")
        shows(("rank 1: loss_of", 4), one[1], ("ranks 0-1 together", 3), *zero)
        expect(variables).to_contain_text("tensor(8.)")
        press("next")
        shows(*zero)
        expect(cell).to_contain_text("rank 1 waiting in all_reduce")

        lab.save()
        lab.reload()
        shows(*zero)
        step = lab.page.locator('#jp-debugger-sidebar [data-command="debugger:next"]')
        expect(step).to_have_attribute("aria-disabled", "false")
        # JupyterLab restores its debugger several times as it loads, and may drop a click then.
        wait_until(lambda: lab.page.evaluate(CONTINUE) or "10.0" in cell.inner_text(), 60)
        expect(lab.finish(cell)).to_contain_text("10.0")
        expect(frames).to_have_count(0)
        assert (lab.outside, lab.errors) == ([], [])
