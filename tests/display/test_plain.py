"""Front ends that cannot rewrite an output get all of it, as streams."""

import subprocess
import sys

import nbformat
import pexpect
import pytest

from tests.support import leaks
from tests.support.kernel import Kernel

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


def test_jupyter_console_shows_every_line(tmp_path):
    command = ["-m", "jupyter", "console", "--simple-prompt", "--no-confirm-exit"]
    body = CELL.partition("\n")[2]
    lines = [*START.splitlines(), f"get_ipython().run_cell_magic('distributed', '', {body!r})"]
    with pexpect.spawn(sys.executable, command, 60, cwd=tmp_path, encoding="utf-8") as console:
        console.expect_exact("In [1]")
        for number, line in enumerate(lines, 2):
            console.sendline(line)
            console.expect_exact(f"In [{number}]")
        shown, everything = console.before, leaks.descendants(console.pid)
        console.sendeof()
        console.expect(pexpect.EOF)
    assert "] one" in shown
    assert "] two" in shown
    leaks.assert_all_end(everything)
