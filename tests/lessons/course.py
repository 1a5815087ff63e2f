"""Running a lesson cell by cell in a real kernel, as a student would."""

import shutil
from pathlib import Path

import nbformat

LESSONS = {
    int(file.name[:2]): file for file in sorted(Path(__file__).parents[2].glob("notebooks/*.ipynb"))
}


def cells(number):
    return nbformat.read(LESSONS[number], as_version=4).cells


def take(number, kernel, before=None, answers=None):
    """Gives each code cell's results by its id. Those tagged to fail must, and no other may.

    By cell id, `before` has code to run first, and `answers` what to type at its prompts.
    """
    shutil.copy(LESSONS[number], kernel.folder)
    code = [cell for cell in cells(number) if cell.cell_type == "code"]
    before, answers, results = before or {}, answers or {}, {}
    assert {*before, *answers} <= {cell.id for cell in code}
    for cell in code:
        if cell.id in before:
            kernel.ok(before[cell.id])
        result = results[cell.id] = kernel.begin(cell.source, allow_stdin=cell.id in answers)
        for answer in answers.get(cell.id, ()):
            kernel.answer(answer)
        kernel.until(lambda result=result: result.idle, seconds=400)
        kernel.finish(result)
        expected = "error" if "raises-exception" in cell.metadata.get("tags", ()) else "ok"
        assert result.status == expected, f"{cell.source}\n{result.text}\n{result.traceback}"
    return results
