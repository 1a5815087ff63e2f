"""Front ends that cannot rewrite an output get all of it, as streams."""

import subprocess
import sys

import nbformat
import pytest

from tests.kernel import Kernel

pytestmark = pytest.mark.slow

START = "%load_ext nbdist\n%dist start -n 2 --device cpu"
CELL = "%%distributed\nimport time\nfor word in 'one', 'two':\n    print(word); time.sleep(0.4)"


def test_the_variable_makes_every_output_a_stream(tmp_path):
    with Kernel(tmp_path, {"NBDIST_OUTPUT": "plain"}) as kernel:
        cells = [kernel.ok(code) for code in (START, CELL, "%dist show rank")]
        assert all("text" in output for cell in cells for output in cell.outputs)
        assert "idle" in cells[0].text
        assert "two" in cells[1].text
        assert "NBDIST_OUTPUT=fancy: set" in kernel.run("%env NBDIST_OUTPUT=fancy\n%dist").text


def test_papermills_log_has_every_line(tmp_path):
    cells = [nbformat.v4.new_code_cell(code) for code in (START, CELL, "%dist stop")]
    nbformat.write(nbformat.v4.new_notebook(cells=cells), tmp_path / "in.ipynb")
    command = [sys.executable, "-m", "papermill", "in.ipynb", "out.ipynb", "--log-output"]
    command += ["--kernel", "python3", "--language", "python"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=110)
    assert done.returncode == 0, done.stderr
    assert "] one" in done.stderr
    assert "] two" in done.stderr
