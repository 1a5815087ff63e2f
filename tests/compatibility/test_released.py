"""What users made with the first release still works. released/ holds files as it wrote them."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

SAMPLES = Path(__file__).parents[1] / "released"


@pytest.mark.slow
def test_an_exported_script_runs(tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    alone = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    subprocess.run(
        [*torchrun, *alone, SAMPLES / "lesson.py"], cwd=tmp_path, check=True, timeout=100
    )
    assert json.loads((tmp_path / "results.json").read_text())[1:7] == [
        [["first", 2], ["second", 2]],
        [[True, "Two\n  lines", "it is", rank] for rank in "01"],
        [0, 1, 2, 3, 4],
        "zero",
        ["notebook"],
        "the notebook's",
    ]


def test_a_model_that_was_saved_with_its_groups_loads(ranks):
    cluster = ranks(2, fresh=True)
    cluster.run(f"""pair = dist.new_group([0, 1])
model = torch.load({str(SAMPLES / "model.pt")!r}, weights_only=False)
assert model.world is dist.group.WORLD and model.pair is pair
y = model(torch.ones(2)).detach()
dist.all_reduce(y, group=model.pair)
dist.destroy_process_group(pair)""")
    assert [y.item() for y in cluster.pull("y")] == [-0.5, -0.5]
