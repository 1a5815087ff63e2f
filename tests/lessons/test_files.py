"""The lessons as files, and the script that runs them without a browser."""

import re
import subprocess
import sys
from itertools import pairwise

import nbformat
import pytest

from tests.lessons.course import LESSONS, cells, code_cells

pytestmark = pytest.mark.slow

RUN = LESSONS[1].with_name("run.py")


@pytest.mark.parametrize("number", range(1, 13))
def test_a_lesson_is_complete_and_has_no_outputs(number):
    nbformat.validate(nbformat.read(LESSONS[number], as_version=4))
    prose = "\n".join(cell.source for cell in cells(number) if cell.cell_type == "markdown")
    assert prose.startswith(f"# {number}. ")
    assert "\n## Exercise\n" in prose and "\n### Answer\n" in prose
    following = [LESSONS[number + 1].name] if number + 1 in LESSONS else []
    assert re.findall(r"\]\((\S+\.ipynb)\)", prose) == following
    assert not any(cell.get("outputs") or cell.get("execution_count") for cell in cells(number))


@pytest.mark.parametrize("number", LESSONS)
def test_a_lesson_opens_with_the_install_cell_and_introduces_every_cell(number):
    assert next(iter(code_cells(number).values())) == code_cells(1)["install"]
    kinds = [cell.cell_type for cell in cells(number)]
    assert ("code", "code") not in pairwise(kinds)


@pytest.mark.parametrize("number", LESSONS)
def test_distributed_cells_are_formatted(number):
    """ruff passes over a cell that starts with a magic unknown to it."""
    for cell in cells(number):
        magic, _, code = cell.source.partition("\n")
        if magic.startswith("%%distributed"):
            command = [sys.executable, "-m", "ruff", "format", "--stdin-filename", RUN]
            formatted = subprocess.check_output(command, input=code, text=True)
            assert formatted.rstrip() == code


def test_the_runner_prints_results_saves_plots_and_stops_at_an_error(tmp_path):
    in_two_parts = "print(4, end='', flush=True); print(1); 6 * 7"
    plot = "import matplotlib.pyplot as plt; plt.plot([1]);"
    sources = [in_two_parts, plot, "1 / 0", "'too far'"]
    content = [nbformat.v4.new_markdown_cell("# Title"), *map(nbformat.v4.new_code_cell, sources)]
    nbformat.write(nbformat.v4.new_notebook(cells=content), tmp_path / "lesson.ipynb")
    command = [sys.executable, RUN, "lesson.ipynb"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout.startswith(
        "\nTitle\n    41\n    42\n    The plot is in build/plots/lesson-1.png\n"
    )
    assert (tmp_path / "build/plots/lesson-1.png").read_bytes().startswith(b"\x89PNG")
    assert "too far" not in done.stdout
    assert done.returncode == 1
    assert "lesson.ipynb stopped at the ZeroDivisionError above." in done.stderr


@pytest.mark.parametrize("content", [None, "print(1)", "[]"])
def test_the_runner_refuses_what_is_not_a_notebook(tmp_path, content):
    file = tmp_path / "lesson.ipynb"
    if content is not None:
        file.write_text(content)
    done = subprocess.run([sys.executable, RUN, file], capture_output=True, text=True)
    assert done.returncode == 2
    assert f"{file} cannot be read as a notebook" in done.stderr
