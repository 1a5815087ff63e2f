"""The timeline's lane of memory: from made-up readings, and on real ranks."""

from dataclasses import replace
from xml.etree import ElementTree

import pytest

from nbdist.client.views.timeline import chrome, memory, picture
from nbdist.client.views.timeline.analysis import analyse
from nbdist.protocol.reports import MemorySample
from nbdist.rank.inspect.memory_log import MemoryLog
from tests.display import samples
from tests.display.test_steps import traced, training
from tests.gpu.support import needs_gpu, on_nccl

MIB = 2**20


def one_step(*readings):
    """Rank 1 loads until 4 s, goes forward until 5 s, and backward until 9 s."""
    own = [MemorySample(time, held * MIB, most * MIB) for time, held, most in readings]
    flat = [MemorySample(time, 100 * MIB, 100 * MIB) for time in (0, 10)]
    return analyse(
        [
            replace(trace, end=10, memory=each, memory_kind="GPU memory")
            for trace, each in zip(training(1), (flat, own), strict=True)
        ]
    )


def test_the_peak_is_in_the_sentence_the_text_the_picture_and_the_trace():
    timeline = one_step((0, 100, 100), (4, 100, 100), (5, 140, 140), (9, 100, 170), (10, 100, 100))
    text = picture.Picture(timeline, 1).text()
    assert "GPU memory peaks at 170 MiB on rank 1, in backward: 70 MiB above its lowest." in text
    assert f"memory |{'▁' * 48}| +0 B, to 100 MiB" in text
    assert f"memory |{'▁' * 19}▂▃▃▄▅{'█' * 20}▁▁▁▁| +70 MiB, to 170 MiB" in text
    assert "+70 MiB" in "".join(ElementTree.fromstring(picture.lanes(timeline)).itertext())
    counters = {
        (event["name"], event["ts"] / 1e6): event["args"]["bytes"] // MIB
        for event in chrome.events(timeline)
        if (event["ph"], event["pid"]) == ("C", 2)
    }
    assert (counters["GPU memory", 5], counters["GPU memory, peak", 5]) == (140, 170)
    assert counters["GPU memory, peak", 9] == 100


def test_no_phase_is_blamed_for_a_peak_between_distant_readings():
    curves = memory.curves(one_step((0, 100, 100), (9, 100, 170)))
    assert memory.sentence(curves).startswith("GPU memory peaks at 170 MiB on rank 1: ")


def test_a_cell_of_small_calls_has_no_lanes():
    (trace,) = samples.traces([[samples.span(1, 2, 1)]], 10)
    readings = [MemorySample(time, MIB + time, MIB + time) for time in (0, 10)]
    assert "memory" not in picture.Picture(analyse([replace(trace, memory=readings)]), 1).text()


def test_readings_beyond_the_end_stay_within_the_scale():
    late = (11, 140, 140), (11, 100, 100)
    text = picture.Picture(one_step((0, 100, 100), (10, 100, 100), *late), 1).text()
    assert f"memory |{'▁' * 47}█| +40 MiB, to 140 MiB" in text


def test_a_full_log_keeps_its_peak():
    levels = iter([0, 0, 0, 0, 99, *[1] * 1000])
    log = MemoryLog(8, lambda: (level := next(levels), level))
    log.start()
    for _ in range(200):
        log.sample()
    log.stop()
    kept = list(log.read(float, 0))
    assert len(kept) < 8 and max(sample.most for sample in kept) == 99


@pytest.mark.parametrize("device", ["cpu", pytest.param("gpu", marks=needs_gpu)])
def test_real_memory_rises_in_forward_and_falls_in_backward(ranks, device):
    cluster = ranks(2, **on_nccl(2)) if device == "gpu" else ranks(2)
    step = "model(x).sum().backward(); opt.step()"
    cluster.run(f"""import gc
class Spread(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones((), device=device))
    def forward(self, x):
        return (self.weight * x).sin().sin().sin().sum()
model, x = Spread(), torch.ones(2**20 * (rank + 1), device=device)
opt = torch.optim.SGD(model.parameters())
{step}; gc.collect()""")
    timeline = traced(cluster, step)
    for lane in timeline.lanes:
        forward, backward, _ = lane.marks
        before, after, end = (
            [sample.held for sample in lane.memory if sample.time <= time][-1]
            for time in (forward.start, forward.end, backward.end)
        )
        saved = 3 * 4 * MIB * (lane.rank + 1)  # The input of each sine.
        assert after - before == pytest.approx(saved, abs=MIB)
        assert end - before == pytest.approx(0, abs=MIB)
    said = memory.sentence(memory.curves(timeline))
    assert said.startswith("GPU memory" if device == "gpu" else "Heap memory")
    cluster.run("del model, x, opt")
    assert not analyse(cluster._session.traces()).lanes[0].memory
