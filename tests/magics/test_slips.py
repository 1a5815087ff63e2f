"""A slip gets its mend, and code behaves as in a plain cell however it reaches the ranks."""

import re

import pytest

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def nb(notebook):
    notebook.ok("%%distributed -n 2\nthere = rank")
    notebook.ok("here = 1")
    return notebook


@pytest.fixture
def auto(nb):
    nb.ok("%dist auto on")
    yield nb
    nb.ok("%dist auto off")


SLIPS = [
    ("# Train.\n%%distributed\nrank", "must be the cell's first line"),
    ("%%dist\nrank", "Run a cell with %%distributed"),
    ("%distributed\nrank", "two percent signs"),
    ("%%distributed\nif True:\n    %dist push here", "Give it a cell of its own"),
    ("%%distributed --rnks 0\nrank", "Did you mean `%%distributed --ranks 0`?"),
    ("%dist pull there --ranks 0-1", "'0-1' is not one rank"),
    ("import threading\nlock = threading.Lock()\n%dist push lock", "Cannot send lock: "),
    ("%dist pull here", "Send it with `%dist push here`"),
    ("%dist push there", "Fetch it with `%dist pull there`"),
]


@pytest.mark.parametrize("mode", ["nb", "auto"])
@pytest.mark.parametrize(("code", "mend"), SLIPS)
def test_a_slip_is_named_with_its_mend(request, mode, code, mend):
    cell = request.getfixturevalue(mode).run(code)
    assert cell.status == "error" and mend in cell.text + cell.traceback
    assert "Traceback" not in cell.text + cell.traceback


@pytest.mark.parametrize("flag", ["--rank 1", "--ranks 1", "-r 1", "--ranks=1", "--rank [1]"])
def test_any_spelling_chooses_a_rank(nb, flag):
    assert "int on rank 1" in nb.ok(f"%dist show there + 1 {flag}").text
    assert nb.ok(f"%dist pull w=there + 1 {flag}\nw").text == "2"
    assert nb.ok(f"%%distributed {flag}\nthere").text == "[1] 1"
    assert "rank 1 did not raise" in nb.run(f"%dist debug {flag}").text


@pytest.mark.parametrize(
    "code", ["dist.barrier()", "print(rank)", "torch.ones(1, device=device)", "fn.relu", "helper()"]
)
def test_a_plain_cell_that_was_meant_for_the_ranks_is_told_so(nb, code):
    nb.ok("%%distributed\nimport torch.nn.functional as fn\ndef helper(): pass")
    hint = nb.run(code).text
    assert "Is `%%distributed` missing" in hint and "%dist pull" not in hint
    nb.ok(f"%%distributed\n{code}")


@pytest.mark.parametrize(
    ("before", "slip", "after"),
    [
        ("%%distributed\nall_have = 1", "all_have", "assert all_have == [1, 1]"),
        ("%%distributed -r 1\none_has = 7", "one_has", "assert one_has == 7"),
        ("%%distributed -r 1\nlone = 7", "%dist pull lone", "assert lone == 7"),
        ("%%distributed\ntheirs = 1", "%dist push theirs", "%dist push theirs"),
        ("a = 1", "%%distributed\na", "%%distributed\nassert a == 1"),
        ("b = 1", "%dist show b + 1", "%dist show b + 1"),
        ("c = 1", "%dist pull d=c", "%dist pull d=c"),
        ("e = 1", "%dist pull e", "%dist pull e"),
        ("f = 1", "%dist push f --rnks 0 1", "%%distributed\nassert f == 1"),
        ("pass", "%dist timeline --sav '#1 a.json'", "open('#1 a.json').close()"),
        ("pass", "%dist snapshot there --evry 99 --kep 3 --dir kept", "%dist snapshot --off"),
        ("%%distributed\ntorch.ones(9999)", "%dist memory", "%%distributed\nassert not Out"),
    ],
)
def test_advice_works_when_pasted(nb, before, slip, after):
    nb.ok(before)
    cell = nb.run(slip)
    (advice,) = re.findall(r"`(%dist [^`]+)`", cell.text + cell.traceback)
    nb.ok(advice)
    nb.ok(after)


def test_a_result_goes_by_the_notebooks_number(nb):
    number = int(nb.ok("len(In)").text)
    nb.ok("%%distributed\ntorch.ones(2**20)")
    assert f"Peak in cell {number}\n" in (text := nb.ok("%dist memory").text)
    assert re.search(rf"^Out\[{number}\] +4 MiB", text, re.MULTILINE)
    assert "1048576" in nb.ok(f"%dist show Out[{number}].numel()").text


def test_a_magic_inside_a_string_is_no_slip(nb):
    assert nb.ok("%%distributed\nlen('''\n%dist stop\n%%distributed''')").text == "[0-1] 25"


def test_auto_mode_writes_a_file_once_and_times_a_distributed_cell(auto):
    auto.ok("%%writefile -a once.txt\nline")
    assert (auto.folder / "once.txt").read_text() == "line\n"
    timed = auto.ok("%%time\n%%distributed\nworld_size").text
    assert "[0-1] 2" in timed and timed.count("Wall time") == 1


def test_a_pushed_function_has_its_source(nb):
    nb.ok("def twice(x):\n    assert x.numel(), 'empty'\n    return 2 * x\n%dist push twice")
    assert "assert x.numel()" in nb.run("%%distributed\ntwice(torch.ones(0))").traceback
    code = "import inspect; assert 'empty' in inspect.getsource(twice)\n"
    code += "import warnings; warnings.simplefilter('ignore')\n"
    code += (
        "getattr(torch.jit, 'script', lambda f: f)(twice)(torch.ones(()))  # Not on Python 3.15."
    )
    assert nb.ok(f"%%distributed\n{code}").text == "[0-1] tensor(2.)"


def test_a_class_defined_on_both_sides_is_one_class(nb):
    nb.ok("""%%distributed --local
import torch
from torch import nn
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(2, 2)
    def forward(self, x):
        return torch.relu(self.layer(x))""")
    nb.ok("%%distributed\nnet = Net(); net(torch.ones(2));")
    assert nb.ok("%dist pull net --rank 0\nisinstance(net, Net)").text == "True"


def test_a_librarys_frames_can_be_opened(nb):
    code = "torch.nn.TransformerEncoderLayer(4, 2)(torch.ones(1, 3))"
    short = nb.run(f"%%distributed\n{code}").traceback
    mode, again = re.findall(r"`(%xmode Verbose|%tb)`", short)
    nb.ok(mode)
    whole = nb.run(again).traceback
    nb.ok("%xmode Context")
    assert "_sa_block" in whole and "_sa_block" not in short


@pytest.mark.parametrize("route", ["cell", "push", "call"])
def test_autoreload_follows_every_edit(nb, route):
    module = nb.folder / f"edited_{route}.py"
    module.write_text("def f(): return 0")
    nb.ok(f"%load_ext autoreload\n%autoreload 2\nimport nbdist; from {module.stem} import f")
    nb.ok("pass")  # The kernel's own autoreload reads a new module only now.
    cells = {
        "cell": [f"%%distributed\nfrom {module.stem} import f\nprint(f())"],
        "push": ["%dist push f", "%%distributed\nprint(f())"],
        "call": ["print('[0-1]', *set(nbdist.current().call(f)))"],
    }
    for value in (0, 11, 222, 3333):
        if value:
            module.write_text(f"def f(): return {value}")
        assert [nb.ok(cell).text for cell in cells[route]][-1] == f"[0-1] {value}"
    nb.ok("%autoreload 0")


def test_text_that_is_not_utf8_reaches_the_notebook(nb):
    code = "from IPython.display import HTML; print('\\ud83d'); display(HTML('\\ud83d'))"
    cell = nb.run(f"%%distributed\n{code}; raise ValueError(chr(0xD83D))")
    assert cell.text.startswith("[0-1] \\ud83d") and cell.shown("text/html") == ["\\ud83d"]
    assert "ValueError: \\ud83d" in cell.traceback


@pytest.mark.long
def test_stop_ends_a_flood_of_displays(nb):
    running = nb.begin("""%%distributed
from IPython.display import HTML
for n in range(10**9):
    display(HTML(f"<b>{n}</b>"))
    if n == 10_000: open("flooded", "w").close()""")
    nb.until((nb.folder / "flooded").exists)
    nb.interrupt()
    assert nb.finish(running).error["ename"] == "KeyboardInterrupt"
    assert "ranks 0-1" in running.traceback and running.traceback.endswith("their variables.")


def test_a_cell_after_a_stop_starts_ranks_like_the_last_and_says_that_they_are_new(nb):
    nb.ok("%dist stop\n%dist start -n 1 --backend gloo\n%dist stop")
    text = nb.ok("%%distributed\npass").text
    assert "These are new, empty ranks: 1 rank on the CPU, over gloo" in text
    nb.ok("%dist start -n 1 --backend gloo\n%dist stop")
    text = nb.ok("%%distributed -n 2\npass").text
    assert "They were 1 rank on the CPU, over gloo" in text and "--backend" in text
    assert "1 rank on the CPU, over gloo" in nb.ok(re.findall("`(%dist .+?)`", text)[0]).text
