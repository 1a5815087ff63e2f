"""The dashboard's decisions and its forms, from statuses made by hand."""

from dataclasses import replace

import pytest

from nbdist.client.views.dashboard import page, straggler
from nbdist.client.views.dashboard.scene import SYMBOLS, Scene, Watch
from nbdist.diagnostics import wording
from tests.display.samples import statuses


def test_one_long_wait_names_the_straggler():
    scene = Watch().sample(statuses(4, [3], waited=4.2))
    assert scene.alert() == "rank 3 is the straggler: ranks 0-2 have waited 4.2 s for it"
    scene = Watch().sample(statuses(3, [0, 2]))
    assert scene.alert() == "ranks 0,2 are the stragglers: rank 1 has waited 3.0 s for them"


def test_a_chain_of_waits_leads_to_its_end():
    first, second, third = statuses(3, [2])
    assert straggler.choose([replace(first, waiting_for=[1]), second, third], []) == {2}


@pytest.mark.parametrize(
    ("late", "alert"),
    [
        ([2], ""),
        ([0, 1, 2] * 4, ""),
        ([2, 2, 0, 2, 2, 1, 2, 2], "rank 2 is the straggler: the others keep waiting for it"),
        ([2] * 12 + [0, 1] * 3, ""),
    ],
)
def test_short_waits_name_only_a_rank_that_is_usually_last(late, alert):
    watch = Watch()
    scenes = [watch.sample(statuses(3, [rank], waited=0.01)) for rank in late]
    assert scenes[-1].alert() == alert


def test_a_straggler_is_forgotten_when_the_cell_ends():
    watch = Watch()
    for _ in range(straggler.SAMPLES):
        assert watch.sample(statuses(2, [1])).stragglers == {1}
    idle = [replace(rank, state="idle", waiting_for=()) for rank in statuses(2, [1])]
    assert watch.sample(idle).stragglers == set()


def test_memory_history_is_kept_for_each_process(monkeypatch):
    monkeypatch.setattr("nbdist.client.views.dashboard.scene._HISTORY_SECONDS", 0)
    watch, (rank,) = Watch(), statuses(1, [0])

    def history(**changes):
        return [cpu for cpu, _ in watch.sample([replace(rank, **changes)]).history[0]]

    assert [history(memory=5), history(memory=5)] == [[5], [5, 5]]
    assert history(memory=5, state="idle") == [5, 5]
    assert history(memory=9, state="idle") == [5, 5, 9]
    assert history(memory=1, pid=99) == [1]


def test_the_terminals_form():
    ranks = [replace(rank, note="Staged through the CPU.") for rank in statuses(2, [1])]
    lines = page.document(Watch().sample(ranks, "2 ranks"), "now").text().splitlines()
    assert [" ".join(line.split()) for line in lines] == [
        "2 ranks",
        "rank state host device transport calls moved memory GPU memory GPU use time line waits",
        "0 waiting node0 cuda:0 nccl 41 164 KiB 2 GiB 16 GiB 99% 15.0 s cell 2, line 7 "
        "for rank 1 in all_reduce float32[1024]",
        "1 running node0 cuda:1 nccl 40 160 KiB 2 GiB 16 GiB 3% 15.0 s cell 2, line 5",
        "rank 1 is the straggler: rank 0 has waited 3.0 s for it",
        "Staged through the CPU.",
    ]


def test_states_differ_without_colour():
    assert len(set(SYMBOLS.values())) == len(SYMBOLS)
    for state, symbol in SYMBOLS.items():
        scene = Scene("", [replace(statuses(1, [0])[0], state=state)])
        assert f"<i>{symbol}</i> {state}" in "".join(page.pieces(scene))


def test_of_a_thousand_ranks_the_troubled_and_the_straggler_get_rows():
    ranks = statuses(1024, [700])
    ranks[900] = replace(ranks[900], state="dead", waiting_for=(), note="It exited with code 1.")
    scene = Watch().sample(ranks)
    html = "".join(page.pieces(scene))
    assert [rank.rank for rank in scene.rows()] == [*range(62), 700, 900]
    assert 'title="rank 1023: waiting"' in html
    assert "rank 900: It exited with code 1." in html


def test_a_users_text_stays_text():
    fields = ("host", "line", "source", "call", "note", "device")
    hostile = {name: f'"><script>{name}\udcff' for name in fields}
    ranks = [replace(rank, **hostile) for rank in statuses(2, [1])]
    scene = replace(Watch().sample(ranks, "<script>title"), stacks={0: "<script>stack"})
    html = "".join(page.pieces(scene))
    assert b"<script>" not in (html + page.strip(scene, 1).html()).encode()
    assert all(f"&lt;script&gt;{name}" in html for name in (*fields, "title", "stack"))


@pytest.mark.parametrize(
    ("seconds", "shown"),
    [
        (4e-5, "40 µs"),
        (0.0123, "12.3 ms"),
        (0.9999, "1.0 s"),
        (119.9, "1 min 59 s"),
        (3720, "1 h 2 min"),
    ],
)
def test_durations(seconds, shown):
    assert wording.duration(seconds) == shown
