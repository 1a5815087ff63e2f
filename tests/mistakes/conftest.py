import re

import pytest

from tests.mistakes.programs import COMMON


@pytest.fixture
def warned(ranks, capsys):
    """Runs a cell on ranks that have only COMMON's variables, and gives its warnings."""

    def run(code, n=2, again=False, **options):
        cluster = run.cluster = ranks(n, **options)
        if not again:
            cluster.run(f"for _name in set(globals()) - globals().setdefault('_own', set(dir())):\n"
                        f"    _name[0] == '_' or globals().pop(_name)\n{COMMON}")  # fmt: skip
        capsys.readouterr()
        cluster.run(code)
        text = capsys.readouterr().out
        assert "could not observe" not in text, text
        return [each.strip() for each in re.split(r"(?m)^TrainingWarning: ", text)[1:]]

    return run
