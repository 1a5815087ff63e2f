"""What `%dist memory` says of peaks and purposes, against sizes worked out by hand."""

import re

import pytest

from nbdist.client.views.show import memory
from nbdist.errors import RankError
from nbdist.protocol.summaries import Holdings, Peak, Split

pytestmark = pytest.mark.slow

MIB = 2**20
WEIGHTS = 4 * (256 * 512 + 512 * 256)
INPUT, HIDDEN, LOSS = 4 * 32 * 256, 4 * 32 * 512, 4
NET = """
import gc; gc.collect()
linear = lambda *sizes: nn.Linear(*sizes, bias=False, device=device)
model = nn.Sequential(linear(256, 512), nn.ReLU(), linear(512, 256))
x = torch.ones(32, 256, device=device)
"""
ADAM = "opt = torch.optim.Adam(model.parameters(), foreach=False)\n"
SHARD = "fully_shard(model, mesh=init_device_mesh(device.type, (4,)))\n"


def steps(found):
    """Adam counts each weight's steps in four bytes, which stay on the CPU."""
    return 2 * 4 if found.allocated is None else 0


@pytest.fixture
def four(four):
    four.free()
    return four


@pytest.mark.parametrize("wrap", ["", "model = DDP(model)\n"], ids=["plain", "DDP"])
def test_each_stage_of_a_step(four, wrap):
    four.run(NET + wrap + ADAM)
    assert four.memory().split[:4] == (WEIGHTS, 0, 0, 0)
    four.run("loss = model(x).sum()")  # ReLU's output is saved once. The input is a variable.
    assert four.memory().split[:4] == (WEIGHTS, 0, 0, HIDDEN + LOSS)
    four.run("loss.backward(); opt.step(); del loss")
    found = four.memory()
    assert found.split[:4] == (WEIGHTS, WEIGHTS, 2 * WEIGHTS + steps(found), 0)
    assert found.buckets == (WEIGHTS if wrap else 0)
    assert found.split.rest >= INPUT + found.buckets
    assert sum(found.split) == (found.allocated or found.by_device["cpu"])
    text = memory.document({0: found}).text()
    assert re.search(r"^Gradients +1 MiB +0\nOptimiser state +2 MiB", text, re.MULTILINE)
    assert ("DDP's second copy of the gradients, 1 MiB" in text) == bool(wrap)


def test_gradients_that_are_views_of_buckets_count_once(four):
    four.run(f"{NET}model = DDP(model, gradient_as_bucket_view=True)\nmodel(x).sum().backward()")
    found = four.memory()
    assert (found.split.gradients, found.buckets) == (WEIGHTS, 0)


def test_a_sharded_model_counts_its_shards_and_what_it_has_gathered(four):
    four.run(f"{NET}{SHARD}{ADAM}loss = model(x).sum()")
    split = four.memory().split  # The root stays gathered until its backward pass.
    assert split[:3] == (WEIGHTS // 4 + WEIGHTS, 0, 0)
    assert split.activations == HIDDEN + LOSS
    four.run("loss.backward(); opt.step(); del loss")
    found = four.memory(rank=3)
    assert found.split[:4] == (WEIGHTS // 4, WEIGHTS // 4, WEIGHTS // 2 + steps(found), 0)


def test_autocasts_copies_are_activations(four):
    four.run(
        f"{NET}with torch.autocast(device.type, torch.bfloat16): loss = model(x).float().sum()"
    )
    # The first weight's copy is not saved, since the input needs no gradient.
    halves = (INPUT + HIDDEN + WEIGHTS // 2) // 2
    assert four.memory().split[:4] == (WEIGHTS, 0, 0, halves + LOSS)


def test_frozen_and_hand_made_weights_are_parameters_and_a_data_set_is_no_activation(four):
    four.run(f"""{NET}model.requires_grad_(False)
w = torch.ones(256, 256, device=device, requires_grad=True)
data = torch.ones(4096, 256, device=device)
loss = (data[:32] @ w).sum()""")
    assert four.memory().split[:4] == (WEIGHTS + 4 * 256 * 256, 0, 0, LOSS)


def peak_over(found):
    """Give how far the peak lies above what the rank holds now, in MiB."""
    if found.allocated is None:
        return (found.peak.process - found.process) / MIB
    return (found.peak.gpu - found.allocated) / MIB


def test_a_peak_is_the_last_cells_even_if_it_failed(four):
    four.run("torch.ones(2**25, device=device).shape", ranks=0)
    first = four.memory()
    assert peak_over(first) == pytest.approx(128, abs=12)
    with pytest.raises(RankError):
        four.run("torch.ones(2**24, device=device).shape[5]", ranks=0)
    four.pull("n=torch.ones(2**25, device=device).numel()")  # It is no cell.
    second = four.memory()
    assert peak_over(second) == pytest.approx(64, abs=12)
    assert second.peak.cell == first.peak.cell + 1 == four.memory(rank=1).peak.cell + 2


def test_the_users_own_peaks_are_not_disturbed(four):
    four.run("""import resource
def peaks():
    if device.type == "cpu":
        return [resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024]
    stats = torch.cuda.memory_stats()
    return [torch.cuda.max_memory_allocated(), torch.accelerator.max_memory_allocated(),
            stats["requested_bytes.large_pool.peak"], stats["active_bytes.all.peak"]]
torch.ones(2**25, device=device)
before = peaks()""")
    four.run("dist.barrier()", trace=True)
    assert peak_over(four.memory()) < 32
    four.run("assert all(now >= was > 2**27 - 1 for now, was in zip(peaks(), before))")
    if four.memory().allocated is None:
        return
    four.run("""assert peaks() == before
torch.ones(2**24, device=device)
torch.cuda.reset_peak_memory_stats()
before = torch.cuda.memory_allocated()
torch.ones(2**20, device=device);""")
    assert peak_over(four.memory()) == pytest.approx(64, abs=2)
    four.run("assert 2**22 <= torch.cuda.max_memory_allocated() - before < 2**23")


def test_a_halted_rank_gives_its_frames_memory_and_its_cells_peak_so_far(four):
    four.run(f"{NET}model = DDP(model)\n{ADAM}model(x).sum().backward(); opt.step()")
    job = four.cluster.submit("""def train():
    torch.ones(2**24, device=device)
    while True:
        loss = model(x).sum()
        nbdist.safe_point()
        loss.backward(); opt.step()
train()""")
    try:
        four.run("assert torch.ones(2**26, device=device).numel()", ranks=0)
        found = four.memory()
    finally:
        job.cancel()
    assert found.split[:4] == (WEIGHTS, WEIGHTS, 2 * WEIGHTS + steps(found), HIDDEN + LOSS)
    assert found.peak.halted and 32 < peak_over(found) < 96
    assert f"Peak in cell {found.peak.cell} so far" in memory.document({0: found}).text()
    assert not four.memory().peak.halted


def test_arrays_are_named_and_counted_once(four, tmp_path):
    four.run(f"""import numpy as np
table = {{"rows": np.ones(2**20)[::2]}}
part = torch.from_numpy(table["rows"].base[8:])
view = torch.ones(2**20).numpy()
repeated = np.broadcast_to(np.ones(1), (2**30,))
mapped = np.memmap({str(tmp_path)!r} + f"/{{rank}}", mode="w+", shape=2**25)""")
    found = four.memory()
    large = {held.path: held.nbytes for held in found.largest if held.nbytes >= 2 * MIB}
    assert large == {"table['rows']": 8 * MIB, "view": 4 * MIB}
    assert found.largest[0].detail == "float64[524288] in NumPy, a view of more"


def test_a_graphs_alike_tensors_share_a_row(four):
    four.run(
        "y = torch.ones(2**20, device=device, requires_grad=True).sin().sin().sin().sin().sum()"
    )
    saved = [held for held in four.memory().largest if "saved for backward" in held.path]
    assert [held.nbytes for held in saved] == [4 * MIB] and saved[0].detail.endswith(", 4 of them")


def test_many_unlike_ranks_make_a_short_table_that_has_the_highest_peak():
    found = {
        rank: Holdings([], [], 0, {}, 0, MIB, split=Split(2**rank), peak=Peak(7, 2**rank, None))
        for rank in range(32)
    }
    text = memory.document(found | {0: Holdings([], [], 0, {}, 0, MIB)}).text()
    assert re.search(r"^31 +0 B +1 MiB +2 GiB +cell 7$", text, re.MULTILINE)
    assert re.search(r"^Parameters +0 B to 256 MiB +0-28$", text, re.MULTILINE)
    assert len(text.splitlines()) < 25
