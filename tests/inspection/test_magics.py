"""The lines of `%dist show`, `memory`, `free`, `pull` and `debug`, in a real kernel."""

import pytest

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def kernel(notebook):
    notebook.ok("%dist start -n 2 --device cpu")
    notebook.ok("""%%distributed
from torch.distributed.fsdp import fully_shard
torch.manual_seed(0)
model = fully_shard(torch.nn.Linear(2, 3))
model(torch.ones(2)).sum().backward()
table = {"a b": rank, "#": 7}""")
    return notebook


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("""show table["a b"]  # A comment.""", "2 different values"),
        ("show table['#']", "0-1    7"),
        ("show {rank}", "{1}"),
        ("show -rank", "-1"),
        ("show  --ranks 1  rank + 40", "int on rank 1"),
        ("show rank + 40 -r 1", "int on rank 1"),
        ("memory -r 1", "of rank 1"),
        ("free", "forgotten"),
    ],
)
def test_lines_as_people_type_them(kernel, line, words):
    assert words in kernel.ok(f"%dist {line}").text


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("show", "EXPR"),
        ("show x = 1", "is not a Python expression"),
        ("show rank -r 5", "0 to 1"),
        ("show get_ipython_here", "Send it with `%dist push get_ipython_here`"),
        ("pull model.weight", "`%dist pull NAME=EXPR`"),
        ("pull g=", "it is empty"),
        ("pull g=1 / rank", "ZeroDivisionError"),
        ("debug 7", "0 to 1"),
    ],
)
def test_bad_lines_name_the_remedy(kernel, line, words):
    kernel.ok("get_ipython_here = 1")
    refused = kernel.run(f"%dist {line}")
    assert refused.status == "error"
    assert words in refused.text + refused.traceback


def test_a_picture_has_a_text_form_and_keeps_markup_as_text(kernel):
    cell = kernel.ok("%dist show {'<script>': '<img src=x>' * (rank + 1)}")
    (html,) = cell.shown("text/html")
    assert "<script>" in cell.text
    assert "<script>" not in html and "<img src=x" not in html


def test_pull_takes_expressions_and_gathers_shards(kernel):
    kernel.ok("%dist pull g=model.weight.grad, n = max(rank, 0, key=abs) == 1 t=table['a b']")
    assert kernel.ok("g.tolist(), n, t").text == f"({[[1.0, 1.0]] * 3}, [False, True], [0, 1])"
    kernel.ok("%dist pull one=1 / rank --rank 1")
    assert kernel.ok("one").text == "1.0"
    assert kernel.ok("%%distributed\n'g' in dir()").text == "[0-1] False"


def test_debug_opens_a_released_rank_where_it_waited(kernel):
    code = "def wait(secret):\n    dist.barrier()\nif rank == 1: 1 / 0\nwait(41)"
    assert kernel.run(f"%%distributed\n{code}").error["ename"] == "RankError"
    kernel.ok("%dist show rank")
    cell = kernel.begin("%dist debug 0", allow_stdin=True)
    assert "[rank 0]" in kernel.answer("p secret + 1")
    kernel.answer("q")
    assert "[0] 42" in kernel.finish(cell).text
    assert "dist.barrier()" in cell.text
    kernel.ok("%dist free")
    assert "The traceback is gone" in kernel.run("%dist debug 1").text


def test_debug_says_so_of_a_rank_that_simply_finished(kernel):
    kernel.run("%%distributed\nif rank == 1: 1 / 0")
    assert "rank 0 did not raise" in kernel.run("%dist debug 0").text
