"""Each page's Python examples run in order, as the cells of one notebook.

Examples that need other hosts are fenced as text.
"""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = {page.name: page for page in (ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")))}


def examples(name):
    """Each with the output that the page gives just below it, if any."""
    fences = r"(?ms)^```python\n(.*?)^```(?:\n\n```\n(.*?)^```)?"
    return re.findall(fences, PAGES[name].read_text())


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in PAGES if examples(name)])
def test_the_examples_run(notebook, name):
    notebook.ok("%dist stop")
    for example, output in examples(name):
        cell = notebook.run(example)
        shown = f"{cell.error['ename']}: {cell.error['evalue']}" if cell.error else cell.text
        is_mistake = name == "mistakes.md" and "model.module(x)" in example
        assert ("TrainingWarning:" in shown) == is_mistake, shown
        if "Error: " in output:
            assert output.strip() in shown
        else:
            assert cell.status == "ok", cell.traceback
            assert not output or shown == output.strip()
    notebook.ok("%dist stop")


@pytest.mark.parametrize("name", PAGES)
def test_links_lead_somewhere(name):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", PAGES[name].read_text()):
        target = PAGES[name].parent / file if file else PAGES[name]
        assert target.exists()
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text().lower())
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings], file
