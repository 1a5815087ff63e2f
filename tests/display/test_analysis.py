"""Who waited for whom, from traces made by hand."""

import io
import json
from dataclasses import replace
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

from nbdist.client.views.timeline import chrome, summary
from nbdist.client.views.timeline.analysis import analyse
from nbdist.client.views.timeline.picture import Picture
from nbdist.notebook.display import timeline
from nbdist.protocol.reports import Signature, Site
from nbdist.ranksets import BadOption
from tests.display.samples import loop, span, traces


def times(found):
    return [(approx(lane.waiting), approx(lane.transferring)) for lane in found.lanes]


def send(start, end, peer, **changes):
    return span(start, end, 0, Signature("send"), peer=peer, **changes)


def recv(start, end, peer, **changes):
    return span(start, end, 0, Signature("recv"), peer=peer, **changes)


def test_a_collective_transfers_from_its_last_arrival():
    found = analyse(traces([[span(1, 9)], [span(2, 9)], [span(7, 8)]], 10))
    assert times(found) == [(6, 2), (5, 2), (0, 1)]
    assert [dict(lane.waited_for) for lane in found.lanes] == [{(2,): 6}, {(2,): 5}, {}]
    assert summary.sentence(found) == "ranks 0-1 spent 55% of the cell waiting for rank 2"


def test_a_rank_that_finished_first_did_not_wait_for_a_later_one():
    lanes = [[span(*when, 1, Signature("broadcast"))] for when in ((2, 3), (1, 3), (8, 9))]
    found = analyse(traces(lanes, 10))
    assert times(found) == [(0, 1), (1, 1), (0, 1)]
    assert dict(found.lanes[1].waited_for) == {(0,): 1}


def test_a_small_error_between_clocks_does_not_turn_waiting_into_transferring():
    found = analyse(traces([[span(1, 7.999)], [span(8, 8.001)]], 10))
    assert times(found) == [(6.999, 0), (0, 0.001)]


def test_a_call_in_the_background_costs_only_the_time_it_is_awaited():
    lanes = [[span(0, 8, blocked=(5, 8))], [span(7, 8, blocked=None)], [span(0, 8, blocked=(9, 8))]]
    assert times(analyse(traces(lanes, 10))) == [(2, 1), (0, 0), (0, 0)]


def test_waiting_on_two_buckets_at_once_counts_once():
    early = [span(0, 5, 1, blocked=(2, 5)), span(1, 8, 2, blocked=(2, 8))]
    late = [span(4, 5, 1, blocked=None), span(7, 8, 2)]
    assert times(analyse(traces([early, late], 10))) == [(4, 2), (0, 1)]


def test_disjoint_groups_with_one_name_stay_apart():
    lanes = traces([[span(start, 5, group="g")] for start in (0, 1, 2, 4)], 5)
    lanes = [replace(t, groups={"g": [0, 1] if t.rank < 2 else [2, 3]}) for t in lanes]
    assert [lane.waiting for lane in analyse(lanes).lanes] == [1, 0, 2, 0]


def test_sends_pair_with_receives_by_peer_tag_and_order():
    sender = [send(0, 7, 1, tag=5, blocked=None), send(1, 3, 1), send(5, 6, 1)]
    receiver = [recv(2, 3, 0), recv(3, 6, 0), recv(6, 7, 0, tag=5)]
    found = analyse(traces([sender, receiver], 10))
    assert sorted([part.span.start for part in call] for call in found.calls) == [
        [0, 6],
        [1, 2],
        [5, 3],
    ]
    assert [dict(lane.waited_for) for lane in found.lanes] == [{(1,): 1}, {(0,): 2}]


def test_a_send_to_an_earlier_cells_receive_does_not_shift_the_pairs():
    found = analyse(traces([[send(0, 1, 1), send(2, 6, 1)], [recv(5, 6, 0)]], 10))
    assert times(found) == [(3, 2), (0, 1)]


@pytest.mark.parametrize("call", [span(2, None), recv(2, None, 1)])
def test_a_call_that_never_completed_waits_for_who_never_came(call):
    found = analyse(traces([[call._replace(blocked=(2, 10))], []], 10))
    assert summary.sentence(found) == "rank 0 spent 80% of the cell waiting for rank 1"
    message, _ = timeline.pack(found, 2)
    assert message["kinds"][0]["failure"] == "never completed: rank 1 did not come"


def test_forgotten_calls_are_not_taken_for_computing():
    first, second = loop(2, 100)
    found = analyse([replace(first, spans=first.spans[90:], dropped=90), second])
    assert summary.sentence(found) == "rank 0 spent 61% of the last 9.8 ms waiting for rank 1"
    assert summary.extent(found, 2) == "cell 2 · 9.8 ms · 100 calls · 90 earlier calls not kept"


def test_ranks_that_take_turns_at_being_late_accuse_nobody():
    lanes = [[span(0, 4, 1), span(7, 8, 2)], [span(3, 4, 1), span(4, 8, 2)]]
    assert summary.sentence(analyse(traces(lanes, 10))) == (
        "ranks 0-1 spent 50% of the cell computing, 30% waiting for peers and 20% transferring"
    )


def test_a_cell_without_calls():
    found = analyse(traces([[], []], 1))
    assert summary.sentence(found) == "ranks 0-1 made no calls to other ranks"
    assert timeline.pack(found, 1)[1] == [b""] * 6


moments = st.floats(0, 10)
spans = st.lists(st.tuples(moments, moments, moments, st.booleans()), max_size=5)


@given(st.lists(spans, min_size=1, max_size=4))
def test_every_form_accounts_for_the_same_time_once(raw):
    lanes = [
        [
            span(
                min(a, b), max(a, b) if done else None, seq, blocked=(max(min(a, b), c), max(a, b))
            )
            for seq, (a, b, c, done) in enumerate(own, 1)
        ]
        for own in raw
    ]
    found = analyse(traces(lanes, 10))
    events = list(chrome.events(found))
    for lane in found.lanes:
        stretches = sorted((p.stood, p.resumed) for p in lane.parts if p.resumed > p.stood)
        assert all(one[1] <= other[0] for one, other in pairwise(stretches))
        drawn = [sum(kind) / 2 for kind in zip(*summary.shares(found, lane, 20), strict=True)]
        saved = [
            sum(e["dur"] for e in events if e.get("cat") == kind and e["pid"] == lane.rank + 1)
            / 1e6
            for kind in ("waiting", "transferring")
        ]
        assert drawn == approx([lane.waiting, lane.transferring], abs=1e-6)
        assert saved == approx(drawn, abs=1e-6)


def test_the_terminals_form():
    lanes = [[span(0, 12, before="[1]", after="[3]")], [span(9, 12, before="[2]", after="[3]")]]
    assert Picture(analyse(traces(lanes, 16)), 2).text().splitlines() == [
        "rank 0 spent 56% of the cell waiting for rank 1 (cell 2 · 16.0 s · 1 call)",
        f"rank 0 |{'.' * 27}{'#' * 9}{'=' * 12}| waited 9.0 s",
        f"rank 1 |{'=' * 27}{'#' * 9}{'=' * 12}| waited 0 µs",
        "= computing   . waiting for peers   # transferring",
        "all_reduce, line 7",
        "  rank 0   [1]   →   [3]",
        "  rank 1   [2]   →   [3]",
    ]


@pytest.mark.parametrize(("size", "calls"), [(2, 20_000), (64, 12), (64, 300)])
def test_the_saved_picture_stays_small(size, calls):
    assert len(Picture(analyse(loop(size, calls)), 2).html()) < 130_000


def test_a_users_text_stays_text():
    site = Site("<script>a\udcff.py", 1, "f", "<script>b")
    call = span(0, 1, signature=Signature("x", label="<script>c"), site=site, after="<script>d")
    html = Picture(analyse(traces([[call]], 1)), 1).html()
    assert "<script>" not in html
    assert all(f"&lt;script&gt;{mark}".encode() in html.encode() for mark in "acd")


def test_the_chrome_trace_joins_a_call_across_ranks():
    file = io.StringIO()
    chrome.write(analyse(traces([[span(1, 9)], [span(2, 9)], [span(7, 9)]], 10)), file)
    events = json.loads(file.getvalue())["traceEvents"]
    assert [(e["name"], e["ts"], e["dur"]) for e in events if e["ph"] == "X" and e["pid"] == 1] == [
        ("cell", 0, 10e6),
        ("waiting for rank 2", 1e6, 6e6),
        ("all_reduce", 7e6, 2e6),
    ]
    assert [(e["ph"], e["pid"]) for e in events if e.get("cat") == "call"] == [
        ("s", 1),
        ("t", 2),
        ("f", 3),
    ]


@pytest.mark.parametrize(
    ("name", "reason"), [("no/such.json", "No such file"), ("", "Is a directory"), ("a\0", "null")]
)
def test_saving_where_nothing_can_be_written(tmp_path, name, reason):
    with pytest.raises(BadOption, match=f"--save '{tmp_path}.*{reason}.*Name a file"):
        chrome.save(analyse(loop(2, 1)), str(tmp_path / name))
