"""A step's phases on the timeline: worked out from made-up traces, and marked on real ranks."""

import re
from dataclasses import replace
from xml.etree import ElementTree

import pytest
import torch

from nbdist.client.observer import Observer
from nbdist.client.views.timeline import chrome, picture, steps, summary
from nbdist.client.views.timeline.analysis import analyse
from nbdist.protocol.reports import Mark
from tests.display import samples
from tests.gpu.support import needs_gpu, on_nccl

SETUP = """
import time
from torch import nn
from torch.profiler import record_function
from torch.utils.checkpoint import checkpoint
net = nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 4)).to(device)
model = nn.parallel.DistributedDataParallel(net)
opt = torch.optim.SGD(model.parameters())
x = torch.ones(2, 4, device=device)
"""


def training(count=3, name="load"):
    """Steps of 10 s. Rank 1 loads for 4 s and rank 0 for 1 s, so it waits 3 s in backward."""

    def marks(at, load):
        edges = [at, at + load, at + load + 1, at + 9, at + 10]
        names = [name, "forward", "backward", "optimiser"]
        return [Mark(each, not i, 0, *edges[i : i + 2]) for i, each in enumerate(names)]

    starts = range(0, 10 * count, 10)
    lanes = [[samples.span(at + load + 4, at + 9, at + 1) for at in starts] for load in (1, 4)]
    return [
        replace(trace, marks=[mark for at in starts for mark in marks(at, load)])
        for trace, load in zip(samples.traces(lanes, 10 * count + 50), (1, 4), strict=True)
    ]


def test_a_step_is_divided_and_the_waiting_is_explained():
    found = steps.of(analyse(training()))
    assert summary.step_sentences(found) == (
        "3 steps took on average 10.0 s: 75% compute, 10% communication and 15% waiting, mostly "
        "for rank 1. Rank 1 spends 3.0 s more than the others in “load”."
    )
    assert summary.step_table(found).rows == [
        ["“load”", "2.5 s", "25%", "2.5 s", "—", "—", "rank 1, +3.0 s"],
        ["forward", "1.0 s", "10%", "1.0 s", "—", "—", ""],
        ["backward", "5.5 s", "55%", "3.0 s", "1.0 s", "1.5 s", ""],
        ["optimiser", "1.0 s", "10%", "1.0 s", "—", "—", ""],
    ]


@pytest.mark.parametrize(
    "extra",
    [
        [Mark("optimiser", False, 1, at + 9.2, at + 9.8) for at in (0, 10, 20)],
        [Mark("the whole loop", True, 0, 0, 70)],
        [Mark("forward", False, 0, 40, 50)],
    ],
)
def test_what_is_no_step_is_not_counted(extra):
    traces = [replace(trace, marks=[*trace.marks, *extra]) for trace in training()]
    assert steps.of(analyse(traces)) == steps.of(analyse(training()))


def test_a_step_whose_beginning_was_dropped_is_left_out():
    traces = [replace(trace, marks=trace.marks[2:], marks_dropped=2) for trace in training()]
    timeline = analyse(traces)
    found = steps.of(timeline)
    assert (found.count, sum(found.time)) == (2, 10)
    assert "2 earlier marks not kept" in summary.extent(timeline, None)


def test_a_ranges_name_stays_text_and_the_picture_stays_small():
    timeline = analyse([replace(trace, end=10) for trace in training(1, "<b>&\0")])
    assert "<b>& " in "".join(ElementTree.fromstring(picture.lanes(timeline)).itertext())
    assert "<b>&" not in picture.Picture(timeline, 1).html()
    assert "<b>&\0" in {event["name"] for event in chrome.events(timeline)}
    timeline = analyse(training(2000))
    assert len(picture.Picture(timeline, 1).html()) < 30_000


def traced(cluster, code):
    cluster._session.run_cell(code, range(2), Observer(), trace=True)
    return analyse(cluster._session.traces())


def names(timeline):
    return [" " * mark.depth + mark.name for mark in timeline.lanes[0].marks]


@pytest.mark.parametrize("device", ["cpu", pytest.param("gpu", marks=needs_gpu)])
def test_real_phases_and_ranges_are_marked(ranks, device):
    cluster = ranks(2, **on_nccl(2)) if device == "gpu" else ranks(2)
    cluster.run(f"{SETUP}model(x).sum().backward(); opt.step(); dist.barrier()")
    timeline = traced(
        cluster,
        """@record_function("load")
def load():
    time.sleep(0.5 * rank)
    return next(iter(torch.utils.data.DataLoader([0])))
for _ in range(2):
    with record_function("step"):
        load()
        checkpoint(net, model(x), use_reentrant=False).sum().backward()
        opt.step()""",
    )
    step = ["step", " load", "  data loading", " forward", " forward", " backward", " optimiser"]
    assert names(timeline) == step * 2
    assert re.fullmatch(
        r"2 steps took .* mostly for rank 1. Rank 1 spends \d+ ms more than the others in “load”.",
        summary.step_sentences(steps.of(timeline)),
    )
    assert summary.diagrams(timeline) == []


def test_tracing_leaves_torch_as_it_was_even_after_an_error(ranks):
    cluster = ranks(2)
    patched = "nn.Module.__call__, torch.autograd._engine_run_backward, record_function.__enter__"
    cluster.run(f"{SETUP}before = {patched}")
    with pytest.raises(Exception, match="cannot be multiplied") as raised:
        traced(cluster, "net(torch.ones(3))")
    assert "marks.py" not in str(raised.value)
    assert names(analyse(cluster._session.traces())) == ["forward"]
    cluster.run(f"assert before == ({patched})")


@pytest.mark.slow
def test_tracing_makes_nothing_compile_again(ranks):
    cluster = ranks(2, fresh=True)
    compiled = """
graphs = []
def backend(graph, inputs):
    graphs.append(graph)
    return graph.forward
def function(x):
    with record_function("inside"):
        return net(x).sin()
both = [torch.compile(each, backend=backend, fullgraph=True) for each in (net, function)]
"""
    run = "for each in both: each(x).sum().backward()\nassert len(graphs) == 2, len(graphs)"
    assert names(traced(cluster, SETUP + compiled + run)) == ["forward", "backward", "backward"]
    cluster.run(run)
    cluster.run(f"torch.compiler.reset(){compiled}{run}")
    traced(cluster, run)
    cluster.run("assert torch._dynamo.utils.unpatched_nn_module_call is nn.Module.__call__")


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
def test_a_range_can_be_scripted_during_a_trace(ranks):
    cluster = ranks(2, fresh=True)
    code = """@torch.jit.script
def twice(x):
    with torch.autograd.profiler.record_function("scripted"):
        return 2 * x
assert twice(torch.ones(())) == 2"""
    assert names(traced(cluster, code)) == []


@pytest.mark.parametrize("count", [1, 3])
def test_a_step_begins_where_the_last_ended_or_with_the_cell(count):
    traces = [replace(t, marks=[m for m in t.marks if not m.own]) for t in training(count)]
    found = steps.of(analyse(traces))
    assert sum(found.time) == 10 and not summary.slow_start(found)
    assert summary.step_sentences(found).endswith("3.0 s more than the others in other code.")
    assert summary.step_table(found).rows[-1][:3] == ["other code", "2.5 s", "25%"]


def test_set_up_before_the_first_step_is_pointed_out():
    found = steps.of(analyse([replace(trace, start=-30) for trace in training()]))
    assert summary.slow_start(found) == (
        "The first step took 40.0 s, from the cell's start, and later ones on average 10.0 s."
    )


def test_a_sleep_before_the_first_forward_pass_is_part_of_the_step(ranks):
    cluster = ranks(2)
    cluster.run(SETUP)
    step = "dist.barrier(); time.sleep(rank); model(x).sum().backward(); opt.step()"
    found = steps.of(traced(cluster, step))
    assert sum(found.time) >= 1
    assert "more than the others in other code" in summary.step_sentences(found)
