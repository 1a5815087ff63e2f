import json
import os
import subprocess
import sys

import pytest

from nbdist.cli import main

pytestmark = pytest.mark.slow

LESSON = [
    ("markdown", '# A lesson\n\nWith “quotes”, """ and a backslash \\'),
    "import os, sys; os.environ['EARLY'] = 'yes'; os.makedirs('inner', exist_ok=True)\n"
    "sys.path.append(os.path.abspath('inner'))\n%cd inner",
    "%load_ext nbdist\n%matplotlib inline\n%dist start -n 2 --device cpu --env 'WORD=it is'",
    "%%distributed --local\nfrom __future__ import annotations\nimport json, os, torch\nWIDTH = 3",
    "%%distributed --local\nlog = []",
    "os.environ['LATE'] = 'yes'",
    "%%distributed\nimport sys\nplace = [os.getenv('EARLY'), os.getenv('LATE')]\n"
    "place += [os.path.basename(os.getcwd()), os.getcwd() in sys.path]",
    "%cd ..",
    """\
torch.manual_seed(5)
scale = 2
class Net(torch.nn.Linear):
    text = '''Two
  lines'''
    def forward(self, x):
        return super().forward(x) * scale
net, x = Net(WIDTH, 1), "the notebook's"
%dist push net Net
log.append("notebook")""",
    "%%distributed\ntorch.manual_seed(rank)\nx = torch.rand(WIDTH)  # Each rank's own.",
    "drawn = torch.rand(1).item()",
    """\
%%distributed
dist.init_process_group(
    "gloo"
)
%time y = net(x + torch.rand(WIDTH)).detach()
dist.all_reduce(y)
dist.destroy_process_group()
facts = [isinstance(net, Net), Net.text, os.environ["WORD"], os.environ["LOCAL_RANK"]]""",
    "%%distributed --ranks 0\nlog.append('first')\nonly = 'zero'",
    "word = 'second'\n%dist push word -r 1",
    "%%distributed -r [1]\nlog.append(word)",
    "%dist auto on",
    "log.append(world_size)\nfrom torch.distributed.tensor import Shard, distribute_tensor\n"
    "mesh = dist.init_device_mesh('cpu', (world_size,))\n"
    "whole = distribute_tensor(torch.arange(5), mesh, [Shard(0)])",
    "%%local\nown_log = list(log)",
    "%dist auto off",
    "%dist pull place y log facts whole\n%dist pull only --rank 0",
    "%dist show whole\n%dist pull twice=whole * 2 own={'rank': rank}['rank']",
    "%dist auto on",
    "%dist stop",
    "results = [[round(t.item(), 5) for t in y], log, facts, whole.tolist()]\n"
    "results += [only, own_log, x, drawn, twice.tolist(), own, place]\n"
    "with open('results.json', 'w') as file:\n    json.dump(results, file)\n'last', 'value'",
]


def save(path, cells):
    pairs = [cell if isinstance(cell, tuple) else ("code", cell) for cell in cells]
    listed = [{"cell_type": kind, "source": text.splitlines(True)} for kind, text in pairs]
    path.write_text(json.dumps({"nbformat": 4, "metadata": {}, "cells": listed}, indent=1))
    return path


@pytest.fixture
def export(tmp_path, capsys):
    """Gives the script's text, and the lines reported."""

    def run(*cells):
        assert main(["export", str(save(tmp_path / "n.ipynb", cells)), "-o", "-"]) == 0
        output = capsys.readouterr()
        return output.out, output.err.splitlines()

    return run


def run_script(folder, *launcher):
    command = [sys.executable, *launcher, "train.py"]
    variables = {**os.environ, "OMP_NUM_THREADS": "1"}
    done = subprocess.run(
        command, cwd=folder, env=variables, capture_output=True, text=True, timeout=100
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture
def lesson(tmp_path):
    command = [sys.executable, "-m", "nbdist", "export", save(tmp_path / "n.ipynb", LESSON)]
    subprocess.run([*command, "-o", tmp_path / "train.py", "--strict"], check=True, timeout=60)
    return tmp_path


def test_under_torchrun_the_script_gives_the_notebooks_results(lesson, notebook):
    results = lesson / "results.json"
    notebook.ok(f"import os; os.chdir({str(lesson)!r})")
    for cell in LESSON[1:]:
        notebook.ok(cell.replace("%matplotlib inline\n", ""))
    expected = json.loads(results.read_text())
    results.unlink()
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    output = run_script(lesson, *torchrun, "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1")
    assert json.loads(results.read_text()) == expected
    assert expected[1] == [["first", 2], ["second", 2]]
    assert expected[-3:-1] == [[0, 2, 4, 6, 8], [0, 1]]
    assert expected[-1] == [["yes", None, "inner", True]] * 2
    assert output.count("('last', 'value')") == 1


def test_plain_python_runs_it_as_one_rank(lesson):
    run_script(lesson)
    assert json.loads((lesson / "results.json").read_text())[1:7] == [
        [["first", 1]],
        [[True, "Two\n  lines", "it is", "0"]],
        [0, 1, 2, 3, 4],
        "zero",
        ["notebook"],
        "the notebook's",
    ]


def test_the_script_reads_like_the_notebook(export):
    text, problems = export(
        ("markdown", "# Title\n\nText"),
        "%%distributed -r 0,2-3\né = 'é'  # Why.\né, rank",
        "for n in [1]:\n    !echo 'a b'\nx = %time n + 1\nx;",
        "%%distributed\n# Nothing yet.",
    )
    assert problems == []
    assert text[text.index("# # Title") :] == (
        "# # Title\n#\n# Text\n\n"
        "# %% Cell 2\n# %%distributed -r 0,2-3\nnotebook.sync()\n"
        "if notebook.rank in [0, 2, 3]:\n"
        "    é = 'é'  # Why.\n"
        "    notebook.show((é, rank))\n\n"
        "# %% Cell 3\n"
        "if notebook.rank == 0:\n"
        "    with notebook:\n"
        "        for n in [1]:\n"
        "            subprocess.call(\"echo 'a b'\", shell=True)\n"
        "        x = n + 1\n"
        "        x;\n\n"
        "# %% Cell 4\n# %%distributed\nnotebook.sync()\n# Nothing yet.\n"
    )


def test_a_tagged_cell_is_left_out_with_a_note(tmp_path, capsys):
    path = save(tmp_path / "n.ipynb", ["%%bash\nls", "kept = 1", "also = 2"])
    document = json.loads(path.read_text())
    for cell, tags in zip(document["cells"], [["a", "no-export"], ["a"], None], strict=True):
        cell["metadata"] = {"tags": tags}
    path.write_text(json.dumps(document))
    assert main(["export", str(path), "-o", "-", "--strict"]) == 0
    text = capsys.readouterr().out
    assert "# Cell 1 is left out by its no-export tag." in text and "bash" not in text
    assert "kept = 1" in text and "also = 2" in text


def test_a_variable_called_notebook_stays_the_users(export):
    text, _ = export("notebook = 1")
    assert "with notebook_:\n        notebook = 1" in text


@pytest.mark.parametrize(
    ("cell", "reported"),
    [
        ("%%bash\necho hi", "%%bash has no translation"),
        ("!pip install thing", "!pip install thing has no translation"),
        ("files = !ls", "files = !ls has no translation"),
        ("!echo {x}", "!echo {x} has no translation"),
        ("%%distributed\nif rank:\n    %timeit f()", "%timeit f() has no translation"),
        ("for _ in 'ab':\n    %dist push x", "%dist push x has no translation"),
        ("%%distributed\nawait f()", "'await' outside function"),
        ("def broken(:", "invalid syntax"),
        ("%%distributed --ranks 7\nx = 1", "there is no rank 7"),
        ("%%distributed --sideways\nx = 1", "--sideways"),
        ("%dist fly", "%dist fly was left out"),
        ("%dist restart", "keeps its first ranks"),
        ("%%distributed --background\nnbdist.log(x=1)", "runs this cell to its end"),
        ("%dist metrics --save runs.csv", "writes no file of it"),
        ("%%distributed --restarts 2\nx = 1", "--max-restarts"),
        ("%dist snapshot model --every 5", "takes no snapshot"),
        ("%dist restore --dir run", "restores nothing"),
        ("%dist cancel", "has run to its end"),
        ("get_ipython().kernel", "get_ipython() is None"),
    ],
)
def test_what_cannot_be_translated_is_reported_and_kept_as_a_comment(export, cell, reported):
    text, problems = export("%dist start -n 2", cell, "after = 1")
    assert len(problems) == 1 and problems[0].startswith("Cell 2: ") and reported in problems[0]
    assert cell.split("\n")[-1].strip() in text and "after = 1" in text
    compile(text, "script", "exec")


def test_notebooks_as_editors_save_them(tmp_path, capsys):
    path = save(tmp_path / "n.ipynb", LESSON)
    document = json.loads(path.read_text())

    def with_sources(change, **extra):
        cells = [{**cell, **extra, "source": change(cell["source"])} for cell in document["cells"]]
        return json.dumps({**document, "cells": cells}, indent=1, ensure_ascii=False)

    windows = with_sources(lambda lines: [line.replace("\n", "\r\n") for line in lines])
    scripts = set()
    for data in [
        path.read_bytes(),
        windows.replace("\n", "\r\n").encode("utf-8-sig"),
        windows.encode("utf-16"),
        with_sources("".join, metadata={"id": "x", "colab": {}}, outputs=[]).encode(),
    ]:
        path.write_bytes(data)
        assert main(["export", str(path), "-o", "-", "--strict"]) == 0
        scripts.add(capsys.readouterr().out)
    assert len(scripts) == 1


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (None, "Cannot read"),
        ("print(1)", "is not a notebook in JSON"),
        ('{"worksheets": []}', "format 4"),
        ('{"cells": [{"cell_type": "code", "source": [1]}]}', "Cell 1 of"),
        ('{"cells": [], "metadata": {"kernelspec": {"language": "R"}}}', "a notebook in R"),
    ],
)
def test_what_is_no_notebook_is_refused(tmp_path, capsys, content, reason):
    path = tmp_path / "n.ipynb"
    if content:
        path.write_text(content)
    assert main(["export", str(path)]) == 1
    assert reason in capsys.readouterr().err and not path.with_suffix(".py").exists()


def test_a_jupytext_pair_is_never_overwritten(tmp_path, capsys):
    notebook, pair = str(save(tmp_path / "n.ipynb", ["x = 1"])), tmp_path / "n.py"
    text = b"# ---\r\n# jupyter:\r\n#   jupytext:\r\n#     formats: ipynb,py:percent\r\n# ---\r\n"
    pair.write_bytes(text)
    assert main(["export", notebook, "--force"]) == 1
    assert "jupytext" in capsys.readouterr().err and pair.read_bytes() == text


def test_a_file_is_overwritten_only_when_told(tmp_path, capsys):
    notebook, script = str(save(tmp_path / "n.ipynb", ["%%bash\nls"])), tmp_path / "n.py"
    script.write_text("mine")
    for options, reason in [
        ([], "Add --force"),
        (["--force", "--strict"], "nothing was written"),
        (["--force", "-o", notebook], "the notebook itself"),
        (["-o", str(tmp_path / "missing" / "n.py")], "Cannot write"),
    ]:
        assert main(["export", notebook, *options]) == 1
        assert reason in capsys.readouterr().err and script.read_text() == "mine"
    assert main(["export", notebook, "--force"]) == 0
    assert "# %%bash" in script.read_text()
