"""A short, seeded part of `make test-long PARTS=resuming`."""

import ast

import pytest

from tests.long_runs import differential, programs
from tests.long_runs.conftest import CPU_AND_GPU

SEEDS = {"cpu": range(12), "cuda": range(2, 5)}
EVENTS = ["begin 1", "done 1", "epoch 1", "begin 2", "done 2", "begin 3", "done 3"]


@pytest.mark.slow
@pytest.mark.timeout(400)
@CPU_AND_GPU
@pytest.mark.long_if(when=lambda options: options == "gpu")
def test_deaths_change_nothing_but_the_time(start):
    cluster = start(2).cluster
    seeds = SEEDS[cluster.status()[0].device.partition(":")[0]]
    endings, failures = differential.run(cluster, seeds)
    assert not failures, "\n".join(failures)
    assert endings.total() == len(seeds) and endings["from mid-run"] >= len(seeds) // 3


def test_the_programs_have_every_shape():
    chosen = [differential.choose(seed) for seed in range(200)]
    for name, values in (programs.CHOICES | differential.DEATHS).items():
        assert {each[name] for each in chosen} == set(values)
    for program in (programs.write(each, "code") for each in chosen):
        assert ast.parse(str(program)).body


@pytest.mark.parametrize(
    ("again", "told", "kind"),
    [
        (EVENTS[3:], "repeats 1 step. It matched", None),
        (EVENTS[3:], "repeats 2 steps. They matched", "an untrue count"),
        (EVENTS[3:], "repeats 1 step.", "no self-check"),
        ([EVENTS[2], *EVENTS[5:]], "repeats 0 steps.", "side effects"),
    ],
)
def test_the_record_of_events_catches_what_it_should(tmp_path, again, told, kind):
    for rank, pid in enumerate("12"):
        lines = [f"1 {event}" for event in EVENTS[:5]] + [f"{pid} {event}" for event in again]
        (tmp_path / f"event-{rank}").write_text("\n".join(lines))
    if kind is None:
        assert differential.check_events(tmp_path, EVENTS, told, ["1", "2"]) == 1
    else:
        with pytest.raises(differential.Failure, match=kind):
            differential.check_events(tmp_path, EVENTS, told, ["1", "2"])
