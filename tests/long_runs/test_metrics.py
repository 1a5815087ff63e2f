"""What `nbdist.log` takes, and how it arrives."""

import math
import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import nbdist
from nbdist.protocol.thinning import extremes
from tests.gpu.support import needs_gpu
from tests.long_runs.conftest import CPU_AND_GPU


def since(driver, before):
    return driver.cluster.metrics()[before:]


@CPU_AND_GPU
def test_numbers_and_tensors_arrive_with_no_collective(two):
    before, calls = len(two.cluster.metrics()), [rank.calls for rank in two.cluster.status()]
    two.run("""
import numpy as np
w = torch.ones(1, device=device, requires_grad=True)
for step in range(2):
    half = torch.tensor([[0.5]], dtype=torch.bfloat16, device=device)
    nbdist.log(step, loss=(w * rank).sum() + step, half=half, flag=True, small=np.float32(2))
if rank: nbdist.log(step=np.int64(2), loss=w.sum() * torch.nan)
""")
    *rows, last = sorted(since(two, before), key=lambda row: (row["step"], row["rank"]))
    assert all(row.pop("time") > 0 and row.pop("run_name") for row in rows)
    same = {"half": 0.5, "flag": 1, "small": 2}
    assert rows == [{"rank": r, "step": s, "loss": r + s, **same} for s in (0, 1) for r in (0, 1)]
    assert (last["rank"], last["step"], math.isnan(last["loss"])) == (1, 2, True)
    assert [rank.calls for rank in two.cluster.status()] == calls


@pytest.mark.parametrize("options", [pytest.param("gpu", marks=needs_gpu)], indirect=True)
def test_it_does_not_wait_for_the_gpu(two):
    """Rank 0's stream stands in an all_reduce until rank 1 hears that `log` has returned."""
    before = len(two.cluster.metrics())
    two.run("""
x = torch.ones(1, dtype=torch.float64, device=device)
dist.all_reduce(x); nbdist.log(step=0, x=x); torch.cuda.synchronize()
store = dist.distributed_c10d._get_default_store()
if rank: store.wait(["logged"])
dist.all_reduce(x)
nbdist.log(step=1, x=x)
store.set("logged", "yes")
""")
    assert sorted(row["x"] for row in since(two, before)) == [2, 2, 4, 4]


def test_without_a_step_it_counts_and_a_restore_sets_the_count_back(two):
    before = len(two.cluster.metrics())
    two.run("x = 0; nbdist.log(step=10, a=1)")
    two.snapshot(["x"])
    for _ in range(2):
        two.run("nbdist.log(b=1); nbdist.log(a=2); nbdist.log(a=3, b=2)", [0])
        two.restore()
    assert [row["step"] for row in since(two, before) if not row["rank"]] == [10, *[10, 11, 12] * 2]


@pytest.mark.slow
def test_it_works_in_compiled_code_and_a_visit_can_compile(two):
    before = len(two.cluster.metrics())
    job = two.background("""
@torch.compile(backend="eager")
def step(x):
    nbdist.log(y=x.sum() + 1)
    nbdist.safe_point()
going = True
while going: step(torch.ones(2))
""")
    graphs = "seen = []; torch.compile(lambda x: x + 1, backend=lambda g, _: seen.append(g) or g)"
    two.run(f"{graphs}(torch.ones(1)); going = False", timeout=100)
    job.wait(60)
    assert two.value("len(seen)") == [1, 1]
    assert {row["y"] for row in since(two, before)} == {3}


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"loss": "0.5"}, "`loss` is a str"),
        ({"ok": 1.0, "acc": None}, "`acc` is a NoneType"),
        ({"w": torch.ones(2, 3)}, r"`w` is a torch.float32 tensor of shape \[2, 3\]"),
        ({"z": 1j}, "`z` is a complex"),
        ({"v": np.ones(2)}, "`v` is a ndarray"),
        ({"time": 1.0}, "records `time` by itself"),
        ({"step": 1.5}, "whole number for `step`, not 1.5"),
    ],
)
def test_anything_else_is_refused_by_its_key(values, message):
    with pytest.raises(TypeError, match=message):
        nbdist.log(**values)


def test_too_many_names_are_refused(ranks):
    with pytest.raises(nbdist.RankError, match="256 names, and `loss256` is one more"):
        ranks(2, fresh=True).run("for i in range(300): nbdist.log(**{f'loss{i}': 1})")
    ranks(2, fresh=True)


def test_a_script_prints_the_first_and_the_last():
    code = "import nbdist\nfor i in range(99): nbdist.log(step=i, loss=i / 2); nbdist.safe_point()"
    printed = [
        subprocess.check_output([sys.executable, "-c", code], env=os.environ | {"RANK": rank})
        for rank in "01"
    ]
    assert printed == [b"step 0  loss 0\nstep 98  loss 49\n", b""]


def test_a_script_says_where_a_run_begins():
    code = """import nbdist
for name in ("a", None):
    nbdist.new_run(name)
    for i in range(3): nbdist.log(step=i, loss=i)"""
    printed = subprocess.check_output([sys.executable, "-c", code], text=True).splitlines()
    steps = ["step 0  loss 0", "step 2  loss 2"]
    assert printed == ["New run: a", *steps, "New run", *steps]


@pytest.mark.parametrize("name", [0.1, "", " ", "a\nb", "x" * 201])
def test_a_runs_name_is_a_line_of_text(name):
    with pytest.raises((TypeError, ValueError), match=r"nbdist\.new_run .*\. Give "):
        nbdist.new_run(name)


@given(st.lists(st.tuples(st.integers(0, 3), st.floats()), max_size=40))
def test_thinning_keeps_each_groups_extremes_and_a_bad_value(points):
    groups, values = np.array([g for g, _ in points], int), np.array([v for _, v in points], float)
    kept = extremes(values, groups)
    for group in set(groups):
        every, some = values[groups == group], values[kept][groups[kept] == group]
        assert len(some) <= 3
        assert np.isfinite(some).all() == np.isfinite(every).all()
        for pick in (min, max):
            assert pick(some[np.isfinite(some)], default=0) == pick(
                every[np.isfinite(every)], default=0
            )
