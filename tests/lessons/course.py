"""Running a lesson cell by cell in a real kernel, as a student would."""

import shutil
from pathlib import Path

import nbformat

LESSONS = {
    int(file.name[:2]): file for file in sorted(Path(__file__).parents[2].glob("notebooks/*.ipynb"))
}


def cells(number):
    return nbformat.read(LESSONS[number], as_version=4).cells


def code_cells(number):
    return {cell.id: cell for cell in cells(number) if cell.cell_type == "code"}


def take(number, kernel, before=None, answers=None, once=(), too_early=None, warned=()):
    """Runs a lesson, and gives each code cell's first results by its id.

    Before the ranks stop it goes back through the cells, last to first, but for those in `once`.
    After they stop, it goes back to the check, which must say what to run.
    Cells that are tagged to fail must, and no other may. Only those in `warned` get a
    TrainingWarning.

    By cell id, `before` has code to run first, `answers` what to type at its prompts, and
    `too_early` the advice with which it fails on the way back.
    """
    shutil.copy(LESSONS[number], kernel.folder)
    code, results = code_cells(number), {}
    before, answers, too_early = before or {}, answers or {}, too_early or {}
    assert {*before, *answers, *once, *too_early} <= set(code)
    with_ranks = list(code)[: list(code).index("stop")]

    def run(name, fails=False):
        cell = code[name]
        result = kernel.begin(cell.source, allow_stdin=name in answers)
        for answer in answers.get(name, ()):
            kernel.answer(answer)
        kernel.until(lambda: result.idle, seconds=400)
        kernel.finish(result)
        expected = "error" if fails or "raises-exception" in cell.metadata.get("tags", ()) else "ok"
        assert result.status == expected, f"{cell.source}\n{result.text}\n{result.traceback}"
        assert ("TrainingWarning" in result.text) == (name in warned), result.text
        assert "could not observe" not in result.text
        return result

    for name in code:
        if name == "stop":
            for earlier in (each for each in reversed(with_ranks) if each not in once):
                again = run(earlier, fails=earlier in too_early)
                assert too_early.get(earlier, "") in again.text + again.traceback
        if name in before:
            kernel.ok(before[name])
        results[name] = run(name)

    start = code["start"].source.splitlines()[-1]
    late = run("check" if "check" in code else "answer", fails=True)
    assert f"(`{start}`) down to this one." in late.text
    assert "cell 0" not in late.text
    return results
