"""A cell that is run too early, or after its ranks have stopped, says what to run first."""

import pytest

from nbdist.notebook.run_order import needs


@pytest.mark.parametrize(
    ("code", "names"),
    [
        ("y = model(x.to(device))\nprint(y, rank)", ["model", "x"]),
        ("for row in rows:\n    step(row)", ["rows", "step"]),
        ("import os.path as p, sys\nclass A(Base): pass\nA(p, sys)", ["Base"]),
        ("if resume:\n    load(path)", ["resume"]),
        ("a or b, c if d else e", ["a", "d"]),
        ("try:\n    model\nexcept NameError:\n    pass", []),
        ("with suppress(NameError):\n    model", []),
        ("def f():\n    global g\n    g = local = later\nf(), g, local", ["local"]),
        ("from helpers import *\nmodel", []),
        ("%run helpers.py\nmodel", []),
        ("exec(text)\nmodel", []),
        ("model(", []),
    ],
)
def test_a_cell_needs_only_what_it_is_sure_to_read(code, names):
    assert needs(code) == names


@pytest.mark.slow
@pytest.mark.timeout(300)
def test_going_back_after_a_stop_and_skipping_ahead(notebook):
    start = "%dist start -n 1 --device cpu  # One will do."
    make, use = "%%distributed\nbase = 3", "%%distributed\nbase * scale"
    notebook.ok(start)  # Cell 2.
    assert notebook.run(use).text.endswith("If a cell above makes `base`, run that one first.")
    notebook.ok(make)  # Cell 4.
    notebook.ok("scale = 2\n%dist push scale")
    notebook.ok("%dist restart")
    for code in (use, "%dist show base", "%dist pull base", "%dist pull b=base + 1"):
        assert "Cell 4 makes `base`. Run that one first" in notebook.run(code).text
    assert "run that one" not in notebook.run("%%distributed\nscale").text.lower()

    notebook.ok("%dist stop")
    way_back = "in order, from cell 2 (`%dist start -n 1 --device cpu`) down to this one."
    assert "needs `base` and `scale`, but the ranks were stopped" in notebook.run(use).text
    for code in (use, "%dist show base", "%dist pull base", "%dist push scale"):
        refused = notebook.run(code)
        assert refused.status == "error" and refused.text.endswith(way_back)
    assert notebook.ok("%dist status").text.startswith("No ranks are running.")

    # A cell that needs nothing still starts ranks by itself.
    assert "These are new, empty ranks: 1 rank" in notebook.ok(make).text
    for code in (start, make, "%dist push scale"):
        notebook.ok(code)
    assert notebook.ok(use).text == "[0] 6"
    notebook.ok("%dist stop")
