"""Snapshots on disk."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from nbdist.ranksets import BadOption
from tests.long_runs.conftest import CPU_AND_GPU
from tests.long_runs.support import NAMES, TRAIN, set_up
from tests.support.leaks import wait_until

SAMPLE = Path(__file__).parents[1] / "released" / "snapshot-1"
PLAIN_TORCH = """
import hashlib, sys, torch, torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
model = nn.Sequential(nn.Linear(6, 7), nn.Tanh(), nn.Dropout(0.2), nn.Linear(7, 3))
opt = torch.optim.AdamW(model.parameters())
schedule = torch.optim.lr_scheduler.ExponentialLR(opt, 0.5)
state = dict(zip(["model", "opt"], get_state_dict(model, opt)))
state.update(schedule=schedule.state_dict(), step=0)
dcp.load(state, checkpoint_id=sys.argv[1])
set_state_dict(model, opt, model_state_dict=state["model"], optim_state_dict=state["opt"])
moments = [opt.state[p][k] for p in model.parameters() for k in ("exp_avg", "exp_avg_sq", "step")]
data = b"".join(t.detach().numpy().tobytes() for t in [*model.parameters(), *moments])
print((hashlib.sha1(data).hexdigest(), [opt.param_groups[0]["lr"]], state["step"]))
dcp_to_torch_save(sys.argv[1], sys.argv[2])
assert torch.equal(torch.load(sys.argv[2])["model"]["0.weight"], model[0].weight)
assert state["schedule"]["gamma"] == 0.999 and "nbdist" not in sys.modules
"""


@pytest.mark.slow
@CPU_AND_GPU
@pytest.mark.long_if(when=lambda options: options == "gpu")
def test_a_folder_serves_a_new_cluster_and_plain_torch(start, tmp_path):
    folder = tmp_path / "my run's $folder"
    first = start()
    first.run(set_up("fsdp") + "mine = torch.full((rank + 1,), rank, device=device)", setup=True)
    for _ in range(2):
        first.train(2)
        first.snapshot([*NAMES, "mine"], folder=folder)
    kept = first.state()
    first.train(3)
    expected = first.state()
    first.session.stop()
    assert len([*folder.glob("snapshot-*")]) == 2

    command = [sys.executable, "-W", "ignore", "-c", PLAIN_TORCH, folder, tmp_path / "whole.pt"]
    loaded = subprocess.run(command, capture_output=True, text=True, timeout=100)
    assert loaded.stdout.strip() == str(kept[0]), loaded.stderr

    second = start()
    second.run("step = 0")
    with pytest.raises(BadOption, match=r"another run's snapshot.*%dist restore --dir '"):
        second.snapshot(["step"], folder=folder)
    assert "Replayed set-up cell" in second.restore(folder)
    assert second.value("mine.tolist()") == [[0], [1, 1]]
    second.train(3)
    assert second.state() == expected
    second.snapshot(folder=folder)
    assert "resharded from 2 ranks to 3" in second.restart(folder, n=3)
    assert second.state() == expected[:1] * 3


@pytest.mark.slow
def test_the_kept_sample_of_format_1_opens_whole(start):
    ranks = start()
    ranks.restore(SAMPLE)
    assert json.loads(next(SAMPLE.glob("*/nbdist.json")).read_text())["version"] == 1
    assert ranks.value("model.weight.full_tensor().tolist()") == [[[0, 1], [2, 3], [4, 5]]] * 2
    assert (
        ranks.value("opt.state[model.bias]['momentum_buffer'].full_tensor().tolist()")[0] == [1] * 3
    )
    assert ranks.value("step, mine.tolist(), opt.param_groups[0]['lr']") == [
        (7, [0], 0),
        (7, [1], 0),
    ]
    seeded = "torch.equal(torch.get_rng_state(), torch.manual_seed(40 + rank).get_state())"
    assert ranks.value(seeded) == [True, True]


@pytest.mark.slow
def test_the_kept_sample_of_format_2_opens_whole_and_its_cell_goes_on(start):
    ranks, sample = start(), SAMPLE.with_name("snapshot-2")
    assert json.loads(next(sample.glob("*/nbdist.json")).read_text())["version"] == 2
    ranks.restore(sample)
    assert ranks.value("model.module.weight.tolist(), seen") == [([[-3.0]], [0, 1, 2])] * 2
    if (sys.version_info[:2], torch.__version__.partition("+")[0]) != ((3, 11), "2.13.0"):
        with pytest.raises(BadOption, match=r"It was taken with .* Install that one"):
            ranks.cluster.resume(sample)
        return
    ranks.cluster.resume(sample)
    assert ranks.value("model.module.weight.tolist(), seen") == [([[-6.0]], [0, 1, 2] * 2)] * 2
    assert (
        ranks.value("rows[0] is first, first[0].tolist(), rows[-1]") == [(True, [1, 1], 1023)] * 2
    )


def test_replicas_are_written_once(two, tmp_path):
    two.run("big = torch.ones(2**18)")
    two.snapshot(["big"], folder=tmp_path)
    two.until_written()
    assert 2**20 < sum(file.stat().st_size for file in tmp_path.glob("*/*")) < 1.2 * 2**20


def flip(file):
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 1
    file.write_bytes(data)


def edit(file, old, new):
    file.write_text(file.read_text().replace(old, new))


DAMAGE = [
    ("*/__1_0.distcp", flip, r"damaged: snapshot-.*__1_0.distcp is not as it was written"),
    ("*/__0_0.distcp", Path.unlink, "damaged: .*__0_0.distcp cannot be read"),
    ("*/rank1.index", flip, "damaged: .*rank1.index"),
    (
        "*/nbdist.json",
        lambda file: edit(file, '"ranks": 2', '"ranks": 3'),
        "damaged: .*nbdist.json",
    ),
    ("*/nbdist.json", lambda file: edit(file, '"version": 2', '"version": 3'), "newer nbdist"),
    (".metadata", lambda file: file.write_bytes(file.read_bytes()[:99]), "damaged: .metadata"),
    (".metadata", Path.unlink, "half written"),
    (".metadata", lambda file: shutil.rmtree(file.parent), "There is no folder"),
]


def test_a_damaged_folder_is_named_and_changes_nothing(two, tmp_path):
    two.run(set_up("fsdp"))
    two.train(1)
    two.snapshot(folder=tmp_path / "good")
    two.until_written()
    two.train(1)
    live = two.state()
    for number, (pattern, damage, message) in enumerate(DAMAGE):
        copy = shutil.copytree(tmp_path / "good", tmp_path / str(number))
        damage(next(copy.glob(pattern)))
        for attempt in (two.restore, two.restart):
            with pytest.raises(BadOption, match=message):
                attempt(copy)
    with pytest.raises(BadOption, match="holds no snapshot"):
        two.restore(tmp_path)
    assert two.state() == live


def test_someone_elses_files_are_not_replaced(two, tmp_path):
    two.run("import torch.distributed.checkpoint as dcp; x = torch.ones(2)")
    two.run(f"dcp.save({{'x': x}}, checkpoint_id={str(tmp_path)!r});")
    with pytest.raises(BadOption, match="holds a checkpoint already"):
        two.snapshot(["x"], folder=tmp_path)
    with pytest.raises(BadOption, match=r"did not write\. Load it in a cell"):
        two.restore(tmp_path)
    with pytest.raises(BadOption, match="cannot be made a folder"):
        two.snapshot(["x"], folder=tmp_path / ".metadata")
    two.run("x = x[:1].expand(2**50)")
    with pytest.raises(BadOption, match="too little disk"):
        two.snapshot(["x"], folder=tmp_path / "new")
    with pytest.raises(BadOption, match="every host has mounted"):
        two.snapshot(["x"], folder="s3://bucket/run")


def test_a_write_that_fails_is_reported_and_leaves_the_last(two, tmp_path):
    two.run("import resource; x = torch.full((2**18,), -2.0)")
    for _ in range(2):  # So that memory has room for both.
        two.run("x += 1")
        two.snapshot(["x"], folder=tmp_path)
    two.until_written()
    limit = "resource.setrlimit(resource.RLIMIT_FSIZE, ({}, resource.RLIM_INFINITY))"
    two.run(f"x += 1; {limit.format(2**19)}")
    try:
        two.snapshot(["x"], folder=tmp_path)
        two.until_written()
        assert "which keeps what it had. On rank 0: File too large" in two.run("pass").text
    finally:
        two.run(limit.format("resource.RLIM_INFINITY"))
    two.restore(tmp_path)
    assert two.value("x.sum().item()") == [0, 0]
    two.restore()
    assert two.value("x.sum().item()") == [2**18] * 2


@pytest.mark.slow
def test_a_death_in_the_middle_of_a_write_leaves_the_last(start, tmp_path):
    ranks = start()
    ranks.run("import os; x = torch.full((4,), rank)", setup=True)
    ranks.snapshot(["x"], folder=tmp_path)
    ranks.until_written()
    ranks.run("x += 10\nif rank: os.fsync = lambda _: os._exit(1)")
    ranks.snapshot(["x"], folder=tmp_path)
    wait_until(lambda: ranks.happened("snapshot", "not written"))
    ranks.restore(tmp_path)
    assert ranks.value("x.tolist()") == [[0] * 4, [1] * 4]


def test_a_run_that_is_being_written_ends_with_its_last_state(two, tmp_path):
    two.run(set_up("ddp", limit=5))
    two.snapshot(every=3600, folder=tmp_path)
    two.background(TRAIN).wait(60)
    final = two.state()
    two.train(1)
    two.restore(tmp_path)
    assert two.state() == final
