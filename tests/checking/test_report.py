"""What a report says and draws: in a notebook, under torchrun, and in the manual."""

import base64
import re
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch
from torch import nn

import nbdist
from tests.checking.catalogue import BUGS
from tests.checking.catalogue.models import plain_step
from tests.checking.ordinary import CASES

ROOT = Path(__file__).parents[2]
CPU = torch.device("cpu")
LAYOUTS = {
    "column_input_gradient_not_reduced": {
        "embed.weight": "[61, 32] replicated",
        "blocks.0.attn.qkv.weight": "[96, 32] dim 0 split in 2 by stripes",
        "blocks.0.mlp.up": "[8, 16, 64] dim 2 split in 2",
        "blocks.0.mlp.down.weight": "[32, 64] dim 1 split in 2",
        "loss": "the same on each rank",
    },
    "foreign_tokens_not_masked": {"embed.weight": "[61, 32] dim 0 split as 31+30"},
    "causal_mask_ignores_zigzag": {"blocks.0": "[8, 16, 32] dim 1 split in 2 by stripes"},
    "gradients_meet_wrong_micro_batch": {
        "blocks.1.norm1.weight": "[32] whole on rank 0",
        "blocks.2.norm1.weight": "[32] whole on rank 1",
        "blocks.3": "[8, 16, 32] dim 0 split in 2 on rank 1",
    },
    "averaged_over_all_ranks": {"blocks.0.mlp.down.weight": "[32, 64] dim 1 split in 2, 2 copies"},
    "tensor_parallel_peers_get_different_rows": {
        "blocks.0.mlp.down.weight": "[32, 64] dim 0 split in 2, dim 1 split in 2",
        "blocks.0.mlp.up": "[8, 64] dim 0 split in 2, dim 1 split in 2",
    },
}


def drawn(html):
    """The words in a report's picture, which must be well-formed."""
    for source in re.findall(r"data:image/svg\+xml;base64,([^\"]+)", html):
        ElementTree.fromstring(base64.b64decode(source))
    table = ElementTree.fromstring(re.search("<table.*</table>", html)[0])
    return [words.strip() for words in table.itertext()]


@pytest.mark.slow
@pytest.mark.parametrize("name", LAYOUTS)
def test_right_code_is_shown_its_layouts(ranks, name):
    def run():
        return nbdist.check(**BUGS[name].build(False, torch.float32, CPU))

    layouts = {row.name: row.layout for row in ranks(BUGS[name].ranks).call(run)[0].rows}
    assert {key: layouts[key] for key in LAYOUTS[name]} == LAYOUTS[name]


@pytest.mark.slow
def test_what_an_agreement_does_not_show_is_said(ranks):
    def run():
        given = CASES["torchs_zero_optimizer"](CPU)
        given["batch"] = nbdist.broadcast_object(given["batch"])
        given["optimizer"] = torch.optim.SGD([*given["model"].parameters()][1:], lr=0)
        return nbdist.check(**given)

    report = ranks(2).call(run)[0]
    for words in ("given the same batch", "does not hold `embed.weight`", "changes no weight"):
        assert report and words in str(report)


def test_alike_blocks_are_folded_and_names_stay_text():
    model = nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in range(40)))
    model.add_module("<img src=x>&", nn.Linear(8, 8))
    batch = torch.randn(16, 8), torch.arange(16) % 8
    report = nbdist.check(plain_step, model, batch)
    assert report and "1 to 39 (Sequential)" in str(report) and len(str(report).splitlines()) < 20
    assert "<img src=x>& (Linear)" in drawn(report.html()) and "<img src=x" not in report.html()

    def spoiled(own, batch):
        loss = plain_step(own, batch)
        own[20][0].bias.grad[0] = torch.nan
        return loss

    report = nbdist.check(spoiled, model, batch, reference_step=plain_step)
    assert report.place == "20.0.bias" and "is not finite on rank 0" in str(report)
    assert {"1 to 19 (Sequential)", "20 (Sequential)", "✕ not finite"} <= set(drawn(report.html()))


@pytest.mark.slow
def test_the_manuals_example_in_a_notebook(notebook):
    page = (ROOT / "docs/check.md").read_text()
    example, remedy = re.findall(r"```python\n(%%distributed.*?)```", page, re.DOTALL)[:2]
    notebook.ok("%dist start -n 2 --device cpu")
    [html] = notebook.ok(example).shown("text/html")[-1:]
    assert "forward ↓" in drawn(html)
    assert re.search(r"^✕ (.*)$", page, re.MULTILINE)[1].replace("'", "&#x27;") in html
    assert "compute what one process would" in notebook.ok(remedy).shown("text/html")[-1]
    notebook.ok("%dist stop")


@pytest.mark.slow
def test_under_torchrun(tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    torchrun += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command = [*torchrun, "-m", "tests.checking.launched", tmp_path]
    subprocess.run(command, check=True, timeout=100, cwd=ROOT)
    first, second = ((tmp_path / rank).read_text() for rank in "01")
    assert first == second and first.startswith("✓ The 2 ranks compute what one process would")
    assert "\n✕ The gradient of `blocks.1.norm2.weight`" in first
    assert "FSDP2 is holding gradients" in first and "given the same batch" in first


@pytest.mark.slow
def test_the_step_of_a_wrong_gradient_is_not_ticked(ranks):
    def run():
        return nbdist.check(
            **BUGS["column_input_gradient_not_reduced"].build(True, torch.float32, CPU)
        )

    rows = [row for row in ranks(2).call(run)[0].rows if row.backward]
    assert {row.backward.state for row in rows} == {"right", "wrong"}
    assert [row.step.state for row in rows] == [row.backward.state for row in rows]
