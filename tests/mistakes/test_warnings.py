"""Each mistake gets one warning, and the remedy in it works when it is pasted."""

import re

import pytest

from tests.mistakes.programs import MISTAKES


def check(warned, mistake, **options):
    (warning,) = warned(mistake.code, **options)
    assert re.search(mistake.says, warning, re.DOTALL), warning
    assert re.search(rf"\n  cell \d+, line \d+   {re.escape(mistake.line)}", warning), warning
    assert warned(mistake.mended(warning), **options) == []


@pytest.mark.parametrize("name", MISTAKES)
def test_a_mistake_and_its_remedy(warned, name):
    check(warned, MISTAKES[name])
