"""Each mistake gets one warning, and the remedy in it works when it is pasted."""

import re

import pytest

from tests.gpu.support import needs_gpu, on_nccl
from tests.mistakes.programs import MISTAKES
from tests.mistakes.right_code import ON_FOUR, ON_TWO


def check(warned, mistake, **options):
    (warning,) = warned(mistake.code, **options)
    assert re.search(mistake.says, warning, re.DOTALL), warning
    assert re.search(rf"\n  cell \d+, line \d+   {re.escape(mistake.line)}", warning), warning
    assert warned(mistake.mended(warning), **options) == []


@pytest.mark.parametrize("name", MISTAKES)
def test_a_mistake_and_its_remedy(warned, name):
    check(warned, MISTAKES[name])


@pytest.mark.parametrize("name", ON_TWO)
def test_right_code(warned, name):
    assert warned(ON_TWO[name]) == []


@pytest.mark.parametrize("name", ON_FOUR)
def test_right_code_on_a_mesh(warned, name):
    assert warned(ON_FOUR[name], n=4) == []


@pytest.mark.parametrize("n", [pytest.param(2, marks=needs_gpu)])
def test_on_nccl(warned, n):
    for mistake in MISTAKES.values():
        check(warned, mistake, **on_nccl(n))
    assert {name: found for name in ON_TWO if (found := warned(ON_TWO[name], **on_nccl(n)))} == {}


@pytest.mark.parametrize(
    "name", [name for name in MISTAKES if re.search("differ.? ", MISTAKES[name].says)]
)
def test_show_gives_parted_replicas_no_tick(warned, name):
    (warning,) = warned(MISTAKES[name].code)
    shown = warned.cluster.show(re.search(r"`(ddp|model)`", warning)[1]).text()
    assert "≠" in shown and "✓" not in shown
