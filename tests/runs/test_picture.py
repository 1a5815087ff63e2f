"""The chart's layout, its numbers, and what a saved picture and its text show."""

import base64
import math
import re
import tracemalloc
from xml.etree import ElementTree

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nbdist.client.views import markup
from nbdist.client.views.chart import layout, picture
from nbdist.protocol.metrics import Logged
from nbdist.ranksets import BadOption
from tests.runs.model import Model


def images(document):
    found = re.findall(r"base64,([^\"]+)", document.html())
    return [ElementTree.fromstring(base64.b64decode(each)) for each in found]


def words(image):
    return [each.text for each in image.findall(".//{*}text")]


def lines(image):
    """The points of each mean's line."""
    paths = [each.get("d") for each in image.findall(".//{*}path[@stroke-width='1.6']")]
    return [np.array(re.findall(r"(-?[\d.]+),(-?[\d.]+)", path), float) for path in paths]


def panels(model):
    found = layout.of(model.mirror()).panels
    return {panel.name: [line.name for line in panel.lines] for panel in found}


@pytest.fixture
def sweep(clock):
    def cell(rank):
        for rate in (1, 2, 3):
            rank.new_run(f"lr={rate}")
            for step in range(10):
                loss = abs(step - 2 * rate) + rank.number
                rank.log(
                    step, **{"train/loss": loss, "val/loss": loss + 1, "acc": -loss, "lr": rate}
                )

    return Model().cell(cell)


def test_three_runs_are_three_labelled_lines_with_a_table(sweep):
    document = sweep.chart()
    loss, accuracy, _ = images(document)
    assert (len(lines(loss)), len(lines(accuracy))) == (6, 3)
    assert [each.text for each in accuracy.findall(".//{*}text[@fill='#fff']")] == ["1", "2", "3"]
    text = [" ".join(line.split()) for line in document.text().splitlines()]
    assert text[:5] == [
        "train/loss:",
        "run last at step best at step range",
        "lr=1 7.5 9 0.5 2 0 to 8",
        "lr=2 5.5 9 0.5 4 0 to 6",
        "lr=3 3.5 9 0.5 6 0 to 7",
    ]
    assert "lr=3 -3.5 9 -0.5 6 -7 to 0" in text and "lr=2 2 9 2" in text
    assert "lr=2</td><td>5.5</td><td>0.5</td><td>6.5</td><td>1.5</td>" in document.html()


def test_runs_are_chosen_by_name_number_or_pattern(sweep):
    for chosen, names in [(["lr=2"], "2"), ([3, "1"], "13"), (["lr=[12]"], "12")]:
        assert [run.name for run in sweep.mirror(*chosen).runs()] == [f"lr={n}" for n in names]
    assert sweep.chart(2).text().startswith("Run lr=2\ntrain/loss: 5.5 at step 9 (mean of ranks")
    with pytest.raises(BadOption, match=r"no run 'lr=4'\. Choose among lr=1, lr=2, lr=3"):
        sweep.mirror("lr=4")


def test_smoothing_time_and_zoom_are_in_the_picture_and_the_text(sweep):
    plain = lines(images(sweep.chart(1))[1])[0]
    smoothed = sweep.chart(1, smooth=0.5)
    weights, values = 0.5 ** np.arange(10)[::-1], abs(np.arange(10) - 2) + 0.5
    assert f"smoothed {weights @ values / weights.sum():.4g}," in smoothed.text()
    assert np.ptp(lines(images(smoothed)[1])[0][:, 1]) < np.ptp(plain[:, 1])

    timed = sweep.chart(1, time=True)
    assert "seconds" in words(images(timed)[0]) and "after 39.0 s" in timed.text()

    zoomed = images(sweep.chart(1, zoom=layout.View.of(0, 0, 0, ["4:6", "acc=,-4:-3"]).zoom))
    assert words(zoomed[1]) == ["-4", "-3.8", "-3.6", "-3.4", "-3.2", "-3", "4", "5", "6", "step"]
    assert len(lines(zoomed[1])[0]) == 5  # With the nearest step on each side.


def test_time_between_cells_does_not_count(clock):
    model = Model(1).cell(lambda rank: rank.train(range(3), 1))
    Model(1).cell(lambda rank: rank.train(range(500), 1))
    model.cell(lambda rank: rank.train(range(3, 6), 1))
    assert model.series(time=True)["run-1"].seconds == 4


@pytest.mark.parametrize(
    "given", [{"smooth": 1}, {"smooth": "x"}, {"zoom": "5:1"}, {"zoom": "x"}, {"zoom": "no=1:2"}]
)
def test_a_bad_choice_is_named(sweep, given):
    choices = {"smooth": 0, "time": False, "log": False, "zoom": None} | given
    with pytest.raises(BadOption, match=rf"--{next(iter(given))} \S+: .*(give|Choose)"):
        layout.View.of(**choices).checked(layout.of(sweep.mirror()))


@pytest.mark.parametrize(
    "names",
    [
        ("train/loss", "val/loss"),
        ("loss", "val_loss", "test_loss"),
        ("loss/train", "loss/eval"),
        ("train_loss_step", "train_loss_epoch", "val_loss"),
    ],
)
def test_splits_of_one_value_share_a_panel(model, names):
    values = dict.fromkeys([*names, "value_loss"], 1)
    model.cell(lambda rank: [rank.log(step, **values) for step in range(2)])
    assert panels(model) == {"loss": list(names), "value_loss": ["value_loss"]}


@pytest.mark.parametrize("name", ["accuracy", "val/loss"])
def test_validation_by_epoch_fills_its_own_panel(clock, name):
    def train(rank):
        for step in range(500):
            rank.log(step, **{"train/loss": 1})
            if step % 100 == 99:
                rank.log(step // 100, **{name: step})

    model = Model(1).cell(train)
    assert list(panels(model)) == ["train/loss", name]
    by_step, by_epoch = (np.ptp(lines(image)[0][:, 0]) for image in images(model.chart()))
    assert by_epoch >= by_step > 250


def test_a_single_number_is_shown_without_a_plot(model):
    model.cell(lambda rank: (rank.log(0, seconds=7), rank.train(range(3), 1)))
    assert len(images(model.chart())) == 1 and "seconds: 7 at step 0" in model.chart().text()


def test_names_stay_text(model):
    name = "<img src=x onerror=alert(1)>"
    model.cell(lambda r: [(r.new_run(name), r.log(**{name: 1, f"val/{name}": 1})) for _ in "ab"])
    assert "<img src=x" not in model.chart().html() and f"{name}#2" in model.chart().text()


@given(
    st.lists(st.lists(st.floats(), min_size=1, max_size=5), min_size=1, max_size=2),
    st.booleans(),
    st.sampled_from([0, 0.9]),
)
def test_any_values_can_be_drawn(runs, log, smooth):
    model = Model(1)
    for values in runs:
        model.cell(lambda r, values=values: (r.new_run(), [r.log(loss=v) for v in values]))
    (image,) = images(model.chart(log=log, smooth=smooth))
    assert not re.search("nan|inf", "".join(p.get("d") for p in image.findall(".//{*}path")))


def test_the_best_is_of_the_ranks_mean_however_far_apart_they_are(model):
    values = np.random.default_rng(0).random((2, 20_000))
    model.cell(lambda rank: [rank.log(s, loss=v) for s, v in enumerate(values[rank.number])])
    means, series = values.mean(axis=0), model.series()["run-1"]
    assert series.best == (means.min(), means.argmin()) and series.last == (means[-1], 19_999)


def test_memory_is_bounded_and_no_spike_is_lost():
    model, odd = Model(most=4000), {(1, 777): 1e6, (0, 31_001): -5.0, (1, 12_345): math.nan}
    for start in range(0, 50_000, 100):
        for rank in range(2):
            steps = range(start, start + 100)
            points = [("loss", s, 0.0, odd.get((rank, s), math.sin(s))) for s in steps]
            model.metrics.add(rank, Logged.of(points))
        assert len(model.mirror()) <= 4000
    mirror = model.mirror()
    points = mirror.points()
    assert odd.keys() <= set(points[["rank", "step"]].tolist())
    assert list(points["step"][-100:]) == list(range(49_900, 50_000))
    assert np.diff(np.unique(points["step"])).max() < 1000
    curve, text = model.series()["run-1"].curve(), model.chart().text()
    assert (curve.least.min(), curve.most.max()) == (-5, 1e6)
    assert "1 value not finite, first at step 12,345 on rank 1" in text
    assert "only the extremes are kept" in text


def test_a_picture_makes_no_copy_of_all_its_points():
    model = Model()
    for start in range(0, 250_000, 5000):
        for rank in range(2):
            points = [("x", step, 0.0, rank) for step in range(start, start + 5000)]
            model.metrics.add(rank, Logged.of(points))
    mirror = model.mirror()
    tracemalloc.start()
    text = picture.document(mirror, layout.View()).text()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert text == "x: 0.5 at step 249,999 (mean of ranks 0-1), from 0 to 1"
    assert peak < len(mirror.records) / 4


def test_the_styles_have_the_layouts_colours():
    assert tuple(re.findall(r"--hue: (#\w+)", markup.css("chart"))) == layout.COLOURS
