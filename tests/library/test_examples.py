import doctest
import inspect
import subprocess
import sys

import pytest
import torch

import nbdist

pytestmark = pytest.mark.slow
RUN_ON_RANKS = "nbdist.collectives", "nbdist.checking"


def run_examples():
    public = [getattr(nbdist, name) for name in nbdist.__all__]
    public += [getattr(m, name) for m in (nbdist.comm, nbdist.roles) for name in m.__all__]
    report = []
    for item in public:
        home = getattr(item, "__module__", "")
        if home.startswith(RUN_ON_RANKS) and not hasattr(item, "__members__"):
            names = {"nbdist": nbdist, "torch": torch, "__name__": "example"}
            test = doctest.DocTestParser().get_doctest(
                inspect.getdoc(item), names, item.__qualname__, None, 0
            )
            assert test.examples, f"{item.__name__} has no example"
            doctest.DocTestRunner(verbose=False).run(test, out=report.append)
    assert not report, "".join(report)


def test_docstring_examples_alone():
    run_examples()


def test_docstring_examples_on_ranks(world):
    world.call(run_examples)


def test_a_first_use_can_be_inside_compiled_code():
    code = (
        "import torch, nbdist\n"
        "f = torch.compile(lambda x: nbdist.all_reduce(x + 1), fullgraph=True, backend='eager')\n"
        "assert f(torch.ones(1)).item() == 2"
    )
    subprocess.run([sys.executable, "-c", code], check=True, timeout=100)
