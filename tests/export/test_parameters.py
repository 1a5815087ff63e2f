import json
import subprocess
import sys

import pytest

from nbdist.cli import main
from nbdist.exported import parameters

DEFAULTS = {"lr": 0.1, "batch_size": 8, "amp": True, "name": "50%", "sizes": (1, 2), "path": None}


def read(monkeypatch, *words):
    monkeypatch.setattr(sys, "argv", ["train.py", *words])
    return vars(parameters(**DEFAULTS))


@pytest.mark.parametrize(
    ("words", "changed"),
    [
        ([], {}),
        (["--lr", "3e-4", "--batch-size=16"], {"lr": 3e-4, "batch_size": 16}),
        (["--batch_size", "4", "--amp", "False"], {"batch_size": 4, "amp": False}),
        (["--name", "007", "--sizes", "[3]", "--amp"], {"name": "007", "sizes": (3,)}),
        (["--path", "runs/a b"], {"path": "runs/a b"}),
        (["--path", "12"], {"path": 12}),
    ],
)
def test_a_flag_has_its_defaults_type(monkeypatch, words, changed):
    assert read(monkeypatch, *words) == DEFAULTS | changed
    assert sys.argv == ["train.py"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--batch-size", "1.5"], "'1.5' is no int, such as 8"),
        (["--amp", "maybe"], "'maybe' is no bool"),
        (["--sizes", "3"], "'3' is no tuple"),
        (["--l", "1"], "unrecognized arguments: --l"),
    ],
)
def test_anything_else_is_a_usage_error(monkeypatch, capsys, words, message):
    with pytest.raises(SystemExit, match="2"):
        read(monkeypatch, *words)
    assert message in capsys.readouterr().err


@pytest.mark.slow
def test_tagged_cells_become_flags(tmp_path, capsys):
    tagged = [
        "lr = 0.1  # é\ndecay: float = 0\nflags = lr * 2",
        "%%distributed\nwidth = -3",
        "f = id",
    ]
    cells = [{"source": source, "metadata": {"tags": ["parameters"]}} for source in tagged]
    cells.append({"source": "%dist pull width\nprint(lr, decay, flags, width)"})
    notebook = tmp_path / "n.ipynb"
    notebook.write_text(json.dumps({"cells": [cell | {"cell_type": "code"} for cell in cells]}))
    assert main(["export", str(notebook)]) == 0
    assert "Cell 3: it is tagged `parameters`, but sets no name" in capsys.readouterr().err
    command = [sys.executable, tmp_path / "n.py", "--lr", "2", "--decay", ".5", "--width", "7"]
    assert subprocess.check_output(command, text=True, timeout=100) == "2.0 0.5 4.0 [7]\n"
