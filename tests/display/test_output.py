"""Merging and cutting output, without starting anything."""

import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import rich.console
import rich.progress
from hypothesis import given
from hypothesis import strategies as st

from nbdist import ranksets
from nbdist.client.output import merge
from nbdist.client.output.console import Console
from nbdist.notebook.display import page
from nbdist.notebook.display.page import Page
from nbdist.protocol.tasks import Cleared, Displayed, Printed
from nbdist.protocol.timestamps import Timestamp

COLOURS = re.compile(r"\x1b\[[\d;]*m")


def shown(*by_rank, **options):
    page = Page(**options)
    for rank, messages in enumerate(by_rank):
        for message in messages:
            page.add(rank, Printed(0, [message]) if isinstance(message, str) else message)
    return [merge.labelled(ranks, getattr(item, "text", item)) for ranks, item in page.rows(True)]


def test_what_is_alike_shows_once_and_the_rest_in_rank_order():
    outputs = [["hello\n", f"a{rank // 2}\n", f"b{rank // 2}\n", "bye\n"] for rank in range(4)]
    expected = ["[0-3] hello", "[0-1] a0", "[0-1] b0", "[2-3] a1", "[2-3] b1", "[0-3] bye"]
    assert shown(*outputs) == expected
    assert shown(*outputs, shown=[3]) == ["[3] hello", "[3] a1", "[3] b1", "[3] bye"]
    assert shown(["a\n"], ["a\n"], merged=False) == ["[0] a", "[1] a"]


def test_the_lines_of_one_print_stay_together():
    assert shown(["[[1,\n 2]]\n"], ["[[1,\n 3]]\n"]) == ["[0] [[1,\n     2]]", "[1] [[1,\n     3]]"]


def test_a_blank_line_has_no_label():
    assert shown(["a\n", "\n", "b\n"]) == ["[0] a", "", "[0] b"]


@given(st.dictionaries(st.integers(0, 5), st.lists(st.sampled_from("abc"), max_size=8)))
def test_merging_loses_and_reorders_nothing(outputs):
    rows = merge.merge(outputs)
    for rank, own in outputs.items():
        assert [item for ranks, item in rows if rank in ranks] == own


def test_progress_bars_redraw_and_show_the_slowest():
    def bar(percent, rate):
        return f"\rtrain: {percent:3}%|##  | {percent}/100 [00:01<00:02, {rate}it/s]"

    behind = f"[1] {bar(40, 8)[1:]}\n    rank 0 at 60/100"
    assert shown([bar(1, 5), bar(60, 9)], [bar(40, 8)]) == [behind]
    assert shown([bar(40, 8)], [bar(40, 9)]) == [f"[0-1] {bar(40, 8)[1:]}"]
    nested = ["\router 0", "\n", "\rinner 0", "\x1b[A", "\n", "\rinner 1", "\x1b[A", "\router 1"]
    assert shown(nested) == ["[0] outer 1", "[0] inner 1"]


@pytest.mark.parametrize("percent", [40, 100])
def test_a_bar_whose_notes_differ_is_not_spoken_for(percent):
    bar = f"{percent}%|##  | {percent}/100 [00:01<00:02, 8it/s, loss={{}}]"
    rows = shown(*([bar.format("nan" if rank == 2 else 0.5)] for rank in range(4)))
    assert [row for row in rows if row.startswith("[2]") and "loss=nan" in row.split("\n")[0]]
    assert "0-1,3" in "".join(rows)
    assert "[0-3]" not in "".join(rows)


@pytest.mark.parametrize(
    ("form", "quick", "slow"),
    [
        ("100%|##| 9/9 [{}]", "00:01<00:00, 9it/s", "00:09<00:00, 1it/s"),
        ("100%|##| 9/9 [{}]", "59:59<00:00, 400s/it", "1:00:01<00:00, 400s/it"),
        ("100%|##| 9/9 [{}]", "00:00<00:00, 1.2kit/s", "00:00<00:00, 900it/s"),
        ("100%|##| 9/9 [{}]", "00:09<00:00, 1.01it/s", "00:09<00:00, 1.05s/it"),
        ("9it [{}]", "00:01, 9it/s", "00:09, 1it/s"),
        ("Working... \x1b[90m━━━━\x1b[0m \x1b[35m100%\x1b[0m {}", "0:00:01", "0:00:09"),
        ("Epoch 1/1 ━━━━ 9/9 {} loss: 0.5", "0:00:01 • 0:00:00 8it/s", "0:00:01 • 0:00:00 5it/s"),
    ],
)
def test_a_finished_bar_has_the_slowest_ranks_time(form, quick, slow):
    for timings in ([quick, slow, quick], [slow, quick, quick]):
        assert shown(*([form.format(each)] for each in timings)) == [f"[0-2] {form.format(slow)}"]


def redrawn_by_rich():
    """Give each write of a real display of two bars, with a print and a log message meanwhile."""
    writes = []
    file = SimpleNamespace(write=writes.append, flush=lambda: None)
    console = rich.console.Console(file=file, force_terminal=True, color_system="256", _environ={})
    with rich.progress.Progress(console=console, auto_refresh=False) as progress:
        tasks = [progress.add_task(name, total=5) for name in ("train", "check")]
        for step in range(5):
            for task in tasks:
                progress.update(task, advance=1, refresh=True)
            if step == 1:
                console.print("printed")
            if step == 3:
                writes.append("logged\n")
    return [text for text in writes if text]


def test_richs_bars_are_redrawn_in_place(capsys):
    expected = r"\[0\] printed\n\[0\] logged\n\[0\] train ━+ 100% \S+\n\[0\] check ━+ 100% \S+\n"
    writes = redrawn_by_rich()
    assert re.fullmatch(expected, COLOURS.sub("", "\n".join(shown(writes)) + "\n"))
    with Console() as terminal:
        for text in writes:
            terminal.output(0, Printed(0, [text]))
            terminal._print(everything=False)
    assert re.fullmatch(expected, COLOURS.sub("", capsys.readouterr().out))


def at(time, text, collectives=0, clock=0):
    return Printed(0, [f"{text}\n"], [Timestamp(collectives, clock + time, time, collectives)])


def test_output_is_in_the_order_in_which_it_happened():
    assert shown([at(2, "late")], [at(1, "early")]) == ["[1] early", "[0] late"]
    epochs = [[at(epoch - rank / 100, f"{epoch}.{rank}") for epoch in (1, 2)] for rank in (0, 1)]
    assert shown(*epochs) == ["[0] 1.0", "[1] 1.1", "[0] 2.0", "[1] 2.1"]


def test_a_collective_orders_output_whatever_the_hosts_clocks_say():
    after, before = at(1, "after", collectives=1), at(1, "before", clock=3600)
    assert shown([after], [before]) == ["[1] before", "[0] after"]


@given(st.lists(st.lists(st.tuples(st.sampled_from("abc"), st.floats(0, 3), st.integers(0, 2)))))
def test_ordering_loses_nothing_and_keeps_each_ranks_own_order(outputs):
    page = Page()
    for rank, own in enumerate(outputs):
        for text, time, collectives in own:
            page.add(rank, at(time, text, collectives))
    for rank, own in enumerate(outputs):
        assert [item for ranks, item in page.rows() if rank in ranks] == [each[0] for each in own]


def test_clearing_and_updating_affect_one_rank():
    def display(text, update=False):
        return Displayed(0, {"text/plain": text}, {}, "id", update)

    first = ["old\n", Cleared(0, wait=True), display("new"), display("newer", update=True)]
    assert shown(first, ["old\n", Cleared(0, wait=True)]) == ["[0] newer", "[1] old"]


@pytest.mark.parametrize(
    "prints", [[f"line {n}\n" for n in range(5000)], ["x" * 10**6 + "\n"], ["y" * 10**6]]
)
def test_a_flood_is_cut_and_kept_whole_in_a_file(tmp_path, monkeypatch, prints):
    monkeypatch.chdir(tmp_path)
    text = "\n".join(shown(prints, prints))
    (log,) = Path("nbdist-logs").iterdir()
    assert len(text) < 50_000
    assert text.count(log.name) == 1
    lines = log.read_text().splitlines()
    for rank in "01":
        own = [line[4:] for line in lines if line[1] == rank]
        assert own == [line.removesuffix("\n") for line in prints]


@pytest.mark.parametrize("text", ["0,2-3", "[0, 2, 3]", "0 2 3", "3, 0, 2 - 3"])
def test_ways_to_write_ranks(text):
    assert ranksets.label(ranksets.parse(text, 4)) == "0,2-3"


@pytest.mark.parametrize("text", ["", "4", "-1", "3-1", "a", "0-99999999999", "1.5"])
def test_bad_ranks_name_what_is_allowed(text):
    with pytest.raises(ValueError, match="0 to 3"):
        ranksets.parse(text, 4)


def test_the_files_of_floods_are_bounded(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(page, "MAX_LOG_BYTES", 100_000)
    monkeypatch.setattr(page, "MAX_LOGS_BYTES", 250_000)
    (folder := tmp_path / page.LOGS).mkdir()
    (folder / "mine.log").write_text("x" * 10**6)
    for _ in range(5):
        flooded = page.Page()
        for line in range(300):
            flooded.add(0, Printed(1, [f"{line:<1000}\n"]))
    sizes = sorted(file.stat().st_size for file in folder.iterdir())
    assert len(sizes) == 4 and sizes[-2] < 102_000 and sizes[-1] == 10**6
    assert any("The first 97.7 KiB is in" in row.item for row in flooded.rows())
